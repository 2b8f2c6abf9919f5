"""A failure in a region names the place that the front end gave when it built the op."""

import numpy as np
import pytest
from control_graphs import graph_of, row
from targets import DRIVEN

import treadle
from treadle import ops
from treadle.ir import (
    CheckError,
    Gather,
    Scatter,
    below,
    format_graph,
    format_kernel,
    located,
    nested_nodes,
    parse_graph,
    parse_kernel,
    require,
    staged,
)
from treadle.pipeline import digest

X = np.arange(5, dtype=np.float32)


def on_line(number):
    return located(lambda: f'a "b".py:{number}: ')


def four_ways_to_fail(x, places):
    def step(i, out):
        with on_line(1):
            k = ops.run_time_size(row(row(places, 0), i))
        with on_line(2):
            require(below(k, 5), "no such element", error=IndexError)
        with on_line(3):
            read = Gather(x, row(row(places, 1), i), 0).output()
        with on_line(4):
            at = ops.reshape(row(row(places, 2), i), [1])
            return Scatter(out, at, ops.reshape(ops.add(read, row(x, k)), [1]), 0).outputs

    return ops.loop(step, [x], trips=2)


@pytest.mark.parametrize("steps", [{}, pytest.param(DRIVEN, marks=pytest.mark.slow)])
def test_each_failure_in_a_loop_names_its_line(device, steps):
    good = np.ones((3, 2), np.int64)
    graph = parse_graph(format_graph(staged(graph_of(four_ways_to_fail, X, good))))
    pipeline = {"extends": device.pipeline or "default", **steps}
    run = treadle.compile(graph, backend=device.backend, pipeline=pipeline)
    assert run(X, good)[0].tolist() == [0, 2, 2, 3, 4]
    for which, value, error, message in [
        (0, -1, ValueError, "1: a size that the data decides is negative"),
        (0, 5, IndexError, "2: no such element"),
        (1, 5, IndexError, "3: an index is out of range for an axis of length 5"),
        (2, -6, IndexError, "4: an index is out of range for an axis of length 5"),
    ]:
        bad = good.copy()
        bad[which, 1] = value
        for call in (run, lambda *arrays: graph.evaluate(arrays, {})):
            with pytest.raises(error) as caught:
                call(X, bad)
            assert isinstance(caught.value, CheckError)
            assert str(caught.value) == f'a "b".py:{message}'


def test_a_place_counts_in_the_hash_and_is_kept_by_kernel_text():
    def program(line, **options):
        with located(lambda: f"f.py:{line}: ", **options):
            return graph_of(lambda x, k: Gather(x, k, 0).outputs, X, np.arange(2))

    assert digest(program(1)) == digest(program(2))  # straight-line code takes no place
    assert digest(program(1, everywhere=True)) != digest(program(2, everywhere=True))
    (kernel,) = treadle.compile(program(1, everywhere=True)).lower(X, np.arange(2)).kernels
    assert digest(parse_kernel(format_kernel(kernel.ir))) == digest(kernel.ir)
    assert "f.py:1: " in format_kernel(kernel.ir)


def test_equal_reads_on_two_lines_are_one():
    def build(x, k):
        def step(_, total):
            reads = []
            for line in (1, 2):
                with on_line(line):
                    reads.append(Gather(total, k, 0).output())
            return [ops.add(*reads)]

        return ops.loop(step, [x], trips=2)

    arrays = X, np.arange(5)
    run = treadle.compile(graph_of(build, *arrays), backend="reference", pipeline="default")
    graph = run.lower(*arrays).graph
    assert sum(isinstance(node, Gather) for node in nested_nodes(graph)) == 1


def sum_at(x, places):
    total = 0.0
    for i in range(len(places)):
        total += x[places[i]]
    return total


@pytest.mark.parametrize("count", [3, 500], ids=["unrolled", "raised"])
def test_jit_names_the_line_whatever_becomes_of_the_loop(count):
    line = sum_at.__code__.co_firstlineno + 3
    with pytest.raises(IndexError, match=f"test_places.py:{line}: an index is out of range"):
        treadle.jit(sum_at, backend="reference", pipeline="default")(X, np.full(count, 5))
