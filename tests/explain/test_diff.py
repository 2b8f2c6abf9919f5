import itertools
import random

import numpy as np
import pytest

import treadle
from treadle.explain._diff import _align, diff
from treadle.ir import format_graph


def text(function, backend="reference"):
    x = np.ones((4, 5), np.float32)
    return format_graph(treadle.jit(function, backend=backend).lower(x, x).graph)


def chain(x, y):
    for _ in [None] * 200:  # a list is unrolled
        x = np.tanh(x) * y
    return x


def test_values_that_are_only_renumbered_are_no_change():
    found = diff(text(chain), text(lambda x, y: chain(np.exp(x), y)))
    assert (found.added, found.removed) == (2, 1)  # the new op, and its one reader
    assert len(found.lines) < 10


def test_swapped_operands_are_a_change():
    found = diff(text(lambda x, y: x - y), text(lambda x, y: y - x))
    assert (found.added, found.removed) == (1, 1)


def test_a_new_group_leaves_the_later_groups_unchanged():
    def tail(x, y):
        return np.tanh(np.tanh(x @ y.T) @ y) @ y.T

    found = diff(text(tail, "cpu"), text(lambda x, y: tail(np.cumsum(x, 1), y), "cpu"))
    assert found.removed == 1
    assert not any("matmul" in line for line in found.lines if line[0] in "+-")


@pytest.mark.parametrize("count", [2, 9])  # a long list of inputs is printed one to a line
def test_a_groups_own_names_do_not_hide_the_graphs(count):
    def lowered(first):
        def function(*arrays):
            x = arrays[0]
            return first(sum(arrays[1:], x).cumsum(0)), x @ x.T

        arrays = [np.ones((4, 5), np.float32)] * count
        return format_graph(treadle.jit(function).lower(*arrays).graph)

    found = diff(lowered(lambda x: x), lowered(lambda x: x.cumsum(1)))
    assert [line.split()[1] for line in found.lines if line[0] == "-"] == ["return"]


def test_the_alignment_is_a_longest_common_subsequence():
    draw = random.Random(0)
    for _ in range(200):
        old, new = (draw.choices("abc", k=draw.randrange(8)) for _ in range(2))
        pairs = _align(old, new)
        assert all(old[i] == new[j] for i, j in pairs.items())
        assert list(pairs.values()) == sorted(set(pairs.values()))
        longer = [set(itertools.combinations(side, len(pairs) + 1)) for side in (old, new)]
        assert not longer[0] & longer[1]
