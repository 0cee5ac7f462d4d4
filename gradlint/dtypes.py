"""The floating-point dtypes that probes run in, by name, without importing torch."""

from gradlint.errors import InputError, unknown

DTYPES = ("float32", "float16", "bfloat16")
LARGEST = {"float32": (2 - 2**-23) * 2.0**127, "float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127}
_ALIASES = {"fp32": "float32", "f32": "float32", "float": "float32", "fp16": "float16", "f16": "float16"}
_ALIASES |= {"half": "float16", "bf16": "bfloat16"}


def canonical(name: str) -> str:
    """Returns the dtype that `name` spells: `fp16`, `Half` and `torch.float16` are all `float16`."""
    plain = name.strip().lower().removeprefix("torch.")
    plain = _ALIASES.get(plain, plain)
    if plain in ("float64", "fp64", "double"):
        raise InputError(f"float64 is the reference, so it is not examined; expected one of {', '.join(DTYPES)}")
    if plain not in DTYPES:
        raise InputError(unknown("dtype", name, DTYPES))
    return plain
