"""The schedule of one tile of a product of 16-bit floats, tensorized with `Mma`.

Four subgroups take a quarter of the tile each. For each depth block they copy both
operands to local memory, and multiply fragments from there. The totals go through local memory
too, so that each thread ends with eight neighbours in a row.
"""

import functools

import numpy as np

import treadle
from treadle import ops
from treadle.ir import (
    SUBGROUP,
    Access,
    Buffer,
    DType,
    Graph,
    Index,
    Input,
    KernelBuilder,
    Load,
    Mma,
    Op,
    TensorType,
    Value,
    Var,
)
from treadle.schedule import (
    Bind,
    ComputeAt,
    Group,
    Intrinsic,
    Merge,
    Reorder,
    Schedule,
    Split,
    StageValue,
    Step,
    Tensorize,
    Unroll,
    Vectorize,
)

DEPTH_BLOCK = 32  # a deeper one needs fewer barriers, and more local memory
RUN = 8  # elements in sixteen bytes
SUBGROUPS = 4


@functools.cache
def _intrinsic(dtype: DType) -> Intrinsic:
    examples = np.zeros((16, 16), dtype.numpy), np.zeros((16, 8), dtype.numpy)

    @treadle.intrinsic(
        lambda a, b: a.astype(np.float32) @ b.astype(np.float32), *examples, layouts=Mma.LAYOUTS
    )
    def mma(builder: KernelBuilder, left: Buffer, right: Buffer, addend: Buffer) -> Buffer:
        thread, total = builder.thread(SUBGROUP), builder.output(addend.dtype, addend.shape)

        def fragment(buffer: Buffer) -> Access:
            lane = Var(buffer.shape[1])
            return Access(buffer, (thread, lane), (), lane)

        builder.store(fragment(total), Mma(*(Load(fragment(b)) for b in (left, right, addend))))
        return total

    return mma


def _product(dtype: DType, blocks: Index, height: int, width: int) -> Group:
    """`total[row, column]` from `left[block, row, k]` and `right[block, k, column]`."""
    left, right = (
        Input(TensorType(dtype, (blocks, *shape))).output()
        for shape in ((height, DEPTH_BLOCK), (DEPTH_BLOCK, width))
    )
    domain = blocks, height, width, DEPTH_BLOCK

    def factor(source: Value, *axes: int) -> Value:
        spread = ops.view(source, domain, lambda at: [at[k] for k in axes])
        return ops.cast(spread, DType.FLOAT32)

    terms = ops.elementwise(Op.MUL, factor(left, 0, 1, 3), factor(right, 0, 3, 2))
    return Group(Graph((left, right), (ops.reduce(ops.Fold(Op.ADD), terms, (0, 3)),)))


def _cooperative_copy(stage: str, across: str, along: str) -> list[Step]:
    """Give each thread runs of eight `along`, and each subgroup four runs on eight lines.

    The loops also order local memory: it holds blocks of 8 x 8. A block covers each bank once,
    and the threads of a subgroup read one block at a time for a fragment.
    """
    return [
        Split(stage, along, 4 * RUN, "strip", "within"),
        Split(stage, "within", RUN, "run", "lane"),
        Split(stage, across, 8, "eights", "line"),
        Merge(stage, ("run", "line"), "thread"),
        Merge(stage, ("eights", "strip"), "patch"),
        Split(stage, "patch", SUBGROUPS, "turn", "subgroup"),
        Reorder(stage, ("turn", "subgroup", "thread", "lane")),
        Bind(stage, "subgroup", "thread.y"),
        Bind(stage, "thread", "thread.x"),
        Vectorize(stage, "lane"),
    ]


def tile_schedule(
    dtype: DType, blocks: Index, height: int, width: int, along_depth: tuple[bool, bool]
) -> Schedule:
    """`height` and `width` are multiples of 32. `along_depth` says, for each operand, whether
    its neighbours in memory are neighbours in the depth."""
    schedule, total = Schedule(_product(dtype, blocks, height, width), "matmul"), "reduce0"
    row, column, k = "i0", "i1", "r1"
    block = None if blocks == 1 else "r0"  # an extent of 1 has no axis
    if block:
        schedule.apply(Reorder(total, (block, row, column)))
    for number, (stage, other) in enumerate([("left", row), ("right", column)]):
        across, along = (other, k) if along_depth[number] else (k, other)
        schedule.apply(
            StageValue(stage, f"%{number}"),
            *_cooperative_copy(stage, across, along),
            Unroll(stage, "turn"),
            ComputeAt(stage, total, block, "local"),
        )
    return schedule.apply(
        Split(total, row, height // 2, "upper", "rows"),
        Split(total, "rows", 16, "down", "m"),
        Split(total, column, width // 2, "side", "columns"),
        Split(total, "columns", 8, "across", "n"),
        Split(total, k, 16, "step", "k"),
        Merge(total, ("upper", "side"), "quarter"),
        Reorder(total, ("quarter", "step", "down", "across", "m", "n", "k")),
        Bind(total, "quarter", "thread.y"),
        *(Unroll(total, axis) for axis in ("step", "down", "across")),
        Tensorize(total, "m", _intrinsic(dtype)),
        ComputeAt(total, "out", None, "local"),
        *_cooperative_copy("out", row, column),
    )
