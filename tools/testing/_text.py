"""Tests of passes that read as text in, text out."""

from collections.abc import Mapping
from typing import Any

from treadle.diagnosis._passes import as_text, resolve, run_each
from treadle.ir._text._parser import Parser
from treadle.pipeline import GraphPass, KernelPass
from treadle.pipeline._config import PipelineSource
from treadle.runtime._compiling._compiler import Compiler


def run_passes(
    text: str,
    *passes: str | GraphPass | KernelPass | Mapping[str, Any],
    backend: str = "reference:kernels",
    pipeline: PipelineSource | None = None,
) -> str:
    """The text of a graph or a kernel after these passes, each written as in a pipeline.

    With no pass it only respells the text, so `run_passes(a, "simplify") == run_passes(b)` holds
    whatever names `b` uses. `backend` and `pipeline` give the traits and the schedulers; the
    defaults are the same on every machine.
    """
    runner, entries = Compiler(backend, pipeline, None).runner, resolve(passes, "run_passes")
    return as_text(run_each(runner, entries, Parser(text).document("graph", "kernel")))
