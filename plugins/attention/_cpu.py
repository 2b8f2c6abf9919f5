"""Attention on a CPU. Each group takes a tile of queries, in the form that suits their number."""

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
from treadle.plugins.attention._few import one_at_a_time
from treadle.plugins.attention._many import side_by_side
from treadle.plugins.attention._problem import Head, Problem
from treadle.schedule import Element, Provider

_VECTORS = 3  # of queries in a tile


def cpu_kernels(problem: Problem, traits: Traits) -> list[Kernel]:
    """The kernel, after those that transpose the tables which its heads share."""
    head, lanes, rows = Head.of(problem), traits.lanes(problem.dtype), problem.rows
    tile, height = _VECTORS * lanes, traits.vector_registers * 3 // 4 // _VECTORS
    top = head.builder.group(ceil_div(rows, tile)) * tile

    # Form 0 is for a few queries, and form n fills n vectors. Each serves up to its limit.
    limits = [max(1, lanes // 4), *(lanes * n for n in range(1, _VECTORS + 1))]
    forms = list(range(len(limits)))
    if isinstance(rows, int):
        counts = {min(rows, tile), (rows - 1) % tile + 1}
        forms = sorted({next(k for k in forms if count <= limits[k]) for count in counts})
    tables = {value: _transposed(problem.group.sources[value]) for value in _tables(problem)}
    moved: dict[Value, Provider] = {v: _Transposed(buffer) for v, (buffer, _) in tables.items()}
    for smaller, form in zip([None, *forms], forms, strict=False):
        above = () if smaller is None else (rows - top - limits[smaller] - 1,)
        with head.builder.when(above + (limits[form] - rows + top,) * (form != forms[-1])):
            if form:
                side_by_side(head, top, form, lanes, height, moved)
            else:
                one_at_a_time(head, top, limits[0], lanes)
    return [*(kernel for _, kernel in tables.values() if forms != [0]), head.builder.finish()]


def _tables(problem: Problem) -> list[Value]:
    """Inputs of the score with a row for each query, which several heads read."""
    if not (extras := problem.node.extras):
        return []
    domain, scores = problem.group.domain(extras), extras[0].type.size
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
