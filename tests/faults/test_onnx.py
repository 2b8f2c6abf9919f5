"""The faults of `test_values.py`, by way of ONNX's ops and with ONNX's meaning."""

import numpy as np
import pytest
from encoder import Builder
from onnx import TensorProto, helper, numpy_helper

import treadle
from treadle.testing.conformance._target import assert_same

INF, NAN, LEAST = np.inf, np.nan, np.iinfo(np.int64).min
f16, f32, i64 = np.float16, np.float32, np.int64
DIVIDENDS, DIVISORS = i64([-7, 7, -7, 7, 7, LEAST]), i64([2, -2, -2, 2, 0, -1])
LARGE = np.full((1, 64), 64, f16)  # its square length, 2**18, is past the largest float16

# Each row is what builds it, its operands and its result.
ROWS = {
    "padding": (lambda b, x: b.Pad(b.Exp(x), i64([1, 1])), [f32([0])], f32([0, 1, 0])),
    "cast": (lambda b, x: b.Cast(b.Cast(x, to=10), to=1), [f32([70000])], f32([INF])),
    "odd power": (lambda b, x, y: b.Pow(x, y), [f32([-1]), i64([2**24 + 1])], f32([-1])),
    "nearly whole power": (lambda b, x: b.Pow(x, np.array(3 + 1e-12)), [f32([-1])], f32([NAN])),
    "empty sum": (
        lambda b, x: b.ReduceSum(x, i64([1]), keepdims=0),
        [f32([[], [], []])],
        f32([0, 0, 0]),
    ),
    "empty maximum": (lambda b, x: b.ReduceMax(x), [f32([])], f32([-INF])),
    "rank 0": (lambda b, x: b.ReduceMax(b.ReduceSum(x, keepdims=0)), [f32([1, 2, 3])], f32(6)),
    "argmax": (lambda b, x: b.ArgMax(x), [f32([5, NAN, 7])], i64([1])),
    "maximum": (lambda b, x: b.ReduceMax(b.Relu(x)), [f32([5, NAN, 7])], f32([NAN])),
    "layer norm": (
        lambda b, x: b.LayerNormalization(x, f32([1]), epsilon=0.0),
        [f32(1e5 + np.tile([-1, 1], 512))],
        f32(np.tile([-1, 1], 512)),
    ),
    "mean and variance norm": (
        lambda b, x: b.MeanVarianceNormalization(x, axes=[0]),
        [f32(1e4 + np.tile([-1, 1], 512))],
        f32(np.tile([-1, 1], 512)),
    ),
    "mean and variance norm of halves": (
        lambda b, x: b.MeanVarianceNormalization(x, axes=[0]),
        [f16([299, 301])],
        f16([-1, 1]),
    ),
    "three factors of halves": (
        lambda b, x, y: b.Einsum(x, x, y, equation="ij,ij,i->i"),
        [LARGE, f16([0.125])],
        f16([2**15]),
    ),
    "mean of halves": (lambda b, x: b.ReduceMean(x), [f16([32] * 4096)], f16([32])),
    "norm of halves": (lambda b, x: b.ReduceL2(x), [LARGE], f16([[512]])),
    "sum of halves": (lambda b, x, y: b.Sum(x, y, y), [f16(2048), f16(1)], f16(2050)),
    "scaled product of halves": (
        lambda b, x: b.Gemm(x, x, alpha=0.125, transB=1),
        [LARGE],
        f16([[2**15]]),
    ),
    "division": (lambda b, *xs: b.Div(*xs), [DIVIDENDS, DIVISORS], i64([-3, -3, 3, 3, 0, LEAST])),
    "modulus": (lambda b, *xs: b.Mod(*xs), [DIVIDENDS, DIVISORS], i64([1, -1, -1, 1, 0, 0])),
    "remainder": (
        lambda b, *xs: b.Mod(*xs, fmod=1),
        [DIVIDENDS, DIVISORS],
        i64([-1, 1, -1, 1, 0, 0]),
    ),
    "index width": (
        lambda b, x: b.Sub(b.Mul(b.Range(i64(45798), i64(45800), i64(1)), x), i64(3_000_000_000)),
        [i64(65536)],
        i64([45798, 45799]) * 65536 - 3_000_000_000,
    ),
    "times zero": (lambda b, x: b.Mul(x, 0.0), [f32([INF, NAN, -2])], f32([NAN, NAN, -0.0])),
    "running sum": (lambda b, x: b.CumSum(x, i64(0)), [f32([-0.0, 0])], f32([-0.0, 0])),
    **{
        f"convolution times {scale}": (
            lambda b, x, w=weight, s=scale: b.Mul(b.Conv(x, f32([[[w, w]]])), f32(s)),
            [f32([[[-x, 2 * x]]])],
            f32([[[result]]]),
        )
        for x, weight, scale, result in [
            (1, 1, INF, INF),
            (2.0**100, 2.0**100, 0, NAN),
            (2.0**-100, 2.0**100, 2.0**100, 2.0**100),
            (2.0**100, 2.0**-100, 2.0**-100, 2.0**-100),
        ]
    },
    "logarithm": (lambda b, x: b.Log(b.Exp(x)), [f32(100)], f32(INF)),
    "root": (lambda b, x: b.Pow(b.Pow(x, 2.0), 0.5), [f32([1e20, -3])], f32([INF, 3])),
}


@pytest.mark.parametrize("as_inputs", [False, True], ids=["initializers", "inputs"])
def test_each_row_has_its_value(as_inputs):
    b, feeds = Builder(18), {}

    def operand(array):
        if not as_inputs:
            return b.name(np.asarray(array))
        feeds[name := f"x{len(feeds)}"] = np.asarray(array)
        return b.input(name, array.shape, array.dtype)

    proto = b.model(*(build(b, *map(operand, operands)) for build, operands, _ in ROWS.values()))
    for output in proto.graph.output:
        output.type.tensor_type.elem_type = TensorProto.UNDEFINED
    found = treadle.load(proto, backend="reference", pipeline="default").run(feeds)
    wrong = {}
    for (name, (_, _, expected)), got in zip(ROWS.items(), found.values(), strict=True):
        try:
            assert_same(got, np.asarray(expected))
        except AssertionError:
            wrong[name] = got
    assert not wrong


def test_weights_of_one_name_in_two_branches_stay_apart():
    def branch(fill):
        weights = [numpy_helper.from_array(np.full(100, fill, f32), "w")]
        node, output = helper.make_node("Neg", ["w"], ["y"]), helper.ValueInfoProto(name="y")
        return helper.make_graph([node], "branch", [], [output], weights)

    b = Builder(18)
    chosen = b.If(b.input("c", [], bool), then_branch=branch(1), else_branch=branch(2))
    model = treadle.load(b.model(b.Add(chosen, b.input("w#1", [100]))), backend="cpu")
    for condition, expected in [(True, 9), (False, 8)]:
        (got,) = model.run({"c": np.array(condition), "w#1": np.full(100, 10, f32)}).values()
        np.testing.assert_array_equal(got, expected)
