"""Tell from bytecode whether `return`, `break` or `continue` is taking Python out of a `with`.

`__exit__` cannot tell that from an ordinary end. But the handler of a `with` statement shows where
an ordinary end leads, since it goes there too when `__exit__` swallows an exception.
"""

import dis
import enum
import functools
import types

from treadle.plugins.numpy._introspection._bytecode import exception_entries

_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_TIDYING = ("POP_TOP", "POP_ITER", "POP_EXCEPT", "NOP", "SWAP", "EXTENDED_ARG")


class Exit(enum.Enum):
    ORDINARY = enum.auto()
    EARLY = enum.auto()
    ENCLOSING = enum.auto()  # it also jumps out of a `with` that ends together with this one


def how_with_ends(code: types.CodeType, entered: int, leaving: int) -> Exit:
    """`entered` and `leaving` are a frame's `f_lasti` during `__enter__` and during `__exit__`."""
    flow = _flow(code)
    if not flow.enters_with(entered):
        return Exit.ORDINARY
    ordinary = flow.next_work(flow.after_handler(entered))
    actual = flow.next_work(flow.place(leaving) + 1)
    # Python copies short stretches of code, so compare their places in the source.
    goes_elsewhere = flow.listed[actual].positions != flow.listed[ordinary].positions
    if goes_elsewhere and not flow.returns_none(ordinary):  # at the very end, nothing is skipped
        return Exit.EARLY
    # Each `return`, `break` and `continue` gets its own copy of the code that calls `__exit__`.
    return Exit.ENCLOSING if flow.calls_exit(actual) and actual != ordinary else Exit.ORDINARY


class _Flow:
    """Instructions go by their place in `listed`."""

    def __init__(self, code: types.CodeType) -> None:
        self.listed = list(dis.get_instructions(code))
        self._handlers = exception_entries(code)

    def place(self, offset: int) -> int:
        return sum(instruction.offset <= offset for instruction in self.listed) - 1

    def enters_with(self, offset: int) -> bool:
        """Whether a `with` statement calls `__enter__` here. Python 3.14 loads it, and calls it."""
        place = self.place(offset)
        before, this = self.listed[place - 1], self.listed[place]
        return this.opname == "BEFORE_WITH" or before.opname == "LOAD_SPECIAL"

    def after_handler(self, entered: int) -> int:
        """Where the `with` that is entered at an offset goes on after swallowing an exception."""
        body = self.listed[self.place(entered) + 1].offset
        handler = next(entry.target for entry in self._handlers if entry.start <= body < entry.end)
        jump = next(i for i in self.listed[self.place(handler) :] if i.opname.endswith("IF_TRUE"))
        return self.place(jump.argval)

    def next_work(self, place: int) -> int:
        """The first instruction from here on that does more than jump or tidy the stack."""
        for _ in self.listed:  # no longer, in case jumps form a cycle
            instruction = self.listed[place]
            if instruction.opname in _JUMPS:
                place = self.place(instruction.argval)
            elif instruction.opname in _TIDYING:
                place += 1
        return place

    def calls_exit(self, place: int) -> bool:
        """Whether the three arguments of an `__exit__` with no exception are loaded here."""
        loads = [(i.opname, i.argval) for i in self.listed[place : place + 3]]
        return loads == [("LOAD_CONST", None)] * 3

    def returns_none(self, place: int) -> bool:
        first, *rest = self.listed[place : place + 2]
        names = [first.opname, *(instruction.opname for instruction in rest)]
        returns = names[0] == "RETURN_CONST" or names == ["LOAD_CONST", "RETURN_VALUE"]
        return returns and first.argval is None


_flow = functools.lru_cache(maxsize=256)(_Flow)
