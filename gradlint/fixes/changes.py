"""Writes a cure as the one line that users could put in their own code."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.call.tensors import tensors_among
from gradlint.fixes.candidates import SeenOp
from gradlint.fixes.remedies import GRAD_OUTPUT
from gradlint.op_rules.cures import LOSSES, REWRITES, python_name
from gradlint.oracle.constants import HALF
from gradlint.report.cures import Cure, Remedy

_WITH_FIXED_KERNEL = {
    "sync_batch_norm": "model = gradlint.ops.convert_sync_batchnorm(model)",
    "grad_scaler": 'with gradlint.patch("grad_scaler"): scaler.step(optimizer)',
}


def change_to_fixed_kernel(name: str) -> str:
    return _WITH_FIXED_KERNEL.get(name, f"y = gradlint.ops.{name}(...)")


def _variable(argument: str) -> str:
    return "x" if argument in ("self", "input") else argument


def _upcast(cure: Cure, seen: SeenOp) -> str:
    back = ".half()" if cure.dtype == "float16" else ".bfloat16()"
    if cure.op == "index":
        return f"y = x.float()[index]{back}"
    if seen.given.get("weight") is not None and cure.op not in LOSSES:
        return f"y = layer.float()(x.float()){back}"
    halves = [name for name, value in seen.given.items() if any(t.dtype in HALF for t in tensors_among(value))]
    return f"y = {python_name(cure.op)}({', '.join(f'{_variable(name)}.float()' for name in halves)}, ...){back}"


def _contiguous(cure: Cure, seen: SeenOp) -> str:
    # `contiguous()` would leave the stride of a dimension of length 1 as it is.
    copy = "clone(memory_format=torch.contiguous_format)"
    lines = {
        name: f"{_variable(name)} = {_variable(name)}.{copy}" for name, v in seen.given.items() if tensors_among(v)
    }
    lines[GRAD_OUTPUT] = f"y.register_hook(lambda grad: grad.{copy})"
    return lines[cure.only] if cure.only else "; ".join(lines.values())


def _change(cure: Cure, seen: SeenOp) -> str:
    function = python_name(cure.op)
    if backend := cure.remedy.attention_backend:
        return f"with sdpa_kernel(SDPBackend.{backend}): y = {function}(...)"
    if cure.remedy is Remedy.UPCAST:
        return _upcast(cure, seen)
    if cure.remedy is Remedy.CONTIGUOUS:
        return _contiguous(cure, seen)
    if cure.remedy is Remedy.UNFUSED:
        return f"optimizer = torch.optim.{cure.op}(..., fused=False)"
    if cure.remedy is Remedy.UNCOMPILED:
        return f"y = torch.compiler.disable({function})(...)"
    if cure.op in REWRITES:
        return REWRITES[cure.op].line
    return f"y = torch._decomp.decomposition_table[torch.ops.{seen.overload}](...)"


def change_for(cures: Sequence[Cure], seen: SeenOp) -> str:
    return "; ".join(_change(cure, seen) for cure in reversed(cures))
