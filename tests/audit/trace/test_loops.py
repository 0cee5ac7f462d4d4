"""Loops with several models, evaluations and transforms are compared like with like."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradlint.report.parting.reports import headline
from tests.audit.trace.test_parting import where
from tests.audit.trace.training import scale_input_gradient


def gan(*options):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 32), nn.Tanh())
    critic = nn.Sequential(nn.Linear(32, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))
    if "wrong_backward" in options:
        scale_input_gradient(generator[2], 1.1)
    optimizers = [torch.optim.Adam(model.parameters(), 2e-4) for model in (critic, generator)]

    def update(optimizer, samples, label):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled="autocast" in options):
            loss = F.binary_cross_entropy_with_logits(critic(samples), label)
        loss.backward()
        optimizer.step()

    for _ in range(3):
        fake = generator(torch.randn(32, 16))
        update(optimizers[0], torch.cat([fake.detach(), torch.randn(32, 32)]), torch.arange(64.0)[:, None] // 32)
        update(optimizers[1], fake, torch.ones(32, 1))


def test_two_models_of_one_class_keep_their_names(compared):
    assert where(compared(gan, partial(gan, "autocast"))) == []
    assert where(compared(gan, partial(gan, "wrong_backward"))) == [("backward", 2, "Sequential.2")]


def classifier(*options, batch=16, steps=2):
    torch.manual_seed(0)
    samples, labels = torch.rand(64, 4, 8), torch.randint(10, (64,))
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 10))
    transform, criterion, average = nn.Tanh(), nn.CrossEntropyLoss(), copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loss_of(model, indices):
        inputs = torch.stack([transform(samples[index]) for index in indices])
        with torch.autocast("cpu", enabled="autocast" in options):
            loss = criterion(model(inputs), labels.roll(int("other_labels" in options))[indices])
            if "teacher" not in options:
                return loss
            with torch.no_grad():
                target = average(inputs)
            return loss + F.mse_loss(model(inputs + 0.02), target)

    for step in range(steps):
        if "evaluated" in options:
            with torch.set_grad_enabled("with_gradients" in options):
                loss_of(average if "average" in options else model.eval(), torch.arange(40, 64))
            model.train()
        parts = torch.arange(step * batch, (step + 1) * batch).chunk(2 if "accumulated" in options else 1)
        for part in parts:
            (loss_of(model, part) / len(parts)).backward()
        optimizer.step()
        if "never_zeroed" not in options:
            optimizer.zero_grad()
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5 if "other_decay" in options else 0.01)


@pytest.mark.parametrize("options", ["evaluated", "evaluated with_gradients", "evaluated average", "accumulated"])
def test_evaluations_and_transforms_are_no_part_of_a_step(compared, options):
    runs = compared(classifier, partial(classifier, *options.split()))
    assert where(runs) == [] and not runs.notes


def test_the_further_passes_of_a_line_search_are_not_added_to_the_first(compared):
    def program(iterations):
        torch.manual_seed(0)
        model, inputs = nn.Linear(16, 16), torch.randn(8, 16)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=iterations)

        def closure():
            optimizer.zero_grad()
            (loss := model(inputs).square().mean()).backward()
            return loss

        optimizer.step(closure)

    assert where(compared(partial(program, 3), partial(program, 4))) == [("optimizer", 1, None)]


def test_a_loop_without_an_optimizer_is_not_said_to_agree(compared):
    def program():
        torch.manual_seed(0)
        nn.Linear(16, 16)(torch.randn(8, 16)).sum().backward()

    runs = compared(program, program)
    assert runs.is_incomplete and "only in part" in headline(runs) and "no weight's gradient" in runs.notes[0]


def test_other_models_part_in_their_weights(compared, plain):
    (parting,) = compared(plain, classifier).partings
    assert parting.kind.value == "initial weights" and "no weight in common" in parting.message


def test_a_run_that_ends_early_is_said_to(compared):
    runs = compared(classifier, partial(classifier, steps=1))
    assert where(runs) == [] and runs.notes == ["the last traced step is 2 in OLD and 1 in NEW"]
