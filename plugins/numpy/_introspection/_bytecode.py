"""Read a code object: its instructions, the names that it uses, its calls and its handlers."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

_ENTERS_HANDLER = dis.opmap["PUSH_EXC_INFO"]
_LOADS = ("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")  # as of the classes that an `except` names
_HOOK = ["COPY", "BINARY_OP", "POP_TOP"]  # without those, what `with_hooks` starts a handler with


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Without the prefixes that only widen an argument."""
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and classes inside it, at any depth."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def names_in(code: types.CodeType) -> list[str]:
    """The globals and attributes that it names, each once."""
    return list(dict.fromkeys(name for part in nested_code(code) for name in part.co_names))


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def exception_entries(code: types.CodeType) -> Any:
    return vars(dis.Bytecode(code))["exception_entries"]


@functools.lru_cache(maxsize=1024)
def callee_offsets(code: types.CodeType, line_table: bytes) -> frozenset[int]:
    """The offsets of the instructions whose result is called, as `np.float32` in `np.float32(x)`.

    A call starts where its callee does in the source, whatever bytecode lies between them.
    `line_table` is only a key of the cache, since two codes can be equal with different tables.
    """

    def start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
        place = instruction.positions
        return (place.lineno, place.col_offset) if place else (None, None)

    listed = instructions(code)
    calls = {start(i) for i in listed if i.opname.startswith("CALL") and None not in start(i)}
    return frozenset(
        offset
        for this, following in itertools.pairwise(listed)
        if start(this) in calls and this.opname.startswith("LOAD_")
        if following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for offset in range(this.offset, following.offset)
    )


def _is_except(code: types.CodeType, handler: int) -> bool:
    """Whether the handler at an offset is an `except`, or may be that of `contextlib.suppress`."""
    listed = (i.opname for i in dis.get_instructions(code) if i.offset > handler)
    steps = [name for name in listed if not name.startswith(_LOADS)]
    if steps[: len(_HOOK)] == _HOOK:
        del steps[: len(_HOOK)]
    if steps[0] == "WITH_EXCEPT_START":
        return "suppress" in code.co_names
    return steps[0] in ("CHECK_EXC_MATCH", "POP_TOP")  # one with a class, or a bare one


@functools.lru_cache(maxsize=1024)
def handled_offsets(code: types.CodeType, only_except: bool) -> frozenset[int]:
    """The offsets inside a `try` or a `with`. Python's own clean-up code only raises again."""
    entries = exception_entries(code)
    targets = {at: entry.target for entry in entries for at in range(entry.start, entry.end)}
    handlers = {at for at in targets.values() if code.co_code[at] == _ENTERS_HANDLER}
    if only_except:
        handlers = {at for at in handlers if _is_except(code, at)}

    def leads_to_one(offset: int) -> bool:
        seen = set()
        while (handler := targets.get(offset)) is not None and handler not in seen:
            if handler in handlers:
                return True
            seen.add(offset := handler)
        return False

    return frozenset(filter(leads_to_one, targets))
