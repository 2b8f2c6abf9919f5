"""The `Trace` for NumPy code: it turns operands into values, and takes the tracers' operations."""

import operator
from typing import Any

import numpy as np

import treadle
from treadle import DeviceArray, InputError, UnsupportedError, ops, to_numpy
from treadle.ir import (
    Array,
    DType,
    Graph,
    Input,
    Loop,
    TensorType,
    Value,
    bind_sizes,
    is_run_time,
    nested_nodes,
    sizes_of,
    staged,
)
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._dispatch._calls import call_function, call_operator, call_ufunc
from treadle.plugins.numpy._dispatch._indexing import get_item, set_item
from treadle.plugins.numpy._dispatch._numpy_errors import (
    add_checks,
    failing_as_numpy,
    keep_checks,
    trace_operation,
)
from treadle.plugins.numpy._functions._subscripts import Flat
from treadle.plugins.numpy._introspection._frames import (
    current_place,
    is_caught,
    is_handled,
    located_refusal,
)
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import (
    ConcreteValues,
    Trace,
    Tracer,
    holds_tracer,
    owner_of,
)
from treadle.plugins.numpy._tracer._error_settings import enabled_errors
from treadle.plugins.numpy._tracer._foreign import (
    has_own_rules,
    is_proxy,
    is_subclass_array,
    unwrapped,
)
from treadle.plugins.numpy._tracer._journal import is_in_region, open_journals
from treadle.plugins.numpy._tracer._runtime_checks import Restart
from treadle.plugins.numpy._tracer._scalars._array_items import to_data, to_python
from treadle.runtime import AdaptedArrays

_DLPACK_HOST = (1, 3)  # the device types of ordinary and of pinned host memory
_REMEMBERED = 16  # peeked values. A loop that prints in each trip then starts from the last trip.


class _DoesNotFitError(InputError, OverflowError):
    """NumPy raises an `OverflowError`, which the function may catch."""


def _is_complex(operand: Tracer) -> bool:
    return bool(np.dtype(operand._promotes_as()).kind == "c")


class NumPyTrace(Trace):
    _call_function = call_function
    _call_ufunc = call_ufunc
    _call_operator = call_operator

    def _get_item(self, array: TracedArray, key: Any) -> Any:
        with failing_as_numpy(operator.getitem, (array, key), {}):
            result = get_item(array, key)
        keep_checks(self, result)
        return result

    def _set_item(self, array: TracedArray, key: Any, update: Any) -> None:
        with failing_as_numpy(operator.setitem, (array, key, update), {}):
            set_item(array, key, update)
        self._add_cost(array._memory.root._value)
        keep_checks(self, array)

    def _to_python(self, array: TracedArray, kind: type) -> Any:
        return to_python(array, kind)

    def _to_data(self, number: Any) -> Any:
        return to_data(self, number)

    def _flat(self, array: TracedArray) -> Flat:
        return Flat(array)

    def dtype(self, operand: Any) -> Any:
        if isinstance(operand := unwrapped(operand), Tracer):
            return operand._promotes_as()
        if holds_tracer(operand):
            return np.result_type(*(np.dtype(self.dtype(item)) for item in operand))
        _require_plain(operand)
        is_weak = type(operand) in (int, float, complex)
        return type(operand) if is_weak else np.asarray(operand).dtype

    def value(self, operand: Any, dtype: Any = None) -> Value:
        operand = unwrapped(operand)
        target = DType.of(self.dtype(operand) if dtype is None else dtype)
        if isinstance(operand, Tracer):
            if operand._trace is not self:
                raise UnsupportedError(_advice.KEPT)
            if target.kind in "iuf" and _is_complex(operand):
                raise UnsupportedError(_advice.NOT_REAL)
            if dtype is None or self._is_in_operation:
                return operand._as_value(target)
            return self._checked_cast(operand, target)
        if holds_tracer(operand):
            items = [ops.expand_dims(self.value(item, target.numpy), [0]) for item in operand]
            return ops.concatenate(items, 0)
        _require_plain(operand)
        if is_subclass_array(operand):
            self._subclassed.append(operand)
        try:
            reports_errors = not self._is_in_operation and enabled_errors(self._records_warnings)
            with np.errstate() if reports_errors else np.errstate(all="ignore"):
                array = np.array(operand, target.numpy, order="C")  # the original may change later
        except OverflowError:
            raise _DoesNotFitError(f"{operand} does not fit in {target}") from None
        if isinstance(operand, np.ndarray):
            self._copied.append(owner_of(operand))
        if array.size <= 1 and not self._varies(array):
            return ops.constant(array)
        value = self._add_hidden_input(TensorType(target, array.shape), lambda _: array)
        self._constants.add(value)
        return value

    def _checked_cast(self, operand: Tracer, dtype: DType) -> Value:
        """A conversion that is no part of another operation, as in an assignment to an array."""
        may_overflow = isinstance(operand, float | TracedArray)
        if not may_overflow or np.can_cast(getattr(operand, "dtype", float), dtype.numpy):
            return operand._as_value(dtype)

        def build() -> TracedArray:
            return TracedArray(self, operand._as_value(dtype))

        args = operand, dtype.numpy
        converted: TracedArray = trace_operation(self, "astype", np.asarray, args, {}, build)
        return converted._value

    def _forbid_reuse(self, why: str) -> None:
        # The effect would happen once, and could not be undone.
        if open_journals() and not self._is_wrapping:
            raise UnsupportedError(why if not is_in_region() else f"{why}, {_advice.IN_REGION}")
        if self._guard.retrace_reason is None:
            self._guard.retrace_reason = current_place() + why
            for key, leaf in enumerate(self._arguments):  # it may as well know the floats now
                if type(leaf) in (float, complex):
                    self._captured[key] = leaf, lambda: None
            add_checks(self, sparse=False)  # after an effect, a false alarm would fail the call
            # This is the last moment before an effect.
            if self._can_restart and not is_handled() and not is_in_region():
                self._checks.verify(self._interpret, ConcreteValues(self, guarded=False))
            self._stop_at_raise(may_restart=self._can_restart)

    def _stop_at_raise(self, *, may_restart: bool = False) -> None:
        checks = self._checks
        if not (checks.raised and self._guard.retrace_reason) or open_journals():
            return
        try:
            self._interpret(checks.token["chain"])
        except InputError as error:
            if (own := checks.raised.get(str(error))) is None:
                return
            if may_restart:  # it has changed lists and globals since, as Python would not have
                raise Restart(str(error), own[0]) from None
            if is_caught():
                raise located_refusal(
                    f"{error}. A handler cannot take that after an effect."
                ) from None
            checks.raised.clear()
            raise own[0] from None

    def _peek(self, value: Value, why: str) -> Array:
        self._forbid_reuse(why)
        try:
            return np.array(self._interpret(value))
        except InputError as error:  # it belongs to an earlier line, so no handler here may take it
            raise located_refusal(str(error)) from None

    def _contents_of_inputs(self, graph: Graph) -> dict[Value, Array]:
        known, arrays = ConcreteValues(self, guarded=False), {}
        for leaf in (node.output() for node in graph.nodes if isinstance(node, Input)):
            given = self._inputs[leaf][1] if leaf in self._inputs else self._hidden[leaf](known)
            arrays[leaf] = np.asarray(to_numpy(given), leaf.dtype.numpy)
        return arrays

    def _run_compiled(self, value: Value) -> Array:
        whole = staged(Graph((), (value,)), is_finished=False)
        arrays = self._contents_of_inputs(whole)
        run = treadle.compile(Graph(tuple(arrays), whole.outputs))
        return np.asarray(run(*arrays.values())[0])

    def _interpret(self, value: Value) -> Array:
        known, remembered = ConcreteValues(self, guarded=False), self._peeked
        arrays = remembered | self._contents_of_inputs(Graph(tuple(remembered), (value,)))
        graph = Graph(tuple(arrays), (value,))
        nodes = list(nested_nodes(graph))
        is_static = all(is_run_time(size) for node in nodes for size in sizes_of(node))
        if is_static and any(isinstance(node, Loop) for node in nodes):  # too slow to interpret
            result = self._run_compiled(value)
        else:
            bind_sizes(graph, known, self._interpret)
            with np.errstate(all="ignore"):
                (result,) = graph.evaluate(list(arrays.values()), known)
        remembered[value] = result
        if len(remembered) > _REMEMBERED:
            del remembered[next(iter(remembered))]
        return result


def _require_plain(operand: Any) -> None:
    """Refuse what is not merely numbers on the host. NumPy would fetch them in every call."""
    if has_own_rules(operand):
        raise UnsupportedError(_advice.own_rules(operand.__class__))
    if isinstance(operand, DeviceArray):
        raise UnsupportedError(_advice.ON_DEVICE)
    if not is_proxy(operand) and AdaptedArrays.is_foreign(type(operand)):
        place = getattr(operand, "__dlpack_device__", None)
        if place is None or place()[0] not in _DLPACK_HOST:
            raise UnsupportedError(_advice.ON_DEVICE)
        try:
            np.asarray(operand)
        except (RuntimeError, TypeError) as error:  # it requires grad, or NumPy lacks its dtype
            raise UnsupportedError(
                f"NumPy cannot read a captured {type(operand).__name__} ({error}). Pass it as an"
                " argument, detached if it requires grad."
            ) from None
