"""The exceptions that gradlint raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 16


class InputError(ValueError):
    """Bad usage or bad input. The message is one line that names the cause; the command exits with status 2."""


class Unsupported(Exception):
    """This case cannot run or cannot be judged here. It becomes a `skip` result with the message as its reason."""


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """Returns the message for a name that does not exist, with the nearest one that does."""
    names = sorted(valid)
    nearest = get_close_matches(name, names, n=1, cutoff=0.5)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(names[:_MOST_LISTED])}{more}"
    return f"unknown {what} {name!r}; {hint}"


def first_line(error: BaseException) -> str:
    """Returns an exception as one line, for a result's message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:400].removesuffix(": ")
