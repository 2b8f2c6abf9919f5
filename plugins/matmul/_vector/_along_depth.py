"""A matrix times a few vectors as dot products, with a step of the depth in each lane."""

from typing import NamedTuple

from treadle.ir import (
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    LoopKind,
    Mask,
    Op,
    apply,
    below,
    ceil_div,
    minimum,
)
from treadle.plugins.matmul._prefetch import prefetch_reads
from treadle.plugins.matmul._results import Results
from treadle.plugins.matmul._tiling import even_block
from treadle.plugins.matmul._vector._lane_sums import sum_of_each_line, sum_of_lines
from treadle.plugins.matmul._vector._product import GROUP, LINES, LONGEST_SUM, Product, is_at_least
from treadle.schedule import vector_loop

UNROLL, VECTOR = LoopKind.UNROLL, LoopKind.VECTOR
_COPIED_SHARE = 96  # lines that a group takes, to repay its copy of the vectors
_PAGE_BYTES = 4096
_CACHED_BYTES = 1 << 23  # a smaller matrix is likely to be in the last-level cache
_COPY_BYTES = 16 * 1024  # which should stay in the first-level cache


class _Tile(NamedTuple):
    """The dot products that are in registers together, and how many sums each of them has."""

    lines: int
    vectors: int
    chains: int


def _choose_tile(product: Product) -> _Tile:
    vectors = even_block(product.vectors, 4)
    if product.is_costly:
        return _Tile(1, vectors, 1)
    # A register for each sum and each line's elements, and one for a vector's.
    lines = min(LINES, (product.registers - 1) // (vectors + 1))
    if isinstance(product.count, int) and product.count:
        lines = even_block(product.count, lines)
    return _Tile(lines, vectors, 4 if lines * vectors == 1 else 2 if lines * vectors <= 4 else 1)


def _has_short_lines(product: Product) -> bool:
    """Whether a large matrix has several lines in a page, where the processor follows only one."""
    depth, size = product.problem.depth, product.problem.dtype.itemsize
    if not isinstance(depth, int) or depth * size >= _PAGE_BYTES:
        return False
    return is_at_least(product.count * depth * size, _CACHED_BYTES)


def along_depth(product: Product) -> list[Kernel]:
    """Several vectors are first copied, a depth block at a time, so that they lie wide and near."""
    problem, lanes, count, vectors = product.problem, product.lanes, product.count, product.vectors
    builder, dtype = KernelBuilder(problem.node.name), problem.accumulator
    lines, together, chains = _choose_tile(product)
    sets, step = ceil_div(vectors, together), chains * lanes
    share = GROUP // max(problem.depth, 1) if isinstance(problem.depth, int) else 16
    share = product.share(share if vectors == 1 else max(share, _COPIED_SHARE), lines)
    copies = vectors > 1 and share > lines
    steps = min(LONGEST_SUM, _COPY_BYTES // (together * step * dtype.itemsize))
    block = step * (steps if copies else LONGEST_SUM)
    results = product.results(share)
    prefetches = _has_short_lines(product)
    has_tail = problem.depth % step != 0 or results.longest_part % step != 0
    batch = [builder.group(extent) for extent in problem.batch]
    part, part_start, depth = results.open_part(builder)
    first = builder.group(ceil_div(count, share)) * share
    totals = builder.private(dtype, (sets * together, share), "totals")
    sums = builder.private(dtype, (together * lines * chains, lanes), "sums")
    copied = builder.private(dtype, (sets * together, block + step), "vectors")

    def inside(k: Index) -> Mask:
        return below(k, part_start + depth)

    def read(vector: Index, k: Index, mask: Mask) -> Expr:
        # Past the last vector or line, compute that one again: it costs less than a mask.
        own = vector if vectors % together == 0 else minimum(vector, vectors - 1)
        return product.vector(builder, batch, own, k, mask)

    def copy(start: Index, length: Index) -> None:
        with builder.loop(sets * together) as vector:
            with vector_loop(builder, block, lanes, stop=length // lanes * lanes) as k:
                builder.store(copied[vector, k], read(vector, start + k, ()))
            with builder.loop(lanes, VECTOR) as lane:
                k = length // lanes * lanes + lane
                builder.store(copied[vector, k], read(vector, start + k, below(k, length)))

    def accumulate(
        corner: tuple[Index, Index], chain: int, start: Index, k: Index, *, is_masked: bool
    ) -> None:
        top, first_vector = corner
        with builder.loop(lanes, VECTOR) as lane:
            mask = inside(start + k + lane) if is_masked else ()
            elements = []
            for line in range(lines):
                i = top + line if count % lines == 0 else minimum(top + line, count - 1)
                element = product.matrix(builder, batch, i, start + k + lane, mask)
                elements.append(builder.let(element))
            for j in range(together):
                if copies:
                    factor = builder.load(copied[first_vector + j, k + lane])
                else:
                    factor = builder.let(read(first_vector + j, start + k + lane, mask))
                for line, element in enumerate(elements):
                    total = sums[(j * lines + line) * chains + chain, lane]
                    builder.store(total, apply(Op.FMA, element, factor, Load(total)))

    def multiply_tile(tile: Index, first_vector: Index, start: Index, length: Index) -> None:
        corner = first + tile * lines, first_vector
        with builder.loop(sums.shape[0], UNROLL) as line, builder.loop(lanes, VECTOR) as lane:
            builder.store(sums[line, lane], 0)
        with builder.loop(block // step, stop=length // step) as k:
            if prefetches:
                with builder.loop(lines, UNROLL) as line:
                    ahead = corner[0] + lines + line, start + k * step
                    prefetch_reads(builder, lambda scratch: product.matrix(scratch, batch, *ahead))
            for chain in range(chains):
                accumulate(corner, chain, start, k * step + chain * lanes, is_masked=False)
        if has_tail:
            done = length // step * step
            with builder.loop(chains, stop=ceil_div(length - done, lanes)) as k:
                accumulate(corner, 0, start, done + k * lanes, is_masked=True)
        added = sum_of_each_line(builder, sums) if chains == 1 and vectors > 1 else None
        for number in range(together * lines):
            if added:
                value: Expr = Load(added[number // lanes, number % lanes])
            else:
                value = sum_of_lines(builder, sums, range(number * chains, (number + 1) * chains))
            total = totals[first_vector + number // lines, tile * lines + number % lines]
            builder.store(total, Load(total) + value)

    with builder.loop(sets * together) as vector, builder.loop(share) as line:
        builder.store(totals[vector, line], 0)
    blocks = ceil_div(results.longest_part, block)
    with builder.loop(blocks, stop=ceil_div(depth, block)) as number:
        start, length = part_start + number * block, minimum(depth - number * block, block)
        if copies:
            copy(start, length)
        with (
            builder.loop(share // lines, stop=ceil_div(count - first, lines)) as tile,
            builder.loop(sets) as own_set,
        ):
            multiply_tile(tile, own_set * together, start, length)
    return product.finish(builder, results, (batch, part, first), totals)


def along_short_depth(product: Product) -> list[Kernel]:
    """As many lines at a time as there are lanes, so that one vector takes all their totals."""
    problem, lanes, count, vectors = product.problem, product.lanes, product.count, product.vectors
    builder, dtype, depth = KernelBuilder(problem.node.name), problem.accumulator, problem.depth
    assert isinstance(depth, int)
    share = product.share(GROUP // depth, lanes)
    batch = [builder.group(extent) for extent in problem.batch]
    first = builder.group(ceil_div(count, share)) * share
    totals = builder.private(dtype, (vectors, share), "totals")
    sums = builder.private(dtype, (lanes, lanes), "sums")
    padded = ceil_div(depth, lanes) * lanes
    factors = builder.private(dtype, (vectors, padded), "factors")
    each_line = LoopKind.SERIAL if product.is_costly else UNROLL
    with builder.loop(vectors) as vector, vector_loop(builder, padded, lanes) as k:
        builder.store(
            factors[vector, k], product.vector(builder, batch, vector, k, below(k, depth))
        )

    def accumulate(top: Index, vector: Index, start: Index, *, is_masked: bool) -> None:
        with builder.loop(lanes, each_line) as line, builder.loop(lanes, VECTOR) as lane:
            k, total = start + lane, sums[line, lane]
            i = top + line if count % lanes == 0 else minimum(top + line, count - 1)
            element = product.matrix(builder, batch, i, k, below(k, depth) if is_masked else ())
            builder.store(total, apply(Op.FMA, element, Load(factors[vector, k]), Load(total)))

    with (
        builder.loop(share // lanes, stop=ceil_div(count - first, lanes)) as tile,
        builder.loop(vectors) as vector,
    ):
        with builder.loop(lanes, UNROLL) as line, builder.loop(lanes, VECTOR) as lane:
            builder.store(sums[line, lane], 0)
        with builder.loop(depth // lanes) as step:
            accumulate(first + tile * lanes, vector, step * lanes, is_masked=False)
        if depth % lanes:
            accumulate(first + tile * lanes, vector, depth // lanes * lanes, is_masked=True)
        added = sum_of_each_line(builder, sums)
        with builder.loop(lanes, VECTOR) as lane:
            builder.store(totals[vector, tile * lanes + lane], Load(added[0, lane]))
    return product.finish(builder, Results(problem, lanes), (batch, 0, first), totals)
