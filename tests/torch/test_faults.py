"""The faults of `tests/faults`, by way of ATen's ops. Eager torch has the right bits for each."""

import math

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close


def rows(special, powers, halves, large, numbers, offset):
    source = special.clone()
    copy = torch.empty_like(source).copy_(source)
    source += 10
    return {
        "padding": f.pad(1 / powers, (1, 1)),
        "cast": powers.half().float(),
        "empty sum": halves[:3, :0].sum(1),
        "rank 0": numbers.sum().max(),
        "NaN": (special.argmax(), special.max(), special.relu()),
        "variance": offset.var(correction=0),
        "halves": (halves.mean(), (halves / 32).sum(0), halves.var(0)),
        "scaled product of halves": torch.baddbmm(large[..., :1], large, large.mT, alpha=0.125),
        "division": (numbers // -2, numbers % -2, numbers.fmod(2)),
        "index width": 65536 * torch.arange(45777, 45800) - 3_000_000_000,
        "times zero": (special * 0, (special * 0)[2:].signbit()),
        "inverse functions": (powers[107:].exp().log(), (powers[170:] * powers[170:]).sqrt()),
        "whole logarithms": (powers.log2(), powers.log2().exp2()),
        "copy": (copy, source),
    }


def zeros(x):
    limited = x.relu(), x.clamp(0, 1), x.clamp(max=-0.0), f.relu6(x)
    return torch.cat([*limited, x % 2, (x - 4) % 2, (x + 4) % -2, x.cumsum(0)])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_zero_has_eagers_sign(compiled, backend):
    x = torch.tensor([-0.0, 0.0, 0.0, 0.0, 0.0, -0.0, -0.0, -0.0]).tile(5)
    assert_close(compiled(zeros, backend=backend)(x).signbit(), zeros(x).signbit())


def test_each_row_has_eagers_value(compiled):
    arguments = (
        torch.tensor([math.inf, math.nan, -2, -0.0, 0.0]),
        2 ** torch.arange(-100.0, 100),
        torch.full((4096, 2), 32, dtype=torch.float16),
        torch.full((1, 1, 64), 64, dtype=torch.float16),
        torch.tensor([-7, 7, 8]),
        1e5 + torch.tensor([-1.0, 1]).tile(512),
    )
    got = compiled(rows, backend="reference", pipeline="default")(*arguments)
    assert_close(got, rows(*arguments), rtol=0, atol=0, equal_nan=True)


def test_a_remainder_of_halves_is_by_the_divisor_as_a_half(compiled):
    def function(x, n):
        return x % 0.1, x.fmod(0.1), x.take(n)

    x, n = torch.tensor([0.1, 2048, -65504]).half(), torch.tensor(1)
    got = compiled(function, backend="reference")(x, n)
    assert_close(got, (x % 0.1, x.fmod(0.1), x[1]), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Treadle cannot compile")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(max=300),
        lambda x: x.masked_fill(x > 5, 300),
        lambda x: torch.full_like(x, -300),
        lambda x: f.pad(x, (1, 1), value=300),
        lambda x: x.scatter(0, x.long() * 0, 300),
    ],
)
def test_a_number_that_eager_torch_cannot_fit_is_not_wrapped(compiled, function):
    for run in (function, compiled(function, backend="reference", strict=False)):
        with pytest.raises(RuntimeError, match="without overflow"):
            run(torch.tensor([3, 100], dtype=torch.int8))


def test_evenly_spaced_integers_are_eagers(compiled):
    def function(x):
        return x + torch.linspace(4.3, 50, 50, dtype=torch.int32)

    with pytest.warns(UserWarning, match="linspace"):
        got = compiled(function, backend="reference", strict=False)(torch.tensor(0))
    assert_close(got, function(torch.tensor(0)))
