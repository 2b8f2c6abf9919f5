"""`treadle tune`."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from treadle import InputError
from treadle.cli._feeds import read_feeds
from treadle.cli._programs import open_program, program_flags, tuning_from
from treadle.runtime._compiling._tuning_file import NONE, VARIABLE, default_file

if TYPE_CHECKING:
    from treadle.tuning._jobs import TrialRunner
    from treadle.tuning._search import Search

_SECONDS: dict[str, Any] = {
    "type": click.FloatRange(0, min_open=True),
    "metavar": "SECONDS",
    "show_default": True,
}


@click.command()
@program_flags
@click.option("--budget", default=120, **_SECONDS, help="How long to search.")
@click.option("--timeout", default=20, **_SECONDS, help="When a candidate counts as hung.")
@click.option("--restart", is_flag=True, help="Repeat the trials of earlier searches.")
@click.option(
    "--cluster", metavar="ADDRESS", help="A Dask scheduler, whose workers run the trials."
)
def tune(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
    budget: float,
    timeout: float,
    restart: bool,
    cluster: str | None,
    **options: Any,
) -> None:
    """Search for faster kernels for PROGRAM on this device, and store them for later compiles."""
    from treadle.tuning import _cluster, _groups, _jobs, _local, _report, _search, _store

    if not (math.isfinite(budget) and math.isfinite(timeout)):
        raise InputError("--budget and --timeout must be finite")
    named = os.environ.get(VARIABLE)
    with tuning_from(NONE):  # each candidate is measured against the first guess
        opened = open_program(program, **options)
        request = opened.request(read_feeds(opened, inputs, shapes))
    compiler, pipeline = opened.compiler, opened.compiler.runner.pipeline
    if (named := named or pipeline.tuning) == NONE:
        raise InputError(f"the tuning file is {NONE!r}, so name one with --tuning FILE")
    store = _store.Store(Path(os.path.expanduser(named)) if named else default_file())
    _, colon, selector = compiler.device.name.partition(":")
    setup = _jobs.Setup(
        f"{compiler.backend.qualified}{colon}{selector}",
        pipeline,
        compiler.threads,
        timeout,
        sum(array.nbytes for _, array in request.weights.arrays.values()),
    )
    with contextlib.ExitStack() as stack:
        runners: list[TrialRunner] = (
            stack.enter_context(_cluster.cluster_runners(cluster, setup, _tell))
            if cluster is not None
            else [_local.LocalRunner(setup)]
        )
        search = _search.Search(
            _groups.find_targets(compiler, request), store, _tell, resume=not restart
        )
        interrupted = _run(search, runners, budget)
    report = _report.report(search.studies, store, interrupted=interrupted)
    lines = _report.lines(report, restarted=restart)
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    if interrupted:
        sys.exit(128 + signal.SIGINT)


def _tell(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)  # as it is now: the bar replaces it while it shows


def _run(search: Search, runners: list[TrialRunner], budget: float) -> bool:
    """Search under a progress bar, and say whether that was interrupted."""
    from rich import console, progress

    class Elapsed(progress.BarColumn):
        def render(self, task: progress.Task) -> Any:
            bar = super().render(task)
            bar.update(task.elapsed or 0, budget)
            return bar

    terminal = console.Console(stderr=True)
    columns = Elapsed(), progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    bar = progress.Progress(
        *columns,
        console=terminal,
        transient=True,
        refresh_per_second=2,  # drawing takes a core from the trial
        disable=not terminal.is_terminal,
    )
    studies = search.studies
    try:
        with _sigterm_interrupts(), bar, contextlib.closing(search.run(runners, budget)) as jobs:
            task = bar.add_task("", total=budget)
            for study in jobs:
                trials = sum(len(each.finished) for each in studies)
                wins = sum(bool(each.stored and each.stored.candidate) for each in studies)
                place = f"group {studies.index(study) + 1} of {len(studies)}"
                bar.update(task, description=f"{trials} trials, {wins} winners; {place}")
    except KeyboardInterrupt:
        return True
    return False


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield
