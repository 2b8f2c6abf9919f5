"""Attention is one kernel, however it is spelled, and agrees with the unfused graph."""

import functools

import numpy as np
import pytest
from targets import Target, normal, softmax
from windows import conv

import treadle

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def plain(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / 4) @ v


def causal(q, k, v):
    rows, length = np.arange(q.shape[-2]), np.arange(k.shape[-2])
    scores = (q * 0.5) @ (k.swapaxes(-1, -2) * 0.5)
    return softmax(np.where(length <= rows[:, None] + 3, scores, -np.inf)) @ v


def biased(q, k, v, bias):
    return softmax(q @ k.swapaxes(-1, -2) + bias) @ v


def guarded(q, k, v, bias):
    weights = softmax(q @ k.swapaxes(-1, -2) + bias)
    return np.where(weights != weights, 0, weights) @ v


def grouped(q, k, v):
    def shared(x):
        batch, heads, *rest = x.shape
        return np.broadcast_to(x[:, :, None], (batch, heads, 3, *rest)).reshape(batch, -1, *rest)

    return plain(q, shared(k), shared(v))


def flattened(q, k, v, bias):
    """The heads are part of the batch for the products, and apart for the mask."""
    q, k, v = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v))
    scores = (q @ k.swapaxes(1, 2)).reshape(len(bias), -1, q.shape[1], k.shape[1])
    return softmax((np.tanh(scores) * 5 + bias).reshape(-1, *scores.shape[2:])) @ v + 1


def operands(rows, length, depth=16, width=16, heads=(2, 2), dtype=np.float32):
    shapes = (heads[0], rows, depth), (heads[1], length, depth), (heads[1], length, width)
    return [normal(2, *shape, seed=k, dtype=dtype) for k, shape in enumerate(shapes)]


def launched(target, function, *arguments):
    lowered = treadle.jit(function, **target.options()).lower(*arguments)
    labels = [lowered.kernels[launch.kernel].ir.label for launch in lowered.plan.run]
    return [label for label in labels if label != "transpose"]  # of a mask, on a CPU


@pytest.mark.parametrize(
    "sizes",
    [
        (50, 70, 5, 19),
        slow((1, 300, 40, 8)),
        slow((17, 1, 1, 1)),
        slow((130, 129, 64, 64)),
        slow((3, 5, 130, 200)),
    ],
)
def test_attention_agrees_with_numpy_across_tiles_and_blocks(target, sizes):
    target.check(plain, *operands(*sizes))


FORMS = [
    (plain, operands(20, 21)),
    (causal, operands(20, 70)),
    (biased, [*operands(20, 21), normal(2, 1, 1, 21)]),
    (guarded, [*operands(20, 21), normal(20, 21)]),
    (grouped, operands(20, 21, heads=(6, 2))),
    (flattened, [*operands(20, 21), normal(2, 1, 20, 21)]),
    (plain, [normal(3, 20, 16), normal(21, 16), normal(21, 8)]),
    (plain, operands(20, 21, dtype=np.float64)),
]


@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
@pytest.mark.parametrize(("function", "arguments"), FORMS)
def test_each_form_is_one_kernel(function, arguments, pipeline):
    assert launched(Target("cpu", pipeline), function, *arguments) == ["attention"]


@pytest.mark.slow
@pytest.mark.parametrize(("function", "arguments"), FORMS[1:])
def test_each_form_agrees_with_numpy(device, function, arguments):
    device.check(function, *arguments)


@pytest.mark.parametrize("rows", [slow(2), 20])
@pytest.mark.parametrize("function", [slow(biased), guarded])
def test_masked_rows_match_the_unfused_graph(device, function, rows):
    bias = np.zeros((2, 2, rows, 300), np.float32)
    bias[0, 0, 0] = -np.inf
    bias[0, 0, 1, :-1] = -np.inf  # whole blocks are masked before the one key that counts
    bias[0, 1, 0] = np.finfo(np.float32).min
    bias[1, 0, 0, 7], bias[1, 0, 1, 290], bias[1, 1, 1, :280] = np.nan, np.inf, -1e30
    arguments = *operands(rows, 300), bias
    with np.errstate(invalid="ignore"):
        expected = function(*arguments)
    assert np.isnan(expected[0, 0, 0]).all() == (function is biased)
    np.testing.assert_allclose(device.jit(function)(*arguments), expected, 2e-5, 2e-5)


@pytest.mark.slow
def test_one_program_serves_every_length(device):
    compiled = device.jit(biased, dynamic={"q": 2, "k": 2, "v": 2, "bias": [0, 1]})
    for rows, length in [(9, 70), (1, 3), (0, 2), (25, 1), (100, 65)]:
        device.check(biased, *operands(rows, length), normal(rows, length), compiled=compiled)
    assert compiled._graphs.cache_info().currsize == 1


@pytest.mark.parametrize("function", [flattened, grouped])
@pytest.mark.slow
def test_a_length_that_is_a_difference_is_recognised(function):
    def shortened(q, k, v, x):  # as after a convolution without padding
        q, k, v = (conv(x, w).reshape(2, -1, 4, x.shape[2] - 2).swapaxes(2, 3) for w in (q, k, v))
        return function(q, k, v, *[q[:, :1, :, :1]] * (function is flattened))

    heads = (6, 2, 2) if function is grouped else (2, 2, 2)
    arguments = *(normal(4 * n, 3, 3, seed=k) / 3 for k, n in enumerate(heads)), normal(2, 3, 11)
    compiled = treadle.jit(shortened, dynamic={"x": 2})
    assert "attention" in [kernel.ir.label for kernel in compiled.lower(*arguments).kernels]
    Target("cpu").check(shortened, *arguments, compiled=compiled)


def test_weights_that_are_returned_are_computed_once():
    def with_weights(q, k, v):
        weights = softmax(q @ k.swapaxes(-1, -2))
        return weights @ v, weights

    assert "attention" not in launched(Target("cpu"), with_weights, *operands(5, 6))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: softmax(q @ k.swapaxes(-1, -2), -2) @ v,
        lambda q, k, v: softmax((q @ k.swapaxes(-1, -2)).swapaxes(-1, -2)) @ v,
        lambda q, k, v: softmax((s := q @ k.swapaxes(-1, -2)) + s.swapaxes(0, 1)) @ v,
        lambda q, k, v: softmax((s := q @ k.swapaxes(-1, -2)) / s.max(-1, keepdims=True)) @ v,
        lambda q, k, v: softmax(q @ k.swapaxes(-1, -2)).swapaxes(0, 1) @ v,
        lambda q, k, v: np.where((w := softmax(q @ k.swapaxes(-1, -2))) != w, 1, w) @ v,
    ],
)
def test_near_misses_keep_their_own_meaning(function):
    Target("reference", "default").check(function, *operands(16, 16))


def selected(q, k, v, bias):
    return softmax(np.where(bias == 0, q @ k.swapaxes(-1, -2), -np.inf)) @ v


@pytest.mark.parametrize("function", [biased, slow(selected)])
def test_skipping_masked_blocks_changes_no_result(function):
    compiled, rows, length = treadle.jit(function, backend="cpu"), 40, 400
    ahead = np.arange(length) > np.arange(rows)[:, None] + 100
    for masked in (-np.inf, np.finfo(np.float32).min, -1e4, -20):
        q, k, v = operands(rows, length)
        k[0, 0, 300, 1], v[0, 1, 390, 2], q[1, 0, 5, 0] = np.nan, np.inf, np.inf
        k[1, 1, 250] = q[1, 1, 7] * 4000  # a product that outweighs a finite mask
        arguments = q, k, v, np.where(ahead, masked, 0).astype(np.float32)
        with np.errstate(invalid="ignore"):
            expected = function(*arguments)
        assert np.isnan(expected[0, 0]).all() == (function is biased)
        np.testing.assert_allclose(compiled(*arguments), expected, 2e-3, 2e-3)
