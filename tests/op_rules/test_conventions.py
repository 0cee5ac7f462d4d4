"""Each convention passes in `check` and under `watch`, and hides no fault before it or in its own kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import gradlint
from benchmarks.audit_faults import planted
from tests.oracle.planting import leaf, result, spoiled

SQUARE = leaf(6, 6).detach()
POSITIVE_DEFINITE = SQUARE @ SQUARE.T + torch.eye(6)
FACTOR = torch.linalg.cholesky(POSITIVE_DEFINITE).contiguous()
TOKENS = torch.tensor([1, 2, 2, 5])
LOG_PROBABILITIES = leaf(10, 2, 5).detach().log_softmax(-1)


def ctc_loss(log_probabilities):
    return F.ctc_loss(log_probabilities, torch.tensor([[1, 2, 3], [2, 2, 1]]), [10, 7], [3, 2])


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x[None], 3, 1, return_indices=True), 3, 1)


CONVENTIONS = {
    "cholesky": (torch.linalg.cholesky, POSITIVE_DEFINITE),
    "cholesky of one triangle": (torch.linalg.cholesky, POSITIVE_DEFINITE.tril()),
    "cholesky_solve": (lambda factor: torch.cholesky_solve(SQUARE.to(factor), factor), FACTOR),
    "cholesky_inverse": (lambda factor: torch.cholesky_inverse(factor, upper=True), FACTOR.T.contiguous()),
    "eigvalsh": (torch.linalg.eigvalsh, POSITIVE_DEFINITE),
    "eigh": (torch.linalg.eigh, POSITIVE_DEFINITE),
    "hermitian pinv": (lambda x: torch.linalg.pinv(x, hermitian=True), POSITIVE_DEFINITE),
    "svd": (torch.linalg.svd, SQUARE),
    "qr": (torch.linalg.qr, SQUARE),
    "ctc_loss": (ctc_loss, LOG_PROBABILITIES),
    "padding": (lambda table: F.embedding(TOKENS, table, padding_idx=1, scale_grad_by_freq=True), SQUARE),
    "max_norm": (lambda table: F.embedding(TOKENS, table * 1, max_norm=1.0), SQUARE),
    "bag with max_norm": (lambda table: F.embedding_bag(TOKENS[None], table * 1, max_norm=1.0), SQUARE),
    "gamma": (lambda x: distributions.Gamma(x, 1.0).rsample(), SQUARE.abs() + 1),
    "beta": (lambda x: distributions.Beta(x, 2 * x).rsample(), SQUARE.abs() + 1),
    "dirichlet": (lambda x: distributions.Dirichlet(x).rsample(), SQUARE.abs() + 1),
    "hard gumbel": (lambda x: F.gumbel_softmax(x, hard=True), SQUARE),
    "max_unpool": (unpooled, SQUARE),
    "fake quantize": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.125, 0, -8, 7), SQUARE),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_convention_passes_and_hides_no_wrong_formula_before_it(name):
    fn, values = CONVENTIONS[name]
    torch.manual_seed(0)
    found = result(fn, values.clone().requires_grad_())
    assert found.status == "pass", found.message
    wrong = spoiled(lambda g: g * 1.01)
    assert result(lambda x: fn(wrong(x)), values.clone().requires_grad_()).status == "fail"


@pytest.mark.parametrize("name", CONVENTIONS)
def test_the_audit_judges_it_by_the_same_rule(name):
    fn, values = CONVENTIONS[name]
    torch.manual_seed(0)
    with gradlint.watch(save=False, at=[1]) as watcher:
        outputs = fn(values.clone().requires_grad_())
        sum((t * torch.randn(t.shape)).sum() for t in (outputs if isinstance(outputs, tuple) else [outputs])).backward()
    assert {(r.op, r.status, r.message) for r in watcher.report.results if r.status != "pass"} == set()


@pytest.mark.parametrize("spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_passes_and_hides_no_fault(spectral_norm):
    torch.manual_seed(0)
    layer = spectral_norm(nn.Linear(16, 16))
    assert result(layer, leaf(4, 16)).status == "pass"
    found = result(lambda x: spoiled(lambda g: g * 1.01)(layer(x)), leaf(4, 16))
    assert {gradient.status for gradient in found.gradients} == {"fail"}


def test_a_fault_in_the_kernel_of_a_convention_is_found():
    with planted(torch.ops.aten._ctc_loss_backward.default, in_float64=True):
        assert result(ctc_loss, LOG_PROBABILITIES.clone().requires_grad_()).status == "fail"


def test_pinv_with_a_cut_off_is_held_to_its_forward():
    u, v = torch.linalg.qr(SQUARE).Q, torch.linalg.qr(SQUARE.T).Q
    matrix = (u @ torch.tensor([3.0, 2.5, 2, 1.5, 0.6, 0.3]).diag() @ v).requires_grad_()

    def loss(x):
        return (torch.linalg.pinv(x, rtol=0.35) - 1).square().mean()

    is_right = torch.autograd.gradcheck(loss, matrix.detach().double().requires_grad_(), raise_exception=False)
    with gradlint.watch(save=False) as watcher:
        loss(matrix).backward()
    assert watcher.report.ok == gradlint.check(loss, matrix).ok == is_right
