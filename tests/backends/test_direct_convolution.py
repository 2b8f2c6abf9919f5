"""Direct convolutions and their gradients, beside their definitions in NumPy."""

import itertools

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import ops
from treadle.ops import Window

slow = pytest.mark.slow


def links(small, large, windows):
    """For each tap: the places of the window at which it lies in the image, and those pixels."""
    for tap in itertools.product(*(range(w.size) for w in windows)):
        places, pixels = [], []
        for count, extent, w, k in zip(small, large, windows, tap, strict=True):
            at = np.arange(count) * w.stride + k * w.dilation - w.before
            places.append(np.flatnonzero((at >= 0) & (at < extent)))
            pixels.append(at[places[-1]])
        yield (..., *tap), (..., *np.ix_(*places)), (..., *np.ix_(*pixels))


def by_definition(x, w, g, windows, groups):
    """The convolution of `x` with `w`, and its gradients by both, given that of the result."""
    shapes = g.shape, x.shape, w.shape
    x, g = (a.reshape(len(a), groups, -1, *a.shape[2:]).astype(float) for a in (x, g))
    w = w.reshape(groups, -1, *w.shape[1:]).astype(float)
    y, dx, dw, space = np.zeros_like(g), np.zeros_like(x), np.zeros_like(w), "xyz"[: len(windows)]
    for tap, places, pixels in links(g.shape[3:], x.shape[3:], windows):
        y[places] += np.einsum(f"ngc{space},gfc->ngf{space}", x[pixels], w[tap])
        dx[pixels] += np.einsum(f"ngf{space},gfc->ngc{space}", g[places], w[tap])
        dw[tap] = np.einsum(f"ngf{space},ngc{space}->gfc", g[places], x[pixels])
    return [a.reshape(shape) for a, shape in zip((y, dx, dw), shapes, strict=True)]


def layer(windows, groups, channels_last=False):
    windows = tuple(windows)

    def build(x, w, g):
        cut = [
            Window(
                v.size, v.stride, v.dilation, v.before, (m - 1) * v.stride + v.span - v.before - n
            )
            for v, m, n in zip(windows, g.shape[2:], x.shape[2:], strict=True)
        ]
        y = ops.convolve(x, w, windows, groups)
        dw = ops.weight_gradient(x, g, windows, groups)
        return y, ops.convolve_transposed(g, w, cut, groups), dw

    def traced(x, w, g):
        if channels_last:
            x, g = np.moveaxis(x, -1, 1), np.moveaxis(g, -1, 1)
        return treadle.op(build)(x, w, g)

    return traced


def operands(shape, features, windows, groups):
    weights = (features, shape[1] // groups, *(w.size for w in windows))
    results = (shape[0], features, *(w.count(n) for w, n in zip(windows, shape[2:], strict=True)))
    return normal(*shape), normal(*weights), normal(*results)


def check(compiled, arrays, windows, groups, channels_last=False, results=range(3)):
    x, w, g = arrays
    if channels_last:
        x, g = (np.moveaxis(a, 1, -1).copy() for a in (x, g))
    found, expected = compiled(x, w, g), by_definition(*arrays, windows, groups)
    for k in results:
        scale = np.abs(expected[k][np.isfinite(expected[k])]).max(initial=1)
        np.testing.assert_allclose(found[k], expected[k], rtol=0, atol=1e-5 * scale)


def padded(size, stride=1, dilation=1):
    return Window(size, stride, dilation, size // 2 * dilation, size // 2 * dilation)


@pytest.mark.parametrize(
    ("shape", "features", "windows", "groups", "channels_last"),
    [
        ((2, 6, 9, 29), 10, [padded(3, 2), padded(3, 2)], 2, False),
        pytest.param((2, 37, 9, 10), 37, [padded(5), padded(3, 2)], 37, True, marks=slow),
        pytest.param((1, 67, 700), 37, [padded(3, dilation=2)], 1, False, marks=slow),
        pytest.param(
            (17, 2, 3, 4, 2), 3, [Window(2, 3), padded(3), Window(1)], 1, False, marks=slow
        ),
    ],
)
def test_a_layer_and_its_gradients_follow_their_definitions(
    shape, features, windows, groups, channels_last
):
    compiled = treadle.jit(layer(windows, groups, channels_last), backend="cpu")
    check(compiled, operands(shape, features, windows, groups), windows, groups, channels_last)


@slow
def test_one_program_serves_every_size_and_an_infinity_stays_where_it_belongs():
    windows = [padded(3), padded(3)]
    sizes = {"x": [0, 2, 3], "g": [0, 2, 3]}
    compiled = treadle.jit(layer(windows, 3), backend="cpu", dynamic=sizes)
    for shape in [(2, 3, 9, 21), (3, 3, 2, 300)]:
        x, w, _ = arrays = operands(shape, 3, windows, 3)
        check(compiled, arrays, windows, 3)
        x[0, 0, 0, -1] = w[1, 0, 0, 0] = np.inf  # beside the padding, and on it
        check(compiled, arrays, windows, 3, results=[1, 2])
    assert compiled._graphs.cache_info().currsize == 1


def test_a_lone_layer_is_neither_transposed_nor_spread_into_patches():
    windows = [padded(5), padded(5)]
    arrays = operands((2, 16, 32, 32), 16, windows, 1)
    lowered = treadle.jit(layer(windows, 1), backend="cpu").lower(*arrays)
    labels = sorted(kernel.ir.label for kernel in lowered.kernels)
    assert labels == ["direct"] * 3 + ["pack"] * 2 + ["totals"]


@slow
def test_a_long_filter_meets_no_padding():
    def filtered(a, v):
        return np.convolve(a, v)

    compiled, a, v = treadle.jit(filtered, backend="cpu"), normal(6001), normal(1300)
    for tap in (1, np.inf):
        v[700] = tap
        np.testing.assert_allclose(compiled(a, v), filtered(a, v), rtol=0, atol=1e-3)
