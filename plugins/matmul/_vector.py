"""A matrix times a vector on a CPU, from either side, and the dot product of two vectors.

Each element of the matrix is used once, so packing it would cost more than the product. The kernel
reads it where it lies, in vectors along whichever axis is contiguous:

    along the depth     four dot products at a time, each with sums in registers
    along the results   four lines at a time, scaled and added to a strip of sums in the cache
"""

from collections.abc import Iterator, Sequence
from typing import Literal

import attrs

from treadle.ir import (
    Buffer,
    DType,
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    Traits,
    apply,
    below,
    ceil_div,
    minimum,
    stride,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._problem import Problem
from treadle.schedule import vector_loop

UNROLL = LoopKind.UNROLL
_LINES = 4  # of the matrix that are read side by side
_ALONE = 1 << 15  # multiplications: about 4 us on Zen 3, which would not repay a second thread
_GROUP = 1 << 13  # multiplications in a group, if there are more
_MOST_RESULTS = 1024  # of a group
_LONGEST_SUM = 256  # terms that one accumulator adds in a row, which bounds its rounding


def vector_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """One kernel, if the product is of this kind. A weight on the right is better packed."""
    if problem.dtype not in (DType.FLOAT32, DType.FLOAT64):
        return
    if problem.columns != 1 and (problem.rows != 1 or problem.has_fixed_weights):
        return
    product = _Product(problem, traits.lanes(problem.dtype))
    if stride(*problem.addressing(product.side)) == 1:
        if _is_at_least(problem.depth, 4 * product.lanes):
            yield Choice({"vectors": "depth"}, lambda: [product.along_depth()])
    elif problem.is_contiguous_across(product.side) and _is_at_least(product.count, product.lanes):
        yield Choice({"vectors": "results"}, lambda: [product.along_results()])


def _is_at_least(extent: Index, least: int) -> bool:
    return not isinstance(extent, int) or extent >= least


@attrs.frozen
class _Product:
    problem: Problem
    lanes: int

    @property
    def side(self) -> Literal["left", "right"]:
        """Where the matrix stands."""
        return "left" if self.problem.columns == 1 else "right"

    @property
    def count(self) -> Index:
        """How many results there are."""
        return self.problem.rows if self.side == "left" else self.problem.columns

    def _matrix(
        self, builder: KernelBuilder, batch: Sequence[Index], i: Index, k: Index, mask: Mask = ()
    ) -> Expr:
        if self.side == "left":
            return self.problem.left(builder, batch, i, k, mask)
        return self.problem.right(builder, batch, k, i, mask)

    def _vector(
        self, builder: KernelBuilder, batch: Sequence[Index], k: Index, mask: Mask = ()
    ) -> Expr:
        if self.side == "left":
            return self.problem.right(builder, batch, k, 0, mask)
        return self.problem.left(builder, batch, 0, k, mask)

    def _share(self, wanted: int, multiple: int) -> int:
        """How many results a group computes: about as many as wanted, or all if they are cheap."""
        if isinstance(self.count, int):
            work = self.count * self.problem.depth
            is_cheap = isinstance(work, int) and work <= _ALONE
            wanted = self.count if is_cheap else min(wanted, self.count)
        return ceil_div(min(max(wanted, 1), _MOST_RESULTS), multiple) * multiple

    def _finish(
        self, builder: KernelBuilder, batch: Sequence[Index], first: Index, totals: Buffer
    ) -> Kernel:
        lanes = self.lanes if _is_at_least(totals.size, self.lanes) else 1
        with vector_loop(builder, totals.size, lanes, stop=self.count - first) as i:
            row, column = (first + i, 0) if self.side == "left" else (0, first + i)
            self.problem.finish(builder, batch, row, column, Load(totals[i]))
        return builder.finish()

    def along_depth(self) -> Kernel:
        problem, lanes, count = self.problem, self.lanes, self.count
        builder, dtype, depth = KernelBuilder(problem.node.name), problem.dtype, problem.depth
        lines = min(count, _LINES) if isinstance(count, int) and count else _LINES
        vectors = 4 if lines == 1 else 2
        share = self._share(_GROUP // depth if isinstance(depth, int) else 16, lines)
        batch = [builder.group(extent) for extent in problem.batch]
        first = builder.group(ceil_div(count, share)) * share
        totals = builder.private(dtype, (share,), "totals")
        sums = builder.private(dtype, (lines, vectors, lanes), "sums")
        step = vectors * lanes
        block = step * _LONGEST_SUM

        def accumulate(top: Index, chain: Index, start: Index, *, is_masked: bool) -> None:
            with builder.loop(lanes, LoopKind.VECTOR) as lane:
                mask = below(start + lane, depth) if is_masked else ()
                factor = builder.let(self._vector(builder, batch, start + lane, mask))
                for line in range(lines):
                    # Past the last result, compute that one again: it costs less than a mask.
                    i = top + line if count % lines == 0 else minimum(top + line, count - 1)
                    element = self._matrix(builder, batch, i, start + lane, mask)
                    total = sums[line, chain, lane]
                    builder.store(total, apply(Op.FMA, element, factor, Load(total)))

        with builder.loop(share // lines, stop=ceil_div(count - first, lines)) as tile:
            top = first + tile * lines
            with builder.loop(lines, UNROLL) as line:
                builder.store(totals[tile * lines + line], 0)
            with builder.loop(ceil_div(depth, block)) as number:
                start, length = number * block, minimum(depth - number * block, block)
                with (
                    builder.loop(lines, UNROLL) as line,
                    builder.loop(vectors, UNROLL) as chain,
                    builder.loop(lanes, LoopKind.VECTOR) as lane,
                ):
                    builder.store(sums[line, chain, lane], 0)
                with builder.loop(_LONGEST_SUM, stop=length // step) as k:
                    for chain in range(vectors):
                        accumulate(top, chain, start + k * step + chain * lanes, is_masked=False)
                if depth % step != 0:
                    done = length // step * step
                    with builder.loop(vectors, stop=ceil_div(length - done, lanes)) as k:
                        accumulate(top, 0, start + done + k * lanes, is_masked=True)
                for line in range(lines):
                    total = totals[tile * lines + line]
                    builder.store(total, Load(total) + _sum_of_line(builder, sums, line))
        return self._finish(builder, batch, first, totals)

    def along_results(self) -> Kernel:
        problem, lanes, count = self.problem, self.lanes, self.count
        builder, dtype, depth = KernelBuilder(problem.node.name), problem.dtype, problem.depth
        # Wide strips, since the processor fetches ahead only along a line.
        width = self._share(
            max(ceil_div(count, 4), 64) if isinstance(count, int) else 256, 2 * lanes
        )
        batch = [builder.group(extent) for extent in problem.batch]
        first = builder.group(ceil_div(count, width)) * width
        totals, sums = (builder.private(dtype, (width,), label) for label in ("totals", "sums"))

        def accumulate(start: Index, lines: int) -> None:
            steps = [start + line for line in range(lines)]
            factors = [builder.let(self._vector(builder, batch, k)) for k in steps]
            with vector_loop(builder, width, lanes, stop=count - first) as i:
                total: Expr = Load(sums[i])
                for k, factor in zip(steps, factors, strict=True):
                    total = apply(Op.FMA, self._matrix(builder, batch, first + i, k), factor, total)
                builder.store(sums[i], total)

        with vector_loop(builder, width, lanes) as i:
            builder.store(totals[i], 0)
        with builder.loop(ceil_div(depth, _LONGEST_SUM)) as number:
            start = number * _LONGEST_SUM
            length = minimum(depth - start, _LONGEST_SUM)
            with vector_loop(builder, width, lanes) as i:
                builder.store(sums[i], 0)
            with builder.loop(_LONGEST_SUM // _LINES, stop=length // _LINES) as k:
                accumulate(start + k * _LINES, _LINES)
            if depth % _LINES != 0:
                with builder.loop(_LINES - 1, stop=length % _LINES) as k:
                    accumulate(start + length // _LINES * _LINES + k, 1)
            with vector_loop(builder, width, lanes) as i:
                builder.store(totals[i], Load(totals[i]) + Load(sums[i]))
        return self._finish(builder, batch, first, totals)


def _sum_of_line(builder: KernelBuilder, sums: Buffer, line: int) -> Expr:
    """All of one dot product's partial sums, added in pairs."""
    _, vectors, lanes = sums.shape
    assert isinstance(vectors, int)
    assert isinstance(lanes, int)
    with builder.loop(lanes, LoopKind.VECTOR) as lane:
        chains = [Load(sums[line, chain, lane]) for chain in range(vectors)]
        builder.store(sums[line, 0, lane], _in_pairs(chains))
    return _in_pairs([Load(sums[line, 0, lane]) for lane in range(lanes)])


def _in_pairs(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _in_pairs(terms[:half]) + _in_pairs(terms[half:]) if half else terms[0]
