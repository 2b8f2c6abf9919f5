"""Run a compiled trace on the arrays of one call, and write back to those that it changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle import InputError
from treadle.plugins.numpy._arguments import Argument, Arguments
from treadle.plugins.numpy._overlap import overlap, overlaps_itself
from treadle.plugins.numpy._tracing import Traced
from treadle.runtime import AdaptedArrays, BorrowedArray

Runnable: TypeAlias = Callable[..., list[Any]]  # what `CompiledGraph.unchecked` returns


def run_traced(
    traced: Traced, runnable: Runnable, arguments: Arguments, sizes: tuple[int, ...]
) -> Any:
    known = traced.known(arguments, sizes)
    inputs = traced.inputs(arguments, known)
    adapted, written = arguments.adapted, traced.written
    if adapted is None and not written:
        return traced.result(runnable(inputs, sizes), known)
    _check_written(written, inputs, arguments.owners)
    adapted = adapted or AdaptedArrays((), str)
    returned = len(traced.graph.outputs) - len(written)
    kept = {k for k, at in enumerate(written, returned) if isinstance(inputs[at], BorrowedArray)}
    if adapted.results_stay:
        kept.update(k for k in range(returned) if k not in traced.numbers)
    with adapted.ordered():
        outputs = runnable(inputs, sizes, kept)
        for position, contents in zip(written, outputs[returned:], strict=True):
            if position < len(adapted.arrays):
                adapted.assign(position, contents)
            else:
                np.copyto(np.asarray(inputs[position]), contents)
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
        if not (
            (isinstance(target, BorrowedArray) and target.writeable)
            or (isinstance(target, np.ndarray) and target.flags.writeable)
        ):
            raise InputError(f"{problem} is read-only; pass a copy")
        if overlaps_itself(target):
            raise InputError(f"{problem} has elements that share memory; pass a copy")
        for k, other in enumerate(inputs):
            if k != position and overlap(target, other):
                raise InputError(f"{problem} overlaps {title(k)}; pass a copy of one of them")
