"""Tell the errors that a tracer caused from those that Python would have raised anyway.

The first kind becomes a refusal that names its cause. No handler may hide one, since Python would
not have entered that handler.
"""

import contextlib
import re
import sys
import traceback
import types
from collections.abc import Iterator

from treadle import TreadleError, UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._introspection._frames import (
    is_installed,
    is_ours,
    is_traced_frame,
    module_of,
    point_at_user,
)
from treadle.plugins.numpy._tracer._base import Tracer

_TRACERS = re.compile(
    r"\b(TracedArray|TracedSeries|PythonNumber|RuntimeFloat|RuntimeBool|RuntimeComplex"
    r"|SymbolicInt|MixedNumber|GrownList)\b"
)
# Python says the same of a real number or array, and code that tries a protocol relies on that.
_ALSO_OF_REAL_VALUES = re.compile(
    "has no len|not (iterable|subscriptable|callable|an iterator|reversible|a mapping)"
    "|cannot unpack|cannot be interpreted as an integer|indices must be"
)
_CONVERSIONS = ("__array__", "__bool__", "__float__", "__hash__", "__int__")
_CALL_THE_USER = ("treadle.plugins.numpy._tracing", "treadle.plugins.numpy._capture._substitutes")
_FROM_LIBRARIES = (
    AssertionError,
    AttributeError,
    BufferError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@contextlib.contextmanager
def explaining_errors(package: str) -> Iterator[None]:
    """To be held while a function of this package is traced."""
    with UnsupportedError.recording() as made:
        try:
            yield
            for refusal in filter(_was_hidden, made):
                raise refusal
        except TreadleError as error:
            point_at_user(error)
            raise
        except Exception as error:
            hidden = next(filter(_was_hidden, made), None)
            if (cause := refusal_behind(error, package) or hidden) is None:
                raise
            point_at_user(cause.with_traceback(error.__traceback__))
            raise cause from None


def note_handled(error: BaseException, frame: types.FrameType, package: str) -> None:
    """A refusal that is made here joins those that the trace raises when it ends."""
    if isinstance(error, TreadleError):
        return
    if isinstance(error, TypeError) and _ALSO_OF_REAL_VALUES.search(str(error)):
        return
    refusal = _rejected_type(error)
    if refusal is None and not _is_library(frame, package):  # a library may probe its own code
        refusal = _failed_in_library(error, package)
    if refusal:
        refusal.with_traceback(error.__traceback__)


def _was_hidden(refusal: UnsupportedError) -> bool:
    """Whether the function's code caught it, and not Treadle's or a converter's."""
    if refusal.__traceback__ is None:
        return False
    frame = refusal.__traceback__.tb_frame  # a traceback starts where the error was caught
    if frame.f_code.co_name in _CONVERSIONS and frame.f_back:  # compiled code has dropped it
        frame = frame.f_back
    if is_ours(frame):
        return False
    callers = (caller for caller, _ in traceback.walk_stack(frame))
    nearest = next(
        (caller for caller in callers if is_traced_frame(caller) or is_ours(caller)), None
    )
    return nearest is not None and (
        is_traced_frame(nearest) or module_of(nearest) in _CALL_THE_USER
    )


def refusal_behind(error: Exception, package: str) -> TreadleError | None:
    if isinstance(error.__cause__, TreadleError):  # NumPy had wrapped it
        return error.__cause__
    if isinstance(error, AttributeError) and isinstance(error.obj, Tracer):
        is_array = hasattr(error.obj.__class__, "shape")
        return UnsupportedError(f"{error}. {_advice.NUMPY_ONLY}") if is_array else None
    return _rejected_type(error) or _failed_in_library(error, package)


def _rejected_type(error: BaseException) -> UnsupportedError | None:
    if isinstance(error, TypeError | ValueError) and _TRACERS.search(str(error)):
        return UnsupportedError(f"{error}. {_advice.NUMPY_ONLY}")
    return None


def _is_library(frame: types.FrameType, package: str) -> bool:
    top = module_of(frame).partition(".")[0]
    is_others = top in sys.stdlib_module_names or is_installed(frame.f_code.co_filename)
    return is_others and top != package and not is_ours(frame)


def _failed_in_library(error: BaseException, package: str) -> UnsupportedError | None:
    """It did if it left the user's code for a library's, which held a tracer."""
    if not isinstance(error, _FROM_LIBRARIES):
        return None
    holder, has_left_us = None, False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_ours(frame):
            has_left_us = True
        elif not _is_library(frame, package):
            break
        elif any(issubclass(type(value), Tracer) for value in frame.f_locals.values()):
            # NumPy's own wrappers only pass on what Treadle raised on NumPy's behalf.
            holder = holder if has_left_us and module_of(frame).startswith("numpy") else frame
    if holder is None:
        return None
    return library_failure(f"{module_of(holder)}.{holder.f_code.co_name}", error)


def library_failure(name: str, error: BaseException) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} failed on a traced array ({type(error).__name__}: {error}). {_advice.NUMPY_ONLY}"
    )
