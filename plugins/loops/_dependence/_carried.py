"""Classify the values that a loop carries, and say whether its trips are independent."""

import enum
from collections.abc import Sequence

import attrs

from treadle.ir import DType, HostCall, Loop, Op, nested_nodes
from treadle.plugins.loops._dependence._accesses import Access, accesses_of, conflicts
from treadle.plugins.loops._dependence._accumulators import accumulation
from treadle.plugins.loops._dependence._flow import Flow, trace
from treadle.plugins.loops._dependence._solver import Facts


class Role(enum.Enum):
    """What the trips do with a carried value."""

    UNCHANGED = "unchanged"
    """Each hands it on as it came."""
    DISJOINT = "disjoint"
    """No trip reads or writes an element that another one writes. That is said of views and
    updates: a copy of the whole array, to keep an earlier state of it, would touch them all."""
    REDUCTION = "reduction"
    """Each folds terms into it, or into parts of it, with `op`. Nothing else reads it."""
    TOKEN = "token"
    """It only passes through checks, so it ends as it began."""
    LAST = "last"
    """No trip reads it, so the last one decides it."""
    DEPENDENT = "dependent"
    """A trip may need what an earlier one made of it."""


@attrs.frozen
class Carried:
    """A reduction may start from the identity of its `op` in each share of the trips."""

    role: Role
    op: Op | None = None
    compares: bool = False
    """Then the op is spelled as in `if x > s: s = x`, and shares must be joined in that way."""
    accesses: tuple[Access, ...] = ()
    """Those of an array that is written in parts."""


def classify(loop: Loop, known: Facts = ()) -> tuple[Carried, ...]:
    """The role of each carried value. `known` is what holds of the sizes around the loop."""
    count = len(loop.types)
    if loop.binds:
        return (Carried(Role.DEPENDENT),) * count
    inputs = [Flow(None, []) for _ in loop.body.inputs]
    uses = [Flow(None, [result]) for result in trace(loop.body, inputs)]
    if loop.tested:
        Flow(None, inputs[:1])  # the test is a use
    ends = zip(inputs, uses, loop.types, strict=False)
    return tuple(_classify(loop, first, use, type_.dtype, known) for first, use, type_ in ends)


def is_independent(loop: Loop, carried: Sequence[Carried]) -> bool:
    """Whether the trips may run in any order, or at once, given what `classify` has found."""
    if loop.tested or any(one.role is Role.DEPENDENT for one in carried):
        return False
    return not any(isinstance(node, HostCall) for node in nested_nodes(loop.body))


def _classify(loop: Loop, first: Flow, use: Flow, dtype: DType, known: Facts) -> Carried:
    (last,) = use.operands
    if last is first:
        return Carried(Role.UNCHANGED)
    if not first.users:
        return Carried(Role.LAST)
    if how := accumulation([first], use, last, dtype):
        return Carried(Role.REDUCTION if how.op else Role.TOKEN, how.op, how.compares)
    if (found := accesses_of(first, use, dtype)) is None:
        return Carried(Role.DEPENDENT)
    accesses = tuple(found)
    if not any(conflicts(loop, accesses, known)):
        return Carried(Role.DISJOINT, accesses=accesses)
    if len(kinds := {access.accumulates for access in accesses}) == 1 and (how := kinds.pop()):
        return Carried(Role.REDUCTION, how.op, how.compares, accesses)
    return Carried(Role.DEPENDENT, accesses=accesses)
