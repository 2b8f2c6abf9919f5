"""Combine the partial states of a reduction across the lanes of a vector and across threads."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs

from treadle.ir import (
    SUBGROUP,
    Access,
    Buffer,
    Index,
    KernelBuilder,
    Load,
    Reducer,
    Shuffle,
    Space,
    State,
    Var,
    at_most,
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
    """The powers of two below `count`, the greatest first: the distances of a tree's rounds."""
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


@attrs.frozen
class Threads:
    """The threads of a group. They combine by a fixed tree, so every run gives the same bits."""

    builder: KernelBuilder
    reducer: Reducer
    axes: Sequence[tuple[Index, int]]  # the variable and the extent of each
    nest: Nest  # opens the loops over the tile of results that each thread holds

    def combine(
        self,
        states: Sequence[Buffer],
        at: Sequence[Index],
        rank: int,
        along: list[int],
        shuffles: bool,
    ) -> tuple[tuple[Buffer, ...], tuple[Index, ...]]:
        """Combine `states[at]` along some thread axes, and say where every thread finds that.

        The first `rank` indices are those of the tile.
        """
        extents = [extent for _, extent in self.axes]
        whole_subgroups = math.prod(extents) % SUBGROUP == 0 and extents[-1].bit_count() == 1
        if shuffles and whole_subgroups and along == [len(extents) - 1]:
            return self._by_shuffles(states, at, rank), tuple(at[:rank])
        builder, shared = self.builder, _like(states, rank, extents, Space.LOCAL)
        own = [*at[:rank], *(var for var, _ in self.axes)]
        with self.nest():
            store_state(builder, shared, own, load_state(builder, states, at))
        for axis in along:
            (thread, count), place = self.axes[axis], rank + axis
            for distance in _halvings(count):
                partner = (*own[:place], thread + distance, *own[place + 1 :])
                with builder.when(below(thread, min(distance, count - distance))), self.nest():
                    pair = load_state(builder, shared, own), load_state(builder, shared, partner)
                    store_state(builder, shared, own, self.reducer.combine(*pair))
                count = distance
        return shared, tuple(0 if k - rank in along else index for k, index in enumerate(own))

    def _by_shuffles(
        self, states: Sequence[Buffer], at: Sequence[Index], rank: int
    ) -> tuple[Buffer, ...]:
        """Within each subgroup, then through local memory between the subgroups of a row."""
        builder, (*rows, (thread, count)) = self.builder, self.axes
        totals, subgroups = _like(states, rank, [], Space.PRIVATE), count // SUBGROUP
        with self.nest():
            state = self._butterfly(load_state(builder, states, at), min(count, SUBGROUP))
            store_state(builder, totals, at[:rank], state)
        if subgroups > 1:
            shared = _like(states, rank, [*(extent for _, extent in rows), subgroups], Space.LOCAL)
            row = (*at[:rank], *(var for var, _ in rows))
            with builder.when(at_most(thread % SUBGROUP, 0)), self.nest():
                state = load_state(builder, totals, at[:rank])
                store_state(builder, shared, (*row, thread // SUBGROUP), state)
            with self.nest():
                state = load_state(builder, shared, (*row, thread % subgroups))
                store_state(builder, totals, at[:rank], self._butterfly(state, subgroups))
        return totals

    def _butterfly(self, state: State, count: int) -> State:
        for distance in _halvings(count):
            other = tuple(self.builder.let(Shuffle(part, distance)) for part in state)
            state = tuple(map(self.builder.let, self.reducer.combine(state, other)))
        return state


def _like(
    states: Sequence[Buffer], rank: int, extents: list[int], space: Space
) -> tuple[Buffer, ...]:
    return tuple(Buffer(b.dtype, (*b.shape[:rank], *extents), space, "partial") for b in states)
