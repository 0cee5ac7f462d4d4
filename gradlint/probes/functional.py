"""The workload function of the probes that choose among several functions of torch.nn.functional."""

from typing import Any


def functional(input: Any, function: str, **options: Any) -> Any:
    import torch.nn.functional as F

    # A leaf cannot be changed in place.
    return getattr(F, function)(input.clone() if options.get("inplace") else input, **options)
