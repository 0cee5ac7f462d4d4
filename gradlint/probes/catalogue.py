"""The built-in probes, in the order in which they are listed."""

from gradlint.probes import layer_norm

PROBES = [layer_norm.LayerNorm]
