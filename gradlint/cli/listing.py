"""`gradlint list`."""

import inspect
import json
from textwrap import shorten
from typing import Any

from gradlint.cli import options, output
from gradlint.probes import Probe
from gradlint.probes.registry import installed
from gradlint.report.formats import layout
from gradlint.scan import axes
from gradlint.scan.config.file import profiles


def _described(probe: type[Probe]) -> dict[str, Any]:
    return {
        "name": probe.name,
        "summary": " ".join(inspect.cleandoc(probe.__doc__ or "").split("\n\n")[0].split()),
        "targets": probe.targets,
        "dtypes": probe.dtypes,
        "params": {name: probe.model_fields[name].default for name in probe.param_names()},
    }


def list_probes(as_json: options.Json = False) -> None:
    """List the installed probes, the axes and the profiles."""
    probes, broken = [_described(probe) for probe in installed().probes.values()], installed().broken
    if as_json:
        listing = {"probes": probes, "broken": broken, "axes": axes.ALL, "profiles": profiles()}
        output.write(json.dumps(listing, indent=1, default=str) + "\n")
        return
    width = max(map(len, ["profiles", *installed().probes])) + 1
    lines = []
    for probe in probes:
        lines += layout.paragraph(probe["summary"] or "-", probe["name"].ljust(width))
    lines.append(layout.BLANK)
    for name, reason in broken.items():
        lines += layout.paragraph(f"{name} could not be loaded: {shorten(reason, 400)}", "error".ljust(width))
    lines += layout.paragraph(", ".join(axes.ALL), "axes".ljust(width))
    lines += layout.paragraph(", ".join(profiles()), "profiles".ljust(width))
    output.show([*lines, layout.BLANK, *layout.paragraph("For a probe's params: gradlint probe NAME --help")])
