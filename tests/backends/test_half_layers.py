"""Convolution, pooling and attention on 16-bit floats, which add up in float32."""

import functools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from targets import Target, normal, softmax
from windows import conv, max_pool

import treadle
from treadle import ops

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def positive(half, *shape):
    """Long sums of these stall in 16 bits, and cancel nowhere."""
    return np.abs(normal(*shape)).astype(half)


def check(target, lowered, run, expected, half, roundings=1):
    """Each result is within that many roundings of the one in float64, or every kernel builds."""
    if not target.runs:
        assert all(kernel.binary.startswith(b"\x7fELF") for kernel in lowered().kernels)
        return
    got = run()
    assert (got.dtype, got.shape) == (half, expected.shape)
    tolerance = roundings * float(ml_dtypes.finfo(half).eps) / 2 + 1e-5
    np.testing.assert_allclose(got.astype(np.float64), expected, tolerance)


def check_function(target, function, *arguments, expected=None, roundings=1):
    if expected is None:
        expected = function(*(argument.astype(np.float64) for argument in arguments))
    compiled = target.jit(function)
    calls = (functools.partial(call, *arguments) for call in (compiled.lower, compiled))
    check(target, *calls, expected, arguments[0].dtype, roundings)


def labels(lowered):
    return [lowered.kernels[launch.kernel].ir.label for launch in lowered.plan.run]


@pytest.mark.parametrize(
    ("half", "source", "weights", "options"),
    [
        (F16, (1, 40, 5, 6), (7, 40, 3, 3), {"pad": 1}),
        slow(BF16, (2, 70, 9), (6, 35, 3), {"stride": 2, "groups": 2}),
        slow(BF16, (1, 18, 9, 8), (18, 1, 7, 7), {"pad": 2, "groups": 18}),
    ],
)
def test_a_convolution_rounds_once(target, half, source, weights, options):
    def layer(x, w):
        return np.maximum(conv(x, w, **options), 0)

    check_function(target, layer, positive(half, *source), positive(half, *weights))


@treadle.op
def spread(x, w):
    return ops.convolve_transposed(x, w, [ops.Window(int(w.shape[2]))])


@pytest.mark.parametrize("half", [F16, slow(BF16)], ids=str)
def test_a_transposed_convolution_keeps_overlapping_products_in_float32(target, half):
    """Neighbouring products nearly cancel. Each would overflow float16, and blur in bfloat16."""
    x = (normal(1, 1, 9) + 300).astype(half)
    x[..., [0, -1]], x[..., [1, -2]] = 100, 200
    w = np.array([[[251, -251]]], half)
    expected = np.convolve(*(a.ravel().astype(np.float64) for a in (x, w)))
    check_function(target, spread, x, w, expected=expected.reshape(1, 1, -1))


def pooling(target, op, x, **attributes):
    """Calls that lower and run a model of one op."""
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        [helper.make_node(op, ["x"], ["y"], **attributes)],
        "pool",
        [helper.make_tensor_value_info("x", element, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)])
    model = treadle.load(proto, **target.options())
    return lambda: model.lower({"x": x}), lambda: model.run({"x": x})["y"]


@pytest.mark.parametrize(
    ("half", "op", "fold"),
    [
        (F16, "AveragePool", np.nanmean),
        slow(BF16, "AveragePool", np.nanmean),
        slow(BF16, "MaxPool", np.nanmax),
        slow(F16, "LpPool", lambda x, axes: np.sqrt(np.nansum(x * x, axes))),
    ],
)
def test_pooling_rounds_once(target, half, op, fold):
    x = positive(half, 1, 3, 9, 20) * half.type(2048)  # a window's sum overflows float16
    framed = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(1, 1)] * 2, constant_values=np.nan)
    expected = fold(np.lib.stride_tricks.sliding_window_view(framed, (7, 7), (2, 3)), (-2, -1))
    check(target, *pooling(target, op, x, kernel_shape=[7, 7], pads=[1] * 4), expected, half)


def test_widening_keeps_pooling_with_its_scheduler():
    x = positive(F16, 1, 3, 8, 8)
    average, _ = pooling(Target("cpu"), "AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
    assert labels(average()) == labels(treadle.jit(max_pool).lower(x, 2)) == ["window"]


@treadle.op
def product(a, b):
    """Unlike NumPy's `@`, this keeps bfloat16."""
    return ops.matmul(a, b)


def attention(q, k, v):
    rows, length = np.arange(q.shape[-2]), np.arange(k.shape[-1])
    scores = np.where(length <= rows[:, None] + 280, product(q, k) / 8, q.dtype.type(-np.inf))
    return product(softmax(scores), v)


@pytest.mark.parametrize(("half", "rows"), [(F16, 20), slow(BF16, 20), slow(F16, 1)], ids=str)
def test_attention_is_one_kernel_that_rounds_its_scores_and_its_result(target, half, rows):
    q, k = (np.rint(normal(2, *shape)).astype(half) for shape in [(rows, 16), (16, 300)])
    v = positive(half, 2, 300, 9)
    scores = q.astype(np.float64) @ k.astype(np.float64) / 8  # exact in either type
    seen = np.tri(rows, 300, 280, bool)
    expected = softmax(np.where(seen, scores, -np.inf)) @ v.astype(np.float64)
    # The plain reference does not fuse, so it also rounds each step of the softmax.
    fuses = target != Target("reference")
    check_function(target, attention, q, k, v, expected=expected, roundings=1 if fuses else 4)
    if fuses:
        assert set(labels(target.jit(attention).lower(q, k, v))) - {"transpose"} == {"attention"}
