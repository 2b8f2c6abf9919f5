"""torch's branches and loops, and `item`.

Each body also gives a verdict on its assertions. A region whose bodies have any gives that out as
one more result, so that they are not dropped as unused.
"""

from collections.abc import Sequence
from typing import Any

from treadle import UnsupportedError, ops
from treadle.ir import DType, Index, Value, expect_equal, require
from treadle.plugins.torch._numbers import as_value
from treadle.plugins.torch._ops._formulas import Table
from treadle.plugins.torch._steps import Call, Closure, has_assertion

converts = Table()
converts("_local_scalar_dense")(lambda call, x: ops.reshape(x, []))


class _Verdict:
    """Passes the verdict of some bodies through their region, if they assert anything."""

    def __init__(self, *bodies: Closure) -> None:
        self._tests = bodies[0].outer.tests
        asserts = any(has_assertion(closure.body.steps.values()) for closure in bodies)
        self.initial = [ops.constant(True)] if asserts else []

    def joined(self, first: Value, *others: Value) -> list[Value]:
        for other in others:
            first = ops.bitwise_and(first, other)
        return [first] if self.initial else []

    def split(self, values: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
        """The verdict, which comes first, and the other values."""
        return values[: len(self.initial)], values[len(self.initial) :]

    def results(self, call: Call, values: Sequence[Value]) -> list[Value | None]:
        """Hand on the verdict, and give the other values with None where torch has None."""
        verdict, results = self.split(values)
        self._tests += verdict
        remaining = iter(results)
        return [next(remaining) if dtype else None for dtype in call.dtypes]


@converts("cond", "higher_order")
def _cond(
    call: Call, condition: Any, then: Closure, otherwise: Closure, operands: Sequence[Any]
) -> list[Value | None]:
    verdict = _Verdict(then, otherwise)

    def branch(body: Closure) -> list[Value]:
        results, passed = body(*operands)
        return [*verdict.joined(passed), *results]

    flag = ops.cast(as_value(condition), DType.BOOL)
    return verdict.results(call, ops.cond(flag, lambda: branch(then), lambda: branch(otherwise)))


def _repeat_while(
    call: Call,
    test: Closure,
    body: Closure,
    initial: Sequence[Any],
    shared: Sequence[Any],
    *,
    stacks: bool,
) -> list[Value | None]:
    verdict = _Verdict(test, body)
    (entered,), passed = test(*initial, *shared)
    start = [*verdict.joined(passed), *map(as_value, initial)]

    def trip(counter: Index, going: Value, *state: Value) -> list[Value]:
        earlier, carried = verdict.split(state)
        following, body_passed = body(*carried, *shared)
        (again,), test_passed = test(*following, *shared)
        kept = [again, *verdict.joined(body_passed, test_passed, *earlier), *following]
        return kept + following if stacks else kept

    def run() -> list[Value]:
        results = ops.loop(trip, [entered, *start], tested=True)[1:]
        return [*verdict.split(results)[0], *results[len(start) :]] if stacks else results

    def only_the_start() -> list[Value]:
        earlier, carried = verdict.split(start)
        return [*earlier, *(ops.expand_dims(value, [0]) for value in carried)]

    return verdict.results(call, ops.cond(entered, run, only_the_start) if stacks else run())


converts("while_loop", "higher_order")(lambda *given: _repeat_while(*given, stacks=False))
# Autograd keeps the values of every trip with this one, or the initial ones if there is no trip.
converts("while_loop_stack_output", "higher_order")(
    lambda *given: _repeat_while(*given, stacks=True)
)


@converts("scan", "higher_order")
def _scan(
    call: Call,
    body: Closure,
    initial: Sequence[Value],
    sequences: Sequence[Value],
    shared: Sequence[Any],
) -> list[Value | None]:
    verdict, uneven = _Verdict(body), "the tensors of a scan or a map differ in length"
    if not sequences:
        raise UnsupportedError("it has no tensor to run over")
    trips = sequences[0].shape[0]
    if not all(expect_equal(x.shape[0], trips, uneven) for x in sequences):
        raise UnsupportedError(uneven)
    require((trips - 1,), "a scan or a map needs at least one element", error=RuntimeError)

    def trip(counter: Index, *state: Value) -> list[Value]:
        earlier, carried = verdict.split(state)
        rows = [ops.view(x, x.shape[1:], lambda axes: (counter, *axes)) for x in sequences]
        results, passed = body(*carried, *rows, *shared)
        return [*verdict.joined(passed, *earlier), *results]

    return verdict.results(call, ops.loop(trip, [*verdict.initial, *initial], trips=trips))


converts("map_impl", "higher_order")(
    lambda call, body, sequences, shared: _scan(call, body, [], sequences, shared)
)
