"""Loops, branches and run-time sizes, built from `treadle.ops` and compared with plain Python."""

import numpy as np
import pytest
from control_graphs import graph_of, recurrence, row, total
from targets import DRIVEN, normal

import treadle
from treadle import InputError, IRError, UnsupportedError, ops
from treadle.ir import (
    Allocate,
    CheckError,
    DType,
    Gather,
    HostFunction,
    Input,
    Launch,
    Op,
    Repeat,
    TensorType,
    below,
    format_graph,
    parse_graph,
    require,
    staged,
    walk_steps,
)
from treadle.pipeline import digest


@pytest.fixture
def compiled(device):
    """Compiles for the device, and checks each call against `reference` and the graph's text."""

    def compile_(build, *arrays, **options):
        graph = staged(graph_of(build, *arrays, **options))
        assert digest(parse_graph(format_graph(graph))) == digest(graph)
        # The plan must drive these loops, small as they are.
        pipeline = {"extends": device.pipeline or "default", **DRIVEN}
        actual = treadle.compile(graph, backend=device.backend, pipeline=pipeline)
        oracle = treadle.compile(graph, backend="reference")

        def call(*given):
            copies = [np.array(array) for array in given]
            results = actual(*given)
            for result, expected in zip(results, oracle(*given), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6, strict=True)
            for array, copy in zip(given, copies, strict=True):
                np.testing.assert_array_equal(array, copy)
            return results

        return call

    return compile_


def test_one_program_runs_a_recurrence_of_any_length(compiled):
    w = normal(40, 40, seed=1) / 8
    run = compiled(recurrence, normal(5, 9, 40), w, open_rows=True)
    for length in (5, 0, 1, 70):
        x, hidden = normal(length, 9, 40), np.zeros((9, 40))
        last, every = run(x, w)
        for t in range(length):
            hidden = np.tanh(x[t] + hidden @ w)
            np.testing.assert_allclose(every[t], hidden, atol=1e-5)
        np.testing.assert_allclose(last, hidden, atol=1e-5)


def test_a_trip_neither_packs_an_operand_nor_copies_its_state():
    arrays = normal(5, 200, 256), normal(256, 256)
    lowered = treadle.compile(graph_of(recurrence, *arrays), backend="cpu").lower(*arrays)
    (repeat,) = (step for step in lowered.plan.run if isinstance(step, Repeat))

    def labels(steps):
        return [lowered.kernels[s.kernel].ir.label for s in steps if isinstance(s, Launch)]

    assert (labels(repeat.first), labels(repeat.body)) == (["pack"], ["matmul", "update"])
    assert not lowered.plan.prepare  # the stack's zeros are not kept, to be copied in each call
    stack = 5 * 200 * 256 * 4
    assert stack not in [s.nbytes for s in walk_steps(repeat.body) if isinstance(s, Allocate)]


def test_a_tested_loop_stacks_as_many_rows_as_it_runs(compiled):
    def collatz(n):
        def step(_, going, value):
            is_even = ops.equal(ops.bitwise_and(value, 1), 0)
            halved = ops.elementwise(Op.FLOOR_DIV, value, 2)
            value = ops.where(is_even, halved, ops.add(ops.multiply(value, 3), 1))
            return ops.less(1, value), value, value

        return ops.loop(step, [ops.less(1, n), n], tested=True)[2:]

    run = compiled(collatz, np.array(6))
    assert run(np.array(6))[0].tolist() == [3, 10, 5, 16, 8, 4, 2, 1]
    assert run(np.array(27))[0].shape == (111,)
    assert run(np.array(1))[0].shape == (0,)


def test_carried_values_may_trade_places_repeat_and_grow(compiled):
    def shuffle(a, b):
        def step(_, first, second, third, grown):
            return second, ops.add(first, second), second, ops.concatenate([grown, first], 0)

        return ops.loop(step, [a, b, a, b], trips=4)

    a, b = np.int32([1, 2]), np.int32([10, 20])
    first, second, third, grown = compiled(shuffle, a, b)(a, b)
    assert (first.tolist(), second.tolist(), third.tolist()) == ([32, 64], [53, 106], [32, 64])
    assert grown.tolist() == [10, 20, 1, 2, 10, 20, 11, 22, 21, 42]


def test_nested_loops_with_extents_that_follow_a_counter(compiled):
    def forward_substitution(a, b):
        def solve(i, x):
            def accumulate(j, rest):
                term = ops.view(a, [], lambda _: (i, j)), ops.view(x, [], lambda _: (j,))
                return [ops.subtract(rest, ops.multiply(*term))]

            (rest,) = ops.loop(accumulate, [row(b, i)], trips=i)
            again = total(ops.multiply(*(ops.slice_axis(v, 0, 0, i) for v in (row(a, i), x))))
            rest = ops.divide(ops.add(rest, ops.subtract(row(b, i), again)), 2)
            return [ops.update(x, ops.divide(rest, row(row(a, i), i)), lambda _: (i,))]

        return ops.loop(solve, [b], trips=a.shape[0])

    a, b = np.tril(normal(19, 19)) / 8 + np.eye(19, dtype=np.float32), normal(19, seed=1)
    (x,) = compiled(forward_substitution, a, b)(a, b)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), rtol=1e-4, atol=1e-5)


def test_only_the_branch_that_is_taken_runs_and_their_shapes_may_differ(compiled):
    def pick(x, places):
        (chosen,) = ops.cond(
            ops.less(0, total(x)), lambda: [Gather(x, places, 0).output()], lambda: [x]
        )
        return [ops.add(chosen, 1)]

    x = np.float32([1, 2, 3])
    run = compiled(pick, x, np.array([0, 2]))
    assert run(x, np.array([0, 2]))[0].tolist() == [2, 4]
    assert run(-x, np.array([0, 99]))[0].tolist() == [0, -1, -2]
    with pytest.raises(InputError, match="out of range"):
        run(x, np.array([0, 99]))
    assert run(x, np.array([1, 1]))[0].tolist() == [3, 3]


def test_a_branch_in_a_loop_updates_its_state(compiled):
    def keep_positive(x):
        def step(i, kept, count):
            def write():
                at = ops.run_time_size(count)
                require(below(at, kept.shape[0]), "no room")
                return ops.update(kept, row(x, i), lambda _: (at,)), ops.add(count, 1)

            return ops.cond(ops.less(0, row(x, i)), write, lambda: (kept, count))

        start = ops.broadcast_to(ops.constant(0, x.dtype), [4]), ops.constant(0, DType.INT64)
        kept, count = ops.loop(step, start, trips=x.shape[0])
        return [ops.slice_axis(kept, 0, 0, ops.run_time_size(count))]

    run = compiled(keep_positive, np.zeros(1, np.float32), open_rows=True)
    assert run(np.float32([1, -1, 2, 0, 3]))[0].tolist() == [1, 2, 3]
    with pytest.raises(CheckError, match="no room"):
        run(np.ones(5, np.float32))
    assert run(np.float32([-1]))[0].tolist() == []


def triangle_numbers(count):
    numbers = ops.arange(ops.run_time_size(count))
    return numbers, ops.arange(ops.run_time_size(total(numbers)))


def test_one_size_may_decide_another(compiled):
    run = compiled(triangle_numbers, np.array(1))
    for count in (4, 0, 40):
        first, second = run(np.array(count))
        np.testing.assert_array_equal(first, np.arange(count))
        np.testing.assert_array_equal(second, np.arange(count * (count - 1) // 2))


@pytest.mark.parametrize(
    ("count", "error", "message"),
    [
        (-1, CheckError, "negative"),
        (2**45, treadle.BackendError, "out of memory"),
        (2**63 - 1, treadle.TreadleError, "pass 64 bits"),
    ],
)
def test_a_size_that_cannot_be_is_a_clear_error(compiled, count, error, message):
    run = compiled(lambda n: [ops.arange(ops.run_time_size(n))], np.array(1))
    with pytest.raises(error, match=message):
        run(np.array(count))
    assert run(np.array(3))[0].tolist() == [0, 1, 2]


def test_rows_whose_shape_the_data_decides_must_agree(compiled):
    def stacked(counts):
        return ops.loop(lambda i: [ops.arange(ops.run_time_size(row(counts, i)))], [], trips=3)

    run = compiled(stacked, np.array([2, 2, 2]))
    assert run(np.array([2, 2, 2]))[0].tolist() == [[0, 1]] * 3
    with pytest.raises(CheckError, match="shapes differ"):
        run(np.array([2, 2, 3]))


def test_a_host_call_runs_in_each_trip_and_may_keep_its_operand(device):
    seen = []
    log = HostFunction(lambda x: seen.append(x) or x * 2, lambda x: x.type)
    x = np.float32([1, 2])
    graph = graph_of(lambda x: ops.loop(lambda _, y: [ops.add(log(y), 1)], [x], trips=3), x)
    (result,) = treadle.compile(graph, backend=device.backend, pipeline=device.pipeline)(x)
    assert result.tolist() == [15, 23]
    assert [array.tolist() for array in seen] == [[1, 2], [3, 5], [7, 11]]


def test_a_failing_loop_stops(compiled):
    def endless(x):
        def step(_, going, place):
            return going, ops.add(Gather(x, place, 0).output(), 1)

        return ops.loop(step, [ops.constant(True), ops.constant(0, x.dtype)], tested=True)[1:]

    with pytest.raises(InputError, match="out of range"):
        compiled(endless, np.arange(5))(np.arange(5))


@pytest.mark.parametrize("shift", [0, 1], ids=["its own element", "a neighbour"])
def test_an_update_reads_the_old_contents_of_its_base(compiled, shift):
    def build(x):
        y = ops.add(x, 1)
        moved = ops.multiply(ops.slice_axis(y, 1, 1 - shift, 300 - shift), 2)
        return ops.update(y, moved, lambda at: (at[0], at[1] + 1)), total(y)

    x = np.arange(900).reshape(3, 300)
    updated, before = compiled(build, x)(x)
    expected = x + 1
    expected[:, 1:] = expected[:, 1 - shift : 300 - shift] * 2
    np.testing.assert_array_equal(updated, expected)
    assert before == (x + 1).sum()


def test_a_question_about_a_run_time_size_is_refused():
    count = Input(TensorType(DType.INT64, ())).output()
    with pytest.raises(UnsupportedError, match="only as the program runs"):
        ops.squeeze(ops.arange(ops.run_time_size(count)))


def test_a_size_cannot_be_bound_twice():
    text = """size n
    graph[](%a: int64(), %b: int64()) {
      %x = "treadle/bind_size"(%a, size=n)
      %y = "treadle/bind_size"(%b, size=n)
      return %x, %y
    }"""
    with pytest.raises(IRError, match="given a value twice"):
        treadle.compile(parse_graph(text))


def test_results_that_differ_only_in_their_sizes_are_each_copied_whole(compiled):
    def both(flag, a, b):
        return *ops.cond(flag, lambda: [a], lambda: [b]), *ops.cond(flag, lambda: [b], lambda: [a])

    arrays = np.array(True), np.arange(2), np.arange(70)
    assert [len(result) for result in compiled(both, *arrays)(*arrays)] == [2, 70]


def test_an_update_may_be_narrower_than_its_base_by_a_run_time_size(compiled):
    def build(x, width):
        count = ops.run_time_size(width)
        require(below(count, x.shape[1]), "too wide")
        part = ops.view(x, [x.shape[0], count], lambda at: at)
        return [ops.update(ops.add(x, 1), ops.multiply(part, 3), lambda at: (at[0], at[1] + 1))]

    x = normal(20, 37)
    expected = x + 1
    expected[:, 1:12] = x[:, :11] * 3
    (result,) = compiled(build, x, np.array(11))(x, np.array(11))
    np.testing.assert_array_equal(result, expected)
