"""Trace one of the user's operations so that it fails when, and as, it would in NumPy."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import InputError, TreadleError
from treadle.ir import Check, Gather, Graph, HostCall, Value, example_shape, is_run_time
from treadle.plugins.numpy._dispatch._float_errors import (
    CANNOT_FAIL,
    add_float_checks,
    can_check,
    is_elementwise,
)
from treadle.plugins.numpy._introspection._frames import current_place, is_caught, is_handled
from treadle.plugins.numpy._nesting import leaves_of, map_leaves
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import Trace, Tracer, peeked
from treadle.plugins.numpy._tracer._error_settings import enabled_errors
from treadle.plugins.numpy._tracer._runtime_checks import Operation
from treadle.plugins.numpy._tracer._sizes import from_index

_FROM_NUMPY = (ArithmeticError, LookupError, TypeError, ValueError)
_WHY = "floating-point errors are set to raise, or to be reported"
_ALSO_FAIL = ("abs", "add.at", "copyto", "multiply.at", "neg", "subtract.at")  # with no converter


def trace_operation(
    trace: Trace,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    build: Callable[[], Any],
) -> Any:
    """Trace the operation with `build`. `function` is what Python would call."""
    if trace._is_in_operation or not trace._is_open:
        return build()
    with trace._operation():
        can_fail = (name in trace._converters and name not in CANNOT_FAIL) or name in _ALSO_FAIL
        enabled = enabled_errors(trace._records_warnings) if can_fail else frozenset()
        may_add_checks = not (trace._guard.retrace_reason or trace._is_scheduled)
        is_checked = may_add_checks and can_check(name, enabled, args, kwargs)
        if (enabled and not is_checked) or (trace._is_exact and is_caught()):
            _run_in_numpy(trace, function, args, kwargs, enabled)
            with np.errstate(all="ignore"):
                return build()
        snapshot = functools.partial(_snapshot, trace)
        operands = map_leaves(snapshot, list(args)) if enabled else []
        with failing_as_numpy(function, args, kwargs):
            result = build()
        arrays = _arrays_in(args[0] if result is None else result)  # one that writes gives None
        if enabled:
            operands = operands[1:2] if name == "copyto" else operands
            mask, place = _mask_of(trace, name, kwargs.get("where")), current_place()
            for array in arrays:
                operation = Operation(name, operands, array.copy(), enabled, mask, place)
                trace._unchecked.append(operation)
        keep_checks(trace, arrays)
        return result


@contextlib.contextmanager
def failing_as_numpy(function: Any, args: Any, kwargs: Any) -> Iterator[None]:
    """Give a handler NumPy's own error for a bad call, whose class and text are not those of ours.

    If no handler takes it, the trace raises its cause instead.
    """
    try:
        yield
    except InputError as error:
        if is_handled():
            _raise_as_numpy(error, function, args, kwargs)
        raise


def _raise_as_numpy(error: InputError, function: Any, args: Any, kwargs: Any) -> None:
    def example(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf.copy() if type(leaf) is np.ndarray else leaf
        if type(real := leaf._example()) is not np.ndarray:
            return leaf._concrete() if type(real) is int and leaf._is_known() else type(real)(1)
        value = leaf._trace.value(leaf)
        if any(map(is_run_time, value.shape)):  # no example would be sure to fail alike
            raise error
        return np.zeros(example_shape(value.shape), value.dtype.numpy)

    args, kwargs = map_leaves(example, (tuple(args), dict(kwargs)))
    try:
        with np.errstate(all="ignore"):
            function(*args, **kwargs)
    except _FROM_NUMPY as own:
        raise own from error


def keep_checks(trace: Trace, result: Any) -> None:
    """A bad index must reach a handler even if the result is only tried, and never used."""
    if is_handled():
        for array in _arrays_in(result):
            trace._checks.keep(array._value, is_caught=is_caught())


def add_checks(trace: Trace, *, sparse: bool) -> None:
    """Add the run-time checks for the operations so far. They wait, since one may cover another."""
    operations, trace._unchecked = trace._unchecked, []
    caught, trace._checks.caught = trace._checks.caught, []
    with trace._operation(), np.errstate(all="ignore"):
        add_float_checks(trace, operations, sparse=sparse)
        if caught and not trace._is_exact and not trace._is_scheduled:
            _check_every_element(trace, caught)


def _check_every_element(trace: Trace, values: Sequence[Value]) -> None:
    """A kernel checks only the elements that an output needs, but NumPy fails on any."""
    for node in Graph((), tuple(values)).nodes:
        if isinstance(node, Check):
            trace._checks.require(node.condition, "a value is one that NumPy refuses")
        elif isinstance(node, HostCall):
            # It raises its own errors. This always holds, but keeps a call that nothing else uses.
            count = np.count_nonzero(TracedArray(trace, node.output()))
            trace._checks.require(trace.value(count >= 0), "a host call has failed")
        elif isinstance(node, Gather):
            indices: Any = TracedArray(trace, node.indices)
            length = from_index(trace, node.table.shape[node.axis])
            inside = (indices >= -length) & (indices < length)
            trace._checks.require(trace.value(inside), "an index is out of range")


def _arrays_in(result: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(result) if isinstance(leaf, TracedArray)]


def _snapshot(trace: Trace, operand: Any) -> Any:
    """A copy of an operand, since the operation or a later one may write to it."""
    if not isinstance(operand, Tracer):
        return lift(trace, operand)
    arrays = _arrays_in(operand)
    return arrays[0].copy() if arrays and not arrays[0]._scalar else operand


def _mask_of(trace: Trace, name: str, where: Any) -> Any:
    """The elements of a result that NumPy computes, if `where=` leaves some out.

    A reduction computes all of its result, and its mask only says that it skips some operands.
    """
    if where is None:
        return None
    if not is_elementwise(name):
        return np.True_
    return TracedArray(trace, trace.value(where, bool))


def _run_in_numpy(
    trace: Trace,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Any,
    enabled: frozenset[str],
) -> None:
    def real(leaf: Any) -> Any:
        return leaf.copy() if type(leaf) is np.ndarray else peeked(leaf, _WHY)

    args, kwargs = map_leaves(real, (tuple(args), dict(kwargs)))
    try:
        with np.errstate() if enabled else np.errstate(all="ignore"):
            function(*args, **kwargs)
    except (FloatingPointError, Warning):
        trace._has_met_float_error = True
        raise
    except TreadleError:
        raise
    except _FROM_NUMPY as own:
        raise own from InputError(str(own))  # the trace raises that if no handler takes this
