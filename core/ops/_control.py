"""Build loops and branches."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle._errors import InputError
from treadle.ir import (
    Cond,
    Constant,
    DType,
    Index,
    Input,
    Loop,
    Op,
    Size,
    TensorType,
    Value,
    below,
    holds,
    is_equal,
    maximum,
    minimum,
    product,
    require,
    sizes_in,
)
from treadle.ir._graphs._control import differing_extents
from treadle.ir._graphs._staging import close_bodies
from treadle.ir._indices._run_time import RegionScope, new_size, region_scope
from treadle.ir._indices._sizes import example_shape, is_tracing
from treadle.ops._elementwise import constant, elementwise, size_value
from treadle.ops._sizes import hand_out
from treadle.ops._updates import update
from treadle.ops._views import broadcast_to, reshape, view

_UNEVEN_ROWS = "a loop stacks values whose shapes differ from trip to trip"


def cond(
    condition: Value,
    then: Callable[[], Any],
    otherwise: Callable[[], Any],
    *,
    merge: Callable[[Any, Any], Sequence[Sequence[Value]]] | None = None,
) -> list[Value]:
    """What `then` builds if a bool is true, and else what `otherwise` builds. Only that one runs.

    The two must agree in dtypes and ranks. Where extents differ, the result has a run-time size.
    If it takes both to know the results, `merge` gets what they return, and gives the two lists.
    """
    flag = _flag(condition)
    if isinstance(flag.node, Constant) and merge is None:
        return list((then if flag.node.array else otherwise)())
    scopes, built = [], []
    for build in (then, otherwise):
        with region_scope() as scope:
            built.append(build() if merge else list(build()))
        scopes.append(scope)
    results = [list(values) for values in (merge(*built) if merge else built)]
    if not any(results):
        return []
    _check_alike(results[0], results[1], "the branches")
    results[1] = [_respelled(b, a.shape) for a, b in zip(*results, strict=True)]
    sizes = tuple(new_size("merged") for _ in differing_extents(*results))
    bodies, captured = close_bodies(scopes, results)
    return hand_out(Cond(flag, captured, bodies[0], bodies[1], sizes))


def _flag(condition: Value) -> Value:
    if condition.dtype is not DType.BOOL or condition.type.size != 1:
        raise InputError(f"a condition must be one bool, not {condition.type}")
    return reshape(condition, [])


def _check_alike(first: Sequence[Value], second: Sequence[Value], subject: str) -> None:
    if len(first) != len(second):
        raise InputError(f"{subject} give {len(first)} and {len(second)} values")
    for a, b in zip(first, second, strict=True):
        if a.dtype is not b.dtype or len(a.shape) != len(b.shape):
            raise InputError(f"{subject} give {a.type} and {b.type}, which differ in dtype or rank")


def _respelled(value: Value, shape: Sequence[Index]) -> Value:
    """The value with each extent that is sure to equal that of `shape` spelled as it is there."""
    same = [
        wanted if _is_worth_a_guard(own - wanted) and is_equal(own, wanted) else own
        for own, wanted in zip(value.shape, shape, strict=True)
    ]
    return view(value, same, lambda axes: axes)


def _is_worth_a_guard(difference: Index) -> bool:
    """Whether two extents are equal in this call, and are likely to be so in others.

    A run-time size serves every other case. That includes extents that differ by one whole size,
    which is 0 for now: a decoder's cache is empty only in its first call.
    """
    if not is_tracing(difference) or isinstance(difference, Size) or isinstance(-difference, Size):
        return False
    return example_shape((difference,)) == (0,)


def loop(
    step: Callable[..., Sequence[Value]],
    initial: Sequence[Value],
    *,
    trips: Index | None = None,
    tested: bool = False,
) -> list[Value]:
    """Repeat `step(counter, *carried)`, at most `trips` times. The body is compiled only once.

    `step` returns the next carried values, and after them any values to stack along a new first
    axis. The result is the last carried values, and then the stacks. With `tested`, the first
    carried value is a bool, and a trip starts only while it is true.

    The counter is a run-time size. Carried values may change their extents; `step` is then called
    again, with a run-time size on each such axis.
    """
    initial = [_flag(initial[0]), *initial[1:]] if tested else list(initial)
    last = None if trips is None else trips - 1  # in a trip, that is not negative
    if trips is not None and not holds(trips):
        trips = maximum(trips, 0)
    changing: set[tuple[int, int]] = set()
    while True:
        with region_scope() as scope:
            counter = scope.counter = new_size("trip", last)
            carried = [_carried(value, k, changing) for k, value in enumerate(initial)]
            results = list(step(counter, *carried))
            following, rows = results[: len(carried)], results[len(carried) :]
            if tested and following:
                following[0] = _flag(following[0])
            _check_alike(carried, following, "a loop's initial values and its step")
            following = [_respelled(b, a.shape) for a, b in zip(carried, following, strict=True)]
            found = {
                (k, axis)
                for k, (old, new) in enumerate(zip(carried, following, strict=True))
                for axis, extent in enumerate(old.shape)
                if extent != new.shape[axis]
            }
            if found <= changing:
                is_counted = trips is not None and not tested
                stacks = [
                    _Stack(row, counter, scope, trips if is_counted else None) for row in rows
                ]
                break
        changing |= found
    for stack in stacks:
        carried, following = carried + stack.carried, following + stack.following
    if not carried:
        return []
    (body,), captured = close_bodies([scope], [following], carried, initial)
    operands = (*initial, *(value for stack in stacks for value in stack.initial()), *captured)
    results = hand_out(Loop(body, operands, counter, trips, tested))
    final = iter(results[len(initial) :])
    stacked = [stack.result([next(final) for _ in stack.carried]) for stack in stacks]
    return [*results[: len(initial)], *stacked]


def _carried(value: Value, position: int, changing: set[tuple[int, int]]) -> Value:
    shape = tuple(
        new_size("carried") if (position, axis) in changing else extent
        for axis, extent in enumerate(value.shape)
    )
    return Input(TensorType(value.dtype, shape)).output()


class _Stack:
    """What a loop carries in order to stack a value from each trip.

    If the stack's shape is known on entry, that is the stack itself. Otherwise it is a flat buffer
    that doubles when it is full, and an empty array whose extents are those of the stack so far.
    """

    def __init__(self, row: Value, counter: Size, scope: RegionScope, trips: Index | None) -> None:
        self._dtype = row.dtype
        varies = [any(size._serial > scope.start for size in sizes_in(e)) for e in row.shape]
        if trips is not None and not any(varies):
            stack = Input(TensorType(row.dtype, (trips, *row.shape))).output()
            self._shapes = [stack.shape]
            self.carried = [stack]
            self.following = [update(stack, row, lambda axes: (counter, *axes))]
            return
        pairs = list(zip(row.shape, varies, strict=True))
        extents = [new_size("row") if changes else extent for extent, changes in pairs]
        for kept, extent in zip(extents, row.shape, strict=True):
            after_the_first = minimum(counter, 1) * (kept - extent)
            require((after_the_first, -after_the_first), _UNEVEN_ROWS)
        buffer = Input(TensorType(row.dtype, (new_size("capacity"),))).output()
        so_far = Input(TensorType(DType.BOOL, (new_size("rows"), *extents, 0))).output()
        self._shapes = [(0,), (0, *(0 if changes else extent for extent, changes in pairs), 0)]
        self.carried = [buffer, so_far]
        self.following = [
            _appended(buffer, reshape(row, [row.type.size]), counter * row.type.size),
            broadcast_to(constant(False), (counter + 1, *row.shape, 0)),
        ]

    def initial(self) -> list[Value]:
        pairs = zip(self.carried, self._shapes, strict=True)
        return [broadcast_to(constant(0, value.dtype), shape) for value, shape in pairs]

    def result(self, final: Sequence[Value]) -> Value:
        if len(final) == 1:
            return final[0]
        buffer, shape = final[0], final[1].shape[:-1]
        return reshape(view(buffer, [product(shape)], lambda axes: axes), shape)


def _appended(buffer: Value, items: Value, used: Index) -> Value:
    """The buffer with the items after its first `used` elements. It grows if it must."""
    (capacity,), needed = buffer.shape, used + items.shape[0]

    def grown() -> list[Value]:
        return [
            view(buffer, [2 * needed], lambda axes: axes, lambda axes: below(axes[0], capacity))
        ]

    is_full = elementwise(Op.LT, size_value(capacity), size_value(needed))
    (roomy,) = cond(is_full, grown, lambda: [buffer])
    return update(roomy, items, lambda axes: [used + axes[0]])
