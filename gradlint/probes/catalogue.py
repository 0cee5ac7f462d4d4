"""Collects the built-in probes: each class that sets a `name` in one of these modules."""

from importlib import import_module

from gradlint.probes import Probe

# Probes are listed and run in this order, and within a module in the order of their definitions.
MODULES = (
    "roi_align",
    "embedding",
    "sync_batch_norm",
    "layer_norm",
    "grad_scaler",
    "matmul",
    "grouped_mm",
    "scaled_mm",
    "convolution",
    "attention",
    "flex_attention",
    "rotary",
    "normalization",
    "vector_norms",
    "softmax",
    "losses",
    "ctc",
    "activations",
    "pooling",
    "resampling",
    "indexing",
    "reductions",
    "elementwise",
    "copies",
    "recurrent",
    "detection",
    "optimizers",
    "muon",
    "clipping",
    "dropout",
    "distributed_ddp",
    "distributed_fsdp",
    "distributed_collectives",
    "distributed_scaler",
)

PROBES = [
    value
    for module in MODULES
    for value in vars(import_module(f"gradlint.probes.{module}")).values()
    if isinstance(value, type(Probe)) and issubclass(value, Probe) and "name" in vars(value)
]
