"""The four ways to run rows: along or across them, on a CPU or on a GPU."""

import math

import attrs

from treadle.ir import DeviceClass, Index, Traits, ceil_div, product, tile_size
from treadle.plugins.reduce._rows import (
    ENOUGH_GROUPS,
    FEW_COLUMNS,
    ROW_BLOCK,
    SHORT,
    Rows,
    lanes_for,
)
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
_BATCH, _BATCHED_ROW = 8, 48  # rows, and their most elements. Tuned on softmax with AVX2
_HELD = 7  # the most vectors of one strip whose states stay in registers
_STREAMS = 4  # columns that a wide strip takes at once. One alone reads at half the speed on Zen 3
_CACHED = 4096  # elements of a block that all planes read, so that it stays in the first cache
_SHARING = 128  # planes that read such a block in turn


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
    shares_planes: bool = False
    """Whether what varies along the last row axis is the same in every plane of the others."""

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

    def _in_runs(
        self, member: Member, outer: list[str], axis: str, tile: list[str], most: int = _RUN
    ) -> str:
        """Reduce a long `axis` in runs, so that rounding errors do not pile up.

        Each place along the reduced axes in `tile` has an accumulator of its own. Gives the stage
        that takes in the elements.
        """
        stage, length = member.stage, self.extent(member, [*outer, axis])
        if not member.states:
            return stage
        runs = []
        if not (isinstance(length, int) and length <= most):
            last = self.extent(member, [axis])
            run = min(most, last) if isinstance(last, int) else most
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
        # Each pass over a short row waits for the one before, so let it take several rows.
        has_passes = sum(bool(member.columns) for member in self.members) > 1
        batch = min(height, _BATCH) if has_passes and row_length <= _BATCHED_ROW else 1
        for member in reversed(self.members):
            stage, cut = member.stage, len(member.columns) - member.contiguous
            self.schedule.apply(
                Merge(stage, self.rows, "row"),
                Split(stage, "row", height, "block", "own"),
                Split(stage, "own", batch, "batch", "in_block"),
                Reorder(stage, ["block", "batch", "in_block", *member.columns]),
                Bind(stage, "block", "group"),
            )
            self._attach(member, "batch")
            if not member.columns:
                continue
            self.schedule.apply(Merge(stage, member.columns[cut:], "column"))
            extent = self.extent(member, ["column"])
            lanes = tile_size(extent, self.lanes) if has_passes else lanes_for(extent, self.lanes)
            outer = member.columns[:cut]
            self.schedule.apply(Split(stage, "column", lanes, "pack", "lane"))
            vectors = _accumulators(extent, lanes, member.states, registers, self.limits)
            if vectors > 1:
                self.schedule.apply(Split(stage, "pack", vectors, "step", "vector"))
                for name in (stage, self._in_runs(member, outer, "step", ["vector", "lane"])):
                    self.schedule.apply(Unroll(name, "vector"), Vectorize(name, "lane"))
            else:
                self.schedule.apply(Vectorize(self._in_runs(member, outer, "pack", []), "lane"))

    def _cpu_across(self) -> None:
        """A group takes a block of rows in a few planes, and goes down it one strip at a time."""
        cut, first = len(self.rows) - self.contiguous_rows, self.members[0]
        planes, width = self.extent(first, self.rows[:cut]), self.extent(first, self.rows[cut:])
        length = self.extent(first, first.columns)
        lanes = lanes_for(width, self.lanes)
        vectors, strips = self._strips(planes, width, length, lanes)
        height = self._planes_in_group(planes, width, length, strips * vectors * lanes)
        for member in reversed(self.members):
            stage = member.stage
            self.schedule.apply(
                Merge(stage, self.rows[cut:], "row"),
                Merge(stage, self.rows[:cut], "plane"),
                Merge(stage, member.columns, "column"),
                Split(stage, "plane", height, "planes", "in_planes"),
                Split(stage, "row", strips * vectors * lanes, "block", "in_block"),
                Split(stage, "in_block", vectors * lanes, "strip", "in_strip"),
                Split(stage, "in_strip", lanes, "vector", "lane"),
                Reorder(stage, "planes block in_planes strip column vector lane".split()),
                Bind(stage, "planes", "group"),
                Bind(stage, "block", "group"),
            )
            # Unless one strip spans the width, each copy of a large body also needs a masked twin.
            spans = _is_at_most(width, vectors * lanes)
            if vectors <= _HELD and (member.states <= 2 or spans):  # the states stay in registers
                self.schedule.apply(Unroll(stage, "vector"))
            self.schedule.apply(Vectorize(stage, "lane"))
            self._attach(member, "strip")
            if self.extent(member, ["column"]) in range(2, SHORT + 1):
                self.schedule.apply(Unroll(stage, "column"))
            elif vectors > _HELD and member.states in (1, 2):
                self.schedule.apply(
                    Split(stage, "column", _STREAMS, "step", "stream"),
                    Reorder(stage, ["vector", "stream"]),
                    Unroll(stage, "stream"),
                )
                self._in_runs(member, [], "step", [], _RUN // _STREAMS)
            else:
                self._in_runs(member, [], "column", [])

    def _planes_in_group(self, planes: Index, width: Index, length: Index, block: int) -> int:
        """Enough to repay claiming the group, and more if they read the same block."""
        work = block * (length if isinstance(length, int) else _RUN)
        most = max(1, self.limits.elements // max(1, work))
        if self.shares_planes:
            blocks = planes * ceil_div(width, block)
            spare = blocks // ENOUGH_GROUPS if isinstance(blocks, int) else _SHARING
            most = max(most, min(spare, _SHARING))
        return tile_size(planes, most)

    def _strips(self, planes: Index, width: Index, length: Index, lanes: int) -> tuple[int, int]:
        """How many vectors wide a strip is, and how many strips make a block."""
        whole = ceil_div(width, lanes)
        if isinstance(whole, int) and whole <= _HELD:
            return max(whole, 1), 1
        most = self.limits.band
        if self.shares_planes and isinstance(length, int):
            most = _CACHED // max(length, 1)
        elif isinstance(count := planes * width, int):
            most = min(most, count // ENOUGH_GROUPS)
        wide = max(most // lanes, self.limits.accumulators)
        if isinstance(whole, int):
            wide = ceil_div(whole, ceil_div(whole, wide))  # blocks of equal width
        if not (self.shares_planes or _is_at_most(length, FEW_COLUMNS)):
            # Memory streams only in long runs, which is worth keeping the states in the cache.
            return wide, 1
        vectors = 1 if _is_at_most(length, SHORT) else self.limits.accumulators
        return vectors, ceil_div(wide, vectors)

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


def _is_at_most(extent: Index, limit: int) -> bool:
    return isinstance(extent, int) and extent <= limit
