"""A region of small trips is one kernel, which gives what plain Python does."""

import numpy as np
import pytest
from loop_graphs import CPU, GPU, graph_of, item, put, span, sparse_product, total
from targets import normal

import treadle
from treadle import InputError, ops
from treadle.ir import (
    Check,
    CheckError,
    Gather,
    Graph,
    If,
    Loop,
    Op,
    Scan,
    Scatter,
    below,
    format_kernel,
    parse_kernel,
    require,
    staged,
    statements,
    written_buffers,
)
from treadle.pipeline import digest
from treadle.plugins.loops._sequential._scheduler import Sequential
from treadle.schedule import Group


@pytest.fixture
def compiled(device):
    """Compiles, and checks that a CPU runs no trip from the plan and that the text reads back."""

    def compile_(build, *arrays, **options):
        graph = graph_of(build, *arrays, **options)
        pipeline = {"extends": device.pipeline or "default", "remove": ["raise-loops"]}
        run = treadle.compile(graph, backend=device.backend, pipeline=pipeline)
        lowered = run.lower(*arrays)
        if device.backend == "cpu":
            (kernel,) = (k.ir for k in lowered.kernels if k.ir.label == "sequential")
            assert "Repeat" not in repr(lowered.plan.run)
            assert digest(parse_kernel(format_kernel(kernel))) == digest(kernel)
        return run

    return compile_


def position(value, limit, message="no such element"):
    size = ops.run_time_size(value)
    require(below(size, limit), message, error=IndexError)
    return size


def lu(a):
    """Doolittle's method: scalar loops below the diagonal, and rows from it on."""
    n = a.shape[0]

    def each_row(i, a):
        def lower(j, a):
            def term(k, a):
                product = ops.multiply(item(a, i, k), item(a, k, j))
                return [put(a, ops.subtract(item(a, i, j), product), i, j)]

            (a,) = ops.loop(term, [a], trips=j)
            return [put(a, ops.divide(item(a, i, j), item(a, j, j)), i, j)]

        def upper(k, a):
            scaled = ops.multiply(item(a, i, k), span(a, i, n - i, k))
            rest = ops.subtract(span(a, i, n - i, i), scaled)
            return [ops.update(a, rest, lambda axes: (i, i + axes[0]))]

        return ops.loop(upper, ops.loop(lower, [a], trips=i), trips=i)

    return ops.loop(each_row, [a], trips=n)


def test_a_triangular_nest_of_any_size(compiled):
    run = compiled(lu, normal(5, 5), open_extent=5)
    for n in (5, 0, 1, 19):
        a = normal(n, n) / 8 + np.eye(n, dtype=np.float32) * 2
        (both,) = run(a)
        np.testing.assert_allclose((np.tril(both, -1) + np.eye(n)) @ np.triu(both), a, atol=1e-5)


def test_rows_trade_places_with_no_copy_of_their_matrix(compiled):
    def sort_rows(a):
        def select(i, a):
            column = ops.view(a, [a.shape[0] - i], lambda axes: (i + axes[0], 0))
            least = ops.reduce(ops.ArgExtreme(Op.MIN), column, [0])
            j = i + position(least, a.shape[0] - i)
            return [put(put(a, item(a, j), i), item(a, i), j)]

        return ops.loop(select, [a], trips=a.shape[0])

    a = normal(21, 21)
    np.testing.assert_array_equal(
        compiled(sort_rows, a, open_extent=21)(a)[0], a[a[:, 0].argsort()]
    )


def test_the_data_decides_where_each_row_lies(compiled):
    starts, columns, values, x = np.array([0, 3, 3, 40]), np.arange(40) % 7, normal(40), normal(7)
    run = compiled(sparse_product, starts, columns, values, x)
    expected = [(values * x[columns])[a:b].sum() for a, b in [(0, 3), (3, 3), (3, 40)]]
    for bad in ([0, 3, 2, 40], [0, 3, 3, 41], [0, 2**62, 2**62, 2**62]):
        with pytest.raises(CheckError, match="a row is out of range"):
            run(np.array(bad), columns, values, x)
    with pytest.raises(CheckError, match="negative"):
        run(-starts, columns, values, x)
    with pytest.raises(InputError, match="out of range for an axis of length 7"):
        run(starts, columns + 1, values, x)
    np.testing.assert_allclose(run(starts, columns, values, x)[0], expected, atol=1e-5)


def test_a_while_loop_ends_at_its_limit_its_condition_or_a_failure(compiled):
    def search(x, most):
        def step(i, going, marks):
            require(below(i, x.shape[0]), "not found", error=IndexError)
            return ops.less(item(x, i), 0), put(marks, ops.add(item(marks, i), 10), i)

        trips = ops.run_time_size(most)
        return ops.loop(step, [ops.constant(True), x], trips=trips, tested=True)[1:]

    x, no_limit = np.int32([-1, -2, 3, -4]), np.array(2**63 - 1)
    run = compiled(search, x, no_limit, open_extent=4)
    with pytest.raises(IndexError, match="not found"):
        run(-abs(x), no_limit)
    assert run(x, no_limit)[0].tolist() == [9, 8, 13, -4]
    assert run(x, np.array(1))[0].tolist() == [9, -2, 3, -4]
    assert run(x, np.array(0))[0].tolist() == x.tolist()


def test_no_loop_starts_on_the_data_of_a_failed_kernel(compiled):
    def count_down(steps, place):
        step = Gather(steps, place, 0).output()  # a bad index gives steps[0]

        def trip(_, going, left):
            return ops.less(0, left), ops.subtract(left, step)

        return ops.loop(trip, [ops.constant(True), ops.constant(9, steps.dtype)], tested=True)[1:]

    steps = np.array([0, 5])
    run = compiled(count_down, steps, np.array(1))
    with pytest.raises(InputError, match="out of range"):
        run(steps, np.array(2))
    assert run(steps, np.array(1))[0] == -6


def test_overlapping_updates_scatters_scans_and_branches(compiled):
    def mix(a, b, places, w):
        def step(i, a, b):
            shifted = ops.update(a, ops.add(span(a, 0, 20), 1), lambda axes: (axes[0] + 1,))
            added = Scatter(b, places, span(b, 1, 4), 0, Op.ADD).output()
            sums = Scan(ops.Fold(Op.MAX), (added,), 0).output()
            product = total(ops.multiply(w, ops.reshape(sums, [21, 1])))
            return ops.cond(
                ops.equal(ops.bitwise_and(item(shifted, 3), 1), 0),
                lambda: (ops.bitwise_and(product, 63), shifted),
                lambda: (shifted, added),
            )

        return ops.loop(step, [a, b], trips=6)

    rng = np.random.default_rng(0)
    a, b, w = (rng.integers(0, 9, shape, np.int32) for shape in (21, 21, (21, 21)))
    places, taken = np.array([2, -1, 2, 3]), set()
    results = compiled(mix, a, b, places, w)(a, b, places, w)
    for _ in range(6):
        a, b = np.r_[a[0], a[:20] + 1], b.copy()
        np.add.at(b, places, b[1:5].copy())
        taken.add(a[3] % 2)
        a, b = (a, b) if a[3] % 2 else (np.maximum.accumulate(b) @ w & 63, a)
    assert taken == {0, 1}
    np.testing.assert_array_equal(results, [a, b])


def refusal(step, shape, traits, **options):
    x = np.empty(shape, np.float32)
    graph = staged(graph_of(lambda x: ops.loop(step, [x], **options), x, open_extent=7))
    (loop,) = (node for node in graph.nodes if isinstance(node, Loop))
    return Sequential().refusal(Group(Graph.of(loop)), traits)


def test_work_that_is_worth_threads_is_left_to_the_plan():
    def halve(_, x):
        return [ops.divide(x, 2)]

    def square(_, x):
        return [ops.matmul(x, x)]

    def grow(_, x):
        return [ops.concatenate([x, x], 0)]

    for shape in [(), (30, 30), (10_000,), (7,), (7, 3)]:
        assert refusal(halve, shape, CPU, trips=9) is None
    assert "repays a launch" in refusal(halve, (100, 100), CPU, trips=9)
    for shape in [(300, 300), (7, 7), (7, 100)]:
        assert "may be worth threads" in refusal(halve, shape, CPU, trips=9)
    assert refusal(square, (4, 4), CPU, trips=9) is None
    assert "a kernel of its own" in refusal(square, (40, 40), CPU, trips=9)
    assert "changes its shape" in refusal(grow, (2,), CPU, trips=9)
    assert refusal(halve, (8,), GPU, trips=9) is None
    assert "may be worth threads" in refusal(halve, (7,), GPU, trips=9)
    assert "cannot be interrupted" in refusal(halve, (8,), GPU, trips=10**9)


def kernel_of(build, *arrays):
    """The outermost loop as one kernel for the interpreter, and a function that runs it."""
    pipeline = {"remove": ["raise-loops"]}
    run = treadle.compile(graph_of(build, *arrays), backend="reference:kernels", pipeline=pipeline)
    lowered = run.lower(*arrays)
    assert "Repeat" not in repr(lowered.plan.run)
    (kernel,) = (k.ir for k in lowered.kernels if k.ir.label == "sequential")
    return kernel, run


def test_elements_that_were_read_earlier_cost_no_copy_of_their_array():
    def rotate(a, places):
        def each_row(i, a):
            row = Gather(a, item(places, i), 0).output()
            first, corner = item(row, 0), item(a, i, 1)
            a = put(a, item(row, 1), i, 1)
            count = position(ops.bitwise_and(item(a, i, 1), 3), 5)
            return ops.loop(lambda j, a: [put(a, ops.add(first, corner), j, 0)], [a], trips=count)

        return ops.loop(each_row, [a], trips=4)

    a, places = np.arange(35, dtype=np.int32).reshape(5, 7), np.array([2, -1, 2, 0])
    kernel, run = kernel_of(rotate, a, places)
    assert not kernel.allocations
    assert len(written_buffers(kernel.body)) == 1
    (got,) = run(a, places)
    for i, place in enumerate(places):
        both = a[place, 0] + a[i, 1]
        a[i, 1] = a[place, 1]
        a[: a[i, 1] & 3, 0] = both
    np.testing.assert_array_equal(got, a)


def test_lengths_may_change_inside_a_trip_within_a_known_limit():
    table = np.arange(100, dtype=np.int32) ** 2

    def nest(x, places):
        def each(i, out):
            def shrink(_, v):
                rest = ops.elementwise(Op.MAX, v, 7)
                return [ops.view(rest, [v.shape[0] // 2], lambda axes: (2 * axes[0],))]

            (short,) = ops.loop(shrink, [x], trips=i)
            (some,) = ops.cond(
                ops.less(item(x, i), 9), lambda: [short], lambda: [span(x, 0, i + 2)]
            )
            picked = Gather(span(x, 0, i + 1), item(places, i), 0).output()
            squared = Gather(ops.constant(table), picked, 0).output()
            return [put(out, ops.add(total(some), squared), i)]

        return ops.loop(each, [span(x, 0, 3)], trips=3)

    x, places = np.int32([8, 3, 12, 5, 20, 1, 9, 4, 30]), np.array([0, -2, 2])
    _, run = kernel_of(nest, x, places)
    assert run(x, places)[0].tolist() == [x.sum() + 64, 8 + 12 + 20 + 9 + 64, 28 + 144]
    with pytest.raises(IndexError, match="out of range"):
        run(x, np.array([0, 2, 2]))


def test_rows_of_every_length_give_their_sums_and_may_broadcast():
    def sums(m, lengths):
        def each(i):
            own, other = (position(item(lengths, k, i), 70) for k in (0, 1))
            dot = total(ops.multiply(span(m, 0, own, 0), span(m, 0, other, 1)))
            return [ops.add(dot, total(total(ops.view(m, [2, own], lambda axes: axes))))]

        return ops.loop(each, [], trips=lengths.shape[1])

    m = np.arange(140, dtype=np.int32).reshape(2, 70) % 11
    lengths = np.array([[0, 1, 3, 4, 17, 69, 1, 21], [0, 1, 3, 4, 17, 69, 9, 1]])
    _, run = kernel_of(sums, m, lengths)
    expected = [(m[0, :a] * m[1, :b]).sum() + m[:, :a].sum() for a, b in lengths.T]
    assert run(m, lengths)[0].tolist() == expected


def test_a_check_in_a_cheap_branch_fails_only_if_that_branch_is_taken():
    def walk(x):
        def step(i, n):
            def doubled():
                return [Check(ops.add(n, n), ops.less(n, 20), "too much").output()]

            return ops.cond(ops.less(0, item(x, i)), doubled, lambda: [ops.subtract(n, 1)])

        return ops.loop(step, [item(x, 0)], trips=4)

    kernel, run = kernel_of(walk, np.int32([9, 1, 0, 0]))
    assert not any(isinstance(statement, If) for statement in statements(kernel.body))
    assert run(np.int32([9, 1, 0, 0]))[0] == 34
    with pytest.raises(CheckError, match="too much"):
        run(np.int32([9, 1, 0, 1]))


@pytest.mark.slow
def test_points_are_summed_along_either_axis_and_selected():
    def pulls(points):
        total = np.zeros_like(points)
        for i in range(len(points) - 1):
            d = points[i] - points[i + 1 :] + total[i]
            pair = ((d * d).sum(axis=1) % 5)[:, None] * d % 7
            total[i] += pair.sum(axis=0)
            total[i + 1 :] -= pair
        return total[points[:, 0] > 2]

    points = np.arange(210.0).reshape(70, 3) % 11
    np.testing.assert_array_equal(treadle.jit(pulls, backend="cpu")(points), pulls(points))
