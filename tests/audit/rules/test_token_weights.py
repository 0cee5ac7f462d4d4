import pytest
import torch
import torch.nn.functional as F
from torch import nn


def per_token(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)


MEANS = {
    "ignore_index": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "mask": lambda logits, labels: per_token(logits, labels).sum() / (labels >= 0).sum(),
    "two sums": lambda logits, labels: per_token(logits, labels).sum(1).sum() / (labels >= 0).sum().item(),
    "weights made first": lambda logits, labels: (per_token(logits, labels) / (labels >= 0).sum()).sum(),
    "dot": lambda logits, labels: logits[..., 0].square().flatten().dot((labels >= 0).flatten() / (labels >= 0).sum()),
    "selection": lambda logits, labels: per_token(logits, labels)[labels >= 0].mean(),
    "regression": lambda logits, labels: F.mse_loss(logits[labels >= 0], torch.ones_like(logits)[labels >= 0]),
}
SOUND = {
    "one divisor": lambda logits, labels: per_token(logits, labels).sum() / 36,
    "mean with the padding": lambda logits, labels: per_token(logits, labels).mean(),
    "mean weighted by its count": lambda logits, labels: MEANS["ignore_index"](logits, labels) * (labels >= 0).sum(),
    "sample weights": lambda logits, labels: (per_token(logits, labels).sum(1) * torch.rand(2)).sum(),
}


def training(loss, lengths):
    def program():
        model = nn.Linear(8, 5)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(2):
            for length in lengths:
                labels = torch.randint(5, (2, 16)).masked_fill(torch.arange(16) >= length, -100)
                (loss(model(torch.randn(2, 16, 8)), labels) / len(lengths)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return program


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_of_means_is_found_however_it_is_written(audit, name):
    [finding] = audit(training(MEANS[name], (2, 16))).findings
    status = "warn" if name in ("selection", "regression") else "fail"
    assert (finding.status, finding.op) == (status, "token-weights") and "weigh 8 times" in finding.message


@pytest.mark.parametrize(("lengths", "statuses"), [((10, 16), ["warn"]), ((14, 16), []), ((16, 16), [])])
def test_the_status_follows_the_size_of_the_effect(found, lengths, statuses):
    assert [status for status, _, _ in found(training(MEANS["mask"], lengths))] == statuses


@pytest.mark.parametrize("name", SOUND)
def test_even_and_explicit_weights_are_silent(found, name):
    assert not found(training(SOUND[name], (2, 16)))


def test_a_loss_in_compiled_code_is_listed_and_does_not_pass(audit):
    report = audit(training(torch.compile(MEANS["ignore_index"], backend="eager"), (2, 16)))
    assert [result.status for result in report.results if result.op == "token-weights"] == ["skip"]


def test_sequences_of_different_lengths_need_no_padding_to_fail(found):
    def unpadded(logits, labels):
        length = int((labels[0] >= 0).sum())
        return F.cross_entropy(logits[:, :length].flatten(0, 1), labels[:, :length].contiguous().view(-1))

    assert [status for status, _, _ in found(training(unpadded, (2, 16)))] == ["fail"]


PER_SEQUENCE = {
    "sum over its count": lambda losses, mask: (losses.sum(1) / mask.sum(1)).mean(),
    "clamped count": lambda losses, mask: (losses.sum(-1) / mask.sum(-1).clamp(min=1)).sum(),
    "count with its axis kept": lambda losses, mask: (losses / mask.sum(1, keepdim=True)).sum(),
    "no padding": lambda losses, mask: losses[:, : int(mask[0].sum())].mean(1).mean(),
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", PER_SEQUENCE)
def test_a_mean_over_each_sequence_says_that_sequences_weigh_the_same(found, name, rows):
    def loss(logits, labels):
        return PER_SEQUENCE[name](per_token(logits, labels)[:rows], labels[:rows] >= 0)

    assert not found(training(loss, (2, 16)))


IMAGE_LOSSES = {
    "regression": lambda scores, labels: F.mse_loss(scores, torch.ones_like(scores)),
    "by hand": lambda scores, labels: (scores - 1).abs().mean(),
    "segmentation": F.cross_entropy,
    "flattened": lambda scores, labels: F.cross_entropy(scores.movedim(1, -1).reshape(-1, 3), labels.view(-1)),
}


def image_training(loss, shapes, labelled_rows=(None, None)):
    def program():
        model = nn.Conv2d(2, 3, 3, padding=1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for (images, side), rows in zip(shapes, labelled_rows, strict=True):
            labels = torch.randint(3, (images, side, side))
            labels[:, rows or side :] = -100
            (loss(model(torch.randn(images, 2, side, side)), labels) / len(shapes)).backward()
        optimizer.step()

    return program


@pytest.mark.parametrize("name", IMAGE_LOSSES)
def test_images_weigh_the_same_whatever_their_size(audit, found, name):
    assert not found(image_training(IMAGE_LOSSES[name], [(2, 4), (2, 12)]))
    [finding] = audit(image_training(IMAGE_LOSSES[name], [(1, 4), (4, 12)])).findings
    assert (finding.status, finding.op) == ("warn", "token-weights") and "over 1 to 4 images" in finding.message


def test_images_with_uneven_shares_of_labelled_pixels_fail(found):
    assert [status for status, _, _ in found(image_training(F.cross_entropy, [(2, 8), (2, 8)], (1, 8)))] == ["fail"]
