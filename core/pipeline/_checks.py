"""What every kernel and plan must satisfy, whoever made it."""

from collections.abc import Mapping, Sequence

from treadle._errors import IRError, UnsupportedError
from treadle.ir import (
    DeviceClass,
    DType,
    Kernel,
    Mma,
    Plan,
    Space,
    Traits,
    Value,
    expressions,
    statements,
    written_buffers,
)
from treadle.schedule import Group


def check_coverage(
    group: Group, kernels: Sequence[Kernel], inherited: Mapping[Value, Value]
) -> None:
    written = {buffer for kernel in kernels for buffer in written_buffers(kernel.body)}
    if not written.isdisjoint(group.sources.values()):
        raise IRError("its kernels write to an input")
    made = (buffer for value, buffer in group.results.items() if value not in inherited)
    if any(buffer not in written and buffer.size != 0 for buffer in made):
        raise IRError("its kernels never write one of the outputs")
    for result, source in inherited.items():
        _check_shared_storage(group, kernels, result, source)
    if len(set(inherited.values())) != len(inherited):
        raise IRError("two of its outputs inherit the same input")


def _check_shared_storage(
    group: Group, kernels: Sequence[Kernel], result: Value, source: Value
) -> None:
    """The race checker takes distinct buffers to be distinct memory, so no kernel may have both."""
    if result not in group.results or source not in group.sources:
        raise IRError("it may only let an output of the group inherit one of its inputs")
    if result.dtype is not source.dtype or result.type.size != source.type.size:
        raise IRError(f"an output of type {result.type} cannot inherit {source.type}")
    is_changed = False
    for kernel in kernels:
        is_changed |= group.results[result] in written_buffers(kernel.body)
        if is_changed and group.sources[source] in kernel.parameters:
            raise IRError("it reads an input while or after it writes the output that inherits it")


def check_types(kernel: Kernel, traits: Traits, place: str) -> None:
    values = [expr for statement in statements(kernel.body) for expr in expressions(statement)]
    used = {b.dtype for b in kernel.parameters + kernel.allocations} | {e.dtype for e in values}
    if lacking := [str(dtype) for dtype in DType if dtype in used and not traits.has(dtype)]:
        raise UnsupportedError(
            f"{place} needs {' and '.join(lacking)}, which the device lacks. Convert to another"
            " type on the host, or choose another device."
        )
    for expr in values:
        if isinstance(expr, Mma) and expr.left.dtype not in traits.mma:
            raise UnsupportedError(
                f"{place} needs mma on {expr.left.dtype}, which the device lacks"
            )


_THREAD_BYTES = 512 << 10  # CUDA's limit
_GROUP_BYTES = 4 << 20  # A CPU keeps the threads of a group on one stack, of 8 MiB.


def check_limits(kernel: Kernel, traits: Traits, place: str) -> None:
    local, private = (
        sum(b.size * b.dtype.itemsize for b in kernel.allocations if b.space is space)
        for space in (Space.LOCAL, Space.PRIVATE)
    )
    on_gpu = traits.device_class is DeviceClass.GPU
    for what, need, limit in (
        ("threads in a group", kernel.thread_count, traits.max_threads),
        ("bytes of local memory", local, traits.local_bytes),
        ("bytes of private memory in a thread", private * on_gpu, _THREAD_BYTES),
        ("bytes of private memory in a group", private * kernel.thread_count, _GROUP_BYTES),
    ):
        if isinstance(need, int) and need > limit:
            raise UnsupportedError(f"{place} needs {need} {what}; the device allows {limit}")


def check_plan(plan: Plan) -> None:
    for launch in plan.prepare + plan.launches:
        if any(launch.slots.count(slot) != 1 for slot in launch.written):
            raise IRError("a launch writes memory that is also another of its parameters")
