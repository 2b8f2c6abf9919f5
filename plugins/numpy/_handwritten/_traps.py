"""An object that takes the place of a variable's value, to find out whether anything reads it."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn


class Parts(NamedTuple):
    """`displaced` is the value that Python had, and `other` the one on the path that it missed."""

    spring: Callable[[], NoReturn]
    displaced: Any
    other: Any


class Trap:
    """Springs on any use but bookkeeping, such as a log or a counter that numbers labels."""

    def __init__(self, parts: Parts) -> None:
        object.__setattr__(self, "parts", parts)

    def __getattribute__(self, name: str) -> Any:
        if name != "append" or type(untrapped(self)) is not list:
            _spring(self)
        return lambda item: None

    def __iadd__(self, step: object) -> "Trap":
        if type(step) is not int or type(untrapped(self)) is not int:
            _spring(self)
        return self

    def __next__(self) -> "Trap":
        if type(untrapped(self)) is not itertools.count:
            _spring(self)
        return self

    def __format__(self, specification: str) -> str:
        """Text that no number gives, so the kernel changes unless it goes only into labels."""
        if type(untrapped(self)) not in (int, itertools.count):
            _spring(self)
        return "unknown"


def _parts(trap: Trap) -> Parts:
    parts: Parts = object.__getattribute__(trap, "parts")
    return parts


def _spring(trap: Trap, *_: object) -> NoReturn:
    _parts(trap).spring()


_OPERATORS = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift".split()
_OTHER_USES = """
    lt le gt ge eq ne neg pos abs invert bool int float index round hash str call len iter
    contains getitem setitem delitem setattr enter exit
""".split()
for _use in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_USES):
    setattr(Trap, f"__{_use}__", _spring)


def untrapped(value: Any) -> Any:
    """The value that a variable would have if no trap had been set."""
    while type(value) is Trap:
        value = _parts(value).displaced
    return value


def missed(value: Any) -> Any:
    """The value that a trap warns of, or the value itself if it is no trap."""
    return _parts(value).other if type(value) is Trap else value
