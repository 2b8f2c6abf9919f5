"""Refuse to let code that is not followed inspect a stand-in.

A method of a named tuple or of a `dict` subclass, for example, runs as it is, with no hooks. It
can compute with stand-ins, but its `p is np.inf` or `type(p)` would see them for what they are.
Few functions ask such things of their parameters, so calls are watched only while the trace has
handed over an object that leads to one.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import attrs

from treadle._errors import UnsupportedError
from treadle.array._frames import is_shadowed
from treadle.array._trace import StandIn

_LOADS_VARIABLE = ("LOAD_FAST", "LOAD_DEREF")


@attrs.frozen
class _Questions:
    """The variables that a function compares with `is`, and those whose type or id it takes."""

    compared: frozenset[str]
    typed: frozenset[str]


def _variables(instruction: dis.Instruction) -> list[str]:
    """One instruction may load two."""
    if not instruction.opname.startswith(_LOADS_VARIABLE):
        return []
    return list(instruction.argval) if type(instruction.argval) is tuple else [instruction.argval]


@functools.lru_cache(maxsize=1024)
def _questions(code: types.CodeType) -> _Questions:
    listed = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    compared, typed = set[str](), set[str]()
    for at, instruction in enumerate(listed):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval in ("type", "id"):
            if listed[at + 2].opname in ("PRECALL", "CALL"):
                typed.update(_variables(listed[at + 1]))
        elif instruction.opname == "IS_OP" and listed[at - 1].argrepr != "None":
            compared.update(_variables(listed[at - 1]))
            start = at - 1  # of the right operand, if that is a name with attributes
            while listed[start].opname == "LOAD_ATTR":
                start -= 1
            left = listed[start - 1]
            is_case = left.opname == "COPY" or left.opname.startswith("POP_")  # of any subject
            compared.update(code.co_varnames if is_case else _variables(left))
    return _Questions(frozenset(compared), frozenset(typed))


@attrs.define(eq=False)
class Inspectors:
    """`is_misleading` tells whether `is` could be wrong about a stand-in."""

    _is_misleading: Callable[[StandIn], bool]
    _watched: dict[int, _Questions] = attrs.Factory(dict)  # by the id of their code
    _caught: types.CodeType | None = None

    def watch(self, code: types.CodeType) -> None:
        questions = _questions(code)
        if (questions.compared | questions.typed).isdisjoint(_parameters(code)):
            return
        if not self._watched and sys.getprofile() is not None:
            self._caught = code  # a profiler holds the one hook that would tell
            return
        self._watched[id(code)] = questions
        sys.setprofile(self._on_event)

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or id(frame.f_code) not in self._watched or is_shadowed(frame):
            return
        questions = self._watched[id(frame.f_code)]
        for name, value in frame.f_locals.items():
            if issubclass(type(value), StandIn) and (
                name in questions.typed
                or (name in questions.compared and self._is_misleading(value))
            ):
                self._caught = frame.f_code

    def finish(self) -> None:
        if code := self._caught:
            raise UnsupportedError(
                f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname} uses 'is', 'type' or"
                " 'id' on an argument, but it is not followed while tracing, so it would see a"
                " stand-in. Use == or isinstance, or make it a plain function."
            )._by("the user's code")

    def close(self) -> None:
        if self._watched:
            self._watched.clear()
            sys.setprofile(None)


def _parameters(code: types.CodeType) -> list[str]:
    count = code.co_argcount + code.co_kwonlyargcount
    return [name for name in code.co_varnames[:count] if name not in ("self", "cls")]
