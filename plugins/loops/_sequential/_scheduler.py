"""The `sequential` scheduler. It finds out whether a region suits it by writing the kernel."""

import weakref
from collections.abc import Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import (
    CheckIndex,
    Cond,
    DeviceClass,
    Expr,
    Kernel,
    Loop,
    Traits,
    Value,
    kernel_bound,
    nested_nodes,
    sizes_in,
    statements,
    terms,
    variables,
)
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._limits import Limits, RefusalError, is_loose
from treadle.plugins.loops._sequential._regions import Body, copy, move, read_scalar, write_loop
from treadle.plugins.loops._sequential._steps import is_scalar
from treadle.schedule import Group

_MOST_NODES = 4000  # a C compiler's time grows faster than the length of a function
_MOST_ARRAYS = 100  # OpenCL promises room for 128 pointers

_written = weakref.WeakKeyDictionary[Group, tuple[Traits, Kernel]]()


@attrs.frozen
class Sequential(Scheduler):
    """A loop or a branch whose trips are small, as one kernel of one thread."""

    name: ClassVar[str] = "sequential"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if [type(node) for node in group.graph.nodes] not in ([Loop], [Cond]):
            return "it is not one loop or branch"
        if all(value.type.size == 0 for value in group.graph.outputs):
            return "its results are empty, so no kernel would run to make its checks"
        try:
            _kernel(group, traits)
        except RefusalError as refusal:
            return str(refusal)
        return None

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        return _inherited(group)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        yield [_kernel(group, traits)]


def _inherited(group: Group) -> dict[Value, Value]:
    """A carried array stays in its memory, unless the loop also takes it as another operand."""
    (node,) = group.graph.nodes
    if not isinstance(node, Loop):
        return {}
    return {
        result: start
        for result, start in zip(node.outputs, node.operands, strict=False)
        if result in group.results and node.operands.count(start) == 1 and not is_scalar(result)
    }


def _kernel(group: Group, traits: Traits) -> Kernel:
    if group not in _written or _written[group][0] != traits:
        _written[group] = traits, _write(group, traits)
    return _written[group][1]


def _write(group: Group, traits: Traits) -> Kernel:
    (node,) = group.graph.nodes
    if sum(1 for _ in nested_nodes(group.graph)) > _MOST_NODES:
        raise RefusalError("it has too many ops for one kernel")
    code = Code(traits, Limits(traits.device_class is DeviceClass.GPU, isinstance(node, Loop)))
    homes: dict[Value, Home] = {}
    for value, buffer in group.sources.items():
        place = Place(buffer, buffer.shape)
        homes[value] = read_scalar(code, place, value.type) if is_scalar(value) else place
    targets = {value: Place(buffer, buffer.shape) for value, buffer in group.results.items()}
    if isinstance(node, Loop):
        results = _write_loop(code, group, node, homes, targets)
    else:
        wishes = [targets[value] for value in group.graph.outputs]
        body = Body(code, group.graph, [*homes.values()], group.results.values(), wishes)
        results = dict(zip(group.graph.outputs, body.write(), strict=True))
    move(code, [v.type for v in targets], [results[v] for v in targets], [*targets.values()])
    extents = (extent for value in group.graph.inputs for extent in value.shape)
    code.limits.check_total(code.steps, frozenset().union(*map(sizes_in, extents)))
    kernel = code.builder.finish()
    _check_kernel(kernel)
    return kernel


def _write_loop(
    code: Code,
    group: Group,
    node: Loop,
    homes: Mapping[Value, Home],
    targets: Mapping[Value, Place],
) -> dict[Value, Home]:
    """Each carried array lives in the buffer of its result."""
    if node.binds:
        raise RefusalError("a value that it carries changes its shape")
    state: dict[Value, Home] = {}
    inherited = _inherited(group)
    for result, start in zip(node.outputs, node.operands, strict=False):
        if isinstance(home := homes[start], Expr):
            state[result] = code.variable(home)
            continue
        place = state[result] = targets.get(result) or code.allocate(result.dtype, result.shape)
        if result not in inherited:
            copy(code, result.type, home, place, once=True)
    write_loop(code, node, [*state.values()], [homes[v] for v in node.operands[len(state) :]])
    return state


def _check_kernel(kernel: Kernel) -> None:
    if len(kernel.parameters) > _MOST_ARRAYS:
        raise RefusalError("it uses too many arrays for one kernel")
    for statement in statements(kernel.body):
        if isinstance(statement, CheckIndex) and variables(statement.var.extent):
            raise RefusalError("the data indexes an axis whose length changes from trip to trip")
    bound = terms(kernel_bound(kernel))
    if sum(c for _, c in bound) >= 2**62 or any(atoms and is_loose(c) for atoms, c in bound):
        raise RefusalError("an index with no known limit could overflow in its offsets")
