"""What becomes of a call whose program has failed a check. It has changed nothing so far."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle import InputError
from treadle.ir import NEGATIVE_SIZE, CheckError
from treadle.plugins.numpy._capture._wrapping import History
from treadle.plugins.numpy._nesting import map_leaves
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._runtime_checks import COMPLEX_EIGENVALUES, HostCheckError

# Keys in a function's history.
_IS_GENERAL, _HAS_CONTROL, _RAISED = ("is general",), ("has control flow",), ("raised",)


def start_trace(trace: Trace, history: History) -> None:
    trace._is_general = _IS_GENERAL in history


def finish_trace(trace: Trace, history: History) -> None:
    if trace._has_assumed:
        trace._guard.require(f"{_IS_GENERAL} not in {trace._guard.constant(history)}")
    if trace._has_control:
        history[_HAS_CONTROL] = True
    if trace._checks.raised:
        history[_RAISED] = {**_raised(history), **trace._checks.raised}


def _raised(history: History) -> dict[str, tuple[Exception, str]]:
    return history.get(_RAISED, {})  # type: ignore[return-value]


def becomes_general(error: InputError, history: History) -> bool:
    """Whether a trace that assumes less would serve the call. Later traces then assume less."""
    is_negative = isinstance(error, CheckError) and str(error).endswith(NEGATIVE_SIZE.message)
    is_in_branch = isinstance(error, HostCheckError) and has_control(history)
    is_complex = COMPLEX_EIGENVALUES in str(error) and has_control(history)
    if _IS_GENERAL in history or not (is_negative or is_in_branch or is_complex):
        return False
    history[_IS_GENERAL] = True
    return True


def has_control(history: History) -> bool:
    return _HAS_CONTROL in history


def as_raised(error: InputError, history: History) -> Exception:
    """The function's own exception, if the check was an `assert` or a `raise`."""
    if not isinstance(error, CheckError) or str(error) not in _raised(history):
        return error
    own, place = _raised(history)[str(error)]
    (own := copy.copy(own)).add_note(f"raised at {place.removesuffix(': ')}")
    return own


def may_hide_a_raise(error: InputError, history: History) -> bool:
    """Checks are not made in Python's order, so an `assert` may have been meant to come first."""
    return bool(_raised(history)) and as_raised(error, history) is error


def run_in_python(call: Callable[[], Any], leaves: Sequence[Any]) -> Any:
    """As of a compiled call, the results are new arrays, and a failure changes no array."""
    saved = [(x, x.copy()) for x in leaves if isinstance(x, np.ndarray) and x.flags.writeable]
    try:
        result = call()
    except BaseException:
        for array, contents in saved:
            array[...] = contents
        raise
    return map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, result)
