"""`treadle export`."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from treadle import InputError
from treadle.cli._feeds import read_feeds
from treadle.cli._frozen import freeze
from treadle.cli._programs import open_program, program_flags
from treadle.ir import Index, format_index, sizes_in
from treadle.runtime import Export

_NAME = re.compile("[a-z](_?[a-z0-9]){0,63}")
_FROM_DATA = "?"


@click.command()
@program_flags
@click.option(
    "-o",
    "--output",
    "folder",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder to write to.",
)
@click.option("--name", help="The start of each file's and symbol's name: by default, PROGRAM's.")
@click.option(
    "--vector-bytes",
    type=click.Choice(["16", "32", "64"]),
    help="Schedule for this vector width, not this machine's.",
)
@click.option("--force", is_flag=True, help="Replace files of the same names.")
def export(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
    folder: Path,
    name: str | None,
    vector_bytes: str | None,
    force: bool,
    **options: Any,
) -> None:
    """Write PROGRAM as C source, a header and a weights file, which need no Python."""
    name = _default_name(program) if name is None else name
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot start a C name. Give --name up to 64 lower-case ASCII letters and"
            " digits, with a letter first and single '_' between them."
        )
    if options["threads"] is not None:
        raise InputError(f"leave out --threads: the C program gives its count to {name}_create")
    opened = open_program(program, **options)
    compiler = opened.compiler
    exporter, traits = compiler.device.exporter(), compiler.runner.traits
    if vector_bytes and (width := int(vector_bytes)) != traits.vector_bytes:
        traits = attrs.evolve(traits, vector_bytes=width, vector_registers=max(16, width // 2))
        compiler = compiler.but(device=compiler.device.exporting_for(traits), traits=traits)
    # C code cannot call NumPy, so it gets generated sorts and joins.
    passes = tuple(
        attrs.evolve(entry, item=attrs.evolve(entry.item, max_parts=sys.maxsize))
        if entry.qualified == "treadle/decompose"
        else entry
        for entry in compiler.runner.pipeline.passes
        if entry.qualified != "treadle/host-sorts"
    )
    compiler = compiler.but(pipeline=attrs.evolve(compiler.runner.pipeline, passes=passes))
    feeds = read_feeds(opened, inputs, shapes, fill_fixed=True)
    frozen = freeze(name, opened, feeds, compiler)
    if options["dynamic"] and not frozen.sizes:
        raise InputError(
            "every shape is fixed, by the model or by a loop over an axis. Leave out --dynamic."
        )
    exported = exporter(frozen)
    _write(folder, exported.files, force)
    report = _report(frozen) | {
        "files": [str(folder / file) for file in exported.files],
        "build": exported.build,
    }
    click.echo(json.dumps(report, indent=2) if as_json else _text(report))


def _default_name(program: str) -> str:
    file, _, function = program.rpartition(":")
    stem = function if file.endswith(".py") else Path(program).stem
    words = "_".join(re.findall("[a-z0-9]+", stem.lower()))
    return (words if words[:1].isalpha() else f"model_{words}")[:64].rstrip("_")


def _write(folder: Path, files: Mapping[str, Sequence[memoryview]], force: bool) -> None:
    """No file takes its place until all of them are whole."""
    try:
        for path in (folder / file for file in files):
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            if os.path.lexists(path) and not force:
                raise InputError(f"{path} already exists. Add --force, or choose another --name.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".treadle-", dir=folder) as staging:
            for file, pieces in files.items():
                with Path(staging, file).open("wb") as stream:
                    stream.writelines(pieces)
            for file in files:
                Path(staging, file).replace(folder / file)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None


def _report(frozen: Export) -> dict[str, Any]:
    labels = dict(zip(frozen.plan.sizes, frozen.sizes, strict=True))

    def spelled(extent: Index) -> int | str:
        if isinstance(extent, int):
            return extent
        return format_index(extent, labels) if sizes_in(extent) <= labels.keys() else _FROM_DATA

    ports = {
        kind: [
            {
                "name": label,
                "dtype": str(type_.dtype),
                "shape": [*map(spelled, type_.shape)],
            }
            for label, _, type_ in listed
        ]
        for kind, listed in (("inputs", frozen.inputs), ("outputs", frozen.outputs))
    }
    # The first requirements say only that no size is negative.
    needs = [text for _, text in frozen.requirements[len(labels) :]]
    return {"name": frozen.name, "sizes": list(frozen.sizes), **ports, "needs": needs}


def _text(report: Mapping[str, Any]) -> str:
    lines = [f"sizes[{k}]  {label}" for k, label in enumerate(report["sizes"])]
    lines += [
        f"{kind}[{k}]  {port['name']}: {port['dtype']}({', '.join(map(str, port['shape']))})"
        for kind in ("inputs", "outputs")
        for k, port in enumerate(report[kind])
    ]
    lines += [f"needs {text}" for text in report["needs"]]
    if any(_FROM_DATA in port["shape"] for port in report["outputs"]):
        lines.append(f"The data decides each '?', so call {report['name']}_run_allocating.")
    lines += [f"Wrote {', '.join(report['files'])}", "Build in that folder, with your main.c:"]
    return "\n".join([*lines, f"  {report['build']}"])
