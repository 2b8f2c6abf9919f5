"""Trace the body of a loop into a region that carries all that a trip changes.

What that is shows only in tracing. So the body is traced on a `_Plan` that carries nothing, and
again on a wider one until a trip stays within its plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import attrs

from treadle import UnsupportedError, ops
from treadle.ir import Index, Size, TensorType, Value, holds, maximum
from treadle.plugins.numpy._control._lists import Appends, counting_appends
from treadle.plugins.numpy._control._state import _forms, _sharing
from treadle.plugins.numpy._control._state._sharing import Held, Place, Route
from treadle.plugins.numpy._control._state._snapshot import Changes, Slot, Snapshot
from treadle.plugins.numpy._control._state._variables import Names, Variables, value_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._array_items import PythonNumber
from treadle.plugins.numpy._tracer._memory import Behind, Memory
from treadle.plugins.numpy._tracer._mixed import MixedNumber
from treadle.plugins.numpy._tracer._number_types import NumberType
from treadle.plugins.numpy._tracer._numbers import SymbolicInt, as_index, from_index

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
    links: frozenset[tuple[Any, Any]] = frozenset()
    """The places and older memories that may overlap when a trip starts."""
    routes: dict[Place, Route | None] = attrs.Factory(dict)
    appends: dict[Any, float] = attrs.Factory(dict)
    is_tested: bool = False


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
    _starts: dict[Place, Held] = attrs.Factory(dict)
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

    def _kept(self) -> list[Place]:
        """The initial arrays that a trip writes to and later drops. They keep those contents."""
        routes = self._plan.routes.items()
        dropped = [place for place, route in routes if route and not route.is_cycle]
        return [place for place in dropped if self._starts[place].root in self._plan.behind]

    def _follow_plan(self) -> None:
        snapshot, plan, trace = self.snapshot, self._plan, self._trace
        snapshot.undo()
        with snapshot.open():
            for grown, count in plan.appends.items():
                grown._reserve(plan.forms, count, self.trips)
            parts = self._parts(plan.forms)
            self._starts = Held.among(parts)
            initial = [value_of(trace, part) for part in parts.values()]
            initial += [root.value for root in plan.roots]
            initial += [self._starts[place].root.value for place in self._kept()]
        if plan.is_tested:  # it must not start if a check has failed, since it may never end
            going = ops.bitwise_and(trace.value(self.going), trace._checks.token["chain"])
            initial = [going, ops.size_value(0), *initial]

        def step(counter: Size, *carried: Value) -> list[Value]:
            trace._counters.append(counter)
            try:
                return self._step(counter, parts, list(carried[2 * plan.is_tested :]))
            finally:
                trace._counters.pop()

        results = ops.loop(step, initial, trips=self.trips, tested=plan.is_tested)
        snapshot.undo()
        if plan.is_tested:
            self._finish(parts, results[2:], results[1])
        else:
            assert self.trips is not None
            self._finish(
                parts, results, self.trips if holds(self.trips) else maximum(self.trips, 0)
            )

    def _take_over(self, places: Iterable[Place], values: list[Value]) -> dict[Place, Any]:
        """Put the carried values into the older arrays, and give the parts that the others make."""
        plan, parts = self._plan, dict[Place, Any](zip(places, values, strict=False))
        for root, value in zip(plan.roots, values[len(parts) :], strict=False):
            root.replace(value)
        for memory, behind in plan.behind.items():
            memory.fall_behind(behind)
        for slot, form in plan.forms.items():
            for k in _forms.array_positions(form):
                parts[slot, k] = TracedArray(self._trace, parts[slot, k])
        return parts

    def _build(self, parts: dict[Place, Any], links: Iterable[Any], trips: Index | None) -> None:
        for pair in links:
            first, second = (x if type(x) is Memory else parts[x]._memory for x in pair)
            first.link(second, None)
        supply = iter(parts.values())
        for slot, form in self._plan.forms.items():
            step, first = self._plan.steps.get(slot), slot.get()
            slot.set(form.build(self._trace, supply))
            if step is not None and trips is not None:
                slot.set(from_index(self._trace, as_index(first) + step * trips))

    def _step(self, counter: Size, places: Iterable[Place], carried: list[Value]) -> list[Value]:
        snapshot, plan = self.snapshot, self._plan
        snapshot.undo()
        with snapshot.open():
            heads = self._take_over(places, carried)
            self._build(heads, plan.links, counter)
        at_start = {slot: slot.get() for slot in plan.forms}
        values = {root: root._value for root in plan.roots}
        with snapshot.running(), counting_appends(plan.appends, self.trips) as appends:
            going = self.trip(counter)
        changes = snapshot.changes()
        self._plan = self._widened(changes, at_start, values, heads, appends, going)
        if self._plan != plan:
            raise _ReplanError
        snapshot.redo(changes)
        with snapshot.open():
            ends = self._parts(plan.forms).values()
            following = [
                value if isinstance(part, TensorType) else value_of(self._trace, part)
                for part, value in zip(ends, carried, strict=False)
            ]
            following += [root.value for root in plan.roots]
            for place, kept in zip(self._kept(), carried[len(following) :], strict=True):
                route = plan.routes[place]
                assert route
                following += _kept_once(counter, route, heads[route.places[-1]]._value, kept)
        if plan.is_tested:
            return [self._trace.value(going), ops.size_value(counter + 1), *following]
        return following

    def _widened(
        self,
        changes: Changes,
        at_start: dict[Slot, Any],
        values: dict[Memory, Value],
        heads: dict[Place, Any],
        appends: Appends,
        going: Any,
    ) -> _Plan:
        """The plan that covers the trip that has just been traced, and all earlier plans."""
        snapshot, plan = self.snapshot, self._plan
        links: set[tuple[Any, Any]] = _sharing.new_links(snapshot, changes)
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
        starts = Held.among(self._parts(forms))
        links |= _sharing.overlaps(snapshot, starts).keys()
        lost = {m for m, contents in changes.memories.items() if contents.is_lost}
        roots = dict.fromkeys(plan.roots)
        roots |= {m: None for m, c in changes.memories.items() if c.value is not m._value}
        behind = {
            memory: contents.behind
            for memory, contents in changes.memories.items()
            if contents.behind != memory.behind and (memory in lost or memory not in roots)
        }
        snapshot.redo(changes)
        with snapshot.open():
            finals = Held.among(self._parts(forms))
        links |= _sharing.overlaps(snapshot, finals).keys()
        new = _Plan(
            forms,
            steps,
            tuple(root for root in roots if root not in lost),
            plan.behind | behind,
            plan.links | links,
            appends={g: max(n, plan.appends.get(g, 0)) for g, n in appends.counts.items()},
            is_tested=plan.is_tested or going is not True,
        )
        if _layout(forms) != _layout(plan.forms):  # what was an older array is now a carried one
            keeps = _layout(forms).keys() == _layout(plan.forms).keys() and not _layout(forms)
            return new if keeps else attrs.evolve(new, roots=(), behind={}, links=frozenset(links))
        written = {m for m in new.roots if changes.memories[m].value is not values.get(m)}
        routes = {place: self._route(place, starts, heads, finals, written) for place in starts}
        return attrs.evolve(new, routes=routes)

    def _is_dead(self, slot: Slot) -> bool:
        return self.variables.names.get(slot) in self.dead

    def _route(
        self,
        place: Place,
        starts: dict[Place, Held],
        heads: dict[Place, Any],
        finals: dict[Place, Held],
        written: set[Memory],
    ) -> Route | None:
        start, route = starts[place], _sharing.route_of(place, heads, finals)
        is_alone = sum(other.overlaps(start.root) for other in starts.values()) == 1
        is_untouched = not any(map(start.overlaps, written))
        if not (route and start.is_whole and is_alone and is_untouched):
            return None
        cells = [heads[each]._memory for each in route.places]
        is_intact = all(cell.shape == start.root.shape and not cell.behind for cell in cells)
        return route if is_intact and self._plan.routes.get(place, route) == route else None

    def _finish(self, places: Iterable[Place], results: list[Value], done: Index | Value) -> None:
        plan, originals = self._plan, {p: held.root.contents for p, held in self._starts.items()}
        parts = self._take_over(places, results)
        kept = dict(zip(self._kept(), results[len(parts) + len(plan.roots) :], strict=True))
        routes = {place: route for place, route in plan.routes.items() if route}
        followed = {self._starts[place].root for place in routes}
        links = [pair for pair in plan.links if pair[1] not in followed or type(pair[0]) is Memory]
        for place, route in routes.items():
            start = self._starts[place]
            if is_written := start.root in plan.behind:
                start.root.replace(kept.get(place, originals[place].value))
            for stop, is_there in zip(route.places, route.flags(done), strict=True):
                memory = parts[stop]._memory
                if is_there is True:
                    start.root.replace(memory.value if is_written else start.root.value)
                    parts[stop] = start.array
                elif is_there is not False:
                    start.root.link(memory, is_there)
                    start.root.fall_behind(((memory, is_there),) if is_written else ())
        self._build(parts, links, None if isinstance(done, Value) else done)
        if self.going is True and (self.trips is None or holds(self.trips - 1)):
            for slot in plan.forms:
                slot.set(self._narrowed(slot.get(), self._last.get(slot)))

    def _narrowed(self, held: Any, last: _forms.Form | None) -> Any:
        """After at least one trip, a variable is what a trip leaves, whatever it was before."""
        if type(last) is _forms.Same:
            return last.held
        if type(held) is _forms.Choice and last:
            held = held.narrowed(last)
        if type(held) is MixedNumber and type(last) is _forms.Number:
            return held._as(held._type.only(last.type.kinds.__contains__))
        return held


def _kept_once(counter: Size, route: Route, now: Value, kept: Value) -> list[Value]:
    is_dropped = ops.equal(ops.size_value(counter), len(route.places) - 1)
    return ops.cond(is_dropped, lambda: [now], lambda: [kept])


def _layout(forms: dict[Slot, _forms.Form]) -> dict[Slot, list[int]]:
    positions = {slot: _forms.array_positions(form) for slot, form in forms.items()}
    return {slot: some for slot, some in positions.items() if some}


def _difference(end: Any, start: Any) -> int | None:
    if {type(end), type(start)} <= {int, SymbolicInt}:
        step = as_index(end) - as_index(start)
        return step if isinstance(step, int) and abs(step) < 2**20 else None
    return None
