"""Attention on a CPU. Each group takes a block of queries, in the form that suits their number."""

import functools
from collections.abc import Iterator

from treadle.ir import (
    Access,
    Buffer,
    Expr,
    Kernel,
    KernelBuilder,
    Load,
    Traits,
    Value,
    at_least,
    at_most,
    ceil_div,
    product,
    unflatten,
    variables,
)
from treadle.pipeline import Choice
from treadle.plugins.attention._decode import decode
from treadle.plugins.attention._prefill import Blocking, prefill
from treadle.plugins.attention._problem import Head, Problem
from treadle.schedule import Element, Provider

_QUERY_BLOCK = 128  # a larger one copies the keys and values less often, and leaves fewer groups
_ENOUGH_GROUPS = 24  # fewer would balance badly, so query blocks are then smaller
_PLENTY_OF_GROUPS = 32  # with more, query blocks grow instead
_MOST_HELD = 1 << 16  # elements of a block's queries and results: half a second-level cache
_KEY_BLOCKS = (96, 48, 192)  # the best guess first. Each height of a micro-tile divides them
_STRIP = 16  # columns that a group transposes: a cache line of float32


def cpu_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """A query block has `tiles` tiles of `vectors` of queries, and a key block has `block` keys."""
    lanes, seqlen_q = traits.lanes(problem.dtype), problem.seqlen_q
    # A tile of 3 by 4 would fill all of 16 registers, and GCC then reloads an operand each time.
    vectors = 3 if traits.vector_registers >= 32 else 2
    width, heads = vectors * lanes, product(problem.batch)
    tiles = [max(1, _QUERY_BLOCK // width // 2)]
    if isinstance(seqlen_q, int) and isinstance(heads, int):
        needed = ceil_div(seqlen_q, width)
        usual = max(1, min(_QUERY_BLOCK // width, heads * needed // _ENOUGH_GROUPS))
        fitting = _MOST_HELD // (problem.head_dim + problem.value_dim) // width
        long = max(usual, min(fitting, heads * needed // _PLENTY_OF_GROUPS))
        # Blocks of one size, which threads can share evenly.
        tiles = [ceil_div(needed, ceil_div(needed, most)) for most in (long, usual)]
    values = {"block": [*_KEY_BLOCKS], "tiles": [*tiles, 1, 2, 4], "vectors": [vectors, 2, 3, 4]}
    if isinstance(seqlen_q, int) and seqlen_q <= _few(lanes):
        values = {name: options[:1] for name, options in values.items()}
    return Choice.grid(functools.partial(_kernels, problem, traits), **values)


def _few(lanes: int) -> int:
    """Up to how many queries are better taken one at a time."""
    return max(1, lanes // 4)


def _kernels(
    problem: Problem, traits: Traits, block: int, tiles: int, vectors: int
) -> list[Kernel]:
    """The kernel, after those that transpose the tables which its heads share."""
    head, seqlen_q, lanes = Head.of(problem), problem.seqlen_q, traits.lanes(problem.dtype)
    query_block, few = tiles * vectors * lanes, _few(lanes)
    top = head.builder.group(ceil_div(seqlen_q, query_block)) * query_block
    tables = {}
    if not isinstance(seqlen_q, int) or seqlen_q > few:
        tables = {value: _transposed(problem.group.sources[value]) for value in _tables(problem)}
        readers = {value: read for value, (read, _) in tables.items()}
        height = traits.vector_registers * 3 // 4 // vectors
        with head.builder.when(at_least(seqlen_q, few + 1)):
            prefill(head, Blocking(top, tiles, vectors, lanes, height, block), readers)
    if not isinstance(seqlen_q, int) or seqlen_q <= few:
        with head.builder.when(at_most(seqlen_q, few)):
            decode(head, top, few, lanes)
    return [*(kernel for _, kernel in tables.values()), head.builder.finish()]


def _tables(problem: Problem) -> list[Value]:
    """Inputs of the score with a row for each query, which several heads read."""
    if not (extras := problem.node.extras):
        return []
    domain, scores = problem.group.domain_of(extras), extras[0].type.size
    row, position = domain.dimensions[-2:]
    found = (
        value
        for value, indices, _ in domain.elements
        if value in problem.group.sources
        and len(indices) > 1
        and row in variables(indices[-2])
        and position in variables(indices[-1])
        and (value.type.size != scores or value in problem.group.fixed)
    )
    return list(dict.fromkeys(found))


def _transposed(source: Buffer) -> tuple[Provider, Kernel]:
    """How to read a table from its transposed copy, and the kernel that makes the copy."""
    *outer, rows, columns = source.shape
    builder = KernelBuilder("transpose")
    target = builder.output(source.dtype, (*outer, columns, rows), "transposed")
    at = unflatten(builder.group(product(outer)), outer)
    first = builder.group(ceil_div(columns, _STRIP)) * _STRIP
    with builder.loop(rows) as row, builder.loop(_STRIP, stop=columns - first) as step:
        builder.store(target[*at, first + step, row], Load(source[*at, row, first + step]))

    def read(element: Element) -> Expr:
        *outer, row, column = element.indices
        return Load(Access(target, (*outer, column, row), element.mask))

    return read, builder.finish()
