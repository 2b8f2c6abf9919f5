"""Add up the lanes of the vectors in which dot products have been accumulated."""

from collections.abc import Sequence

from treadle.ir import (
    Buffer,
    Expr,
    Holds,
    KernelBuilder,
    Load,
    LoopKind,
    Op,
    apply,
    at_least,
    ceil_div,
    minimum,
)

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR


def sum_of_lines(builder: KernelBuilder, sums: Buffer, lines: Sequence[int]) -> Expr:
    """All the partial sums of one dot product, which fill these lines, added in pairs."""
    lanes = sums.shape[-1]
    assert isinstance(lanes, int)
    with builder.loop(lanes, VECTOR) as lane:
        builder.store(sums[lines[0], lane], _in_pairs([Load(sums[line, lane]) for line in lines]))
    return _in_pairs([Load(sums[lines[0], lane]) for lane in range(lanes)])


def sum_of_each_line(builder: KernelBuilder, sums: Buffer) -> Buffer:
    """Vectors whose lanes, in order, hold the sum of each line. Each round halves the lines."""
    lines, lanes = sums.shape
    assert isinstance(lanes, int)
    for bit in range(lanes.bit_length() - 1):
        distance, last, lines = 2**bit, lines - 1, ceil_div(lines, 2)
        added = builder.private(sums.dtype, (lines, lanes))
        with builder.loop(lines, UNROLL) as line, builder.loop(lanes, VECTOR) as lane:
            # A lane with this bit clear adds two lanes of the even line, and the others of the odd.
            lane_bit, even, odd = lane // distance % 2, 2 * line, minimum(2 * line + 1, last)
            is_odd, partner = Holds(at_least(lane_bit, 1)), lane + (1 - 2 * lane_bit) * distance
            own, other = (
                apply(Op.SELECT, is_odd, Load(sums[odd, at]), Load(sums[even, at]))
                for at in (lane, partner)
            )
            builder.store(added[line, lane], own + other)
        sums = added
    return sums


def _in_pairs(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _in_pairs(terms[:half]) + _in_pairs(terms[half:]) if half else terms[0]
