"""`treadle.jit`: trace a NumPy function, compile it, and call the result."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, overload

import attrs
import numpy as np

import treadle
from treadle import InputError, ScheduleError, UnsupportedError
from treadle.ir import CheckError, Graph, HostCall, nested_nodes
from treadle.pipeline import digest, near_match
from treadle.plugins.numpy import _failures
from treadle.plugins.numpy._arguments import Argument, Arguments, sort_arguments
from treadle.plugins.numpy._call import Runnable, run_traced
from treadle.plugins.numpy._capture._wrapping import History
from treadle.plugins.numpy._counts import Counts, CountsChanged
from treadle.plugins.numpy._dispatch._float_errors import NOT_FINITE
from treadle.plugins.numpy._introspection._immutable import key_spellings
from treadle.plugins.numpy._nesting import keys_in
from treadle.plugins.numpy._pickling import Decorated, named_like, revive
from treadle.plugins.numpy._quick import Quick, describe, generate_quick, is_described, leaf_order
from treadle.plugins.numpy._tracer._guard import MISSING
from treadle.plugins.numpy._tracer._runtime_checks import HostCheckError, cause_of, is_late
from treadle.plugins.numpy._tracing import Traced, trace_function, with_captured
from treadle.runtime import CompiledGraph, Lowered, Session, ShapePattern, Variants
from treadle.schedule import Group, Schedule, Step, as_one_group

Dynamic: TypeAlias = bool | Mapping[str, int | Sequence[int]] | None
PipelineSource: TypeAlias = str | PathLike[str] | Mapping[str, Any]
_Symbols: TypeAlias = Mapping[tuple[int, int], str]

_log = logging.getLogger("treadle")
_GRAPHS_KEPT = 64
_STATES_KEPT = 8  # for one shape. Captured state may take a new value before every call.
_CALLS_KEPT = 1024
_RETRACES_ALLOWED = 2  # in a row. A function may fill a cache, and be guarded from then on.


class _FailedOnLoadError(Exception):
    """A check has failed on the hidden inputs or on constants, which a compile works out."""


@attrs.define(eq=False)
class _Program:
    traced: Traced
    runnable: Runnable
    quick: dict[tuple[int, ...], Quick] = attrs.Factory(dict)  # by the order of the leaves


def _table(capacity: int) -> Callable[..., list[Any]]:
    """A function from a key to a list, which is empty until its one item is put there.

    The least recently used keys are dropped. Threads, forks and Ctrl-C cannot corrupt it.
    """
    return functools.lru_cache(capacity)(lambda *key: [])


class Function(Decorated):
    """A compiled function. Threads may call it at once."""

    _is_inlined = True  # in another trace

    def __init__(
        self,
        function: Callable[..., Any],
        session: Session,
        dynamic: Dynamic,
        static: Collection[str],
        steps: tuple[Step, ...] | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"jit takes a function, not {function!r}; pass options by keyword")
        functools.update_wrapper(self, function, updated=())
        self._traceable, self._dynamic = function, dynamic
        self._title = getattr(self, "__name__", "the function")
        self._session, self._steps = session, steps
        self._signature = _signature(function)
        self._static = frozenset([static] if isinstance(static, str) else static)
        names = list(self._signature.parameters)
        for name in self._static:
            if name not in names:
                hint = near_match(name, names)
                raise InputError(f"static names {name!r}, which is no argument. {hint}")
        self._variants = Variants[_Program](names, dynamic, most_per_shape=_STATES_KEPT)
        self._quick = _table(_CALLS_KEPT)  # from how a call is spelled, to a `Quick` and its sizes
        self._first_symbols = _table(_CALLS_KEPT)  # from a key and shapes
        self._graphs = _table(_GRAPHS_KEPT)  # from a graph's hash and a device, to a `Runnable`
        self._history: History = {}
        self._counts = Counts(self._static)
        self._retraces = 0
        self._has_been_exact = self._has_handlers = False

    def _with_options(self, options: Mapping[str, Any]) -> Function:
        changes = dict(options)
        dynamic = changes.pop("dynamic", self._dynamic)
        session = attrs.evolve(self._session, **changes)
        return Function(self._traceable, session, dynamic, self._static, self._steps)

    def __reduce__(self) -> Any:
        """The function and its options go, and no compiled code."""
        named = named_like(self)
        decorated = isinstance(named, Function) and named._traceable is self._traceable
        code = (named._code_reference, None) if decorated else (None, self._traceable)
        # The code goes in the state and not in the arguments, since it may refer to this object.
        state = *code, self._session, self._dynamic, self._static, self._steps
        return revive, (Function, self._name_reference if named is self else None), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if not vars(self):
            reference, function, *rest = state
            Function.__init__(self, reference.code if reference else function, *rest)

    def _code(self) -> Any:
        return self._traceable

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        spelling: list[object] = []
        leaves: list[Any] = []
        try:
            describe(args, spelling, leaves)
            if kwargs:
                spelling.append(None)
                describe([kwargs], spelling, leaves)
        except RecursionError:
            self._sort(args, kwargs)  # has a better error, if the arguments are to blame
            raise
        if recent := self._quick(*spelling):
            quick, sizes = recent[0]
            try:
                if (result := quick(leaves, sizes)) is not MISSING:
                    return result
            except InputError as error:
                return self._call_exactly(args, kwargs, error)
        if (arguments := self._sort(args, kwargs, self._counts.names)) is None:
            return self._traceable(*args, **kwargs)  # inside another trace, it is inlined
        try:
            program, sizes, filled = self._program(arguments)
        except CountsChanged:
            return self(*args, **kwargs)
        except _FailedOnLoadError as failed:
            return self._call_exactly(args, kwargs, *failed.args)
        if program.traced.check and is_described(arguments):
            order = leaf_order(self._signature, args, kwargs) if kwargs else ()
            if order not in program.quick:
                program.quick[order] = generate_quick(
                    program.traced, program.runnable, filled, order
                )
            recent[:] = [(program.quick[order], sizes)]
        try:
            return run_traced(program.traced, program.runnable, filled, sizes)
        except InputError as error:
            if program.traced.check is None:  # the trace may have had effects
                _failures.becomes_general(error, self._history)
                raise _failures.as_raised(error, self._history) from None
            return self._call_exactly(args, kwargs, error)

    def _call_exactly(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: InputError
    ) -> Any:
        """Give Python's answer for a call that failed a run-time check, and so changed nothing."""
        if _failures.becomes_general(error, self._history):
            return self(*args, **kwargs)
        may_be_caught = is_late(error) or self._has_handlers
        if _failures.has_control(self._history):
            return self._call_in_python(args, kwargs, error, is_needed=may_be_caught)
        if not may_be_caught or (arguments := self._sort(args, kwargs)) is None:
            raise error
        try:
            traced, _, filled = trace_function(
                self._traceable,
                self._signature,
                arguments,
                {},
                self._steps,
                self._history,
                may_specialise=False,
                exact_because=cause_of(error),
            )
        except Exception as own:  # Python's own error says more than the check's
            is_only_refused = isinstance(own, UnsupportedError) and not is_late(error)
            raise (error if is_only_refused else own) from own.__cause__
        # After a false alarm of a sparse check, later calls get other checks and are not slow.
        if NOT_FINITE not in str(error):
            self._warn_once("is traced again", error)
        runnable = self._compile(traced, filled, ())
        return run_traced(traced, runnable, filled, ())

    def _call_in_python(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: InputError, is_needed: bool
    ) -> Any:
        """An exact trace would unroll the loops, and take far longer than Python itself."""
        arguments = self._sort(args, kwargs, self._counts.names)
        is_needed = is_needed or _failures.may_hide_a_raise(error, self._history)
        if not is_needed or arguments is None or arguments.adapted is not None:
            raise _failures.as_raised(error, self._history) from None
        with contextlib.suppress(_FailedOnLoadError, CountsChanged):
            _, _, arguments = self._program(arguments)  # with the captured arrays
        call = functools.partial(self._traceable, *args, **kwargs)
        try:
            result = _failures.run_in_python(call, arguments.leaves)
        except Exception as own:
            raise own from own.__cause__
        self._warn_once("runs in Python", error)
        return result

    def _warn_once(self, what: str, error: InputError) -> None:
        if not self._has_been_exact:
            self._has_been_exact = True
            message = "%s %s, which is slow, in each call where this happens: %s."
            _log.warning(message, self._title, what, cause_of(error))

    def _program(self, arguments: Arguments) -> tuple[_Program, tuple[int, ...], Arguments]:
        """The program for a call, its sizes, and the arguments with what the function captures."""
        keys = key_spellings(k for outline in arguments.outlines.values() for k in keys_in(outline))
        key = (arguments.device, *arguments.outlines.items(), *arguments.kinds, *keys)
        chosen: list[tuple[_Program, Arguments]] = []

        def holds(program: _Program, sizes: tuple[int, ...]) -> bool:
            check = program.traced.check
            if check is None or (captured := check(arguments.leaves)) is None:
                return False
            chosen.append((program, with_captured(arguments, captured)))
            return True

        def make(symbols: _Symbols) -> tuple[_Program | None, ShapePattern]:
            program, pattern, filled = self._make(key, arguments, symbols)
            chosen.append((program, filled))
            # With no guard it is not kept: every call traces, and finds its code by hash.
            return program if program.traced.check else None, pattern

        _, sizes = self._variants.get(key, arguments.owners, arguments.shapes, make, holds=holds)
        ((program, filled),) = chosen
        return program, sizes, filled

    def _make(
        self, key: Hashable, arguments: Arguments, symbols: _Symbols
    ) -> tuple[_Program, ShapePattern, Arguments]:
        # A shape that is traced again gets the same symbols, and so finds its code by hash.
        if earlier := self._first_symbols(key, arguments.shapes):
            symbols = earlier[0]
        counted = {(position, 0): name for name, position in arguments.counts.items()}
        traced, pattern, filled = self._trace(arguments, {**symbols, **counted})
        if traced.has_loops and traced.check and self._dynamic is not False:
            self._counts.review(arguments, traced.graph, pattern)
        self._has_handlers |= traced.has_handlers
        try:
            runnable = self._compile(traced, filled, pattern.match(arguments.shapes) or ())
        except (HostCheckError, CheckError) as error:
            if traced.check is None:  # a trace that may have had effects cannot run again
                raise _failures.as_raised(error, self._history) from None
            raise _FailedOnLoadError(error) from None
        earlier[:] = [symbols]
        self._count_retrace(traced.retrace_reason)
        return _Program(traced, runnable), pattern, filled

    def _compile(self, traced: Traced, arguments: Arguments, sizes: tuple[int, ...]) -> Runnable:
        inputs = traced.inputs(arguments, traced.known(arguments, sizes))
        if not (built := self._graphs(*_graph_key(traced.graph), traced.written, arguments.device)):
            built[:] = [self._compiled(traced).unchecked(*inputs)]
        runnable: Runnable = built[0]
        return runnable

    def _compiled(self, traced: Traced) -> CompiledGraph:
        return treadle.compile(traced.graph, writes=traced.writes, session=self._session)

    def _count_retrace(self, reason: str | None) -> None:
        """Warn once if trace after trace has no guard."""
        if self._retraces > _RETRACES_ALLOWED:
            return
        self._retraces = self._retraces + 1 if reason else 0
        if self._retraces > _RETRACES_ALLOWED:
            advice = "Move that out of the function, and pass in what it gives."
            _log.warning(
                "%s is traced in every call, which is slow: %s. %s", self._title, reason, advice
            )

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The code that these arguments would get, without building or running it."""
        traced, inputs = self._first_trace(args, kwargs)
        return self._compiled(traced).lower(*inputs)

    def schedule(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """The loop nests for these arguments, with no steps beside those that it was given."""
        plain = Function(self._traceable, self._session, self._dynamic, self._static, ())
        traced, _ = plain._first_trace(args, kwargs)
        _, node = as_one_group(traced.graph, ())
        return Schedule(Group(node.body)).apply(*self._steps or ())

    def with_schedule(self, schedule: Schedule | Iterable[Step]) -> Function:
        """The function under these steps, in place of graph passes and schedulers."""
        if isinstance(schedule, Schedule):
            schedule.lower()  # some steps prove illegal only beside the others
            schedule = schedule.steps
        listed = tuple(schedule) if isinstance(schedule, Iterable) else (schedule,)
        if not all(isinstance(step, Step) for step in listed):
            raise ScheduleError("with_schedule takes a Schedule or steps; load_steps reads a file")
        # Steps that suit constant extents need not suit symbolic ones.
        dynamic = False if self._dynamic is None else self._dynamic
        return Function(self._traceable, attrs.evolve(self._session), dynamic, self._static, listed)

    def _first_trace(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Traced, list[Argument]]:
        """The trace that these arguments would get in the first call, and its inputs."""
        if (arguments := self._sort(args, kwargs)) is None:
            raise UnsupportedError("lower and schedule cannot be called on traced values")
        with np.errstate(all="ignore"):  # the caller's settings would add checks to the graph
            traced, pattern, filled = self._trace(arguments, self._symbols(arguments))
        known = traced.known(filled, pattern.match(arguments.shapes) or ())
        return traced, traced.inputs(filled, known)

    def _request(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """For Treadle's tools, which take a compile apart."""
        traced, inputs = self._first_trace(args, kwargs)
        return self._compiled(traced)._request(*inputs)

    def _compiler(self) -> Any:
        """For Treadle's tools too."""
        return self._session._on().compiler

    def _sort(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], counts: Collection[str] = ()
    ) -> Arguments | None:
        return sort_arguments(self._title, self._signature, self._static, args, kwargs, counts)

    def _symbols(self, arguments: Arguments) -> _Symbols:
        return self._variants.symbols(arguments.owners, arguments.shapes)

    def _trace(
        self, arguments: Arguments, symbols: _Symbols
    ) -> tuple[Traced, ShapePattern, Arguments]:
        return trace_function(
            self._traceable,
            self._signature,
            arguments,
            symbols,
            self._steps,
            self._history,
            may_specialise=self._dynamic is None or bool(arguments.counts),
        )


def _graph_key(graph: Graph) -> tuple[Hashable, ...]:
    """The hash knows a host call by its class's name, and not by its code or its result types."""
    calls = [node for node in nested_nodes(graph) if isinstance(node, HostCall)]
    return digest((graph, [node.types for node in calls]) if calls else graph), *map(type, calls)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=isinstance(function, Function))
    except ValueError:  # some built-in functions do not say
        return inspect.signature(lambda *args, **kwargs: None)


@overload
def jit(
    function: Callable[..., Any],
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    static: Collection[str] = (),
    threads: int | None = None,
) -> Function: ...


@overload
def jit(
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    static: Collection[str] = (),
    threads: int | None = None,
) -> Callable[[Callable[..., Any]], Function]: ...


def jit(
    function: Callable[..., Any] | None = None,
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    static: Collection[str] = (),
    threads: int | None = None,
) -> Any:
    """Compile a NumPy function when it is first called. Works as a decorator, bare or not."""

    def wrap(function: Callable[..., Any]) -> Function:
        session = Session(backend=backend, pipeline=pipeline, threads=threads)
        return Function(function, session, dynamic, static)

    return wrap if function is None else wrap(function)
