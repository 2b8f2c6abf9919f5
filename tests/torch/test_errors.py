"""Data that eager torch refuses is refused."""

import math

import pytest
import torch
from torch.nn import functional as f
from torch.testing import assert_close

import treadle

DIVISIONS = [
    lambda a, b: a // b,
    lambda a, b: a % b,
    lambda a, b: 7 % b,
    lambda a, b: a.fmod(b),
    lambda a, b: a.div(b, rounding_mode="floor"),
    lambda a, b: a.div(b, rounding_mode="trunc"),
    lambda a, b: (a // b)[:1],
    lambda a, b: torch.where(b != 0, a // b, 0),
]


def all_divisions(a, divisors):
    return [divide(a, b) for divide, b in zip(DIVISIONS, divisors, strict=True)]


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_an_integer_divided_by_zero_is_eagers_error(compiled, backend):
    function, a = compiled(all_divisions, backend=backend), torch.tensor([7, -7])
    for k in range(len(DIVISIONS)):
        divisors = [torch.tensor([2, 0 if n == k else -3]) for n in range(len(DIVISIONS))]
        for run in (all_divisions, function):
            with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
                run(a, divisors)
        assert isinstance(caught.value, treadle.InputError)
    divisors = [torch.tensor([2, -3]) for _ in DIVISIONS]
    assert_close(function(a, divisors), all_divisions(a, divisors))


def test_a_divisor_may_be_a_number_that_is_or_wraps_to_zero(compiled):
    divide, a = compiled(lambda a, n: a // n, backend="reference"), torch.tensor([7, 9]).byte()
    for n in (0, 256):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide(a, n)
    assert_close(divide(a, 2), a // 2)
    assert_close(divide(a[:0], 0), a[:0] // 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stray_index_is_an_error_though_its_row_is_not_used(compiled, dynamic):
    def last_rows(table, tokens, places):
        return f.embedding(tokens, table)[-1] + table[places][-1]

    lookup, table = compiled(last_rows, dynamic), torch.randn(4, 3)
    good, bad = torch.tensor([0, 3]), torch.tensor([4, 3])
    assert_close(lookup(table, good, -good), last_rows(table, good, -good))
    for indices in ((bad, good), (good, bad)):
        for run in (last_rows, lookup):
            with pytest.raises(IndexError):
                run(table, *indices)


def test_a_cross_entropy_needs_probabilities(compiled):
    loss = compiled(f.binary_cross_entropy, backend="reference")
    good, weight = torch.tensor([0, 0.25, 1]), torch.rand(3)
    assert_close(loss(good, 1 - good, weight), f.binary_cross_entropy(good, 1 - good, weight))
    for stray in (-0.5, 1.5, math.nan):
        bad = torch.tensor([0, stray, 1])
        for name, arguments in (("input", (bad, good)), ("target", (good, bad))):
            for run in (f.binary_cross_entropy, loss):
                with pytest.raises(RuntimeError, match=f"{name} should be between 0 and 1"):
                    run(*arguments, weight)


def test_a_fill_value_must_fit_a_float16_tensor(compiled):
    def fill(x, value):
        return x.masked_fill(x > 0, value)

    x, filling = torch.ones(2).half(), compiled(fill, backend="reference")
    assert_close(filling(x, torch.tensor(-math.inf)), fill(x, -math.inf))
    for value in (torch.tensor(-1e9), -1e9):
        for run in (fill, filling):
            with pytest.raises(RuntimeError, match="without overflow"):
                run(x, value)
