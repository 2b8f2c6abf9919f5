"""Find the user's line among the frames of a trace, and tell what that line does with a name."""

import dis
import functools
import itertools
import sys
import traceback
import types
from collections.abc import Iterable

from treadle._errors import TreadleError

_OURS = (
    "treadle.array",
    "treadle.ir",
    "treadle.ops",
    "treadle.pipeline",
    "treadle.runtime",
    "numpy",
    "attr",
)


def _is_users(frame: types.FrameType) -> bool:
    module = str(dict.get(frame.f_globals, "__name__"))
    return not f"{module}.".startswith(tuple(f"{name}." for name in _OURS)) and (
        module.partition(".")[0] not in sys.stdlib_module_names
    )


def _first_place(frames: Iterable[tuple[types.FrameType, int]]) -> tuple[str, int] | None:
    return next(((f.f_code.co_filename, line) for f, line in frames if _is_users(f)), None)


def is_shadowed(frame: types.FrameType) -> bool:
    """Whether it runs a trace's copy of a function, whose globals are no plain dict."""
    return type(frame.f_globals) is not dict


def current_place() -> str:
    """The start of a message about the traced line that is running."""
    frames = traceback.walk_stack(sys._getframe())
    place = _first_place(pair for pair in frames if is_shadowed(pair[0]))
    return f"{place[0]}:{place[1]}: " if place else ""


def point_at_user(error: TreadleError) -> None:
    """Add the user's innermost line to the message of an error from a trace."""
    place = _first_place(reversed(list(traceback.walk_tb(error.__traceback__))))
    if place and error._culprit is None and len(error.args) == 1:
        error.args = (f"{place[0]}:{place[1]}: {error}",)


@functools.lru_cache(maxsize=1024)
def _called(code: types.CodeType, line_table: bytes) -> frozenset[int]:
    """The offsets of the instructions whose result is called, as `np.float32` in `np.float32(x)`.

    A call starts where its callee does in the source, whatever bytecode lies between them.
    """

    def start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
        place = instruction.positions
        return (place.lineno, place.col_offset) if place else (None, None)

    listed = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    calls = {start(i) for i in listed if i.opname.startswith("CALL") and None not in start(i)}
    return frozenset(
        offset
        for this, following in itertools.pairwise(listed)
        if start(this) in calls and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for offset in range(this.offset, following.offset)
    )


def is_callee(frame: types.FrameType) -> bool:
    """Whether the frame is loading something in order to call it."""
    return frame.f_lasti in _called(frame.f_code, frame.f_code.co_linetable)
