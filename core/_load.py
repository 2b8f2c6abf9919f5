"""`treadle.load`: find the importer for a source, and read a model with it."""

import os
from pathlib import Path
from typing import Any

from treadle._collector import collector_paused
from treadle._container_model import open_model
from treadle._errors import InputError, ModelError, near_match
from treadle._forks import delays_forks
from treadle._model import Model
from treadle.pipeline import Importer
from treadle.pipeline._config import UNPACKAGED, PipelineSource, load_pipeline
from treadle.pipeline._importer_checks import read_checked
from treadle.pipeline._registry import Entry, registry
from treadle.runtime import Session
from treadle.runtime._seeds import RandomStates
from treadle.runtime._shortage import reports_shortage
from treadle.runtime._variants import Dynamic


@delays_forks
@reports_shortage
@collector_paused
def load(
    source: Any,
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    threads: int | None = None,
    importer: Importer | None = None,
    seed: int | None = None,
) -> Model:
    """Read a model from a path or an `onnx.ModelProto`. It compiles when it is first run.

    An `importer` is used in place of the installed ones, so it needs no packaging. With a `seed`, a
    model's random ops give the same sequence of calls every time.
    """
    resolved = None if pipeline is None else load_pipeline(pipeline)
    session = Session(backend=backend, pipeline=resolved, threads=threads)
    session._on()  # reports a bad option before a large file is read
    states = RandomStates(seed)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        try:
            if not source.is_file():
                raise ModelError(_missing(source))
        except OSError as error:
            raise ModelError(f"cannot read {source}: {error.strerror}") from None
    entry = find_importer(source, importer)
    converters = registry().converters(entry.name)
    if entry.owner == "treadle":
        return open_model(entry.item.read(source, converters), session, dynamic, states)
    return Model(read_checked(entry, source, converters), session, dynamic, states)


def find_importer(source: object, given: Importer | None = None) -> Entry:
    """The first that accepts the source. A plugin's cannot take a built-in format over."""
    if given is None:
        entries = registry().entries["importer"]
        failures = registry().failures()
    else:
        entries, failures = [_unpackaged(given)], ""
    for entry in sorted(entries, key=lambda entry: entry.owner != "treadle"):
        try:
            if entry.item.accepts(source):
                return entry
        except Exception as error:
            failures += f"\nImporter {entry.qualified} failed: {type(error).__name__}: {error}"
    what = source if isinstance(source, Path) else f"an object of type {type(source).__name__}"
    formats = ", ".join(entry.name for entry in entries)
    raise ModelError(f"cannot load {what}; the formats are: {formats}{failures}")


def _unpackaged(importer: object) -> Entry:
    if isinstance(importer, type):
        raise InputError(f"importer must be an instance: write {importer.__name__}()")
    kind = type(importer).__name__
    if not isinstance(importer, Importer):
        raise InputError(f"importer must derive from treadle.pipeline.Importer; a {kind} does not")
    if not isinstance(name := getattr(importer, "name", None), str):
        raise InputError(f"the importer {kind} needs a class variable 'name', which is a string")
    return Entry(name, UNPACKAGED, importer)


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder; give the model file itself"
    siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
    return f"there is no file {path}. {near_match(path.name, siblings) if siblings else ''}".strip()
