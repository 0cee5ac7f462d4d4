import gc
import weakref

import pytest
import torch
from torch import nn

from gradlint.audit.trace import sketches
from gradlint.report.trace.records import unpacked
from tests.audit.trace.training import train


def steps_of(report):
    return unpacked(report.trace).steps


def test_training_keeps_its_bits_and_torch_its_attributes(traced):
    attributes = dict(vars(nn.Module))
    expected, state = train("dropout", "checkpoint"), torch.get_rng_state()
    models = []
    traced(lambda: models.append(train("dropout", "checkpoint")))
    assert all(map(torch.equal, expected.parameters(), models[0].parameters()))
    assert torch.equal(state, torch.get_rng_state()) and dict(vars(nn.Module)) == attributes


def test_a_trace_keeps_no_model_alive(traced):
    def program():
        weight = weakref.ref(train(steps=1).head.weight)
        train(steps=3)
        gc.collect()
        assert weight() is None

    # That rule keeps one forward pass until a step has time for it.
    traced(program, ignore="information-leak")


def test_a_long_run_keeps_a_few_evenly_spaced_rounds(traced):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def program():
        for _ in range(100):
            model(torch.randn(4, 8)).sum().backward()
            optimizer.step()

    steps = steps_of(traced(program, every=5, at=[33]))
    assert [step.number for step in steps if step.places] == [1, 2, 20, 33, 40, 60, 80, 100]
    assert [step.number for step in steps if not step.places] == [4, 8, 16, 32, 64]


def test_a_tiny_input_and_an_evaluation_are_left_out(traced):
    def program():
        model = nn.Linear(3, 16)
        with torch.no_grad():
            model(torch.randn(50, 3))
        model(torch.tensor([[36.6, 172.0, 81.0]])).sum().backward()

    (step,) = steps_of(traced(program))
    assert [(place.role, place.sketch.shape) for place in step.places] == [
        ("output", (1, 16)),
        ("loss", ()),
        ("grad_output", (1, 16)),
    ]


def test_a_module_that_raises_does_not_become_the_caller_of_the_next(traced):
    def program():
        with pytest.raises(RuntimeError):
            nn.Sequential(nn.Linear(3, 3))(torch.randn(4, 8))
        train(steps=1)

    assert {place.caller for place in steps_of(traced(program))[0].places if place.module == "LM"} == {None}


def test_a_failure_ends_the_trace_and_not_the_audit(audit, compared, plain, monkeypatch):
    monkeypatch.setattr(sketches, "of_batch", lambda *_, **__: 1 / 0)
    report = audit(train)
    assert report.ok
    runs = compared(plain, report)
    assert runs.is_incomplete and not runs.partings and "division by zero" in runs.notes[0]
