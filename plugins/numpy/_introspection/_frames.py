"""Find the user's line among the frames of a trace, and tell what that line does with a name."""

import dis
import linecache
import sys
import traceback
import types
from collections.abc import Iterable

from treadle import TreadleError, UnsupportedError
from treadle.plugins.numpy._introspection._bytecode import callee_offsets, handled_offsets

_LOOPS = dis.opmap["JUMP_BACKWARD"]
_OUR_PACKAGES = "ir ops pipeline plugins.numpy runtime".split()
_OURS = ("numpy.", "attr.", *(f"treadle.{name}." for name in _OUR_PACKAGES))


def module_of(frame: types.FrameType) -> str:
    return str(dict.get(frame.f_globals, "__name__"))


def package_of(module: object) -> str:
    """The top-level package, from the name of a module."""
    return str(module).partition(".")[0]


def is_stdlib(module: object) -> bool:
    return package_of(module) in sys.stdlib_module_names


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
    return not (f"{module}.".startswith(_OURS) or is_stdlib(module))


def _first_place(frames: Iterable[tuple[types.FrameType, int]]) -> tuple[str, int] | None:
    """A line in an installed package serves only if no other line does."""
    places = [(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    return min(places, key=lambda place: is_installed(place[0]), default=None)


def is_traced_frame(frame: types.FrameType) -> bool:
    """Whether it runs a trace's copy of a function, whose globals are no plain dict."""
    return type(frame.f_globals) is not dict


def is_in_loop_without_source() -> bool:
    """Whether a traced function with a loop is running that came from `exec` or a prompt."""
    codes = (
        frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()) if is_traced_frame(frame)
    )
    return any(
        _LOOPS in code.co_code[::2] and not linecache.getlines(code.co_filename) for code in codes
    )


def is_reading_attribute(frame: types.FrameType, name: str) -> bool:
    """Whether traced code is reading this attribute itself, and not through `isinstance`, say."""
    code = frame.f_code
    loads = dis.opname[code.co_code[frame.f_lasti]] in ("LOAD_ATTR", "LOAD_METHOD")
    return loads and name in code.co_names and is_traced_frame(frame)


def current_place() -> str:
    """The start of a message about the traced line that is running."""
    frames = traceback.walk_stack(sys._getframe())
    place = _first_place(pair for pair in frames if is_traced_frame(pair[0]))
    return f"{place[0]}:{place[1]}: " if place else ""


def place_of(error: BaseException) -> str:
    """The start of a message about the innermost traced line that an error came through."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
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


def is_callee(frame: types.FrameType) -> bool:
    """Whether the frame is loading something in order to call it."""
    return frame.f_lasti in callee_offsets(frame.f_code, frame.f_code.co_linetable)


def is_handled(*, only_except: bool = False) -> bool:
    """Whether the traced function, or a helper on the way here, might catch an error from here."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if module_of(frame) == "treadle.plugins.numpy._tracing":
            break
        has_handlers = frame.f_code.co_exceptiontable and not is_ours(frame)
        if has_handlers and frame.f_lasti in handled_offsets(frame.f_code, only_except):
            return True
    return False


def is_caught() -> bool:
    """As `is_handled`, without the likes of `finally` and `np.errstate`, which only tidy up."""
    return is_handled(only_except=True)
