"""ONNX's ops on sizes that data or floats decide: one program, with ONNX Runtime's results."""

import itertools
import logging

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from targets import normal

import treadle
from treadle import InputError

BACKENDS = ["reference", pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.fixture(params=BACKENDS)
def compare(request, caplog):
    """Checks that one program gives ONNX Runtime's results for all the calls, and returns it."""

    def run(proto, calls, dynamic=None, tolerance=1e-5):
        for output in proto.graph.output:
            output.ClearField("type")
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        model = treadle.load(proto, backend=request.param, dynamic=dynamic)
        with caplog.at_level(logging.INFO, "treadle"):
            for given in calls:
                pairs = zip(model.run(given).values(), session.run(None, given), strict=True)
                for got, want in pairs:
                    np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)
        assert sum("optimising" in record.message for record in caplog.records) <= 1
        assert not any("deciding" in record.message for record in caplog.records)
        return model

    return run


def integer_inputs(b, *names, shape=(1,)):
    return [b.input(name, shape, np.int64) for name in names]


def test_slice(compare):
    b, x = Builder(18), normal(5)
    start, end, step = integer_inputs(b, "start", "end", "step")
    model = b.model(b.Slice(b.input("x", [5]), start, end, np.array([0]), step))
    bounds = itertools.product([-(2**63), -2, 1, 2**63 - 1], [-(2**63), -1, 3, 2**62], [-2, 1, 99])
    calls = [
        {"x": x, "start": np.array([s]), "end": np.array([e]), "step": np.array([k])}
        for s, e, k in bounds
    ]
    with pytest.raises(InputError, match="step is zero"):
        compare(model, calls).run({**calls[0], "step": np.array([0])})


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_range(compare, dtype):
    b, names = Builder(18), ["start", "limit", "delta"]
    model = b.model(b.Range(*(b.input(name, [], dtype) for name in names)))
    settings = [(0, 5, 1), (3, -9, -2.5), (4, 1, 1), (1, 2, 7)]
    compare(
        model, [{n: np.array(v, dtype) for n, v in zip(names, s, strict=True)} for s in settings]
    )


def test_reshape_copies_and_infers(compare):
    b, x = Builder(18), normal(4, 6)
    model = b.model(b.Reshape(b.input("x", [4, 6]), *integer_inputs(b, "to", shape=[3])))
    calls = [{"x": x, "to": np.array(to)} for to in ([2, 3, 4], [0, -1, 2], [-1, 0, 1])]
    with pytest.raises(InputError, match="number of elements"):
        compare(model, calls).run({"x": x, "to": np.array([5, 5, 1])})


def test_ops_that_take_a_count(compare):
    b, x = Builder(18), normal(6)
    source, (n,) = b.input("x", [6]), integer_inputs(b, "n")
    model = b.model(
        b.Tile(source, n),
        b.Expand(b.Slice(source, np.array([0]), np.array([1])), n),
        b.ConstantOfShape(n),
        b.Pad(source, b.Concat(b.Sub(n, np.array([3])), n, axis=0), mode="edge"),
        b.OneHot(np.array([0, 3, -1]), n, np.float32([2, 5])),
    )
    with pytest.raises(InputError):
        compare(model, [{"x": x, "n": np.array([n])} for n in (1, 4, 6)]).run(
            {"x": x, "n": np.array([-1])}
        )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("transform", ["pytorch_half_pixel", "align_corners", "asymmetric"])
def test_resize_by_a_computed_scale(compare, mode, transform):
    b, x = Builder(18), normal(1, 1, 3, 10)
    scales = b.Concat(np.float32([1, 1, 1]), b.input("scale", [1]), axis=0)
    options = {"mode": mode, "coordinate_transformation_mode": transform}
    model = b.model(b.Resize(b.input("x", x.shape), "", scales, **options))
    compare(model, [{"x": x, "scale": np.float32([s])} for s in (2, 0.7, 0.125, 1.05, 3.25)])


@pytest.mark.parametrize(
    ("op", "factor", "is_formula"), [("Mul", 0.5, True), ("Div", 3, True), ("Mul", 0.7, False)]
)
def test_a_shape_may_pass_through_floats(compare, op, factor, is_formula):
    b = Builder(18)
    length = b.Cast(b.Gather(b.Shape(b.input("x", ["n"])), np.array(0)), to=1)
    scaled = getattr(b, op)(length, np.array(factor, np.float32))
    ends = b.Floor(scaled), b.Ceil(scaled)
    model = b.model(*(b.Range(np.array(0, "f"), end, np.array(1, "f")) for end in ends))
    loaded = compare(model, [{"x": normal(n)} for n in (9, 10, 20, 31, 90)], dynamic=True)
    nodes = loaded._request({"x": normal(9)}).graph.nodes
    assert any(isinstance(node, treadle.ir.Control) for node in nodes) is not is_formula


@pytest.mark.parametrize("by_centres", [0, 1])
def test_non_max_suppression(compare, by_centres):
    b = Builder(18)
    boxes, scores = b.input("boxes", [2, "n", 4]), b.input("scores", [2, 3, "n"])
    limits = *integer_inputs(b, "most"), np.float32([0.3]), b.input("least", [1])
    model = b.model(b.NonMaxSuppression(boxes, scores, *limits, center_point_box=by_centres))
    calls = [
        {
            "boxes": abs(normal(2, n, 4)),
            "scores": np.round(normal(2, 3, n), 1),  # so that some tie
            "most": np.array([most]),
            "least": np.float32([least]),
        }
        for n, most, least in [(70, 2**40, 0.5), (40, 3, -9), (9, 0, 0), (9, 5, 99)]
    ]
    compare(model, calls, dynamic=True)
