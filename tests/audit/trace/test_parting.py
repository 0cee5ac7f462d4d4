"""Two runs of a real model part at the place where they were made to, and nowhere else."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradlint.report import store
from gradlint.report.parting.gaps import Gap
from gradlint.report.parting.noise import Noise
from tests.audit.trace import training
from tests.audit.trace.training import LM, saved, scale_input_gradient, train


def where(runs):
    return [(parting.kind.value, parting.step, parting.module) for parting in runs.partings]


@pytest.mark.parametrize(
    "options",
    [
        "bfloat16",
        "autocast",
        "float16",
        "accumulated",
        "reordered",
        "checkpoint",
        "reentrant",
        "compiled",
        "compiled_in_place",
        "compiled_loss autocast",
    ],
)
def test_other_ways_to_compute_the_same_step_agree(compared, plain, options):
    runs = compared(plain, partial(train, *options.split()))
    assert where(runs) == [] and not runs.notes and runs.whole_steps == [1, 2]


def test_autocast_inside_compiled_code_is_allowed_for(compared):
    assert where(compared(partial(train, "compiled_loss"), partial(train, "compiled_loss", "autocast"))) == []


def scale_output(name, factor=1.01):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda _, inputs, output: output * factor)


def attend_everywhere(model):
    model.blocks[1].attend = lambda q, k, v, is_causal: F.scaled_dot_product_attention(q, k, v)


def cut_keys(model):
    model.blocks[0].attend = lambda q, k, v, **mask: F.scaled_dot_product_attention(q, k.detach(), v, **mask)


def spoil_gradient(model):
    model.blocks[0].mlp[0].weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([7]), 0))


@pytest.mark.parametrize(
    ("change", "kind", "module"),
    [
        (scale_output("blocks.0.mlp.1"), "forward", "LM.blocks.0.mlp.1"),
        (attend_everywhere, "forward", "LM.blocks.1"),
        (lambda model: scale_input_gradient(model.blocks[1].norm, 1.01), "backward", "LM.blocks.1.norm"),
        # Its input has a second user, the residual.
        (lambda model: scale_input_gradient(model.blocks[0].mlp[0], 0.99), "backward", "LM.blocks.0.mlp.0"),
        (cut_keys, "backward", "LM.blocks.0"),
        (spoil_gradient, "backward", "LM.blocks.0.mlp.0"),
        (lambda model: nn.init.zeros_(model.blocks[1].proj.bias), "initial weights", "LM.blocks.1.proj"),
    ],
)
@pytest.mark.parametrize("options", ["", "accumulated"])
def test_a_fault_is_pinned_to_its_module_and_pass(compared, plain, change, kind, module, options):
    assert where(compared(plain, partial(train, *options.split(), change=change)))[0] == (kind, 1, module)


def test_a_wrong_weight_gradient_is_pinned_though_clipping_spreads_it(compared):
    def change(model):
        model.head.weight.register_hook(lambda gradient: gradient * 3)

    runs = compared(partial(train, "clipped"), partial(train, "clipped", change=change))
    assert where(runs) == [("backward", 1, "LM.head")]


def test_a_large_gradient_of_a_bias_does_not_hide_a_fault_in_that_of_its_matrix(compared):
    def program(factor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32))
        model[0].weight.register_hook(lambda gradient: gradient * factor)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(0.01 * torch.randn(64, 32))
        F.mse_loss(output.float(), torch.randn(64, 32)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    assert where(compared(partial(program, 1.0), partial(program, 1.5))) == [("backward", 1, "Sequential.0")]


def test_a_fault_in_bfloat16_and_one_in_compiled_code_still_show(compared, plain):
    runs = compared(plain, partial(train, "bfloat16", change=scale_output("blocks.1.proj", 1.2)))
    assert where(runs) == [("forward", 1, "LM.blocks.1.proj")]
    assert where(compared(plain, partial(train, "compiled", change=attend_everywhere))) == [("forward", 1, "LM")]


@pytest.mark.parametrize(
    ("program", "kind", "said"),
    [
        (partial(train, "one_other_token"), "data", "The input of LM has other values"),
        (partial(train, "unshifted_labels"), "data", "Argument 2 of cross_entropy"),
        (
            partial(train, "dropout"),
            "random draws",
            "Only NEW draws random numbers in the forward of LM.blocks.0.mlp.3",
        ),
        (partial(train, seed=1), "initial weights", "other seeds"),
        (partial(train, "clipped"), "optimizer", "Every gradient is 0."),
        (partial(train, eps=1e-6), "optimizer", "`eps` is 1e-08 in OLD and 1e-06 in NEW"),
        (partial(train, change=lambda m: m.head.requires_grad_(False)), "optimizer", "Only in OLD does the optimizer"),
    ],
)
def test_each_kind_is_told_apart(compared, plain, program, kind, said):
    (parting,) = compared(plain, program).partings
    assert (parting.kind.value, parting.step) == (kind, 1) and said in parting.message


def test_batches_that_a_scaler_skips_are_the_optimizers_doing(compared, plain):
    first = compared(plain, partial(train, "float16", "overflow", steps=16)).partings[0]
    assert first.kind.value == "optimizer" and "skipped 0 of OLD's" in first.message


def test_tied_weights_are_told_from_equal_ones(compared):
    def tie(model):
        model.head.weight = model.embed.weight

    def copy_values(model):
        model.head.weight.data.copy_(model.embed.weight)

    runs = compared(partial(train, change=tie), partial(train, change=copy_values))
    assert runs.partings[0].message == "LM.embed.weight and LM.head.weight are one tensor in OLD, and two in NEW."


def test_a_wrong_update_is_the_optimizers(compared, plain, monkeypatch):
    module = sys.modules[torch.optim.AdamW.step.__module__]
    name = "adamw" if hasattr(module, "adamw") else "adam"
    step = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, lr, **options: step(*args, lr=lr * 1.1, **options))
    (parting,) = compared(plain, partial(train, "accumulated")).partings
    assert parting.kind.value == "optimizer" and "is 1.1 times as large in NEW" in parting.message


def test_runs_with_other_seeds_are_compared_by_size_and_settings(compared):
    old = partial(train, "dropout")
    assert where(compared(old, partial(old, seed=1))) == [("initial weights", 1, "LM.embed")]
    new = partial(old, seed=1, lr=1e-3, change=lambda model: scale_input_gradient(model.blocks[1].proj, 10))
    assert where(compared(old, new))[1:] == [("backward", 1, "LM.blocks.1.proj"), ("optimizer", 1, None)]


def test_other_values_at_padding_are_only_a_note(compared):
    def program(padding):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        model[1].register_forward_hook(lambda _, inputs, y: torch.cat([y[:-2], y[-2:] + padding]))
        model(torch.randn(32, 16))[:-2].square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    runs = compared(partial(program, 0.0), partial(program, 0.5))
    assert where(runs) == [] and "the output of Sequential.1 differs" in runs.notes[0]


def restart_on_step_5(with_state, step, model, optimizer):
    if step != 5:
        return None
    weights, state = saved(model, optimizer)
    model = LM(set())
    model.load_state_dict(weights)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    if with_state:
        optimizer.load_state_dict(state)
    return model, optimizer


def test_a_resume_inside_a_process_that_loses_the_state(compared):
    sound, faulty = (partial(train, steps=6, before_step=partial(restart_on_step_5, keeps)) for keeps in (True, False))
    assert where(compared(sound, partial(train, steps=6))) == []
    (parting,) = compared(sound, faulty).partings
    assert parting.step == 5 and "state from 4 earlier steps in OLD, and none in NEW" in parting.message


def test_a_resumed_process_is_matched_with_its_step_by_its_weights(compared, traced, plain):
    checkpoints = {}
    keep = lambda step, *state: checkpoints.update({step: saved(*state)})  # noqa: E731
    whole = traced(partial(train, steps=7, before_step=keep), at=[6])

    def resume(with_state, model, optimizer):
        model.load_state_dict(checkpoints[6][0])
        if with_state:
            optimizer.load_state_dict(copy.deepcopy(checkpoints[6][1]))
        return 6

    sound = traced(partial(train, steps=7, resume=partial(resume, True)))
    runs = compared(whole, sound)
    assert where(runs) == [] and runs.whole_steps == [6]
    assert where(compared(whole, partial(train, steps=7, resume=partial(resume, False)))) == [("optimizer", 6, None)]
    unaligned = compared(plain, sound)
    assert unaligned.is_incomplete and not unaligned.partings and "run OLD with --at 6" in unaligned.notes[0]

    def lose_weights(model, optimizer):
        optimizer.load_state_dict(checkpoints[6][1])
        return 6

    assert where(compared(whole, partial(train, steps=7, resume=lose_weights)))[0][:2] == ("initial weights", 6)


@pytest.mark.parametrize(("step", "advice"), [(4, "--at 4"), (6, "--at for the step after the checkpoint")])
def test_a_resume_at_a_step_that_was_not_traced_whole_is_not_compared(compared, step, advice):
    checkpoints = {}

    def program(first):
        torch.manual_seed(0)
        model, inputs = nn.Linear(16, 16), torch.randn(8, 16)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for part, state in zip((model, optimizer), checkpoints.get(first, ()), strict=False):
            part.load_state_dict(state)
        for number in range(first, 7):
            checkpoints[number] = saved(model, optimizer)
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    runs = compared(partial(program, 1), partial(program, step))
    assert runs.is_incomplete and not runs.partings and f"run OLD with {advice}" in runs.notes[-1]


@pytest.mark.parametrize(("options", "jolt"), [("", 0.001), ("autocast", 1.0)])
def test_a_difference_between_traced_steps_is_bracketed(compared, options, jolt):
    def disturb(step, model, optimizer):
        if step == 6:
            model.head.weight.data += jolt

    (parting,) = compared(
        partial(train, steps=8), partial(train, *options.split(), steps=8, before_step=disturb)
    ).partings
    assert (parting.kind.value, parting.step) == ("between traced steps", 8) and "--at 6" in parting.message


def test_a_convolutional_net_agrees_across_layouts_and_threads(compared, net, train):
    def program(layout):
        torch.manual_seed(0)
        model = net().to(memory_format=layout)
        model.drop.p = 0.0
        train(model)

    runs = compared(partial(program, torch.contiguous_format), partial(program, torch.channels_last))
    assert where(runs) == [] and len(runs.points) > 80


@pytest.mark.posix
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ranks_are_compared_with_one_process(compared, plain, wrapper):
    if wrapper == "fsdp" and not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    run = ["-m", "gradlint", "run", "--fail-on", "never", "-o", "ranks.json"]
    # The ranks' traces meet through torchrun's store in one case, and through the run's journal in the other.
    launch = [*torchrun, *run] if wrapper == "ddp" else [*run, *torchrun]
    subprocess.run([sys.executable, *launch, training.__file__, wrapper, "wrong_backward"], check=True)
    ranks = store.load(Path("ranks.json"))
    assert where(compared(plain, ranks)) == [("backward", 1, "LM.blocks.1.proj")]
    runs = compared(partial(train, "wrong_backward"), ranks)
    assert where(runs) == [] and not runs.notes and max(point.gap for point in runs.points) < 1e-4


def test_a_small_scale_in_a_relu_is_not_taken_for_elements_that_crossed_its_kink(compared):
    def program(shift=0.0, factor=1.0):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 4))
        scale_input_gradient(model[1], factor)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model(torch.randn(64, 64) * (1 + shift)).square().mean().backward()
        optimizer.step()

    assert where(compared(program, partial(program, 1e-6))) == []
    runs = compared(program, partial(program, 1e-6, 1.02))
    assert where(runs) == [("backward", 1, "Sequential.1")]
    assert "is 1.02 times as large in NEW, where precision explains 0.39%" in runs.partings[0].message


@pytest.mark.parametrize(("ratio", "is_explained"), [(5, True), (100, False)])
def test_gradients_that_rounding_has_left_unrelated_may_differ_in_size_but_not_without_bound(ratio, is_explained):
    noise = Noise(largest=1.4)
    assert (Gap(1.0, ratio).size_change <= noise.allowed_change(noise.allowed(), 1.0, 384)) == is_explained
