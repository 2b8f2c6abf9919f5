"""What ONNX's own cases leave out: other attributes, symbolic sizes, odd values and bad input."""

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from onnx import helper
from targets import normal

import treadle
from treadle import InputError, ModelError, UnsupportedError
from treadle.ir import format_shape


def single(op, x, *constants, opset=21, outputs=1, **attributes):
    """A model of one node, whose first input is `x`, with every axis named."""
    b = Builder(opset)
    name = b.input("x", [f"n{k}" for k in range(x.ndim)], x.dtype)
    getattr(b, op)(name, *constants, output="y0", **attributes)
    b.nodes[0].output.extend(f"y{k}" for k in range(1, outputs))
    model = b.model()
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, b.nodes[0].output))
    return model


def run(op, x, *constants, backend="reference", dynamic=None, **attributes):
    model = single(op, x, *constants, **attributes)
    results = [*treadle.load(model, backend=backend, dynamic=dynamic).run({"x": x}).values()]
    return results[0] if len(results) == 1 else results


def check(op, inputs, *constants, **attributes):
    """Compare with ONNX Runtime, with fixed sizes and with symbolic ones."""
    model = single(op, inputs[0], *constants, **attributes)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for dynamic in (False, True):
        loaded = treadle.load(model, backend="reference", dynamic=dynamic)
        for x in inputs:
            pairs = zip(loaded.run({"x": x}).values(), session.run(None, {"x": x}), strict=True)
            for got, want in pairs:
                np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)


IMAGES = [normal(2, 4, 7, 10), normal(1, 4, 12, 5)]
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"]
MODES = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor")),
    {"mode": "linear"},
    {"mode": "cubic", "exclude_outside": 1},
]


@pytest.mark.parametrize("transform", [*TRANSFORMS, "align_corners"])
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_resize(mode, transform):
    options = {"coordinate_transformation_mode": transform, **mode}
    check("Resize", IMAGES, "", np.float32([1, 1, 3, 0.5]), **options)
    if mode.get("nearest_mode") != "floor":  # ONNX Runtime floors a 3 that it computes as 2.9999
        check("Resize", IMAGES, "", "", np.array([1, 17]), axes=[2, 3], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_resize_in_old_opsets(op, opset, mode):
    scales = np.float32([1, 1, 2.5, 2 if op == "Upsample" else 0.7])
    check(op, IMAGES, scales, opset=opset, mode=mode)


def test_nearest_upsampling_by_a_whole_factor_is_one_plain_view():
    model = single("Resize", IMAGES[0], "", np.float32([1, 1, 2, 3]))
    graph = treadle.load(model, backend="reference", dynamic=True).lower({"x": IMAGES[0]}).graph
    view = graph.outputs[0].node
    assert format_shape(view.types[0].shape) == "(n0, n1, 2*n2, 3*n3)"
    assert view.indices[2:] == (view.axes[2] // 2, view.axes[3] // 3)
    assert (view.source, view.mask) == (graph.inputs[0], ())


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_pad_crops_first_and_may_exceed_the_axis(mode, dynamic):
    x = normal(3, 5)
    got = run("Pad", x, np.array([7, -1, 2, 3]), 1.5, mode=mode, dynamic=dynamic)
    fill = {"constant_values": 1.5} if mode == "constant" else {}
    np.testing.assert_array_equal(got, np.pad(x[:, 1:], ((7, 2), (0, 3)), mode, **fill))


def test_padding_with_minus_zero_keeps_its_sign():
    assert np.signbit(run("Pad", np.ones(1, np.float32), np.array([1, 0]), -0.0)[0])


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Pad", [], {"opset": 10, "pads": [0, 1, 2, -1, 0, 0, 1, 3], "value": 2.0}),
        ("Split", [], {"opset": 11, "axis": 1, "split": [1, 3], "outputs": 2}),
        ("Split", [], {"axis": -1, "num_outputs": 3, "outputs": 3}),
        ("Tile", [np.array([2, 1, 0, 3])], {}),
        ("Trilu", [np.array(-2)], {"upper": 0}),
        ("CumSum", [np.array(-2)], {"exclusive": 1, "reverse": 1}),
        ("ArgMin", [], {"axis": 2, "select_last_index": 1}),
        ("LogSoftmax", [], {"opset": 11, "axis": 2}),
        ("Hardmax", [], {"opset": 11}),
        ("TopK", [], {"opset": 9, "k": 3, "axis": 2, "outputs": 2}),
        ("GatherElements", [np.array([[[[-1, 0, 2]]]])], {"axis": 2}),
        ("GatherND", [np.array([[0, -1, 2]])], {}),
        ("GroupNormalization", [normal(4), normal(4, seed=1)], {"num_groups": 2}),
        ("InstanceNormalization", [normal(4), normal(4, seed=1)], {}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("PRelu", [normal(4, 1, 1)], {"opset": 9}),
        ("Celu", [], {"alpha": 0.3}),
        ("ReduceLogSumExp", [], {"opset": 11, "axes": [3, 1]}),
        ("DepthToSpace", [], {"blocksize": 2, "mode": "CRD"}),
        ("QuantizeLinear", [np.float32([0.01, 1, 2, 3]), np.int8([1, 2, -3, 4])], {}),
    ],
)
def test_an_op_matches_onnx_runtime_at_any_size(op, constants, attributes):
    check(op, IMAGES, *constants, **attributes)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_far_outside_the_image(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    check("GridSample", [normal(2, 3, 5, 4)], 2 * normal(2, 6, 7, 2), **options)


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, {"activations": ["LeakyRelu", "Tanh"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"linear_before_reset": 1, "clip": 0.8}),
        ("GRU", 3, {}),
        ("LSTM", 4, {"clip": 0.8}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers_run_both_ways_over_sequences_of_different_lengths(op, gates, attributes):
    weights = [normal(2, gates * 4, 5), normal(2, gates * 4, 4) / 3, normal(2, gates * 8)]
    states = [normal(2, 3, 4), normal(2, 3, 4, seed=1), normal(2, 12)][: 3 if op == "LSTM" else 1]
    options = {"direction": "bidirectional", "hidden_size": 4, "outputs": 2 + (op == "LSTM")}
    check(op, [normal(18, 3, 5)], *weights, np.int32([18, 1, 7]), *states, **options, **attributes)


def test_one_program_runs_a_recurrent_layer_of_any_length(caplog):
    weights = normal(2, 72, 5), normal(2, 72, 18) / 5, normal(2, 144)
    options = {"direction": "bidirectional", "hidden_size": 18, "outputs": 3}
    proto = single("LSTM", normal(3, 2, 5), *weights, **options)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    model = treadle.load(proto, backend="cpu", dynamic={"x": 0})
    with caplog.at_level("INFO", "treadle"):
        for feeds in ({"x": normal(steps, 2, 5)} for steps in (3, 1, 10_000)):
            for got, want in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
                np.testing.assert_allclose(got, want, atol=2e-5, strict=True)
    assert sum("optimising" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jk,kl->li", [(3, 3, 2), (2, 4), (4, 5)]),
        ("aB,c", [(2, 3), (4,)]),
        ("ab,cb->", [(2, 3), (4, 1)]),
        ("ii", [(3, 3)]),
    ],
)
def test_einsum(equation, shapes):
    arrays = [normal(*shape) for shape in shapes]
    expected = np.einsum(equation, *(array.astype(np.float64) for array in arrays))
    got = run("Einsum", *arrays, equation=equation, dynamic=True)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    assert got.shape == expected.shape


def test_an_average_leaves_out_what_ceil_mode_adds_and_refuses_the_disputed_form():
    options = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    check("AveragePool", IMAGES, pads=[1, 1, 1, 1], **options)
    with pytest.raises(UnsupportedError, match="dilations with both ceil_mode and count_include"):
        run("AveragePool", IMAGES[0], dilations=[2, 2], **options)


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("Resize", [IMAGES[0], np.float32([]), np.float32([]), np.array([2, 4, 3, 9])]),
        ("RNN", [normal(3, 2, 5), normal(1, 4, 5), normal(1, 4, 4)]),
        ("QuantizeLinear", [IMAGES[0], np.float32([0.1]), np.int8([3])]),
    ],
)
def test_parameters_may_be_inputs_with_named_axes(op, operands):
    b, feeds = Builder(21), {f"x{k}": x for k, x in enumerate(operands)}
    names = [b.input(n, [f"{n}_{k}" for k in range(x.ndim)], x.dtype) for n, x in feeds.items()]
    model = b.model(getattr(b, op)(*names))
    (got,) = treadle.load(model, backend="reference", dynamic=True).run(feeds).values()
    (want,) = treadle.load(model, backend="reference", dynamic=False).run(feeds).values()
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)


def test_integer_powers():
    base, exponent = np.array([3, -2, 0, 0, -1, -1, 1, 5, 7]), [39, 63, 0, 64, 101, -4, -3, -1, 2]
    expected = [3**39, -(2**63), 1, 0, -1, 1, 1, 0, 49]
    assert run("Pow", base, np.array(exponent)).tolist() == expected


FUNCTIONS = {
    **{"Tan": np.tan, "Asin": np.arcsin, "Acos": np.arccos, "Atan": np.arctan, "Sinh": np.sinh},
    **{"Cosh": np.cosh, "Asinh": np.arcsinh, "Acosh": np.arccosh, "Atanh": np.arctanh},
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


def test_elementary_functions_are_within_four_ulp(target):
    odd = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-30, -80, 3e38])
    x, b = np.concatenate([odd, normal(60), 20 * normal(30)]), Builder(21)
    b.input("x", x.shape)
    outputs = [*(getattr(b, op)("x") for op in FUNCTIONS), b.Mod("x", 0.75, fmod=1)]
    model = treadle.load(b.model(*outputs), **target.options())
    if not target.runs:
        assert all(kernel.binary.startswith(b"\x7fELF") for kernel in model.lower({"x": x}).kernels)
        return
    functions = [*FUNCTIONS.values(), lambda x: np.fmod(x, 0.75)]
    for got, function in zip(model.run({"x": x}).values(), functions, strict=True):
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        finite, zero = np.isfinite(expected), expected == 0
        np.testing.assert_array_max_ulp(got[finite], expected[finite], 4)
        np.testing.assert_array_equal(got[~finite], expected[~finite])
        np.testing.assert_array_equal(np.signbit(got[zero]), np.signbit(expected[zero]))


@pytest.mark.parametrize(
    ("op", "constants", "attributes", "error", "message"),
    [
        ("Split", [np.array([1, 1])], {"outputs": 2}, InputError, "no split of 3 into 2 parts"),
        ("Pad", [np.array([1, 1])], {}, InputError, "2 axes need 4 pads"),
        ("Pad", [np.array([-4, 0, 0, 0])], {}, InputError, "crops more than there is"),
        ("Pad", [np.ones(4, int)], {"mode": "relfect"}, InputError, "Did you mean 'reflect'"),
        ("Resize", ["", np.float32([2])], {}, ModelError, "either 2 scales or 2 sizes"),
        ("Resize", ["", np.float32([0, 1])], {}, InputError, "must be positive"),
        ("Resize", ["", np.float32([2, 1])], {"mode": "area"}, ModelError, "mode cannot be"),
        ("TopK", [np.array([5])], {}, InputError, "5 elements from an axis of length 4"),
        ("GatherND", [np.array([[0, 4]])], {}, InputError, "out of range"),
        ("GatherElements", [np.zeros((1, 5), int)], {}, InputError, "do not fit"),
        ("Einsum", [], {"equation": "ii"}, InputError, "no diagonal"),
        ("Einsum", [], {"equation": "ij->k"}, InputError, "label"),
        ("Cast", [], {"to": 14}, UnsupportedError, "COMPLEX64"),
        ("Dropout", [1.5, np.True_], {}, InputError, "ratio of a Dropout"),
    ],
)
def test_bad_operands_are_named(op, constants, attributes, error, message):
    with pytest.raises(error, match=message):
        run(op, normal(3, 4), *constants, **attributes)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "columns"), [(1200, 40), (18, 100), (7, 16), (64, 3)])
def test_a_product_of_few_rows_sums_its_whole_depth(depth, columns):
    weights = normal(depth, columns, seed=1)
    for dynamic, counts in ((False, [1]), ({"x": 0}, [1, 2, 3, 7])):
        proto = single("MatMul", normal(1, depth), weights)
        model = treadle.load(proto, backend="cpu", dynamic=dynamic)
        for x in (normal(rows, depth) for rows in counts):
            np.testing.assert_allclose(model.run({"x": x})["y0"], x @ weights, atol=1e-4)
