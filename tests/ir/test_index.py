import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import IRError
from treadle.ir import (
    NEVER,
    Size,
    Var,
    at_least,
    at_most,
    below,
    ceil_div,
    evaluate_index,
    flatten,
    format_index,
    interval,
    maximum,
    minimum,
    nonnegative,
    product,
    stride,
    unflatten,
)

N = Size("n")
I, J, K = Var(5), Var(4), Var(N)  # noqa: E741
POINTS = [
    {N: n, I: i, J: j, K: k}
    for n in (1, 2, 7)
    for i in range(5)
    for j in range(4)
    for k in range(n)
]

leaves = st.sampled_from([I, J, K, N, -3, 1, 2, 4, 6, 16])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
        | st.tuples(
            st.sampled_from(["floordiv", "mod"]),
            inner,
            st.sampled_from([2, 3, 4, 8, 12, N, N * 4, N + 1]),
        )
    ),
    max_leaves=9,
)


def compute(tree, point=None):
    """With a point, in Python's own integers; without, as an index."""
    if not isinstance(tree, tuple):
        return evaluate_index(tree, point) if point else tree
    extremes = {"min": min, "max": max} if point else {"min": minimum, "max": maximum}
    function = extremes.get(tree[0]) or getattr(operator, tree[0])
    return function(compute(tree[1], point), compute(tree[2], point))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(trees)
def test_simplifying_keeps_values_and_bounds_hold(tree):
    index = compute(tree)
    expected = [compute(tree, point) for point in POINTS]
    assert [evaluate_index(index, point) for point in POINTS] == expected
    low, high = interval(index)
    assert low <= min(expected)
    assert max(expected) <= high
    assert not nonnegative(index) or min(expected) >= 0


def test_a_split_is_undone():
    assert (I * 4 + J) // 4 == I
    assert (I * 4 + J) % 4 == J
    assert (I * N + K) // N == I
    assert (I * N + K) % N == K


@pytest.mark.parametrize("shape", [(3, 5), (2, 1, 3, 4), (N, 3), (2, N, 6), (N, N + 1)])
def test_flatten_undoes_unflatten(shape):
    offset = Var(product(shape))
    assert flatten(unflatten(offset, shape), shape) == offset


def test_unflatten_agrees_with_numpy():
    for shape in itertools.product((1, 2, 3), repeat=3):
        for offset in range(int(np.prod(shape))):
            assert unflatten(offset, shape) == np.unravel_index(offset, shape)


def test_stride_is_none_through_a_division():
    assert stride(I * N * 2 + J, I) == N * 2
    assert stride(I // 2, I) is None


def test_indices_print_as_arithmetic():
    assert format_index((N + 3) // 4 * 2 - 1) == "2*((n + 3) // 4) - 1"


def test_a_minimum_is_evaluated_beyond_64_bits():
    a, b = Size("a"), Size("b")
    assert evaluate_index(minimum(a * a * a * a, b), {a: 2**20, b: 2**70}) == 2**70


@pytest.mark.parametrize(
    ("mask", "compare"), [(below, operator.lt), (at_most, operator.le), (at_least, operator.ge)]
)
def test_a_mask_holds_where_its_comparison_does(mask, compare):
    for i, j in itertools.product(range(5), range(4)):
        conditions = mask(I, J + 1) + at_least(J, 1)
        holds = all(evaluate_index(condition, {I: i, J: j}) >= 0 for condition in conditions)
        assert holds == (compare(i, j + 1) and j >= 1)
    with pytest.raises(IRError, match=f"'{mask.__name__}' compares indices"):
        mask(I, 0.5)


def test_a_mask_that_is_decided_has_no_condition():
    assert at_least(I, 0) == at_most(I, 4) == ()
    assert at_least(I, 5) == at_most(I, -1) == NEVER


def test_ceil_div_rounds_integers_and_indices_up():
    assert [ceil_div(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert [evaluate_index(ceil_div(N, 4), {N: n}) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]


def test_the_sign_of_a_sum_of_many_minima_is_not_sought_in_every_case():
    lengths = [minimum(N, 4 * k + 2) - minimum(N, 4 * k) for k in range(40)]
    assert not nonnegative(sum(lengths) - N)
