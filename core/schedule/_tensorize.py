"""Emit an intrinsic in place of the loops that it matches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from treadle._errors import ScheduleError
from treadle.ir import (
    Access,
    Buffer,
    Index,
    KernelBuilder,
    LoopKind,
    Mask,
    Space,
    Var,
    indices_of,
    instantiate,
    nonnegative,
    simplify_mask,
    statements,
    stride,
    variables,
)
from treadle.schedule._elements import Elements
from treadle.schedule._intrinsic import Intrinsic, Match


def whole_tile(guards: Mask, loops: Sequence[Var], problem: str) -> Mask:
    """The condition under which the guards hold in every iteration of the loops."""
    for guard in guards:
        if any((step := stride(guard, var)) is None or not nonnegative(-step) for var in loops):
            raise ScheduleError(f"{problem}: a merge lies between it and a split that overshoots")
    return simplify_mask(guards, {var: var.extent - 1 for var in loops})


@contextlib.contextmanager
def each_element(builder: KernelBuilder, indices: Sequence[Index]) -> Iterator[None]:
    """Open the loops of the variables among the indices, the last as a vector."""
    loops = [index for index in indices if isinstance(index, Var)]
    with contextlib.ExitStack() as stack:
        for var in loops:
            kind = LoopKind.VECTOR if var is loops[-1] else LoopKind.UNROLL
            stack.enter_context(builder.loop(var, kind))
        yield


def emit_intrinsic(
    builder: KernelBuilder,
    intrinsic: Intrinsic,
    found: Match,
    loops: dict[str, Var],
    elements: Callable[[KernelBuilder], Elements],
    problem: str,
) -> Access:
    """Gather the operands in private memory, and run the intrinsic. Gives its result."""
    call = intrinsic.call
    homes = {
        buffer: Buffer(buffer.dtype, buffer.shape, Space.PRIVATE, "tile")
        for buffer in (*call.sources, *call.results, *call.kernel.allocations)
    }
    for position, (indices, element) in found.operands.items():
        trial = KernelBuilder()
        elements(trial).get(*element)
        read = statements(trial.finish().body)
        used = {var for statement in read for i in indices_of(statement) for var in variables(i)}
        for name, var in loops.items():
            if var in used and var not in indices:
                raise ScheduleError(
                    f"{problem}: operand {position} changes along axis {name!r}, where the"
                    " intrinsic's stays the same"
                )
        with each_element(builder, indices):
            builder.store(homes[call.sources[position]][indices], elements(builder).get(*element))
    for buffer in call.results:
        with each_element(builder, indices := tuple(Var(e) + 0 for e in buffer.shape)):
            builder.store(homes[buffer][indices], 0)
    builder.emit(*instantiate(call.kernel.body, {}, homes))
    return homes[call.results[intrinsic.implementation.outputs[0].index]][found.result]
