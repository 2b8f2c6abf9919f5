"""Rewrites that are right for real numbers, and change the answer for floats."""

import functools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from targets import normal, softmax
from windows import conv

import treadle

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FILL = np.float32(9.97e36)  # netCDF's value for missing data


def model_of(nodes, **weights):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in "xy")
    tensors = [numpy_helper.from_array(np.float32(array), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "layers", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def run(model, x, **options):
    return treadle.load(model, **options).run({"x": np.float32(x)})["y"]


def test_a_sum_over_a_window_sees_only_that_window():
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Sqrt", ["c"], ["y"])]
    w = np.ones((32, 32, 3, 3))
    model = treadle.load(model_of(nodes, w=w))
    squares, bright = normal(1, 32, 66, 66) ** 2, 1500 + normal(1, 32, 66, 66)
    squares[:, :, 10:39, 10:39] = 0
    bright[0, 0, 30, 30] = 1e20
    for x in (squares, bright):
        expected = np.sqrt(conv(x.astype(float), w))
        np.testing.assert_allclose(model.run({"x": x})["y"], expected, rtol=1e-5)


def attention(q, k, v):
    return softmax(q @ k.T) @ v


@pytest.mark.parametrize("queries", [slow(1), 9])
def test_attention_over_huge_values_does_not_overflow(device, queries):
    q, k = np.zeros((queries, 4), np.float32), np.zeros((1000, 4), np.float32)
    v = np.full((1000, 4), FILL)
    v[:, 1] *= -1
    v[500:, 2] *= -0.5
    v[:, 3] = 3e38
    got = device.jit(attention)(q, k, v)
    np.testing.assert_allclose(got, np.tile(v.mean(0, float), (queries, 1)), rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 9])
def test_huge_values_that_lose_their_weight_to_a_later_key_leave_no_trace(device, queries):
    q, k = np.ones((queries, 4), np.float32), np.zeros((1000, 4), np.float32)
    v = np.full((1000, 4), FILL)
    k[-1], v[-1] = 100, [1, 0, -2, 1e-37]
    np.testing.assert_array_equal(device.jit(attention)(q, k, v), np.tile(v[-1], (queries, 1)))


def scaled_convolution(w, scale):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"]),
        helper.make_node("Mul", ["c", "scale"], ["y"]),
    ]
    return model_of(nodes, w=w, scale=np.reshape(scale, (-1, 1, 1)))


@pytest.mark.parametrize("pipeline", ["default", slow("fast")])
@pytest.mark.parametrize("features", [slow(8), 72])
def test_an_extreme_scale_applies_to_the_sum(pipeline, features):
    scale = np.resize(np.float32([0, np.inf, -np.inf, 1e30, 1e-30, 2]), features)
    w = np.tile(np.float32([[[1e10]], [[-1e10]], [[0]]]), (features, 1, 1, 1))
    x = np.float32([[2, 1e-15, 1e30, 0], [1, 0, 0, 0], [1, 1, 1, 1]]).reshape(1, 3, 1, 4)
    with np.errstate(all="ignore"):
        expected = conv(x, w) * scale[:, None, None]
    got = run(scaled_convolution(w, scale), x, pipeline=pipeline)
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_a_sum_that_cancels_exactly_is_zero_after_a_scale():
    laplacian = [[[[1, 3, 1], [3, -16, 3], [1, 3, 1]]]]
    flat = np.full((1, 1, 6, 6), 201)
    np.testing.assert_array_equal(run(scaled_convolution(laplacian, 0.3), flat), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ends", [(3e38, -3e38), (1e20, 0), (0, 1e20), (np.inf, 0), (0, np.inf), (0, np.nan)]
)
def test_a_variance_in_one_pass_overflows_as_the_written_one_does(ends):
    def variance(x):
        return ((x - x.mean(1, keepdims=True)) ** 2).mean(1)

    x = normal(2, 2**17)
    x[0, 0], x[0, -1] = ends
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(treadle.jit(variance)(x), variance(x), rtol=1e-5)
