"""ATen's convolution, and its gradient."""

from collections.abc import Sequence

import attrs

from treadle import ops
from treadle.ir import Index, Value, Var, flatten, product, specialise
from treadle.ops import Window, add
from treadle.plugins.torch._ops._formulas import Table, per_axis, total
from treadle.plugins.torch._steps import Call

Numbers = Sequence[Index]

converts = Table()


def _windows(weights: Value, stride: Numbers, padding: Numbers, dilation: Numbers) -> list[Window]:
    sizes = [*map(specialise, weights.shape[2:])]
    steps, pads, gaps = (per_axis(numbers, len(sizes)) for numbers in (stride, padding, dilation))
    return list(map(Window, sizes, steps, gaps, pads, pads))


def _extended(windows: Sequence[Window], extras: Numbers) -> list[Window]:
    """For a transposed convolution whose result is longer at its end."""
    return [attrs.evolve(w, after=w.after - n) for w, n in zip(windows, extras, strict=True)]


@converts("convolution")
def _convolution(
    call: Call,
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: Index,
) -> Value:
    windows = _windows(weights, stride, padding, dilation)
    if transposed:
        windows = _extended(windows, per_axis(output_padding, len(windows)))
    convolve = ops.convolve_transposed if transposed else ops.convolve
    result = convolve(x, weights, windows, specialise(groups))
    return add(result, ops.along_axis(bias, 1, len(x.shape))) if bias else result


def _of_weights(
    source: Value, gradient: Value, weights: Value, windows: Sequence[Window], groups: int
) -> Value:
    """The gradient of `convolve(source, weights)` by its weights: a product with the patches."""
    node = ops.convolve(source, weights, windows, groups).node
    assert isinstance(node, ops.Convolution)
    patches, _ = node.matrices()
    features, depth, *sizes = node.weights.shape
    places, width = (gradient.shape[0], *gradient.shape[2:]), features // groups
    # With output padding, the source has room for windows that took no part.
    patches = ops.view(patches, (groups, *places, patches.shape[-1]), lambda at: at)
    by_group = ops.view(
        gradient, (groups, *places, width), lambda at: (at[1], at[0] * width + at[-1], *at[2:-1])
    )
    rows = (ops.reshape(x, (groups, product(places), x.shape[-1])) for x in (by_group, patches))
    sums = ops.matmul(ops.swap_axes(next(rows)), next(rows))

    def locate(at: Sequence[Var]) -> Sequence[Index]:
        return at[0] // width, at[0] % width, flatten((*at[2:], at[1]), (*sizes, depth))

    return ops.view(sums, node.weights.shape, locate)


@converts("convolution_backward")
def _convolution_gradient(
    call: Call,
    gradient: Value,
    x: Value,
    weights: Value,
    bias_shape: Numbers | None,
    stride: Numbers,
    padding: Numbers,
    dilation: Numbers,
    transposed: bool,
    output_padding: Numbers,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Value]:
    windows, count = _windows(weights, stride, padding, dilation), specialise(groups)
    if transposed:
        of_input = ops.convolve(gradient, weights, windows, count)
        of_input = ops.view(of_input, x.shape, lambda at: at)
        of_weights = _of_weights(gradient, x, weights, windows, count)
    else:
        unread = [
            n + w.before + w.after - (places - 1) * w.stride - w.span
            for w, n, places in zip(windows, x.shape[2:], gradient.shape[2:], strict=True)
        ]
        of_input = ops.convolve_transposed(gradient, weights, _extended(windows, unread), count)
        of_weights = _of_weights(x, gradient, weights, windows, count)
    return [of_input, of_weights, total(gradient, [0, *range(2, len(x.shape))])]
