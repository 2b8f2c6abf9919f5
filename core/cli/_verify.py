"""`treadle verify`."""

import itertools
import json
import math
import sys
from pathlib import Path
from typing import Any

import click

from treadle._errors import InputError, IRError
from treadle.cli._feeds import read_feeds
from treadle.cli._output import check_output, writing
from treadle.cli._programs import open_program, program_flags
from treadle.diagnosis._case import Case
from treadle.diagnosis._reproducer import reproducer
from treadle.diagnosis._verdict import judge
from treadle.ir import format_graph, parse_graph
from treadle.pipeline._compare import TOLERANCE

_MOST_SHOWN = 40  # ops


@click.command()
@program_flags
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
    default=90,
    show_default=True,
    help="How long to shrink a failure.",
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
    tolerance: float,
    seconds: float,
    output: Path | None,
    **options: Any,
) -> None:
    """Compare PROGRAM with the reference. On a mismatch, name the culprit and shrink the graph."""
    check_output(output, program, inputs, options["pipeline"])
    if math.isnan(tolerance) or math.isnan(seconds):
        raise InputError("--tolerance and --seconds must be numbers")
    opened = open_program(program, **options)
    case = Case.of(opened.request(read_feeds(opened, inputs, shapes)))
    try:
        verdict = judge(case, opened.compiler, tolerance, seconds, _status)
    finally:
        _status("")
    found: dict[str, Any] = {"ok": verdict is None, "ops": len(case.graph.nodes)}
    if verdict is None:
        agreed = (
            f"ok: {opened.compiler.device.name} agrees with the reference on {found['ops']} ops"
        )
        click.echo(json.dumps(found, indent=2) if as_json else agreed)
        return
    count, text = len(verdict.case.graph.nodes), format_graph(verdict.case.graph)
    if not as_json:
        click.echo(f"{verdict.message}\n\nIt shows on {count} of the {found['ops']} ops.")
        click.echo(f"\n{text.strip()}\n" if count <= _MOST_SHOWN else "")
    path, obstacle = None, _obstacle(text, opened.compiler.runner.pipeline.is_packaged)
    if not obstacle:
        path = str(_write(reproducer(verdict, opened.compiler, tolerance), output))
    found |= {"culprit": verdict.culprit, "message": verdict.message, "shrunk_ops": count}
    if as_json:
        click.echo(json.dumps(found | {"graph": text, "reproducer": path}, indent=2))
    elif path:
        click.echo(f"To see it again: python {path}")
    else:
        click.echo(f"There is no reproducer, since {obstacle}.")
    sys.exit(1)


def _obstacle(graph_text: str, packaged: bool) -> str | None:
    """Why a reproducer could not run."""
    try:
        parse_graph(graph_text)
    except IRError:
        return "an op of the graph has no text form"
    return None if packaged else "the pipeline holds an instance"


def _status(text: str) -> None:
    """One line that rewrites itself. A thread that drew a bar would not be safe to fork beside."""
    if sys.stderr.isatty():
        click.echo(f"\r\033[K{text}\r", err=True, nl=False)


def _write(script: str, path: Path | None) -> Path:
    if path is None:
        names = (Path(f"reproducer{f'_{k}' * (k > 1)}.py") for k in itertools.count(1))
        path = next(name for name in names if not name.exists())
    with writing(path) as stream:
        stream.write(script.encode())
    return path
