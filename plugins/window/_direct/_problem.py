"""A convolution, a transposed one or a weight gradient in a group, described in one way."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import attrs

from treadle import ops
from treadle.ir import DType, Index, Value, product, specialise, unflatten
from treadle.ops import Convolution, TransposedConvolution, WeightGradient, Window
from treadle.plugins.window._direct._axes import BATCH, GROUP, Axis
from treadle.plugins.window._direct._staging import Images
from treadle.schedule import Group

Direct: TypeAlias = Convolution | TransposedConvolution | WeightGradient


@attrs.frozen
class Problem:
    """In each of its groups, `source.depth` channels lead to `features` features."""

    group: Group
    node: Direct
    source: Images
    features: int
    axes: tuple[Axis, ...]  # by place

    @property
    def dtype(self) -> DType:
        """That of the staged operands and of the totals."""
        return self.source.dtype

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.node, TransposedConvolution)

    @property
    def channels_last(self) -> bool:
        return not isinstance(self.node, WeightGradient) and self.node.channels_last

    @property
    def is_flat(self) -> bool:
        return _is_flat(self.node)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def gradient(self) -> Images:
        """The second operand of a weight gradient."""
        return _images_of(self.group, self.node, self.node.inputs[1])

    def has_results_along(self, place: int) -> bool:
        """Whether the convolution's results, or their gradient, are neighbours along an axis."""
        if isinstance(self.node, WeightGradient):
            return self.gradient.is_contiguous(place)
        if self.channels_last:
            return place == GROUP and self.features == 1
        return place == len(self.axes) - 1

    def weight_at(
        self, group: Index, feature: Index, channel: Index, taps: Sequence[Index]
    ) -> tuple[Index, ...]:
        """The indices of a weight, given its feature and its channel within a group."""
        taps = [0] * len(self.node.windows) if _is_flat(self.node) else taps
        if self.is_transposed:
            return (group * self.source.depth + channel, feature, *taps)
        return (group * self.features + feature, channel, *taps)

    def result_at(self, image: Index, channel: Index, pixel: Sequence[Index]) -> tuple[Index, ...]:
        """The indices of a convolution's result."""
        shape = self.node.types[0].shape
        if _is_flat(self.node):
            pixel = unflatten(pixel[0], shape[1:-1] if self.channels_last else shape[2:])
        return (image, *pixel, channel) if self.channels_last else (image, channel, *pixel)


def _is_flat(node: Direct) -> bool:
    """Whether each pixel is by itself, so that a whole image can be one long row."""
    is_static = all(isinstance(extent, int) for extent in node.source.shape[1:])
    return is_static and all(window == Window(1) for window in node.windows)


def _images_of(group: Group, node: Direct, value: Value) -> Images:
    """An operand or the result of the node, with its channels first."""
    if not isinstance(node, WeightGradient) and node.channels_last:
        last = len(value.shape) - 1
        value = ops.transpose(value, [0, last, *range(1, last)])
    batch, channels, *space = value.shape
    if _is_flat(node):
        value = ops.reshape(value, (batch, channels, product(space)))
    return Images(group, value, specialise(channels) // node.groups)


def problem_of(group: Group, node: Direct) -> Problem:
    source = _images_of(group, node, node.source)
    results = _images_of(
        group, node, node.gradient if isinstance(node, WeightGradient) else node.output()
    )
    (batch, _, *space), is_transposed = source.value.shape, isinstance(node, TransposedConvolution)
    axes = [Axis(BATCH, batch, batch), Axis(GROUP, node.groups, node.groups)]
    for extent, count, window in zip(space, results.value.shape[2:], node.windows, strict=False):
        axes.append(Axis(len(axes), extent, count, window, is_transposed))
    return Problem(group, node, source, results.depth, tuple(axes))
