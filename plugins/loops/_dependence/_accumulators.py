"""Recognise a value that a trip only folds something into, such as the `s` of `s += f(i)`."""

from collections.abc import Collection

import attrs

from treadle.ir import Check, DType, Map, Op
from treadle.plugins.loops._dependence._flow import Flow, downstream

FOLDS = (Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)


@attrs.frozen
class Accumulation:
    """The new value is `op(old, term)`, where `term` is what the trip makes of `op`'s identity."""

    op: Op | None
    """None if the value only passes through checks."""
    compares: bool = False
    """Whether a `MIN` or a `MAX` is spelled as in `if x > s: s = x`, which skips a NaN in `x`."""


def accumulation(olds: Collection[Flow], use: Flow, new: Flow, dtype: DType) -> Accumulation | None:
    """How `new` accumulates onto an old value, if only `use` sees either of them or a step between.

    All of `olds` are the same value.
    """
    tainted, chain, pending = downstream(olds), set[Flow](), [new]
    tests: set[Flow] = set()
    found: set[Accumulation] = set()
    while pending:
        if (flow := pending.pop()) in chain:
            continue
        chain.add(flow)
        if flow in olds:
            continue
        moving = [operand for operand in flow.operands if operand in tainted]
        if flow.is_select and flow.operands[0] in tainted:
            if (extreme := _compared(flow, tainted, dtype)) is None:
                return None
            found.add(Accumulation(extreme, compares=True))
            tests.add(flow.operands[0])
            pending += moving[1:]
        elif flow.alternatives:
            pending += flow.alternatives
        elif isinstance(flow.node, Check) and moving == flow.operands[:1]:
            pending += moving
        elif op := _folded(flow, moving):
            found.add(Accumulation(op))
            pending += moving
        else:
            return None
    allowed = {*chain, *tests}
    for flow in (*allowed, *olds):
        if any(user not in allowed and (user is not use or flow is not new) for user in flow.users):
            return None
    if len(found) > 1 or use.operands.count(new) != 1:
        return None
    return found.pop() if found else Accumulation(None)


def _folded(flow: Flow, moving: list[Flow]) -> Op | None:
    if not isinstance(flow.node, Map) or len(moving) != 1:
        return None
    if flow.node.op is Op.SUB and moving[0] is flow.operands[0]:
        return Op.ADD
    return flow.node.op if flow.node.op in FOLDS else None


def _compared(select: Flow, tainted: set[Flow], dtype: DType) -> Op | None:
    """`MIN` or `MAX`, if the select takes the lesser or the greater of what it has compared."""
    test, then, otherwise = select.operands
    if not (isinstance(test.node, Map) and test.node.op in (Op.LT, Op.LE)):
        return None
    if (then in tainted) == (otherwise in tainted):
        return None
    if then in tainted and dtype.kind == "f":
        return None  # a NaN would replace the old value, and the next trip would replace the NaN
    less, greater = test.operands
    if less.equals(then) and greater.equals(otherwise):
        return Op.MIN
    return Op.MAX if less.equals(otherwise) and greater.equals(then) else None
