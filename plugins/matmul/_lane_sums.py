"""Add up the lanes of the vectors in which dot products have been accumulated."""

from collections.abc import Sequence

from treadle.ir import Buffer, Expr, Holds, KernelBuilder, Load, LoopKind, Op, apply, at_least

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR


def sum_of_line(builder: KernelBuilder, sums: Buffer, line: int) -> Expr:
    """All of one dot product's partial sums, added in pairs."""
    _, vectors, lanes = sums.shape
    assert isinstance(vectors, int)
    assert isinstance(lanes, int)
    with builder.loop(lanes, VECTOR) as lane:
        chains = [Load(sums[line, chain, lane]) for chain in range(vectors)]
        builder.store(sums[line, 0, lane], _in_pairs(chains))
    return _in_pairs([Load(sums[line, 0, lane]) for lane in range(lanes)])


def sums_of_lines(builder: KernelBuilder, sums: Buffer, lanes: int) -> Buffer:
    """One vector that holds the sum of each line of a square. Each round halves the lines."""
    for bit in range(lanes.bit_length() - 1):
        distance, lines = 2**bit, lanes >> (bit + 1)
        added = builder.private(sums.dtype, (lines, lanes))
        with builder.loop(lines, UNROLL) as line, builder.loop(lanes, VECTOR) as lane:
            # A lane with this bit clear adds two lanes of the even line, and the others of the odd.
            lane_bit = lane // distance % 2
            is_odd, partner = Holds(at_least(lane_bit, 1)), lane + (1 - 2 * lane_bit) * distance
            own, other = (
                apply(Op.SELECT, is_odd, Load(sums[2 * line + 1, at]), Load(sums[2 * line, at]))
                for at in (lane, partner)
            )
            builder.store(added[line, lane], own + other)
        sums = added
    return sums


def _in_pairs(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _in_pairs(terms[:half]) + _in_pairs(terms[half:]) if half else terms[0]
