"""Find the user's line among the frames of a trace, and tell what that line does with a name."""

import dis
import functools
import itertools
import sys
import traceback
import types
from collections.abc import Iterable

from treadle import TreadleError, UnsupportedError

_OURS = (
    "treadle.ir",
    "treadle.ops",
    "treadle.pipeline",
    "treadle.plugins.numpy",
    "treadle.runtime",
    "numpy",
    "attr",
)
_ENTERS_HANDLER = dis.opmap["PUSH_EXC_INFO"]
_LOADS = ("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")  # as of the classes that an `except` names
_HOOK = ["COPY", "BINARY_OP", "POP_TOP"]  # without those, what `with_hooks` starts a handler with


def module_of(frame: types.FrameType) -> str:
    return str(dict.get(frame.f_globals, "__name__"))


def is_treadles(module: str) -> bool:
    """The programs in `treadle.testing` and `treadle.cli` are written as a user's are."""
    return module.startswith("treadle.") and not module.startswith(
        ("treadle.testing", "treadle.cli")
    )


def is_ours(frame: types.FrameType) -> bool:
    return is_treadles(module_of(frame))


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _is_users(frame: types.FrameType) -> bool:
    module = module_of(frame)
    return not f"{module}.".startswith(tuple(f"{name}." for name in _OURS)) and (
        module.partition(".")[0] not in sys.stdlib_module_names
    )


def _first_place(frames: Iterable[tuple[types.FrameType, int]]) -> tuple[str, int] | None:
    """A line in an installed package serves only if no other line does."""
    places = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    return min(places, key=lambda place: is_installed(place[0]), default=None)


def is_traced_frame(frame: types.FrameType) -> bool:
    """Whether it runs a trace's copy of a function, whose globals are no plain dict."""
    return type(frame.f_globals) is not dict


def is_spelled(frame: types.FrameType, name: str) -> bool:
    """Whether traced code is reading this attribute itself, and not through `isinstance`, say."""
    code = frame.f_code
    loads = dis.opname[code.co_code[frame.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD")
    return loads and name in code.co_names and is_traced_frame(frame)


def current_place() -> str:
    """The start of a message about the traced line that is running."""
    frames = traceback.walk_stack(sys._getframe())
    place = _first_place(pair for pair in frames if is_traced_frame(pair[0]))
    return f"{place[0]}:{place[1]}: " if place else ""


def located_refusal(message: str) -> UnsupportedError:
    """An error whose message starts with its own place, so that `point_at_user` adds none."""
    error = UnsupportedError(message)
    vars(error)["_has_place"] = True
    return error


def point_at_user(error: TreadleError) -> None:
    """Add the user's innermost line to the message of an error from a trace."""
    place = _first_place(reversed(list(traceback.walk_tb(error.__traceback__))))
    if place and not hasattr(error, "_has_place") and len(error.args) == 1:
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
        if start(this) in calls and this.opname.startswith("LOAD_")
        if following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
        for offset in range(this.offset, following.offset)
    )


def is_callee(frame: types.FrameType) -> bool:
    """Whether the frame is loading something in order to call it."""
    return frame.f_lasti in _called(frame.f_code, frame.f_code.co_linetable)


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
def _handled(code: types.CodeType, only_except: bool) -> frozenset[int]:
    """The offsets inside a `try` or a `with`. Python's own clean-up code only raises again."""
    entries = vars(dis.Bytecode(code))["exception_entries"]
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


def is_handled(*, only_except: bool = False) -> bool:
    """Whether the traced function, or a helper on the way here, might catch an error from here."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if module_of(frame) == "treadle.plugins.numpy._tracing":
            break
        has_handlers = frame.f_code.co_exceptiontable and not is_ours(frame)
        if has_handlers and frame.f_lasti in _handled(frame.f_code, only_except):
            return True
    return False


def is_caught() -> bool:
    """As `is_handled`, without the likes of `finally` and `np.errstate`, which only tidy up."""
    return is_handled(only_except=True)
