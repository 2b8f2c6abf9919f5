"""Trace both sides of a branch on data, and merge what they leave behind."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import Constant, DType, Mask, Op, Value, expect_equal, require
from treadle.plugins.numpy._control._plain_lists import with_lists
from treadle.plugins.numpy._control._state import _forms, _sharing
from treadle.plugins.numpy._control._state._snapshot import DEAD, Changes, Slot, Snapshot
from treadle.plugins.numpy._control._state._variables import Jumps, Names, Variables, value_of
from treadle.plugins.numpy._introspection._frames import current_place, is_handled, place_of
from treadle.plugins.numpy._introspection._immutable import is_plain
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer
from treadle.plugins.numpy._tracer._journal import is_in_region
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

Block = Callable[[], Any]
RAISED = "_is_raised_by_the_function"  # an attribute of an exception that a `raise` has spelled


def truth(operand: Any) -> bool | PythonNumber:
    """`bool(operand)`, which is traced if it is not known."""
    if not issubclass(type(operand), Tracer):
        return bool(operand)
    trace = operand._trace
    if hasattr(type(operand), "_length"):
        return truth(operand._length() != 0)
    is_array = isinstance(operand, TracedArray)
    if not (is_array or isinstance(operand, int | float | complex)) or trace._is_scheduled:
        return bool(operand)
    # A guard on the contents of a captured array would hold for only one trip.
    is_captured = is_array and is_in_region() and trace._reads_arrays(operand._value)
    if not trace._is_open or (operand._is_known() and not is_captured):
        return bool(operand)
    if trace._is_exact:
        return bool(operand._peek("it branches on an array's contents"))
    if (operand.__class__ is int and not is_array) or _may_round(operand):
        return truth(operand != 0)
    if type(operand) is PythonNumber and operand.__class__ is bool:
        return operand
    with trace._operation():
        value = operand._value if is_array else trace.value(operand)
    if not expect_equal(value.type.size, 1, "the truth value of an array is ambiguous"):
        return bool(np.zeros(2))  # NumPy's own error
    return flag(trace, ops.cast(ops.reshape(value, ()), DType.BOOL))


def _may_round(operand: Any) -> bool:
    return type(operand) is MixedNumber and operand.dtype.kind not in "biu"


def flag(trace: Trace, value: Value, implies: tuple[Mask, Mask] = ((), ())) -> PythonNumber:
    vars(result := PythonNumber(trace, value, scalar=True))["_implies"] = implies
    return result


def negated(operand: Any) -> bool | PythonNumber:
    if type(test := truth(operand)) is not PythonNumber:
        return not test
    return flag(test._trace, ops.elementwise(Op.EQ, test._value, False), test._implies[::-1])


def fail_unless(trace: Trace, holds: Value, error: Exception) -> None:
    """Have the program fail as Python would. If that is not a plain `raise`, Python has to tell."""
    place, checks = place_of(error) or current_place(), trace._checks
    trace._has_control, checks.has_handlers = True, checks.has_handlers or is_handled()
    is_raised = vars(error).pop(RAISED, False)
    is_copied_as_is = not isinstance(type(error).__init__, types.FunctionType) and not vars(error)
    if is_raised and is_copied_as_is and is_plain(error.args):
        checks.require_or_raise(holds, copy.copy(error), place)
    else:
        checks.require(holds, "this line raises an exception", place=place)


class _OnlyFailsError(BaseException):
    """One side does nothing but raise an error, so it is a check and no branch."""


@attrs.frozen
class _Side:
    changes: Changes
    dead: Names
    has_failed: bool
    links: _sharing.Overlaps


def branch(
    capture: Capture,
    test: PythonNumber,
    blocks: tuple[Block, Block],
    jumps: Jumps,
    dead: tuple[Names, ...] = (frozenset(),) * 4,
    users: Sequence[Any] = (),
) -> Any:
    """What the first block gives if the test holds, and else the second.

    `users` are the user's functions behind the blocks, if those are Treadle's own.
    """
    capture.trace._has_control = True
    if isinstance(test._value.node, Constant):
        return blocks[0 if test._value.node.array else 1]()

    def attempt(snapshot: Snapshot) -> Any:
        return _Branch(snapshot, jumps, dead, Variables.of(jumps, users or blocks)).run(
            test, blocks
        )

    try:
        result = with_lists(capture, [jumps, *(users or blocks)], attempt)
    except _OnlyFailsError as only:
        position, error = only.args
    else:
        capture.trace._stop_at_raise()
        return result
    goes_on = negated(test) if position == 0 else test
    assert type(goes_on) is PythonNumber
    fail_unless(capture.trace, goes_on._value, error)
    capture.trace._stop_at_raise()
    return blocks[1 - position]()


@attrs.define
class _Branch:
    snapshot: Snapshot
    jumps: Jumps
    dead: tuple[Names, ...]
    variables: Variables
    result: Slot = attrs.Factory(lambda: Slot({None: DEAD}))
    """It stands for the value of a conditional expression."""
    forms: dict[Slot, _forms.Form] = attrs.Factory(dict)
    roots: list[Memory] = attrs.Factory(list)
    parts: list[dict[Any, _forms.Part]] = attrs.Factory(list)
    overlaps: list[_sharing.Overlaps] = attrs.Factory(list)
    flagged: list[_sharing.Pair] = attrs.Factory(list)
    _values: list[list[Value]] = attrs.Factory(list)

    def run(self, test: PythonNumber, blocks: tuple[Block, Block]) -> Any:
        self.snapshot.notice(self.result.holder)
        self.variables.names[self.result] = "<result>"
        sides: list[_Side] = []

        def trace_side(position: int) -> Callable[[], None]:
            implied = test._implies[1 - position]
            return lambda: sides.append(self._side(position, blocks[position], implied))

        results = ops.cond(
            test._value, trace_side(0), trace_side(1), merge=lambda *_: self._merge(sides)
        )
        self._finish(test._value, results, sides)
        return self.result.get()

    def _side(self, position: int, block: Block, implied: Mask) -> _Side:
        snapshot, trace = self.snapshot, self.snapshot.capture.trace
        snapshot.undo()
        token, has_failed = trace._checks.token["chain"], False
        require(implied, "a branch runs whose condition is false")  # so that it proves indices
        try:
            with snapshot.running():
                self.result.set(block())
        except UnsupportedError:
            raise
        except Exception as error:
            if refusal := snapshot.capture.refusal_behind(error):
                raise refusal.with_traceback(error.__traceback__) from None
            if trace._checks.token["chain"] is token:
                raise _OnlyFailsError(position, error) from None
            token, has_failed = trace._checks.token["chain"], True
            snapshot.undo()
            trace._checks.token["chain"] = token
            fail_unless(trace, ops.constant(False), error)
        changes = snapshot.changes()
        links = _sharing.new_links(snapshot, changes)
        return _Side(changes, self.jumps.dead_among(self.dead), has_failed, links)

    def _held(self, side: _Side, slot: Slot) -> Any:
        """While the side's changes are in place."""
        is_token = slot.holder is self.snapshot.capture.trace._checks.token
        is_dead = (side.has_failed and not is_token) or self.variables.names.get(slot) in side.dead
        return DEAD if is_dead else slot.get()

    def _merge(self, sides: list[_Side]) -> list[list[Value]]:
        snapshot, trace = self.snapshot, self.snapshot.capture.trace
        slots = list({**sides[0].changes.slots, **sides[1].changes.slots})
        for side in sides:
            snapshot.redo(side.changes)
            for slot in slots:
                form = _forms.form_of(snapshot, self._held(side, slot))
                if joint := _forms.join(snapshot, self.forms.get(slot), form):
                    self.forms[slot] = joint
        snapshot.undo()
        every = [pair for side in sides for pair in side.changes.memories.items()]
        lost = {memory for memory, contents in every if contents.is_lost}
        changed = {
            memory: None for memory, contents in every if contents.value is not memory._value
        }
        self.roots = [memory for memory in changed if memory not in lost]
        values = []
        for side in sides:
            snapshot.redo(side.changes)
            held = {slot: self._held(side, slot) for slot in self.forms}
            self.variables.require_carried(self.forms, held.values())
            with snapshot.open():
                parts: dict[Any, _forms.Part] = {
                    (slot, k): part
                    for slot, form in self.forms.items()
                    for k, part in enumerate(_forms.parts_of(trace, form, held[slot]))
                }
                self.parts.append(parts)
                self.overlaps.append(_sharing.overlaps(snapshot, parts))
                values.append([value_of(trace, part) for part in parts.values()])
                values[-1] += [root.value for root in self.roots]
        snapshot.undo()
        pairs = self.overlaps[0] | self.overlaps[1]
        self.flagged = [p for p in pairs if all(found.get(p, True) for found in self.overlaps)]
        for side_values, found in zip(values, self.overlaps, strict=True):
            side_values += _sharing.flags_of(found, self.flagged)
        self._values = values
        return values

    def _finish(self, condition: Value, results: list[Value], sides: list[_Side]) -> None:
        trace, merged = self.snapshot.capture.trace, dict[Any, Any]()
        supply = (
            _outside(condition, *triple) for triple in zip(*self._values, results, strict=True)
        )
        merged.update(zip(self.parts[0], supply, strict=False))
        for slot, form in self.forms.items():
            for k in _forms.array_positions(form):
                merged[slot, k] = TracedArray(trace, merged[slot, k])
        for root in self.roots:
            root.replace(next(supply))
        for side in sides:
            for memory, contents in side.changes.memories.items():
                if memory not in self.roots:
                    memory.fall_behind(contents.behind)
            _sharing.link(merged, side.links)
        found = dict.fromkeys(self.overlaps[0] | self.overlaps[1])
        found.update(zip(self.flagged, supply, strict=True))
        for (place, other), flag in found.items():  # two names for one array
            if other in merged and _sharing.is_always(flag, True):
                merged[other] = merged[place]
        _sharing.link(merged, found)
        parts = iter(merged.values())
        for slot, form in self.forms.items():
            slot.set(form.build(trace, parts))


def _outside(condition: Value, then: Value, otherwise: Value, result: Value) -> Value:
    """A choice between two constants needs no branch, and one between two flags is the test."""
    if not (isinstance(then.node, Constant) and isinstance(otherwise.node, Constant)) or then.shape:
        return result
    if then.node.data == otherwise.node.data:
        return then
    if then.dtype is DType.BOOL and then.node.array:
        return condition
    return ops.where(condition, then, otherwise)
