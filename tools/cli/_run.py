"""`treadle run`."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from treadle import InputError
from treadle.cli._feeds import read_feeds
from treadle.cli._output import check_output, writing
from treadle.cli._programs import open_program, program_flags
from treadle.ir import Array


@click.command()
@program_flags
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="FILE.npz", help="Save the outputs."
)
def run(
    program: str,
    inputs: tuple[str, ...],
    shapes: tuple[str, ...],
    output: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run PROGRAM, which is a model's file or FILE.py:FUNCTION, and summarise its outputs."""
    check_output(output, program, inputs, options["pipeline"])
    opened = open_program(program, **options)
    results = opened.run(read_feeds(opened, inputs, shapes))
    if output:
        _save(output, results)
    summaries = {name: _summarise(array) for name, array in results.items()}
    if as_json:
        click.echo(json.dumps({"outputs": summaries}, indent=2))
        return
    for name, summary in summaries.items():
        figures = "".join(
            f"  {k} {summary[k]:.6g}" for k in ("min", "mean", "max") if summary[k] is not None
        )
        others = f"  ({summary['not_finite']} not finite)" if summary["not_finite"] else ""
        click.echo(f"{name}: {summary['dtype']}{tuple(summary['shape'])}{figures}{others}")


def _summarise(array: Array) -> dict[str, Any]:
    kind = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    finite = array[np.isfinite(array)].astype(np.float64) if kind in "biuf" else np.zeros(0)
    figures: dict[str, float | None] = dict.fromkeys(("min", "mean", "max"))
    if finite.size:
        low, high = float(finite.min()), float(finite.max())
        scale = 2.0**-64 if max(-low, high) > 1e280 else 1.0  # JSON has no word for an overflow
        figures = {"min": low, "mean": float((finite * scale).mean()) / scale, "max": high}
    return {
        "dtype": str(array.dtype),
        "shape": array.shape,
        **figures,
        "not_finite": array.size - finite.size if kind == "f" else 0,
    }


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`np.savez` cannot take every name as a keyword."""
    for name, array in arrays.items():
        if array.dtype.hasobject:
            raise InputError(f"cannot write {path}: no NumPy dtype holds the output {name!r}")
    with writing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
