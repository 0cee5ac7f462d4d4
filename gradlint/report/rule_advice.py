"""Describes each step rule: the property that it measures, what breaks it, and what it cannot see."""

from typing import NamedTuple

from gradlint.results import RuleName


class Description(NamedTuple):
    holds: str
    finds: str
    misses: str


DESCRIPTIONS = {
    RuleName.UNTRAINED_WEIGHTS: Description(
        "A weight that is used and meant to train gets a gradient, and an optimizer moves it.",
        "A detach, .data, no_grad, round or trip through NumPy on the only way back to weights that an optimizer "
        "holds; a reentrant checkpoint with frozen inputs; a layer that was replaced, or a model that was copied, "
        "after the optimizer was made; an optimizer that never steps. Call requires_grad_(False) on weights that are "
        "meant to stay as they are.",
        "A backbone that is left out of the optimizer is taken to be frozen on purpose, and so is a cut that begins "
        "after the weights have once trained.",
    ),
    RuleName.CONSTANT_LOSS_TERM: Description(
        "Each term of the loss that is made from trainable weights carries a gradient.",
        "A term that leaves the graph, by .item(), NumPy, torch.tensor() or detach, and is then added to the loss.",
        "Terms that are added inside compiled code, or subtracted sample by sample as a baseline is. A Python number "
        "is recognised only if it changes between two checked passes.",
    ),
    RuleName.GRADIENT_ACCUMULATION: Description(
        "What an optimizer reads is the sum of that step's backward passes.",
        "A missing zero_grad(), one inside the accumulation or between backward() and step(), and gradients that a "
        "pass for another optimizer has left.",
        "A pass whose gradients the program reads, as SAM and adversarial training do, may be dropped on purpose.",
    ),
    RuleName.UNSCALING: Description(
        "Gradients that a GradScaler has scaled are unscaled once, before they are clipped or used.",
        "Clipping before unscale_(), optimizer.step() on scaled gradients, unscaling twice or too early, and a loss "
        "that was not scaled.",
        "Loss scaling that does not use torch.amp.GradScaler's own methods, and a scale under 8.",
    ),
    RuleName.TOKEN_WEIGHTS: Description(
        "Each token weighs the same, over the micro-batches of a step and over ranks.",
        "A mean of means, where micro-batches or ranks have uneven numbers of tokens or samples.",
        "A loss that is reduced inside compiled or custom code, most uneven weights within one pass, and steps "
        "that are not checked.",
    ),
    RuleName.REPLICA_DRIFT: Description(
        "Replicas of a weight stay equal on all ranks.",
        "A forward pass through model.module, no_sync() throughout, clipping on one rank, and ranks that start from "
        "different weights.",
        "Buffers, DTensors, and weights that DDP is told to ignore. Ranks that come together again are taken for "
        "local SGD. Only rank 0 gives the result.",
    ),
    RuleName.GATHER_BACKWARD: Description(
        "A gather across ranks passes gradients back, if the loss depends on what it gathered.",
        "dist.all_gather on features that go into a contrastive loss.",
        "Other collectives, and gathers inside compiled code.",
    ),
    RuleName.SAVED_STATE: Description(
        "The backward pass reads what the forward pass saved, and no two optimizers share state.",
        "A checkpoint that recomputes with another dropout mask or other state, a write through .data, NumPy or a "
        "kernel to a saved tensor, and optimizers that take turns on the same state tensors.",
        "A write to a very small part of a large tensor, and tensors that compiled code saves.",
    ),
    RuleName.INFORMATION_LEAK: Description(
        "An output depends only on its own sample, and a next-token logit only on earlier tokens.",
        "A view in place of a transpose, a missing batch_first, a mask or convolution that sees ahead, and a loss "
        "that broadcasts a column of predictions against a vector of targets.",
        "Samples that meet in a statistic, a product or a graph are taken to do so by design. A model with sharded "
        "weights is not examined.",
    ),
}
