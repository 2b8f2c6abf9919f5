"""Trace the body of a loop into a region that carries all that a trip changes.

What that is shows only in tracing. So the body is traced on a `_Plan` that carries nothing, and
again on a wider one until a trip stays within its plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import Index, Size, TensorType, Value, holds
from treadle.plugins.numpy._control._lists import Appends, counting_appends
from treadle.plugins.numpy._control._state import _forms, _sharing
from treadle.plugins.numpy._control._state._sharing import Overlaps, Pair, Place
from treadle.plugins.numpy._control._state._snapshot import Changes, Slot, Snapshot
from treadle.plugins.numpy._control._state._variables import Names, Variables, value_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._memory import Behind, Memory
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber
from treadle.plugins.numpy._tracer._scalars._number_types import NumberType
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, as_index, from_index, not_below_zero

_MOST_PLANS = 40


@attrs.frozen
class _Plan:
    forms: dict[Slot, _forms.Form] = attrs.Factory(dict)
    steps: dict[Slot, int | None] = attrs.Factory(dict)
    """What each trip adds to an int, so that it follows from the counter. None if that varies."""
    roots: tuple[Memory, ...] = ()
    """The older arrays that a trip writes to."""
    behind: dict[Memory, Behind] = attrs.Factory(dict)
    """Those that it leaves behind, by writing to an alias."""
    links: dict[Pair, bool] = attrs.Factory(dict)
    """What may overlap when a trip starts, and whether a flag can tell if it is one array."""
    held: dict[Memory, bool] = attrs.Factory(dict)
    """The older arrays that are written through the loop's variables, and whether by name too."""
    appends: dict[Any, float] = attrs.Factory(dict)
    is_tested: bool = False

    @property
    def flagged(self) -> list[Pair]:
        return [pair for pair, has_flag in self.links.items() if has_flag]


class _ReplanError(BaseException):
    pass


@attrs.define
class LoopRegion:
    snapshot: Snapshot
    variables: Variables
    dead: Names
    trip: Callable[[Index], bool | PythonNumber]
    """Runs the body for a counter, and tells whether the loop goes on."""
    trips: Index | None
    going: bool | PythonNumber
    """Whether the first trip runs, if there is one."""
    _plan: _Plan = attrs.Factory(_Plan)
    _final: Overlaps = attrs.Factory(dict)
    _last: dict[Slot, _forms.Form | None] = attrs.Factory(dict)

    def run(self, written: list[Memory]) -> None:
        """`written` is a guess at the arrays that a trip writes to, and is corrected."""
        roots = tuple(root for root in written if self.snapshot.reaches(root) and not root.behind)
        self._plan = _Plan(roots=roots, is_tested=self.going is not True or self.trips is None)
        for _ in range(_MOST_PLANS):
            try:
                self._follow_plan()
            except _ReplanError:
                continue
            written[:] = [root for root in self._plan.roots if root in self.snapshot.written]
            return
        raise UnsupportedError("the types of its variables change from trip to trip")

    @property
    def _trace(self) -> Any:
        return self.snapshot.capture.trace

    def _parts(self, forms: dict[Slot, _forms.Form]) -> dict[Place, _forms.Part]:
        self.variables.require_carried(forms, [slot.get() for slot in forms])
        each = {slot: _forms.parts_of(self._trace, f, slot.get()) for slot, f in forms.items()}
        return {(slot, k): part for slot, parts in each.items() for k, part in enumerate(parts)}

    def _follow_plan(self) -> None:
        snapshot, plan, trace = self.snapshot, self._plan, self._trace
        snapshot.undo()
        with snapshot.open():
            for grown, count in plan.appends.items():
                grown._reserve(plan.forms, count, self.trips)
            parts = self._parts(plan.forms)
            initial = [value_of(trace, part) for part in parts.values()]
            initial += [root.value for root in plan.roots]
            initial += [m.value if by_name else m._value for m, by_name in plan.held.items()]
            initial += _sharing.flags_of(_sharing.overlaps(snapshot, parts), plan.flagged)
        if plan.is_tested:  # it must not start if a check has failed, since it may never end
            going = ops.bitwise_and(trace.value(self.going), trace._checks.token["chain"])
            initial = [going, *initial]

        def step(counter: Size, *carried: Value) -> list[Value]:
            trace._counters.append(counter)
            try:
                return self._step(counter, parts, list(carried[plan.is_tested :]))
            finally:
                trace._counters.pop()

        results = ops.loop(step, initial, trips=self.trips, tested=plan.is_tested)
        snapshot.undo()
        has_a_trip = self.going is True and (self.trips is None or holds(self.trips - 1))
        done = None
        if self.trips is not None and not plan.is_tested:
            done = not_below_zero(self.trips)
        self._take_over(parts, results[plan.is_tested :], done, self._final if has_a_trip else None)
        for slot in plan.forms if has_a_trip else ():
            slot.set(self._narrowed(slot.get(), self._last.get(slot)))

    def _take_over(
        self,
        places: Iterable[Place],
        values: list[Value],
        done: Index | None,
        possible: Overlaps | None = None,
    ) -> None:
        """Put the carried values in their places, as they are after so many trips."""
        plan, supply = self._plan, iter(values)
        parts = dict[Place, Any](zip(places, supply, strict=False))
        for root in (*plan.roots, *plan.held):
            behind = () if plan.held.get(root, True) else root.behind
            root.replace(next(supply))
            root.fall_behind(behind)
        for memory, behind in plan.behind.items():
            memory.fall_behind(behind)
        for slot, form in plan.forms.items():
            for k in _forms.array_positions(form):
                parts[slot, k] = TracedArray(self._trace, parts[slot, k])
        found = dict.fromkeys(plan.links) | dict(zip(plan.flagged, supply, strict=True))
        found = {pair: flag for pair, flag in found.items() if possible is None or pair in possible}
        _sharing.link(parts, found)
        for (place, root), flag in found.items():
            if root in plan.held and flag:
                root.fall_behind(((memory := parts[place]._memory, root.aliases[memory]),))
        supply = iter(parts.values())
        for slot, form in plan.forms.items():
            step, first = plan.steps.get(slot), slot.get()
            slot.set(form.build(self._trace, supply))
            if step is not None and done is not None:
                slot.set(from_index(self._trace, as_index(first) + step * done))

    def _step(self, counter: Size, places: Iterable[Place], carried: list[Value]) -> list[Value]:
        snapshot, plan = self.snapshot, self._plan
        snapshot.undo()
        with snapshot.open():
            self._take_over(places, carried, counter)
        at_start = {slot: slot.get() for slot in plan.forms}
        kept = {root: root._value for root in plan.held}
        with snapshot.running(), counting_appends(plan.appends, self.trips) as appends:
            going = self.trip(counter)
        held = self._held(kept)
        changes = snapshot.changes(held)
        self._plan = self._widened(changes, at_start, held, appends, going)
        if self._plan != plan:
            raise _ReplanError
        snapshot.redo(changes)
        with snapshot.open():
            ends = self._parts(plan.forms)
            following = [
                value if isinstance(part, TensorType) else value_of(self._trace, part)
                for part, value in zip(ends.values(), carried, strict=False)
            ]
            following += [root.value for root in plan.roots]
            found = _sharing.overlaps(snapshot, ends)
            for root in plan.held:
                pairs = ((ends[pair[0]], flag) for pair, flag in found.items() if pair[1] is root)
                holders: Any = {array._memory: flag for array, flag in pairs if flag}  # type: ignore[union-attr]
                following.append(_sharing.after_trip(snapshot, root, holders))
            following += _sharing.flags_of(found, plan.flagged)
        return [self._trace.value(going), *following] if plan.is_tested else following

    def _held(self, kept: dict[Memory, Value]) -> dict[Memory, bool]:
        """What `_Plan.held` must be, given the values that its arrays had when the trip began."""
        plan = self._plan
        linked = {root: None for _, root in plan.flagged if type(root) is Memory}
        return {
            root: plan.held.get(root, False) or root._value is not kept.get(root, root._value)
            for root in linked
            if not root.contents.is_lost and root not in plan.behind
            if root in plan.held or not all(self.snapshot.is_old(a) for a, _ in root.behind)
        }

    def _widened(
        self,
        changes: Changes,
        at_start: dict[Slot, Any],
        held: dict[Memory, bool],
        appends: Appends,
        going: Any,
    ) -> _Plan:
        """The plan that covers the trip that has just been traced, and all earlier plans."""
        snapshot, plan = self.snapshot, self._plan
        among_older = _sharing.new_links(snapshot, changes)
        slots = [s for s in {**plan.forms, **changes.slots} if not self._is_dead(s)]
        self._last = {slot: _forms.form_of(snapshot, slot.get()) for slot in slots}
        ends = {slot: slot.get() for slot in slots}
        snapshot.undo()
        forms, steps = dict(plan.forms), dict(plan.steps)
        for slot in slots:
            first = plan.forms.get(slot) or _forms.form_of(snapshot, slot.get())
            if joint := _forms.join(snapshot, first, self._last[slot]):
                roomy = _forms.map_numbers(NumberType.with_room, joint)
                forms[slot] = joint if joint == first else roomy
            step = _difference(ends[slot], at_start.get(slot, slot.get()))
            steps[slot] = step if steps.get(slot, step) == step else None
        initial = _sharing.overlaps(snapshot, self._parts(forms))
        others = {m: contents for m, contents in changes.memories.items() if m not in held}
        lost = {memory for memory, contents in others.items() if contents.is_lost}
        roots = dict.fromkeys(root for root in plan.roots if root not in held)
        roots |= {m: None for m, contents in others.items() if contents.value is not m._value}
        behind = {
            memory: contents.behind
            for memory, contents in others.items()
            if contents.behind != memory.behind and (memory in lost or memory not in roots)
        }
        snapshot.redo(changes)
        with snapshot.open():
            self._final = among_older | _sharing.overlaps(snapshot, self._parts(forms))
        is_laid_out_anew = _layout(forms) != _layout(plan.forms)
        links = {} if is_laid_out_anew else dict(plan.links)
        for pair, flag in (*initial.items(), *self._final.items()):
            links[pair] = links.get(pair, True) and flag is not None
        new = _Plan(
            forms,
            steps,
            links=links,
            appends={g: max(n, plan.appends.get(g, 0)) for g, n in appends.counts.items()},
            is_tested=plan.is_tested or going is not True,
        )
        if is_laid_out_anew:  # a write to an older array may have been one to a variable's
            return new
        kept = tuple(root for root in roots if root not in lost)
        return attrs.evolve(new, roots=kept, behind=plan.behind | behind, held=held)

    def _is_dead(self, slot: Slot) -> bool:
        return self.variables.names.get(slot) in self.dead

    def _narrowed(self, held: Any, last: _forms.Form | None) -> Any:
        """After at least one trip, a variable is what a trip leaves, whatever it was before."""
        if type(last) is _forms.Same:
            return last.held
        if type(held) is _forms.Choice and last:
            held = held.narrowed(last)
        if type(held) is MixedNumber and type(last) is _forms.Number:
            return held._as(held._type.only(last.type.kinds.__contains__))
        return held


def _layout(forms: dict[Slot, _forms.Form]) -> dict[Slot, list[int]]:
    positions = {slot: _forms.array_positions(form) for slot, form in forms.items()}
    return {slot: some for slot, some in positions.items() if some}


def _difference(end: Any, start: Any) -> int | None:
    if {type(end), type(start)} <= {int, SymbolicInt}:
        step = as_index(end) - as_index(start)
        return step if isinstance(step, int) and abs(step) < 2**20 else None
    return None
