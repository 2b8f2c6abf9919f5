"""The four ways to run rows: along or across them, on a CPU or on a GPU."""

import math

import attrs

from treadle.ir import DeviceClass, Index, Traits, ceil_div, product, tile_size
from treadle.plugins.reduce._rows import ENOUGH_GROUPS, ROW_BLOCK, SHORT, Rows
from treadle.schedule import (
    Bind,
    ComputeAt,
    Domain,
    Merge,
    Reorder,
    RFactor,
    Schedule,
    Split,
    Unroll,
    Vectorize,
)

_RUN = 256  # how many elements one accumulator adds in a row before it is set aside


@attrs.frozen
class Limits:
    """What tuning may vary, with the best guesses. Tuning files store these names."""

    elements: int = 8192  # of a CPU group: a few microseconds, well above the cost of claiming it
    accumulators: int = 4  # vectors of state: enough to hide the latency of an addition
    band: int = ROW_BLOCK  # the most rows that a CPU group takes side by side
    threads: int = 256  # more take a long row in fewer steps, and need more rounds to combine
    loads: int = 4  # about how many each thread of a GPU takes of its row

    @staticmethod
    def values(traits: Traits, *, across_rows: bool) -> dict[str, list[int]]:
        """Those that a recipe reads, and what each may be, with the best guess first."""
        guess = Limits()
        if traits.device_class is DeviceClass.GPU:
            threads = [min(count, traits.max_threads) for count in (guess.threads, 64, 128, 512)]
            return {"loads": [guess.loads, 1, 16], "threads": threads}
        accumulators = [guess.accumulators, 1, 2, 8]
        if across_rows:
            return {"accumulators": accumulators, "band": [guess.band, 16, 256]}
        return {"elements": [guess.elements, 2048, 65536], "accumulators": accumulators}


@attrs.frozen
class Member:
    """A stage, its column axes, how many of those at the end are contiguous, and how many
    scalars its reducer keeps, if it has one."""

    stage: str
    columns: list[str]
    contiguous: int
    states: int

    @classmethod
    def of(cls, rows: Rows, domain: Domain) -> "Member":
        columns = rows.columns(domain)
        contiguous = len(rows.group.contiguous(domain, columns))
        states = len(domain.reduction.identity) if domain.reduction else 0
        return cls(domain.name, columns, contiguous, states)


@attrs.frozen
class Nest:
    """Stages that become one kernel, inside the last of them. All have the axes `rows`."""

    schedule: Schedule
    members: list[Member]
    rows: list[str]
    contiguous_rows: int
    lanes: int
    limits: Limits

    def extent(self, member: Member, names: list[str]) -> Index:
        return product(self.schedule.axes(member.stage)[name] for name in names)

    def build(self, traits: Traits, *, across_rows: bool) -> None:
        if traits.device_class is DeviceClass.GPU:
            self._gpu(min(self.limits.threads, traits.max_threads), across_rows=across_rows)
        elif across_rows:
            self._cpu_across()
        else:
            self._cpu_along(traits.vector_registers)

    def _attach(self, member: Member, axis: str) -> None:
        if member is not self.members[-1]:
            self.schedule.apply(ComputeAt(member.stage, self.members[-1].stage, axis))

    def _in_runs(self, member: Member, outer: list[str], axis: str, tile: list[str]) -> str:
        """Reduce a long `axis` in runs, so that rounding errors do not pile up.

        Each place along the reduced axes in `tile` has an accumulator of its own. Gives the stage
        that takes in the elements.
        """
        stage, length = member.stage, self.extent(member, [*outer, axis])
        if not member.states:
            return stage
        runs = []
        if not (isinstance(length, int) and length <= _RUN):
            last = self.extent(member, [axis])
            run = min(_RUN, last) if isinstance(last, int) else _RUN
            self.schedule.apply(Split(stage, axis, run, "run", "rest"))
            runs = [*outer, "run"]
        if not runs and not tile:
            return stage
        self.schedule.apply(
            RFactor(stage, [*runs, *tile], f"{stage}.run"),
            ComputeAt(f"{stage}.run", stage, "run" if runs else "in_block"),
        )
        return f"{stage}.run"

    def _cpu_along(self, registers: int) -> None:
        first = self.members[0]
        length = self.extent(first, first.columns)
        row_length = max(1, length) if isinstance(length, int) else 1024
        most_rows = 2 ** int(math.log2(max(1, self.limits.elements // row_length)))
        height = tile_size(self.extent(first, self.rows), most_rows)
        for member in reversed(self.members):
            stage, cut = member.stage, len(member.columns) - member.contiguous
            self.schedule.apply(
                Merge(stage, self.rows, "row"),
                Split(stage, "row", height, "block", "in_block"),
                Reorder(stage, ["block", "in_block", *member.columns]),
                Bind(stage, "block", "group"),
            )
            self._attach(member, "in_block")
            if not member.columns:
                continue
            self.schedule.apply(Merge(stage, member.columns[cut:], "column"))
            extent = self.extent(member, ["column"])
            lanes, outer = tile_size(extent, self.lanes), member.columns[:cut]
            self.schedule.apply(Split(stage, "column", lanes, "pack", "lane"))
            vectors = _accumulators(extent, lanes, member.states, registers, self.limits)
            if vectors > 1:
                self.schedule.apply(Split(stage, "pack", vectors, "step", "vector"))
                for name in (stage, self._in_runs(member, outer, "step", ["vector", "lane"])):
                    self.schedule.apply(Unroll(name, "vector"), Vectorize(name, "lane"))
            else:
                self.schedule.apply(Vectorize(self._in_runs(member, outer, "pack", []), "lane"))

    def _cpu_across(self) -> None:
        cut, first = len(self.rows) - self.contiguous_rows, self.members[0]
        width, count = self.extent(first, self.rows[cut:]), self.extent(first, self.rows)
        lanes = tile_size(width, self.lanes)
        vectors, whole = self.limits.accumulators, ceil_div(width, lanes)
        vectors = min(vectors, whole) if isinstance(whole, int) and whole else vectors
        if isinstance(width, int) and isinstance(count, int):
            # Memory streams only in long runs, which is worth keeping the states in the cache.
            wide = min(width, self.limits.band, count // ENOUGH_GROUPS)
            if wide > vectors * lanes:
                blocks = ceil_div(width, wide)
                vectors = ceil_div(width, blocks * lanes)
        for member in reversed(self.members):
            stage = member.stage
            # Unless one block spans the width, each copy of a large body also needs a masked twin.
            is_small = member.states <= 2 or vectors == whole
            self.schedule.apply(
                Merge(stage, self.rows[cut:], "row"),
                Merge(stage, self.rows[:cut], "plane"),
                Merge(stage, member.columns, "column"),
                Split(stage, "row", vectors * lanes, "block", "in_block"),
                Split(stage, "in_block", lanes, "vector", "lane"),
                Reorder(stage, ["plane", "block", "column", "vector", "lane"]),
                Bind(stage, "plane", "group"),
                Bind(stage, "block", "group"),
            )
            if is_small and vectors <= self.limits.accumulators:  # the states stay in registers
                self.schedule.apply(Unroll(stage, "vector"))
            self.schedule.apply(Vectorize(stage, "lane"))
            self._attach(member, "block")
            if self.extent(member, ["column"]) in range(2, SHORT + 1):
                self.schedule.apply(Unroll(stage, "column"))
            else:
                self._in_runs(member, [], "column", [])

    def _gpu(self, threads: int, *, across_rows: bool) -> None:
        first = self.members[0]
        length, count = self.extent(first, first.columns), self.extent(first, self.rows)
        lanes = self.lanes if not across_rows and length % (32 * self.lanes) == 0 else 1
        # Across rows, a warp stays on 32 of them.
        most_along = max(1, threads // 32) if across_rows else threads
        along = tile_size(ceil_div(length, self.limits.loads * lanes), most_along)
        for member in reversed(self.members):
            stage = member.stage
            self.schedule.apply(
                Merge(stage, self.rows, "row"),
                Split(stage, "row", tile_size(count, threads // along), "block", "in_block"),
                Reorder(stage, ["block", "in_block", *member.columns]),
                Bind(stage, "block", "group"),
                Bind(stage, "in_block", "thread.x" if across_rows else "thread.y"),
            )
            self._attach(member, "in_block")
            if member.columns:
                self.schedule.apply(
                    Merge(stage, member.columns, "column"),
                    Split(stage, "column", lanes, "pack", "lane"),
                    Split(stage, "pack", along, "step", "thread"),
                    Bind(stage, "thread", "thread.y" if across_rows else "thread.x"),
                    Vectorize(stage, "lane"),
                )
                steps = self.extent(member, ["step"])
                if isinstance(steps, int) and steps <= 8:
                    self.schedule.apply(Unroll(stage, "step"))
                elif member.states and not (isinstance(steps, int) and steps <= _RUN):
                    self.schedule.apply(
                        Split(stage, "step", _RUN, "run", "rest"),
                        RFactor(stage, ["run"], f"{stage}.run"),
                        ComputeAt(f"{stage}.run", stage, "run"),
                    )


def _accumulators(extent: Index, lanes: int, states: int, registers: int, limits: Limits) -> int:
    """How many vectors a reduction along a row takes in side by side.

    Each costs a copy of the code and a step at the end, so short or ragged rows get fewer.
    """
    if not states or not isinstance(extent, int):
        return 1
    most = min(limits.accumulators, registers // (2 * states), extent // (4 * lanes))
    even = (count for count in range(most, 1, -1) if extent % (count * lanes) == 0)
    return next(even, max(most, 1) if extent >= 32 * lanes else 1)
