"""`treadle opt`."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from treadle import InputError, ModelError
from treadle._load import find_importer
from treadle.cli._feeds import read_feeds
from treadle.cli._programs import open_program
from treadle.diagnosis._passes import as_text, level, resolve, run_each, scheduled_kernel
from treadle.ir import Graph, Kernel, without_complex
from treadle.ir._text._parser import Parser
from treadle.pipeline._runner import Runner
from treadle.pipeline._text_importer import SUFFIX, decode, read_text
from treadle.pipeline._weight_reader import WeightReader
from treadle.runtime._compiling._compiler import Compiler


@click.command()
@click.argument("source")
@click.option(
    "--pass",
    "passes",
    multiple=True,
    metavar="NAME[:OPTION=VALUE,...]",
    help="A pass to run. Repeat it for more.",
)
@click.option("--pipeline", help="Gives the schedulers, and the passes if no --pass does.")
@click.option("--backend", help="Gives the device's traits.")
@click.option(
    "--kernel", type=int, metavar="N", help="Schedule the graph, and go on with kernel N."
)
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy|FILE.npz", help="As for run."
)
@click.option("--shape", "shapes", multiple=True, metavar="NAME=1,128", help="As for run.")
def opt(
    source: str,
    passes: tuple[str, ...],
    kernel: int | None,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    **options: Any,
) -> None:
    """Run passes on SOURCE, and print the result as text.

    SOURCE is a file of IR text, - for standard input, MODEL.onnx or FILE.py:FUNCTION.
    """
    entries = resolve([_pass(text) for text in passes], "--pass")
    ir, runner, weights = _read(source, inputs, shapes, options)
    if options["pipeline"] and not passes:
        kinds = ["graph"] if isinstance(ir, Graph) else []
        if isinstance(ir, Kernel) or kernel is not None:
            kinds.append("kernel")
        entries = [entry for entry in runner.pipeline.passes if level(entry) in kinds]
    if kernel is not None:
        if isinstance(ir, Kernel):
            raise InputError(f"--kernel takes one kernel of a graph, but {source} is a kernel")
        early = next((k for k, e in enumerate(entries) if level(e) != "graph"), len(entries))
        graph = run_each(runner, entries[:early], ir, weights)
        assert isinstance(graph, Graph)
        ir, entries = scheduled_kernel(runner, graph, kernel), entries[early:]
    click.echo(as_text(run_each(runner, entries, ir, weights)).encode())


def _pass(text: str) -> dict[str, Any]:
    name, _, listed = text.partition(":")
    options: dict[str, Any] = {}
    for option in re.split(r",\s*(?=\w+=)", listed) if listed else ():
        key, equals, value = option.partition("=")
        if not equals or key in options:
            raise InputError(f"--pass {text}: give each option once, as in {name}:OPTION=VALUE")
        try:
            options[key] = json.loads(value)
        except (ValueError, RecursionError):
            options[key] = value
    return {"pass": name, "options": options}


def _is_program(source: str) -> bool:
    path = Path(source)
    if path.suffix == ".py" or source.rpartition(":")[0].endswith(".py"):
        return True
    with contextlib.suppress(ModelError):
        return path.suffix.lower() not in ("", SUFFIX) and bool(find_importer(path))
    return False


def _read(
    source: str, inputs: tuple[str, ...], shapes: tuple[str, ...], options: dict[str, Any]
) -> tuple[Graph | Kernel, Runner, WeightReader | None]:
    if inputs or shapes or _is_program(source):
        program = open_program(source, **options)
        request = program.request(read_feeds(program, inputs, shapes))
        return request.graph, program.compiler.runner, request.weights.reader()
    runner = Compiler(options["backend"], options["pipeline"], None).runner
    if source == "-":
        source, text = "<stdin>", decode(sys.stdin.buffer.read(), "the input")
    else:
        text = read_text(Path(source))
    ir = Parser(text, source).document("graph", "kernel")
    return without_complex(ir) if isinstance(ir, Graph) else ir, runner, None
