"""`treadle bench`."""

import json
import sys
from pathlib import Path
from typing import Any

import attrs
import click

from treadle import InputError
from treadle.cli._feeds import read_feeds
from treadle.cli._programs import open_program, program_flags, timing_compiled_code
from treadle.explain import _profile, _terminal


@click.command()
@program_flags
@click.option("--seconds", default=2.0, metavar="S", help="How long to time for: 2.")
@click.option("--repeats", type=click.IntRange(1), metavar="N", help="Stop after N calls.")
def bench(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
    seconds: float,
    repeats: int | None,
    **options: Any,
) -> None:
    """Time PROGRAM, and show each kernel's share of the time, its GFLOP/s and its GB/s."""
    if not 0 < seconds < float("inf"):
        raise InputError(f"--seconds takes a positive number, not {seconds:g}")
    opened = open_program(program, **options)
    name, most = Path(program).name, repeats or sys.maxsize
    with timing_compiled_code():
        request = opened.request(read_feeds(opened, inputs, shapes))
        report = _profile.profile(name, opened.compiler, request, most, seconds)
    if as_json:
        click.echo(json.dumps(attrs.asdict(report), indent=2))
    else:
        click.echo(_terminal.render(_profile.profile_lines(report)))
