"""What the hooks in a traced function's code do."""

import functools
import traceback
import types
from typing import Any

from treadle import UnsupportedError
from treadle.plugins.numpy._capture._blame import note_handled
from treadle.plugins.numpy._capture._identity import class_to_match
from treadle.plugins.numpy._control._rewriting._source import rewritten
from treadle.plugins.numpy._introspection._frames import is_traced_frame
from treadle.plugins.numpy._introspection._rewriting import Hook, Hooks, with_hooks


def _capture_of(frame: types.FrameType) -> Any:
    """None in a function that was made in a trace and has outlived it.

    The code of an `eval` with globals of its own belongs to the trace of its caller.
    """
    callers = (caller for caller, _ in traceback.walk_stack(frame) if is_traced_frame(caller))
    return getattr(next(callers, frame).f_globals, "capture", None)


def _same(frame: types.FrameType, a: Any, b: Any) -> bool:
    capture = _capture_of(frame)
    return a is b if capture is None else bool(capture.identities.same(a, b))


def _different(frame: types.FrameType, a: Any, b: Any) -> bool:
    return not _same(frame, a, b)


def _class_pattern(frame: types.FrameType, subject: Any, kind: Any, names: Any) -> tuple[Any, ...]:
    return names, class_to_match(subject, kind), subject


def _handler(frame: types.FrameType, error: BaseException) -> None:
    if capture := _capture_of(frame):
        note_handled(error, frame, capture.package)


def _delete_global(frame: types.FrameType) -> None:
    if is_traced_frame(frame) and _capture_of(frame):
        raise UnsupportedError("deleting a global cannot be compiled; assign None to it instead")


_HOOKS = Hooks(
    Hook(_same), Hook(_different), Hook(_class_pattern), Hook(_handler), Hook(_delete_global)
)


@functools.lru_cache(maxsize=1024)
def _hooked(code: types.CodeType, runtime: object, *ignored_by_equality: object) -> types.CodeType:
    return with_hooks(rewritten(code, runtime) if runtime else code, _HOOKS)


def hooked(code: types.CodeType, runtime: object = None) -> types.CodeType:
    """The code for a trace's copy of a function. With a runtime, its control flow calls that."""
    return _hooked(code, runtime, code.co_filename, code.co_qualname, code.co_linetable)
