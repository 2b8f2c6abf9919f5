"""`treadle verify`."""

import atexit
import inspect
import itertools
import json
import math
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import attrs
import click

from treadle import InputError, IRError, Model
from treadle.cli._feeds import read_feeds
from treadle.cli._output import check_output, writing
from treadle.cli._programs import Program, open_program, program_flags
from treadle.cli._status import showing_status
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._case import Case
from treadle.diagnosis._diagnose import SEARCH_SECONDS, Diagnosis, Finding, diagnose
from treadle.diagnosis._expected import Expected
from treadle.diagnosis._front_end import FrontEnd, as_a_call_would, imported, traced
from treadle.diagnosis._isolation import THREAD_NAME
from treadle.diagnosis._reproducer import reproducer
from treadle.diagnosis._results import Approximation
from treadle.ir import format_graph, parse_graph
from treadle.pipeline._compare import TOLERANCE
from treadle.runtime._compiling._compiler import Compiler

_MOST_SHOWN = 40  # ops
_MISMATCH, _UNDECIDED = 1, 3  # exit statuses. Click has 2 for a wrong use.


@click.command()
@program_flags
@click.option(
    "--expect",
    metavar="FILE.npz",
    help="Another engine's outputs for these inputs, against which the import is checked.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1),
    default=TOLERANCE,
    show_default=True,
    help="The relative L2 error that passes.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    help=f"How long it may take in all. Default: {SEARCH_SECONDS} from the first mismatch on.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.py",
    help="Where to write the reproducer. Default: a new reproducer.py.",
)
def verify(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
    expect: str | None,
    tolerance: float,
    seconds: float | None,
    output: Path | None,
    **options: Any,
) -> None:
    """Compare PROGRAM with the reference. On a mismatch, name the culprit and shrink the graph."""
    check_output(output, program, [*inputs, expect or ""], options["pipeline"])
    if math.isnan(tolerance) or math.isnan(seconds or 0):
        raise InputError("--tolerance and --seconds must be numbers")
    diagnosis = Diagnosis(None, ())
    unfinished: str | None = None
    with showing_status() as listener:
        budget = Budget(listener).at_most(seconds or math.inf)
        listener.stage("Reading the program")
        expected = None if expect is None else Expected.of(expect)
        opened = open_program(program, **options)
        feeds = read_feeds(opened, inputs, shapes)
        search = SEARCH_SECONDS if seconds is None else seconds

        def attempt(exact_because: str | None) -> tuple[Case, FrontEnd, str | None]:
            nonlocal diagnosis, unfinished
            case, front_end = _read(opened, feeds, expected, exact_because)
            try:
                diagnosis = diagnose(
                    case, opened.compiler, tolerance, search, budget=budget, front_end=front_end
                )
            except OutOfTimeError:
                unfinished = listener.activity
            return case, front_end, exact_because

        case, front_end, exact_because = as_a_call_would(attempt)
    finding, approximations = diagnosis.finding, diagnosis.approximations
    found: dict[str, Any] = {
        "ok": not (finding or unfinished),
        "ops": case.ops,
        "timed_out": finding.timed_out if finding else bool(unfinished),
        "unchecked": front_end.title if front_end.unchecked else None,
        "approximations": list(map(attrs.asdict, approximations)),
    }
    if not as_json:
        _report_approximations(approximations)
    if finding:
        found |= _as_json(finding)
        _report_mismatch(found, finding, opened.compiler, tolerance, output, as_json=as_json)
        _exit(_MISMATCH)
    if unfinished:
        message = (
            f"undecided: the checks did not end in {seconds:g} s."
            f" Give more --seconds, or none.\nIt was stopped at: {unfinished}"
        )
    else:
        message = _agreement(opened.compiler, found["ops"], front_end, exact=not approximations)
        if exact_because:
            message += (
                "\nNot checked: the program that other inputs get. These are traced again with"
                f" their real numbers, because of {exact_because}."
            )
    click.echo(json.dumps(found | {"message": message}, indent=2) if as_json else message)
    if unfinished:
        _exit(_UNDECIDED)


def _read(
    program: Program, feeds: Mapping[str, Any], expected: Expected | None, exact_because: str | None
) -> tuple[Case, FrontEnd]:
    if isinstance(program.subject, Model):
        return imported(program.subject, feeds, expected)
    bound = inspect.BoundArguments(program.subject._signature, dict(feeds))
    with program.locating():
        return traced(program.subject, bound.args, bound.kwargs, expected, exact_because)


def _agreement(compiler: Compiler, ops: int, front_end: FrontEnd, *, exact: bool) -> str:
    agreed = f"ok: {compiler.device.name} agrees with the reference on {ops} ops"
    if not exact:
        agreed += " but for the approximate steps"
    if not front_end.unchecked:
        return f"{agreed}, and the reference with {front_end.oracle}"
    return (
        f"{agreed}\nNot checked: {front_end.title}, since {front_end.unchecked}. The reference"
        " starts from the graph that it made, so a wrong converter would pass. To check it, give"
        " another engine's outputs with --expect FILE.npz."
    )


def _report_approximations(approximations: Sequence[Approximation]) -> None:
    for measured in approximations:
        click.echo(f"approximate: {measured.step} adds a relative error of {measured.error:.2g}")
        if measured.includes_backend:
            click.echo("  That includes any error of the backend: it was too much to interpret.")


def _as_json(finding: Finding) -> dict[str, Any]:
    graph = finding.case.graph
    return {
        "culprit": finding.culprit,
        "message": finding.message,
        "shrunk_ops": finding.case.ops,
        "graph": format_graph(graph),
    }


def _report_mismatch(
    found: Mapping[str, Any],
    finding: Finding,
    compiler: Compiler,
    tolerance: float,
    output: Path | None,
    *,
    as_json: bool,
) -> None:
    """The finding is printed first, since the reproducer may be long or fail to be written."""
    if not as_json:
        click.echo(f"{finding.message}\n")
        if not finding.in_front_end:
            click.echo(f"It shows on {found['shrunk_ops']} of the {found['ops']} ops.")
            click.echo(
                f"\n{found['graph'].strip()}\n" if found["shrunk_ops"] <= _MOST_SHOWN else ""
            )
    path, obstacle = None, _obstacle(finding, found["graph"], compiler)
    if not obstacle:
        path = str(_write(reproducer(finding, compiler, tolerance), output))
    if as_json:
        click.echo(json.dumps({**found, "reproducer": path}, indent=2))
    elif path:
        click.echo(f"To see it again: python {path}")
    else:
        click.echo(f"There is no reproducer, since {obstacle}.")


def _obstacle(finding: Finding, graph_text: str, compiler: Compiler) -> str | None:
    """Why a reproducer could not run."""
    if finding.in_front_end:
        return "it would start from the graph, which is already wrong"
    try:
        parse_graph(graph_text)
    except IRError:
        return "an op of the graph has no text form"
    return None if compiler.runner.pipeline.is_packaged else "the pipeline holds an instance"


def _exit(status: int) -> NoReturn:
    """A driver's own clean-up would wait for a kernel that was cut off, so then it is skipped."""
    if any(thread.name == THREAD_NAME for thread in threading.enumerate()):
        atexit.register(os._exit, status)
    sys.exit(status)


def _write(script: str, path: Path | None) -> Path:
    if path is None:
        names = (
            Path(f"reproducer_{k}.py" if k > 1 else "reproducer.py") for k in itertools.count(1)
        )
        path = next(name for name in names if not name.exists())
    with writing(path) as stream:
        stream.write(script.encode())
    return path
