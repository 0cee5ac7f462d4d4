"""`gradlint scan`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from gradlint.cli import options, output, printing
from gradlint.cli.exits import FailOn
from gradlint.errors import InputError
from gradlint.probes.registry import installed
from gradlint.scan.config import file, values
from gradlint.scan.config.model import Config
from gradlint.scan.opinfo.messages import Ops

Profile = Annotated[
    str | None,
    Option(metavar="NAME", autocompletion=file.profiles, help="quick, default, deep or ops. [default: default]"),
]


def _narrowed(config: Config, select: list[str] | None, ignore: list[str] | None) -> Config:
    if config.ops:
        # Only a worker knows the names of the ops, so it checks them.
        with values.at("--select or --ignore"):
            selected, left_out = (tuple(values.split(texts)) if texts else () for texts in (select, ignore))
        return replace(config, ops=Ops(select=selected or config.ops.select, ignore=left_out))
    ignored = options.probe_names("--ignore", ignore)
    config = config.narrowed(options.probe_names("--select", select), ignored)
    for name in installed().broken.keys() - {*config.probes, *ignored}:
        output.say(f"warning: the probe {name!r} could not be loaded: {installed().broken[name]}")
    return config


def scan(
    context: Context,
    config: Annotated[Path | None, Option(metavar="FILE", help="A YAML file of probes and params.")] = None,
    profile: Profile = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    baseline: options.Baseline = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    axes: options.Axes = None,
    seed: options.Seed = None,
    seeds: options.Seeds = None,
    timeout: options.Timeout = None,
    fail_on: options.Threshold = FailOn.fail,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Run the probes on this device, and report findings."""
    if config is not None and profile is not None:
        raise InputError("give --config or --profile, not both")
    with values.at("" if config else "--profile"):
        chosen = file.load(config) if config else file.profile("default" if profile is None else profile)
    chosen = _narrowed(chosen, select, ignore).overridden(
        **options.settings(device=device, dtype=dtype, axes=axes, seed=seed, seeds=seeds, timeout=timeout)
    )
    accepted = printing.load_baseline(baseline)
    printing.finish(printing.scan_and_save(chosen, context.obj, accepted), fail_on, as_json, verbose, accepted)
