"""Questions about symbolic sizes, answered from an example and remembered as guards."""

from collections.abc import Mapping

import attrs

from treadle._errors import IRError, UnsupportedError
from treadle.ir._failure import Failure, check_error, exception_name
from treadle.ir._indices._addressing import Mask, evaluate_index, format_index
from treadle.ir._indices._index import (
    Binary,
    Index,
    Least,
    Size,
    minimum,
    nonnegative,
    sizes_in,
    subexpressions,
    variables,
)
from treadle.ir._indices._places import place_for
from treadle.ir._indices._run_time import (
    Requirement,
    is_in_region,
    is_proved,
    is_run_time,
    lower_bounds,
    record,
)

# A slice's length spells out its source's several times, so it could double with every slice.
_MOST_MINIMA, _MOST_DECIDED, _MOST_OPERATIONS = 8, 16, 32
_WIDEST_BORDER = 8  # elements that a stencil's slices leave out


@attrs.frozen
class Guard:
    """A fact that a traced graph relies on: whether `index == 0`, or whether `index >= 0`."""

    index: Index
    equality: bool
    outcome: bool

    def holds(self, values: Mapping[Size, int]) -> bool:
        value = evaluate_index(self.index, values)
        return bool(value == 0 if self.equality else value >= 0) == self.outcome


@attrs.define(eq=False)
class SizeScope:
    """The sizes of one trace, the values that they had in it, and the guards that it needed."""

    examples: dict[Size, int] = attrs.Factory(dict)
    guards: dict[Guard, None] = attrs.Factory(dict)
    closed: bool = False
    clamps: set[Index] = attrs.Factory(set)
    """The minima that `clamp_to` has made."""
    decided: set[Index] = attrs.Factory(set)
    """The minima for which `clamp_to` is to make a guard instead."""

    def size(self, label: str, example: int) -> Size:
        size = Size(label, self)
        self.examples[size] = example
        return size


def _scope(index: Index) -> SizeScope:
    if is_run_time(index):
        raise UnsupportedError(
            f"it must know the value of {format_index(index)} while compiling, but that is decided"
            " only as the program runs"
        )
    for part in subexpressions(index):
        if isinstance(part, Size) and part._scope:
            return part._scope
    raise IRError(f"the value of {format_index(index)} is not known while compiling")


def _decide(index: Index, *, equality: bool) -> bool:
    scope = _scope(index)
    guard = Guard(index, equality, Guard(index, equality, True).holds(scope.examples))
    if scope.closed and guard not in scope.guards:
        raise IRError(f"a pass may not depend on the value of {format_index(index)}")
    scope.guards[guard] = None
    return guard.outcome


def is_equal(left: Index, right: Index) -> bool:
    """Whether two extents are equal. An answer that depends on a size becomes a guard."""
    difference = left - right
    if difference == 0 or nonnegative(difference - 1) or nonnegative(-1 - difference):
        return difference == 0
    if is_run_time(difference):
        if holds(difference - 1) or holds(-1 - difference):
            return False
        if holds(difference) and holds(-difference):
            return True
    return _decide(difference, equality=True)


def is_less(left: Index, right: Index) -> bool:
    """Whether `left < right`. An answer that depends on a size becomes a guard."""
    if nonnegative(right - left - 1) or nonnegative(left - right):
        return nonnegative(right - left - 1)
    if is_run_time(right - left) and (holds(right - left - 1) or holds(left - right)):
        return holds(right - left - 1)
    return _decide(right - left - 1, equality=False)


def holds(index: Index) -> bool:
    """Whether `index >= 0` is sure to hold. It may add a guard, and never raises.

    For a run-time size, False only means that nothing proves it.
    """
    if is_proved(index):
        return True
    if is_run_time(index) and is_proved(-1 - index):
        return False  # it could hold only in a loop that never runs, which is worth no guard
    *_, weakest = lower_bounds(index)
    if not is_tracing(weakest):
        return False
    if is_run_time(index) and example_shape((weakest,))[0] < 0:
        return False  # this promises nothing, so it needs no guard
    return not is_less(weakest, 0)


def require(mask: Mask, message: str, *, error: type[Exception] = ValueError) -> None:
    """Fail the call with a `CheckError` unless a mask on sizes holds, such as `below(i, n)`.

    For the call's own sizes that is decided now, under a guard. For run-time sizes the program
    tests it before any kernel that uses them all, so the ops that follow may rely on it. In the
    body of a loop or a branch, it fails the call only if that body runs.
    """
    failure = Failure(message, exception_name(error))
    for index in mask:
        if not is_run_time(index) and not is_in_region():
            if is_less(index, 0):
                raise check_error(failure)
        elif not holds(index):
            place = place_for([index])
            placed = attrs.evolve(failure, message=place + message.removeprefix(place))
            record(Requirement(index, placed))


def expect_equal(left: Index, right: Index, message: str) -> bool:
    """`is_equal`, but what only the running program can tell is required, and gives True."""
    difference = left - right
    if is_run_time(difference) and not (holds(difference - 1) or holds(-1 - difference)):
        require((difference, -difference), message)
        return True
    return is_equal(left, right)


def expect_at_most(
    left: Index, right: Index, message: str, *, error: type[Exception] = ValueError
) -> bool:
    """Whether `left <= right`. What only the running program can tell is required, and is True."""
    if is_run_time(right - left) and not holds(left - right - 1):
        require((right - left,), message, error=error)
        return True
    return not is_less(right, left)


def is_surely_equal(left: Index, right: Index) -> bool:
    """`is_equal`, but False where only the running program can tell."""
    if is_run_time(left - right):
        return holds(left - right) and holds(right - left)
    return is_equal(left, right)


def is_negative(extent: Index) -> bool:
    """Whether a shape must be refused for this extent. The answer becomes a guard.

    A pass can add no guard and needs none: it makes its extents from those of a checked graph.
    """
    if is_run_time(extent):
        if not any(size._origin and size._origin.closed for size in sizes_in(extent)):
            require((extent,), "an extent that the data decides is negative")
        return False
    scope = next((p._scope for p in subexpressions(extent) if isinstance(p, Size)), None)
    if scope and scope.closed:
        return bool(evaluate_index(extent, scope.examples) < 0)
    return is_less(extent, 0)


def passes_the_end(distance: Index, extent: Index, vast: int) -> bool:
    """Whether a step or an offset is beyond `vast` and beyond the extent, and so may be clamped.

    A smaller one is harmless, and is not worth a guard.
    """
    if not isinstance(distance, int) or distance <= vast:
        return False
    if distance >= 2**63 - 1:  # no extent needs more bits
        return True
    return holds(distance - 1 - extent) if is_run_time(extent) else is_less(extent, distance)


def clamp_to(index: Index, limit: Index) -> Index:
    """`minimum`, or a guard on which is less if they are long or an earlier trace compared it."""
    if is_run_time(index - limit):
        if is_proved(limit - index):
            return index
        return limit if is_proved(index - limit) else minimum(index, limit)
    if _is_long(index - limit, Least, _MOST_MINIMA):
        return limit if is_less(limit, index) else index
    least = minimum(index, limit)
    if least in (index, limit) or not isinstance(least, Least):
        return least
    if scope := next((p._scope for p in subexpressions(least) if isinstance(p, Size)), None):
        # Each further trace would decide only the next few of a long chain.
        is_decided = least in scope.decided or len(scope.decided) > _MOST_DECIDED
        if scope.decided or is_in_region():
            is_decided = is_decided or _is_border(index - limit, scope)
        if is_decided and not scope.closed:
            return limit if is_less(limit, index) else index
        scope.clamps.add(least)
    return least


def _is_border(difference: Index, scope: SizeScope) -> bool:
    """Whether a clamp matters only if an axis is far shorter than it is now, as in `u[2:-2]`."""
    used = sizes_in(difference)
    if len(used) != 1 or variables(difference) or not used <= scope.examples.keys():
        return False
    (size,) = used
    if not any(isinstance(difference - side, int) for side in (size, -size)):
        return False
    border = abs(int(evaluate_index(difference, {size: 0})))
    return border <= _WIDEST_BORDER < scope.examples[size] - border


def specialise_if_long(extent: Index) -> Index:
    """The extent, or under a guard its value, if its formula has grown too long to build on."""
    return specialise(extent) if _is_long(extent, Binary, _MOST_OPERATIONS) else extent


def _is_long(index: Index, kind: type, most: int) -> bool:
    """Only while tracing, since a pass can add no guard."""
    if isinstance(index, int) or sum(isinstance(p, kind) for p in subexpressions(index)) <= most:
        return False
    return is_tracing(index)


def is_tracing(index: Index) -> bool:
    """Whether a question about the index can still become a guard."""
    scopes = (part._scope for part in subexpressions(index) if isinstance(part, Size))
    return all(scope and not scope.closed for scope in scopes) and not variables(index)


def specialise(index: Index) -> int:
    """The extent as a plain integer. The graph is then guarded to have that value."""
    if isinstance(index, int):
        return index
    value = int(evaluate_index(index, _scope(index).examples))
    is_equal(index, value)
    return value


def example_shape(shape: tuple[Index, ...]) -> tuple[int, ...]:
    """The shape with the sizes of the current trace filled in, for messages."""
    return tuple(e if isinstance(e, int) else evaluate_index(e, _scope(e).examples) for e in shape)
