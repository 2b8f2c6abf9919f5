"""`torch.linalg` against eager torch, where OpInfo has no samples: failures and large orders."""

import math

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

import treadle

pytestmark = pytest.mark.slow


def definite(*shape):
    a = torch.randn(shape, dtype=torch.float64)
    return a @ a.mT + shape[-1] * torch.eye(shape[-1])


def answers(a):
    return (
        (linalg.solve(a, a[..., 0]), linalg.inv(a), linalg.slogdet(a)),
        (linalg.svdvals(a), linalg.eigvalsh(a), linalg.pinv(a[..., 1:]), linalg.matrix_exp(-a / 9)),
    )


def test_answers_compile_at_any_order(compiled):
    function = compiled(answers, dynamic=True, backend="reference")
    for a in (definite(2, 5, 5), definite(3, 21, 21)):
        assert_close(function(a), answers(a))


def test_factors_and_codes_match_eager_for_singular_matrices(compiled):
    def factors(a):
        return linalg.lu_factor_ex(a), linalg.cholesky_ex(a).info, linalg.qr(a[..., :2])

    a = [[[1, 2, 0], [2, 4, 0], [0, 0, 1]], [[0, 0, 0]] * 3, [[4, 1, 2], [1, 3, 5], [2, 5, 1]]]
    a = torch.tensor(a, dtype=torch.float32)
    assert_close(compiled(factors, backend="reference")(a), factors(a))


def test_gradients_of_small_systems_compile(compiled):
    def loss(a):  # a contiguous matrix and a transposed one are factored differently
        return sum(linalg.slogdet(x)[1].sum() + linalg.solve(x, a.sin()).sum() for x in (a, a.mT))

    a = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    got = compiled(loss, backend="reference")(a)
    assert_close(*(torch.autograd.grad(y, a) for y in (got, loss(a))))


@pytest.mark.parametrize(
    ("function", "order", "entry"),
    [(linalg.inv, 2, 1), (linalg.inv, 12, 1), (linalg.cholesky, 2, math.nan)],
)
def test_an_unfit_matrix_raises_torchs_error(compiled, function, order, entry):
    with pytest.raises(linalg.LinAlgError) as caught:
        compiled(lambda a: function(a), backend="reference")(
            torch.full((order, order), entry * 1.0)
        )
    assert isinstance(caught.value, treadle.InputError)


@pytest.mark.parametrize(("order", "dynamic"), [(6, False), (3, True)])
def test_factors_of_a_large_or_varying_order_are_left_to_torch(compiled, order, dynamic):
    function, a = (
        compiled(lambda a: linalg.lu_factor(a), dynamic, strict=False),
        definite(order, order),
    )
    with pytest.warns(UserWarning, match="fixed order of at most 5"):
        assert_close(function(a), linalg.lu_factor(a))
