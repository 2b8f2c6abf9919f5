"""Convolutions."""

from collections.abc import Sequence
from typing import ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle.ir import (
    Composite,
    Index,
    Op,
    TensorType,
    Value,
    Var,
    expect_equal,
    flatten,
    is_run_time,
    product,
    specialise,
    unflatten,
)
from treadle.ops._composites import MatMul
from treadle.ops._images._windows import Window, fitted, slide
from treadle.ops._views import broadcast_to, describe_shape, reshape, transpose, view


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
        features, depth, *sizes = self.weights.shape
        length = product((*sizes, depth))

        def in_weights(out: Sequence[Var]) -> Sequence[Index]:
            *taps, channel = unflatten(out[1], (*sizes, depth))
            return (out[0] * (features // self.groups) + out[2], channel, *taps)

        return (
            grouped_patches(self.pixels, self.windows, self.groups),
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


def grouped_patches(pixels: Value, windows: Sequence[Window], groups: int) -> Value:
    """A view `[group, n, *space, k]` of `pixels[n, *space, c]`. `k` runs over taps and channels."""
    patches = slide(pixels, windows, 1)
    window = (*(w.size for w in windows), pixels.shape[-1] // groups)

    def locate(out: Sequence[Var]) -> Sequence[Index]:
        *taps, channel = unflatten(out[-1], window)
        return (*out[1:-1], *taps, out[0] * window[-1] + channel)

    return view(patches, (groups, *patches.shape[: len(windows) + 1], product(window)), locate)


def fixed_extents(
    source: Value, weights: Value, rank: int, axis: int, groups: int
) -> tuple[Value, Value]:
    """The operands with constant channel counts and windows.

    The source should have `groups` times as many channels as the weights have along `axis`.
    """
    if not len(source.shape) == len(weights.shape) == rank + 2:
        raise InputError(
            f"a convolution over {rank} axes cannot take {describe_shape(source.shape)} and"
            f" {describe_shape(weights.shape)}"
        )
    weights = broadcast_to(weights, [*map(specialise, weights.shape)])
    (batch, channels, *space), wanted = source.shape, weights.shape[axis] * groups
    if not is_run_time(channels):
        channels = specialise(channels)
    elif expect_equal(channels, wanted, "the weights of a convolution do not fit its channels"):
        channels = wanted
    return broadcast_to(source, (batch, channels, *space)), weights


def misfit(source: Value, weights: Value, groups: int) -> InputError:
    grouping = "1 group" if groups == 1 else f"{groups} groups"
    return InputError(
        f"weights of {describe_shape(weights.shape)} in {grouping} do not fit"
        f" an input of {describe_shape(source.shape)} and the window"
    )


def convolve(source: Value, weights: Value, windows: Sequence[Window], groups: int = 1) -> Value:
    """A `Convolution` of `source[n, c, *space]`."""
    source, weights = fixed_extents(source, weights, len(windows), 1, groups)
    features, depth, *sizes = weights.shape
    fits = groups > 0 and source.shape[1] == depth * groups and features % groups == 0
    if not fits or sizes != [window.size for window in windows]:
        raise misfit(source, weights, groups)
    return Convolution(source, weights, fitted(source.shape, windows, 2), groups).output()
