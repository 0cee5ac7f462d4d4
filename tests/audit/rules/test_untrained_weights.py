import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint

RULE = "untrained-weights"
CUTS = {
    "detach": lambda layer, x: layer(x).detach(),
    "data": lambda layer, x: layer(x).data,
    "sign": lambda layer, x: layer(x).sign(),
    "compare": lambda layer, x: (layer(x) > 0).float(),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", CUTS)
def test_a_cut_fails_on_its_own_line(found, loop, layers, name):
    first, last = layers
    [(status, rule, line)] = found(loop(lambda x: last(CUTS[name](first, x)).square().mean(), *layers))
    assert (status, rule) == ("fail", RULE) and line.startswith(f'"{name}"')


def test_no_grad_may_freeze_a_part_of_an_optimizers_weights_but_not_all(found, loop, layers):
    first, last = layers

    def loss(x):
        with torch.no_grad():
            hidden = first(x)
        return last(hidden).square().mean()

    def with_an_optimizer_each():
        optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in layers]
        for _ in range(4):
            loss(torch.randn(6, 8)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert found(loop(loss, *layers)) == [("warn", RULE, "with torch.no_grad():")]
    assert found(with_an_optimizer_each) == [("fail", RULE, "with torch.no_grad():")]


def test_a_finding_names_the_weights_and_is_ignored_by_the_rules_name(audit, loop):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).detach())

    model = Model(nn.Linear(8, 8), nn.Linear(8, 8))
    program = loop(lambda x: model(x).square().mean(), model)
    [finding] = audit(program).findings
    assert finding.weights == ("Model.0.weight", "Model.0.bias") and "50% of the trainable weights" in finding.message
    ignored = audit(program, ignore=[RULE])
    assert ignored.ok and [result.status for result in ignored.results if result.op == RULE] == ["skip"]


def test_a_trip_through_numpy_is_a_warning(found, loop, layers):
    first, last = layers
    program = loop(lambda x: last(torch.from_numpy(first(x).detach().numpy())).square().mean(), *layers)
    assert [finding[:2] for finding in found(program)] == [("warn", RULE)]


def test_frozen_unused_and_straight_through_weights_are_silent(found, loop, layers):
    first, last = layers
    frozen, unused = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8)

    def loss(x):
        hidden = first(frozen(x).detach())
        unused(hidden)
        return last(hidden + (hidden.round() - hidden).detach()).square().mean()

    assert not found(loop(loss, *layers, frozen, unused))


def test_a_target_network_in_the_optimizer_is_silent(found, loop):
    online = nn.Linear(8, 3)
    target = copy.deepcopy(online)
    assert not found(loop(lambda x: (online(x) - target(x + 1).detach()).square().mean(), online, target))


def test_weights_that_train_after_a_frozen_stage_are_silent(found, loop, layers):
    (first, last), steps = layers, iter(range(100))

    def loss(x):
        with torch.set_grad_enabled(next(steps) >= 20):
            hidden = first(x)
        return last(hidden).square().mean()

    assert not found(loop(loss, *layers, steps=23))


def test_a_backbone_may_be_left_out_of_the_optimizer_but_a_head_may_not(found, loop, layers):
    first, last = layers

    def loss(x):
        return last(first(x)).square().mean()

    assert not found(loop(loss, last))
    assert [finding[:2] for finding in found(loop(loss, first))] == [("warn", RULE)]


def test_an_optimizer_of_the_model_that_was_copied_fails(found, loop, layers):
    original = nn.Sequential(*layers)
    model = copy.deepcopy(original)
    assert [finding[:2] for finding in found(loop(lambda x: model(x).square().mean(), original))] == [("fail", RULE)]


def test_master_weights_stand_in_for_the_models(found):
    model = nn.Linear(8, 3).bfloat16()
    masters = [param.detach().float().requires_grad_() for param in model.parameters()]
    optimizer = torch.optim.SGD(masters, 1e-6)

    def program():
        for _ in range(3):
            model(torch.randn(6, 8).bfloat16()).square().mean().backward()
            for master, param in zip(masters, model.parameters(), strict=True):
                master.grad, param.grad = param.grad.float(), None
            optimizer.step()

    assert not found(program)


@pytest.mark.parametrize(("rate", "steps", "words"), [(0.0, True, "moved none"), (0.1, False, "never stepped")])
def test_an_optimizer_that_moves_nothing_is_a_warning(audit, layers, rate, steps, words):
    optimizer = torch.optim.SGD(layers[0].parameters(), rate)

    def program():
        for _ in range(10):
            optimizer.zero_grad()
            layers[0](torch.randn(6, 8)).square().mean().backward()
            if steps:
                optimizer.step()

    [finding] = audit(program).findings
    assert finding.status == "warn" and words in finding.message


def test_lazy_layers_and_an_orthogonal_initialisation_are_followed(audit, loop):
    def program():
        lazy, last = nn.LazyLinear(8), nn.Linear(8, 3)
        nn.init.orthogonal_(last.weight)
        loop(lambda x: last(lazy(x).detach()).square().mean(), lazy, last)()

    assert [(finding.op, len(finding.weights)) for finding in audit(program).findings] == [(RULE, 2)]


def test_a_model_that_is_freed_after_a_few_steps_is_not_said_never_to_move():
    with gradlint.watch(save=False) as watcher:
        for _ in range(4):
            model = torch.nn.Linear(8, 4)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
    assert not watcher.report.findings


def test_a_model_that_is_gone_after_its_first_step_is_not_said_to_stand_still(found):
    def program():
        for _ in range(6):
            model = nn.Linear(8, 3)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            model(torch.randn(6, 8)).square().mean().backward()
            optimizer.step()
            del model, optimizer
            gc.collect()

    assert not found(program, every=1, budget=1e6)
