"""`explain`, `bench` and `tune` look inside loops, branches and stages."""

import numpy as np
import pytest
from control_graphs import graph_of, recurrence, total
from targets import normal

from treadle import ops
from treadle.explain._explain import explain
from treadle.explain._profile import profile
from treadle.explain._terminal import plan_outline, render
from treadle.ir import Op, parse_graph, staged
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._running._weights import Weights
from treadle.tuning._groups import find_targets


def compiling(build, *arrays):
    graph = staged(graph_of(build, *arrays))
    return Compiler("cpu", "default", 1), Request(graph, Weights(), arrays, ())


@pytest.fixture(scope="module")
def rnn():
    return compiling(recurrence, normal(7, 200, 256), normal(256, 256) / 16)


def test_launches_in_a_loop_are_counted_and_timed_over_the_whole_call(rnn):
    report = explain("rnn", *rnn, 1)
    counts = {kernel.label: kernel.launches for kernel in report.kernels}
    assert (counts["pack"], counts["matmul"], counts["update"]) == (1, 7, 7)
    (loop,) = (step for step in report.plan if step.text == "loop trip < 7")
    assert loop.launches == 15
    product, update = report.groups[-2:]
    assert loop.seconds == pytest.approx(product.seconds + update.seconds)
    assert product.number in update.reads
    assert (product.outputs, update.outputs) == ([0], [1])
    assert (product.number, update.number) in [(b.producer, b.consumer) for b in report.boundaries]
    assert "before the first trip" in render(plan_outline(report.plan))


def test_a_rate_counts_the_work_of_every_trip(rnn):
    kernels = {kernel.label: kernel for kernel in profile("rnn", *rnn, 1, 1).kernels}
    product, seconds = kernels["matmul"], kernels["matmul"].seconds + kernels["pack"].seconds
    assert product.gflops_per_second * seconds * 1e9 == pytest.approx(7 * 200 * 256 * (2 * 256 + 2))


def test_a_branch_that_is_not_taken_has_no_launches():
    def pick(x, count):
        head = ops.slice_axis(x, 0, 0, ops.run_time_size(count, at_most=8))
        exp = ops.elementwise(Op.EXP, head)
        return ops.cond(ops.less(0, total(x)), lambda: [exp], lambda: [ops.add(x, x)])

    report = explain("pick", *compiling(pick, np.ones(8, np.float32), np.array(3)), 1)
    assert [step.launches for step in report.plan if step.text == "else"] == [0]
    assert [step.kind for step in report.plan].count("size") == 1


def test_a_group_in_a_loop_is_tuned_with_the_sizes_and_arrays_of_the_middle_trip():
    def prefixes(x, w):
        def step(i, sums):
            rows = ops.slice_axis(x, 0, 0, 20 * (i + 1))
            return [ops.add(sums, total(ops.matmul(rows, w)))]

        return ops.loop(step, [total(w)], trips=9)

    x, w = normal(180, 256), normal(256, 256)
    (target,) = (t for t in find_targets(*compiling(prefixes, x, w)) if "matmul" in t.ops)
    assert (target.count, target.task.sizes) == (9, (4,))
    graph = parse_graph(target.task.graph)
    sizes = dict(zip(graph.sizes, target.task.sizes, strict=True))
    (product,) = graph.evaluate(target.arrays(), sizes)
    np.testing.assert_allclose(product, x[:100] @ w, atol=1e-3)
