import pytest
import torch
from torch import nn, optim


def gan(critic_steps, reuse, rounds=3):
    def program():
        generator, critic = nn.Sequential(nn.Linear(8, 4), nn.Tanh()), nn.Linear(4, 1)
        ours, theirs = optim.Adam(generator.parameters()), optim.RMSprop(critic.parameters())
        for _ in range(rounds):
            for _ in range(critic_steps):
                theirs.zero_grad()
                fake = generator(torch.randn(6, 8))
                critic(fake.detach()).square().mean().backward()
                theirs.step()
            ours.zero_grad()
            critic(fake if reuse else generator(torch.randn(6, 8))).square().mean().backward()
            ours.step()

    return program


def test_a_backward_pass_that_comes_after_another_optimizers_step_is_checked(audit, planted):
    assert {result.status for result in audit(gan(1, reuse=True)).results} == {"pass"}
    with planted(torch.ops.aten.tanh_backward.default, in_float64=False):
        assert [finding.op for finding in audit(gan(1, reuse=True)).findings] == ["tanh"]


@pytest.mark.parametrize("reuse", [False, True])
def test_a_network_that_trains_only_between_rounds_is_checked_when_it_comes_again(audit, planted, reuse):
    with planted(torch.ops.aten.tanh_backward.default, in_float64=False):
        short, report = audit(gan(5, reuse, rounds=1)), audit(gan(5, reuse), budget=1e6)
    assert [r.status for r in short.results if "Adam.step" in r.message and "--at 6" in r.message] == ["skip"]
    assert [finding.op for finding in report.findings] == ["tanh"] and report.coverage.steps == 15
    assert {result.status for result in report.results if result.op == "Adam.step"} == {"pass"}


@pytest.mark.parametrize("new_model", [False, True])
@pytest.mark.parametrize("lifetime", [1, 5])
def test_an_optimizer_that_replaces_another_goes_on_counting(audit, new_model, lifetime):
    def program():
        layer, kept = nn.Linear(4, 4), []
        for kind in (optim.SGD, optim.SGD, optim.SGD, optim.Adam):
            layer = nn.Linear(4, 4) if new_model and lifetime > 1 else layer
            kept.append(kind(layer.parameters(), 0.01))
            for _ in range(lifetime):
                layer(torch.randn(2, 4)).sum().backward()
                kept[-1].step()

    report = audit(program)
    assert report.coverage.steps == 4 * lifetime
    assert {result.status for result in report.results if result.op == "Adam.step"} == {"pass"}


def test_an_optimizer_that_steps_in_the_backward_pass_is_listed(audit):
    weight = nn.Parameter(torch.randn(8))
    optimizer = optim.SGD([weight], 0.1)
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    report = audit(lambda: weight.sin().sum().backward())
    assert [result.status for result in report.results if result.op == "SGD.step"] == ["skip"]


@pytest.mark.parametrize("when", ["pre", "post"])
def test_what_a_step_hook_does_is_no_wrong_step(audit, net, train, when):
    def clip(*_):
        for param in model.parameters():
            param.grad.clamp_(-1e-3, 1e-3)
            param.data.clamp_(-0.1, 0.1)

    model = net()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    getattr(optimizer, f"register_step_{when}_hook")(clip)
    report = audit(lambda: train(model, optimizer=optimizer))
    assert {result.status for result in report.results if result.op == "SGD.step"} == {"pass"}
    assert not report.findings


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.distributions.Beta(x.exp(), x.exp() + 1).rsample(),
        lambda x: torch.distributions.Gamma(x.exp(), 1.0).rsample(),
        lambda x: nn.functional.embedding(torch.randint(10, (20,)), x, scale_grad_by_freq=True),
        lambda x: nn.functional.embedding(torch.randint(10, (20,)), x, max_norm=1.0),
    ],
)
def test_torchs_own_gradients_that_are_not_derivatives_are_no_finding(audit, fn):
    weight = nn.Parameter(torch.randn(10, 8))
    report = audit(lambda: fn(weight).sin().sum().backward())
    assert report.coverage.backward_checked and not report.findings


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_dummy_batch_of_zeros_is_no_finding(audit, norm):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm(8))
    report = audit(lambda: model(torch.zeros(1, 3, 16, 16)))
    assert report.coverage.calls == 2 and not report.findings


def test_a_model_that_fits_its_data_is_no_finding(audit):
    labels = torch.randint(10, (32,))
    targets = nn.functional.one_hot(labels, 10).float()
    logits = (torch.randn(32, 10) / 2 + 28 * targets - 14).requires_grad_()

    def program():
        nn.functional.cross_entropy(logits / 2, labels).backward()
        nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()

    report = audit(program)
    assert report.coverage.backward_calls == 3 and not report.findings


def test_a_closure_keeps_its_arguments_and_one_that_is_never_called_is_listed(audit):
    class Searching(torch.optim.SGD):
        def step(self, closure, *, searches):
            return closure(scale=2) if searches else None

    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, seen = Searching([weight], lr=0.1), []

    def program():
        weight.square().sum().backward()
        for searches in (True, False):
            optimizer.step(lambda scale: seen.append(scale), searches=searches)

    assert any("did not call it" in result.message for result in audit(program).results) and seen == [2]


def test_checks_that_wait_run_before_the_process_group_ends(audit):
    from torch.distributed import HashStore, destroy_process_group, get_rank, init_process_group

    class TimesRank(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return (3 + get_rank()) * grad

    def program():
        init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        try:
            TimesRank.apply(torch.randn(8, requires_grad=True)).square().sum().backward()
        finally:
            destroy_process_group()

    assert [(finding.op, finding.status) for finding in audit(program).findings] == [("TimesRank", "fail")]
