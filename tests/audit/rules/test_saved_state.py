import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("saves", [torch.sin, Square.apply])
def test_a_write_behind_autograds_back_is_blamed_and_the_op_is_not(audit, found, loop, layers, saves):
    def loss(x):
        hidden = layers[0](x)
        result = saves(hidden).sum()
        hidden.data.mul_(3)
        return result

    assert found(loop(loss, layers[0])) == [("fail", "saved-state", "hidden.data.mul_(3)")]
    report = audit(loop(loss, layers[0]))
    assert len(report.findings) == 1 and not report.coverage.gap


def test_a_fault_of_an_op_is_still_found_beside_an_overwritten_tensor(audit, loop, layers, planted):
    class Wrong(Square):
        @staticmethod
        def backward(ctx, gradient):
            return 3 * ctx.saved_tensors[0] * gradient

    def loss(x):
        hidden = layers[0](x)
        result = Wrong.apply(hidden).sum()
        hidden.data.neg_()
        return result

    assert [finding.op for finding in audit(loop(loss, layers[0])).findings] == ["Wrong", "saved-state"]


def test_a_write_too_small_to_matter_blames_nothing(audit, loop, layers):
    def loss(x):
        hidden = layers[0](x)
        result = hidden.sin().sum()
        hidden.data.mul_(1.001)
        return result

    assert not audit(loop(loss, layers[0])).findings


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("preserves", [False, True])
def test_a_checkpoint_must_draw_the_same_mask(audit, loop, layers, reentrant, preserves):
    norm = nn.BatchNorm1d(8)

    def block(hidden):
        return F.dropout(norm(hidden).relu_(), 0.5)

    def loss(x):
        hidden = checkpoint(block, layers[0](x), use_reentrant=reentrant, preserve_rng_state=preserves)
        return layers[1](hidden).square().mean()

    findings = audit(loop(loss, *layers, norm)).findings
    assert [(finding.op, finding.status) for finding in findings] == [("saved-state", "fail")] * (not preserves)


def test_two_passes_through_one_batch_norm_are_silent(found, loop, layers):
    norm = nn.BatchNorm1d(8)
    assert not found(loop(lambda x: (norm(layers[0](x)) * norm(layers[0](x + 5))).mean(), layers[0], norm))


@pytest.mark.parametrize("take_turns", [False, True])
def test_optimizers_may_hand_state_over_but_not_share_it(found, layers, take_turns):
    def step(optimizer):
        optimizer.zero_grad()
        layers[0](torch.randn(6, 8)).square().mean().backward()
        optimizer.step()

    def program():
        old, new = (torch.optim.Adam(layers[0].parameters()) for _ in range(2))
        step(old)
        new.state.update(old.state)
        for _ in range(3):
            step(new)
            if take_turns:
                step(old)

    assert [finding[:2] for finding in found(program)] == [("fail", "saved-state")] * take_turns


def test_a_workspace_that_a_kernel_saves_is_not_compared(found, loop, layers):
    def ctc(hidden):
        return F.ctc_loss(hidden.log_softmax(2), torch.randint(1, 8, (4, 5)), [12, 9, 7, 12], [5, 1, 2, 3]).sin()

    assert not found(loop(lambda x: checkpoint(ctc, layers[0](x), use_reentrant=False), layers[0], shape=(12, 4, 8)))


def test_an_overwrite_is_found_in_a_loop_that_uses_autograd_grad(found, layers):
    def program():
        hidden = layers[0](torch.randn(6, 8))
        loss = hidden.sin().sum()
        hidden.data.mul_(3)
        torch.autograd.grad(loss, layers[0].weight)

    assert found(program) == [("fail", "saved-state", "hidden.data.mul_(3)")]
