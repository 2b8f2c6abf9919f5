"""The four ways to run rows: along or across them, on a CPU or on a GPU."""

import attrs

from treadle.ir import DeviceClass, Index, Traits, ceil_div, product, tile_size
from treadle.plugins.reduce._rows import Rows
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

_GROUP_ELEMENTS = 8192  # on a CPU: a few microseconds, well above the cost of claiming a group
_RUN = 256  # how many elements one accumulator adds in a row before it is set aside
_THREADS = 256


@attrs.frozen
class Member:
    """A stage, its column axes, and how many of those at the end are contiguous."""

    stage: str
    columns: list[str]
    contiguous: int
    reduces: bool

    @classmethod
    def of(cls, rows: Rows, domain: Domain) -> "Member":
        columns = rows.columns(domain)
        contiguous = len(rows.group.contiguous(domain, columns))
        return cls(domain.name, columns, contiguous, domain.reduction is not None)


@attrs.frozen
class Nest:
    """Stages that become one kernel. The last is the host, and all have the axes `rows`."""

    schedule: Schedule
    members: list[Member]
    rows: list[str]
    contiguous_rows: int
    lanes: int

    def extent(self, member: Member, names: list[str]) -> Index:
        return product(self.schedule.axes(member.stage)[name] for name in names)

    def build(self, traits: Traits, *, side_by_side: bool) -> None:
        if traits.device_class is DeviceClass.GPU:
            self._gpu(min(_THREADS, traits.max_threads), side_by_side=side_by_side)
        elif side_by_side:
            self._cpu_across()
        else:
            self._cpu_along()

    def _host(self, member: Member, axis: str) -> None:
        if member is not self.members[-1]:
            self.schedule.apply(ComputeAt(member.stage, self.members[-1].stage, axis))

    def _in_runs(self, member: Member, outer: list[str], run: int) -> tuple[str, str]:
        """Reduce a long `column` in runs, so that rounding errors do not pile up.

        Gives the stage and the axis that are left to be scheduled.
        """
        stage, length = member.stage, self.extent(member, [*outer, "column"])
        if not member.reduces or (isinstance(length, int) and length <= run):
            return stage, "column"
        column = self.extent(member, ["column"])
        self.schedule.apply(
            Split(
                stage, "column", min(run, column) if isinstance(column, int) else run, "run", "rest"
            ),
            RFactor(stage, [*outer, "run"], f"{stage}.run"),
            ComputeAt(f"{stage}.run", stage, "run"),
        )
        return f"{stage}.run", "rest"

    def _cpu_along(self) -> None:
        first = self.members[0]
        length = self.extent(first, first.columns)
        height = max(1, _GROUP_ELEMENTS // max(1, length)) if isinstance(length, int) else 8
        height = tile_size(self.extent(first, self.rows), 1 << height.bit_length() - 1)
        for member in reversed(self.members):
            stage, cut = member.stage, len(member.columns) - member.contiguous
            self.schedule.apply(
                Merge(stage, self.rows, "row"),
                Split(stage, "row", height, "band", "line"),
                Reorder(stage, ["band", "line", *member.columns]),
                Bind(stage, "band", "group"),
            )
            self._host(member, "line")
            if member.columns:
                self.schedule.apply(Merge(stage, member.columns[cut:], "column"))
                lanes = tile_size(self.extent(member, ["column"]), self.lanes)
                stage, axis = self._in_runs(member, member.columns[:cut], _RUN * lanes)
                self.schedule.apply(
                    Split(stage, axis, lanes, "step", "lane"), Vectorize(stage, "lane")
                )

    def _cpu_across(self) -> None:
        cut = len(self.rows) - self.contiguous_rows
        width = self.extent(self.members[0], self.rows[cut:])
        lanes = tile_size(width, self.lanes)
        vectors = tile_size(ceil_div(width, lanes), 4)
        for member in reversed(self.members):
            stage = member.stage
            self.schedule.apply(
                Merge(stage, self.rows[cut:], "row"),
                Merge(stage, self.rows[:cut], "plane"),
                Merge(stage, member.columns, "column"),
                Split(stage, "row", vectors * lanes, "band", "line"),
                Split(stage, "line", lanes, "vector", "lane"),
                Reorder(stage, ["plane", "band", "column", "vector", "lane"]),
                Bind(stage, "plane", "group"),
                Bind(stage, "band", "group"),
                Unroll(stage, "vector"),
                Vectorize(stage, "lane"),
            )
            self._host(member, "band")
            self._in_runs(member, [], _RUN)

    def _gpu(self, threads: int, *, side_by_side: bool) -> None:
        first = self.members[0]
        length, count = self.extent(first, first.columns), self.extent(first, self.rows)
        lanes = self.lanes if not side_by_side and length % (32 * self.lanes) == 0 else 1
        # Each thread gets about four loads of its row; across rows, a warp stays on 32 of them.
        along = tile_size(
            ceil_div(length, 4 * lanes), max(1, threads // (32 if side_by_side else 1))
        )
        row_role, column_role = (
            ("thread.x", "thread.y") if side_by_side else ("thread.y", "thread.x")
        )
        for member in reversed(self.members):
            stage = member.stage
            self.schedule.apply(
                Merge(stage, self.rows, "row"),
                Split(stage, "row", tile_size(count, threads // along), "block", "line"),
                Reorder(stage, ["block", "line", *member.columns]),
                Bind(stage, "block", "group"),
                Bind(stage, "line", row_role),  # type: ignore[arg-type]
            )
            self._host(member, "line")
            if member.columns:
                self.schedule.apply(Merge(stage, member.columns, "column"))
                self.schedule.apply(
                    Split(stage, "column", lanes, "pack", "lane"),
                    Split(stage, "pack", along, "step", "thread"),
                    Bind(stage, "thread", column_role),  # type: ignore[arg-type]
                    Vectorize(stage, "lane"),
                )
                steps = self.extent(member, ["step"])
                if isinstance(steps, int) and steps <= 8:
                    self.schedule.apply(Unroll(stage, "step"))
                elif member.reduces and not (isinstance(steps, int) and steps <= _RUN):
                    self.schedule.apply(
                        Split(stage, "step", _RUN, "run", "rest"),
                        RFactor(stage, ["run"], f"{stage}.run"),
                        ComputeAt(f"{stage}.run", stage, "run"),
                    )
