"""Independent trips run on threads and in lanes, and give what they would give in order."""

import numpy as np
import pytest
from loop_graphs import CPU, GPU, graph_of, item, put, span, sparse_product, total

import treadle
from treadle import ops
from treadle.ir import (
    CheckError,
    Graph,
    Loop,
    Op,
    While,
    below,
    expressions,
    require,
    staged,
    statements,
)
from treadle.plugins.loops._sequential import _kernels
from treadle.plugins.loops._sequential._scheduler import Sequential
from treadle.schedule import Group

RANDOM = np.random.default_rng(0)
# Whole-array ops would take most of these loops before the scheduler sees them.
UNRAISED = {"remove": ["raise-loops"]}


@pytest.fixture
def compiled(device):
    """Gives the function, and the kernel that holds its loop."""
    if device.backend.startswith("reference"):
        pytest.skip("there are too many trips for an interpreter")

    def compile_(build, *arrays, **options):
        graph = graph_of(build, *arrays, **options)
        run = treadle.compile(graph, backend=device.backend, pipeline=UNRAISED)
        kernels = [k.ir for k in run.lower(*arrays).kernels if k.ir.label == "sequential"]
        return run, max(
            kernels, key=lambda kernel: len(kernel.groups + kernel.threads), default=None
        )

    return compile_


def first_kernel(build, *arrays, traits=CPU):
    """That of the outermost loop, or the reason why there is none."""
    graph = staged(graph_of(build, *arrays))
    (loop,) = (node for node in graph.nodes if isinstance(node, Loop))
    group = Group(Graph.of(loop))
    return Sequential().refusal(group, traits) or next(Sequential().candidates(group, traits))[0]


@pytest.mark.slow
def test_sparse_rows_share_threads_and_the_first_bad_row_is_reported(compiled):
    starts = np.r_[0, RANDOM.integers(0, 3, 3000).cumsum()]
    columns, x = RANDOM.integers(0, 7, starts[-1]), np.arange(7, dtype=np.int32)
    values = RANDOM.integers(0, 9, starts[-1], np.int32)
    run, kernel = compiled(sparse_product, starts, columns, values, x)
    assert kernel.group_count > 1
    sums = np.r_[0, (values * x[columns]).cumsum()]
    np.testing.assert_array_equal(run(starts, columns, values, x)[0], np.diff(sums[starts]))
    for bad_row, bad_column, message in [(1400, 1600, "a row is"), (1600, 1400, "of length 7")]:
        spoiled = starts.copy(), columns.copy()
        spoiled[0][bad_row], spoiled[1][starts[bad_column]] = 10**6, 7
        with pytest.raises(treadle.InputError, match=message):
            run(*spoiled, values, x)


def row_statistics(a):
    """Each trip has a row of scratch, and the loop has a sum, an extreme and a last value."""

    def each_row(i, marks, count, top, _):
        sums = ops.scan(ops.Fold(Op.ADD), item(a, i), 0)
        one = total(ops.bitwise_and(sums, 3))
        top = ops.where(ops.less(top, one), one, top)
        return put(marks, one, i), ops.subtract(count, one), top, one

    start = ops.constant(5, a.dtype)
    marks = ops.broadcast_to(start, [a.shape[0]])
    return ops.loop(each_row, [marks, start, start, start], trips=a.shape[0])


@pytest.mark.slow
@pytest.mark.parametrize("open_extent", [None, 37])
def test_shares_have_their_own_scratch_and_are_joined_in_order(compiled, open_extent):
    a = RANDOM.integers(0, 9, (37, 1100), np.int32)
    run, kernel = compiled(row_statistics, a, open_extent=open_extent)
    assert kernel.groups or kernel.threads
    for rows in (37, 0, 1) if open_extent else (37,):
        ones = (a[:rows].cumsum(1) & 3).sum(1)
        expected = [ones, 5 - ones.sum(), ones.max(initial=5), [5, *ones][-1]]
        for got, wanted in zip(run(a[:rows]), expected, strict=True):
            np.testing.assert_array_equal(got, wanted)


def orbit_lengths(starts):
    """A loop that each element ends by itself, with a branch that reads a neighbour."""

    def each_row(i, out):
        def each_column(j, out):
            def step(_, going, x, count):
                x = ops.bitwise_and(ops.add(ops.multiply(x, 5), 3), 255)
                return ops.less(40, x), x, ops.add(count, 1)

            zero, x = ops.constant(0, starts.dtype), item(starts, i, j)
            *_, count = ops.loop(step, [ops.less(9, x), x, zero], trips=12, tested=True)
            return ops.cond(
                ops.less(1, count),
                lambda: [put(out, ops.add(count, item(starts, 0, j)), i, j)],
                lambda: [out],
            )

        return ops.loop(each_column, [out], trips=starts.shape[1])

    return ops.loop(each_row, [ops.subtract(0, starts)], trips=starts.shape[0])


def test_loops_that_the_data_ends_run_side_by_side_in_lanes(compiled, device):
    starts = RANDOM.integers(0, 60, (9, 77), np.int32)
    run, kernel = compiled(orbit_lengths, starts)
    x, counts, going = starts, 0, starts > 9
    for _ in range(12):
        x, counts = x * 5 + 3 & 255, counts + going
        going = going & (x > 40)
    np.testing.assert_array_equal(run(starts)[0], np.where(counts > 1, counts + starts[0], -starts))
    if device.backend == "cpu":
        (loop,) = (one for one in statements(kernel.body) if isinstance(one, While))
        assert any(expr.lanes > 1 for one in loop.body for expr in expressions(one))


def test_few_trips_share_the_loop_inside_them():
    for traits in (CPU, GPU):
        kernel = first_kernel(orbit_lengths, np.empty((3, 5000), np.int32), traits=traits)
        assert len(kernel.groups) == 2


def shifted_sums(a, shift):
    def each_row(i, a):
        one = total(ops.scan(ops.Fold(Op.ADD), item(a, i + shift), 0))
        return [put(a, one, i, 0)]

    return ops.loop(each_row, [a], trips=a.shape[0] - 1)


def test_trips_that_meet_stay_in_order_whatever_the_analysis_says(monkeypatch):
    a = np.empty((500, 200), np.int32)
    assert first_kernel(lambda a: shifted_sums(a, 0), a).groups
    assert not first_kernel(lambda a: shifted_sums(a, 1), a).groups
    monkeypatch.setattr(_kernels.Limits, "is_independent", lambda *_: True)
    assert not first_kernel(lambda a: shifted_sums(a, 1), a).groups


def test_a_heavy_independent_loop_leaves_the_loop_around_it_to_the_plan():
    def repeated(a):
        return ops.loop(lambda _, a: shifted_sums(a, 0), [a], trips=9)

    assert "an inner loop" in first_kernel(repeated, np.empty((900, 200), np.int32))
    assert not first_kernel(repeated, np.empty((90, 200), np.int32)).groups


@pytest.mark.slow
def test_a_requirement_on_the_counter_is_tested_outside_the_trips(compiled):
    def copy_until(x, y, count):
        def step(i, out):
            require(below(2 * i, x.shape[0]), "x is too short")
            require(below(i + 3, y.shape[0]), "y is too short")
            earlier = total(span(out, 0, 5))
            return [put(out, ops.add(earlier, ops.add(item(x, 2 * i), item(y, i + 3))), i % 5)]

        return ops.loop(step, [span(x, 0, 5)], trips=ops.run_time_size(count))

    x, y = np.arange(9, dtype=np.int32), np.arange(7, dtype=np.int32)
    run, _ = compiled(copy_until, x, y, np.array(4), open_extent=7)
    out = x[:5].copy()
    for i in range(4):
        out[i] = out.sum() + x[2 * i] + y[i + 3]
    np.testing.assert_array_equal(run(x, y, np.array(4))[0], out)
    np.testing.assert_array_equal(run(x, y[:1], np.array(0))[0], x[:5])
    for length, count, name in [(7, 5, "y"), (7, 2**50, "y"), (20, 9, "x"), (2, 1, "y")]:
        with pytest.raises(CheckError, match=f"{name} is too short"):
            run(x, np.resize(y, length), np.array(count))
