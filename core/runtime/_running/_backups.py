"""Keep a copy of each argument that a call overwrites before it is sure to succeed."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.ir import (
    Allocate,
    Array,
    Launch,
    PlanStep,
    ReadSize,
    Requirement,
    SetSizes,
    walk_steps,
)
from treadle.runtime._compiling._program import Program
from treadle.runtime._memory._pages import SMALLEST, on_used_pages


def slots_at_risk(program: Program) -> set[int]:
    """The slots that may have been written when a call fails."""
    plan = program.plan

    def can_fail(step: PlanStep) -> bool:
        if isinstance(step, Launch):
            return step.kernel in plan.host_calls or program.kernels[step.kernel].checks_indices
        return isinstance(step, Allocate | ReadSize | Requirement | SetSizes)

    failing = [k for k, step in enumerate(plan.run) if any(map(can_fail, walk_steps([step])))]
    if not failing:
        return set()
    # A driver stops at a failure, but the launches of a straight plan all run.
    reached = plan.run if plan.is_straight else plan.run[: failing[-1] + 1]
    launches = (step for step in walk_steps(reached) if isinstance(step, Launch))
    return {slot for launch in launches for slot in launch.written}


@contextlib.contextmanager
def restored_on_failure(arrays: Sequence[Array]) -> Iterator[None]:
    copies = [_copy(array) for array in arrays]
    try:
        yield
    except BaseException:
        for array, copy in zip(arrays, copies, strict=True):
            np.copyto(array, copy)
        raise


def _copy(array: Array) -> Array:
    if array.nbytes < SMALLEST:
        return array.copy()
    copy = on_used_pages(array.nbytes, array.shape, array.dtype)
    np.copyto(copy, array)
    return copy
