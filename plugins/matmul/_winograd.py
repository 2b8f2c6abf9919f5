"""A 3x3 convolution on a CPU by Winograd's method, in a quarter to a half of the multiplications.

Square tiles of the source, and the weights, are transformed. Each of a tile's places then needs
one matrix product over the channels, and the results are transformed back.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import attrs

from treadle import ops
from treadle.ir import (
    Buffer,
    DeviceClass,
    DType,
    Expr,
    Index,
    Input,
    Kernel,
    KernelBuilder,
    Load,
    Shape,
    TensorType,
    Traits,
    below,
    ceil_div,
    product,
    specialise,
    unflatten,
)
from treadle.ops import Convolution, Window
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.matmul._choices import tiling_for, tiling_values
from treadle.plugins.matmul._convolution import ImplicitGemm
from treadle.plugins.matmul._cpu import multiply, packed_panels
from treadle.plugins.matmul._filtering import SIZES, filtering, transform
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._tiling import Tiling
from treadle.schedule import Elements, Group, vector_loop

FLOAT = DType.FLOAT32

# In vector multiply-adds, as measured on Zen 3: transforming a vector of data or of weights, and
# fetching each byte of a vector of weights from memory.
_DATA_COST, _WEIGHT_COST, _FETCH_COST = 24, 48, 0.75
_GAIN = 0.8  # a smaller one is not worth the rounding, the memory and the time to compile
_ANY_EXTENT = 28  # what a symbolic height or width is taken for


@attrs.frozen(kw_only=True)
class _Tiles(Problem):
    """A row for each tile, and a segment of the depth for each of its places."""

    convolution: Convolution
    size: int
    lanes: int

    @property
    def segments(self) -> int:
        return (self.size + 2) ** 2

    def finish_segments(
        self,
        builder: KernelBuilder,
        batch: Sequence[Index],
        row: Index,
        column: Index,
        total: Callable[[Index], Expr],
    ) -> None:
        node, size, lane = self.convolution, self.size, column % self.lanes
        between = builder.private(FLOAT, (size, size + 2, self.lanes))
        results = builder.private(FLOAT, (size, size, self.lanes), "results")
        transform(
            builder,
            filtering(size).results,
            between,
            lane,
            lambda i, j: total(i * (size + 2) + j),
            lambda i, j, value: builder.store(results[i, j, lane], value),
        )
        (image, down, along), (height, width) = unflatten(row, _grid(node, size)), _space(node)
        with (
            builder.loop(size, stop=height - down * size) as i,
            builder.loop(size, stop=width - along * size) as j,
        ):
            pixel = down * size + i, along * size + j
            at = (image, *pixel, column) if node.channels_last else (image, column, *pixel)
            self.group.store_epilogue(builder, node, at, [Load(results[i, j, lane])])


def _space(node: Convolution) -> Shape:
    shape = node.types[0].shape
    return shape[1:-1] if node.channels_last else shape[2:]


def _grid(node: Convolution, size: int) -> Shape:
    return (node.source.shape[0], *(ceil_div(extent, size) for extent in _space(node)))


def _worthwhile(group: Group, node: Convolution, traits: Traits) -> list[int]:
    """The sizes of a tile's results that should beat the direct method, the best first."""
    features, channels = map(specialise, node.weights.shape[:2])
    images = node.source.shape[0] if isinstance(node.source.shape[0], int) else 1
    height, width = (e if isinstance(e, int) else _ANY_EXTENT for e in _space(node))
    fetch = _FETCH_COST * traits.vector_bytes

    def cost(size: int) -> float:
        tiles = images * ceil_div(height, size) * ceil_div(width, size)
        data = tiles * _DATA_COST * (1 / features + 1 / channels)
        weights = 0 if node.weights in group.fixed else _WEIGHT_COST
        return (size + 2) ** 2 * (max(tiles, fetch) + data + weights)

    direct = 9 * max(images * height * width, fetch)
    return sorted((size for size in SIZES if cost(size) < _GAIN * direct), key=cost)


@attrs.frozen
class Winograd(Scheduler):
    """3x3 convolutions of float32 on a CPU, where fewer multiplications repay the transforms."""

    name: ClassVar[str] = "winograd"
    approximate: ClassVar[bool] = True

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if reason := ImplicitGemm().refusal(group, traits):
            return reason
        (node,) = group.opaque
        assert isinstance(node, Convolution)
        windows = [(window.size, window.stride, window.dilation) for window in node.windows]
        if windows != [(3, 1, 1)] * 2 or node.groups != 1 or node.source.dtype is not FLOAT:
            return "it is not a plain 3x3 convolution of float32"
        if traits.device_class is not DeviceClass.CPU:
            return "the device is not a CPU"
        channels = min(map(specialise, node.weights.shape[:2]))
        if channels < traits.lanes(FLOAT) or not _worthwhile(group, node, traits):
            return "it has too few channels or pixels to repay the transforms"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        (node,) = group.opaque
        assert isinstance(node, Convolution)

        def build(size: int, **values: Any) -> list[Kernel]:
            problem = _tiles(group, node, size, traits)
            tiling, (staged,) = tiling_for(problem, traits, **values), problem.staged.values()
            packed = packed_panels(problem, tiling)
            return [
                _transform_weights(problem, tiling, packed),
                _transform_source(problem, staged),
                multiply(problem, tiling, packed),
            ]

        sizes = [*_worthwhile(group, node, traits), *SIZES]
        values = tiling_values(_tiles(group, node, sizes[0], traits), traits)
        yield from Choice.grid(build, **values, size=sizes)


def _tiles(group: Group, node: Convolution, size: int, traits: Traits) -> _Tiles:
    features, channels = node.weights.shape[:2]
    shape = (product(_grid(node, size)), (size + 2) ** 2 * channels)
    tiles, weights = (Input(TensorType(FLOAT, s)).output() for s in (shape, (shape[1], features)))
    staged, lanes = {tiles: Buffer(FLOAT, shape, label="tiles")}, traits.lanes(FLOAT)
    return _Tiles(group, node, (tiles, weights), staged, convolution=node, size=size, lanes=lanes)


def _transform_weights(problem: _Tiles, tiling: Tiling, packed: Buffer) -> Kernel:
    builder, weights, span = KernelBuilder("pack"), problem.convolution.weights, problem.size + 2
    (features, channels), panel = weights.shape[:2], builder.group(packed.shape[0])
    between = builder.private(FLOAT, (span, 3, tiling.lanes))
    with (
        builder.loop(channels) as channel,
        vector_loop(builder, tiling.width, tiling.lanes) as place,
    ):
        feature, elements = panel * tiling.width + place, Elements(builder, problem.group.sources)
        transform(
            builder,
            filtering(problem.size).taps,
            between,
            place % tiling.lanes,
            lambda i, j: elements.get(weights, (feature, channel, i, j), below(feature, features)),
            lambda i, j, x: builder.store(
                packed[panel, (i * span + j) * channels + channel, place], x
            ),
        )
    return builder.finish()


def _transform_source(problem: _Tiles, target: Buffer) -> Kernel:
    builder, node, size = KernelBuilder("winograd"), problem.convolution, problem.size
    grid, span, lanes = _grid(node, size), size + 2, problem.lanes
    channels = node.weights.shape[1]
    # The last tiles may reach past the padding. What they read there is zero too.
    sides = zip(node.windows, grid[1:], _space(node), strict=True)
    windows = [Window(span, size, 1, w.before, w.after + n * size - e) for w, n, e in sides]
    pixels = ops.slide(node.pixels, windows, 1)
    image, down = builder.group(grid[0]), builder.group(grid[1])
    between = builder.private(FLOAT, (span, span, lanes))
    with builder.loop(grid[2]) as along, vector_loop(builder, channels, lanes) as channel:
        tile = (image * grid[1] + down) * grid[2] + along
        elements = Elements(builder, problem.group.sources)
        transform(
            builder,
            filtering(size).data,
            between,
            channel % lanes,
            lambda i, j: elements.get(pixels, (image, down, along, i, j, channel)),
            lambda i, j, x: builder.store(target[tile, (i * span + j) * channels + channel], x),
        )
    return builder.finish()
