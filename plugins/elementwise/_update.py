"""Schedule an update: one loop nest over the written elements, with their producers fused.

The result inherits its base's memory, so the kernel must not read an element of the base that
another of its iterations writes. If it might, a first kernel stores the new values aside.
"""

from collections.abc import Mapping

from treadle.ir import (
    Access,
    Buffer,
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
    at_least,
    below,
    flatten,
    nonnegative,
    reindex,
    simplify_mask,
    sizes_in,
    substitute,
    variables,
)
from treadle.plugins.elementwise._elementwise import fill, rebind
from treadle.plugins.elementwise._nest import each_element
from treadle.schedule import Element, Elements, Group, Provider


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
        if _is_whole(node) and source.shape == result.shape:  # an elementwise kernel, in place
            whole = fill(group, result, node.value, traits)
            return [rebind(kernel, {group.sources[source]: result}) for kernel in whole]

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


def _is_whole(node: Update) -> bool:
    """Whether each element of the value goes to its own place in the base."""
    shape = node.base.shape
    return node.value.shape == shape and flatten(node.indices, shape) == flatten(node.axes, shape)


def _bounds(node: Update) -> list[Index]:
    """That the indices stay inside their axes, where the race checker might not see it.

    An update promises this, but a slice of a symbolic axis hides it in minima and quotients.
    """
    conditions: list[Index] = []
    for index, extent in list(zip(node.indices, node.base.shape, strict=True))[1:]:
        if sizes_in(index) or sizes_in(extent) or any(sizes_in(v.extent) for v in variables(index)):
            conditions += at_least(index, 0) + below(index, extent)
    return conditions


def _write(
    group: Group, node: Update, providers: Mapping[Value, Provider], traits: Traits
) -> Kernel:
    builder, domain = KernelBuilder("update"), group.domain_of((node.value,))
    own = dict(zip(node.axes, domain.dimensions, strict=True))
    target = flatten(node.indices, node.base.shape)
    indices = [substitute(index, own) for index in (target, *_bounds(node))]
    with (
        each_element(builder, group, domain, indices, traits) as at,
        builder.when(simplify_mask(_bounds(node), dict(zip(node.axes, at, strict=True)))),
    ):
        value = Elements(builder, providers).get(node.value, at)
        builder.store(group.results[node.output()][_written(node, at)], value)
    return builder.finish()
