"""Drop-in ops on the fixed kernels, and `patch()`, which puts those kernels in place of torch's."""
