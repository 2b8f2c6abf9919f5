"""Whatever the compiler makes is written as text that parses back to an equal hash."""

import functools

import ml_dtypes
import numpy as np
import pytest
from by_hand import Written, dot8
from corpus import programs
from networks import NETWORKS, llama, resnet
from targets import normal

import treadle
from treadle.ir import (
    Graph,
    Kernel,
    Literal,
    Reducer,
    format_graph,
    format_kernel,
    parse_graph,
    parse_kernel,
)
from treadle.pipeline import digest
from treadle.plugins.matmul._mma_tile import _intrinsic
from treadle.schedule import Group, Schedule, Split, Tensorize
from treadle.schedule._whole import as_one_group
from treadle.testing import random_graph, random_kernel

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
CLASSES = ["default", "gpu-schedules"]


def round_trip(ir):
    write, read = (
        (format_graph, parse_graph) if isinstance(ir, Graph) else (format_kernel, parse_kernel)
    )
    back = read(text := write(ir))
    assert write(back) == text
    assert digest(back) == digest(ir), text
    return text


def every_step(compiler, request):
    """The text of each graph, group and kernel that one compile goes through."""
    found = {request.graph: None}

    def observe(event):
        made = event.after if isinstance(event.after, tuple) else [event.after]
        found.update({ir: None for ir in made if isinstance(ir, Graph | Kernel)})
        if isinstance(event.before, Group):
            found[event.before.graph] = None
        if isinstance(schedule := event.candidate, Schedule):
            found[as_one_group(schedule.group.graph, schedule.steps)[0]] = None

    compiler.but(observe=observe).lower(request)
    return "\n".join(map(round_trip, {digest(ir): ir for ir in found}.values()))


def of_function(function, *arguments, backend="reference:kernels", **options):
    compiled = treadle.jit(function, backend=backend, **options)
    return every_step(compiled._compiler(), compiled._request(arguments, {}))


@pytest.mark.parametrize(("step", "dynamic"), [(11, False), slow(1, False), slow(1, True)])
@pytest.mark.parametrize("pipeline", CLASSES)
def test_the_corpus(pipeline, step, dynamic):
    text = ""
    for _, function, arguments, write in [*programs()][::step]:
        if not write:
            text += of_function(function, *arguments, pipeline=pipeline, dynamic=dynamic)
        elif pipeline == "gpu-schedules" and not dynamic:
            by_hand = {"extends": pipeline, "schedulers": [Written(write)]}
            text += of_function(function, *arguments, pipeline=by_hand)
    assert ("barrier(" if pipeline == "gpu-schedules" else "[for lane") in text
    assert ("\nsize " in text) == dynamic


@pytest.mark.slow
@pytest.mark.parametrize("network", NETWORKS)
def test_the_graphs_of_networks(network):
    proto, feeds = network()
    model = treadle.load(proto, backend="reference", pipeline="default", dynamic=True)
    assert " fixed " in every_step(model._compiler, model._request(feeds))


@pytest.mark.slow
@pytest.mark.parametrize(("network", "pipeline"), [(resnet, CLASSES[0]), (llama, CLASSES[1])])
def test_the_kernels_of_networks(network, pipeline):
    proto, feeds = network()
    model = treadle.load(proto, backend="reference:kernels", pipeline=pipeline, dynamic=True)
    assert "\nkernel " in every_step(model._compiler, model._request(feeds))


@pytest.mark.parametrize("make", [random_graph, random_kernel])
def test_random_programs(make):
    for seed in range(12):
        round_trip(make(seed).graph)


def test_a_recorded_reducer():
    class Recurrence(Reducer):
        def identity(self, dtypes):
            return Literal(1, dtypes[0]), Literal(-0.0, dtypes[0])

        def combine(self, left, right):
            return left[0] * right[0], left[1] * right[0] + right[1]

    text = of_function(lambda a, b: treadle.scan(Recurrence(), a, b)[1], normal(9), normal(9))
    assert 'label="Recurrence"' in text


def test_a_hand_written_kernel_on_symbolic_sizes():
    @treadle.kernel
    def pick(k, table, places, unused):
        y, i = k.output(table.dtype, places.shape), k.group(places.shape[0])
        k.store(y[i], k.load(table[k.index(k.load(places[i]), table.shape[0])]))
        return y

    x, places = normal(5, dtype=ml_dtypes.bfloat16), np.int32([1, 0, 3])
    text = of_function(lambda x, p: pick(pick(x, p, p), p[1:], x), x, places, dynamic=True)
    assert "check i_" in text


def test_scheduled_groups_with_intrinsics():
    steps = [Split("reduce0", "r0", 8, "a", "b"), Tensorize("reduce0", "b", dot8)]
    steps += [Tensorize("out", "i0", _intrinsic(treadle.ir.DType.FLOAT16))] * 2
    graph = treadle.jit(lambda a, b: (a * b).sum())._request((normal(16), normal(16)), {}).graph
    assert " mma(" in round_trip(as_one_group(graph, steps)[0])
