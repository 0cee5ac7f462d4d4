"""Reads values as people write them. Configs and options both arrive here as text."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from gradlint.dtypes import canonical
from gradlint.errors import InputError, unknown
from gradlint.probes import Probe
from gradlint.scan import axes as all_axes

MAX_SEED = 2**32 - 1
MAX_SEEDS = 1000
MAX_TIMEOUT = 7 * 24 * 3600

# Numbers pass through Python's float(), which reads 1e3 and 4_096.
_Whole = Annotated[int, BeforeValidator(float)]
_Finite = Annotated[FiniteFloat, BeforeValidator(float)]
_Seconds = Annotated[_Finite, Field(gt=0, le=MAX_TIMEOUT)]


@contextmanager
def at(where: str) -> Iterator[None]:
    """Puts `where` in front of the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None


def plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def choice(what: str, text: str, valid: Collection[str]) -> str:
    """Returns the member of `valid` that `text` spells, in any letter case, with hyphens or underscores."""
    matches = [text] if text in valid else [name for name in valid if plain(name) == plain(text)]
    if not matches:
        raise InputError(unknown(what, text, valid))
    return matches[0]


def split(texts: Iterable[str]) -> list[str]:
    """Returns the items of comma-separated lists."""
    items = [item.strip() for text in texts for item in text.split(",") if item.strip()]
    if not items:
        raise InputError("expected at least one value")
    return items


def _validated(annotation: Any, text: str, expected: str, hint: str = "") -> Any:
    try:
        return TypeAdapter(annotation).validate_python(text.strip())
    except ValidationError:
        raise InputError(f"expected {expected}, not {text!r}{hint}") from None


def whole(text: str, least: int, most: int) -> int:
    return _validated(Annotated[_Whole, Field(ge=least, le=most)], text, f"a whole number from {least} to {most:,}")


def seconds(text: str) -> float:
    return _validated(_Seconds, text, f"a number of seconds above 0 and at most {MAX_TIMEOUT:,}")


def boolean(text: str) -> bool:
    return _validated(bool, text, "true or false")


def device(text: str) -> str:
    """Checks only the spelling of a device. A worker finds out whether it exists."""
    name = text.strip().lower()
    if name.startswith("gpu") or name.isdigit():
        raise InputError(f"expected a kind of device, such as cuda or cuda:1 (NVIDIA, AMD), mps or xla, not {text!r}")
    return name


def dtypes(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(canonical, split(texts))))


def axes(texts: Iterable[str]) -> tuple[str, ...]:
    sets = {"none": (), "eager": all_axes.EAGER, "all": all_axes.ALL} | {name: (name,) for name in all_axes.ALL}
    chosen = {axis for text in split(texts) for axis in sets[choice("axis", text, sets)]}
    return tuple(axis for axis in all_axes.ALL if axis in chosen)


def _param(annotation: Any, text: str) -> Any:
    """Reads `text` as a param of this type. The probe's own model converts or refuses any other type."""
    members = get_args(annotation)
    if get_origin(annotation) is Literal:
        spelled = {str(member): member for member in members}
        return spelled[choice("value", text, spelled)]
    if type(None) in members:
        return None if plain(text) in ("none", "null") else _param(members[0], text)
    if annotation is bool:
        return boolean(text)
    hint = "; a list is written [8, 512]" if "," in text else ""
    if annotation is int:
        return _validated(_Whole, text, "a whole number", hint)
    return _validated(_Finite, text, "a finite number", hint) if annotation is float else text


def sweep(probe: type[Probe], key: str, texts: Sequence[str]) -> Sequence[Any]:
    """Reads the values of a param, of "target" or of "dtype"."""
    if key == "target":
        return [choice("target", text, probe.targets) for text in split(texts)]
    if key == "dtype":
        if absent := [dtype for dtype in dtypes(texts) if dtype not in probe.dtypes]:
            raise InputError(f"{probe.name} runs in {', '.join(probe.dtypes)}, not in {absent[0]}")
        return dtypes(texts)
    return [_param(probe.model_fields[key].annotation, text.strip()) for text in texts]


def choices(probe: type[Probe], key: str) -> list[str]:
    """Returns the values that a param can take, where they can be listed."""
    annotation = probe.model_fields[key].annotation
    if annotation is bool:
        return ["true", "false"]
    return [str(member) for member in get_args(annotation)] if get_origin(annotation) is Literal else []
