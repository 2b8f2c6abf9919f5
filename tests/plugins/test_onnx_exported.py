"""What exporters write and ONNX Runtime runs, though the standard's own cases leave it out."""

import numpy as np
import onnx
import onnxruntime
import pytest
from encoder import Builder
from targets import normal

import treadle
from treadle import InputError


def runtime(proto):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def check(proto, calls, backend="reference", dynamic=None):
    model, session = treadle.load(proto, backend=backend, dynamic=dynamic), runtime(proto)
    for feeds in calls:
        for got, want in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)


IMAGE = normal(2, 3, 6, 5)


@pytest.mark.parametrize(
    ("op", "operands", "empty_lists"),
    [
        ("STFT", [normal(2, 32), np.int64(4), normal(8)], []),
        ("STFT", [normal(1, 20), np.int64(3), "", np.int64(8)], []),
        ("Clip", [np.float32(3), np.float32([0]), np.float32([1])], []),
        ("ReduceSum", [IMAGE, np.array([1, -3])], []),
        ("Conv", [IMAGE, normal(2, 3, 3, 3)], ["pads", "strides", "dilations"]),
        ("ConvTranspose", [IMAGE, normal(3, 2, 3, 3)], ["output_padding", "output_shape"]),
        ("Resize", [IMAGE, "", "", np.array([2, 3, 4, 4])], ["axes"]),
    ],
)
def test_an_op_takes_what_onnx_runtime_takes(op, operands, empty_lists):
    b, (x, *rest) = Builder(18), operands
    result = getattr(b, op)(b.input("x", None), *rest)
    kind = onnx.AttributeProto.INTS
    b.nodes[0].attribute.extend(onnx.AttributeProto(name=name, type=kind) for name in empty_lists)
    check(b.model(result), [{"x": np.asarray(x)}])


def test_an_empty_operand_of_concat_need_not_fit():
    b = Builder(18)
    proto = b.model(b.Concat(b.input("past", ["a", "b"]), normal(3, 4), axis=0))
    check(proto, [{"past": normal(*shape)} for shape in [(0, 0), (2, 4), (0, 1)]], dynamic=True)


@pytest.mark.parametrize("dynamic", [None, False, True, {"new": 1, "past": 1}], ids=str)
def test_axes_of_one_name_may_differ_in_length(dynamic):
    b = Builder(18)
    new, past = (b.input(name, [1, "sequence"]) for name in ("new", "past"))
    proto = b.model(b.Concat(past, new, axis=1), b.Neg(b.input("square", ["n", "n"])))
    calls = [
        {"new": normal(1, n), "past": normal(1, p, seed=1), "square": normal(n, p)}
        for n, p in [(3, 3), (1, 4), (1, 5), (2, 2), (6, 0)]
    ]
    check(proto, calls, dynamic=dynamic)
    check(proto, calls[1:], dynamic=dynamic)


SCALES = [224 / 706, 0.7, 0.29, 1 / 3, 1.15, 1.2, 1.4142135, 1.0000001]
ROWS = [{"x": np.arange(n, dtype=np.float32)[None]} for n in (706, 10, 100, 353, 31)]


def resizes(opset, **attributes):
    b = Builder(opset)
    x, region = b.input("x", [1, "width"]), [""] if opset > 10 else []
    return b.model(*(b.Resize(x, *region, np.float32([2, s]), **attributes) for s in SCALES))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("transform", "rounding"),
    [
        ("asymmetric", "floor"),
        ("asymmetric", "round_prefer_ceil"),
        ("half_pixel", "round_prefer_floor"),
        ("pytorch_half_pixel", "ceil"),
    ],
)
def test_resize_works_in_float32(transform, rounding, dynamic):
    proto = resizes(18, coordinate_transformation_mode=transform, nearest_mode=rounding)
    check(proto, ROWS[:3], dynamic=dynamic)


def test_resize_works_in_float32_in_opset_10_and_between_pixels():
    check(resizes(10), ROWS)
    check(resizes(18, mode="linear"), ROWS[:2])


@pytest.mark.slow
def test_compiled_resizes_pick_the_same_pixels():
    proto = resizes(18, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    check(proto, ROWS, backend="cpu", dynamic=True)


def test_a_rounded_scale_leaves_the_length_symbolic():
    b = Builder(18)
    proto = b.model(b.Resize(b.input("x", [1, "width"]), "", np.float32([1, 0.7])))
    graph = treadle.load(proto, backend="reference", dynamic=True).lower(ROWS[1]).graph
    assert not isinstance(graph.outputs[0].shape[1], int)


def roi_align(**attributes):
    b = Builder(16)
    image, boxes = b.input("x", ["n", 3, "h", "w"]), b.input("boxes", ["r", 4])
    batch = b.input("batch", ["r"], np.int64)
    return b.model(b.RoiAlign(image, boxes, batch, output_height=2, output_width=3, **attributes))


def boxed(boxes, image=None):
    image = normal(2, 3, 19, 24) - 1 if image is None else image
    return {"x": image, "boxes": np.float32(boxes), "batch": np.arange(len(boxes)) % 2}


# Ordinary, whole, tiny, empty, reversed, over an edge, and outside.
BOXES = [[1.5, 2, 17.3, 11], [0, 0, 24, 19], [3, 3, 3.2, 3.4], [5, 5, 5, 9], [9, 8, 2, 1]]
BOXES += [[-3, -4, 6, 7], [20, 15, 28, 22], [40, 40, 50, 45]]


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("transform", ["half_pixel", "output_half_pixel"])
def test_roi_align_adapts_its_samples_to_each_box(mode, transform):
    proto = roi_align(mode=mode, coordinate_transformation_mode=transform)
    calls = [boxed(BOXES), boxed([[-70, -30, 90, 100], [0, 0, 4, 4]]), boxed(np.zeros((0, 4)))]
    check(proto, calls, dynamic=mode == "avg")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_compiled_roi_align_takes_many_boxes(mode):
    corners = np.sort(np.random.default_rng(0).uniform(-4, 40, (300, 2, 2)), 1)
    calls = [boxed(corners.reshape(-1, 4)), boxed(BOXES, normal(2, 3, 9, 7))]
    check(roi_align(mode=mode, spatial_scale=0.5), calls, backend="cpu", dynamic=True)


def test_roi_align_reads_only_the_pixels_near_a_box():
    image = normal(2, 3, 19, 24)
    image[:, :, 8:] = image[:, :, :, 9:] = np.nan
    check(roi_align(), [boxed([[1, 1, 6, 5]], image)])


def test_a_box_that_roi_align_has_no_room_for_is_named():
    model = treadle.load(roi_align(), backend="reference")
    with pytest.raises(InputError, match="over a quarter longer than the image"):
        model.run(boxed([[0, 0, 90, 9]] * 300))
    with pytest.raises(InputError, match="is NaN"):
        model.run(boxed([[0, 0, np.nan, 9]]))


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_attention_scales_before_a_product_can_overflow(backend):
    b, values = Builder(23), normal(1, 1, 2, 4)
    q, k = np.full((1, 1, 1, 64), 4e18, np.float32), np.full((1, 1, 2, 64), 4e18, np.float32)
    k[0, 0, 1] /= 2
    proto = b.model(b.Attention(b.input("q", q.shape), b.input("k", k.shape), values))
    (got,) = treadle.load(proto, backend=backend).run({"q": q, "k": k}).values()
    np.testing.assert_array_equal(got, values[:, :, :1])  # the first key takes all the weight


BRANCHES = {
    "a label of a loss": lambda b: b.Mul("x", b.SoftmaxCrossEntropyLoss(normal(1, 3), "label")),
    "index 2000 is out of range": lambda b: b.Mul("x", b.Gather("x", np.int64(2000))),
    "cannot reshape": lambda b: b.Reshape("x", np.array([7])),
}


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("side", ["then", "else"])
@pytest.mark.parametrize("message", BRANCHES)
def test_only_the_branch_taken_can_fail(message, side, backend):
    def branch(result):
        nodes, b.nodes = b.nodes, []
        return onnx.helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=result)])

    b, x = Builder(18), 1 + abs(normal(2000))
    b.input("x", x.shape), b.input("label", [1], np.int64)
    faulty, sound = branch(BRANCHES[message](b)), branch(b.Neg("x"))
    first, second = (faulty, sound) if side == "then" else (sound, faulty)
    sign = 1.0 if side == "then" else -1.0
    test = b.Less(0.0, b.Mul(b.ReduceMin("x", output="least"), sign), output="test")
    proto = b.model(b.If(test, then_branch=first, else_branch=second, output="y"))
    model, label = treadle.load(proto, backend=backend), np.array([-1])
    np.testing.assert_array_equal(model.run({"x": -x, "label": label})["y"], x)
    with pytest.raises(InputError, match=message):
        model.run({"x": x, "label": label})


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_scales_that_change_no_length_leave_the_image_as_it_is(mode):
    b = Builder(18)
    result = b.Resize(b.input("x", IMAGE.shape), "", np.float32([1, 1, 1.15, 1.15]), mode=mode)
    check(b.model(result), [{"x": IMAGE}])


def test_an_antialiased_resize_reads_nothing_beyond_its_filter():
    b, image = Builder(18), normal(1, 1, 1, 14)
    scales = np.float32([1, 1, 1, 0.4])
    result = b.Resize(b.input("x", image.shape), "", scales, mode="linear", antialias=1)
    check(b.model(result), [{"x": np.where(np.arange(14) == k, np.nan, image)} for k in range(14)])


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_a_pool_may_overhang_the_image_by_less_than_its_stride(op, attributes):
    b = Builder(19)
    x = b.input("x", [1, 2, "h", "w"])
    result = getattr(b, op)(x, kernel_shape=[4, 4], strides=[3, 3], **attributes)
    check(b.model(result), [{"x": normal(1, 2, *size)} for size in [(7, 8), (3, 2), (2, 9)]])


def test_an_empty_axes_attribute_squeezes_every_axis():
    b = Builder(11)
    result = b.Squeeze(b.input("x", [1, 3, 1]))
    b.nodes[0].attribute.append(onnx.AttributeProto(name="axes", type=onnx.AttributeProto.INTS))
    check(b.model(result), [{"x": normal(1, 3, 1)}])


def test_the_first_and_middle_frequencies_of_a_real_signal_are_real():
    b, signal = Builder(18), normal(3, 8, 1) * np.float32(1e20)
    model = treadle.load(b.model(b.DFT(b.input("x", signal.shape))), backend="reference")
    (spectrum,) = model.run({"x": signal}).values()
    np.testing.assert_array_equal(spectrum[:, ::4, 1], np.fft.rfft(signal[..., 0])[:, ::4].imag)
