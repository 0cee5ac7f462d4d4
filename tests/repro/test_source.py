import math
from functools import partial
from textwrap import indent as pushed_in

import pytest

from gradlint.errors import InputError
from gradlint.probes import layer_norm, unscale
from gradlint.repro.source import Listing

LIMITS = {"low": -math.inf, "names": ("a'b",)}


def main(text: "Undefined", depth: int = len(LIMITS)) -> str:  # noqa: F821
    return main(pushed_in(text, " "), depth - 1) if depth else f"{text}{LIMITS} {math.pi:.2f}"


def rebuilt(*values):
    listing, scope = Listing([__name__], reserved=["main"]), {}
    expressions = listing.expression(values)
    exec("\n".join([listing.top(), *listing.take_definitions()]), scope)
    assert "main" not in scope
    return eval(expressions, scope)


def test_a_function_brings_its_constants_and_imports_and_leaves_reserved_names_free():
    (copy,) = rebuilt(partial(main, "x"))
    assert copy() == main("x")


def test_functions_of_the_same_name_stay_apart():
    first, second = rebuilt(layer_norm.formula, unscale.formula)
    assert (first.__code__.co_varnames[0], second.__code__.co_varnames[0]) == ("input", "scale")


@pytest.mark.parametrize(("value", "cause"), [(lambda: 0, "top-level"), (object(), "cannot be printed")])
def test_what_cannot_be_printed_is_refused(value, cause):
    with pytest.raises(InputError, match=cause):
        rebuilt(value)
