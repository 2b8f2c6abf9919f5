"""Run a compiled trace on the arrays of one call, some of which it may change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from treadle import InputError
from treadle.plugins.numpy._arguments import Argument, Arguments
from treadle.plugins.numpy._tracing import Traced
from treadle.runtime import overlap, require_writable

Runnable: TypeAlias = Callable[..., list[Any]]  # what `CompiledGraph.unchecked` returns


def run_traced(
    traced: Traced, runnable: Runnable, arguments: Arguments, sizes: tuple[int, ...]
) -> Any:
    known = traced.known(arguments, sizes)
    inputs = traced.inputs(arguments, known)
    adapted, written = arguments.adapted, traced.written
    _check_written(written, inputs, arguments.owners)
    if adapted is None:
        return traced.result(runnable(inputs, sizes), known)
    returned = len(traced.graph.outputs) - len(written)
    kept = {k for k in range(returned) if k not in traced.numbers} if adapted.results_stay else ()
    with adapted.ordered():
        outputs = runnable(inputs, sizes, kept)
        for position, contents in zip(written, outputs[returned:], strict=True):
            if position < len(adapted.arrays):
                adapted.assign(position, contents)
        results = enumerate(outputs[:returned])
        return traced.result(
            [y if k in traced.numbers else adapted.wrap(y) for k, y in results], known
        )


def _check_written(
    written: Sequence[int], inputs: Sequence[Argument], owners: Sequence[str]
) -> None:
    """The graph takes its inputs to be apart, so a write could not show through another."""

    def title(position: int) -> str:
        return f"argument {owners[position]!r}" if position < len(owners) else "a captured array"

    for position in written:
        target, problem = inputs[position], f"the function writes to {title(position)}, which"
        require_writable(target, problem)
        for k, other in enumerate(inputs):
            if k != position and overlap(target, other):
                raise InputError(f"{problem} overlaps {title(k)}; pass a copy of one of them")
