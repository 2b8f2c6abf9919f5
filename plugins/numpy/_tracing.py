"""Run a function on tracers for its arguments, and keep the graph that it builds."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from treadle import TreadleError, UnsupportedError
from treadle.ir import Array, DType, Graph, Input, Shape, Size, TensorType, Value, located, staged
from treadle.pipeline import converters
from treadle.plugins.numpy import _failures
from treadle.plugins.numpy._arguments import (
    ARRAY,
    COMPLEX,
    COUNT,
    FLOAT,
    OPAQUE,
    Argument,
    Arguments,
)
from treadle.plugins.numpy._capture._blame import explaining_errors
from treadle.plugins.numpy._capture._wrapping import Capture, History
from treadle.plugins.numpy._control._plain_lists import require_items_unchanged
from treadle.plugins.numpy._control._results import as_outputs
from treadle.plugins.numpy._control._statements import tracing
from treadle.plugins.numpy._dispatch._float_errors import NOT_FINITE
from treadle.plugins.numpy._dispatch._numpy_errors import add_checks
from treadle.plugins.numpy._dispatch._numpy_trace import NumPyTrace
from treadle.plugins.numpy._introspection._frames import current_place
from treadle.plugins.numpy._introspection._immutable import is_immutable, is_plain
from treadle.plugins.numpy._introspection._origins import Origin, is_record
from treadle.plugins.numpy._nesting import (
    keys_in,
    kinds_in,
    map_keys,
    map_leaves,
    put_together,
    take_apart,
)
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Known, Trace, Tracer
from treadle.plugins.numpy._tracer._error_settings import guard_error_settings
from treadle.plugins.numpy._tracer._floats import RuntimeComplex, RuntimeFloat, on_host
from treadle.plugins.numpy._tracer._foreign import is_proxy, is_series, is_subclass_array
from treadle.plugins.numpy._tracer._guard import Check, Guard
from treadle.plugins.numpy._tracer._runtime_checks import Restart
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._series import TracedSeries
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, from_index
from treadle.runtime import ShapePattern, trace_shapes
from treadle.schedule import Step, as_one_group

_log = logging.getLogger("treadle")
_NUMBERS = (PythonNumber, SymbolicInt)
_MEETS_NAN = ("meets a NaN or an infinity that is no error",)  # a key in the history


@attrs.frozen
class Traced:
    """A graph, and how to get its hidden inputs and the function's results.

    The leaves of a call's arguments go on with what the function captures, which `check` fetches.
    """

    graph: Graph
    hidden: list[Callable[[Known], Array]]
    outline: object
    results: list[Callable[[Known], Any] | None]  # None stands for the graph's next output
    written: tuple[int, ...] = ()
    """The inputs that the function writes to. Their new contents are the graph's last outputs."""
    check: Check | None = None
    """None if no guard can tell whether the trace holds for another call."""
    contiguous: tuple[int, ...] = ()
    """The inputs for which it matters whether a reshape is a view."""
    scalars: tuple[int, ...] = ()
    """The outputs for which NumPy would give a scalar, and not an array of rank 0."""
    numbers: tuple[int, ...] = ()
    """Those of them that are Python's."""
    retrace_reason: str | None = None
    """Why there is no `check`."""
    series: Mapping[int, Callable[[Array, Known], Any]] = attrs.Factory(dict)
    """For each output that is a pandas Series, what gives it its labels."""
    has_handlers: bool = False
    """Whether an `except` in the function may be waiting for an error that the program finds."""
    has_loops: bool = False

    @property
    def writes(self) -> dict[int, int]:
        """What `treadle.compile` takes under that name."""
        return dict(enumerate(self.written, len(self.graph.outputs) - len(self.written)))

    def known(self, arguments: Arguments, sizes: tuple[int, ...]) -> Known:
        return {
            **dict(enumerate(arguments.leaves)),
            **dict(zip(self.graph.sizes, sizes, strict=True)),
        }

    def inputs(self, arguments: Arguments, known: Known) -> list[Argument]:
        inputs = arguments.arrays + [fetch(known) for fetch in self.hidden]
        for position in self.contiguous:
            if not getattr(getattr(inputs[position], "flags", None), "c_contiguous", True):
                raise UnsupportedError(
                    "the function reshapes an array that is not contiguous and then writes, so the"
                    " result depends on the strides. Pass np.ascontiguousarray of it, or reshape"
                    " a copy."
                )
        return inputs

    def result(self, outputs: Iterable[Any], known: Known) -> Any:
        """What the function returns, given the graph's outputs."""
        outputs = list(outputs)
        for k in self.scalars:
            if type(output := outputs[k]) is np.ndarray:
                outputs[k] = output.item() if k in self.numbers else output[()]
        for k, label in self.series.items():
            outputs[k] = label(outputs[k], known)
        supply = iter(outputs)
        leaves = [next(supply) if result is None else result(known) for result in self.results]
        return put_together(self.outline, iter(leaves))


def with_captured(arguments: Arguments, captured: list[Any]) -> Arguments:
    return attrs.evolve(arguments, leaves=arguments.leaves + captured) if captured else arguments


def trace_function(
    function: Callable[..., Any],
    signature: inspect.Signature,
    arguments: Arguments,
    symbols: Mapping[tuple[int, int], str],
    steps: tuple[Step, ...] | None,
    history: History,
    *,
    may_specialise: bool,
    exact_because: str | None = None,
) -> tuple[Traced, ShapePattern, Arguments]:
    """The arguments come back with what the function captured in this call.

    `exact_because` asks for an exact trace, and names the run-time check that has failed.
    """
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    guard, traces = Guard(), list[Trace]()

    def attempt(shapes: tuple[Shape, ...], sizes: tuple[Size, ...]) -> Traced:
        try:
            return run_or_unroll(shapes, sizes)
        except Restart as restart:
            cause, *raised = restart.args
        try:
            return run(shapes, sizes, cause)
        except UnsupportedError:
            for error in raised:  # the loops before it are too long for an exact trace
                raise error from None
            raise

    def run_or_unroll(shapes: tuple[Shape, ...], sizes: tuple[Size, ...]) -> Traced:
        """What is done with the results of a loop may need them to be known."""
        try:
            return run(shapes, sizes, exact_because)
        except UnsupportedError as refusal:
            if not traces[-1]._has_loops or guard.retrace_reason:
                raise
            with contextlib.suppress(UnsupportedError):
                return run(shapes, sizes, exact_because, unrolls=True)
            raise refusal

    def run(
        shapes: tuple[Shape, ...],
        sizes: tuple[Size, ...],
        exact_because: str | None,
        *,
        unrolls: bool = False,
    ) -> Traced:
        nonlocal guard
        trace = NumPyTrace(converters("numpy"), arguments=arguments.leaves, unrolls=unrolls)
        traces[:] = [trace]
        _failures.start_trace(trace, history)
        capture = Capture(trace, history, package, getattr(function, "__code__", None))
        guard, trace._varies = trace._guard, capture.varies
        trace._is_scheduled = steps is not None
        guard_error_settings(guard)
        if exact_because:
            trace._is_exact = True
            trace._forbid_reuse(exact_because)
        inputs = [
            Input(TensorType(DType.of(array.dtype), shape), label=owner).output()
            for array, shape, owner in zip(arguments.arrays, shapes, arguments.owners, strict=True)
        ]
        try:
            with explaining_errors(package), located(current_place), tracing(capture):
                returned: list[Any] = []
                try:
                    result = as_outputs(_run(function, signature, arguments, inputs, capture))
                except Exception as error:
                    is_last_try = guard.retrace_reason or not (may_specialise and sizes)
                    if is_last_try and not isinstance(error, TreadleError):
                        with contextlib.suppress(TreadleError):
                            capture.finish()  # Python has made its changes up to the error
                    raise
                outline = take_apart(result, returned, records=True)
                outline = map_keys(functools.partial(_key, capture), outline)
                results = [_result(leaf, capture) for leaf in returned]
                arrays = [x for x, r in zip(returned, results, strict=True) if r is None]
                outputs = [x._value if type(x) is PythonNumber else trace.value(x) for x in arrays]
                trace._aliases.finish()
                require_items_unchanged(trace)
                capture.finish()
                _finish_checks(trace, history, exact_because)
                trace._written()  # this refuses an argument whose contents are not known
                _failures.finish_trace(trace, history)
        finally:
            trace._is_open = False
            trace._aliases.close()
            trace._arguments, trace._subclassed, trace._peeked = [], [], {}
            capture.close()
        return attrs.evolve(
            _assemble(trace, inputs, outputs, sizes, steps),
            outline=outline,
            results=results,
            check=None if guard.retrace_reason else guard.build(),
            scalars=tuple(k for k, x in enumerate(arrays) if _is_scalar(x)),
            numbers=tuple(k for k, x in enumerate(arrays) if type(x) in _NUMBERS),
            retrace_reason=guard.retrace_reason,
            has_loops=trace._has_loops,
            has_handlers=trace._checks.has_handlers,
            series={k: x._labelled() for k, x in enumerate(arrays) if type(x) is TracedSeries},
        )

    def is_free_of_effects() -> bool:
        return guard.retrace_reason is None

    found = None
    try:
        found = trace_shapes(arguments.shapes, symbols, attempt, may_repeat=is_free_of_effects)
    except Exception as error:
        # No one asked for symbolic sizes, so they must not break code that works without them.
        if not (may_specialise and symbols and is_free_of_effects()):
            raise
        _log.info("specialising on the shapes, since with symbolic sizes: %s", error)
    traced, pattern = found or trace_shapes(arguments.shapes, {}, attempt)
    return traced, pattern, with_captured(arguments, guard.captured)


def _finish_checks(trace: Trace, history: History, exact_because: str | None) -> None:
    """Floating-point checks are sparse, unless that raises false alarms."""
    arrays = (array for _, array in trace._inputs.values() if isinstance(array, np.ndarray))
    will_fail = trace._unchecked and not all(np.isfinite(array).all() for array in arrays)
    has_failed = NOT_FINITE in (exact_because or "") and not trace._has_met_float_error
    if will_fail or has_failed:
        history[_MEETS_NAN] = True
    sparse = _MEETS_NAN not in history
    if sparse and trace._unchecked:
        trace._guard.require(f"{_MEETS_NAN} not in {trace._guard.constant(history)}")
    add_checks(trace, sparse=sparse)


def _run(
    function: Callable[..., Any],
    signature: inspect.Signature,
    arguments: Arguments,
    inputs: list[Value],
    capture: Capture,
) -> Any:
    trace, arrays = capture.trace, zip(inputs, arguments.arrays, strict=True)

    def tracer(position: int, leaf: Any, kind: object) -> Any:
        source, given = f"leaves[{position}]", leaf
        if kind == OPAQUE:
            return capture.wrap(leaf, capture.guard.read(source, position))
        if kind in (FLOAT, COMPLEX) and not trace._is_exact:
            number = RuntimeFloat if kind == FLOAT else RuntimeComplex
            given = number(trace, operator.itemgetter(position))
        elif kind == COUNT:
            given = from_index(trace, next(arrays)[0].shape[0])
        elif isinstance(kind, tuple) and kind[0] == ARRAY:
            given = TracedArray(trace, trace._input(*next(arrays)), isinstance(leaf, np.generic))
            if is_series(leaf):
                given = TracedSeries.of_argument(given, position)
            elif is_subclass_array(leaf):
                trace._subclassed.append(leaf)
        elif callable(leaf):
            return capture.fixed(leaf)
        return capture.identities.note(given, leaf, source)

    pairs = enumerate(zip(arguments.leaves, arguments.kinds, strict=True))
    supply = iter([tracer(position, *pair) for position, pair in pairs])
    for value in trace._inputs:
        capture.unfollowed.note_input(value)
    for kind in {kind for outline in arguments.outlines.values() for kind in kinds_in(outline)}:
        if hasattr(kind, "_make"):
            capture.guard.require_members(kind)
            if not is_record(kind):
                capture.pass_through(
                    kind, f"it takes a {kind.__name__}, a named tuple with methods"
                )
    for key in (key for outline in arguments.outlines.values() for key in keys_in(outline)):
        if not (is_plain(key) or capture.origin(key) in (Origin.PURE, Origin.NUMPY)):
            capture.pass_through(key, f"it takes a dict with a key of type {type(key).__name__}")
    tracers = {name: put_together(o, supply) for name, o in arguments.outlines.items()}
    for tree in tracers.values():
        capture.identities.note_containers(tree)
    bound, before = inspect.BoundArguments(signature, tracers), _forms(tracers)
    result = capture.fixed(function)(*bound.args, **bound.kwargs)
    for name, (outline, leaves) in _forms(tracers).items():
        if outline != before[name][0] or any(map(operator.is_not, leaves, before[name][1])):
            raise UnsupportedError(
                f"the function changes a list or a dict in its argument {name!r}, which the caller"
                f" would not see. Return the new value, or write into the array: {name}[key][...]"
                " = value."
            )
    return result


def _forms(tracers: dict[str, Any]) -> dict[str, tuple[object, list[Any]]]:
    leaves: dict[str, list[Any]] = {name: [] for name in tracers}
    return {name: (take_apart(x, leaves[name]), leaves[name]) for name, x in tracers.items()}


def _assemble(
    trace: Trace,
    arguments: list[Value],
    outputs: list[Value],
    sizes: tuple[Size, ...],
    steps: tuple[Step, ...] | None,
) -> Traced:
    changed = trace._written()
    copied = [array for owner in trace._copied if (array := owner()) is not None]
    for value in changed:
        array = trace._inputs[value][1]
        if isinstance(array, np.ndarray) and any(np.may_share_memory(array, c) for c in copied):
            raise UnsupportedError(
                "the function writes to an array that it also reads through another library's"
                " object. Pass the array as an argument, and use only that."
            )
    laid_out = {v for v, (memory, _) in trace._inputs.items() if memory.must_be_contiguous}
    checks = trace._checks.outputs([*outputs, *changed.values()])
    outputs = outputs + checks  # `Traced.result` takes only as many as the function returned
    # Staging also finds the inputs that only a run-time size depends on.
    ends = staged(Graph((*arguments, *trace._hidden), (*outputs, *changed.values()), sizes)).outputs
    outputs, changed = (
        [*ends[: len(outputs)]],
        dict(zip(changed, ends[len(outputs) :], strict=True)),
    )
    # An array whose contents the trace used must still be apart from those that are written.
    used = {node.output() for node in Graph((), ends).nodes}
    if changed:
        used |= changed.keys() | (trace._observed & trace._inputs.keys())
    hidden = {value: fetch for value, fetch in trace._hidden.items() if value in used}
    if host_check := trace._checks.host_check():  # it goes first, since the others may fail too
        hidden = {Input(TensorType(DType.BOOL, ())).output(): host_check, **hidden}
    inputs = (*arguments, *hidden)
    written = tuple(k for k, value in enumerate(inputs) if value in changed)
    graph = Graph(inputs, (*outputs, *(changed[inputs[k]] for k in written)), sizes)
    if steps is not None and graph.outputs:
        graph, _ = as_one_group(graph, steps)
    contiguous = tuple(k for k, value in enumerate(inputs) if value in laid_out)
    trace._inputs.clear()  # cycles keep the trace alive, but must not keep the caller's arrays
    return Traced(graph, list(hidden.values()), None, [], written, None, contiguous)


def _is_scalar(result: Any) -> bool:
    return type(result) is SymbolicInt or getattr(result, "_scalar", False)


def _key(capture: Capture, key: Any) -> Any:
    """A key of a dict that the function returns. Hashing it has already needed its value."""
    return map_leaves(lambda k: k._concrete() if isinstance(k, Tracer) else capture.export(k), key)


def _result(leaf: Any, capture: Capture) -> Callable[[Known], Any] | None:
    if isinstance(leaf, RuntimeFloat | SymbolicInt):
        return on_host(leaf)
    if isinstance(leaf, Tracer | np.ndarray):
        return None
    if is_proxy(leaf) or not is_immutable(leaf := capture.export(leaf)):
        raise UnsupportedError(
            f"a compiled function cannot return an object of type {leaf.__class__.__name__}; it"
            " can return arrays and numbers, in tuples, lists, dicts and dataclasses"
        )
    return lambda _: leaf
