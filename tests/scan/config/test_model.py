from typing import Literal

import pytest

from gradlint.errors import InputError
from gradlint.probes import Probe
from gradlint.scan.config import values
from gradlint.scan.config.model import Config, ProbeSettings

CONFIG = Config(
    {"layer_norm": ProbeSettings({"rows": [5], "dtype": ["float16"]}, ("repeat",)), "linear": ProbeSettings()}
)


def test_select_keeps_the_configs_params_and_adds_what_it_lacks():
    narrowed = CONFIG.narrowed(["layer_norm", "relu"], [])
    assert narrowed.probes == {"layer_norm": CONFIG.probes["layer_norm"], "relu": ProbeSettings()}


def test_ignore_wins_and_must_leave_something():
    assert list(CONFIG.narrowed([], ["layer_norm"]).probes) == ["linear"]
    with pytest.raises(InputError, match="leaves no probe"):
        CONFIG.narrowed(["linear"], ["linear"])


def test_a_probes_settings_beat_the_files_and_options_beat_both():
    def shapes(config):
        return {(case.probe, case.dtype, *case.axes) for case in config.planned()[0]}

    from_file = Config(CONFIG.probes, dtype=("float32",))
    assert shapes(from_file) == {("layer_norm", "float16"), ("layer_norm", "float16", "repeat"), ("linear", "float32")}
    overridden = from_file.overridden(dtype=("bfloat16",), axes=())
    assert shapes(overridden) == {("layer_norm", "bfloat16"), ("linear", "bfloat16")}


def test_seeds_count_up_from_the_seed():
    assert {case.seed for case in CONFIG.overridden(seed=5, seeds=3).planned()[0]} == {5, 6, 7}


def test_a_run_of_too_many_cases_is_refused(monkeypatch):
    monkeypatch.setattr("gradlint.scan.config.model.MAX_CASES", 100)
    assert len(CONFIG.planned()[0]) < 100
    with pytest.raises(InputError, match="more than 100 cases"):
        CONFIG.overridden(seeds=10).planned()


def test_a_probe_without_the_dtype_is_a_skip():
    cases, (skipped,) = Config({"cdist": ProbeSettings()}, dtype=("float16",)).planned()
    assert cases == [] and (skipped.status, skipped.message) == ("skip", "It runs only in float32.")


def test_text_becomes_the_params_type():
    class Example(Probe):
        dims: Literal[1, 2] = 1
        mode: Literal["nearest-exact", "area"] = "area"
        limit: int | None = 3

    assert values.sweep(Example, "dims", ["2"]) == [2]
    assert values.sweep(Example, "mode", ["Nearest_Exact"]) == ["nearest-exact"]
    assert values.sweep(Example, "limit", ["None", "1e2"]) == [None, 100]
