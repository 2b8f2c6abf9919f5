"""What `simplify-regions` takes out of loops, branches and stages, and what it must leave."""

import numpy as np
import pytest
from control_graphs import graph_of, row

from treadle import ops
from treadle.ir import (
    CheckError,
    Cond,
    Loop,
    Op,
    Stage,
    Update,
    below,
    nested_nodes,
    require,
    staged,
)
from treadle.ir._verify import verify_graph, verify_sizes
from treadle.pipeline import Context
from treadle.plugins.simplify._regions import SimplifyRegions

X = np.array([3.0, -1.0, 4.0, -1.5, 5.0])


def simplified(build, *arrays):
    """The graph after the pass. It must give the same results as before."""
    before = staged(graph_of(build, *arrays))
    after = SimplifyRegions().run(before, Context(None, ()))
    verify_graph(after)
    verify_sizes(after)
    for got, expected in zip(after.evaluate(arrays, {}), before.evaluate(arrays, {}), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
    return after


def found(graph, kind):
    return [node for node in nested_nodes(graph) if isinstance(node, kind)]


def is_positive(x):
    return ops.elementwise(Op.LT, 0, x)


def test_a_value_that_only_feeds_itself_through_inner_regions_is_not_carried():
    def build(x):
        def outer(i, total, idle):
            def inner(j, total, idle):
                (idle,) = ops.cond(is_positive(total), lambda: [ops.add(idle, x)], lambda: [idle])
                return ops.add(total, row(x, j)), idle

            return ops.loop(inner, [total, idle], trips=i)

        return ops.loop(outer, [row(x, 0), x], trips=5)[:1]

    graph = simplified(build, X)
    assert [len(loop.types) for loop in found(graph, Loop)] == [1, 1]
    assert not found(graph, Cond)


def test_what_is_only_passed_through_becomes_a_fixed_operand():
    def build(x, position):
        def step(i, total, same):
            k = ops.run_time_size(position)
            require(below(k + i, 5), "no such element", error=IndexError)
            return ops.add(total, row(same, k + i)), same

        return ops.loop(step, [row(x, 0), x], trips=3)

    graph = simplified(build, X, np.array(1))
    (loop,) = found(graph, Loop)
    assert graph.outputs[1] is graph.inputs[0]
    assert [value.node.fixed for value in loop.body.inputs] == [False, True, True]
    with pytest.raises(CheckError, match="no such element"):
        graph.evaluate([X, np.array(3)], {})


def test_a_requirement_stays_when_all_that_depends_on_it_is_passed_through():
    def build(x, count):
        def step(i, same):
            require(below(i, 5), "too far", error=IndexError)
            return [same]

        return ops.loop(step, [x], trips=ops.run_time_size(count))

    with pytest.raises(CheckError, match="too far"):
        simplified(build, X, np.array(5)).evaluate([X, np.array(6)], {})


def test_a_stage_still_follows_the_tests_of_one_whose_size_it_needs_no_more():
    def build(x, places, count):
        def step(i, total, idle):
            require(below(i, 5), "too far", error=IndexError)
            k = ops.run_time_size(row(places, i), at_most=4)
            return ops.add(total, row(x, i)), row(x, k)

        return ops.loop(step, [row(x, 0)] * 2, trips=ops.run_time_size(count))[:1]

    graph = simplified(build, X, np.arange(5), np.array(5))
    with pytest.raises(CheckError, match="too far"):
        graph.evaluate([X, np.arange(5), np.array(6)], {})


def test_an_unused_array_whose_shape_changes_leaves_no_size_behind():
    def build(x):
        def step(i, total, _):
            return ops.add(total, row(x, i)), ops.view(x, [i], lambda axes: axes)

        total, prefix = ops.loop(step, [row(x, 0), x], trips=5)
        return ops.loop(lambda _, a, b: [ops.add(a, a), b], [total, prefix], trips=2)[:1]

    graph = simplified(build, X)
    assert not found(graph, Stage)
    assert not any(loop.binds for loop in found(graph, Loop))


def test_a_chain_of_ands_and_a_choice_of_one_element_need_no_branch():
    def build(x):
        def step(i, out):
            first = is_positive(row(x, i))
            (both,) = ops.cond(first, lambda: [is_positive(row(x, i + 1))], lambda: [first])
            written = lambda: [ops.update(out, ops.add(row(out, i), 1), lambda _: [i + 1])]  # noqa: E731
            return ops.cond(both, written, lambda: [out])

        return ops.loop(step, [x], trips=4)

    for x in (X, abs(X)):
        graph = simplified(build, x)
        assert not found(graph, Cond)
        assert len(found(graph, Update)) == 1


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x, i: row(x, i + 1),
        lambda x, i: ops.check(row(x, i), is_positive(row(x, 0)), "it is negative"),
        lambda x, i: ops.elementwise(Op.EXP, row(x, i)),
    ],
    ids=["out of range", "may fail", "slow"],
)
def test_a_branch_stays_if_running_it_in_vain_could_do_harm(guarded):
    def build(x):
        def step(i, last):
            inside = ops.elementwise(Op.LT, ops.size_value(i), 4)
            return ops.cond(inside, lambda: [guarded(x, i)], lambda: [last])

        return ops.loop(step, [row(x, 0)], trips=5)

    assert found(simplified(build, X), Cond)


def test_a_flag_that_never_changes_decides_its_branches():
    def build(x):
        def step(i, going, total):
            grown = lambda: [ops.elementwise(Op.EXP, row(x, i))]  # noqa: E731
            return [ops.constant(True), *ops.cond(going, grown, lambda: [total])]

        return ops.loop(step, [ops.constant(True), row(x, 0)], trips=5, tested=True)[1:]

    graph = simplified(build, X)
    assert not found(graph, Cond)
    assert not found(graph, Loop)[0].tested


def test_a_condition_that_may_fail_is_computed_even_if_both_branches_agree():
    def build(x):
        flag = ops.check(ops.constant(True), is_positive(row(x, 0)), "it is negative")
        return ops.cond(flag, lambda: [x], lambda: [x])

    with pytest.raises(CheckError, match="it is negative"):
        simplified(build, X).evaluate([-X], {})
