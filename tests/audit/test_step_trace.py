"""Optimizers for which there is no formula, whose steps are judged by following their ops."""

import itertools

import pytest
import torch
from torch import nn, optim


class Custom(optim.Optimizer):
    """Applies `rule(param, state, lr)` to each parameter."""

    def __init__(self, params, rule, lr):
        super().__init__(params, {"lr": lr})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            self.rule(param, self.state[param], self.param_groups[0]["lr"])


def lion(param, state, lr):
    momentum = state.setdefault("momentum", torch.zeros_like(param))
    param.data.add_(momentum.lerp(param.grad, 0.1).sign(), alpha=-lr)
    momentum.lerp_(param.grad, 0.01)


def decayed(param, state, lr):
    param.mul_(1 - lr / 10).add_(param.grad.sign(), alpha=-lr)


def rebinding(param, state, lr):
    param.data = param - lr * param.grad.sign()


def through_float32(param, state, lr):
    param.copy_(param.float().add_(param.grad.sign(), alpha=-lr))


def kahan(param, state, lr):
    remainder = state.setdefault("remainder", torch.zeros_like(param)).add_(param.grad.sign(), alpha=-lr)
    old = param.clone()
    param.add_(remainder)
    remainder.add_(old.sub_(param))


def master_weights(param, state, lr):
    param.copy_(state.setdefault("master", param.float()).add_(param.grad.sign(), alpha=-lr))


def master_weights_outside_the_state(param, state, lr):
    param.copy_(vars(param).setdefault("master", param.float()).add_(param.grad.sign(), alpha=-lr))


def stochastic_by_bits(param, state, lr):
    exact = param.float().add_(param.grad.sign(), alpha=-lr)
    bits = torch.randint_like(exact, 1 << 16, dtype=torch.int32).add_(exact.view(torch.int32))
    param.copy_(bits.bitwise_and_(-(1 << 16)).view(torch.float32))


def stochastic_by_noise(param, state, lr):
    exact = param.float().add_(param.grad.sign(), alpha=-lr)
    spacing = exact.abs().log2().floor().exp2() / 128
    param.copy_(exact + (torch.rand_like(exact) - 0.5) * spacing)


def native(param, state, lr):
    param.detach().numpy()[...] -= lr * param.grad.numpy()


def partly_native(param, state, lr):
    native(param, state, lr)
    param.mul_(0.99)


def trained(make, dtype=torch.float32, steps=2):
    torch.manual_seed(0)
    layer = nn.Linear(70, 50, bias=False).to(dtype)
    optimizer = make(layer.parameters())
    for _ in range(steps):
        layer.weight.grad = torch.randn_like(layer.weight)
        optimizer.step()
    return layer.weight


def custom(rule, lr=1e-3):
    return lambda params: Custom(params, rule, lr)


def torchs(name, **options):
    missing = pytest.mark.skipif(not hasattr(optim, name), reason=f"this torch has no {name}")
    return pytest.param(lambda params: getattr(optim, name)(params, **options), marks=missing, id=name)


def steps_of(report):
    return [result for result in report.results if result.op.endswith(".step")]


@pytest.mark.parametrize(
    "make", [custom(lion), custom(rebinding), torchs("Muon"), torchs("Adafactor"), torchs("Adafactor", foreach=True)]
)
def test_a_sound_step_passes_with_the_same_bits(audit, make):
    weights = []
    report = audit(lambda: weights.append(trained(make)))
    assert torch.equal(weights[0], trained(make))
    assert {result.status for result in report.results if result.op != "repeated calls"} == {"pass"}
    judged = [result for result in steps_of(report) if result.gradients]
    assert len(judged) == 2 and all("own step" in result.note for result in judged)
    assert all("update" in [tensor.name for tensor in result.gradients] for result in judged)


def test_only_ops_that_samples_cannot_show_are_calls_of_their_own(audit):
    def normalised(param, state, lr):
        gram = torch.mm(param.grad, param.grad.T, out=param.new_empty(50, 50))
        param.sub_(param.grad / gram.norm(), alpha=lr)

    assert {result.op for result in audit(lambda: trained(custom(lion))).results} == {"Custom.step"}
    results = audit(lambda: trained(custom(normalised))).results
    assert {(result.op, result.status) for result in results} == {(op, "pass") for op in ("Custom.step", "mm", "norm")}


@pytest.fixture
def spoil():
    """Replaces the float32 CPU kernel of an in-place op by one whose change is `factor` times the right one."""
    library = torch.library.Library("aten", "IMPL")

    def spoil(op, factor):
        def kernel(tensor, *args, **kwargs):
            old = tensor.clone()
            op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), tensor, *args, **kwargs)
            return tensor.copy_(old + factor * (tensor - old)) if tensor.dtype == torch.float32 else tensor

        library.impl(op, kernel, "BackendSelect")

    yield spoil
    library._destroy()


@pytest.mark.parametrize("factor", [0.0, 1.02])
@pytest.mark.parametrize(
    ("op", "named"), [(torch.ops.aten.addcmul_.default, "update"), (torch.ops.aten.lerp_.Scalar, "the result of lerp_")]
)
def test_a_wrong_kernel_is_found_and_named(audit, spoil, op, named, factor):
    def rule(param, state, lr):
        momentum = state.setdefault("momentum", torch.zeros_like(param)).lerp_(param.grad, 0.1)
        param.addcmul_(momentum, param.grad.abs(), value=-lr)

    spoil(op, factor)
    findings = [f for f in audit(lambda: trained(custom(rule))).findings if f.cause != "lost updates"]
    assert {(finding.op, finding.status, finding.cause) for finding in findings} == {
        ("Custom.step", "fail", "wrong step")
    }
    assert findings[0].message.startswith(named)


def test_the_optimizers_code_never_runs_again(audit):
    counter, generator = itertools.count(1), torch.Generator().manual_seed(0)

    def noisy(param, state, lr):
        param.add_(torch.randn(param.shape, generator=generator) + param.grad, alpha=-lr / next(counter))

    assert {result.status for result in steps_of(audit(lambda: trained(custom(noisy))))} == {"pass"}
    fresh = torch.Generator().manual_seed(0)
    for _ in range(2):
        torch.randn(50, 70, generator=fresh)
    assert next(counter) == 3 and torch.equal(generator.get_state(), fresh.get_state())


@pytest.mark.parametrize("rule", [native, partly_native])
def test_a_step_that_writes_out_of_sight_is_a_skip(audit, rule):
    results = steps_of(audit(lambda: trained(custom(rule))))
    assert {result.status for result in results} == {"skip"}
    assert all("out of sight" in result.message for result in results)


@pytest.mark.parametrize(
    "make",
    [
        *(custom(rule, 1e-5) for rule in (lion, rebinding, through_float32)),
        torchs("Muon", lr=1e-5),
        torchs("Adafactor", lr=1e-5),
    ],
)
def test_lost_updates_are_reported(audit, make):
    [finding] = audit(lambda: trained(make, torch.bfloat16)).findings
    assert finding.cause == "lost updates" and "of the update to the weights" in finding.message


@pytest.mark.parametrize(
    "rule", [kahan, master_weights, master_weights_outside_the_state, stochastic_by_bits, stochastic_by_noise]
)
def test_an_optimizer_that_makes_up_for_rounding_loses_nothing(audit, rule):
    report = audit(lambda: trained(custom(rule, 1e-5), torch.bfloat16))
    assert {result.status for result in steps_of(report)} == {"pass"} and not report.findings


def test_a_lost_weight_decay_is_reported(audit):
    [finding] = audit(lambda: trained(custom(decayed), torch.bfloat16)).findings
    assert finding.cause == "lost updates" and "of the weight decay" in finding.message
    assert not audit(lambda: trained(custom(decayed))).findings


def test_calls_after_a_step_that_raised_are_still_recorded(audit):
    def program():
        with pytest.raises(ZeroDivisionError):
            trained(custom(lambda *_: 1 / 0))
        torch.randn(8).sin()

    assert "sin" in {result.op for result in audit(program).results}


def test_a_closure_that_runs_many_times_is_recorded_and_its_step_judged(audit):
    def program():
        weight = nn.Parameter(torch.randn(40))
        optimizer = optim.LBFGS([weight], max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := weight.cosh().sum()).backward()
            return loss

        optimizer.step(closure)

    results = audit(program).results
    assert {(r.op, r.status) for r in results if r.op in ("cosh", "LBFGS.step")} == {
        ("cosh", "pass"),
        ("LBFGS.step", "pass"),
    }


def test_scalars_and_gradients_in_one_buffer(audit):
    def program():
        params, buffer = [nn.Parameter(torch.randn(shape)) for shape in ((), (1,), (30,), (30,))], torch.randn(62)
        for param, part in zip(params, buffer.split([1, 1, 30, 30]), strict=True):
            param.grad = part.view(param.shape)
        Custom(params, lion, 1e-3).step()

    results = steps_of(audit(program, at=[1]))
    assert [result.status for result in results] == ["pass"] * 4
