"""Write the loops of a reduction, with enough partial results to hide the latency of its op."""

from collections.abc import Callable, Sequence

import attrs

from treadle.ir import (
    Access,
    Buffer,
    Index,
    IndexValue,
    LoopKind,
    Permute,
    Reduce,
    State,
    Var,
    flatten,
)
from treadle.plugins.loops._sequential._code import Place
from treadle.plugins.loops._sequential._sweeps import Sweep


@attrs.frozen
class Reduction:
    """`operands` computes their elements at the sweep's current indices."""

    node: Reduce
    sweep: Sweep
    operands: Callable[[], State]
    targets: Sequence[Place]

    @property
    def _kept(self) -> list[int]:
        return [axis for axis in range(len(self.sweep.shape)) if axis not in self.node.axes]

    def write(self) -> None:
        with self.sweep.loops(self._kept):
            if self.sweep.vectors.axis in self._kept:
                self._results_in_lanes()
            else:
                self._shares_in_lanes()

    def _results_in_lanes(self) -> None:
        """Each lane has a result of its own, as in `v @ m`."""
        sweep = self.sweep
        for stretch in sweep.stretches(masks_tail=True):
            states = self._states(stretch.copies, stretch.lanes)
            with sweep.lanes(stretch) as (first, lane):
                with sweep.copies(stretch, first, lane) as copy:
                    self._save(states, (copy, lane), self.node.identity)
                with sweep.loops(self.node.axes), sweep.copies(stretch, first, lane) as copy:
                    self._absorb(states, (copy, lane))
                with sweep.copies(stretch, first, lane) as copy:
                    self._finish(self._load(states, (copy, lane)))

    def _shares_in_lanes(self) -> None:
        """Each lane has a share of one result, as in `v @ w`."""
        sweep, builder = self.sweep, self.sweep.code.builder
        stretches = sweep.stretches()
        by_lanes: dict[int, list[Buffer]] = {}
        for stretch in stretches:  # the first of each width has the most copies
            if stretch.lanes not in by_lanes:
                states = by_lanes[stretch.lanes] = self._states(stretch.copies, stretch.lanes)
                with (
                    builder.loop(stretch.copies, LoopKind.UNROLL) as copy,
                    builder.loop(stretch.lanes, LoopKind.VECTOR) as lane,
                ):
                    self._save(states, (copy, lane), self.node.identity)
        with sweep.loops(self.node.axes):
            for stretch in stretches:
                with (
                    sweep.lanes(stretch) as (first, lane),
                    sweep.copies(stretch, first, lane) as copy,
                ):
                    self._absorb(by_lanes[stretch.lanes], (copy, lane))
        totals = [self._total(states) for states in by_lanes.values()]
        self._finish(self._combined(totals) if totals else self.node.identity)

    def _states(self, copies: int, lanes: int) -> list[Buffer]:
        builder = self.sweep.code.builder
        return [builder.private(one.dtype, [copies, lanes], "state") for one in self.node.identity]

    def _load(self, states: Sequence[Buffer], at: tuple[Index, Index]) -> State:
        return tuple(self.sweep.code.builder.load(buffer[at]) for buffer in states)

    def _save(self, states: Sequence[Buffer], at: tuple[Index, Index], state: State) -> None:
        for buffer, part in zip(states, state, strict=True):
            self.sweep.code.builder.store(buffer[at], part)

    def _absorb(self, states: Sequence[Buffer], at: tuple[Index, Index]) -> None:
        node, sweep = self.node, self.sweep
        reduced = tuple(sweep.code.index(sweep.shape[axis]) for axis in node.axes)
        position = IndexValue(flatten(tuple(sweep.at[axis] for axis in node.axes), reduced))
        incoming = node.reducer.lift(self.operands(), position)
        self._save(states, at, node.reducer.combine(self._load(states, at), incoming))

    def _combined(self, states: Sequence[State]) -> State:
        """In pairs, so that few steps wait for one another."""
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        left, right = self._combined(states[:half]), self._combined(states[half:])
        return tuple(map(self.sweep.code.builder.let, self.node.reducer.combine(left, right)))

    def _total(self, states: Sequence[Buffer]) -> State:
        builder, (copies, lanes) = self.sweep.code.builder, states[0].shape
        assert isinstance(copies, int)
        assert isinstance(lanes, int)
        lane = Var(lanes) if lanes > 1 else None
        vectors = [
            tuple(builder.load(Access(buffer, (copy, lane or 0), (), lane)) for buffer in states)
            for copy in range(copies)
        ]
        state = self._combined(vectors)
        while (lanes := lanes // 2) > 0:
            halves = [
                tuple(builder.let(Permute(part, tuple(range(k, k + lanes)))) for part in state)
                for k in (0, lanes)
            ]
            state = self._combined(halves)
        return state

    def _finish(self, state: State) -> None:
        at = [self.sweep.at[axis] for axis in self._kept]
        for target, result in zip(self.targets, self.node.reducer.finish(state), strict=True):
            self.sweep.code.builder.store(target.at(at), result)
