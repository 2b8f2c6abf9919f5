"""A kernel for each pass, with a thread for each butterfly."""

from treadle.ir import (
    Buffer,
    Index,
    Kernel,
    KernelBuilder,
    Traits,
    below,
    ceil_div,
    flatten,
    product,
    tile_size,
    unflatten,
)
from treadle.plugins.matmul._fourier._butterflies import Point
from treadle.plugins.matmul._fourier._passes import Pass, Points
from treadle.plugins.matmul._fourier._problem import Problem

_THREADS = 128


def gpu_kernels(problem: Problem, traits: Traits) -> list[Kernel]:
    node, columns = problem.node, problem.columns
    shape = (2, product(columns[: node.axis]), node.length, product(columns[node.axis :]))
    between = [Buffer(node.real.dtype, shape, label="points") for _ in problem.passes[1:]]
    steps = zip(problem.passes, [None, *between], [*between, None], strict=True)
    return [_kernel(problem, *step, traits) for step in steps]


def _kernel(
    problem: Problem, one: Pass, source: Buffer | None, target: Buffer | None, traits: Traits
) -> Kernel:
    """The first pass has no `source` and reads the signal, and the last has no `target`."""
    builder, axis = KernelBuilder("fourier"), problem.node.axis
    before, after = problem.columns[:axis], problem.columns[axis:]
    butterflies = (product(before), one.blocks, one.span, product(after))
    count = product(butterflies)
    threads = tile_size(count, min(_THREADS, traits.max_threads))
    number = builder.group(ceil_div(count, threads)) * threads + builder.thread(threads)
    outer, block, offset, inner = unflatten(number, butterflies)
    column = (*unflatten(outer, before), *unflatten(inner, after))

    def position(point: Index) -> Index:
        return one.position(block, point, offset)

    def stored(buffer: Buffer) -> Points:
        return Points(builder, lambda point, part: buffer[part, outer, position(point), inner])

    def read_signal(point: Index) -> Point:
        radices = tuple(later.radix for later in problem.passes)
        digits = (point, *unflatten(block, radices[:0:-1])[::-1])
        return problem.read(builder, column, flatten(digits, radices))

    def write_results(point: Index, value: Point) -> None:
        problem.write(builder, column, position(point), lambda _, part, __: value[part])

    with builder.when(below(number, count)):
        read = stored(source).read if source else read_signal
        one.butterfly(builder, read, stored(target).write if target else write_results, offset)
    return builder.finish()
