"""Schedule an update: one loop nest over the written elements, with their producers fused.

The result inherits its base's memory, so the kernel must not read an element of the base that
another of its iterations writes. If it might, a first kernel stores the new values aside.
"""

from collections.abc import Mapping

from treadle.ir import (
    Access,
    Buffer,
    DeviceClass,
    Expr,
    Graph,
    Index,
    Kernel,
    KernelBuilder,
    Load,
    Scatter,
    Traits,
    Update,
    Value,
    Var,
    View,
    below,
    ceil_div,
    flatten,
    nonnegative,
    reindex,
    substitute,
    tile_size,
    variables,
)
from treadle.plugins.elementwise._elementwise import fill
from treadle.schedule import Element, Elements, Group, Provider, vector_loop

_CHUNK = 8192  # elements in a CPU group, to repay claiming it
_THREADS = 256


def inherited_input(group: Group, node: Update | Scatter) -> Value | None:
    """The input of the group that is the node's base, perhaps in another shape."""
    value = node.base
    while value not in group.sources:
        if not (isinstance(value.node, View) and value.node.is_reshape):
            return None
        value = value.node.source
    return value


def reads(group: Group, value: Value, source: Value | None) -> bool:
    """Whether computing the value takes an input of the group."""
    nodes = Graph(group.graph.inputs, (value,)).nodes
    return value is source or any(source in node.inputs for node in nodes)


def update_kernels(group: Group, node: Update, traits: Traits) -> list[Kernel]:
    result, source = group.results[node.output()], inherited_input(group, node)
    providers: dict[Value, Provider] = {**group.sources}
    kernels = []
    if source is None:
        kernels += fill(group, result, node.base, traits)
    elif _is_safe_in_place(group, node, source):

        def from_result(element: Element) -> Expr:
            at = reindex(element.indices, source.shape, result.shape)
            return Load(Access(result, at, element.mask))

        providers[source] = from_result
    else:
        aside = providers[node.value] = Buffer(node.value.dtype, node.value.shape, label="aside")
        kernels += fill(group, aside, node.value, traits)
    if node.value.type.size != 0:
        kernels.append(_write(group, node, providers, traits))
    return kernels


def _written(node: Update, at: tuple[Index, ...]) -> tuple[Index, ...]:
    values = dict(zip(node.axes, at, strict=True))
    return tuple(substitute(index, values) for index in node.indices)


def _is_safe_in_place(group: Group, node: Update, source: Value) -> bool:
    """Whether each iteration reads only its own element of the base, or ones that none writes."""
    domain = group.domain_of((node.value,))
    own = _written(node, tuple(var + 0 for var in domain.dimensions))
    others = _written(node, tuple(Var(var.extent) + 0 for var in domain.dimensions))
    for element in domain.elements:
        if element.value is source:
            at = reindex(element.indices, source.shape, node.base.shape)
            if any(variables(index).difference(domain.dimensions) for index in at):
                return False  # the data decides it
            gaps = (read - written for read, written in zip(at, others, strict=True))
            is_apart = any(nonnegative(gap - 1) or nonnegative(-gap - 1) for gap in gaps)
            if flatten(at, node.base.shape) != flatten(own, node.base.shape) and not is_apart:
                return False
    return True


def _write(
    group: Group, node: Update, providers: Mapping[Value, Provider], traits: Traits
) -> Kernel:
    """Each axis keeps a variable of its own, so that the indices need no division."""
    builder, shape = KernelBuilder("update"), node.value.shape
    *leading, rows, columns = (1, 1, *(extent for extent in shape if extent != 1))
    planes = [builder.group(extent) for extent in leading]

    def store(row: Index, column: Index) -> None:
        moving = [*planes, row, column][2:]
        at = tuple(0 if extent == 1 else moving.pop(0) for extent in shape)
        value = Elements(builder, providers).get(node.value, at)
        builder.store(group.results[node.output()][_written(node, at)], value)

    if traits.device_class is DeviceClass.GPU:
        most = min(_THREADS, traits.max_threads)
        across = tile_size(columns, most)
        down = tile_size(rows, most // across)
        row = builder.group(ceil_div(rows, down)) * down + builder.thread(down)
        column = builder.group(ceil_div(columns, across)) * across + builder.thread(across)
        with builder.when(below(row, rows) + below(column, columns)):
            store(row, column)
        return builder.finish()
    width = tile_size(columns, _CHUNK)
    height = tile_size(rows, _CHUNK // width if isinstance(columns, int) else 8)
    top = builder.group(ceil_div(rows, height)) * height
    left = builder.group(ceil_div(columns, width)) * width
    lanes = tile_size(width, group.lanes(traits))
    with (
        builder.loop(height, stop=rows - top) as i,
        builder.when(below(top + i, rows)),
        vector_loop(builder, width, lanes, stop=columns - left) as j,
    ):
        store(top + i, left + j)
    return builder.finish()
