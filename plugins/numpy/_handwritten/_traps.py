"""An object that takes the place of a variable's value, to find out whether anything reads it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn


class TrapState(NamedTuple):
    """`displaced` is the value that Python had, and `other` the one on the path that it missed."""

    trigger: Callable[[], NoReturn]
    displaced: Any
    other: Any


class Trap:
    """Triggers on any use but bookkeeping, such as a log or a counter that numbers labels."""

    def __init__(self, state: TrapState) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        if name != "append" or type(untrapped(self)) is not list:
            _trigger(self)
        return lambda item: None

    def __iadd__(self, step: object) -> "Trap":
        if type(step) is not int or type(untrapped(self)) is not int:
            _trigger(self)
        return self

    def __next__(self) -> "Trap":
        if type(untrapped(self)) is not itertools.count:
            _trigger(self)
        return self

    def __format__(self, specification: str) -> str:
        """Text that no number gives, so the kernel changes unless it goes only into labels."""
        if type(untrapped(self)) not in (int, itertools.count):
            _trigger(self)
        return "unknown"


def _state_of(trap: Trap) -> TrapState:
    state: TrapState = object.__getattribute__(trap, "state")
    return state


def _trigger(trap: Trap, *_: object) -> NoReturn:
    _state_of(trap).trigger()


_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split()
_OTHER_USES = """
    lt le gt ge eq ne neg pos abs invert bool int float index round hash str call len iter
    contains getitem setitem delitem setattr enter exit
""".split()
for _use in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_USES):
    setattr(Trap, f"__{_use}__", _trigger)


def untrapped(value: Any) -> Any:
    """The value that a variable would have if no trap had been set."""
    while type(value) is Trap:
        value = _state_of(value).displaced
    return value


def missed(value: Any) -> Any:
    """The value that a trap warns of, or the value itself if it is no trap."""
    return _state_of(value).other if type(value) is Trap else value
