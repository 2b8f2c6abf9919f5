"""Write the `For` or the `While` of a `Loop`, with the tests that can leave its trips.

A requirement such as `i + k < n` is linear in the counter. So the loop runs only the trips that
pass it, and then fails if any are left. That is the same failure after the same work.
"""

from collections.abc import Callable, Sequence

from treadle.ir import (
    Assign,
    DType,
    Expr,
    For,
    Holds,
    Index,
    IndexValue,
    Literal,
    Loop,
    Op,
    Requirement,
    Size,
    Stage,
    Statement,
    StopIfFailed,
    Var,
    While,
    apply,
    at_least,
    below,
    branch,
    interval,
    minimum,
    nonnegative,
    sizes_in,
    statements,
    stride,
    substitute,
    variables,
)
from treadle.plugins.loops._sequential._code import Code, Counted, Home
from treadle.plugins.loops._sequential._limits import UNBOUNDED, is_loose

_SHORT_TRIPS = 2**20  # after a failure, an innermost loop may finish so many
_USUAL_TESTED_TRIPS = 32
_WORTH_LAUNCHES = 4  # times the work that threads need, since all around it then needs kernels too


def write_loop(code: Code, node: Loop, state: Sequence[Home], trip: Callable[[], None]) -> None:
    """`trip` writes the body, which leaves each carried value in its home in `state`."""
    if node.tested:
        _write_while(code, node, state, trip)
        return
    assert node.trips is not None
    if not (linear := _linear_requirements(code, node)):
        _write_for(code, node, node.trips, state, trip)
        return

    def at(trip: Index, requirement: Requirement) -> Requirement:
        return Requirement(substitute(requirement.index, {node.counter: trip}), requirement.failure)

    has_trips = at_least(code.index(node.trips), 1)
    with code.block() as block:
        code.require([at(0, requirement) for requirement in linear])
        falling = {one: -slope for one, slope in linear.items() if slope < 0}
        passing = node.trips
        for requirement, fall in falling.items():
            passing = minimum(passing, at(0, requirement).index // fall + 1)
        code.tested.update(requirement.index for requirement in linear)
        _write_for(code, node, passing, state, trip)
        are_left = below(code.index(passing), code.index(node.trips))
        with code.builder.when(are_left):
            for requirement in falling:
                # The first trip that fails one requirement may pass another.
                is_first = at(0, requirement).index // falling[requirement] + 1 - passing
                code.stop_unless(Holds(at_least(code.index(is_first), 1)), requirement.failure)
    code.builder.emit(*branch(Holds(has_trips), tuple(block)))


def _linear_requirements(code: Code, node: Loop) -> dict[Requirement, int]:
    """Those that every trip makes on the counter and on sizes from outside, with their slopes."""
    found, counter = {}, Var(UNBOUNDED)
    for stage in node.body.nodes:
        for requirement in stage.requirements if isinstance(stage, Stage) else ():
            slope = stride(substitute(requirement.index, {node.counter: counter}), counter)
            is_known = sizes_in(requirement.index) <= {*node.needs, node.counter}
            if isinstance(slope, int) and is_known and requirement.index not in code.tested:
                found[requirement] = slope
    return found


def _write_trip(
    code: Code, node: Loop, state: Sequence[Home], extent: Index, trip: Callable[[], None]
) -> Counted:
    trips = _USUAL_TESTED_TRIPS if node.trips is None else code.guess(node.trips)
    if node.tested:
        trips = min(trips, _USUAL_TESTED_TRIPS)
    usual, most = code.usual_steps, code.most_steps
    code.usual_steps = code.most_steps = 0
    code.usual[node.counter] = trips // 2
    code.count("trip", ())
    trip()
    counted = Counted(node, tuple(state), trips, code.usual_steps, code.most_steps)
    code.usual_steps = usual + trips * counted.steps
    code.most_steps = most + extent * counted.most_steps
    limits = code.limits
    is_heavy = trips * counted.steps > _WORTH_LAUNCHES * limits.threaded_steps
    if is_heavy and node is not limits.region and trips > 1 and limits.is_independent(node):
        limits.needs_threads("the trips of an inner loop may be worth threads")
    return counted


def _write_for(
    code: Code, node: Loop, trips: Index, state: Sequence[Home], trip: Callable[[], None]
) -> None:
    stop, extent = code.index(trips), code.highest(trips)
    extent = min(extent, UNBOUNDED) if isinstance(extent, int) else extent
    if is_loose(extent):  # after a failure, its data may be such that it never ends
        code.builder.emit(StopIfFailed())
    counter = Var(extent)
    with code.block() as body:
        code.sizes[node.counter] = counter + 0
        code.counted[counter] = _write_trip(code, node, state, extent, trip)
    is_innermost = not any(isinstance(s, For | While) for s in statements(body))
    if not (is_innermost and interval(extent)[1] <= _SHORT_TRIPS):
        body += _stop_after_failing(code, body)
    is_whole = not variables(stop) and nonnegative(stop - extent)
    code.builder.emit(For(counter, tuple(body), stop=None if is_whole else stop))


def _write_while(code: Code, node: Loop, state: Sequence[Home], trip: Callable[[], None]) -> None:
    extent = UNBOUNDED if node.trips is None else code.highest(node.trips)
    if not sizes_in(extent) <= set(node.body.sizes):
        extent = UNBOUNDED  # a limit on trips that indexes nothing often stands for "no limit"
    extent = min(extent, UNBOUNDED) if isinstance(extent, int) else extent
    code.builder.emit(StopIfFailed())  # after a failure, its data may be such that it never ends
    flag, limit, count = state[0], _trip_limit(code, node), code.variable(Literal(0, DType.INT64))
    assert isinstance(flag, Expr)
    test = flag if limit is None else flag & (count < limit)
    going = code.variable(test)
    with code.block() as body:
        code.numbers[node.counter] = count, extent
        _write_trip(code, node, state, extent, trip)
        code.builder.emit(Assign(count, apply(Op.ADD, count, 1)), Assign(going, test))
    code.builder.emit(While(going, (*body, *_stop_after_failing(code, body))))


def _stop_after_failing(code: Code, body: Sequence[Statement]) -> list[Statement]:
    return [StopIfFailed()] if code.goes_on_after_failing(body) else []


def _trip_limit(code: Code, node: Loop) -> Expr | None:
    """The most trips of a tested loop. It may be as great as an int64 can be."""
    if node.trips is None:
        return None
    if isinstance(node.trips, Size) and node.trips in code.numbers:
        return code.numbers[node.trips][0]
    return code.builder.let(IndexValue(minimum(code.index(node.trips), UNBOUNDED)))
