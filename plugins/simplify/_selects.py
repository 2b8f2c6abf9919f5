"""Turn the results of a branch into selects, where computing both sides is cheap and harmless."""

from collections.abc import Sequence

import attrs

from treadle import ops
from treadle.ir import (
    Constant,
    DType,
    Graph,
    Index,
    Iota,
    Map,
    Node,
    Op,
    Size,
    Update,
    Value,
    Var,
    View,
    extreme,
    nonnegative,
    sizes_in,
    substitute,
)

# Costs are in additions. The limit is about that of a branch which the processor guesses wrong.
_MOST_COST = 20
_COSTS = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.MIN, Op.MAX, Op.NEG, Op.ABS), 1),
    **dict.fromkeys((Op.EQ, Op.NE, Op.LT, Op.LE, Op.AND, Op.OR, Op.XOR, Op.NOT), 1),
    **dict.fromkeys((Op.SHL, Op.SHR, Op.SELECT, Op.CAST, Op.BITCAST), 1),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.RINT), 2),
    **dict.fromkeys((Op.DIV, Op.SQRT, Op.FLOOR_DIV, Op.FLOOR_MOD, Op.TRUNC_DIV), 12),
}


@attrs.frozen
class Facts:
    """What the regions around a body say about its sizes."""

    trips: tuple[tuple[Size, Index], ...] = ()
    """Each counter with its loop's trips, from the innermost loop out."""
    required: tuple[Index, ...] = ()

    def prove(self, index: Index) -> bool:
        """Whether the index is sure to be zero or more."""
        for counter, trips in self.trips:
            if counter in sizes_in(index):
                if self._implies(index):
                    return True
                lowest = extreme(substitute(index, {counter: Var(trips)}), False)
                if lowest is None:
                    return False
                index = lowest
        return self._implies(index)

    def _implies(self, index: Index) -> bool:
        return any(nonnegative(index - fact) for fact in (0, *self.required))

    def are_inside(self, indices: Sequence[Index], array: Value) -> bool:
        pairs = zip(indices, array.shape, strict=True)
        return all(self.prove(index) and self.prove(extent - 1 - index) for index, extent in pairs)


def scalar_constant(value: Value) -> Constant | None:
    return value.node if isinstance(value.node, Constant) and not value.shape else None


def is_same(first: Value, second: Value) -> bool:
    """Whether they are one value, or scalar constants with the same bits."""
    a, b = scalar_constant(first), scalar_constant(second)
    return first is second or bool(a and b and (a.type, a.data) == (b.type, b.data))


def _truth(value: Value) -> bool | None:
    constant = scalar_constant(value)
    return bool(constant.array) if constant and value.dtype is DType.BOOL else None


def select(condition: Value, first: Value, second: Value) -> Value:
    """One of two scalars. A choice between bools is plain logic where it can be."""
    match _truth(first), _truth(second):
        case True, False:
            return condition
        case False, True:
            return _negated(condition)
        case True, None:
            return Map(Op.OR, (condition, second)).output()
        case False, None:
            return Map(Op.AND, (_negated(condition), second)).output()
        case None, True:
            return Map(Op.OR, (_negated(condition), first)).output()
        case None, False:
            return Map(Op.AND, (condition, first)).output()
    return Map(Op.SELECT, (condition, first, second)).output()


def _negated(flag: Value) -> Value:
    node = Map(Op.NOT, (flag,))
    return folded(node) or node.output()


def folded(node: Node) -> Value | None:
    """The value of scalar logic that constants decide. It never drops a computed operand."""
    if not isinstance(node, Map) or node.types[0].shape:
        return None
    constants = [constant for value in node.operands if (constant := scalar_constant(value))]
    if len(constants) == len(node.operands):
        return ops.constant(node.evaluate([constant.array for constant in constants], {})[0])
    if node.op is Op.NOT and isinstance(inner := node.operands[0].node, Map) and inner.op is Op.NOT:
        return inner.operands[0]
    if node.op in (Op.AND, Op.OR):
        for own, other in (node.operands, node.operands[::-1]):
            if _truth(other) is (node.op is Op.AND):
                return own
    return None


def can_run_both(then: Graph, otherwise: Graph, facts: Facts) -> bool:
    """Whether `selected` can make every result, and both bodies may run whatever the condition.

    The two must have the same inputs.
    """
    cost = 0
    for body in (then, otherwise):
        for node in body.nodes:
            if (own := _cost(node, facts)) is None:
                return False
            cost += own
    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    return cost <= _MOST_COST and all(_can_select(a, b) for a, b in pairs)


def _cost(node: Node, facts: Facts) -> int | None:
    """None for a node that could fail, reach outside an array, or take long."""
    match node:
        case Constant() | Iota():
            return 0
        case Map(op) if not node.types[0].shape:
            return _COSTS.get(op)
        case View(source, _, indices, ()) if facts.are_inside(indices, source):
            return 1
        case Update(base, _, (), indices) if facts.are_inside(indices, base):
            return 1
    return None


def _can_select(first: Value, second: Value) -> bool:
    return first is second or not first.shape or _common_write(first, second) is not None


def _common_write(first: Value, second: Value) -> Update | None:
    """The update of one element, if the two arrays can differ only there."""
    for own, other in ((first, second), (second, first)):
        if isinstance(write := own.node, Update) and not write.axes:
            twin = other.node
            is_twin = isinstance(twin, Update) and twin.inputs[0] is write.base
            if other is write.base or (is_twin and twin.attributes == write.attributes):
                return write
    return None


def selected(condition: Value, first: Value, second: Value) -> Value:
    """The result of a branch that `can_run_both`, from those of its two bodies."""
    if not first.shape:
        return select(condition, first, second)
    write = _common_write(first, second)
    assert write is not None
    old = View(write.base, (), write.indices).output()
    elements = [old if array is write.base else array.node.inputs[1] for array in (first, second)]
    return attrs.evolve(write, value=select(condition, *elements)).output()
