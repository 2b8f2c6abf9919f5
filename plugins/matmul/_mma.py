"""A product of 16-bit floats on a device whose subgroups multiply matrices.

Steps schedule one tile, between buffers that stand in for its operands and its totals. Each
access to those is then replaced by the problem's own, which brings in views, edges and epilogue.
"""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from treadle.ir import (
    SUBGROUP,
    Block,
    DeviceClass,
    Index,
    Kernel,
    KernelBuilder,
    Let,
    Load,
    Mask,
    Statement,
    Store,
    Traits,
    below,
    ceil_div,
    map_statements,
    product,
    tile_size,
)
from treadle.pipeline import Candidate, Choice, Scheduler
from treadle.plugins.matmul._mma_tile import DEPTH_BLOCK, RUN, SUBGROUPS, tile_schedule
from treadle.plugins.matmul._problem import Problem
from treadle.plugins.matmul._scheduler import TiledMatMul
from treadle.schedule import Group

_LARGE = 1 << 20  # outputs enough to give over a hundred multiprocessors a 128 x 64 tile each


@attrs.frozen
class MmaMatMul(Scheduler):
    """Tiles in local memory, multiplied by `mma` and summed in float32."""

    name: ClassVar[str] = "mma"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if traits.device_class is not DeviceClass.GPU or not traits.mma:
            return "the device is not a GPU with mma"
        if reason := TiledMatMul().refusal(group, traits):
            return reason
        problem = Problem(group, group.opaque[0])
        if problem.dtype not in traits.mma:
            return f"the device has no mma on {problem.dtype}"
        if problem.depth == 0:
            return "there is nothing to multiply"
        local = _local_bytes(*_tile(problem))
        if traits.max_threads < SUBGROUPS * SUBGROUP or traits.local_bytes < local:
            return "a group of the device is too small for a tile"
        return None

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        problem = Problem(group, group.opaque[0])
        height, width = _tile(problem)
        heights = [h for h in (32, 64, 128) if _local_bytes(h, 64) <= traits.local_bytes]
        yield from Choice.grid(
            lambda rows, columns: [_kernel(problem, rows, columns)],
            rows=[height, *heights],
            columns=[width, 32, 64] if height in heights else [width],
        )


def _local_bytes(height: int, width: int) -> int:
    return (height + width) * DEPTH_BLOCK * 2 + height * width * 4


def _tile(problem: Problem) -> tuple[int, int]:
    outputs = product((*problem.batch, problem.rows, problem.columns))
    tallest = 128 if isinstance(outputs, int) and outputs >= _LARGE else 64
    return max(32, tile_size(problem.rows, tallest)), max(32, tile_size(problem.columns, 64))


def _inside(index: Index, extent: Index) -> Mask:
    """`index < extent`, in a form that is the same for a whole run if it can be."""
    return below(index // RUN, extent // RUN) if extent % RUN == 0 else below(index, extent)


def _kernel(problem: Problem, height: int, width: int) -> Kernel:
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    along_depth = problem.is_depth_contiguous("left"), problem.is_depth_contiguous("right")
    depth_blocks = ceil_div(depth, DEPTH_BLOCK)
    schedule = tile_schedule(problem.dtype, depth_blocks, height, width, along_depth)
    (tile,), (lefts, rights) = schedule.lower(), schedule.group.sources.values()
    (totals,) = schedule.group.results.values()

    whole = KernelBuilder(tile.label)
    batch = [whole.group(extent) for extent in problem.batch]
    top = whole.group(ceil_div(rows, height)) * height
    first_column = whole.group(ceil_div(columns, width)) * width

    def connect(statement: Statement) -> Block:
        builder = KernelBuilder()
        match statement:
            case Let(temp, Load(access)) if access.buffer is lefts:
                depth_block, i, k = access.indices
                row, k = top + i, depth_block * DEPTH_BLOCK + k
                inside = _inside(row, rows) + _inside(k, depth)
                builder.emit(Let(temp, problem.left(builder, batch, row, k, inside)))
            case Let(temp, Load(access)) if access.buffer is rights:
                depth_block, k, j = access.indices
                column, k = first_column + j, depth_block * DEPTH_BLOCK + k
                inside = _inside(column, columns) + _inside(k, depth)
                builder.emit(Let(temp, problem.right(builder, batch, k, column, inside)))
            case Store(access, total) if access.buffer is totals:
                row, column = top + access.indices[0], first_column + access.indices[1]
                with builder.when(below(row, rows) + below(column, columns)):
                    # A single column, spelled out, would blend into the row in a flat index,
                    # and the race checker could no longer prove that the rows are apart.
                    problem.finish(builder, batch, row, 0 if columns == 1 else column, total)
            case _:
                return (statement,)
        return builder.finish().body

    whole.emit(*map_statements(tile.body, connect))
    return attrs.evolve(whole.finish(), threads=tile.threads)
