"""Reads a YAML config. It walks the nodes, which keep their lines, their duplicate keys and their text as typed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from gradlint.errors import InputError
from gradlint.files import read
from gradlint.probes.registry import installed
from gradlint.results import Flags
from gradlint.scan.config import values
from gradlint.scan.config.model import Config, ProbeSettings, every_probe, probe_name, setting

PROFILES = Path(__file__).parents[2] / "configs"
MAX_BYTES = 128 * 1024
KEYS = ("seed", "seeds", "device", "timeout", "dtype", "axes", "flags", "probes")

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class _Located(InputError):
    """An error that already names its line."""


@contextmanager
def _at(node: Node, key: str) -> Iterator[None]:
    try:
        with values.at(key):
            yield
    except InputError as error:
        raise _Located(f"{node.start_mark.line + 1}: {error}") from None


def _pairs(node: Node, path: str, name_of: Callable[[str], str], seen: set[Node] | None = None) -> dict[str, Node]:
    """A mapping's values by their proper names, with merge keys applied."""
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
            for source in value.value if isinstance(value, SequenceNode) else [value]:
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
    return [_text(item) for item in (node.value if isinstance(node, SequenceNode) else [node])]


def _filled(pairs: dict[str, Node]) -> dict[str, Node]:
    """A key with nothing after it keeps its default."""
    return {key: node for key, node in pairs.items() if node.tag != _NULL}


def _axes(node: Node) -> tuple[str, ...]:
    return () if node.value == [] else values.axes(_texts(node))


def _entry(name: str, node: Node) -> ProbeSettings:
    if (probe := installed().probes.get(name)) is None:
        return ProbeSettings()
    sweeps, axes = {}, None
    name_of = partial(values.choice, "param", valid=[*probe.model_fields, "axes"])
    for key, value in _filled(_pairs(node, name, name_of)).items():
        with _at(value, f"{name}.{key}"):
            if key == "axes":
                axes = _axes(value)
            else:
                sweeps[key] = values.sweep(probe, key, _texts(value))
    return ProbeSettings(sweeps, axes)


def _probes(node: Node) -> dict[str, ProbeSettings]:
    probes: dict[str, ProbeSettings] = {}
    for item in node.value if isinstance(node, SequenceNode) else [node]:
        if isinstance(item, MappingNode):
            found = {name: _entry(name, value) for name, value in _pairs(item, "probes", probe_name).items()}
        with _at(item, "probes"):
            if not isinstance(item, MappingNode):
                names = values.split([_text(item)])
                everything = [*map(values.plain, names)] == ["all"]
                found = every_probe() if everything else dict.fromkeys(map(probe_name, names), ProbeSettings())
            for name in found.keys() & probes.keys():
                raise InputError(f"{name!r} is listed twice")
        probes |= found
    with _at(node, "probes"):
        if not probes:
            raise InputError("expected at least one probe, or `all`")
    return probes


def _flags(node: Node) -> Flags:
    flags = {}
    for key, value in _filled(_pairs(node, "flags", partial(values.choice, "flag", valid=Flags.model_fields))).items():
        with _at(value, f"flags.{key}"):
            flags[key] = values.boolean(_text(value))
    return Flags(**flags)


def _top_key(text: str) -> str:
    # As in Compose files, a key that starts with "x-" is a place to define anchors.
    return text if text.startswith("x-") else values.choice("key", text, KEYS)


def _settings(root: Node) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, node in _filled(_pairs(root, "", _top_key)).items():
        if key in ("probes", "flags"):
            settings[key] = _probes(node) if key == "probes" else _flags(node)
        elif key in KEYS:
            with _at(node, key):
                settings[key] = _axes(node) if key == "axes" else setting(key, _texts(node))
    return settings


def load(path: Path) -> Config:
    try:
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        root = yaml.compose(read(path, MAX_BYTES).replace("\xa0".encode(), b" "), yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            raise InputError(f"{path}: the config is empty; `probes: all` is the shortest one")
        return Config(**_settings(root), origin=str(path))
    except _Located as error:
        raise InputError(f"{path}:{error}") from None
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
