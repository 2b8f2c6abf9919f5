"""Convolutions and pooling, beside NumPy and ONNX Runtime."""

import functools

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from targets import Target, normal
from windows import conv, max_pool

import treadle
from treadle.ir import format_graph

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("source", "weights", "options"),
    [
        ((2, 5, 9, 7), (19, 5, 3, 3), {"pad": 1}),
        ((1, 18, 8, 9), (18, 1, 3, 3), {"pad": 1, "stride": 2, "groups": 18}),
        slow((1, 3, 20, 17), (8, 3, 7, 7), {"pad": 3, "stride": 2}),
        slow((1, 70, 5, 5), (66, 70, 1, 1), {}),
        slow((2, 6, 33), (4, 3, 3), {"groups": 2, "dilation": 2}),
        slow((1, 3, 6, 7), (6, 1, 5, 5), {"pad": 2, "groups": 3}),
        slow((1, 2, 5, 4, 6), (3, 2, 2, 3, 2), {"pad": 1, "stride": 2}),
        slow((0, 2, 4, 4), (3, 2, 3, 3), {}),
    ],
)
def test_a_convolution_with_its_epilogue_agrees_with_numpy(target, source, weights, options):
    def layer(x, w, b):
        return np.maximum(conv(x, w, **options) + b, 0)

    bias = normal(weights[0], *[1] * (len(source) - 2))
    target.check(layer, normal(*source), normal(*weights), bias)


@pytest.mark.parametrize(
    ("source", "features", "pad", "dynamic", "size"),
    [
        ((2, 19, 23, 14), 35, 1, False, 4),
        slow((3, 16, 9, 3), 17, 0, False, 2),
        slow((1, 650, 5, 4), 16, 1, False, 2),
        slow((2, 21, 7, 5), 20, 2, {"x": [0, 2, 3]}, 4),
    ],
)
def test_winograd_agrees_with_numpy(monkeypatch, source, features, pad, dynamic, size):
    def layer(x, w, b):
        return np.maximum(conv(x, w, pad=pad) + b, 0)

    monkeypatch.setattr("treadle.plugins.matmul._winograd._worthwhile", lambda *_: [size])
    weights = normal(features, source[1], 3, 3) / (9 * source[1]) ** 0.5  # for results near 1
    arguments = normal(*source), weights, normal(features, 1, 1)
    compiled = treadle.jit(layer, dynamic=dynamic, pipeline="fast")
    assert "winograd" in [kernel.ir.label for kernel in compiled.lower(*arguments).kernels]
    Target("cpu").check(layer, *arguments, compiled=compiled)


@pytest.mark.parametrize(
    ("pipeline", "side", "chosen"), [("fast", 80, True), ("fast", 5, False), ("default", 80, False)]
)
def test_winograd_is_chosen_only_on_request_and_where_it_saves_work(pipeline, side, chosen):
    compiled = treadle.jit(conv, pipeline=pipeline)
    lowered = compiled.lower(normal(1, 64, side, side), normal(64, 64, 3, 3))
    assert ("winograd" in [kernel.ir.label for kernel in lowered.kernels]) == chosen


@pytest.mark.slow
def test_one_program_serves_every_image_size(device):
    def block(x, w, d):
        return max_pool(conv(conv(x, w, pad=1), d, pad=1, groups=4), 2)

    compiled = device.jit(block, dynamic={"x": [0, 2, 3]})
    for shape in [(2, 3, 9, 6), (1, 3, 2, 17)]:
        arguments = normal(*shape), normal(4, 3, 3, 3), normal(4, 1, 3, 3)
        device.check(block, *arguments, compiled=compiled)
    assert compiled._graphs.cache_info().currsize == 1


def test_convolutions_decompose_where_no_scheduler_takes_them():
    def layer(x, w):
        return conv(x, w, pad=1, stride=2, groups=2)

    compiled = treadle.jit(layer, pipeline={"schedulers": ["naive"]})
    Target("cpu").check(layer, normal(2, 4, 5, 6), normal(6, 2, 3, 2), compiled=compiled)


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [((1, 4, 5, 5), (2, 3, 3, 3), "do not fit"), ((1, 3, 1, 5), (2, 3, 3, 3), "does not fit")],
)
def test_operands_that_do_not_fit_are_refused(source, weights, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.jit(conv)(normal(*source), normal(*weights))


def model_of(nodes, weights, outputs=("y",)):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", 1, None)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def compare(model, x, options):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    got = treadle.load(model, **options).run({"x": x}).values()
    for actual, wanted in zip(got, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 2e-5, 2e-5, strict=True)


def random_node(op, seed):
    """A model of one op with random attributes, and an input that it fits."""
    rng = np.random.default_rng([seed, len(op)])
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 5]))
    sizes, strides, dilations = (rng.integers(1, n, rank) for n in (5, 4, 3))
    attributes = {"kernel_shape": sizes.tolist(), "strides": strides.tolist()}
    if rng.random() < 0.3 and (sizes >= strides).all():
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attributes["pads"] = rng.integers(0, np.tile(sizes, 2)).tolist()
        attributes["dilations"] = dilations.tolist()
    depth, width = (int(rng.choice([1, 3, 17])) for _ in range(2))
    x = normal(2, groups * depth, *((sizes - 1) * dilations + rng.integers(1, 7, rank)).tolist())
    weights, outputs = {}, ["y"]
    if op.startswith("Conv"):
        leading = (groups * width, depth) if op == "Conv" else (groups * depth, width)
        weights = {"w": normal(*leading, *sizes.tolist()) / 8, "b": normal(groups * width)}
        attributes["group"] = groups
        if op == "ConvTranspose" and "pads" in attributes:
            attributes["output_padding"] = rng.integers(0, strides).tolist()
    elif "pads" in attributes:
        attributes["ceil_mode"] = int(rng.integers(2))
        if op == "AveragePool" and not (attributes["ceil_mode"] and dilations.max() > 1):
            attributes["count_include_pad"] = int(rng.integers(2))
        elif op == "MaxPool" and rng.random() < 0.5:
            attributes["storage_order"], outputs = int(rng.integers(2)), ["y", "places"]
    node = helper.make_node(op, ["x", *weights], outputs, **attributes)
    return model_of([node], weights, outputs), x


OPS = ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"]


@pytest.mark.parametrize("op", OPS)
def test_attributes_mean_what_they_mean_to_onnx_runtime(op):
    for seed in range(25):
        compare(*random_node(op, seed), {"backend": "reference", "pipeline": "default"})


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_random_windows_agree_with_onnx_runtime(device, op):
    for seed in range(2):
        compare(*random_node(op, seed), device.options())


def test_padding_never_wins_a_maximum_and_nan_always_does(device):
    x = np.full((1, 2, 4, 4), -np.inf, np.float32)
    x[0, 1, 0, 0] = np.nan
    node = helper.make_node("MaxPool", ["x"], ["y"], kernel_shape=[3, 3], pads=[1] * 4)
    expected = np.full_like(x, -np.inf)
    expected[0, 1, :2, :2] = np.nan
    got = treadle.load(model_of([node], {}), **device.options()).run({"x": x})["y"]
    np.testing.assert_array_equal(got, expected)


def normalised_convolution(outputs, features):
    weights = {
        name: normal(features, seed=k) for k, name in enumerate(["b", "gain", "bias", "mean"])
    }
    weights |= {"w": normal(features, 4, 3, 3), "variance": normal(features) ** 2 + 0.1}
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["raw"]),
        helper.make_node("BatchNormalization", ["raw", "gain", "bias", "mean", "variance"], ["n"]),
        helper.make_node("Relu", ["n"], ["z"]),
        helper.make_node("GlobalAveragePool", ["z"], ["y"]),
    ]
    return model_of(nodes, weights, outputs), normal(1, 4, 6, 6)


@pytest.mark.parametrize(
    ("pipeline", "features", "folded"),
    [("fast", 24, True), ("fast", 70, False), ("default", 24, False)],
)
def test_a_batch_norm_is_folded_into_the_weights_or_runs_in_the_epilogue(
    pipeline, features, folded
):
    model, x = normalised_convolution(["y"], features)
    compare(model, x, {"pipeline": pipeline})
    lowered = treadle.load(model, pipeline=pipeline).lower({"x": x})
    launched = [lowered.kernels[launch.kernel].ir for launch in lowered.plan.run]
    (kernel,) = (kernel for kernel in launched if kernel.label == "direct")
    assert (len(kernel.parameters) == 4) == folded  # the source, weights, one shift and the result
    assert "elementwise" not in [kernel.label for kernel in launched]


def test_a_convolution_with_another_reader_keeps_its_own_values():
    compare(*normalised_convolution(["y", "raw"], 24), {"pipeline": "fast"})


def test_a_length_that_may_be_negative_elsewhere_needs_no_guard_in_a_pass():
    def layers(x, w, v):
        return conv(conv(x, w, stride=5), v, stride=2)

    compiled = treadle.jit(layers, dynamic={"x": [2]})
    for length in (40, 103):
        arguments = normal(2, 1, length), normal(4, 1, 10), normal(3, 4, 3)
        Target("cpu").check(layers, *arguments, compiled=compiled)
    assert compiled._graphs.cache_info().currsize == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("op", "fold"), [("AveragePool", np.mean), ("MaxPool", np.max)])
def test_a_window_far_larger_than_the_image_costs_no_more_than_the_image(op, fold, dynamic):
    sides = {"kernel_shape": [20000] * 2, "strides": [20000] * 2}
    model = treadle.load(
        model_of([helper.make_node(op, ["x"], ["y"], ceil_mode=1, **sides)], {}), dynamic=dynamic
    )
    x = normal(1, 3, 5, 7)
    assert "20000, 20000)" not in format_graph(model.lower({"x": x}).graph)
    np.testing.assert_allclose(model.run({"x": x})["y"], fold(x, (2, 3), keepdims=True), 1e-5)
