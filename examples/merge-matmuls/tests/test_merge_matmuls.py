from pathlib import Path

import numpy as np
import onnx
import pytest

import treadle
from treadle.ir import Fused
from treadle.ops import MatMul
from treadle.testing import assert_keeps_contracts, assert_preserves_values
from treadle_merge_matmuls import MergeMatmuls

PIPELINE = Path(__file__).parents[1] / "pipeline.yaml"


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def merging(**options):
    return {"insert": [{"pass": "merge-matmuls", "after": "simplify", "options": options}]}


def widths(lowered):
    """The columns of each product that is left."""
    bodies = [node.body for node in lowered.graph.nodes if isinstance(node, Fused)]
    nodes = [node for graph in (lowered.graph, *bodies) for node in graph.nodes]
    return sorted(node.right.shape[-1] for node in nodes if isinstance(node, MatMul))


def projections(x, q, k, v):
    return x @ q, np.tanh(x @ k), x @ v


def test_a_models_weights_are_joined():
    weights = {"q": normal(40, 33), "k": normal(40, 35), "v": normal(40, 50)}
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        projections (float[batch, 7, 40] x)
            => (float[batch, 7, 33] a, float[batch, 7, 35] b, float[batch, 7, 50] c)
        { a = MatMul(x, q)  b = MatMul(x, k)  c = MatMul(x, v) }
    """)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    merged, feeds = treadle.load(model, pipeline=PIPELINE, dynamic=True), {"x": normal(2, 7, 40)}
    assert widths(merged.lower(feeds)) == [118]
    for result, weight in zip(merged.run(feeds).values(), weights.values(), strict=True):
        np.testing.assert_allclose(result, feeds["x"].astype(float) @ weight, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 4, 5]),
        ({"arguments": True}, [12]),
        ({"arguments": True, "max_columns": 7}, [5, 7]),
    ],
)
def test_the_options_choose_what_is_merged(options, expected):
    arrays = normal(9, 8), normal(8, 3), normal(8, 4), normal(8, 5)
    compiled = treadle.jit(projections, pipeline=merging(**options))
    assert widths(compiled.lower(*arrays)) == expected
    for result, wanted in zip(compiled(*arrays), projections(*arrays), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


@pytest.mark.parametrize("check", [assert_preserves_values, assert_keeps_contracts])
def test_layers_that_share_their_weights(check):
    def layers(x, gate, up):
        for _ in range(2):
            x = np.tanh(x @ gate) * (x @ up)
        return x

    check(MergeMatmuls(arguments=True), layers, normal(5, 8), normal(8, 8), normal(8, 8).T / 2)


def test_a_product_that_reads_its_sibling_stays():
    compiled = treadle.jit(lambda x, w: x @ (x @ w), pipeline=merging(arguments=True))
    assert widths(compiled.lower(normal(8, 8), normal(8, 5))) == [5, 5]


def test_a_bad_option_is_refused():
    with pytest.raises(treadle.PipelineError, match="max_columns"):
        treadle.jit(np.negative, pipeline=merging(max_columns=0))(normal(1))
