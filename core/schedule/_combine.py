"""Combine the partial states of a reduction across the lanes of a vector and across threads."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

from treadle.ir import (
    Access,
    Buffer,
    Index,
    KernelBuilder,
    Load,
    Reducer,
    State,
    Var,
    below,
)

Nest: TypeAlias = Callable[[], contextlib.AbstractContextManager[object]]


def load_state(
    builder: KernelBuilder, buffers: Sequence[Buffer], at: Sequence[Index], lane: Var | None = None
) -> State:
    return tuple(builder.let(Load(Access(buffer, tuple(at), (), lane))) for buffer in buffers)


def store_state(
    builder: KernelBuilder,
    buffers: Sequence[Buffer],
    at: Sequence[Index],
    state: State,
    lane: Var | None = None,
) -> None:
    for buffer, part in zip(buffers, state, strict=True):
        builder.store(Access(buffer, tuple(at), (), lane), part)


def _halvings(count: int) -> list[int]:
    return [1 << shift for shift in reversed(range((count - 1).bit_length()))]


def combine_lanes(
    builder: KernelBuilder,
    reducer: Reducer,
    states: Sequence[Buffer],
    at: Sequence[Index],
    lanes: int,
) -> None:
    """Leave the combination of `states[*at, :]` in each of its lanes."""
    lane = Var(lanes)
    for distance in _halvings(lanes):
        own = load_state(builder, states, (*at, lane), lane)
        other = load_state(builder, states, (*at, (lane + distance) % lanes), lane)
        store_state(builder, states, (*at, lane), reducer.combine(own, other), lane)


def combine_threads(
    builder: KernelBuilder,
    reducer: Reducer,
    shared: Sequence[Buffer],
    at: Sequence[Index],
    axis: int,
    nest: Nest,
) -> None:
    """Leave the combination along one thread axis of `shared[at]` at position 0 of that axis.

    `nest` opens the loops over the other variables in `at`. A fixed tree gives the same bits on
    every run.
    """
    thread, count = at[axis], shared[0].shape[axis]
    assert isinstance(count, int)
    for distance in _halvings(count):
        partner = (*at[:axis], thread + distance, *at[axis + 1 :])
        with builder.when(below(thread, min(distance, count - distance))), nest():
            own, other = load_state(builder, shared, at), load_state(builder, shared, partner)
            store_state(builder, shared, at, reducer.combine(own, other))
        count = distance
