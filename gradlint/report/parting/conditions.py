"""Estimates how much a step magnifies errors where terms cancel, from the sizes of the tensors in its trace.

An error is in proportion to the terms of a sum, and a gap is measured against what is left of them. Each condition
here is the ratio of the two, and at least 1.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict

from gradlint.report.parting import gaps
from gradlint.report.parting.pairing import WeightPair
from gradlint.report.trace.records import Place, Sketch, Step, Weight

# A gradient that is this many times smaller than its terms is little but rounding, as that of a bias before a norm is.
_CANCELLED = 100.0
# The estimate of the terms is rough, so an input's gradient may be this many times smaller before it counts.
_ROUGHNESS = 3.0
# The terms of more elements than this do not all cancel by chance, as those of a learned scale may.
_FEW_ELEMENTS = 16


def _condition(terms: float, result: float | None) -> float:
    return max(terms / result, 1.0) if result and math.isfinite(terms) else 1.0


class RunConditions:
    """The conditions of one step of one run."""

    def __init__(self, step: Step, ranks: int) -> None:
        self._step, self._ranks = step, ranks
        self._sketches = {place.key: place.sketch for place in step.places}
        # For each module, this has the outputs of its calls that got a gradient, each with that gradient.
        self._outputs = defaultdict[str, list[tuple[Sketch, Sketch]]](list)
        for place in step.places:
            output = self._sketches.get(("output", *place.key[1:]))
            if place.role == "grad_output" and place.sketch.shape and output:
                self._outputs[place.module].append((output, place.sketch))
        self._clipping = self._estimate_clipping()

    def _terms(self, module: str, argument: Sketch, most_slope: float = 1.0) -> float:
        """Returns the norm that the gradient of a module's input or weight has if its terms do not cancel.

        The module's slope is taken to be the size of its output over that of the argument. That says little about a
        small argument, such as a bias, so the slope is capped.
        """
        norms = []
        for output, gradient in self._outputs[module]:
            slope = min(output.size / argument.size, most_slope) if argument.size else most_slope
            norms.append(slope * (gradient.norm or 0))
        return math.hypot(*norms)

    def _estimate_clipping(self) -> float:
        """Returns the factor by which the weights' gradients seem to have been shrunk since the backward pass.

        The terms of a matrix's gradient seldom cancel, so it is known how large that would have been.
        """
        factors = []
        for weight in self._step.weights:
            if weight.gradient and len(weight.value.shape) > 1 and weight.value.norm:
                terms = self._terms(weight.name.rpartition(".")[0], weight.value, math.inf) / self._ranks
                if 0 < terms < math.inf:
                    factors.append(gaps.whole(weight.gradient).norm / terms)
        return min(statistics.median(factors), 1.0) if factors else 1.0

    def of_loss(self) -> float:
        """Returns how many times a loss and its gradient may magnify a gap in the model's output.

        A softmax turns an absolute error in its logits into a relative one. A squared error is only what is left of the
        output once the target is taken away.
        """
        places = self._step.places
        used = {place.module for place in places if place.role == "grad_output" and place.sketch.shape}
        outputs = [p.sketch for p in places if p.role == "output" and p.sketch.shape and p.module in used]
        losses = [place.sketch.size for place in places if place.role == "loss"]
        if not (outputs and outputs[-1].norm and losses and min(losses) > 0):
            return 1.0
        return max(outputs[-1].size / math.sqrt(min(1, *losses)), 1.0)

    def of_input_gradient(self, place: Place) -> float:
        """A module that subtracts a mean, for example, passes back only rounding of a gradient that is even."""
        argument = self._sketches.get(("input", *place.key[1:]))
        return _condition(self._terms(place.module, argument), place.sketch.norm) if argument else 1.0

    def of_weight_gradient(self, weight: Weight, module: str) -> float:
        """`module` is the innermost one around the weight whose gradients were traced."""
        if not weight.gradient:
            return 1.0
        terms = self._terms(module, weight.value) / self._ranks * self._clipping
        return _condition(terms, gaps.whole(weight.gradient).norm)

    def terms_per_element(self, weight: Weight, module: str) -> float:
        """Returns about how many terms add up to one element of a weight's gradient: one for each token or pixel."""
        shape = weight.value.shape
        return sum(output.elements for output, _ in self._outputs[module]) / (shape[0] if shape and shape[0] else 1)


class Conditions:
    """How many times the usual gap a gradient may have, by the conditions of both runs.

    A fault that shrinks a gradient looks like terms that cancel, so one run alone counts only if little is left.
    """

    def __init__(self, old: RunConditions, new: RunConditions) -> None:
        self.old, self._new = old, new

    def of_place(self, old: Place, new: Place) -> float:
        if old.role != "grad_input":
            return 1.0
        both = self.old.of_input_gradient(old), self._new.of_input_gradient(new)
        return max(min(both) / _ROUGHNESS, max(both) / _CANCELLED, 1.0)

    def of_weight(self, pair: WeightPair, module: str) -> float:
        both = self.old.of_weight_gradient(pair.old, module), self._new.of_weight_gradient(pair.new, module)
        return max(min(both) if pair.elements <= _FEW_ELEMENTS else 1.0, max(both) / _CANCELLED)
