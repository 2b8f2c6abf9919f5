"""A matrix times a few vectors, with a line of the matrix in each lane."""

from treadle.ir import (
    Expr,
    Index,
    Kernel,
    KernelBuilder,
    Literal,
    Load,
    Op,
    apply,
    ceil_div,
    minimum,
    tile_size,
)
from treadle.plugins.matmul._results import depth_parts
from treadle.plugins.matmul._vector._product import GROUP, LINES, LONGEST_SUM, MOST_LINES, Product
from treadle.schedule import vector_loop


def unrolled(product: Product) -> list[Kernel]:
    """For one vector of a tiny depth."""
    problem, count, depth = product.problem, product.count, product.problem.depth
    assert isinstance(depth, int)
    builder, lanes = KernelBuilder(problem.node.name), tile_size(count, product.lanes)
    share = product.share(GROUP // LINES, lanes)
    batch = [builder.group(extent) for extent in problem.batch]
    first = builder.group(ceil_div(count, share)) * share
    factors = [builder.let(product.vector(builder, batch, 0, k)) for k in range(depth)]
    with vector_loop(builder, share, lanes, stop=count - first) as i:
        total: Expr = Literal(0, problem.accumulator)
        for k, factor in enumerate(factors):
            total = apply(Op.FMA, product.matrix(builder, batch, first + i, k), factor, total)
        problem.finish(builder, batch, *product.place(first + i, 0), total)
    return [builder.finish()]


def along_results(product: Product) -> list[Kernel]:
    """For a matrix whose lines are neighbours in memory."""
    problem, count, vectors = product.problem, product.count, product.vectors
    builder, dtype = KernelBuilder(problem.node.name), problem.accumulator
    lanes, steps = tile_size(count, product.lanes), 1 if product.is_costly else LINES
    # Wide strips, since the processor fetches ahead only along one step of the depth. Threads take
    # parts of the depth if it is long enough, and narrower strips if not.
    wanted = 256
    if isinstance(count, int):
        strips = max(ceil_div(count * vectors, MOST_LINES), 4 // depth_parts(problem, 1))
        wanted = max(ceil_div(count, max(strips, 1)), 64)
    width = product.share(wanted, lanes)
    results = product.results(width)
    batch = [builder.group(extent) for extent in problem.batch]
    part, part_start, depth = results.open_part(builder)
    first = builder.group(ceil_div(count, width)) * width
    totals, sums = (builder.private(dtype, (vectors, width), label) for label in ("totals", "sums"))

    def accumulate(start: Index, steps: int) -> None:
        places = [start + step for step in range(steps)]
        factors = [
            [builder.let(product.vector(builder, batch, vector, k)) for k in places]
            for vector in range(vectors)
        ]
        with vector_loop(builder, width, lanes, stop=count - first) as i:
            elements = [builder.let(product.matrix(builder, batch, first + i, k)) for k in places]
            for vector in range(vectors):
                # From zero, so that a narrow strip does not wait for the step before.
                total: Expr = Literal(0, dtype)
                for element, factor in zip(elements, factors[vector], strict=True):
                    total = apply(Op.FMA, element, factor, total)
                builder.store(sums[vector, i], Load(sums[vector, i]) + total)

    with builder.loop(vectors) as vector, vector_loop(builder, width, lanes) as i:
        builder.store(totals[vector, i], 0)
    blocks = ceil_div(results.longest_part, LONGEST_SUM)
    with builder.loop(blocks, stop=ceil_div(depth, LONGEST_SUM)) as number:
        start = part_start + number * LONGEST_SUM
        length = minimum(depth - number * LONGEST_SUM, LONGEST_SUM)
        with builder.loop(vectors) as vector, vector_loop(builder, width, lanes) as i:
            builder.store(sums[vector, i], 0)
        with builder.loop(LONGEST_SUM // steps, stop=length // steps) as k:
            accumulate(start + k * steps, steps)
        if problem.depth % steps != 0:
            with builder.loop(steps - 1, stop=length % steps) as k:
                accumulate(start + length // steps * steps + k, 1)
        with builder.loop(vectors) as vector, vector_loop(builder, width, lanes) as i:
            builder.store(totals[vector, i], Load(totals[vector, i]) + Load(sums[vector, i]))
    return product.finish(builder, results, (batch, part, first), totals)
