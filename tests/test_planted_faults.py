"""benchmarks/planted_faults counts as caught what a scan would report, and its cover loses nothing."""

import random
import re
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch

from benchmarks.planted_faults import cover, effects, faults, stock, triggers, unseen
from benchmarks.planted_faults.planting import Planting
from benchmarks.planted_faults.trials import Trials, by_target
from gradlint.call.call import Call
from gradlint.probes.registry import installed
from gradlint.scan.axes import EAGER
from gradlint.scan.plan import plan
from gradlint.scan.run_case import examine

CPU = torch.device("cpu")
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore")]


def trials_of(name, folder, **sweeps):
    cases = plan(installed().find(name), sweeps, axes=[axis for axis in EAGER if axis not in ("threshold", "long_sum")])
    return Trials(next(by_target(cases)), {case.id: examine(case, CPU) for case in cases}, folder)


@pytest.mark.parametrize("name", ["linear", "max_pool", "adam"])
def test_a_verdict_is_that_of_a_scan_whose_kernel_has_the_fault(name, tmp_path, monkeypatch):
    trials, run, verdicts = trials_of(name, tmp_path), Call.run, []
    for fault in faults.drawn(trials.traits, name, 12) + faults.drawn(trials.traits, name, 4, unseen.FAMILIES):
        if not len(firing := numpy.flatnonzero(trials.fires(fault))):
            continue
        index, (effect, *arguments), (part, tensor) = random.Random(0).choice(firing), fault.effect, fault.result
        place = effects.Place(Planting(trials.cases[index]), part, tensor)
        spoiled = {tensor: effect(place.sound, place, *arguments)}

        def faulty(call, part=part, spoiled=spoiled):
            sound = run(call)
            return replace(sound, **{part: getattr(sound, part) | spoiled})

        verdicts.append(trials.catches(index, fault))
        with monkeypatch.context() as patched:
            patched.setattr(Call, "run", faulty)
            result = examine(trials.cases[index], CPU)
        assert (result.status in ("warn", "fail")) == verdicts[-1], (result.id, fault)
    assert verdicts.count(True) > 40 and verdicts.count(False) > 3


def test_the_cover_catches_every_fault_that_any_case_does_with_fewer_cases(tmp_path):
    trials = trials_of("softmax", tmp_path)
    planted, costs = faults.drawn(trials.traits, "cover", 15), {case.id: 1.0 for case in trials.cases}
    ranking = dict(cover.ranked(trials, dict.fromkeys(planted, 1.0), costs, kept=(), least=0.5))

    def caught_by(ids):
        among = numpy.array([case.id in ids for case in trials.cases])
        return [any(trials.catches(i, f) for i in numpy.flatnonzero(trials.fires(f) & among)) for f in planted]

    assert caught_by(ranking) == caught_by(costs) and sum(caught_by(ranking)) > 50
    assert len(ranking) < len(costs) / 3 and list(ranking.values()) == sorted(ranking.values(), reverse=True)


def test_a_formula_stands_in_for_a_gpu_kernel_on_the_inputs_that_it_takes(tmp_path):
    trials = trials_of("attention", tmp_path, target=["cudnn"])
    assert {case.dtype for case in trials.cases} == {"float16", "bfloat16"}
    fault = faults.Fault("layout", ((triggers.on_fast_path,),), (effects.scaled, 0.5), ("gradients", "value"))
    assert trials.fires(fault)[0] and trials.catches(0, fault)


def test_the_table_of_stock_kinds_has_every_probe_that_the_page_lists():
    page = (Path(__file__).parents[1] / "docs/stock-findings.md").read_text(encoding="utf-8")
    # The default scan has no case of the higher-order axes.
    page = re.sub(r"## Forward mode and second derivatives.*?(?=\n## )", "", page, flags=re.DOTALL)
    rows = [row for row in re.findall(r"^\| (`.*)", page, re.MULTILINE) if "compiled" not in row]
    listed = {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[0])} & installed().probes.keys()
    assert len(listed) > 20 and listed <= {name for kind in stock.KINDS for name in kind.probes.split()}
