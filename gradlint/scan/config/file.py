"""Reads a YAML config. It walks the nodes, which keep their lines, their duplicate keys and their text as typed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from gradlint import files
from gradlint.errors import InputError
from gradlint.probes.registry import installed
from gradlint.results import Flags
from gradlint.scan.axes import EAGER
from gradlint.scan.config import values
from gradlint.scan.config.model import Config, ProbeSettings, every_probe, probe_name, setting
from gradlint.scan.opinfo.messages import Ops

PROFILES = Path(__file__).parents[2] / "configs"
MAX_BYTES = 128 * 1024
KEYS = ("seed", "seeds", "device", "timeout", "dtype", "axes", "cases", "flags", "probes", "ops")

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def _at(node: Node, key: str) -> AbstractContextManager[None]:
    """Puts the file and line of `node`, and then `key`, in front of the message of any InputError."""
    line = f"{node.start_mark.name}:{node.start_mark.line + 1}"
    return values.at(f"{line}: {key}" if key else line)


def _items(node: Node) -> list[Node]:
    return node.value if isinstance(node, SequenceNode) else [node]


def _pairs(node: Node, path: str, name_of: Callable[[str], str], seen: set[Node] | None = None) -> dict[str, Node]:
    """Returns a mapping's values under the names that `name_of` gives its keys, with merge keys applied."""
    seen = set() if seen is None else seen
    if node.tag == _NULL or node in seen:
        return {}
    seen.add(node)
    with _at(node, path):
        if not isinstance(node, MappingNode):
            raise InputError("expected lines of the form `key: value`")
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, value in node.value:
        if key.tag == _MERGE:
            for source in _items(value):
                merged = _pairs(source, path, name_of, seen) | merged
            continue
        with _at(key, path):
            name = name_of(_text(key))
            if name in own:
                raise InputError(f"duplicate key {key.value!r}")
        own[name] = value
    return merged | own


def _text(node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise InputError(f"expected a plain value, not a {'list' if isinstance(node, SequenceNode) else 'mapping'}")
    return "null" if node.tag == _NULL else node.value


def _texts(node: Node) -> list[str]:
    if node.value == []:
        raise InputError("expected at least one value")
    return [_text(item) for item in _items(node)]


def _read(nodes: Mapping[str, Node], prefix: str, read: Callable[[str, Node], Any]) -> dict[str, Any]:
    """Returns `read(key, node)` for each key. A key with nothing after it is left out, so it keeps its default."""
    found = {}
    for key, node in nodes.items():
        if node.tag != _NULL:
            with _at(node, prefix + key):
                found[key] = read(key, node)
    return found


def _setting(key: str, node: Node) -> Any:
    if key == "ops":
        names = values.split(_texts(node))
        return Ops(select=() if names == ["all"] else tuple(names))
    return () if key == "axes" and node.value == [] else setting(key, _texts(node))


def _probe_settings(name: str, node: Node) -> ProbeSettings:
    if (probe := installed().probes.get(name)) is None:
        return ProbeSettings()

    def read(key: str, value: Node) -> Any:
        return _setting(key, value) if key == "axes" else values.sweep(probe, key, _texts(value))

    nodes = _pairs(node, name, partial(values.choice, "param", valid=[*probe.model_fields, "axes"]))
    sweeps = _read(nodes, f"{name}.", read)
    axes = sweeps.pop("axes", None)
    return ProbeSettings(sweeps, axes)


def _listed_probes(item: Node) -> dict[str, ProbeSettings]:
    """Reads one item under `probes`: a mapping from names to settings, a comma-separated list of names, or `all`."""
    if isinstance(item, MappingNode):
        return {name: _probe_settings(name, value) for name, value in _pairs(item, "probes", probe_name).items()}
    with _at(item, "probes"):
        names = values.split([_text(item)])
        if [values.plain(name) for name in names] == ["all"]:
            return every_probe()
        return {probe_name(name): ProbeSettings() for name in names}


def _probes(node: Node) -> dict[str, ProbeSettings]:
    probes: dict[str, ProbeSettings] = {}
    for item in _items(node):
        found = _listed_probes(item)
        if repeated := found.keys() & probes.keys():
            with _at(item, "probes"):
                raise InputError(f"{min(repeated)!r} is listed twice")
        probes |= found
    if not probes:
        with _at(node, "probes"):
            raise InputError("expected at least one probe, or `all`")
    return probes


def _top_key(text: str) -> str:
    # As in Compose files, a key that starts with "x-" is a place to define anchors.
    return text if text.startswith("x-") else values.choice("key", text, KEYS)


def _config(root: Node) -> Config:
    nodes = {key: node for key, node in _pairs(root, "", _top_key).items() if key in KEYS and node.tag != _NULL}
    probes, flags = nodes.pop("probes", None), nodes.pop("flags", None)
    settings = _read(nodes, "", _setting)
    if probes and "ops" in settings:
        with _at(nodes["ops"], "ops"):
            raise InputError("a config runs `probes` or `ops`, not both")
    if settings.get("cases") == "chosen" and settings.get("axes") != EAGER:
        with _at(nodes["cases"], "cases"):
            raise InputError("the cases are chosen from those of `axes: eager`; set that, or leave `cases` out")
    if flags:
        named = _pairs(flags, "flags", partial(values.choice, "flag", valid=Flags.model_fields))
        settings["flags"] = Flags(**_read(named, "flags.", lambda key, node: values.boolean(_text(node))))
    if "ops" in settings:
        return Config({}, origin=root.start_mark.name, **settings)
    return Config(_probes(probes) if probes else every_probe(), origin=root.start_mark.name, **settings)


def load(path: Path) -> Config:
    # Text pasted from a web page has no-break spaces, which YAML takes for letters.
    stream = BytesIO(files.read(path, MAX_BYTES).replace("\xa0".encode(), b" "))
    # YAML gives each node the name of its stream.
    stream.name = str(path)
    try:
        root = yaml.compose(stream, yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            raise InputError(f"{path}: the config is empty; `probes: all` is the shortest one")
        return _config(root)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{path}{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: not UTF-8 text: {error.reason} at position {error.position}") from None
    except RecursionError:
        raise InputError(f"{path}: not a config: it is nested too deeply") from None


def profiles() -> list[str]:
    return sorted(path.stem for path in PROFILES.glob("*.yaml"))


def profile(name: str) -> Config:
    return load(PROFILES / f"{values.choice('profile', name, profiles())}.yaml")
