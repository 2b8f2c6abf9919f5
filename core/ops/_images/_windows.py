"""Sliding windows: the patches of an array as a view, and their sum back into an array."""

import math
from collections.abc import Sequence

import attrs

from treadle._errors import InputError
from treadle.ir import (
    Index,
    Mask,
    Op,
    Value,
    Var,
    at_least,
    at_most,
    below,
    ceil_div,
    holds,
    specialise,
)
from treadle.ir._indices._sizes import is_negative
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import VAST_STEP, describe_shape, reshape, view


@attrs.frozen
class Window:
    """How a window slides along one axis, which is padded `before` and `after`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Index = 0
    after: Index = 0

    def __attrs_post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            if (number := getattr(self, name)) < 1:
                raise InputError(f"the {name} of a window must be positive, not {number}")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, extent: Index) -> Index:
        """How many places it takes along an axis."""
        return (extent + self.before + self.after - self.span) // self.stride + 1

    def rounded_up(self) -> "Window":
        """With room at the end for one last, partial window, unless that starts in the padding."""
        return attrs.evolve(self, after=min(specialise(self.after) + self.stride, self.span) - 1)


def _clamped(window: Window, extent: Index) -> Window:
    """The same window, with a small stride or dilation in place of one that is never taken."""
    if window.size == 1 and window.dilation > VAST_STEP:
        window = attrs.evolve(window, dilation=1)
    room = extent + window.before + window.after - window.span
    for stride in (VAST_STEP, VAST_STEP**2):
        if window.stride > stride and holds(stride - 1 - room):
            return attrs.evolve(window, stride=stride)
    return window


def fitted(shape: Sequence[Index], windows: Sequence[Window], first: int) -> tuple[Window, ...]:
    """The windows for the axes from `first` on, clamped. Raises if they do not fit."""
    extents = shape[first : first + len(windows)]
    if len(extents) == len(windows):
        windows = list(map(_clamped, windows, extents))
    if len(extents) != len(windows) or any(
        is_negative(window.count(extent)) for window, extent in zip(windows, extents, strict=True)
    ):
        spans = tuple(window.span for window in windows)
        raise InputError(f"a window of {spans} does not fit an array of {describe_shape(shape)}")
    return tuple(windows)


def slide(source: Value, windows: Sequence[Window], first: int) -> Value:
    """Replace the axes from `first` on by the places of the windows, then by their elements.

    Later axes stay last. Padding is zero. `(n, h, w, c)` becomes `(n, oh, ow, kh, kw, c)`.
    """
    windows = fitted(source.shape, windows, first)
    rank, end = len(windows), first + len(windows)
    extents = source.shape[first:end]
    counts = [window.count(extent) for window, extent in zip(windows, extents, strict=True)]
    shape = (*source.shape[:first], *counts, *(w.size for w in windows), *source.shape[end:])

    def positions(out: Sequence[Var]) -> list[Index]:
        return [
            out[first + k] * w.stride + out[end + k] * w.dilation - w.before
            for k, w in enumerate(windows)
        ]

    def inside(out: Sequence[Var]) -> Mask:
        mask: Mask = ()
        for at, extent, window in zip(positions(out), extents, windows, strict=True):
            if window.before != 0:
                mask += at_least(at, 0)
            if window.after != 0:
                mask += below(at, extent)
        return mask

    return view(
        source, shape, lambda out: (*out[:first], *positions(out), *out[end + rank :]), inside
    )


def overlap_add(patches: Value, windows: Sequence[Window], extents: Sequence[Index]) -> Value:
    """The transpose of `slide` over the last axes: each element sums the taps that lie on it.

    `(n, oh, ow, kh, kw)` becomes `(n, *extents)`. Taps in the padding are dropped.
    """
    rank, first = len(windows), len(patches.shape) - 2 * len(windows)
    sizes = [window.size for window in windows]
    if first < 0 or len(extents) != rank or list(patches.shape[first + rank :]) != sizes:
        raise InputError(f"{describe_shape(patches.shape)} holds no patches of {tuple(sizes)}")
    # How many taps can lie on one element. Without dilation, only every stride-th one can.
    counts = [ceil_div(w.size, w.stride) if w.dilation == 1 else w.size for w in windows]

    def origins(out: Sequence[Var]) -> list[tuple[Index, Index, Mask]]:
        """Along each axis: the window, its tap, and the mask under which there is such a tap."""
        found: list[tuple[Index, Index, Mask]] = []
        for w, place, step in zip(windows, out[first:], out[first + rank :], strict=False):
            if w.dilation == 1:
                tap = (place + w.before) % w.stride + step * w.stride
                found.append(((place + w.before) // w.stride - step, tap, below(tap, w.size)))
            else:
                start = place + w.before - step * w.dilation
                found.append((start // w.stride, step, at_most(start % w.stride, 0)))
        return found

    def locate(out: Sequence[Var]) -> Sequence[Index]:
        places, taps, _ = zip(*origins(out), strict=True)
        return (*out[:first], *places, *taps)

    def exists(out: Sequence[Var]) -> Mask:
        axes = zip(origins(out), patches.shape[first:], strict=False)
        return sum((at_least(at, 0) + below(at, n) + has_tap for (at, _, has_tap), n in axes), ())

    shape = (*patches.shape[:first], *extents)
    terms = view(patches, (*shape, *counts), locate, exists)
    if math.prod(counts) == 1:
        return reshape(terms, shape)
    return reduce(Fold(Op.ADD), terms, range(-rank, 0))
