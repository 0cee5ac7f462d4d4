"""Activation functions. Their kernels have a vector body and a scalar tail, which can disagree."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Workload, kinks
from gradlint.probes.functional import functional
from gradlint.probes.shapes import Rows


class Smooth(Rows):
    """The params are the options of the function, which has the probe's name unless they include `function`."""

    def workload(self) -> Workload:
        options = {"function": self.name} | self.model_dump(exclude={"rows", "columns"})
        return Workload(functional, {"input": Input(self.shape)}, options)


def _piecewise(shape: tuple[int, ...], **options: Any) -> Workload:
    # The values are spread widely enough to reach the kinks at ±3 and 6.
    return Workload(functional, {"input": Input(shape, partial(kinks.off_integers, std=4.0))}, options)


class Relu(Rows):
    """ReLU and the other activations that are made of pieces."""

    name = "relu"
    variants = (
        {"inplace": True},
        *({"function": name} for name in ("leaky_relu", "relu6", "hardtanh", "hardswish", "hardsigmoid")),
    )

    function: Literal["relu", "leaky_relu", "relu6", "hardtanh", "hardswish", "hardsigmoid"] = Field(
        "relu", description="The activation."
    )
    inplace: bool = Field(False, description="Overwrite the input.")

    def workload(self) -> Workload:
        slope = {"negative_slope": 0.2} if self.function == "leaky_relu" else {}
        return _piecewise(self.shape, function=self.function, inplace=self.inplace, **slope)


class Prelu(Rows):
    """PReLU. The gradient of each slope is a sum over the rows."""

    name = "prelu"
    variants = ({"shared": True},)

    shared: bool = Field(False, description="One slope for all columns.")

    def workload(self) -> Workload:
        weight = Input((1 if self.shared else self.columns,), weight=True)
        inputs = {"input": Input(self.shape, kinks.off_integers), "weight": weight}
        return Workload(functional, inputs, {"function": "prelu"})


class Elu(Rows):
    """ELU, CELU and SELU. In place, the backward works from the output, by another formula."""

    name = "elu"
    variants = (
        {"alpha": -0.5},
        {"alpha": 0.5, "inplace": True},
        {"function": "celu", "alpha": 2.0},
        {"function": "selu"},
    )

    function: Literal["elu", "celu", "selu"] = Field("elu", description="The activation.")
    alpha: float = Field(1.0, description="Scale of the negative side, for elu and celu.")
    inplace: bool = Field(False, description="Overwrite the input.")

    @model_validator(mode="after")
    def _alpha_is_allowed(self) -> Elu:
        if self.alpha <= 0 and (self.inplace or self.function == "celu"):
            raise ValueError("alpha must be positive for celu, and in place")
        return self

    def workload(self) -> Workload:
        alpha = {} if self.function == "selu" else {"alpha": self.alpha}
        return _piecewise(self.shape, function=self.function, inplace=self.inplace, **alpha)


class Gelu(Smooth):
    """GELU, exact and with the tanh approximation."""

    name = "gelu"
    variants = ({"approximate": "tanh"},)

    approximate: Literal["none", "tanh"] = Field("none", description="The approximation to use.")


class Silu(Smooth):
    """SiLU and Mish."""

    name = "silu"
    variants = ({"function": "mish"},)

    function: Literal["silu", "mish"] = Field("silu", description="The activation.")


class Sigmoid(Smooth):
    """The logistic function, and its log."""

    name = "sigmoid"
    variants = ({"function": "logsigmoid"},)

    function: Literal["sigmoid", "logsigmoid"] = Field("sigmoid", description="The activation.")


class Tanh(Smooth):
    """The hyperbolic tangent."""

    name = "tanh"


class Softplus(Smooth):
    """Softplus, which becomes the identity past a threshold."""

    name = "softplus"
    variants = ({"beta": 3.0},)

    beta: float = Field(1.0, gt=0, description="Sharpness.")


class Glu(Rows):
    """A gated linear unit. The rows and columns are those of the output."""

    name = "glu"
    variants = ({"dim": 0},)

    dim: int = Field(1, ge=0, le=1, description="The dimension that is split into values and gates.")

    def workload(self) -> Workload:
        shape = (self.rows, 2 * self.columns) if self.dim else (2 * self.rows, self.columns)
        return Workload(functional, {"input": Input(shape)}, {"function": "glu", "dim": self.dim})
