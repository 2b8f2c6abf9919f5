"""Pooling: reductions over windows that slide along the last axes of an array."""

import math
from collections.abc import Sequence

from treadle.ir import DType, Index, Iota, Op, Value, axes_of, ceil_div, maximum, minimum, product
from treadle.ops._arithmetic import bitwise_and, bitwise_or, equal, isnan, where
from treadle.ops._elementwise import (
    arange,
    cast,
    constant,
    elementwise,
    finite_range,
    size_value,
    widen,
)
from treadle.ops._images._windows import Window, fitted, slide
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import broadcast_to, expand_dims, reshape, view

_LONG_WINDOW = 16  # taps along an axis. A shorter window gains more from its constant size


def _patches(source: Value, windows: Sequence[Window]) -> Value:
    """`slide` over the last axes, without the taps that are always past the end of the source.

    Some models pool globally with a window far larger than any image.
    """
    first = max(len(source.shape) - len(windows), 0)
    patches = slide(source, windows, first)
    taps = [
        minimum(w.size, maximum(ceil_div(extent + w.before, w.dilation), 1))
        if w.size > _LONG_WINDOW and w.after != 0
        else w.size
        for extent, w in zip(source.shape[first:], windows, strict=True)
    ]
    return view(patches, (*patches.shape[: len(source.shape)], *taps), lambda out: out)


def sum_pool(source: Value, windows: Sequence[Window]) -> Value:
    """The sum of each window over the last axes. Divide by `window_sizes` for an average pool.

    16-bit floats are added in float32, which is then the result's dtype.
    """
    # Widening the patches, and not the source, leaves the windows reading plain memory.
    return reduce(Fold(Op.ADD), widen(_patches(source, windows)), range(-len(windows), 0))


def window_sizes(
    extents: Sequence[Index],
    windows: Sequence[Window],
    dtype: DType,
    *,
    counted_padding: Sequence[tuple[Index, Index]] | None = None,
) -> Value:
    """How many elements each window covers, in a shape that broadcasts to that of the pool.

    Padding does not count, except as far as `counted_padding` reaches (before, after) each axis.
    """
    windows = fitted(extents, windows, 0)
    margins = counted_padding or [(0, 0)] * len(windows)
    places = axes_of([w.count(extent) for w, extent in zip(windows, extents, strict=True)])
    size = product(_taps(*axis) for axis in zip(windows, places, extents, margins, strict=True))
    if isinstance(size, int):
        return constant(size, dtype)
    return cast(Iota(places, size).output(), dtype)


def _taps(window: Window, place: Index, extent: Index, margins: tuple[Index, Index]) -> Index:
    """How many taps of the window at this place lie on the axis or within its margins."""
    if (window.before, window.after) == margins:
        return window.size
    start = place * window.stride - window.before
    first = maximum(ceil_div(-margins[0] - start, window.dilation), 0)
    end = minimum(ceil_div(extent + margins[1] - start, window.dilation), window.size)
    return maximum(end - first, 0)


def max_pool(
    source: Value, windows: Sequence[Window], *, last_nan: bool = False
) -> tuple[Value, Value]:
    """The maximum of each window over the last axes, and its row-major position in those axes.

    Padding never wins. Of equal elements the first wins, and so does the first NaN, or with
    `last_nan` the last. A window that holds only padding has the position one past the end.
    """
    space, taps = source.shape[-len(windows) :], range(-len(windows), 0)
    inside = _patches(broadcast_to(constant(True), space), windows)
    least = -math.inf if source.dtype.kind == "f" else finite_range(source.dtype)[0]
    patches = where(inside, _patches(source, windows), least)
    maxima = reduce(Fold(Op.MAX), patches, taps)

    # The winner is the candidate with the least position. Negated positions put the last one first.
    places = _patches(reshape(arange(product(space)), space), windows)
    wins = bitwise_or(
        bitwise_and(inside, equal(patches, expand_dims(maxima, taps))), isnan(patches)
    )
    candidates = where(wins, places, size_value(product(space)))
    if last_nan:
        candidates = where(isnan(patches), elementwise(Op.NEG, places), candidates)
    return maxima, elementwise(Op.ABS, reduce(Fold(Op.MIN), candidates, taps))
