"""The `sequential` scheduler. It finds out whether a region suits it by writing the kernels."""

import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import (
    Access,
    Buffer,
    Cond,
    Control,
    Graph,
    Kernel,
    Loop,
    Traits,
    Value,
    map_accesses,
    map_statements,
)
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.loops._sequential._kernels import inherited, write_kernels
from treadle.plugins.loops._sequential._limits import RefusalError
from treadle.schedule import Group


@attrs.frozen
class _Written:
    """The kernels of a region on the buffers of some group, or the reason why there are none."""

    buffers: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...] = ()
    refusal: str | None = None


# The planner asks about a region in one group and schedules it in another, with the same bodies.
_written = weakref.WeakKeyDictionary[Graph, dict[Hashable, _Written]]()


@attrs.frozen
class Sequential(Scheduler):
    """A loop or a branch whose trips are small, as one kernel. Independent trips share threads."""

    name: ClassVar[str] = "sequential"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if [type(node) for node in group.graph.nodes] not in ([Loop], [Cond]):
            return "it is not one loop or branch"
        if all(value.type.size == 0 for value in group.graph.outputs):
            return "its results are empty, so no kernel would run to make its checks"
        return _write_once(group, traits).refusal

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        return inherited(group)

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        written = _write_once(group, traits)
        buffers = dict(zip(written.buffers, _buffers(group), strict=True))
        yield [_on_buffers(kernel, buffers) for kernel in written.kernels]


def _buffers(group: Group) -> tuple[Buffer, ...]:
    return (*group.sources.values(), *group.results.values())


def _write_once(group: Group, traits: Traits) -> _Written:
    (node,) = group.graph.nodes
    assert isinstance(node, Control)
    first, *others = node.bodies
    key = (
        traits,
        (node.counter, node.trips, node.tested)
        if isinstance(node, Loop)
        else (*others, *node.binds),
        tuple(map(group.graph.inputs.index, node.inputs)),
        tuple(value.type for value in group.graph.inputs),
        tuple(value.index for value in group.graph.outputs),
    )
    if key not in (known := _written.setdefault(first, {})):
        try:
            known[key] = _Written(_buffers(group), tuple(write_kernels(group, traits)))
        except RefusalError as refusal:
            known[key] = _Written((), refusal=str(refusal))
    return known[key]


def _on_buffers(kernel: Kernel, buffers: Mapping[Buffer, Buffer]) -> Kernel:
    def moved(access: Access) -> Access:
        if access.buffer not in buffers:
            return access
        return Access(buffers[access.buffer], access.indices, access.mask, access.lane)

    body = map_statements(kernel.body, lambda statement: [map_accesses(statement, moved)])
    parameters = tuple(buffers.get(buffer, buffer) for buffer in kernel.parameters)
    return attrs.evolve(kernel, parameters=parameters, body=body)
