"""Only ONNX's gathers and scatters count from the end. No other position or length may stray."""

import numpy as np
import onnx
import onnxruntime
import pytest
from encoder import Builder
from onnx.reference import ReferenceEvaluator
from targets import normal

import treadle
from treadle import InputError

BOXES, HEADS = np.float32([[0, 0, 1, 1]] * 2), normal(2, 1, 3, 4)

# Each takes two integers from 0 to 3, which `i` gives in some shape and dtype.
OPS = {
    "NegativeLogLikelihoodLoss": lambda op, i: op(normal(1, 4, 2), i(1, 2), normal(4)),
    "SoftmaxCrossEntropyLoss": lambda op, i: op(normal(2, 4), i(2, dtype="i4"), ignore_index=-9),
    "TensorScatter": lambda op, i: op(normal(2, 5, 3), normal(2, 2, 3, seed=1), i(2)),
    "RotaryEmbedding": lambda op, i: op(normal(1, 1, 2, 4), normal(4, 2), normal(4, 2), i(1, 2)),
    "GroupedMatMul": lambda op, i: op(normal(2, 3), normal(4, 3, 2), i(2, 1)),
    "MaxUnpool": lambda op, i: op(normal(1, 1, 2), i(1, 1, 2), kernel_shape=[2], strides=[2]),
    "RoiAlign": lambda op, i: op(normal(4, 1, 2, 2), BOXES, i(2), sampling_ratio=1),
    "ReverseSequence": lambda op, i: op(normal(3, 2), i(2)),
    "Attention": lambda op, i: op(HEADS, HEADS, HEADS, "", "", "", i(2)),
    "RNN": lambda op, i: op(
        normal(3, 2, 4), normal(1, 1, 4), normal(1, 1, 1), "", i(2, dtype="i4")
    ),
}


def build(names):
    """One model of these ops, each with integers of its own; and feeds that are in range."""
    b, feeds = Builder(onnx.defs.onnx_opset_version()), {}

    def integers(*shape, dtype="i8"):
        feeds[name := f"i{len(feeds)}"] = np.array([1, 3], dtype).reshape(shape)
        return b.input(name, shape, dtype)

    return b.model(*(OPS[name](getattr(b, name), integers) for name in names)), feeds


def assert_strays_refused(model, feeds):
    for name, good in feeds.items():
        limits = np.iinfo(good.dtype)
        for stray in (-1, -3, 4, limits.min, limits.max):
            bad = good.copy()
            bad.flat[0] = stray
            with pytest.raises(InputError, match="out of range"):
                model.run({**feeds, name: bad})


@pytest.mark.parametrize("name", [name for name in OPS if onnx.defs.has(name)])
def test_a_position_or_a_length_out_of_range_is_refused(name):
    proto, feeds = build([name])
    model = treadle.load(proto, backend="reference")
    assert_strays_refused(model, feeds)
    if name == "RNN":  # ONNX's evaluator ignores the lengths
        feeds["i0"][:] = 3
    (got,), (expected,) = model.run(feeds).values(), ReferenceEvaluator(proto).run(None, feeds)
    np.testing.assert_allclose(got, expected, 1e-5, 1e-6)


@pytest.mark.slow
def test_no_pass_or_schedule_loses_those_checks():
    proto, feeds = build(filter(onnx.defs.has, OPS))
    assert_strays_refused(treadle.load(proto, backend="cpu"), feeds)


def run(op, *operands, opset=24, **attributes):
    b = Builder(opset)
    proto = b.model(getattr(b, op)(*operands, **attributes))
    return next(iter(treadle.load(proto, backend="reference").run({}).values()))


@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_loss_needs_a_label_for_each_row(op):
    with pytest.raises(InputError, match="one label for each"):
        run(op, normal(3, 4), np.array([0, 1]))


def test_an_empty_sequence_ends_in_the_state_that_onnx_runtime_gives():
    b, weights = Builder(14), normal(1, 1, 1)
    x, start = b.input("x", [2, 2, 1]), np.float32([[[5], [6]]])
    b.RNN(x, weights, weights, "", np.int32([0, 1]), start, hidden_size=1)
    b.nodes[-1].output.append("last")
    proto, feeds = b.model("last"), {"x": normal(2, 2, 1)}
    (expected,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    got = treadle.load(proto, backend="reference").run(feeds)["last"]
    np.testing.assert_allclose(got, expected, 1e-5)


def test_an_unsigned_class_does_not_count_from_the_end():
    hot = run("OneHot", np.uint64([2**64 - 1, 2]), np.array(3), np.float32([0, 1]))
    assert hot.tolist() == [[0, 0, 0], [0, 0, 1]]


def test_a_cache_is_not_written_along_its_batch():
    with pytest.raises(treadle.ModelError, match="batch"):
        run("TensorScatter", normal(2, 3), normal(2, 3), np.array([1, -1]), axis=0)


@pytest.mark.parametrize("mask", [np.float32([[1], [2], [3]]), np.True_], ids=["column", "scalar"])
def test_a_mask_of_one_key_broadcasts_before_opset_24(mask):
    expected = run("Attention", HEADS, HEADS, HEADS)
    got = run("Attention", HEADS, HEADS, HEADS, mask, opset=23)
    np.testing.assert_allclose(got, expected, 1e-5, 1e-6)


def test_a_short_mask_of_integers_hides_the_other_keys():
    got = run("Attention", HEADS, HEADS, HEADS, np.int32([[7]]))
    np.testing.assert_allclose(got, np.repeat(HEADS[:, :, :1], 3, 2), 1e-6)


def test_a_branch_that_is_not_taken_may_scatter_out_of_range():
    def branch(b, result):
        nodes, b.nodes = b.nodes, []
        return onnx.helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=result)])

    b, x = Builder(18), normal(2000)
    b.input("x", x.shape), b.input("at", [1], np.int64)
    then = branch(b, b.ScatterElements("x", "at", np.float32([7]), output="put"))
    otherwise = branch(b, b.Neg("x", output="negated"))
    chosen = b.If(b.Less(0.0, b.ReduceMin("x")), then_branch=then, else_branch=otherwise)
    model = treadle.load(b.model(chosen), backend="reference")
    np.testing.assert_array_equal(model.run({"x": x, "at": np.array([2000])})[chosen], -x)
    with pytest.raises(InputError, match="out of range"):
        model.run({"x": abs(x), "at": np.array([2000])})
