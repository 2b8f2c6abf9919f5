"""A convolution as a product of its patches and its weights. The patches are never stored."""

import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Buffer,
    DeviceClass,
    Index,
    Input,
    Kernel,
    KernelBuilder,
    Shape,
    Traits,
    Value,
    ceil_div,
    flatten,
    product,
    specialise,
    stride,
    tile_size,
    unflatten,
)
from treadle.ops import Convolution, Window
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.matmul._cpu import cpu_choices
from treadle.plugins.matmul._gpu import gpu_choices
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._scheduler import is_computed
from treadle.schedule import Elements, Group, vector_loop

_CHUNK = 8192  # elements that one group copies: more repay claiming it, fewer balance better
_FEW_PIXELS = 32  # in one image. With more, a whole last tile wastes under a sixth of the work


@attrs.frozen
class _Patches(Problem):
    @property
    def taps(self) -> int:
        assert isinstance(self.node, Convolution)
        offset, k = self.addressing("right")
        is_plain = self.has_fixed_weights or stride(offset, k) is not None
        return 1 if is_plain else math.prod(window.size for window in self.node.windows)

    @property
    def wants_lower_tiles(self) -> bool:
        pixels = product(self.operands[0].shape[len(self.batch) + 1 : -1])
        return isinstance(pixels, int) and pixels < _FEW_PIXELS and super().wants_lower_tiles

    def place(self, batch: Sequence[Index], row: Sequence[Index], column: Index) -> Shape:
        assert isinstance(self.node, Convolution)
        feature = batch[0] * self.columns + column
        return (*row, feature) if self.node.channels_last else (row[0], feature, *row[1:])


@attrs.frozen
class ImplicitGemm(Scheduler):
    """The kernels of `matmul`. On a CPU a padded copy of the source spares them every mask."""

    name: ClassVar[str] = "convolution"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.reductions or [type(node) for node in group.opaque] != [Convolution]:
            return "it is not one convolution with elementwise ops"
        (node,) = group.opaque
        assert isinstance(node, Convolution)
        if node.is_depthwise:
            return "each group has one channel, which is too little for a product"
        copied = traits.device_class is DeviceClass.CPU and _is_padded(node)
        if is_computed(group, node.weights) or (is_computed(group, node.source) and not copied):
            return "an operand would be computed again for each tile"
        return group.epilogue_refusal(node)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Convolution)
        if traits.device_class is DeviceClass.GPU:
            yield from gpu_choices(_Patches(group, node, node.matrices()), traits)
            return
        padded, copies = _padded(node), []
        if not _is_padded(node) and (source := _stored_in_order(group, padded)):
            buffer = group.sources[source]
        else:
            source = Input(padded.type).output()
            buffer = Buffer(padded.dtype, padded.shape, label="padded")
            copies = [_copy(group, padded, buffer, traits)]
        operands = _matrices(node, ops.reshape(source, padded.shape))
        yield from cpu_choices(_Patches(group, node, operands, {source: buffer}), traits, *copies)


def _is_padded(node: Convolution) -> bool:
    return any(window.before != 0 or window.after != 0 for window in node.windows)


def _padded(node: Convolution) -> Value:
    frames = [Window(1, 1, 1, window.before, window.after) for window in node.windows]
    framed, rank = ops.slide(node.pixels, frames, 1), len(frames)
    shape = (*framed.shape[: rank + 1], framed.shape[-1])
    return ops.view(framed, shape, lambda out: (*out[:-1], *[0] * rank, out[-1]))


def _stored_in_order(group: Group, value: Value) -> Value | None:
    """The input of the group that has just the value's elements, in the same order."""
    domain = group.domain_of((value,))
    own = flatten(domain.dimensions, value.shape)
    if any(element.mask for element in domain.elements) or list(group.offsets(domain)) != [own]:
        return None
    source = next(e.value for e in domain.elements if e.value in group.sources)
    return source if source.type.size == value.type.size else None


def _matrices(node: Convolution, pixels: Value) -> tuple[Value, Value]:
    """The operands of the product, for pixels that need no more padding."""
    windows = [attrs.evolve(window, before=0, after=0) for window in node.windows]
    left, right = Convolution(pixels, node.weights, tuple(windows), node.groups, True).matrices()
    if node.groups == 1 and windows and windows[-1].dilation == 1:
        # Each row of a window is then one run of memory, however few the channels are.
        *planes, width, channels = pixels.shape
        runs = ops.reshape(pixels, (*planes, width * channels))
        if (count := specialise(channels)) != 0:
            windows[-1] = Window(windows[-1].size * count, windows[-1].stride * count)
            left = _flat_patches(runs, windows, left.shape)
    return left, right


def _flat_patches(runs: Value, windows: Sequence[Window], shape: Shape) -> Value:
    def locate(out: Sequence[Index]) -> Sequence[Index]:
        taps = unflatten(out[-1], [window.size for window in windows])
        steps = zip(out[2:], taps, windows, strict=False)
        return (out[1], *(place * w.stride + tap * w.dilation for place, tap, w in steps))

    return ops.view(runs, shape, locate)


def _copy(group: Group, value: Value, target: Buffer, traits: Traits) -> Kernel:
    builder, channels = KernelBuilder("pad"), value.shape[-1]
    lanes = tile_size(channels, traits.lanes(value.dtype))
    row = [builder.group(extent) for extent in value.shape[:-2]]
    chunk = tile_size(value.shape[-2], max(1, _CHUNK // max(1, specialise(channels))))
    first = builder.group(ceil_div(value.shape[-2], chunk)) * chunk
    with (
        builder.loop(chunk, stop=value.shape[-2] - first) as step,
        vector_loop(builder, channels, lanes) as channel,
    ):
        at = (*row, first + step, channel)
        builder.store(target[at], Elements(builder, group.sources).get(value, at))
    return builder.finish()
