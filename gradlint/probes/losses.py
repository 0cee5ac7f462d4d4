"""Loss functions."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from gradlint.probes import Input, Probe, Workload, draws, kinks, size
from gradlint.probes.functional import functional

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from gradlint.call.draws import Shape


def labels(shape: Shape, generator: Generator, classes: int, ignore_index: int | None) -> Tensor:
    """Draws class labels. With an `ignore_index`, every third sample has that label, starting from the second."""
    import torch

    drawn = torch.randint(classes, shape, generator=generator)
    if ignore_index is not None:
        drawn[drawn == ignore_index] = (ignore_index + 1) % classes
        drawn[1::3] = ignore_index
    return drawn


def probabilities(shape: Shape, generator: Generator) -> Tensor:
    import torch

    return torch.randn(shape, generator=generator).softmax(1)


_POSITIVE = partial(draws.uniform, low=0.5, high=2.0)
_REDUCTIONS = ({"reduction": "sum"}, {"reduction": "none"})


class Loss(Probe):
    rows: int = size(10, "Samples in the batch.")
    reduction: Literal["mean", "sum", "none"] = Field("mean", description="How the samples' losses are combined.")


class Classification(Loss):
    classes: int = size(13, "Classes.", least=2)
    weighted: bool = Field(False, description="Give each class a weight.")
    ignored: Literal["none", "padding", "class"] = Field(
        "none", description="Ignore some samples, by the label -100 or by the label 1."
    )
    pixels: int = Field(0, ge=0, description="Width of a label map three high, as in segmentation; 0 for no map.")

    def classify(self, soft: bool = False, **options: Any) -> Workload:
        spatial = (3, self.pixels) if self.pixels else ()
        shape = (self.rows, self.classes, *spatial)
        ignore_index = {"none": None, "padding": -100, "class": 1}[self.ignored]
        draw = partial(labels, classes=self.classes, ignore_index=ignore_index)
        target = Input(shape, probabilities, grad=False) if soft else Input((self.rows, *spatial), draw, "int64")
        # nll_loss takes log-probabilities, whose terms all have one sign.
        values = partial(draws.uniform, low=-6.0, high=0.0) if self.name == "nll_loss" else draws.normal
        inputs = {"input": Input(shape, values), "target": target}
        if self.weighted:
            inputs["weight"] = Input((self.classes,), _POSITIVE, grad=False)
        if ignore_index is not None:
            options["ignore_index"] = ignore_index
        return Workload(functional, inputs, {"function": self.name, "reduction": self.reduction, **options})


class NllLoss(Classification):
    """Negative log-likelihood. The mean divides by the total weight of the samples that are not ignored."""

    name = "nll_loss"
    variants = (
        *_REDUCTIONS,
        {"weighted": True},
        {"ignored": "padding"},
        {"ignored": "class", "weighted": True},
        {"pixels": 5, "ignored": "padding", "weighted": True},
    )

    def workload(self) -> Workload:
        return self.classify()


class CrossEntropy(Classification):
    """Cross entropy, with class weights, ignored samples, label smoothing and soft labels."""

    name = "cross_entropy"
    variants = (
        *NllLoss.variants,
        {"label_smoothing": 0.1},
        {"label_smoothing": 0.2, "ignored": "padding", "weighted": True},
        {"soft": True},
    )

    label_smoothing: float = Field(0.0, ge=0, le=1, description="Share of each label that is spread evenly.")
    soft: bool = Field(False, description="The labels are probabilities.")

    @model_validator(mode="after")
    def _soft_labels_are_all_used(self) -> CrossEntropy:
        if self.soft and self.ignored != "none":
            raise ValueError("soft labels cannot be ignored")
        return self

    def workload(self) -> Workload:
        return self.classify(self.soft, label_smoothing=self.label_smoothing)


class BinaryCrossEntropy(Loss):
    """Binary cross entropy, on logits and on probabilities."""

    name = "binary_cross_entropy"
    variants = (*_REDUCTIONS, {"weighted": True}, {"logits": False}, {"logits": False, "weighted": True})

    labels: int = size(7, "Labels for each sample.")
    logits: bool = Field(True, description="The input is logits rather than probabilities.")
    weighted: bool = Field(False, description="Give each label a weight and, with logits, a pos_weight.")

    def workload(self) -> Workload:
        shape, weight = (self.rows, self.labels), Input((self.labels,), _POSITIVE, grad=False)
        values = draws.normal if self.logits else partial(draws.uniform, low=0.02, high=0.98)
        inputs = {"input": Input(shape, values), "target": Input(shape, draws.uniform, grad=False)}
        if self.weighted:
            inputs |= dict.fromkeys(("weight", "pos_weight") if self.logits else ("weight",), weight)
        function = "binary_cross_entropy_with_logits" if self.logits else "binary_cross_entropy"
        return Workload(functional, inputs, {"function": function, "reduction": self.reduction})


class RegressionLoss(Loss):
    """Squared, absolute, smooth L1 and Huber error, with gradients for both arguments."""

    name = "regression_loss"
    variants = (*_REDUCTIONS, {"function": "l1_loss"}, {"function": "smooth_l1_loss"}, {"function": "huber_loss"})

    columns: int = size(7, "Values for each sample.")
    function: Literal["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"] = Field(
        "mse_loss", description="The loss."
    )

    def workload(self) -> Workload:
        shape = (self.rows, self.columns)
        inputs = {"input": Input(shape), "target": Input(shape)}
        if self.function == "l1_loss":
            lattice = partial(kinks.off_integers, shift=0.0)
            inputs = {"input": Input(shape, kinks.off_integers), "target": Input(shape, lattice)}
        knee = {"smooth_l1_loss": {"beta": 0.5}, "huber_loss": {"delta": 0.75}}.get(self.function, {})
        return Workload(functional, inputs, {"function": self.function, "reduction": self.reduction, **knee})


class KlDiv(Probe):
    """Kullback-Leibler divergence, as in distillation."""

    name = "kl_div"
    variants = ({"log_target": True},)

    rows: int = size(10, "Samples in the batch.")
    classes: int = size(13, "Classes.")
    log_target: bool = Field(False, description="The target is given as logs.")

    def workload(self) -> Workload:
        shape = (self.rows, self.classes)
        low, high = (-4.0, 0.0) if self.log_target else (0.02, 1.0)
        inputs = {"input": Input(shape), "target": Input(shape, partial(draws.uniform, low=low, high=high))}
        options = {"function": "kl_div", "reduction": "batchmean", "log_target": self.log_target}
        return Workload(functional, inputs, options)
