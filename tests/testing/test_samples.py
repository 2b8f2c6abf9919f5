"""Random programs are varied, and the same in every process."""

import os
import subprocess
import sys

import numpy as np
import pytest

from treadle.ir import (
    Cond,
    HostCall,
    Input,
    Loop,
    Stage,
    View,
    format_graph,
    nested_nodes,
    parse_graph,
    statements,
)
from treadle.pipeline import digest
from treadle.testing import random_control_flow, random_graph, random_kernel

FINGERPRINT = """
import sys
from treadle.pipeline import digest
from treadle.testing import random_control_flow, random_graph, random_kernel

samples = [make(seed) for seed in range(12) for make in (random_graph, random_kernel)]
samples += map(random_control_flow, range(2))
key = digest([(s.graph, [array.tobytes() for array in s.inputs], s.sizes) for s in samples])
"""


@pytest.mark.slow
def test_another_process_gets_the_same_programs_and_needs_no_pytest():
    exec(FINGERPRINT, here := {})
    code = f"{FINGERPRINT}\nprint(key, 'pytest' in sys.modules)"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    there = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert there.split() == [here["key"], "False"]


def test_the_default_seeds_give_varied_graphs():
    graphs = [random_graph(seed).graph for seed in range(32)]
    nodes = [node for graph in graphs for node in graph.nodes]
    types = {type_ for node in nodes for type_ in node.types}
    kinds = {"map", "view", "reduce", "scan", "gather", "scatter", "matmul", "convolution"}
    assert kinds | {"interleave"} <= {node.name for node in nodes}
    assert {type_.dtype.kind for type_ in types} == set("biuf")
    assert {len(type_.shape) for type_ in types} >= set(range(5))
    assert any(len(t.shape) == 4 and len(set(t.shape)) == 1 and t.size != 1 for t in types)
    assert any(isinstance(node, View) and node.mask for node in nodes)
    assert any(isinstance(node, HostCall) for node in nodes)
    assert any(graph.sizes for graph in graphs)
    assert any(isinstance(v.node, Input) and v.node.fixed for g in graphs for v in g.inputs)


@pytest.mark.slow
def test_every_seed_gives_a_small_graph():
    for seed in range(600):
        assert 0 < len(random_graph(seed).graph.nodes) < 100


def test_the_default_seeds_give_varied_kernels_without_barriers():
    kernels = [random_kernel(seed).graph.nodes[0].kernel for seed in range(32)]
    kinds = {type(statement).__name__ for k in kernels for statement in statements(k.body)}
    assert kinds == {
        "Let",
        "Assign",
        "Store",
        "AtomicAdd",
        "CheckIndex",
        "While",
        "BindIndex",
        "Stop",
        "StopIfFailed",
        "Assert",
        "For",
        "If",
    }
    assert {b.space.value for k in kernels for b in k.allocations} == {"local", "private"}


@pytest.mark.slow
def test_control_flow_is_varied_and_means_the_same_in_numpy_in_the_graph_and_in_its_text():
    samples = [random_control_flow(seed) for seed in range(40)]
    for sample in samples:
        parsed = parse_graph(format_graph(sample.graph))
        assert digest(parsed) == digest(sample.graph)
        results = parsed.evaluate(sample.inputs, dict(zip(parsed.sizes, sample.sizes, strict=True)))
        for got, wanted in zip(results, sample.expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    nodes = [node for sample in samples for node in nested_nodes(sample.graph)]
    kinds = {"bind-size", "update", "scatter", "gather", "check", "matmul", "negate-on-host"}
    assert kinds <= {node.name for node in nodes}
    loops = [node for node in nodes if isinstance(node, Loop)]
    assert len({(loop.trips is None, loop.tested, bool(loop.changing)) for loop in loops}) == 6
    assert any(isinstance(inner, Loop) for loop in loops for inner in nested_nodes(loop.body))
    assert {bool(node.sizes) for node in nodes if isinstance(node, Cond)} == {False, True}
    assert any(isinstance(node, Stage) and node.requirements for node in nodes)
    assert any(array.size == 0 for sample in samples for array in sample.expected)
