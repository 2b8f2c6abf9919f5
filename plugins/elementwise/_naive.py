"""The scheduler of last resort."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

import attrs

from treadle.ir import Constant, DeviceClass, Iota, Traits, Update, Value, View
from treadle.pipeline import Candidate, Scheduler
from treadle.plugins.elementwise._scatter import OrderedScatter
from treadle.schedule import Bind, Group, Merge, Reorder, Schedule, Split


def _is_update(group: Group) -> bool:
    node = group.opaque[0]
    return isinstance(node, Update) and group.graph.outputs == node.outputs


@attrs.frozen
class Naive(Scheduler):
    """Any single primitive op, one result to a thread, with plain loops."""

    name: ClassVar[str] = "naive"

    def refusal(self, group: Group, traits: Traits) -> str | None:
        if group.opaque and not _is_update(group):
            return f"it holds a {group.opaque[0].name}"
        computing = [n for n in group.graph.nodes if not isinstance(n, View | Iota | Constant)]
        return "it holds more than one op" if len(computing) > 1 else None

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        return OrderedScatter().inherits(group) if group.opaque else {}

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        if group.opaque:
            yield from OrderedScatter().candidates(group, traits)
            return
        schedule = Schedule(group, "naive")
        for domain in group.domains:
            stage = domain.name
            schedule.apply(
                Merge(stage, domain.kept, "item"),
                Split(stage, "item", min(64, traits.max_threads), "block", "thread"),
                Reorder(stage, ["block", "thread", *domain.reduced]),
                Bind(stage, "block", "group"),
            )
            if traits.device_class is DeviceClass.GPU:
                schedule.apply(Bind(stage, "thread", "thread.x"))
        yield schedule
