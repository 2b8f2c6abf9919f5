"""Weights and fixed inputs inside regions, and programs with regions in the disk cache."""

import attrs
import numpy as np
import pytest
from targets import DRIVEN, Target, normal

import treadle
from treadle import ops
from treadle.ir import DType, Graph, Input, Loop, TensorType, nested_nodes
from treadle.pipeline import GraphPass
from treadle.runtime._compiling import _compiler, _store
from treadle.testing import MiscompileError, assert_preserves_values, random_control_flow


def nested_products(rows, width):
    """In a branch in a loop, a product with a weight and a sum with an argument."""
    x = Input(TensorType(DType.FLOAT32, (rows, width))).output()
    w = Input(TensorType(DType.FLOAT32, (width, width)), True, "w").output()

    def step(i, y):
        is_later = ops.less(0, ops.size_value(i))
        return ops.cond(is_later, lambda: [ops.add(ops.matmul(y, w), x)], lambda: [y])

    return Graph((x, w), tuple(ops.loop(step, [ops.matmul(x, w)], trips=3)))


def test_a_weight_is_packed_once_for_the_graph_and_all_its_bodies():
    compiled = treadle.compile(nested_products(200, 256), weights={"w": normal(256, 256)})
    lowered = compiled.lower(normal(200, 256))

    def labels(launches):
        return [lowered.kernels[launch.kernel].ir.label for launch in launches]

    assert labels(lowered.plan.prepare) == ["pack"]
    assert "pack" not in labels(lowered.plan.launches)


@attrs.frozen
class Reads(GraphPass):
    name = "reads"
    tell: object

    def run(self, graph, context):
        self.tell([context.values(value) for value in graph.inputs])
        return graph


def test_a_pass_reads_a_weight_in_a_body_but_no_argument_that_is_fixed_there():
    seen, w = [], normal(3, 3)
    pipeline = {"passes": [Reads(seen.append)]}
    treadle.compile(nested_products(2, 3), weights={"w": w}, pipeline=pipeline).lower(normal(2, 3))
    assert len(seen) == 4  # the graph, the loop's body and two branches
    for arrays in seen:
        (known,) = (array for array in arrays if array is not None)
        np.testing.assert_array_equal(known, w)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
def test_a_program_from_the_disk_has_sizes_of_its_own(seed, cache, monkeypatch):
    target = Target("cpu", DRIVEN)
    _store._loaded.clear()
    target.check_sample(random_control_flow(seed))
    _store._loaded.clear()
    monkeypatch.setattr(_compiler, "plan_graph", None)
    target.check_sample(random_control_flow(seed))


@attrs.frozen
class OneTripLess(GraphPass):
    name = "one-trip-less"

    def rewrite(self, node):
        if isinstance(node, Loop) and isinstance(node.trips, int) and node.trips > 0:
            return attrs.evolve(node, trips=node.trips - 1).outputs
        return None


@pytest.mark.slow
def test_the_assertions_catch_a_pass_that_breaks_loops():
    with pytest.raises(MiscompileError, match=r"Found on random_control_flow\(") as caught:
        assert_preserves_values(OneTripLess())
    assert "one-trip-less" in caught.value.culprit
    assert any(isinstance(node, Loop) for node in nested_nodes(caught.value.graph))
