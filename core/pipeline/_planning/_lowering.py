"""Turn the nodes of a graph into the steps of a plan, and its regions into a tree of them.

Each value has a slot. An update takes its base's slot if that has no reader left, and a loop or a
branch hands its results on by swapping slots. So neither copies an array that is no longer needed.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence

import attrs

from treadle.ir import (
    BindSize,
    Branch,
    Composite,
    Cond,
    Constant,
    Control,
    Fused,
    Graph,
    HostCall,
    Iota,
    Lifetime,
    Loop,
    Node,
    ReadSize,
    Repeat,
    SetSizes,
    Stage,
    Swap,
    Value,
    View,
    fixed_values,
    sizes_in,
)
from treadle.ir._graphs._control import FLAG, differing_extents
from treadle.ir._graphs._host_call import holds_host_call
from treadle.ir._graphs._overwriting import overwritten, storage_of
from treadle.pipeline._extensions import Context
from treadle.pipeline._planning._builder import Invariants, PlanBuilder, nbytes_of
from treadle.pipeline._planning._order import (
    readers_first,
    updates_between,
)
from treadle.pipeline._registry import foreign_op
from treadle.pipeline._runner import blaming
from treadle.schedule import Group


def decompose_unaccepted(graph: Graph, context: Context) -> Graph:
    """Replace each composite op that no scheduler accepts by its definition.

    A group that holds a host call is opened too, since no kernel can contain one.
    """

    def decompose(node: Node) -> Sequence[Value] | None:
        if isinstance(node, Fused) and holds_host_call(node):
            return node.body.rewrite(decompose, node.operands).outputs
        if not isinstance(node, Composite) or isinstance(node, Fused):
            return None
        alone = Graph.of(node)
        if context.scheduler_for(Group(alone)):
            return None
        entry = foreign_op(node)
        with blaming("op", entry) if entry else contextlib.nullcontext():
            parts = tuple(node.decompose())
        return Graph(alone.inputs, parts).rewrite(decompose).outputs

    return graph.rewrite(decompose)


def is_scheduled_whole(node: Control, context: Context) -> bool:
    """A scheduler may make one kernel of a region, if its results' shapes are known."""
    return not node.binds and bool(context.scheduler_for(Group(Graph.of(node))))


def _only_fills(node: Node) -> bool:
    parts = node.body.nodes if isinstance(node, Fused) else (node,)
    return all(isinstance(part, Constant | View | Iota) for part in parts)


@attrs.define
class Lowering:
    """`report` hears how many nodes are done, out of those that have been met."""

    builder: PlanBuilder
    report: Callable[[int, int], None]
    _done: int = 0
    _met: int = 0

    def graph(self, graph: Graph, slots: Sequence[int], written: Sequence[int] = ()) -> list[int]:
        """Add a graph's steps, given its inputs' slots, and give those of its outputs.

        Each output counts as a read that is still to come, until the caller releases it. The
        updates that make the last outputs may take the slots of the inputs in `written`. If there
        are regions, any node may.
        """
        builder = self.builder
        graph = decompose_unaccepted(graph, builder.runner.context)
        outer_sizes, builder.sizes = builder.sizes, graph.sizes
        fixed, homes = fixed_values(graph), dict[Value, int]()
        reads = collections.Counter(value for node in graph.nodes for value in node.inputs)
        reads.update(graph.outputs)

        def settle(values: Sequence[Value], slots: Sequence[int]) -> None:
            for value, slot in zip(values, slots, strict=True):
                homes[value] = slot
                builder.reads_left[slot] += reads[value]

        finals = graph.outputs[len(graph.outputs) - len(written) :]
        lent = {
            node: [slots[position]]
            for position, final in zip(written, finals, strict=True)
            for node in updates_between(graph.inputs[position], final)
        }
        lent_to_all = builder.lent  # a body may overwrite what its region may
        if written and any(isinstance(node, Control) for node in graph.nodes):
            lent, lent_to_all = {}, [slots[position] for position in written]
        # Filling an array costs less than keeping it, and copying it for each update or call.
        taken = {storage_of(value).node for node in graph.nodes for value in overwritten(node)}
        taken |= {node for value in graph.outputs if _only_fills(node := storage_of(value).node)}
        settle(graph.inputs, slots)
        self._met += len(graph.nodes)
        for node in readers_first(graph):
            self.report(self._done, self._met)
            self._done += 1
            operands = [homes[value] for value in node.inputs]
            builder.lent = lent.get(node, lent_to_all)
            if isinstance(node, Control) and not is_scheduled_whole(node, builder.runner.context):
                settle(node.outputs, self._control(node, operands))
            else:
                here = node in taken and not operands
                settle(node.outputs, self._compute(node, operands, fixed, here=here))
                self._release(operands)
        builder.sizes = outer_sizes
        return [homes[value] for value in graph.outputs]

    def _release(self, slots: Sequence[int]) -> None:
        self.builder.reads_left.subtract(slots)

    def _compute(
        self, node: Node, operands: list[int], fixed: frozenset[Value], *, here: bool
    ) -> list[int]:
        builder = self.builder
        if isinstance(node, Constant):
            return [builder.new_slot(Lifetime.CONSTANT, len(node.data), node.data)]
        if isinstance(node, View) and node.is_reshape:
            return operands
        if isinstance(node, HostCall):
            return builder.call_host(node, operands, is_fixed=node.output() in fixed)
        fused = node if isinstance(node, Fused) else Fused.cut(Graph.of(node), fixed)
        slots = dict(zip(node.inputs, operands, strict=True))
        return builder.launch(fused, [slots[value] for value in fused.operands], node, here=here)

    def _control(self, node: Control, operands: list[int]) -> list[int]:
        """Each kind releases its operands itself, since its body may be their last reader."""
        match node:
            case BindSize():
                count = self.builder.on_host(operands[0], node.count.type)
                self.builder.emit(ReadSize(node.size, count, node.failure))
                self._release(operands)
                return [self.builder.allocate(0)]
            case Stage():
                return self._stage(node, operands)
            case Cond():
                return self._cond(node, operands)
            case Loop():
                return self._loop(node, operands)
        raise NotImplementedError(f"no plan can carry out {node.name}")

    def _stage(self, node: Stage, operands: list[int]) -> list[int]:
        place = self.builder.place
        for requirement in node.requirements:
            # A launch that moves out of a loop must still come after the tests that it relies on.
            loop = place.invariants
            moves = loop and sizes_in(requirement.index) <= loop.sizes
            (loop.steps if loop and moves else place.steps).append(requirement)
        self._release(operands)
        if any(isinstance(one.index, int) and one.index < 0 for one in node.requirements):
            # The body never runs. Nor may its work on weights, which would move to `prepare`.
            return [self.builder.allocate(0) for _ in node.types]
        results = self.graph(node.body, operands)
        self._release(results)
        return results

    def _owned(self, slots: Sequence[int], values: Sequence[Value]) -> list[int]:
        """Release the slots, and give their contents in distinct slots that nothing else reads."""
        owned = []
        for slot, value in zip(slots, values, strict=True):
            owned.append(self.builder.take(slot, value.type))
            self._release([slot])
        return owned

    def _move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Bring the contents of each source to its target. A slot may be among both."""
        places = list(sources)
        for position, target in enumerate(targets):
            if (source := places[position]) != target:
                self.builder.emit(Swap(source, target))
                self.builder.swapped |= {source, target}
                places = [source if place == target else place for place in places]

    def _cond(self, node: Cond, operands: list[int]) -> list[int]:
        builder = self.builder
        flag = builder.on_host(operands[0], FLAG)
        self._release(operands)
        arms, results = [], []
        for body in node.bodies:
            with builder.inside() as steps:
                results.append(self._owned(self.graph(body, operands[1:]), body.outputs))
            arms.append(steps)
        # Where both branches update or pass on the same operand, the result simply stays there.
        merged = [
            a if a == b else builder.new_slot(Lifetime.SCRATCH, nbytes_of(type_))
            for a, b, type_ in zip(*results, node.types, strict=True)
        ]
        pairs = differing_extents(node.then.outputs, node.otherwise.outputs)
        for side, arm in enumerate(arms):
            with builder.inside() as steps:
                self._move(results[side], merged)
            arm += steps
            if pairs:
                arm.append(SetSizes(node.sizes, tuple(pair[side] for pair in pairs)))
        builder.emit(Branch(flag, tuple(arms[0]), tuple(arms[1])))
        return merged

    def _loop(self, node: Loop, operands: list[int]) -> list[int]:
        builder, count, changing = self.builder, len(node.types), node.changing
        state, captured = self._owned(operands[:count], node.operands[:count]), operands[count:]
        if changing:
            builder.emit(SetSizes(tuple(changing), tuple(first for first, _ in changing.values())))
        entry = builder.on_host(state[0], FLAG) if node.tested else None
        # The loop's own reads of the captured slots last through the body, so none is written.
        invariants = Invariants(node.needs, set(captured))
        with builder.inside(invariants) as body:
            results = self.graph(node.body, [*state, *captured])
            self._move(self._owned(results, node.body.outputs), state)
            if changing:
                builder.emit(SetSizes(tuple(changing), tuple(new for _, new in changing.values())))
            flag = builder.on_host(state[0], FLAG) if node.tested else None
        self._release(captured)
        repeat = Repeat(node.counter, node.trips, flag, tuple(invariants.steps), tuple(body))
        builder.emit(repeat if entry is None else Branch(entry, (repeat,), ()))
        return state
