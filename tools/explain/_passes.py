"""Report what each pass did, from the events of a compile."""

import functools
from collections.abc import Callable, Container, Iterator

from treadle.explain._diff import Diff, diff
from treadle.explain._plan import format_plan
from treadle.explain._record import Recording
from treadle.explain._report import PassReport, PassRun
from treadle.ir import Graph, Kernel, Plan, format_graph, format_kernel
from treadle.pipeline import digest
from treadle.pipeline._config import Pipeline
from treadle.pipeline._extensions import Note, level_of
from treadle.pipeline._runner import Event


def format_note(note: Note) -> str:
    return "\n  ".join([note.text, *note.details])


def _subjects(found: Recording, events: list[Event], per_kernel: int) -> Iterator[str]:
    """What each event worked on. A kernel is known by what its last pass made of it."""
    numbers = {
        code.digest: k for k, code in enumerate(found.program.kernels if found.program else ())
    }
    for start in range(0, len(events), per_kernel):
        final = events[start + per_kernel - 1].after
        number = numbers.get(digest(final))
        yield final.label if number is None else f"kernel {number} ({final.label})"


def report_passes(found: Recording, pipeline: Pipeline, drawn: Container[int]) -> list[PassReport]:
    """`drawn` has the `id` of each note that is shown on the graph instead."""

    @functools.cache  # by identity: a pass's result is the next one's input
    def text(ir: Graph | Kernel) -> str:
        return format_graph(ir) if isinstance(ir, Graph) else format_kernel(ir)

    def run(event: Event, subject: str) -> PassRun:
        show: Callable[..., str] = format_plan if isinstance(event.before, Plan) else text
        same = event.before is event.after
        change = Diff() if same else diff(show(event.before), show(event.after))
        notes = [format_note(note) for note in event.notes if id(note) not in drawn]
        return PassRun(subject, event.seconds, change, notes)

    reports = []
    for level, kind in (("graph", Graph), ("kernel", Kernel), ("plan", Plan)):
        entries = [entry for entry in pipeline.passes if level_of(type(entry.item)) == level]
        events = [event for event in found.events if isinstance(event.before, kind)]
        if not events:
            continue
        subjects = [*_subjects(found, events, len(entries))] if kind is Kernel else [level]
        for position, entry in enumerate(entries):
            own = zip(subjects, events[position :: len(entries)], strict=True)
            runs = [run(event, subject) for subject, event in own]
            added, removed = sum(r.diff.added for r in runs), sum(r.diff.removed for r in runs)
            seconds = sum(r.seconds for r in runs)
            reports.append(
                PassReport(entry.name, entry.owner, level, seconds, added, removed, runs)
            )
    return reports
