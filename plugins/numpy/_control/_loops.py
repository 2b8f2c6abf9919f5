"""Run a loop in the best way that suits it: unrolled if it is short, and else as a region."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from treadle import UnsupportedError
from treadle.ir import Index, holds, is_run_time, located, specialise
from treadle.plugins.numpy._control._branches import branch, negated
from treadle.plugins.numpy._control._plain_lists import with_lists
from treadle.plugins.numpy._control._regions import LoopRegion
from treadle.plugins.numpy._control._state._snapshot import Snapshot, StartOver
from treadle.plugins.numpy._control._state._variables import (
    AmbiguousError,
    Jumps,
    Names,
    Variables,
)
from treadle.plugins.numpy._introspection._frames import (
    current_place,
    is_handled,
    located_refusal,
    place_of,
)
from treadle.plugins.numpy._tracer._base import MOST_UNROLLED
from treadle.plugins.numpy._tracer._journal import open_journals
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

# The cost of a trace counts 1 for an op that fuses, and about 25 for one that needs a kernel.
_SHORT_COST, _SHORT_TRIPS = 400, 16
_PLAIN_TRIPS = 4096  # of Python that makes no arrays, whose results should stay known
_WORTH_FUSING = 4096  # elements. Unrolled trips on so many make one pass over memory.
_FEW_TRIPS = 24  # as the stages of a transform are


class TooLongError(UnsupportedError):
    """A loop can be no region, and is too long to unroll."""


@attrs.define(eq=False)
class _Trial(Snapshot):
    """An attempt to unroll a loop, which is given up as soon as that proves too long."""

    first_cost: int = 0
    trips: int = 0
    """Those of the loops inside count too."""
    is_given_up: bool = False

    @property
    def cost(self) -> int:
        return self.capture.trace._cost - self.first_cost

    def give_up(self) -> None:
        self.is_given_up = True  # in case the function catches this
        raise StartOver(self)

    def check_cost(self) -> None:
        if self.cost > _SHORT_COST:
            self.give_up()

    def count_trip(self, done: int, total: int | None) -> None:
        for trial in _open_trials():
            trial.trips += 1
            if trial.trips > _PLAIN_TRIPS:
                trial.give_up()
        expected = max(total or 0, done)
        fuses = self.capture.trace._largest >= _WORTH_FUSING
        is_long = expected > _SHORT_TRIPS and not fuses
        if self.cost and (is_long or self.cost * expected > _SHORT_COST * done):
            self.give_up()


def _open_trials() -> list[_Trial]:
    return [journal for journal in open_journals() if type(journal) is _Trial]


@attrs.define
class Loop:
    """One run of a `for` or a `while`."""

    capture: Capture | None
    jumps: Jumps
    users: Sequence[Any]
    """The user's functions that make it up, and what it iterates over."""
    dead: Names
    body: Callable[[Any], None]
    """It takes the number of the trip, or an item."""
    test: Callable[[], bool | PythonNumber] | None = None

    def _trip(self, item: Any) -> bool | PythonNumber:
        """Run the body, and tell whether the loop goes on."""
        self.jumps.resume()
        with located(current_place, everywhere=True):  # even if the loop is unrolled
            self.body(item)
        self.jumps.skips = False
        going = negated(self.jumps.stops)
        if self.test is None or going is False:
            return going
        return self.test() if going is True else self._if(going, self.test, lambda: False)

    def _if(self, test: PythonNumber, *blocks: Any) -> Any:
        assert self.capture
        return branch(self.capture, test, blocks, self.jumps, users=self.users)

    def over(self, items: Iterable[Any]) -> None:
        """Trace every trip. Those after a `break` that the data decides are each a branch."""
        going: bool | PythonNumber = True
        iterator = iter(items)
        for item in iterator:
            if going is True:
                going = self._trip(item)
            elif type(going) is PythonNumber:
                going = self._if(going, lambda: self._trip(item), lambda: False)  # noqa: B023
            if going is False:
                break
            if going is not True and iterator is items:
                raise UnsupportedError(
                    "the data decides when this loop ends, so it cannot take items from an"
                    " iterator. Loop over a range, an array or a list."
                )

    def counted(self, trips: Index | None) -> None:
        """Run trips 0, 1, 2 and so on."""
        going = True if self.test is None else self.test()
        if going is False:
            return
        if self.capture is None or (isinstance(trips, int) and trips < 2):
            self._unroll(0, trips, going, None)
            return
        trace = self.capture.trace
        problem: Exception | str | None = None
        trace._has_loops = True
        is_static = going is True and not is_run_time(trips or 0)
        if is_static and (trace._unrolls or trace._is_exact or trace._is_scheduled):
            problem = "its results are needed while tracing"
        elif not (is_static and self._is_short(trips)):
            problem = self._as_region(0, trips, going)
            if isinstance(problem, AmbiguousError) and self._has_a_trip(trips, going):
                # A variable may have another type only before the first trip, as in `total = 0`.
                going = self._trip(0)
                problem = None if going is False else self._as_region(1, trips, going)
                self._otherwise(1, trips, going, problem)
                return
        self._otherwise(0, trips, going, problem)

    def _has_a_trip(self, trips: Index | None, going: Any) -> bool:
        return going is True and (trips is None or holds(trips - 1))

    def _otherwise(self, first: int, trips: Index | None, going: Any, problem: Any) -> None:
        if problem is not None:
            if going is not True or is_run_time(trips or 0):
                raise self._refusal(problem, "and the data decides how often it runs")
            self._unroll(first, trips, going, problem)

    def _refusal(self, problem: Any, reason: str) -> UnsupportedError:
        if isinstance(problem, TooLongError):
            return problem
        place = place_of(problem) if isinstance(problem, Exception) else ""
        if not isinstance(problem, UnsupportedError | str):
            problem = f"it raises {type(problem).__name__}: {problem}"
        where = f"The cause: {place}" if place and place != current_place() else "The cause: "
        message = f"this loop cannot be compiled as a loop, {reason}. {where}{problem}"
        error = located_refusal(current_place() + message)
        error.__class__ = TooLongError
        return error

    def _unroll(self, first: int, count: Index | None, going: Any, problem: Any) -> None:
        trips = None if count is None else specialise(count)
        start = self.capture.trace._cost if self.capture else 0
        number = first
        while going is not False and (trips is None or number < trips):
            if going is True:
                going = self._trip(number)
            elif trips is None:
                raise self._refusal(problem, "and the data decides how often it runs")
            else:
                going = self._if(going, lambda: self._trip(number), lambda: False)  # noqa: B023
            number += 1
            spent = self.capture.trace._cost - start if problem and self.capture else 0
            is_typical = trips is not None and number - first >= _SHORT_TRIPS
            if (spent * (trips or 0) // number if is_typical else spent) > MOST_UNROLLED:
                raise self._refusal(problem, "and is too long to unroll")

    def _is_short(self, trips: Index | None) -> bool:
        """Run all trips if there are few. If not, nothing has happened."""
        assert self.capture
        trace, key = self.capture.trace, (self._site(), trips)
        if not isinstance(trips, int | None) or (trips or 0) > _PLAIN_TRIPS or key in trace._long:
            return False
        trial = _Trial(self.capture, is_trial=True, first_cost=trace._cost)
        largest, trace._largest = trace._largest, 0
        try:
            trial.take(self.jumps, *self.users)
            with trial.open():
                done, going = 0, True
                while going is True and (trips is None or done < trips):
                    going, done = self._trip(done), done + 1  # type: ignore[assignment]
                    trial.count_trip(done, trips)
            if type(going) is bool and not trial.is_given_up:
                return True
        except StartOver as start_over:
            if start_over.snapshot is not trial:
                trial.undo()
                raise
        except UnsupportedError as refusal:
            traceback.clear_frames(refusal.__traceback__)
        finally:
            trace._largest = max(trace._largest, largest)
        trial.undo()
        trial.release()
        trace._cost = trial.first_cost
        trace._long.add(key)
        return False

    def _site(self) -> Any:
        return getattr(self.users[0], "__code__", None)

    def _as_region(self, first: int, trips: Index | None, going: Any) -> Exception | None:
        """What keeps it from being one, if anything does. Then nothing has happened."""
        assert self.capture
        trace = self.capture.trace
        for trial in _open_trials()[:1]:
            trial.give_up()

        def attempt(snapshot: Snapshot) -> None:
            region = LoopRegion(
                snapshot,
                Variables.of(self.jumps, self.users),
                self.dead,
                lambda counter: self._trip(first + counter),
                None if trips is None else trips - first,
                going,
            )
            region.run(trace._written_by.setdefault(self._site(), []))

        cost, outer = trace._cost, trace._is_in_few_trips
        trace._is_in_few_trips = going is True and isinstance(trips, int) and trips <= _FEW_TRIPS
        try:
            with_lists(self.capture, [self.jumps, *self.users], attempt)
        except Exception as error:
            trace._cost = cost
            problem = self.capture.refusal_behind(error) or error
            traceback.clear_frames(error.__traceback__)  # or they would seem to hold its lists
            return problem
        finally:
            trace._is_in_few_trips = outer
        trace._has_control = True
        trace._checks.has_handlers |= is_handled()
        return None
