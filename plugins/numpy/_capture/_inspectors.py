"""Refuse to let code that is not followed inspect a tracer.

A method of a named tuple or of a `dict` subclass, for example, runs as it is, with no hooks. It
can compute with tracers, but its `p is np.inf` or `type(p)` would see them for what they are.
Few functions ask such things, so calls are watched only while the trace has
handed over an object that leads to one.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import attrs

from treadle.plugins.numpy._introspection._bytecode import instructions
from treadle.plugins.numpy._introspection._frames import is_traced_frame, located_refusal
from treadle.plugins.numpy._tracer._base import Tracer

# Either one reports calls. A profiler may hold the first, and a debugger the second.
_HOOKS = ((sys.getprofile, sys.setprofile), (sys.gettrace, sys.settrace))
_Path = tuple[str, ...]  # a variable, and the attributes that are read from it


@attrs.frozen
class _Questions:
    """What a function compares with `is`, and what it takes the type or the id of."""

    compared: frozenset[_Path]
    typed: frozenset[_Path]


def _operand(listed: list[dis.Instruction], end: int) -> tuple[list[_Path], int]:
    """The path that the instructions before `end` load, if any, and where they start."""
    start = end - 1
    while listed[start].opname == "LOAD_ATTR":
        start -= 1
    first, attributes = listed[start], [i.argval for i in listed[start + 1 : end]]
    if not first.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return [], start
    *others, last = first.argval if type(first.argval) is tuple else [first.argval]  # two at once
    return [*((name,) for name in others), (last, *attributes)], start


@functools.lru_cache(maxsize=1024)
def _questions(code: types.CodeType) -> _Questions:
    listed = [i for i in instructions(code) if i.opname != "PRECALL"]
    compared, typed = set[_Path](), set[_Path]()
    for at, instruction in enumerate(listed):
        if instruction.opname == "CALL" and instruction.arg == 1:
            paths, start = _operand(listed, at)
            if listed[start - 1].argval in ("type", "id"):
                typed.update(paths)
        elif instruction.opname == "IS_OP" and listed[at - 1].argrepr != "None":
            right, start = _operand(listed, at)
            compared.update(right, _operand(listed, start)[0])
            if listed[start - 1].opname.startswith(("COPY", "POP_")):  # a `case`, of any subject
                compared.update((name,) for name in code.co_varnames)
    return _Questions(frozenset(compared), frozenset(typed))


def _tracers_at(paths: frozenset[_Path], frame: types.FrameType) -> list[Tracer]:
    """It follows only attributes that are stored, since to compute one might have effects."""
    found: list[Any] = []
    for name, *attributes in paths:
        value = frame.f_locals.get(name)
        for attribute in attributes:
            stored = inspect.getattr_static(value, attribute, None)
            is_field = type(stored).__name__ in ("member_descriptor", "_tuplegetter")
            value = getattr(value, attribute, None) if is_field else stored
        found.append(value)
    return [value for value in found if issubclass(type(value), Tracer)]


@attrs.define(eq=False)
class Inspectors:
    """`is_misleading` tells whether `is` could be wrong about a tracer."""

    _is_misleading: Callable[[Tracer], bool]
    _watched: dict[int, _Questions] = attrs.Factory(dict)  # by the id of their code
    _set_hook: Callable[[Any], None] | None = None
    _caught: types.CodeType | None = None

    def watch(self, code: types.CodeType) -> None:
        questions = _questions(code)
        if not (questions.compared or questions.typed):
            return
        self._watched[id(code)] = questions
        if self._set_hook is None:
            free = (set_hook for get_hook, set_hook in _HOOKS if get_hook() is None)
            self._set_hook = next(free, None)
            if self._set_hook:
                self._set_hook(self._on_event)
            else:  # nothing would tell whether it is called
                self._caught = code

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or id(frame.f_code) not in self._watched or is_traced_frame(frame):
            return
        questions = self._watched[id(frame.f_code)]
        compared = _tracers_at(questions.compared, frame)
        if _tracers_at(questions.typed, frame) or any(map(self._is_misleading, compared)):
            self._caught = frame.f_code

    def finish(self) -> None:
        if code := self._caught:
            raise located_refusal(
                f"{code.co_filename}:{code.co_firstlineno}: {code.co_qualname} uses 'is', 'type' or"
                " 'id' on an argument, but it is not followed while tracing, so it would see a"
                " traced value. Use == or isinstance, or make it a plain function."
            )

    def close(self) -> None:
        if self._set_hook:
            self._set_hook(None)
