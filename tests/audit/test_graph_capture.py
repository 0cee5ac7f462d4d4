"""The audit leaves a graph capture alone. The stand-in has a capture flag, under which it counts each sync."""

from tests.stand_in.launch import needs_stand_in, script

SOURCE = """
from contextlib import nullcontext
import torch, gradlint


def train(steps, captured):
    "Returns what the device was asked to do during the captured step."
    torch.manual_seed(0)
    layers = [torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)]
    model = torch.nn.Sequential(*layers).to("standin")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    inputs = torch.randn(4, 8).to("standin")
    for step in range(1, steps + 1):
        with torch.standin.counted() as counts, torch.standin.capture() if step == captured else nullcontext():
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
        if step == captured:
            in_capture = counts
    return in_capture


# The captured step is the first; is checked; has jobs that wait for it; and has NaN readings that are overdue.
for captured in (1, 2, 3, 17):
    alone = train(captured, captured)
    with gradlint.watch(save=False, budget=1e-9) as watcher:
        watched = train(captured, captured)
    assert watched == alone and alone.syncs_in_capture == 0, (captured, watched, alone)
    report = watcher.report
    assert [result.status for result in report.results if result.op == "a captured graph"] == ["skip"]
    assert not report.findings, report.findings
    assert not any("gradlint itself" in result.message for result in report.results), report.results
    assert report.coverage.checked_steps < captured and report.coverage.checked < report.coverage.calls
    assert report.ok == (captured > 1)

replays = []


class Graphed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        replays.append(x.device.type)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


with gradlint.watch(save=False) as watcher:
    Graphed.apply(torch.ones(4, device="standin", requires_grad=True)).sum().backward()
(graphed,) = [result for result in watcher.report.results if result.op == "Graphed"]
assert (graphed.status, replays) == ("skip", ["standin"]) and "captured graph" in graphed.message
"""


@needs_stand_in
def test_a_captured_step_runs_as_if_unwatched_and_never_looks_checked():
    script("h100", SOURCE)
