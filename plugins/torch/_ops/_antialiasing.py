"""ATen's resizes with `antialias`, and their gradients.

Along an axis, each output is a weighted sum of a run of inputs. The weights are worked out while
compiling, so each size has a program of its own. The gradient has the same form, since the outputs
that read one input are a run too.
"""

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import Array, DType, Gather, Index, Value, specialise
from treadle.plugins.torch._ops._formulas import Table, constant, total
from treadle.plugins.torch._steps import Call

converts = Table()
_UNROLLED_TAPS = 16  # a reduction of so few would put its taps in the lanes of a vector


def _cubic(x: Array) -> Array:
    """Keys' kernel with the parameter -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


# How far each filter reaches, and its weight at a distance of zero or more.
_FILTERS: dict[str, tuple[int, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: np.maximum(1 - x, 0)),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)),
}


@attrs.frozen(eq=False)
class _Runs:
    """Output k reads the inputs from `starts[k]` up to `ends[k]`, with `weights[:, k]`."""

    starts: Array
    ends: Array
    weights: Array

    def transposed(self, inputs: int) -> "_Runs":
        places = np.arange(inputs)
        starts, ends = (
            np.searchsorted(limit, places, "right") for limit in (self.ends, self.starts)
        )
        readers = starts + np.arange(max((ends - starts).max(), 1))[:, None]
        readers = np.minimum(readers, len(self.starts) - 1)
        taps = np.clip(places - self.starts[readers], 0, len(self.weights) - 1)
        return _Runs(starts, ends, self.weights[taps, readers])

    def apply(self, x: Value) -> Value:
        """To the second axis from the end, so that the elements of a row share their weights."""
        places = self.starts + np.arange(len(self.weights))[:, None]
        inside = places < self.ends

        def terms(taps: int | slice) -> Value:
            rows = ops.constant(np.where(inside, places, 0)[taps], DType.INT32)
            weights = ops.constant(self.weights[taps, :, None], x.dtype)
            products = ops.multiply(Gather(x, rows, len(x.shape) - 2).output(), weights)
            if inside[taps].all():
                return products
            # A tap beyond the end of its run must not bring in a NaN.
            return ops.where(ops.constant(inside[taps, :, None]), products, 0)

        if len(places) > _UNROLLED_TAPS:
            return total(terms(slice(None)), [-3])
        return functools.reduce(ops.add, map(terms, range(len(places))))


def _runs(
    kind: str, before: int, after: int, align_corners: bool, scale: float | None, dtype: DType
) -> _Runs:
    """The positions are rounded as ATen rounds them, partly in `dtype` and partly in float64."""
    (reach, weight), number = _FILTERS[kind], dtype.numpy.type
    if align_corners:
        step = number(before - 1) / number(after - 1) if after > 1 else number(0)
    else:
        step = number(1 / scale) if scale and scale > 0 else number(before) / number(after)
    stretch = max(step, number(1))
    support = reach * stretch
    centres = (float(step) * (np.arange(after) + 0.5)).astype(number)
    starts, ends = (
        np.clip((edge.astype(np.float64) + 0.5).astype(np.int64), 0, before)
        for edge in (centres - support, centres + support)
    )
    ends = np.clip(ends, starts, starts + 2 * math.ceil(support) + 1)
    places = starts + np.arange(max((ends - starts).max(), 1))[:, None]
    distances = np.abs((places.astype(number) - centres).astype(np.float64) + 0.5) / float(stretch)
    weights = np.where(places < ends, weight(distances.astype(number)), 0)
    sums = weights.sum(0)
    return _Runs(starts, ends, weights / np.where(sums == 0, 1, sums))


def _resize(
    kind: str,
    x: Value,
    before: Sequence[Index],
    after: Sequence[Index],
    align_corners: bool,
    scales: Sequence[float | None],
    *,
    is_gradient: bool,
) -> Value:
    if x.dtype.kind != "f":
        raise UnsupportedError(f"a resize of {x.dtype} with antialias is not supported")
    x = ops.widen(x)
    for old, new, scale in zip(
        map(specialise, before), map(specialise, after), scales, strict=True
    ):
        # ATen leaves an axis that keeps its length as it is, whatever the scale. Its gradient does
        # that only if both axes do.
        if old != new or (is_gradient and scale and tuple(before) != tuple(after)):
            runs = _runs(kind, old, new, align_corners, scale and constant(scale), x.dtype)
            x = (runs.transposed(old) if is_gradient else runs).apply(x)
        x = ops.swap_axes(x)
    return x


def _forward(
    kind: str, call: Call, x: Value, size: Sequence[Index], align_corners: bool, *scales: float
) -> Value:
    return _resize(kind, x, x.shape[2:], size, align_corners, scales, is_gradient=False)


def _gradient(
    kind: str,
    call: Call,
    gradient: Value,
    size: Sequence[Index],
    shape: Sequence[Index],
    align_corners: bool,
    *scales: float,
) -> Value:
    return _resize(kind, gradient, shape[2:], size, align_corners, scales, is_gradient=True)


for _kind in _FILTERS:
    converts(f"_upsample_{_kind}2d_aa")(functools.partial(_forward, _kind))
    converts(f"_upsample_{_kind}2d_aa_backward")(functools.partial(_gradient, _kind))
