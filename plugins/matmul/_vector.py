"""A matrix times a vector on a CPU, from either side, and the dot product of two vectors.

Each element of the matrix is used once, so packing it would cost more than the product. The kernel
reads it where it lies, in vectors along whichever axis is contiguous:

    along the depth     four dot products at a time, each with sums in registers
    a short depth       a vector of dot products at a time, whose sums are added up together
    a tiny depth        a vector of results at a time, with every term written out
    along the results   four lines at a time, scaled and added to a strip of sums in the cache

For the same reason the matrix may be computed on the way, as in `(alpha * a) @ x`.
"""

from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Buffer,
    DType,
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Literal,
    Load,
    LoopKind,
    Map,
    Mask,
    Op,
    Traits,
    apply,
    below,
    ceil_div,
    minimum,
    tile_size,
)
from treadle.pipeline import Choice
from treadle.plugins.matmul._lane_sums import sum_of_line, sums_of_lines
from treadle.plugins.matmul._problem import Problem, Side
from treadle.plugins.matmul._results import Results, depth_parts
from treadle.schedule import vector_loop

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR
_LINES = 4  # of the matrix that are read side by side
_ALONE = 1 << 15  # multiplications: about 4 us on Zen 3, which would not repay a second thread
_GROUP = 1 << 13  # multiplications in a group, if there are more
_MOST_RESULTS = 4096  # of a group
_SHORT = 8  # vectors along the depth, up to which adding their lanes takes most of the time
_CHEAP = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.CAST)
_LONGEST_SUM = 256  # terms that one accumulator adds in a row, which bounds its rounding


def matrix_side(problem: Problem) -> Side | None:
    """Where the matrix stands, if the product is of this kind. A weight on the right is packed."""
    if problem.dtype not in (DType.FLOAT32, DType.FLOAT64):
        return None
    if problem.columns == 1:
        return "left"
    return "right" if problem.rows == 1 and not problem.has_fixed_weights else None


def vector_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """One candidate, if the product is of this kind."""
    if (side := matrix_side(problem)) is None:
        return
    product = _Product(problem, traits.lanes(problem.dtype), side)
    lanes, depth, count = product.lanes, problem.depth, product.count
    is_short = not _is_at_least(depth, _SHORT * lanes + 1)
    if not _is_at_least(depth, _LINES + 1):
        yield Choice({"vectors": "results"}, product.unrolled)
    elif problem.is_contiguous_across(side) and _is_at_least(count, 2):
        yield Choice({"vectors": "results"}, product.along_results)
    elif is_short and _is_at_least(count, lanes):
        yield Choice({"vectors": "depth"}, product.along_short_depth)
    else:
        yield Choice({"vectors": "depth"}, product.along_depth)


def _is_at_least(extent: Index, least: int) -> bool:
    return not isinstance(extent, int) or extent >= least


@attrs.frozen
class _Product:
    problem: Problem
    lanes: int
    side: Side
    """Where the matrix stands."""

    @property
    def _is_costly(self) -> bool:
        """Whether the matrix is computed by so many ops that the kernel should hold few copies."""
        matrix = self.problem.operands[0 if self.side == "left" else 1]
        maps = [n for n in self.problem.producers(matrix) if isinstance(n, Map)]
        return len(maps) > 4 or any(node.op not in _CHEAP for node in maps)

    @property
    def count(self) -> Index:
        """How many results there are."""
        return self.problem.rows if self.side == "left" else self.problem.columns

    def _place(self, i: Index) -> tuple[Index, Index]:
        return (i, 0) if self.side == "left" else (0, i)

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
            is_cheap = isinstance(work, int) and work <= _ALONE and not self._is_costly
            wanted = self.count if is_cheap else min(wanted, self.count)
        return ceil_div(min(max(wanted, 1), _MOST_RESULTS), multiple) * multiple

    def _results(self, share: int) -> Results:
        parts = depth_parts(self.problem, ceil_div(self.count, share))
        return Results(self.problem, self.lanes, parts)

    def _finish(
        self,
        builder: KernelBuilder,
        results: Results,
        group: tuple[Sequence[Index], Index, Index],
        totals: Buffer,
    ) -> list[Kernel]:
        """`group` is the batch, the part of the depth and the first result that the totals hold."""
        batch, part, first = group
        lanes = self.lanes if _is_at_least(totals.size, self.lanes) else 1
        with vector_loop(builder, totals.size, lanes, stop=self.count - first) as i:
            results.put(builder, batch, part, self._place(first + i), Load(totals[i]))
        return [builder.finish(), *results.kernels_after()]

    def unrolled(self) -> list[Kernel]:
        problem, count, depth = self.problem, self.count, self.problem.depth
        assert isinstance(depth, int)
        builder, lanes = KernelBuilder(problem.node.name), tile_size(count, self.lanes)
        share = self._share(_GROUP // _LINES, lanes)
        batch = [builder.group(extent) for extent in problem.batch]
        first = builder.group(ceil_div(count, share)) * share
        factors = [builder.let(self._vector(builder, batch, k)) for k in range(depth)]
        with vector_loop(builder, share, lanes, stop=count - first) as i:
            total: Expr = Literal(0, problem.dtype)
            for k, factor in enumerate(factors):
                total = apply(Op.FMA, self._matrix(builder, batch, first + i, k), factor, total)
            problem.finish(builder, batch, *self._place(first + i), total)
        return [builder.finish()]

    def along_short_depth(self) -> list[Kernel]:
        problem, lanes, count = self.problem, self.lanes, self.count
        builder, dtype, depth = KernelBuilder(problem.node.name), problem.dtype, problem.depth
        assert isinstance(depth, int)
        share = self._share(_GROUP // depth, lanes)
        batch = [builder.group(extent) for extent in problem.batch]
        first = builder.group(ceil_div(count, share)) * share
        totals = builder.private(dtype, (share,), "totals")
        sums = builder.private(dtype, (lanes, lanes), "sums")
        factors = builder.private(dtype, (ceil_div(depth, lanes) * lanes,), "factors")
        each_line = LoopKind.SERIAL if self._is_costly else UNROLL
        with vector_loop(builder, factors.size, lanes) as k:
            builder.store(factors[k], self._vector(builder, batch, k, below(k, depth)))

        def accumulate(top: Index, start: Index, *, is_masked: bool) -> None:
            with builder.loop(lanes, each_line) as line, builder.loop(lanes, VECTOR) as lane:
                k, total = start + lane, sums[line, lane]
                i = top + line if count % lanes == 0 else minimum(top + line, count - 1)
                element = self._matrix(builder, batch, i, k, below(k, depth) if is_masked else ())
                builder.store(total, apply(Op.FMA, element, Load(factors[k]), Load(total)))

        with builder.loop(share // lanes, stop=ceil_div(count - first, lanes)) as tile:
            with builder.loop(lanes, UNROLL) as line, builder.loop(lanes, VECTOR) as lane:
                builder.store(sums[line, lane], 0)
            with builder.loop(depth // lanes) as vector:
                accumulate(first + tile * lanes, vector * lanes, is_masked=False)
            if depth % lanes:
                accumulate(first + tile * lanes, depth // lanes * lanes, is_masked=True)
            added = sums_of_lines(builder, sums, lanes)
            with builder.loop(lanes, VECTOR) as lane:
                builder.store(totals[tile * lanes + lane], Load(added[0, lane]))
        return self._finish(builder, Results(problem, lanes), (batch, 0, first), totals)

    def along_depth(self) -> list[Kernel]:
        problem, lanes, count = self.problem, self.lanes, self.count
        builder, dtype = KernelBuilder(problem.node.name), problem.dtype
        lines = min(count, _LINES) if isinstance(count, int) and count else _LINES
        lines, vectors = (1, 1) if self._is_costly else (lines, 4 if lines == 1 else 2)
        share = _GROUP // max(problem.depth, 1) if isinstance(problem.depth, int) else 16
        share = self._share(share, lines)
        results = self._results(share)
        batch = [builder.group(extent) for extent in problem.batch]
        part, part_start, depth = results.open_part(builder)
        first = builder.group(ceil_div(count, share)) * share
        totals = builder.private(dtype, (share,), "totals")
        sums = builder.private(dtype, (lines, vectors, lanes), "sums")
        step = vectors * lanes
        block = step * _LONGEST_SUM

        def accumulate(top: Index, chain: Index, start: Index, *, is_masked: bool) -> None:
            with builder.loop(lanes, VECTOR) as lane:
                mask = below(start + lane, part_start + depth) if is_masked else ()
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
            blocks = ceil_div(results.longest_part, block)
            with builder.loop(blocks, stop=ceil_div(depth, block)) as number:
                start, length = part_start + number * block, minimum(depth - number * block, block)
                with (
                    builder.loop(lines, UNROLL) as line,
                    builder.loop(vectors, UNROLL) as chain,
                    builder.loop(lanes, VECTOR) as lane,
                ):
                    builder.store(sums[line, chain, lane], 0)
                with builder.loop(_LONGEST_SUM, stop=length // step) as k:
                    for chain in range(vectors):
                        accumulate(top, chain, start + k * step + chain * lanes, is_masked=False)
                if problem.depth % step != 0 or results.longest_part % step != 0:
                    done = length // step * step
                    with builder.loop(vectors, stop=ceil_div(length - done, lanes)) as k:
                        accumulate(top, 0, start + done + k * lanes, is_masked=True)
                for line in range(lines):
                    total = totals[tile * lines + line]
                    builder.store(total, Load(total) + sum_of_line(builder, sums, line))
        return self._finish(builder, results, (batch, part, first), totals)

    def along_results(self) -> list[Kernel]:
        problem, count = self.problem, self.count
        builder, dtype = KernelBuilder(problem.node.name), problem.dtype
        lanes, lines = tile_size(count, self.lanes), 1 if self._is_costly else _LINES
        # Wide strips, since the processor fetches ahead only along a line. Threads take parts of
        # the depth if it is long enough, and narrower strips if not.
        wanted = 256
        if isinstance(count, int):
            strips = max(ceil_div(count, _MOST_RESULTS), 4 // depth_parts(problem, 1))
            wanted = max(ceil_div(count, max(strips, 1)), 64)
        width = self._share(wanted, lanes)
        results = self._results(width)
        batch = [builder.group(extent) for extent in problem.batch]
        part, part_start, depth = results.open_part(builder)
        first = builder.group(ceil_div(count, width)) * width
        totals, sums = (builder.private(dtype, (width,), label) for label in ("totals", "sums"))

        def accumulate(start: Index, lines: int) -> None:
            steps = [start + line for line in range(lines)]
            factors = [builder.let(self._vector(builder, batch, k)) for k in steps]
            with vector_loop(builder, width, lanes, stop=count - first) as i:
                # From zero, so that a narrow strip does not wait for the step before.
                total: Expr = Literal(0, dtype)
                for k, factor in zip(steps, factors, strict=True):
                    total = apply(Op.FMA, self._matrix(builder, batch, first + i, k), factor, total)
                builder.store(sums[i], Load(sums[i]) + total)

        with vector_loop(builder, width, lanes) as i:
            builder.store(totals[i], 0)
        blocks = ceil_div(results.longest_part, _LONGEST_SUM)
        with builder.loop(blocks, stop=ceil_div(depth, _LONGEST_SUM)) as number:
            start = part_start + number * _LONGEST_SUM
            length = minimum(depth - number * _LONGEST_SUM, _LONGEST_SUM)
            with vector_loop(builder, width, lanes) as i:
                builder.store(sums[i], 0)
            with builder.loop(_LONGEST_SUM // lines, stop=length // lines) as k:
                accumulate(start + k * lines, lines)
            if problem.depth % lines != 0:
                with builder.loop(lines - 1, stop=length % lines) as k:
                    accumulate(start + length // lines * lines + k, 1)
            with vector_loop(builder, width, lanes) as i:
                builder.store(totals[i], Load(totals[i]) + Load(sums[i]))
        return self._finish(builder, results, (batch, part, first), totals)
