"""A torch that lacks what one hook needs costs the audit that hook alone."""

import pytest
import torch
from torch._dynamo import eval_frame, output_graph

from gradlint.audit.hooks import call_hooks, training_loop
from gradlint.torch_private import reset_compiler


def unsupported(report):
    return [result for result in report.results if "does not fit this version of torch" in result.message]


@pytest.mark.parametrize(
    ("owner", "name", "listed"),
    [
        (eval_frame, "OptimizeContext", "calls of compiled functions"),
        (output_graph.OutputGraph, "call_user_compiler", "compiled graphs"),
        (torch.amp.GradScaler, "update", "GradScaler.update"),
        (torch.amp.GradScaler, "scale", "GradScaler"),
        (torch.nn, "TransformerEncoder", "TransformerEncoder"),
    ],
)
def test_a_missing_attribute_is_one_skip(audit, monkeypatch, owner, name, listed):
    weight = torch.randn(8, requires_grad=True)
    # torch.compiler.disable looks for OptimizeContext too, which a torch that had renamed it would not.
    monkeypatch.setattr(training_loop, "_eager", lambda fn, **options: fn)
    monkeypatch.delattr(owner, name)
    report = audit(lambda: weight.sin().sum().backward())
    assert [(result.op, result.status) for result in unsupported(report)] == [(listed, "skip")]
    assert name in unsupported(report)[0].message
    assert report.ok and report.coverage.backward_checked == report.coverage.backward_calls == 2


def test_without_the_hook_on_backward_passes_the_coverage_is_not_whole(audit, monkeypatch):
    monkeypatch.setattr(training_loop, "BACKWARD_ENTRY", (torch.autograd, "_renamed"))
    report = audit(lambda: torch.randn(8, requires_grad=True).sin().sum().backward())
    assert [result.op for result in unsupported(report)] == ["backward passes"]
    assert report.coverage.backward_checked < report.coverage.backward_calls


def test_a_renamed_attribute_of_dynamos_instances_is_noticed(audit, monkeypatch):
    monkeypatch.setattr(eval_frame, "OptimizeContext", type("Renamed", (), {"__init__": lambda self: None}))
    assert [result.op for result in unsupported(audit(lambda: None))] == ["calls of compiled functions"]


def test_compiled_code_still_runs_whole_without_its_hook_and_is_listed(audit, monkeypatch):
    monkeypatch.setattr(call_hooks, "around_compiled_calls", lambda enter: eval_frame.renamed)
    reset_compiler()
    weight = torch.randn(8, requires_grad=True)
    report = audit(lambda: torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True)(weight).sum().backward())
    assert torch.equal(weight.grad, weight.detach().cos())
    assert unsupported(report) and not report.findings
    assert report.coverage.backward_calls >= 2
