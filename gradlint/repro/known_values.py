"""Refuses a report whose fields are not values that gradlint itself writes.

A report may come from anyone, and its script is run. Each function raises InputError, or returns a value that is safe
to write as code.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path

import yaml

from gradlint.dtypes import DTYPES
from gradlint.errors import InputError
from gradlint.report import store
from gradlint.results import OPINFO, Environment, Result, TensorStats
from gradlint.scan.axes import HIGHER_ORDER
from gradlint.scan.axes.rewrite import VALUES
from gradlint.scan.cases import probe_of

FLOAT_DTYPES = (*DTYPES, "float64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
TENSOR_DTYPES = (*FLOAT_DTYPES, "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FORMATS = ("strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_LAYOUTS = ("dense", "transposed", "channels_last", "sliced", "offset", "padded", "expanded", "constant")
_DEVICE = r"[a-z][a-z0-9_]{0,31}(:\d{1,3})?"
_TENSOR_NAME = r"\w[\w.\[\]'-]{0,199}"
_DERIVATIVE = r"(second derivative by |tangent of (gradient of |tangent of )?)?"
_MOST_THREADS = _MOST_RANKS = 2**16
_MOST_REPEATS = 100
_MOST_DIMENSIONS = 64
_MOST_ELEMENTS = 2**40


def _refused(what: str, value: object) -> InputError:
    return InputError(f"the report gives {value!r:.200} as {what}, which is not a value that gradlint writes")


def one_of(what: str, value: str, known: Collection[str]) -> str:
    if value not in known:
        raise _refused(what, value)
    return value


def matching(what: str, value: str, pattern: str) -> str:
    if not re.fullmatch(pattern, value, re.ASCII):
        raise _refused(what, value)
    return value


def _within(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise _refused(what, value)


@cache
def _functions() -> frozenset[str]:
    ops = yaml.safe_load(Path(__file__).with_name("torch_ops.yaml").read_text(encoding="utf-8"))
    prefixes = {
        "torch": ("torch.", "torch.Tensor.", "torch.functional.", "torch.nn.functional.", "torch.ops.aten."),
        "torchvision": ("torch.ops.torchvision.",),
        **{group: (f"torch.{group}.", f"torch.ops.aten.{group}_") for group in ("linalg", "special", "fft")},
    }
    functions = {prefix + name for group, names in ops.items() for name in names.split() for prefix in prefixes[group]}
    in_place = {f"{name}_" for name in functions}
    return frozenset({*functions, *in_place, "torch.Tensor.T.__get__", "torch.Tensor.mT.__get__"})


def torch_op(function: str) -> str:
    """Returns the dotted path of an op in torch_ops.yaml. An overload's name is left off, since arguments select it."""
    path = ".".join(function.split(".")[:4]) if re.fullmatch(r"torch\.ops(\.\w+){3}", function) else function
    if path not in _functions():
        raise InputError(f"{function!r:.200} is not on gradlint's list of torch's own ops, so it gets no reproducer")
    return path


def tensors_file(saved: str) -> Path | None:
    """Returns the file that `run --save-tensors` wrote, or None if it is not on this machine."""
    matching("the file of its tensors", saved, r"[^\0]{0,4000}[/\\]tensors-[0-9a-f]{12}\.pt")
    path = Path(saved)
    if not path.is_file():
        return None
    folder = path.resolve().parent
    if path.is_symlink() or not (folder.name == store.FOLDER.name or folder == store.FOLDER.resolve()):
        raise InputError(f"the report names {saved!r} as its tensors, which is a link or is outside {store.FOLDER}/")
    return path


def _check_tensor(name: str, stats: TensorStats) -> None:
    matching("a tensor's name", name, _TENSOR_NAME)
    one_of(f"the dtype of {name}", stats.dtype, TENSOR_DTYPES)
    _within(f"the number of dimensions of {name}", len(stats.shape), 0, _MOST_DIMENSIONS)
    if len(stats.stride) != len(stats.shape):
        raise _refused(f"the strides of {name}", stats.stride)
    for size in (*stats.shape, *stats.stride):
        _within(f"a size or stride of {name}", size, 0, _MOST_ELEMENTS)
    if stats.dtype not in FLOAT_DTYPES:
        for bound in (stats.low, stats.high):
            _within(f"a bound of {name}", bound, -(2**64), 2**64)


def _check_sample(result: Result) -> None:
    """These fields only pick one of the installed torch's samples. A worker refuses an op or a sample that it lacks."""
    _within("its number of ranks", result.ranks, 1, 1)
    levels: dict[str, Collection[str]] = {"values": VALUES, **{axis: ["on"] for axis in HIGHER_ORDER}}
    for axis, level in result.axes.items():
        one_of(f"the axis {axis}", level, levels[one_of("an axis", axis, levels)])


def _check_case(result: Result) -> None:
    one_of("its dtype", result.dtype, DTYPES)
    if result.target == OPINFO:
        _check_sample(result)
        return
    probe = probe_of(result)  # a probe's own model checks its target and params
    if result.ranks != probe.ranks:
        raise _refused("its number of ranks", result.ranks)
    inputs = probe.workload().inputs
    levels: dict[str, Collection[str]] = {
        **{f"{name}.layout": _LAYOUTS for name in (*inputs, "grad_output")},
        "requires_grad": [f"{kind}-{name}" for kind in ("only", "not") for name in inputs],
        "values": VALUES,
        "repeat": [str(count) for count in range(1, _MOST_REPEATS + 1)],
        "history": ["dirty"],
        "autocast": ["on"],
        "compile": ["on"],
        "then": ["sum"],
        "tf32": ["off"],
        **{axis: ["on"] for axis in HIGHER_ORDER},
    }
    for axis, level in result.axes.items():
        one_of(f"the axis {axis}", level, levels[one_of("an axis", axis, levels)])


def check(result: Result, environment: Environment) -> None:
    """Checks every field that a script is made from, but a call's function and arguments, which are checked in use."""
    matching("its device", environment.device, _DEVICE)
    _within("its number of threads", environment.threads or 1, 1, _MOST_THREADS)
    _within("its seed", result.seed, 0, 2**62)
    _within("its number of ranks", result.ranks, 1, _MOST_RANKS if result.call is None else 1)
    _within("its duration", result.seconds, 0, 2**31)
    for comparison in (*result.gradients, *result.outputs):
        matching("a tensor's name", comparison.name, _DERIVATIVE + _TENSOR_NAME)
    if result.call is None:
        _check_case(result)
        return
    if result.call.autocast is not None:
        one_of("the dtype of its autocast", result.call.autocast, DTYPES)
    for name, stats in result.call.tensors.items():
        _check_tensor(name, stats)
