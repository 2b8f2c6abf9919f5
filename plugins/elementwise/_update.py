"""Choose how to carry out an update, with the producers of its value fused. There are four ways.

*In place*: the result inherits its base's memory, and one loop nest stores the written elements.
No iteration may then read an element of the base that another writes.

*Into another buffer*: a stencil such as `u[1:-1] = u[2:] + u[:-2]` reads just such elements. One
kernel computes the interior of a new array and copies its border, and a loop swaps the two arrays.

*By way of a copy*: any other update that reads its base first stores the new values aside.

*In a chain*: several small updates of one array, such as boundary conditions, are one kernel.
"""

import itertools
from collections.abc import Iterable, Sequence

from treadle.ir import (
    Access,
    Buffer,
    Expr,
    Graph,
    Kernel,
    KernelBuilder,
    Load,
    Map,
    Scatter,
    Traits,
    Update,
    Value,
    Var,
    View,
    at_least,
    below,
    flatten,
    nonnegative,
    reindex,
    simplify_mask,
    stride,
    variables,
)
from treadle.plugins.elementwise._elementwise import fill, rebind
from treadle.plugins.elementwise._nest import THREADED, Nest
from treadle.plugins.elementwise._update_loops import UpdateLoops, interior_corner, written
from treadle.schedule import Element, Group, Provider

_FEW = 16  # elements. More are small only if they are at most a quarter of their array.
_LONGEST_CHAIN = 16  # fusion tests a chain again for each update that it adds


def inherited_input(group: Group, node: Update | Scatter) -> Value | None:
    """The input of the group whose memory the node's result takes."""
    source = _storage(group, node.base)
    if source not in group.sources:
        return None
    if isinstance(node, Update) and len(group.opaque) == 1 and interior_corner(node) is not None:
        return source if _is_safe_in_place(group, node, source) else None
    return source


def _storage(group: Group, value: Value) -> Value:
    """The value that this one only reshapes."""
    while value not in group.sources and isinstance(value.node, View) and value.node.is_reshape:
        value = value.node.source
    return value


def reads(group: Group, value: Value, source: Value | None) -> bool:
    """Whether computing the value takes an input of the group."""
    nodes = Graph(group.graph.inputs, (value,)).nodes
    return value is source or any(source in node.inputs for node in nodes)


def chain_refusal(group: Group, updates: Sequence[Update]) -> str | None:
    """Why one thread cannot carry out these updates in place, one after the other."""
    if any(later.base.node is not earlier for earlier, later in itertools.pairwise(updates)):
        return "its updates are not of one array"
    if len(updates) > _LONGEST_CHAIN or not all(map(_is_small, updates)):
        return "its updates are too many or too large for one thread"
    versions = [_storage(group, node.base) for node in updates]
    for number, node in enumerate(updates):
        cone = Graph((*group.graph.inputs, *versions), (node.value,))
        read = {node.value, *(value for part in cone.nodes for value in part.inputs)}
        is_unsafe = versions[number] in read and not _is_safe_in_place(
            group, node, versions[number]
        )
        if is_unsafe or not read.isdisjoint(versions[:number]):
            return "one of its updates reads elements that have been overwritten"
    return None


def _is_small(node: Update) -> bool:
    """A row or a column of a larger array counts as small, whatever its length."""
    if isinstance(size := node.value.type.size, int):
        is_part = size <= _FEW or nonnegative(node.base.type.size - 4 * size)
        return 0 < size <= THREADED // 2 and (is_part or not isinstance(node.base.type.size, int))
    return sum(extent != 1 for extent in node.value.shape) == 1 < len(node.base.shape)


def update_kernels(group: Group, nodes: Sequence[Update], traits: Traits) -> list[Kernel]:
    """The kernels of one update, or of a chain."""
    first, result = nodes[0], group.results[nodes[-1].output()]
    source, is_alone = inherited_input(group, first), len(nodes) == 1
    providers: dict[Value, Provider] = {**group.sources}
    builder, kernels = KernelBuilder("update"), []
    if source is None:
        corner = interior_corner(first) if is_alone else None
        if corner is not None and not _computes(group, first.base):
            nest = Nest(builder, group, traits, may_repeat=True)
            UpdateLoops(nest, first, providers, result).with_border(corner)
            return [builder.finish()]
        kernels += fill(group, result, first.base, traits)
    elif not _is_safe_in_place(group, first, source):
        aside = providers[first.value] = Buffer(first.value.dtype, first.value.shape, label="aside")
        kernels += fill(group, aside, first.value, traits)
        source = None
    elif is_alone and is_whole(first) and source.shape == result.shape:
        whole = fill(group, result, first.value, traits, may_repeat=False)  # in place
        return [rebind(kernel, {group.sources[source]: result}) for kernel in whole]
    if first.value.type.size == 0:
        return kernels
    for node in nodes:
        if source:
            providers[source] = reading(result, source)
        may_repeat = not source or not any(_own_reads(group, node, source))
        in_vectors = is_alone or not _is_column(node)  # for which they would only make more code
        nest = Nest(builder, group, traits, may_repeat, in_vectors, in_groups=is_alone)
        UpdateLoops(nest, node, providers, result).written_part()
        source = node.output()
    return [*kernels, builder.finish()]


def _is_column(node: Update) -> bool:
    moving = [axis for axis in node.axes if axis.extent != 1]
    return len(moving) == 1 and stride(flatten(node.indices, node.base.shape), moving[0]) != 1


def _computes(group: Group, value: Value) -> bool:
    return any(isinstance(node, Map) for node in Graph(group.graph.inputs, (value,)).nodes)


def reading(result: Buffer, source: Value) -> Provider:
    def load(element: Element) -> Expr:
        at = reindex(element.indices, source.shape, result.shape)
        mask = element.mask
        for index, extent in list(zip(at, result.shape, strict=True))[1:]:
            if not variables(index):  # the race checker cannot know that `n - 2` is in its row
                mask += at_least(index, 0) + below(index, extent)
        return Load(Access(result, at, simplify_mask(mask)))

    return load


def _own_reads(group: Group, node: Update, source: Value) -> Iterable[bool]:
    """For each read of the base that may meet a write: whether it is of its iteration's element."""
    domain, shape = group.domain_of((node.value,)), node.base.shape
    own = written(node, [var + 0 for var in domain.dimensions])
    others = written(node, [Var(var.extent) + 0 for var in domain.dimensions])
    for element in domain.elements:
        if element.value is source:
            at = reindex(element.indices, source.shape, shape)
            gaps = (read - write for read, write in zip(at, others, strict=True))
            if any(variables(index).difference(domain.dimensions) for index in at):
                yield False  # the data decides it
            elif not any(nonnegative(gap - 1) or nonnegative(-gap - 1) for gap in gaps):
                yield flatten(at, shape) == flatten(own, shape)


def _is_safe_in_place(group: Group, node: Update, source: Value) -> bool:
    """Whether each iteration reads only its own element of the base, or ones that none writes."""
    return node.value.type.size == 1 or all(_own_reads(group, node, source))


def is_whole(node: Update) -> bool:
    """Whether each element of the value goes to its own place in the base."""
    shape = node.base.shape
    return node.value.shape == shape and flatten(node.indices, shape) == flatten(node.axes, shape)
