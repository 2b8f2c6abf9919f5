"""`int(x)`, `float(x)` and `x.item()` behave as Python's numbers do, and not as NumPy's."""

import itertools
import operator

import numpy as np
import pytest
from beside_python import Compared, assert_same, jit

import treadle


def correlation(truth, guess):
    masks = truth & guess, ~truth & ~guess, ~truth & guess, truth & ~guess
    tp, tn, fp, fn = (int(mask.sum()) for mask in masks)
    return (tp * tn - fp * fn) / ((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)) ** 0.5


def test_a_product_of_counts_does_not_wrap(device, caplog):
    compiled, random = device.jit(correlation, dynamic=True), np.random.default_rng(0)
    for samples in (100, 200_000, 100):
        truth = random.random(samples) < 0.5
        guess = truth ^ (random.random(samples) < 0.1)
        assert_same(compiled(truth, guess), correlation(truth, guess))
    assert "needs more than 64 bits" in caplog.text


INTS = [0, -1, 3, 2**62, -(2**63)]
FLOATS = [0.0, -2.5, 1e300, -np.inf, np.nan]


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod lt eq".split())
@pytest.mark.parametrize(("lefts", "rights"), [(INTS, INTS), (INTS[1:4], FLOATS)])
def test_arithmetic_at_the_edges(name, lefts, rights):
    compared = Compared(lambda a, b: getattr(operator, name)(a.item(), b.item()))
    for a, b in itertools.product(lefts, rights):
        compared(np.array(a), np.array(b))
    assert compared.traces == 1


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda v: 2 ** int(v), [3, 62, 63, 70, -1]),
        (lambda v: int(v) ** -2, [2, 0]),
        (lambda v: int(v) ** 3, [-5, 2**21, 2**30]),
        (lambda v: 3 << int(v), [2, 62, 100, -1]),
        (lambda v: -9 >> int(v), [1, 64, 200, -1]),
        (lambda v: (-int(v), abs(int(v)), ~int(v)), [4, -(2**63)]),
        (lambda v: (int(v) * 10**20 % 2**64, pow(int(v), 5, 7)), [3]),
        (lambda v: int(v) == float(2**53), [2**53, 2**53 + 1]),
        (lambda v: int(v), [2.7, -2.7, 1e19, np.nan, np.inf]),
        (lambda v: round(float(v)), [2.5, 1e30, np.nan]),
        (lambda v: v.item() + 1, [np.uint64(7), np.uint64(2**64 - 1)]),
        (lambda v: v.item() + v.item(), [True, False]),
        (lambda v: float(v) ** 2, [3.0, 1e200, np.inf, np.nan]),
        (lambda v: float(v) ** -1.0, [4.0, 0.0]),
        (lambda v: float(v) ** 0.5, [4.0, -np.inf]),
        (lambda v: np.int8([1, 2]) + int(v), [100, 300]),
        (lambda v: np.int32(float(v)), [-2.5, np.nan]),
        (lambda v: [1 / int(v), v][1], [1, 0]),
    ],
)
def test_each_call_gets_pythons_value_or_error(function, values):
    compared = Compared(function)
    for value in values:
        compared(np.array(value))


def test_ordinary_values_are_traced_once(caplog):
    compared = Compared(lambda m, k: (int(m.sum()) / len(m), int(m.sum()) * 2 + 1, k / m.size))
    for mask in ([True, False], [False, False], [True, True]):
        compared(np.array(mask), 0.5)
    assert (compared.traces, caplog.text) == (1, "")


def test_a_write_is_made_once_when_the_call_is_traced_again():
    def function(total, n):
        total += 1
        return int(n) * int(n)

    compiled, total = jit(function), np.zeros(1)
    assert [compiled(total, np.array(n)) for n in (3, 2**40)] == [9, 2**80]
    assert total == 2


def test_a_function_with_effects_is_not_run_twice():
    calls = []

    def function(n):
        calls.append(1)
        return int(n) * int(n), 1 / int(n)

    with pytest.raises(treadle.InputError, match=r"numbers\.py:\d+: a Python int needs more"):
        jit(function)(np.array(2**40))
    with pytest.raises(ZeroDivisionError):
        jit(function)(np.array(0))
    assert len(calls) == 2


@pytest.mark.parametrize("exponent", [-1, 2])
def test_a_negative_power_fails_only_if_the_mask_picks_something(exponent):
    def function(n):
        out = n.copy()
        out[n > 5] = n[n > 5] ** exponent
        return out

    compared = Compared(function)
    compared(np.int8([[1], [2]])), compared(np.int8([[1], [9]]))
