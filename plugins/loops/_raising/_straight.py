"""Take the stages and branches out of a loop's body, so that it is one straight line of ops.

Both sides of a branch then run in every trip. So a side's loads are masked to their arrays, its
checks pass where it is not taken, and its writes put the old values back there.
"""

import collections
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from treadle import ops
from treadle.ir import (
    Check,
    Cond,
    Constant,
    Gather,
    Graph,
    Interleave,
    Iota,
    Loop,
    Map,
    Node,
    Op,
    Reduce,
    Requirement,
    Scan,
    Stage,
    Update,
    Value,
    View,
)
from treadle.plugins.loops._dependence._solver import Facts, follows, is_long, simplified
from treadle.plugins.loops._raising._builder import Builder, StaysError, unproved_bounds
from treadle.plugins.loops._raising._costs import MOST_GUARDED_COST, guarded_cost
from treadle.plugins.loops._raising._flags import implied, is_usual

_KEPT = Constant | Iota | Map | Check | Gather | Reduce | Scan | ops.MatMul | ops.Fourier
_OPENED = Interleave | ops.Concat | ops.Softmax | ops.Standardise


@attrs.frozen
class Region:
    """A graph with no stage and no branch, which may run only if its requirements hold."""

    graph: Graph
    requirements: tuple[Requirement, ...] = ()
    is_padded: bool = False
    """Whether it computes a rectangle where the loops had a triangle."""


Inner: TypeAlias = Callable[[Loop, Facts], Region]
"""What stands for an inner loop. Its graph has an input for each operand."""


@attrs.frozen
class _Guard:
    """Where the ops of a branch count."""

    flag: Value
    facts: Facts
    """What holds there, beyond what holds in every trip."""
    is_usual: bool
    """Whether nearly all trips take the branch, as with `if i != j`."""


def straightened(body: Graph, facts: Facts, inner: Inner) -> Region:
    """`facts` hold in every trip."""
    line = _Line(facts, inner)
    graph = attrs.evolve(body, outputs=tuple(line.inline(body, body.inputs, None)))
    return Region(_without_overwritten(graph), tuple(line.requirements), line.is_padded)


class _Line:
    def __init__(self, facts: Facts, inner: Inner) -> None:
        self._facts, self._inner, self._build = facts, inner, Builder()
        self.requirements: list[Requirement] = []
        self.is_padded = False
        self._guarded_writes: list[Node] = []
        self._guarded_cost = 0

    def inline(self, graph: Graph, operands: Sequence[Value], guard: _Guard | None) -> list[Value]:
        new = dict(zip(graph.inputs, operands, strict=True))
        for node in graph.nodes:
            results = self._node(node, [new[value] for value in node.inputs], guard)
            new.update(zip(node.outputs, results, strict=True))
        return [new[value] for value in graph.outputs]

    def _known(self, guard: _Guard | None) -> Facts:
        return self._facts + guard.facts if guard else self._facts

    def _node(self, node: Node, operands: list[Value], guard: _Guard | None) -> Sequence[Value]:
        if guard:
            self._admit(node, guard)
        match node:
            case Stage() if not node.binds:
                self._require(node.requirements, guard)
                return self.inline(node.body, operands, guard)
            case Cond() if not node.binds:
                return self._branches(node, operands[0], operands[1:], guard)
            case Loop():
                region = self._inner(node, self._known(guard))
                self._require(region.requirements, guard)
                self.is_padded |= region.is_padded
                if not any(isinstance(part, Loop) for part in region.graph.nodes):
                    return self.inline(region.graph, operands, guard)
                if guard:
                    raise StaysError("a branch holds a loop")
                return region.graph.rewrite(lambda _: None, operands).outputs
            case View():
                return [self._view(node, operands[0], guard)]
            case Update():
                return [self._update(node, operands[0], operands[1], guard)]
            case Check() if guard:
                idle = self._build.map(Op.NOT, guard.flag)
                operands = [operands[0], self._build.map(Op.OR, operands[1], idle)]
            case Gather() if guard:
                if not follows(node.table.shape[node.axis] - 1, self._facts):
                    raise StaysError("a branch indexes an axis that may be empty")
                zero = ops.constant(0, node.indices.dtype)
                operands = [operands[0], self._build.map(Op.SELECT, guard.flag, operands[1], zero)]
            case _ if isinstance(node, _KEPT):
                pass
            case _ if isinstance(node, _OPENED):
                inputs = tuple(dict.fromkeys(node.inputs))
                given = [operands[node.inputs.index(value)] for value in inputs]
                return self.inline(Graph(inputs, tuple(node.decompose())), given, guard)
            case _:
                raise StaysError(f"it holds a {node.name}")
        return self._build.shared(node.with_inputs(operands))

    def _admit(self, node: Node, guard: _Guard) -> None:
        """Refuse an op of a branch that costs too much to run in every trip, or could not."""
        self._guarded_cost += 0 if guard.is_usual else guarded_cost(node)
        if self._guarded_cost > MOST_GUARDED_COST:
            raise StaysError("a branch costs too much to run in every trip")
        if not all(follows(e, self._facts) for type_ in node.types for e in type_.shape):
            raise StaysError("an extent in a branch could be negative where it is not taken")

    def _require(self, requirements: Sequence[Requirement], guard: _Guard | None) -> None:
        for requirement in requirements:
            if is_long(requirement.index):
                raise StaysError("a requirement must be tested in each trip")
            if not follows(requirement.index, self._known(guard)):
                if guard:
                    raise StaysError("a branch has a requirement of its own")
                index = simplified(requirement.index, self._facts)
                self.requirements.append(Requirement(index, requirement.failure))
                self._facts += (index,)

    def _view(self, node: View, source: Value, guard: _Guard | None) -> Value:
        known = self._known(guard)
        indices, mask = [simplified(index, known + node.mask) for index in node.indices], node.mask
        if guard and not node.is_reshape:
            mask += unproved_bounds(indices, source.shape, self._facts + mask)
        result = self._build.view(source, node.types[0].shape, indices, mask)
        if not guard and isinstance(read := result.node, View) and not (read.axes or read.mask):
            # Every trip reads this element, so it exists, whatever has made sure of that.
            self._facts += unproved_bounds(read.indices, read.source.shape, self._facts)
        return result

    def _update(self, node: Update, base: Value, value: Value, guard: _Guard | None) -> Value:
        indices = [simplified(index, self._facts) for index in node.indices]
        if not guard:
            return self._build.update(base, value, indices)
        if unproved_bounds(indices, base.shape, self._facts):
            raise StaysError("a write in a branch could be out of range where it is not taken")
        old = self._build.view(base, value.shape, indices)
        value = self._build.map(Op.SELECT, guard.flag, value, old)
        self._guarded_writes.append(write := Update(base, value, node.axes, tuple(indices)))
        return write.output()

    def _branches(
        self, node: Cond, flag: Value, operands: list[Value], guard: _Guard | None
    ) -> list[Value]:
        """The second side writes into what the first has written, so an array has one history."""
        start = len(self._guarded_writes)
        then = self.inline(node.then, operands, self._narrowed(guard, flag))
        written = {self._history(value, start)[-1]: value for value in then}
        start, operands = len(self._guarded_writes), [written.get(v, v) for v in operands]
        negated = self._build.map(Op.NOT, flag)
        otherwise = self.inline(node.otherwise, operands, self._narrowed(guard, negated))
        return [
            b if a in self._history(b, start) else self._build.map(Op.SELECT, flag, a, b)
            for a, b in zip(then, otherwise, strict=True)
        ]

    def _history(self, value: Value, start: int) -> list[Value]:
        """The value and its states before each guarded write from `start` on, the latest first."""
        states, writes = [value], self._guarded_writes[start:]
        while states[-1].node in writes:
            states.append(states[-1].node.inputs[0])
        return states

    def _narrowed(self, guard: _Guard | None, flag: Value) -> _Guard:
        facts, usual = tuple(implied(flag, truth=True)), is_usual(flag, truth=True)
        if guard is None:
            return _Guard(flag, facts, usual)
        both = self._build.map(Op.AND, guard.flag, flag)
        return _Guard(both, guard.facts + facts, guard.is_usual and usual)


def _without_overwritten(graph: Graph) -> Graph:
    """Drop each write that the next one covers, if nothing reads the array between them."""
    uses = collections.Counter([*graph.outputs, *(v for node in graph.nodes for v in node.inputs)])
    new = {value: value for value in graph.inputs}
    for node in graph.nodes:
        operands = [new[value] for value in node.inputs]
        if isinstance(node, Update) and uses[node.base] == 1:
            earlier = operands[0].node
            if isinstance(earlier, Update) and earlier.attributes == node.attributes:
                operands[0] = earlier.base
        new.update(zip(node.outputs, node.with_inputs(operands).outputs, strict=True))
    return attrs.evolve(graph, outputs=tuple(new[value] for value in graph.outputs))
