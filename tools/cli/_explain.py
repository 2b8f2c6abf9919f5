"""`treadle explain`."""

import json
from pathlib import Path
from typing import Any

import attrs
import click

from treadle import InputError
from treadle.cli._feeds import read_feeds
from treadle.cli._output import check_output, writing
from treadle.cli._programs import open_program, program_flags, timing_compiled_code
from treadle.explain import _explain, _page, _terminal

_NUMBER: dict[str, Any] = {"type": click.IntRange(0), "metavar": "N"}


@click.command()
@program_flags
@click.option(
    "--html",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write everything as one page.",
)
@click.option("--group", "groups", multiple=True, **_NUMBER, help="Show why a group ends there.")
@click.option("--kernel", "kernels", multiple=True, **_NUMBER, help="Show a kernel's code.")
@click.option("--pass", "passes", multiple=True, metavar="NAME", help="Show a pass's diff.")
@click.option("--plan", is_flag=True, help="Show each step of a call, with its count and time.")
@click.option("--all", "everything", is_flag=True, help="List every group, edge and kernel.")
@click.option("--repeats", default=20, **_NUMBER, help="Calls to time: 20. With 0, build nothing.")
def explain(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
    html: Path | None,
    groups: tuple[int, ...],
    kernels: tuple[int, ...],
    passes: tuple[str, ...],
    plan: bool,
    everything: bool,
    repeats: int,
    **options: Any,
) -> None:
    """Show how PROGRAM compiles: its fusion, passes, kernels and times, and what the cache did."""
    check_output(html, program, inputs, options["pipeline"])
    if as_json and (groups or kernels or passes or plan):
        raise InputError("--json prints everything; leave out --group, --kernel, --pass and --plan")
    opened = open_program(program, **options)
    with timing_compiled_code():
        request = opened.request(read_feeds(opened, inputs, shapes))
        # The page is for passing on, so it has the file's name and not its folder.
        report = _explain.explain(Path(program).name, opened.compiler, request, repeats)
    if html:
        with writing(html) as stream:
            stream.write(_page.page(report).encode())
    if as_json:
        click.echo(json.dumps(attrs.asdict(report), indent=2))
        return
    lines = [
        *(line for number in groups for line in _terminal.group_detail(report, number)),
        *(line for number in kernels for line in _terminal.kernel_detail(report, number)),
        *(line for name in passes for line in _terminal.pass_detail(report, name)),
        *(_terminal.plan_detail(report.plan) if plan else ()),
    ]
    if everything or not lines:
        lines[:0] = _terminal.summary(report, everything)
    click.echo(_terminal.render([*lines, *([f"Wrote {html}"] if html else [])]))
