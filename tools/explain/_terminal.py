"""The report as lines for a terminal: a summary, or the parts that were asked for."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import click

from treadle import InputError
from treadle.explain._report import (
    Boundary,
    GroupReport,
    HostCallReport,
    KernelReport,
    Report,
    StepReport,
)
from treadle.pipeline import near_match

Line: TypeAlias = str | tuple[str, str]  # text, or text and its style
T = TypeVar("T")

_ROWS = 10
_OPS_SHOWN = 5
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def render(lines: Iterable[Line]) -> str:
    """Every line passes through here, so that no name can move the cursor or start a line."""
    shown = []
    for line in lines:
        text, style = (line, "") if isinstance(line, str) else line
        if not text.isprintable():
            text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        if style:
            text = click.style(text, bold=True) if style == "bold" else click.style(text, fg=style)
        shown.append(text)
    return "\n".join(shown).strip("\n")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('h') else 's'}"


def _heading(text: str) -> Iterator[Line]:
    yield from ("", (text, "bold"))


def _block(text: str, indent: str = "  ") -> Iterator[Line]:
    return (indent + line for line in text.split("\n"))


def _table(title: str, columns: str, rows: Sequence[Sequence[object]], most: int) -> Iterator[Line]:
    """A column whose name starts with `>` is set flush right."""
    if not rows:
        return
    names = columns.split()
    cells = [[name.lstrip(">") for name in names], *([*map(str, row)] for row in rows[:most])]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from _heading(title)
    for row in cells:
        parts = zip(row, widths, names, strict=True)
        yield "".join(
            f"  {c.rjust(w) if n[0] == '>' else c.ljust(w)}" for c, w, n in parts
        ).rstrip()
    if len(rows) > most:
        yield f"  ... and {len(rows) - most} more"


def _op_names(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_OPS_SHOWN]) or "a copy"
    return f"{shown} and {len(names) - _OPS_SHOWN} more" if len(names) > _OPS_SHOWN else shown


def _ops(group: GroupReport) -> str:
    return _op_names([op.name for op in group.ops])


def _host_call_table(calls: Sequence[HostCallReport]) -> Iterator[Line]:
    rows = [
        (
            call.group,
            call.name,
            "on load" if call.on_load else _duration(call.seconds),
            "copied" if call.copies else "in place",
            f"{', '.join(call.operands)} -> {', '.join(call.results)}",
        )
        for call in calls
    ]
    return _table("Host calls", ">group function >time arrays types", rows, len(rows))


def plan_detail(steps: Sequence[StepReport]) -> Iterator[Line]:
    def row(step: StepReport) -> Sequence[object]:
        timed = ("", "") if step.launches is None else (step.launches, _duration(step.seconds))
        return (*timed, "  " * step.depth + step.text)

    return _table("Plan", ">launches >time step", [*map(row, steps)], len(steps))


def plan_outline(steps: Sequence[StepReport]) -> Iterator[Line]:
    """A plan's loops, branches and run-time sizes, with one line for the launches between them."""
    if all(step.kind == "launch" for step in steps):
        return
    outline: list[StepReport] = []
    shown = (step for step in steps if step.kind != "upkeep")
    for (kind, depth), run in itertools.groupby(shown, lambda step: (step.kind, step.depth)):
        stretch = list(run)
        if kind == "launch":
            names = _op_names([step.text.rpartition("(")[0] for step in stretch])
            count, seconds = (
                sum(s.launches or 0 for s in stretch),
                sum(s.seconds or 0 for s in stretch),
            )
            is_timed = stretch[0].launches is not None
            stretch = [
                StepReport(
                    depth, kind, names, count if is_timed else None, seconds if is_timed else None
                )
            ]
        outline += stretch
    yield from plan_detail(outline)


def _edges(boundaries: Sequence[Boundary], most: int) -> str:
    shown = [f"{b.producer}>{b.consumer}" for b in boundaries[:most]]
    return " ".join([*shown, "..."] if len(boundaries) > most else shown)


def summary(report: Report, everything: bool) -> Iterator[Line]:
    most = len(report.groups) + len(report.kernels) if everything else _ROWS
    launches = sum(kernel.launches for kernel in report.kernels)
    yield f"{report.program} on {report.device}", "bold"
    yield (
        f"  {_count(report.ops, 'op')} in {_count(len(report.groups), 'group')};"
        f" {_count(len(report.kernels), 'kernel')}, {_count(launches, 'launch')} a call"
    )
    yield "  Compile: " + ", ".join(f"{k} {_duration(s)}" for k, s in report.phases.items())
    call = "" if report.call_seconds is None else f"Call: {_duration(report.call_seconds)}. "
    yield from _block(call + report.timing)
    yield from _heading(f"Cache: {report.cache.status}")
    yield f"  {report.cache.reason}"
    yield from (f"    {found.part}: {found.detail}" for found in report.cache.differences)
    groups = report.groups
    if ranked := len(groups) > most and report.call_seconds is not None:
        groups = sorted(groups, key=lambda group: -(group.seconds or 0))
    rows: list[Sequence[object]] = [
        (
            g.number,
            "on load" if g.on_load else _duration(g.seconds),
            ",".join(map(str, [*g.reads[:4], "..."] if len(g.reads) > 4 else g.reads)) or "-",
            ",".join(map(str, g.kernels)) or "-",
            _ops(g),
        )
        for g in groups
    ]
    title = "Groups, slowest first" if ranked else "Groups"
    yield from _table(title, ">group >time reads kernels ops", rows, most)
    reasons = collections.defaultdict(list)
    for boundary in report.boundaries:
        reasons[boundary.reason].append(boundary)
    ordered = sorted(reasons.items(), key=lambda item: -len(item[1]))
    rows = [(len(b), why, _edges(b, len(b) if everything else 3)) for why, b in ordered]
    yield from _table("Not fused", ">edges reason groups", rows, most)
    rows = [
        (p.name, p.level, _duration(p.seconds), f"+{p.added} -{p.removed}", notes or "")
        for p in report.passes
        for notes in [sum(len(run.notes) for run in p.runs)]
    ]
    columns = "pass level >time lines"
    if any(row[-1] for row in rows):
        columns += " notes"
    yield from _table("Passes", columns, [row[: len(columns.split())] for row in rows], len(rows))
    rows = []
    for k in sorted(report.kernels, key=lambda kernel: -(kernel.seconds or 0)):
        scheduler = f"{k.scheduler} (tuned)" if k.tuned else k.scheduler
        runs = "on load" if k.launches_on_load and not k.launches else k.launches
        rows.append((k.number, k.label, scheduler, runs, len(k.barriers), _duration(k.seconds)))
    yield from _table("Kernels", ">kernel label scheduler >launches >barriers >time", rows, most)
    yield from _host_call_table(report.host_calls)
    yield from plan_outline(report.plan)
    yield from ("", "For more: --group N, --kernel N, --pass NAME, --plan, --all, or --html FILE")


def _pick(items: Sequence[T], number: int, noun: str) -> T:
    if number >= len(items):
        have = f"They go from 0 to {len(items) - 1}" if items else "The program has none"
        raise InputError(f"there is no {noun} {number}. {have}.")
    return items[number]


def group_detail(report: Report, number: int) -> Iterator[Line]:
    group = _pick(report.groups, number, "group")
    yield from _heading(f"Group {number}: {_ops(group)}")
    yield from (f"  argument {text}" for text in group.arguments)
    yield from (f"  weight {text}" for text in group.weights)
    yield from (f"  kernel {k}: {_facts(report.kernels[k])}" for k in group.kernels)
    yield from itertools.chain(*map(_block, group.notes), [""], _block(group.ir))
    for edge in report.boundaries:
        if number in (edge.producer, edge.consumer):
            role, other = ("producer", edge.producer)
            if other == number:
                role, other = "consumer", edge.consumer
            yield from _heading(f"Not fused with {role} {other} ({_ops(report.groups[other])})")
            yield from (f"  {edge.reason}", *(f"    {detail}" for detail in edge.details))


def _facts(kernel: KernelReport) -> str:
    facts = [kernel.label, kernel.grid]
    if kernel.launches:
        time = "" if kernel.seconds is None else f", {_duration(kernel.seconds)} in all"
        facts.append(f"{_count(kernel.launches, 'launch')} a call{time}")
    if kernel.launches_on_load:
        facts.append(f"{_count(kernel.launches_on_load, 'launch')} on load")
    return "; ".join(facts)


def kernel_detail(report: Report, number: int) -> Iterator[Line]:
    kernel = _pick(report.kernels, number, "kernel")
    yield from _heading(f"Kernel {number}: {_facts(kernel)}")
    yield f"  for groups: {', '.join(map(str, kernel.groups)) or 'none; it copies an array'}"
    yield from _heading(f"Schedule, by {kernel.scheduler}")
    if kernel.tuned:
        yield f"  Tuned: {kernel.tuned}"
    if kernel.steps is None:
        yield "  The scheduler builds this loop nest directly, with no steps."
    yield from (f"  {step}" for step in kernel.steps or ())
    yield from ("", *_block(kernel.loops or kernel.ir))
    yield from _heading("Barriers")
    yield from (f"  {reason}" for reason in kernel.barriers or ["none"])
    yield from (*_heading("Source"), *_block(kernel.source))


def pass_detail(report: Report, name: str) -> Iterator[Line]:
    names = [found.name for found in report.passes]
    if name not in names:
        raise InputError(f"no pass named {name!r} has run. {near_match(name, names)}")
    for found in (found for found in report.passes if found.name == name):
        yield from _heading(f"Pass {name} from {found.owner}: {_duration(found.seconds)}")
        runs = [run for run in found.runs if run.diff.lines or run.notes]
        for run in runs:
            yield f"{run.subject}: +{run.diff.added} -{run.diff.removed}", "bold"
            yield from itertools.chain(*(_block(f"note: {note}") for note in run.notes))
            yield from ((line, _DIFF_STYLES.get(line[0], "")) for line in run.diff.lines)
        if not runs:
            yield "  It changed nothing."
