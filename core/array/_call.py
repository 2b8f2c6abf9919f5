"""Run a compiled trace on the arrays of one call."""

from __future__ import annotations

from typing import Any

from treadle.array._arguments import Arguments
from treadle.array._tracing import Traced
from treadle.runtime._compiler import Runnable


def run_traced(
    traced: Traced, runnable: Runnable, arguments: Arguments, sizes: tuple[int, ...]
) -> Any:
    known = traced.known(arguments, sizes)
    return traced.result(runnable(traced.inputs(arguments, known), sizes), known)
