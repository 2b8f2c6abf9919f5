"""Plain Python loops of independent trips become whole-array ops, and give Python's results."""

import numpy as np
import pytest

import treadle
from treadle import ops
from treadle.ir import Loop, nested_nodes
from treadle.plugins.loops._raising import _pass

draw = np.random.default_rng(0).random


def convolve(x, w):
    out = np.empty((len(x), x.shape[1] - 2, x.shape[2] - 2, w.shape[3]))
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            out[:, i, j, :] = np.sum(x[:, i : i + 3, j : j + 3, :, None] * w[None], axis=(1, 2, 3))
    return out


def gemm(c, a):
    for i in range(len(c)):
        for j in range(len(c)):
            c[i, j] *= 0.5
        for k in range(len(a)):
            for j in range(len(c)):
                c[i, j] -= 3 * a[i, k] * a[k, j]
    return c


def syrk(c, a):
    for i in range(len(c)):
        for k in range(len(a)):
            c[i, : i + 1] += a[i, k] * a[: i + 1, k]
    return c


def covariance(c, a):
    for i in range(len(c)):
        c[i:, i] = c[i, i:] = a[:, i] @ a[:, i:]
    return c


def forces(x, out):
    for i in range(len(x)):
        for j in range(len(x)):
            if i != j:
                dx, dy = x[j, 0] - x[i, 0], x[j, 1] - x[i, 1]
                pull = 1 / np.sqrt(dx * dx + dy * dy)
                out[i, 0] += pull * dx
                out[i, 1] += pull * dy
    return out


def blur(x, w):
    y = np.zeros_like(x)
    for i in range(len(x)):
        for k in range(len(w)):
            if 0 <= i + k - 10 < len(x):
                y[i] += w[k] * x[i + k - 10]
    return y


def shift(x, y):
    top, last = -1.0, 0.0
    for i in range(len(x) - 1):
        x[i] = x[i + 1]
        top, last = max(top, y[i]), 2 * y[i]
    return np.append(x, [top, last])


def look_up(table, places):
    out = np.zeros(len(places))
    for i in range(len(places)):
        if places[i] < table.shape[1]:
            out[i] = table[i, places[i]]
    return out


def floyd(d):
    for k in range(len(d)):
        for i in range(len(d)):
            for j in range(len(d)):
                d[i, j] = min(d[i, j], d[i, k] + d[k, j])
    return d


def down_the_columns(a):
    for j in range(a.shape[1]):
        for i in range(1, len(a)):
            a[i, j] += 0.5 * a[i - 1, j]
    return a


def spread_of_pairs(x):
    out = np.empty(len(x))
    for i in range(len(x)):
        gaps = np.exp(x - x[i])
        out[i] = (gaps / gaps.sum()).max()
    return out


def square(n):
    return draw((n, n))


# The arguments, how many loops stay, and whether a matrix product results.
CASES = {
    convolve: ([draw((2, 23, 22, 2)), draw((3, 3, 2, 5))], 0, True),
    gemm: ([square(21), square(21)], 0, True),
    syrk: ([square(21), square(21)], 0, True),
    covariance: ([square(21), np.where(square(21) < 0.005, np.nan, square(21))], 0, True),
    forces: ([draw((40, 2)), draw((40, 2))], 0, False),
    blur: ([draw(50), draw(21)], 0, False),
    shift: ([draw(30), np.where(draw(30) < 0.2, np.nan, draw(30))], 0, False),
    look_up: ([square(30), np.arange(-30, 60, 3)], 0, False),
    floyd: ([square(33) - 0.02], 2, False),  # with negative cycles, the order of the trips shows
    down_the_columns: ([square(21)], 1, False),
    spread_of_pairs: ([draw(500)], 1, False),  # it would store 500 times its operand
}


@pytest.fixture
def raised(monkeypatch):
    """The nodes of the graph that the pass last gave."""
    nodes, run = [], _pass.RaiseLoops.run

    def watched(self, graph, context):
        graph = run(self, graph, context)
        nodes[:] = nested_nodes(graph)
        return graph

    monkeypatch.setattr(_pass.RaiseLoops, "run", watched)
    return nodes


def only_raising(function, **options):
    pipeline = {"passes": ["simplify-regions", "raise-loops"]}
    return treadle.jit(function, backend="reference", pipeline=pipeline, **options)


def check(compiled, function, arguments):
    got, expected = (f(*map(np.copy, arguments)) for f in (compiled, function))
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "function", [pytest.param(f, marks=[pytest.mark.slow] * (f is floyd)) for f in CASES]
)
def test_what_becomes_of_a_nest(function, raised):
    arguments, loops, has_product = CASES[function]
    check(only_raising(function), function, arguments)
    assert sum(isinstance(node, Loop) for node in raised) == loops
    assert any(isinstance(node, ops.MatMul) for node in raised) == has_product


@pytest.mark.slow
@pytest.mark.parametrize("function", [convolve, syrk, blur, floyd])
def test_its_kernels_give_the_same(function):
    check(treadle.jit(function, backend="cpu"), function, CASES[function][0])


def test_sizes_do_not_hide_a_vast_intermediate_result(raised):
    def nearest(x, y):
        out = np.empty(len(x))
        for i in range(len(x)):
            out[i] = ((y - x[i]) ** 2).sum(axis=1).min()
        return out

    check(only_raising(nearest, dynamic=True), nearest, [draw((30, 5)), draw((20, 5))])
    assert any(isinstance(node, Loop) for node in raised)


def test_bounds_from_the_data_are_tested_only_if_there_is_a_trip(raised):
    def total(x, ends):
        s = 0.0
        for i in range(ends[1]):
            s += x[i] * x[ends[0]]
        return s

    compiled, x = only_raising(total), draw(30)
    for ends in ([3, 30], [99, 0]):
        check(compiled, total, [x, np.array(ends)])
    assert not any(isinstance(node, Loop) for node in raised)
    for ends in ([3, 31], [99, 1]):
        with pytest.raises(IndexError, match="test_raising"):
            compiled(x, np.array(ends))
