"""The formulas that a user gives for custom Functions."""

import sys
from types import ModuleType

import pytest

from gradlint.audit.settings import Settings
from gradlint.errors import InputError


class Swish:
    pass


def formulas_in(tmp_path, source):
    (path := tmp_path / "formulas.py").write_text(source)
    return Settings(references_file=path).formulas


def test_a_formula_is_found_by_class_or_by_name():
    formulas = Settings(references={Swish: abs, "Gelu": round}).formulas
    assert formulas.formula_for(Swish, "Swish") is abs
    assert formulas.formula_for(object, "Gelu") is round
    assert formulas.formula_for(object, "Swish") is None


def test_a_formula_that_no_call_asked_for_is_named():
    formulas = Settings(references={Swish: abs, "Gelu": round, "Gleu": round}).formulas
    formulas.formula_for(object, "Gelu")
    assert formulas.unused() == ["Gleu", "Swish"]


@pytest.mark.parametrize(
    ("references", "message"), [([abs], "must be a dict"), ({3: abs}, "the key 3"), ({"Swish": 3}, "not int")]
)
def test_bad_references_are_refused_at_once(references, message):
    with pytest.raises(InputError, match=message):
        Settings(references=references)


def test_a_missing_or_malformed_file_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="cannot read"):
        Settings(references_file=tmp_path / "missing.py")
    with pytest.raises(InputError, match="not valid Python"):
        formulas_in(tmp_path, "REFERENCES = {")


@pytest.mark.parametrize(
    ("source", "message"),
    [("import no_such_module", "no_such_module"), ("x = 1", "does not define"), ("REFERENCES = 1", "must be a dict")],
)
def test_the_file_runs_only_on_first_use(tmp_path, source, message):
    formulas = formulas_in(tmp_path, source)
    with pytest.raises(InputError, match=message):
        formulas.formula_for(Swish, "Swish")


def test_the_file_may_import_the_running_script_without_starting_it_again(tmp_path, monkeypatch):
    (tmp_path / "my_training.py").write_text("raise RuntimeError('started again')")
    script = ModuleType("__main__")
    vars(script).update(__file__=str(tmp_path / "my_training.py"), Swish=Swish)
    monkeypatch.setitem(sys.modules, "__main__", script)
    formulas = formulas_in(tmp_path, "from my_training import Swish\nREFERENCES = {Swish: abs}")
    assert formulas.formula_for(Swish, "Swish") is abs
    assert "my_training" not in sys.modules
