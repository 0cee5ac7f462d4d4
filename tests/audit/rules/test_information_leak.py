import gc
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

RULE = "information-leak"


def result_of(report):
    [result] = [result for result in report.results if result.op == RULE]
    return result


class LanguageModel(nn.Module):
    def __init__(self, ahead, batch_first=True):
        super().__init__()
        self.embedding, self.head, self.ahead = nn.Embedding(20, 8), nn.Linear(8, 20), ahead
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)

    def forward(self, ids):
        length = ids.shape[1 if self.layer.self_attn.batch_first else 0]
        mask = torch.ones(length, length, dtype=torch.bool).triu(1 + self.ahead)
        return self.head(self.layer(self.embedding(ids), mask))


LOSSES = {
    "sliced": lambda logits, ids: F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
    "padded": lambda logits, ids: F.cross_entropy(logits.transpose(1, 2), F.pad(ids[:, 1:], (0, 1), value=-100)),
    "gathered": lambda logits, ids: -logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).mean(),
}
WRAPPERS = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager"),
    "checkpoint": lambda model: lambda ids: checkpoint(model, ids, use_reentrant=False),
    "autocast": lambda model: torch.autocast("cpu", torch.bfloat16)(model.__call__),
}


def language_training(loop, model, loss="sliced", wrapper="eager"):
    forward = WRAPPERS[wrapper](model)

    def on_tokens(x):
        ids = torch.randint(20, (4, 12))
        return LOSSES[loss](forward(ids), ids)

    return loop(on_tokens, model)


@pytest.mark.parametrize(("ahead", "status"), [(0, "pass"), (1, "fail")])
@pytest.mark.parametrize(("loss", "wrapper"), [*((x, "eager") for x in LOSSES), *(("sliced", x) for x in WRAPPERS)][1:])
def test_a_mask_that_sees_one_token_ahead_fails(audit, loop, loss, wrapper, ahead, status):
    assert result_of(audit(language_training(loop, LanguageModel(ahead), loss, wrapper))).status == status


def test_weights_that_a_nan_has_spoiled_since_the_pass_show_no_leak(audit, loop):
    model = LanguageModel(0)

    def program():
        language_training(partial(loop, steps=1), model)()
        model.layer.linear1.bias.data.fill_(torch.nan)

    result = result_of(audit(program))
    assert result.status == "skip" and "not finite" in result.message


def test_attention_over_the_batch_of_a_language_model_fails(audit, loop):
    result = result_of(audit(language_training(loop, LanguageModel(0, batch_first=False))))
    assert result.status == "fail" and "batch_first" in result.message


def test_a_masked_language_model_may_see_both_ways(audit, loop):
    model = LanguageModel(ahead=12)

    def loss(x):
        ids = torch.randint(1, 20, (4, 12))
        return F.cross_entropy(model(ids * (torch.rand(4, 12) < 0.7)).transpose(1, 2), ids)

    assert result_of(audit(loop(loss, model))).status == "pass"


MODELS = {
    "transposed": ("pass", lambda rnn, x: rnn(x.transpose(0, 1))[0][-1]),
    "normalised over the batch": (
        "pass",
        lambda rnn, x: F.batch_norm(rnn(x.transpose(0, 1))[0][-1], None, None, training=True),
    ),
    "mixed up": ("pass", lambda rnn, x: rnn((0.7 * x + 0.3 * x.flip(0)).transpose(0, 1))[0][-1]),
    "viewed": ("fail", lambda rnn, x: rnn(x.view(6, 4, 8))[0][-1]),
    "viewed afterwards": ("fail", lambda rnn, x: rnn(x.transpose(0, 1))[0].reshape(4, 6, 8).mean(1)),
    "not batch first": ("fail", lambda rnn, x: rnn(x)[0][:, -1]),
    "softmax over the batch": ("warn", lambda rnn, x: rnn(x.transpose(0, 1))[0][-1].softmax(0)),
    "graph": ("skip", lambda rnn, x: torch.rand(4, 4) @ rnn(x.transpose(0, 1))[0][-1]),
}


@pytest.mark.parametrize("name", MODELS)
def test_samples_may_meet_only_by_design(audit, loop, name):
    rnn, (status, forward) = nn.GRU(8, 8), MODELS[name]
    program = loop(lambda x: F.mse_loss(forward(rnn, x), torch.ones(4, 8)), rnn, shape=(4, 6, 8))
    assert result_of(audit(program)).status == status


def test_the_rerun_touches_no_hook_buffer_or_generator(audit, loop):
    def trained(run):
        torch.manual_seed(0)
        model, calls = nn.Sequential(nn.Linear(8, 8), nn.InstanceNorm1d(5, track_running_stats=True), nn.Dropout()), []
        model[0].register_full_backward_hook(lambda *_: calls.append("module"))
        first = nn.Linear(8, 8)

        def loss(x):
            output = model(first(x))
            output.register_hook(lambda _: calls.append("tensor"))
            return F.mse_loss(output, x)

        result = run(loop(loss, model, first, steps=6, shape=(4, 5, 8)))
        return result, calls, [tensor.tolist() for tensor in model.state_dict().values()], torch.rand(()).item()

    report, *watched = trained(audit)
    assert result_of(report).status == "pass" and watched == list(trained(lambda program: program())[1:])


def test_a_rerun_that_would_outgrow_the_memory_limit_is_listed(audit, loop, layers):
    def loss(x):
        return checkpoint(nn.Sequential(*layers), x, use_reentrant=False).square().mean()

    result = result_of(audit(loop(loss, *layers, shape=(40_000, 8), steps=1), memory=1))
    assert result.status == "skip" and "--memory" in result.message


@pytest.mark.parametrize("wrapper", ["eager", "compiled"])
def test_the_rerun_leaves_a_weight_that_the_forward_pass_writes_as_it_was(audit, loop, wrapper):
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x) - self.centre[0].mul_(0.9)

    def trained(run):
        model = Centred(8, 8)
        model.centre = nn.Parameter(torch.ones(2, 8), requires_grad=False)
        forward = WRAPPERS[wrapper](model)
        return run(loop(lambda x: F.mse_loss(forward(x), x), model)), model.centre.tolist()

    report, centre = trained(audit)
    assert result_of(report).status == "pass" and centre == trained(lambda program: program())[1]


def test_the_rerun_leaves_no_activation_behind(audit, loop, layers):
    def count():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape[:1] == (37,) for each in gc.get_objects())

    def program():
        loop(lambda x: layers[1](layers[0](x).tanh()).square().mean(), *layers, steps=20, shape=(37, 8))()
        left.append(count())

    left = []
    assert result_of(audit(program, budget=1e6)).status == "pass" and left == [0]


# Each takes a model's column of six predictions, and a vector of six targets.
BROADCASTS = {
    "loss function": ("fail", lambda column, y: F.mse_loss(column, y)),
    "squeezed": ("fail", lambda column, y: F.smooth_l1_loss(column.squeeze(1), y[:, None])),
    "target": ("fail", lambda column, y: F.mse_loss(column, (y + 0.9 * column.detach()).detach())),
    "by hand": ("warn", lambda column, y: (column - y).square().mean()),
    "weighted": ("warn", lambda column, y: -(column * y).sum() / 6),
}
PAIRS = {
    "same shape": lambda column, y: F.mse_loss(column, y[:, None]),
    "ranking": lambda column, y: F.mse_loss(column - column.view(-1), y[:, None] - y),
    "margin": lambda column, y: (1 - column.squeeze(1)[:, None] + y).relu().mean(),
    "distances": lambda column, y: (column.square() + y.square() - 2 * column @ y[None]).mean(),
    "quantiles": lambda column, y: (column * torch.linspace(0.1, 0.9, 6)).abs().mean(),
    "nearest": lambda column, y: (column - y).abs().amin(1).mean(),
    "only logged": lambda column, y: ((column - y).square().mean().item(), column.square().mean())[1],
}


def regression(loop, loss):
    model = nn.Linear(8, 1)
    return loop(lambda x: loss(model(x), torch.randn(6)), model)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", BROADCASTS)
def test_a_column_that_is_broadcast_against_a_vector_mixes_samples(found, loop, name):
    expected, loss = BROADCASTS[name]
    [(status, rule, line)] = found(regression(loop, loss))
    assert (status, rule) == (expected, RULE) and line.startswith(f'"{name}"')


@pytest.mark.parametrize("name", PAIRS)
def test_a_loss_over_pairs_is_silent(found, loop, name):
    assert not found(regression(loop, PAIRS[name]))
