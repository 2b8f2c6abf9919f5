"""Run a compiled trace on the arrays of one call, and write back to those that it changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError
from treadle.plugins.numpy._arguments import Arguments
from treadle.plugins.numpy._tracing import Traced
from treadle.runtime._compiling._compiler import Runnable
from treadle.runtime._memory._arrays import Argument, BorrowedArray
from treadle.runtime._memory._origin import Origin
from treadle.runtime._memory._overlap import overlap, overlaps_itself


def run_traced(
    traced: Traced, runnable: Runnable, arguments: Arguments, sizes: tuple[int, ...]
) -> Any:
    known = traced.known(arguments, sizes)
    inputs = traced.inputs(arguments, known)
    origin, written = arguments.origin, traced.written
    if origin is None and not written:
        return traced.result(runnable(inputs, sizes), known)
    _check_written(written, inputs, arguments.owners)
    origin = origin or Origin((), str)
    returned = len(traced.graph.outputs) - len(written)
    kept = {k for k, at in enumerate(written, returned) if isinstance(inputs[at], BorrowedArray)}
    if origin.on_device:
        kept.update(k for k in range(returned) if k not in traced.numbers)
    with origin.ordered():
        outputs = runnable(inputs, sizes, kept)
        for position, contents in zip(written, outputs[returned:], strict=True):
            origin.assign(position, inputs[position], contents)
        results = enumerate(outputs[:returned])
        return traced.result(
            [y if k in traced.numbers else origin.wrap(y) for k, y in results], known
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
