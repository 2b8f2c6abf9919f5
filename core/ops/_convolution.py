"""Convolutions, forward and transposed."""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import (
    Composite,
    Index,
    Mask,
    Op,
    Shape,
    TensorType,
    Value,
    Var,
    flatten,
    is_less,
    product,
    specialise,
    unflatten,
)
from treadle.ops._composites import MatMul
from treadle.ops._elementwise import cast
from treadle.ops._reducers import Fold
from treadle.ops._reductions import reduce
from treadle.ops._views import broadcast_to, describe, reshape, transpose, view
from treadle.ops._windows import Window, fitted, slide


@attrs.frozen
class Convolution(Composite):
    """Correlate `source[n, c, *space]` with `weights[f, c / groups, *window]`.

    With `channels_last`, the source and the result are `[n, *space, c]`. The weights never move.
    """

    name: ClassVar[str] = "convolution"

    source: Value
    weights: Value
    windows: tuple[Window, ...]
    groups: int = 1
    channels_last: bool = False

    def infer(self) -> tuple[TensorType, ...]:
        problem = f"cannot convolve {self.source.type} with {self.weights.type}"
        if not len(self.source.shape) == len(self.weights.shape) == len(self.windows) + 2:
            raise IRError(problem)
        (batch, *space, channels), (features, depth, *sizes) = self.pixels.shape, self.weights.shape
        if (
            self.groups < 1
            or channels != depth * self.groups
            or features % self.groups != 0
            or not isinstance(features * depth, int)
            or sizes != [window.size for window in self.windows]
        ):
            raise IRError(problem)
        counts = [window.count(extent) for window, extent in zip(self.windows, space, strict=True)]
        shape = (batch, *counts, features) if self.channels_last else (batch, features, *counts)
        return (TensorType(Op.MUL._result([self.source.dtype, self.weights.dtype]), shape),)

    @property
    def pixels(self) -> Value:
        """The source with its channels last."""
        order = [0, *range(2, len(self.source.shape)), 1]
        return self.source if self.channels_last else transpose(self.source, order)

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, and each reads one channel."""
        return self.groups > 1 and self.weights.shape[1] == 1

    def matrices(self) -> tuple[Value, Value]:
        """Views `[group, n, *space, k]` and `[group, k, f]`, where `k` runs over a window."""
        patches, rank = slide(self.pixels, self.windows, 1), len(self.windows)
        features, depth, *sizes = self.weights.shape
        places, length = patches.shape[: rank + 1], product((*sizes, depth))

        def in_patches(out: Sequence[Var]) -> Sequence[Index]:
            *taps, channel = unflatten(out[-1], (*sizes, depth))
            return (*out[1:-1], *taps, out[0] * depth + channel)

        def in_weights(out: Sequence[Var]) -> Sequence[Index]:
            *taps, channel = unflatten(out[1], (*sizes, depth))
            return (out[0] * (features // self.groups) + out[2], channel, *taps)

        return (
            view(patches, (self.groups, *places, length), in_patches),
            view(self.weights, (self.groups, length, features // self.groups), in_weights),
        )

    def decompose(self) -> Sequence[Value]:
        left, right = self.matrices()
        places, width = left.shape[1:-1], right.shape[-1]
        rows = reshape(left, (self.groups, product(places), left.shape[-1]))

        def locate(out: Sequence[Var]) -> Sequence[Index]:
            *place, feature = out if self.channels_last else (out[0], *out[2:], out[1])
            return feature // width, flatten(tuple(place), places), feature % width

        return [view(MatMul(rows, right).output(), self.types[0].shape, locate)]


def _fixed_extents(source: Value, weights: Value, rank: int) -> tuple[Value, Value]:
    """The operands with constant channel counts and windows."""
    if not len(source.shape) == len(weights.shape) == rank + 2:
        raise InputError(
            f"a convolution over {rank} axes cannot take {describe(source.shape)} and"
            f" {describe(weights.shape)}"
        )
    shape = (source.shape[0], specialise(source.shape[1]), *source.shape[2:])
    return broadcast_to(source, shape), broadcast_to(weights, [*map(specialise, weights.shape)])


def _misfit(source: Value, weights: Value, groups: int) -> InputError:
    return InputError(
        f"weights of {describe(weights.shape)} in {groups} group{'s' * (groups != 1)} do not fit"
        f" an input of {describe(source.shape)} and the window"
    )


def convolve(source: Value, weights: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """A `Convolution` of `source[n, c, *space]`."""
    source, weights = _fixed_extents(source, weights, len(windows))
    features, depth, *sizes = weights.shape
    fits = groups > 0 and source.shape[1] == depth * groups and features % groups == 0
    if not fits or sizes != [window.size for window in windows]:
        raise _misfit(source, weights, groups)
    return Convolution(source, weights, fitted(source, windows, 2), groups).output()


def convolve_transposed(
    source: Value, weights: Value, windows: Sequence[Window], groups: int = 1
) -> Value:
    """The gradient of `convolve`, with `weights[c, f / groups, *window]`.

    The padding of the windows is cut from the result; a negative one adds zeros. Each input
    pixel is multiplied by the whole window first, so no product involves an inserted zero.
    """
    source, weights = _fixed_extents(source, weights, len(windows))
    channels, width, *sizes = weights.shape
    fits = groups > 0 and source.shape[1] == channels and channels % groups == 0
    if not fits or sizes != [window.size for window in windows]:
        raise _misfit(source, weights, groups)
    rank, depth, layout = len(windows), channels // groups, (groups, *sizes, width)
    dtype = Op.MUL._result([source.dtype, weights.dtype])
    if any(w.span > w.stride for w in windows):  # products are added up, so must not be rounded
        source, weights = (cast(value, dtype.accumulator) for value in (source, weights))

    def in_weights(out: Sequence[Var]) -> Sequence[Index]:
        group, *taps, feature = unflatten(out[0], layout)
        return (group * depth + out[1], feature, *taps)

    spread = view(weights, (product(layout), depth, *[1] * rank), in_weights)
    products = Convolution(source, spread, (Window(1),) * rank, groups).output()
    space = [
        (extent - 1) * w.stride + w.span - w.before - w.after
        for extent, w in zip(source.shape[2:], windows, strict=True)
    ]
    if any(is_less(extent, 0) for extent in space):
        raise InputError(f"the padding leaves nothing of an input of {describe(source.shape)}")
    shape = (source.shape[0], groups * width, *space)
    return cast(_overlap(products, windows, layout, shape), dtype)


def _overlap(products: Value, windows: Sequence[Window], layout: Shape, shape: Shape) -> Value:
    """Add up the products that land on each element of the result."""
    rank = len(windows)
    counts = [-(-w.size // w.stride) if w.dilation == 1 else w.size for w in windows]

    def origins(out: Sequence[Var]) -> list[tuple[Index, Index, Index]]:
        """Along each axis: the input pixel, the tap, and an index that is negative if none."""
        found: list[tuple[Index, Index, Index]] = []
        for w, place, step in zip(windows, out[2:], out[2 + rank :], strict=False):
            if w.dilation == 1:  # only every stride-th tap can land here
                tap = (place + w.before) % w.stride + step * w.stride
                found.append(((place + w.before) // w.stride - step, tap, w.size - 1 - tap))
            else:
                start = place + w.before - step * w.dilation
                found.append((start // w.stride, step, -(start % w.stride)))
        return found

    def locate(out: Sequence[Var]) -> Sequence[Index]:
        pixels, taps, _ = zip(*origins(out), strict=True)
        group, feature = unflatten(out[1], (layout[0], layout[-1]))
        return (out[0], flatten((group, *taps, feature), layout), *pixels)

    def lands(out: Sequence[Var]) -> Mask:
        axes = zip(origins(out), products.shape[2:], strict=True)
        return tuple(c for (at, _, exists), n in axes for c in (at, n - 1 - at, exists))

    terms = view(products, (*shape, *counts), locate, lands)
    if math.prod(counts) == 1:
        return reshape(terms, shape)
    return reduce(Fold(Op.ADD), terms, range(len(shape), len(shape) + rank))
