"""Spell a plan as the bytecode and the tables that `export.c` reads."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from treadle.ir import (
    Allocate,
    Failure,
    Index,
    Launch,
    Lifetime,
    Plan,
    PlanStep,
    ReadSize,
    Requirement,
    TensorType,
    map_steps,
    sizes_in,
)
from treadle.plugins.cpu._bytecode import Bytecode
from treadle.plugins.cpu._host_calls import failure_of, wrapper_name
from treadle.runtime import Export


@attrs.frozen
class _Release:
    """An event that frees a slot's memory."""

    slot: int


def is_known(index: Index, plan: Plan) -> bool:
    """Whether the sizes of a call decide an extent, and not its data."""
    return sizes_in(index).issubset(plan.sizes)


def literal(text: str) -> str:
    """A C string that is also safe in a comment: it has no `*`, trigraph or line break."""
    spelled = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"*?\\' else f"\\{byte:03o}"
        for byte in text.encode(errors="backslashreplace")
    )
    return f'"{"".join(spelled)}"'


def _array(declaration: str, rows: Iterable[str]) -> str:
    """A row of zeros ends each table, so none is empty."""
    body = "".join(f"    {{{row}}},\n" for row in rows)
    return f"static const struct {declaration}[] = {{\n{body}    {{0}},\n}};\n"


def _numbers(name: str, numbers: Iterable[int]) -> str:
    spelled = ("INT64_MIN" if number == -(2**63) else str(int(number)) for number in numbers)
    lines = textwrap.fill(
        ", ".join([*spelled, "0"]), 100, initial_indent="    ", subsequent_indent="    "
    )
    return f"static const long long {name}[] = {{\n{lines}\n}};\n"


def _as_kernels(steps: Iterable[PlanStep], plan: Plan) -> Sequence[Any]:
    """The steps, where each host call is a launch of its wrapper, which takes all its extents."""

    def wrapped(step: PlanStep) -> list[PlanStep]:
        if not (isinstance(step, Launch) and (node := plan.host_call(step))):
            return [step]
        extents: Any = tuple(e for value in (*node.inputs, *node.outputs) for e in value.shape)
        return [attrs.evolve(step, sizes=extents)]

    return map_steps(steps, wrapped)


def _add_preparing(bytecode: Bytecode, export: Export) -> None:
    """Whatever is only a step on the way is freed after its last use."""
    plan, ready = export.plan, set(export.weights)
    last = {slot: launch for launch in plan.prepare for slot in launch.slots}
    kept = plan.slots_of_run

    def allocate(slots: Iterable[int]) -> None:
        for slot in slots:
            if slot not in ready and plan.slots[slot].lifetime is Lifetime.PREPARED:
                ready.add(slot)
                bytecode.add([Allocate(slot, plan.slots[slot].nbytes)])

    for launch in plan.prepare:
        allocate(launch.slots)
        bytecode.add(_as_kernels([launch], plan))
        for slot in dict.fromkeys(launch.slots):
            if last[slot] is launch and slot not in kept:
                bytecode.stop_for(_Release(slot))
    allocate(kept)  # an empty array has no launch to fill it


def _event_row(task: object, register: int, is_about_sizes: bool) -> str:
    if isinstance(task, Allocate):
        return f"ALLOCATE, {task.slot}, {register}, 0"
    if isinstance(task, _Release):
        return f"RELEASE, {task.slot}, 0, 0"
    assert isinstance(task, Requirement | ReadSize)
    return f"{'REFUSE_SIZES' if is_about_sizes else 'FAIL'}, 0, 0, {literal(task.failure.message)}"


def tables(export: Export) -> str:
    plan = export.plan
    functions = {k: name for k, (name, _) in enumerate(export.kernels)}
    functions |= {number: wrapper_name(number) for number in plan.host_calls}

    def slots_of(launch: Launch) -> Sequence[int]:
        takes_error_word = launch.kernel in plan.host_calls or export.kernels[launch.kernel][1]
        return (*launch.slots, len(plan.slots)) if takes_error_word else launch.slots

    bytecode = Bytecode(attrs.evolve(plan, host_calls={}), slots_of)

    def port_row(name: str, slot: int, type_: TensorType, *, after_run: bool = False) -> str:
        def register(index: Index) -> int:
            return bytecode.value(index if after_run or is_known(index, plan) else -1)

        dtype, shape = type_.dtype, ", ".join(str(register(extent)) for extent in type_.shape)
        is_shaped = after_run or all(is_known(extent, plan) for extent in type_.shape)
        nbytes = register(type_.size * dtype.itemsize if is_shaped else 0)
        return (
            f'{literal(name)}, "{dtype}", {dtype.itemsize}, {slot}, {nbytes},'
            f" {len(type_.shape)}, {{{shape or 0}}}"
        )

    # The first routine tests the sizes, which are the first registers, and works out the shapes.
    for size in plan.sizes:
        bytecode.register(size)
    ports = [port_row(*port) for port in (*export.inputs, *export.outputs)]
    for index in (plan.bound, *(index for index, _ in export.requirements)):
        bytecode.value(index)  # an overflow refuses such sizes
    bytecode.add([Requirement(index, Failure(text)) for index, text in export.requirements])
    shape_registers, size_events = len(bytecode.registers), len(bytecode.events)
    preparing = bytecode.end()
    _add_preparing(bytecode, export)
    running = bytecode.end()
    bytecode.add(_as_kernels(plan.with_allocations().run, plan))
    results = [port_row(*port, after_run=True) for port in export.outputs]
    bytecode.end()

    failures = dict.fromkeys(failure for of_kernel in plan.failures for failure in of_kernel)
    launches = (*plan.prepare, *plan.launches)
    failures.update({failure_of(node): None for node in map(plan.host_call, launches) if node})
    called = {launch.kernel for launch in launches}
    kernels = "".join(f"    [{number}] = {functions[number]},\n" for number in sorted(called))
    stored = (f"{slot}, {export.weights[slot].nbytes}, 1" for slot in sorted(export.weights))
    events = (_event_row(*event, k < size_events) for k, event in enumerate(bytecode.events))
    return "\n".join(
        [
            f"enum {{ SLOTS = {len(plan.slots)}, REGISTERS = {len(bytecode.registers)},"
            f" SHAPE_REGISTERS = {shape_registers} }};",
            f"enum {{ SHAPING = 0, PREPARING = {preparing}, RUNNING = {running} }};\n",
            _numbers("bytecode", bytecode.code),
            _numbers("first_registers", bytecode.registers),
            f"static const kernel kernels[] = {{\n{kernels}    0,\n}};\n",
            _array("event events", events),
            _array("stored stored", stored),
            _array("port ports", ports),
            _array("port results", results),
            _array("failure failures", (f"{f.code}, {literal(f.message)}" for f in failures)),
        ]
    )
