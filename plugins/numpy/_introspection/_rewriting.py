"""Copy a code object so that `is`, class patterns and exception handlers call the tracer.

Python lets no object override these, and a traced function need not have source. So each such
instruction is replaced by a few that pack its operands in a tuple and compute `tuple @ hook`:

    IS_OP    becomes    BUILD_TUPLE 2;  LOAD_CONST hook;  BINARY_OP @

The jumps, the exception table and the line table are then written again for the new offsets.
"""

import dis
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from treadle.plugins.numpy._introspection._bytecode import exception_entries

_UNIT = 2  # bytes of an instruction, or of one entry of its inline cache
_EXTRA_STACK = 2
_MOST_UNITS = 8  # that one entry of a line table covers
_LONG_FORM, _NO_LOCATION = 14, 15  # kinds of entry; see CPython's InternalDocs/code_objects.md


@attrs.frozen(eq=False)
class Hook:
    """Calls a function with the running frame and the operands of an instruction."""

    _function: Callable[..., Any]

    def __rmatmul__(self, operands: tuple[Any, ...]) -> Any:
        return self._function(sys._getframe(1), *operands)


@attrs.frozen(eq=False)
class Hooks:
    same: Hook
    """Answers `a is b`."""
    different: Hook
    """Answers `a is not b`."""
    class_pattern: Hook
    """Gets the subject, class and attribute names of a `case`, and gives them in reverse order."""
    handler: Hook
    """Sees the exception at the start of an `except`, a `finally` or the exit of a `with`."""
    delete_global: Hook
    """Runs before a `del` of a global."""


@attrs.define(eq=False)
class _Instruction:
    opcode: int
    argument: int = 0
    cache: bytes = b""
    positions: dis.Positions | None = None
    target: int | None = None  # where it jumps to, as an offset in the original code
    prefixes: int = 0  # it never loses an EXTENDED_ARG, so that fitting the jumps ends

    def encode(self) -> bytes:
        self.prefixes = max(self.prefixes, (self.argument.bit_length() - 1) // 8)
        *high, low = self.argument.to_bytes(self.prefixes + 1)
        prefixes = b"".join(bytes([dis.EXTENDED_ARG, byte]) for byte in high)
        return prefixes + bytes([self.opcode, low]) + self.cache


_Blocks = dict[int, list[_Instruction]]
"""What stands in place of the instruction at each offset of the original code."""


def _decode(code: types.CodeType) -> Iterator[tuple[int, _Instruction]]:
    listed, raw, start = list(dis.get_instructions(code)), code.co_code, 0
    ends = [following.offset for following in listed[1:]] + [len(raw)]
    for found, end in zip(listed, ends, strict=True):
        if found.opcode != dis.EXTENDED_ARG:
            target = found.argval if found.opcode in dis.hasjrel else None
            cache = raw[found.offset + _UNIT : end]
            yield start, _Instruction(found.opcode, found.arg or 0, cache, found.positions, target)
            start = end


def _as_compiled(source: str, name: str) -> _Instruction:
    """An instruction with the inline cache that this version of Python gives it."""
    decoded = _decode(compile(source, "<template>", "exec"))
    return next(found for _, found in decoded if found.opcode == dis.opmap[name])


_MATMUL = _as_compiled("a @ b", "BINARY_OP")
_UNPACK_THREE = _as_compiled("a, b, c = d", "UNPACK_SEQUENCE")


def _replacement(old: _Instruction, hooks: Hooks, constants: list[Any]) -> list[_Instruction]:
    def call(hook: Hook, operands: int) -> list[_Instruction]:
        constants.append(hook)
        return [
            _Instruction(dis.opmap["BUILD_TUPLE"], operands),
            _Instruction(dis.opmap["LOAD_CONST"], len(constants) - 1),
            _MATMUL,
        ]

    match dis.opname[old.opcode]:
        case "IS_OP":
            new = call(hooks.different if old.argument else hooks.same, 2)
        case "MATCH_CLASS":
            new = [*call(hooks.class_pattern, 3), _UNPACK_THREE, old]
        case "PUSH_EXC_INFO":
            copy, drop = _Instruction(dis.opmap["COPY"], 1), _Instruction(dis.opmap["POP_TOP"])
            new = [old, copy, *call(hooks.handler, 1), drop]
        case "DELETE_GLOBAL":
            new = [*call(hooks.delete_global, 0), _Instruction(dis.opmap["POP_TOP"]), old]
        case _:
            return [old]
    return [attrs.evolve(instruction, positions=old.positions) for instruction in new]


def with_hooks(code: types.CodeType, hooks: Hooks) -> types.CodeType:
    """The code, and all that is nested in it, with calls of the hooks."""
    if any(type(constant) is Hook for constant in code.co_consts):
        return code
    constants = [
        with_hooks(constant, hooks) if isinstance(constant, types.CodeType) else constant
        for constant in code.co_consts
    ]
    blocks = {offset: _replacement(old, hooks, constants) for offset, old in _decode(code)}
    if len(constants) == len(code.co_consts):
        return code.replace(co_consts=tuple(constants))
    moved = _fit_jumps(blocks, len(code.co_code))
    instructions = list(itertools.chain.from_iterable(blocks.values()))
    return code.replace(
        co_code=b"".join(instruction.encode() for instruction in instructions),
        co_consts=tuple(constants),
        co_stacksize=code.co_stacksize + _EXTRA_STACK,
        co_exceptiontable=_exception_table(code, moved),
        co_linetable=_line_table(code.co_firstlineno, instructions),
    )


def _fit_jumps(blocks: _Blocks, length: int) -> dict[int, int]:
    """The new offset for each old one. A jump that grows longer moves the others again."""
    old_offsets, moved = [*blocks, length], dict[int, int]()
    while True:
        sizes = (sum(len(new.encode()) for new in block) for block in blocks.values())
        found = dict(zip(old_offsets, itertools.accumulate(sizes, initial=0), strict=True))
        if found == moved:
            return moved
        moved = found
        for offset, following in itertools.pairwise(old_offsets):
            jump = blocks[offset][-1]
            if jump.target is not None:  # it counts from its own end, forwards or backwards
                jump.argument = abs(moved[jump.target] - moved[following]) // _UNIT


def _digits(number: int) -> list[int]:
    """In base 64, lowest first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]


def _continued(digits: list[int]) -> list[int]:
    """Both tables mark each digit of a number that another digit follows."""
    return [digit | 64 for digit in digits[:-1]] + digits[-1:]


def _exception_table(code: types.CodeType, moved: dict[int, int]) -> bytes:
    table = bytearray()
    for entry in exception_entries(code):
        start, end, target = (moved[at] // _UNIT for at in (entry.start, entry.end, entry.target))
        first = len(table)
        for number in (start, end - start, target, entry.depth << 1 | entry.lasti):
            table.extend(_continued(_digits(number)[::-1]))
        table[first] |= 128
    return bytes(table)


def _line_table(line: int, instructions: list[_Instruction]) -> bytes:
    table = bytearray()
    for instruction in instructions:
        place, units = instruction.positions, len(instruction.encode()) // _UNIT
        for done in range(0, units, _MOST_UNITS):
            length = min(units - done, _MOST_UNITS) - 1
            if place is None or place.lineno is None:
                table.append(128 | _NO_LOCATION << 3 | length)
                continue
            table.append(128 | _LONG_FORM << 3 | length)
            step, line = place.lineno - line, place.lineno
            signed_step = abs(step) << 1 | (step < 0)
            columns = [0 if c is None else c + 1 for c in (place.col_offset, place.end_col_offset)]
            for number in (signed_step, (place.end_lineno or line) - line, *columns):
                table.extend(_continued(_digits(number)))
    return bytes(table)
