"""If, Loop and Scan, as regions.

A region cannot change a value's rank, and its counter is no constant. Where a model needs either,
the branch is decided or the loop unrolled, under a guard on what decides it.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Index, Op, Value, expect_equal
from treadle.plugins.onnx._flow._containers import Datum
from treadle.plugins.onnx._flow._node import FlowConverter, FlowNode, as_tensor
from treadle.plugins.onnx._flow._packed import corner, moved_from_front
from treadle.plugins.onnx._flow._regions import choose, failing, repeat

_Branch: TypeAlias = Callable[[], Sequence[Datum]]
_MOST_UNROLLED = 1024  # trips, each of which is compiled
_ENDLESS = 2**62  # exporters write INT64_MAX, or about that, for "no limit"
_NOT_SQUEEZED = "an If squeezes an axis only if its length is 1, and Treadle needs it to be 1"
_UNFIT = (InputError, ModelError)  # what building a body for the wrong shapes may raise


def _flag(datum: Datum) -> Value:
    condition = as_tensor(datum, "a condition")
    if condition.dtype is not DType.BOOL:
        raise InputError(f"a condition must be one bool, not {condition.type}")
    return ops.reshape(condition, [])


def _if(node: FlowNode) -> Sequence[Datum]:
    then, otherwise = (node.plain.attribute(name) for name in ("then_branch", "else_branch"))
    condition = _flag(node[0])
    outcome = (node.guarded if node.strategy.prefers_guards else node.known)(condition)
    if outcome is None:
        # This is how torch exports `squeeze(dim)`. With no guard to decide it and no attempt to
        # follow, the model is taken to mean what it says.
        if node.strategy.prefers_guards and (then.ops, otherwise.ops) == (
            ["Squeeze"],
            ["Identity"],
        ):
            return choose(condition, then.run, lambda like: failing(like, _NOT_SQUEEZED))
        node.strategy.has_regions = True
        try:
            return _branches(condition, then.run, otherwise.run)
        except (UnsupportedError, *_UNFIT):
            if (outcome := node.guarded(condition)) is None:
                raise
    taken: _Branch = (then if outcome else otherwise).run
    return taken()


def _branches(condition: Value, then: _Branch, otherwise: _Branch) -> list[Datum]:
    """A branch that does not fit the call's shapes is an error only if the call takes it."""

    def stand_in(like: Sequence[Datum], error: Exception) -> list[Datum]:
        return failing(like, f"the branch that an If takes cannot run: {error}")

    def second(like: Sequence[Datum]) -> Sequence[Datum]:
        try:
            return otherwise()
        except _UNFIT as error:
            return stand_in(like, error)

    try:
        return choose(condition, then, second)
    except _UNFIT as error:
        failure = error
    opposite = ops.elementwise(Op.NOT, condition)
    return choose(opposite, otherwise, lambda like: stand_in(like, failure))


class _Trip(NamedTuple):
    """What a trip leaves. `going` is None if the loop has no condition."""

    going: Value | None
    carried: Sequence[Datum]
    rows: Sequence[Value]


class _MayStopError(Exception):
    """A loop that was taken to run its whole count has a condition that may turn false."""


@attrs.frozen
class _Iteration:
    """A Loop or a Scan. `step` takes the trip's number and the carried data."""

    node: FlowNode
    step: Callable[[Index, Sequence[Datum]], _Trip]
    limit: Value | None
    has_rows: bool

    def run(self, state: _Trip) -> list[Datum]:
        """The last carried data, and then each output's rows along a new first axis.

        If a region fails, it is tried again after one trip, since often only the first one differs.
        """
        is_single = self.limit is not None and self._trips_from_shapes() == 1
        tries = 0 if is_single or self.node.strategy.prefers_guards else 2
        unrolled: list[Sequence[Value]] = []
        failure: Exception | None = None
        for done in itertools.count():
            goes = None if done < tries else self._goes(done, state)
            if goes is None:
                try:
                    results = self._region(done, state)
                except (UnsupportedError, *_UNFIT) as error:
                    failure = failure or error
                    if (goes := self._goes(done, state)) is None:
                        raise failure from None
                else:
                    return _after(unrolled, results, len(state.carried))
            if not goes:
                break
            if done == _MOST_UNROLLED:
                reason = failure or "a later op needs its results while compiling"
                raise UnsupportedError(f"it must be unrolled, and runs over {done} times: {reason}")
            state = self.step(done, state.carried)
            unrolled.append(state.rows)
        if self.has_rows and not unrolled:  # only a trip can tell the rows' types
            rows = (ops.expand_dims(row, [0]) for row in self.step(0, state.carried).rows)
            return [*state.carried, *(corner(row, [0, *row.shape[1:]]) for row in rows)]
        return [*state.carried, *(ops.stack(rows, 0) for rows in zip(*unrolled, strict=True))]

    def _goes(self, done: int, state: _Trip) -> Array | None:
        """Whether another trip follows, if a guard can tell."""
        within = ops.constant(True) if self.limit is None else ops.less(done, self.limit)
        outcome = self.node.guarded(within)
        return self.node.guarded(state.going) if outcome and state.going else outcome

    def _trips_from_shapes(self) -> Index | None:
        assert self.limit
        folder = self.node.folder
        return None if folder.is_data(self.limit) else folder.extents(self.limit)[0]

    def _trips(self) -> Index | None:
        if self.limit is None:
            return None
        if (trips := self._trips_from_shapes()) is None:
            return ops.run_time_size(ops.elementwise(Op.MAX, self.limit, 0), "trips")
        return trips

    def _region(self, done: int, state: _Trip) -> list[Datum]:
        def is_true(going: Value | None) -> bool:
            return going is None or bool(self.node.known(going))

        def counted(counter: Index, *carried: Datum) -> tuple[Sequence[Datum], Sequence[Value]]:
            trip = self.step(counter + done, carried)
            if not is_true(trip.going):
                raise _MayStopError
            return trip.carried, trip.rows

        def tested(counter: Index, *carried: Datum) -> tuple[Sequence[Datum], Sequence[Value]]:
            trip = self.step(counter + done, carried[1:])
            assert trip.going
            return [trip.going, *trip.carried], trip.rows

        trips = self._trips()
        if state.going and isinstance(trips, int) and trips >= _ENDLESS:
            trips = None
        left, results = None if trips is None else trips - done, None
        if left is not None and is_true(state.going):
            with contextlib.suppress(_MayStopError):
                results = repeat(counted, state.carried, left)
        if results is None:
            assert state.going
            results = repeat(tested, [state.going, *state.carried], left, tested=True)[1:]
        self.node.strategy.has_regions = True
        return results


def _after(unrolled: Sequence[Sequence[Value]], results: list[Datum], carried: int) -> list[Datum]:
    """A region's results, with the rows of the trips before it in front of its own."""
    for position, rows in enumerate(zip(*unrolled, strict=True), carried):
        later = as_tensor(results[position], "a scan output")
        results[position] = ops.concatenate([ops.stack(rows, 0), later], 0)
    return results


def _rows(results: Sequence[Datum]) -> list[Value]:
    return [as_tensor(result, "a scan output") for result in results]


def _loop(node: FlowNode) -> list[Datum]:
    body, initial = node.plain.attribute("body"), node.from_position(2)
    limit = ops.cast(ops.reshape(node.tensor(0), []), DType.INT64) if node.has(0) else None
    going = _flag(node[1]) if node.has(1) else None if limit else ops.constant(True)
    # What the body only hands on stays outside, where it may be a constant or a weight.
    changing = [k for k in range(len(initial)) if not body.hands_on(k + 2, k + 1)]

    def with_unchanged(carried: Sequence[Datum]) -> list[Datum]:
        new = dict(zip(changing, carried, strict=False))
        return [new.get(k, datum) for k, datum in enumerate(initial)]

    def step(number: Index, carried: Sequence[Datum]) -> _Trip:
        scalars = ops.size_value(number), ops.constant(True)
        declared = (ops.reshape(s, [1] * body.declared_rank(k)) for k, s in enumerate(scalars))
        again, *results = body.run(*declared, *with_unchanged(carried))
        following = [results[k] for k in changing]
        return _Trip(going and _flag(again), following, _rows(results[len(initial) :]))

    iteration = _Iteration(node, step, limit, node.plain.output_count > len(initial))
    results = iteration.run(_Trip(going, [initial[k] for k in changing], ()))
    return [*with_unchanged(results), *results[len(changing) :]]


def _scan(node: FlowNode) -> list[Datum]:
    if node.plain.opset < 9:
        raise UnsupportedError("its form of opset 8, which has a batch axis, is not supported")
    body, scanned = node.plain.attribute("body"), node.plain.attribute("num_scan_inputs")
    if not 0 < scanned <= len(node.inputs):
        raise ModelError(f"it cannot scan {scanned} of its {len(node.inputs)} inputs")
    tensors = [node.tensor(position) for position in range(len(node.inputs))]
    initial, sources = tensors[:-scanned], tensors[-scanned:]
    made = node.plain.output_count - len(initial)
    in_axes, in_reversed, out_axes, out_reversed = (
        node.plain.attribute(f"scan_{side}_{what}", [0] * number)
        for side, number in (("input", scanned), ("output", made))
        for what in ("axes", "directions")
    )
    feeds = [_time_first(*feed) for feed in zip(sources, in_axes, in_reversed, strict=True)]
    count, uneven = feeds[0].shape[0], "the scanned axes have different lengths"
    if not all(expect_equal(feed.shape[0], count, uneven) for feed in feeds):
        raise InputError(uneven)

    def step(number: Index, carried: Sequence[Datum]) -> _Trip:
        rows = (ops.view(feed, feed.shape[1:], lambda axes: (number, *axes)) for feed in feeds)
        results = body.run(*carried, *rows)
        return _Trip(None, results[: len(initial)], _rows(results[len(initial) :]))

    results = _Iteration(node, step, ops.size_value(count), made > 0).run(_Trip(None, initial, ()))
    stacks = zip(_rows(results[len(initial) :]), out_axes, out_reversed, strict=True)
    outputs = [moved_from_front(ops.flip(s, [0]) if back else s, axis) for s, axis, back in stacks]
    return [*results[: len(initial)], *outputs]


def _time_first(source: Value, axis: int, backward: int) -> Value:
    order = list(range(len(source.shape)))
    order.insert(0, order.pop(ops.normalise_axis(axis, len(order))))
    moved = ops.transpose(source, order)
    return ops.flip(moved, [0]) if backward else moved


CONVERTERS = {"If": FlowConverter(_if), "Loop": FlowConverter(_loop), "Scan": FlowConverter(_scan)}
