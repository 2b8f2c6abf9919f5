"""Attention on a CPU. Each group takes a band of queries, in the form that suits their number."""

import functools
from collections.abc import Iterator

import attrs

from treadle.ir import (
    Access,
    Buffer,
    Expr,
    Kernel,
    KernelBuilder,
    Load,
    Traits,
    Value,
    ceil_div,
    product,
    unflatten,
    variables,
)
from treadle.pipeline import Choice
from treadle.plugins.attention._few import one_at_a_time
from treadle.plugins.attention._many import Band, side_by_side
from treadle.plugins.attention._problem import Head, Problem
from treadle.schedule import Element, Provider

_BAND = 128  # queries that share a copy of the keys and values, unless that leaves
_ENOUGH_GROUPS = 24  # fewer groups than this
_BLOCKS = (96, 48, 192)  # keys, the best guess first. Each height of a register tile divides them


def cpu_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """A band has `tiles` tiles of `vectors` of queries, and takes `block` keys at a time."""
    lanes, rows = traits.lanes(problem.dtype), problem.rows
    # A tile of 3 by 4 would fill all of 16 registers, and GCC then reloads an operand each time.
    vectors = 3 if traits.vector_registers >= 32 else 2
    span, heads = vectors * lanes, product(problem.batch)
    tiles = max(1, _BAND // span // 2)
    if isinstance(rows, int) and isinstance(heads, int):
        needed = -(-rows // span)
        most = max(1, min(_BAND // span, heads * needed // _ENOUGH_GROUPS))
        tiles = -(-needed // -(-needed // most))  # even bands, which threads can share evenly
    values = {"block": [*_BLOCKS], "tiles": [tiles, 1, 2, 4], "vectors": [vectors, 2, 3, 4]}
    if isinstance(rows, int) and rows <= _few(lanes):
        values = {name: options[:1] for name, options in values.items()}
    return Choice.grid(functools.partial(_kernels, problem, traits), **values)


def _few(lanes: int) -> int:
    """Up to how many queries are better taken one at a time."""
    return max(1, lanes // 4)


def _kernels(problem: Problem, traits: Traits, **values: int) -> list[Kernel]:
    """The kernel, after those that transpose the tables which its heads share."""
    head, rows = Head.of(problem), problem.rows
    band = _band(head, traits, **values)
    few = _few(band.lanes)
    tables = {value: _transposed(problem.group.sources[value]) for value in _tables(problem)}
    moved: dict[Value, Provider] = {v: _Transposed(buffer) for v, (buffer, _) in tables.items()}
    if isinstance(rows, int) and rows <= few:
        tables = {}
    else:
        with head.builder.when((rows - few - 1,)):
            side_by_side(head, band, moved)
    if not isinstance(rows, int) or rows <= few:
        with head.builder.when((few - rows,)):
            one_at_a_time(head, band.top, few, band.lanes)
    return [*(kernel for _, kernel in tables.values()), head.builder.finish()]


def _band(head: Head, traits: Traits, vectors: int, tiles: int, block: int) -> Band:
    lanes = traits.lanes(head.problem.dtype)
    queries = tiles * vectors * lanes
    top = head.builder.group(ceil_div(head.problem.rows, queries)) * queries
    return Band(top, tiles, vectors, lanes, traits.vector_registers * 3 // 4 // vectors, block)


def _tables(problem: Problem) -> list[Value]:
    """Inputs of the score with a row for each query, which several heads read."""
    if not (extras := problem.node.extras):
        return []
    domain, scores = problem.group.domain_of(extras), extras[0].type.size
    row, position = domain.dimensions[-2:]
    found = (
        element.value
        for element in domain.elements
        if element.value in problem.group.sources
        and len(indices := element.indices) > 1
        and row in variables(indices[-2])
        and position in variables(indices[-1])
        and (element.value.type.size != scores or element.value in problem.group.fixed)
    )
    return list(dict.fromkeys(found))


@attrs.frozen
class _Transposed:
    buffer: Buffer

    def __call__(self, element: Element) -> Expr:
        *outer, row, column = element.indices
        return Load(Access(self.buffer, (*outer, column, row), element.mask))


def _transposed(source: Buffer) -> tuple[Buffer, Kernel]:
    *outer, rows, columns = source.shape
    builder = KernelBuilder("transpose")
    target = builder.output(source.dtype, (*outer, columns, rows), "transposed")
    at, first = (
        unflatten(builder.group(product(outer)), outer),
        builder.group(ceil_div(columns, 16)),
    )
    with builder.loop(rows) as row, builder.loop(16, stop=columns - first * 16) as step:
        builder.store(
            target[*at, first * 16 + step, row], Load(source[*at, row, first * 16 + step])
        )
    return target, builder.finish()
