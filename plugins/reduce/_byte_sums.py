"""Add up rows of eight bytes on a CPU, as `packbits` does, with several rows in each vector.

Eight vectors hold as many rows as one vector has lanes. Each of three rounds adds pairs of lanes,
and merges the sums from two vectors into one. The vector that is left has a row's sum in each lane.
"""

from treadle import ops
from treadle.ir import (
    Access,
    Buffer,
    Check,
    DeviceClass,
    Gather,
    Holds,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    Permute,
    Reduce,
    Traits,
    Var,
    apply,
    at_least,
    below,
    ceil_div,
    stride,
    variables,
)
from treadle.plugins.reduce._rows import Rows
from treadle.schedule import Elements

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR
_LENGTH = 8
_MOST_LANES = 32
_LEAST_ROWS = 128  # side by side. With fewer, the masked tail costs more than the vectors save
_GROUP = 4096  # rows, to repay claiming a group


def is_byte_sum(rows: Rows, traits: Traits) -> bool:
    group, (node,) = rows.group, rows.group.reductions
    match node:
        case Reduce(ops.Fold(Op.ADD), [terms]) if terms.dtype.kind in "iu":
            pass
        case _:
            return False
    if len(terms.shape) < 2 or node.axes != (len(terms.shape) - 1,):
        return False
    count, length = terms.shape[-2:]
    if length != _LENGTH or not isinstance(count, int) or count < _LEAST_ROWS:
        return False
    domain = group.domains[0]
    row, column = domain.dimensions[-2:]
    return (
        traits.device_class is DeviceClass.CPU
        and traits.vector_bytes >= _LENGTH
        and all(value.dtype.itemsize == 1 for value, _, _ in domain.elements if value.shape)
        and not any(element.mask for element in domain.elements)
        and all(
            row not in variables(offset) or (stride(offset, row), stride(offset, column)) == (8, 1)
            for offset in group.offsets(domain)
        )
        and not any(isinstance(other, Check | Gather) for other in group.graph.nodes)
        and group.epilogue_refusal(node) is None
    )


def byte_sum_kernel(rows: Rows, traits: Traits) -> Kernel:
    group, builder, (node,) = rows.group, KernelBuilder("reduce"), rows.group.reductions
    (terms,), lanes = node.operands, min(_MOST_LANES, traits.vector_bytes)
    *others, count, _ = terms.shape
    plane = [builder.group(extent) for extent in others]
    first = builder.group(ceil_div(count, _GROUP)) * _GROUP

    def add_rows(top: Index, *, is_masked: bool) -> None:
        vectors = builder.private(terms.dtype, (_LENGTH, lanes), "terms")
        with builder.loop(_LENGTH, UNROLL) as vector, builder.loop(lanes, VECTOR) as lane:
            place = top * _LENGTH + vector * lanes + lane
            builder.store(vectors[vector, lane], 0)
            with builder.when(below(place, count * _LENGTH) if is_masked else ()):
                at = (*plane, place // _LENGTH, place % _LENGTH)
                builder.store(
                    vectors[vector, lane], Elements(builder, group.sources).get(terms, at)
                )
        sums = _row_sums(builder, vectors, lanes)
        with (
            builder.loop(lanes, VECTOR) as lane,
            builder.when(below(top + lane, count) if is_masked else ()),
        ):
            group.store_epilogue(builder, node, (*plane, top + lane), [builder.load(sums[lane,])])

    with builder.loop(_GROUP // lanes, stop=(count - first) // lanes) as step:
        add_rows(first + step * lanes, is_masked=False)
    if count % lanes:
        done = (count - first) // lanes * lanes
        with builder.when(below(done, _GROUP)):
            add_rows(first + done, is_masked=True)
    return builder.finish()


def _row_sums(builder: KernelBuilder, vectors: Buffer, lanes: int) -> Buffer:
    for distance in (1, 2, 4):
        merged = builder.private(vectors.dtype, (4 // distance, lanes))
        with builder.loop(4 // distance, UNROLL) as pair, builder.loop(lanes, VECTOR) as lane:
            # A lane with this bit clear adds two lanes of the even vector, and others of the odd.
            bit = lane // distance % 2
            is_odd, partner = Holds(at_least(bit, 1)), lane + (1 - 2 * bit) * distance
            own, other = (
                apply(
                    Op.SELECT, is_odd, Load(vectors[2 * pair + 1, at]), Load(vectors[2 * pair, at])
                )
                for at in (lane, partner)
            )
            builder.store(merged[pair, lane], own + other)
        vectors = merged
    # The lane 8 * i + j now has the row i of the vector j.
    each, sums, all_lanes = lanes // _LENGTH, builder.private(vectors.dtype, (lanes,)), Var(lanes)
    shuffled = builder.load(Access(vectors, (0, all_lanes), (), all_lanes))
    order = tuple(row % each * _LENGTH + row // each for row in range(lanes))
    builder.store(Access(sums, (all_lanes,), (), all_lanes), Permute(shuffled, order))
    return sums
