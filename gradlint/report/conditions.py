"""Puts into words the conditions that every finding of a group has."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.results import Cause, Result

# A size this large is the point of its case. A case's other sizes may only have been shrunk to make room for it.
_LARGE = 1000
_SMALL_SIZE = 3
_AXES = {
    "values=one-signed": "a grad_output of one sign",
    "values=positive": "values that are all positive",
    "values=offset": "an input with a large mean",
    "values=large": "large inputs",
    "values=small": "small inputs",
    "values=zeros": "many zeros",
    "values=loss-scaled": "a loss-scaled grad_output",
    "values=tiny": "a tiny grad_output",
    "autocast=on": "autocast",
    "compile=on": "torch.compile",
    "then=sum": "a sum after it",
    "history=dirty": "an earlier call at another shape",
    "forward_mode=on": "forward-mode differentiation",
    "second_order=on": "a second derivative",
    "rhs=shared": "n systems of size n and one right-hand side",
    "tf32=off": "TF32 off",
}

_SPECIAL_POINTS = {
    "some_zeros": "exact zeros in {}",
    "zeros": "{} all zeros",
    "ones": "{} all ones",
    "identity": "{} the identity",
    "equal": "{} equal to another input",
}


def with_article(words: str) -> str:
    return f"{'an' if words.startswith(tuple('aeiou')) else 'a'} {words}"


def in_words(name: str, value: str) -> str:
    """Returns one condition as a phrase that can follow "with", such as "a transposed input"."""
    if name.endswith(".layout"):
        if value == "padded":
            return f"padded rows in {name.removesuffix('.layout')}"
        return with_article(f"{value.replace('_', '-')} {name.removesuffix('.layout')}")
    if name == "requires_grad":
        kind, _, tensor = value.partition("-")
        return f"a gradient for {tensor} alone" if kind == "only" else f"no gradient for {tensor}"
    if name == "special":
        point, _, tensor = value.partition("-")
        return _SPECIAL_POINTS.get(point, "{} at a special point").format(tensor)
    if value in ("true", "false"):
        return name if value == "true" else f"no {name}"
    return _AXES.get(f"{name}={value}") or f"{name} {value}".strip()


def _phrase(name: str, values: Sequence[str], results: Sequence[Result]) -> str:
    """Returns what is true of all these values of one condition, or "" if they have nothing in common."""
    lengths = [length for result in results if type(length := result.params.get(name)) is int]
    if len(lengths) == len(results):
        least, most = min(lengths), max(lengths)
        if least == most:
            return f"{name} {least:,}"
        return f"{name} {least:,} or more" if most >= _LARGE else f"{name} from {least:,} to {most:,}"
    if len(set(values)) == 1:
        return in_words(name, values[0])
    return with_article(f"strided {name.removesuffix('.layout')}") if name.endswith(".layout") else ""


def _importance(name: str, results: Sequence[Result]) -> int:
    """Sorts first a large size, then the axes, then other settings, and last the small sizes."""
    values = [result.params.get(name) for result in results]
    if name in results[0].axes:
        return 1
    if any(type(value) is int and value >= _LARGE for value in values):
        return 0
    return _SMALL_SIZE if all(type(value) is int for value in values) and set(values) != {1} else 2


def shared(results: Sequence[Result]) -> list[str]:
    """Returns a phrase for each way in which all of `results` differ from the probe's defaults, main ones first."""
    settings = [{text.partition("=")[0]: text.partition("=")[2] for text in result.conditions} for result in results]
    names = [name for name in settings[0] if name != "repeat" and all(name in each for each in settings)]
    # The search for an onset has dropped the conditions that the finding does not need.
    for onset in filter(None, (result.onset for result in results)):
        names = [name for name in names if any(text.startswith(f"{name}=") for text in onset.case.conditions)]
    importance = {name: _importance(name, results) for name in names}
    if 0 in importance.values():
        names = [name for name in names if importance[name] != _SMALL_SIZE]
    names.sort(key=importance.__getitem__)
    phrases = [_phrase(name, [each[name] for each in settings], results) for name in names]
    is_strided = all(result.cause == Cause.LAYOUT_DEPENDENT for result in results)
    if is_strided and not any(name.endswith(".layout") for name in names):
        phrases.insert(0, "a tensor that is not contiguous")
    return [phrase for phrase in phrases if phrase]
