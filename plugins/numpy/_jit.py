"""`treadle.jit`: trace a NumPy function, compile it, and call the result."""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import os
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, overload

import attrs
import numpy as np

from treadle._errors import InputError, ScheduleError, UnsupportedError, near_match
from treadle._forks import unlocked_property
from treadle.pipeline._config import BUILT_IN, PipelineSource, load_pipeline
from treadle.pipeline._registry import digest
from treadle.plugins.numpy._arguments import Arguments, sort_arguments
from treadle.plugins.numpy._call import run_traced
from treadle.plugins.numpy._capture._wrapping import History
from treadle.plugins.numpy._dispatch._float_errors import NOT_FINITE
from treadle.plugins.numpy._introspection._immutable import key_spellings
from treadle.plugins.numpy._nesting import keys_in
from treadle.plugins.numpy._pickling import courier, holder_of, named_like
from treadle.plugins.numpy._quick import Quick, describe, generate_quick, is_described, leaf_order
from treadle.plugins.numpy._tracer._guard import MISSING
from treadle.plugins.numpy._tracer._runtime_checks import HostCheckError, cause_of, is_late
from treadle.plugins.numpy._tracing import Traced, trace_function, with_captured
from treadle.runtime._compiling._compiler import Compiler, Request, Runnable
from treadle.runtime._compiling._lowered import Lowered
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._shortage import reports_shortage
from treadle.runtime._variants import PROGRAMS_KEPT, Pattern, Place, Shapes, Variants
from treadle.schedule import Group, Schedule, Step
from treadle.schedule._whole import as_one_group

_log = logging.getLogger("treadle")
_GRAPHS_KEPT = 64
_STATES_KEPT = 8
_CALLS_KEPT = 1024
_GAPS_ALLOWED = 2  # in a row. A function may fill a cache, and be guarded from then on.


@attrs.define(eq=False)
class _Program:
    pattern: Pattern
    traced: Traced
    runnable: Runnable
    quick: dict[tuple[int, ...], Quick] = attrs.Factory(dict)  # by the order of the leaves


@attrs.define
class _Family:
    """The programs for arguments that differ only in their shapes and in the state they reach."""

    seen: Variants[None] = attrs.Factory(Variants)
    programs: list[_Program] = attrs.Factory(list)
    symbols: dict[Shapes, dict[Place, str]] = attrs.Factory(dict)
    """A shape that is traced again gets the same symbols, and so finds its program by hash."""
    recent: dict[Shapes, tuple[_Program, tuple[int, ...]]] = attrs.Factory(dict)

    def find(self, arguments: Arguments) -> tuple[_Program, tuple[int, ...], Arguments] | None:
        """Older programs keep serving their shapes."""
        shapes = arguments.shapes
        recent = [found] if (found := self.recent.get(shapes)) else []
        others = ((program, program.pattern.match(shapes)) for program in self.programs)
        for program, sizes in itertools.chain(recent, others):
            check = program.traced.check
            if sizes is not None and check and (captured := check(arguments.leaves)) is not None:
                _remember(self.recent, shapes, (program, sizes))
                return program, sizes, with_captured(arguments, captured)
        return None

    def add(self, program: _Program, shapes: Shapes) -> None:
        """State may take a new value before every call, so only the last few are kept."""
        stale = [old for old in self.programs if old.pattern.match(shapes) is not None]
        dropped = stale[: -_STATES_KEPT + 1]
        kept = [*(old for old in self.programs if old not in dropped), program]
        self.programs = kept[-PROGRAMS_KEPT:]


def _remember(table: dict[Any, Any], key: object, value: object) -> None:
    if len(table) >= _CALLS_KEPT:
        table.clear()
    table[key] = value


class Function:
    """A compiled function. Threads may call it at once."""

    _is_inlined = True  # in another trace

    def __init__(
        self,
        function: Callable[..., Any],
        options: Mapping[str, Any],
        dynamic: Dynamic,
        static: Collection[str],
        steps: tuple[Step, ...] | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"jit takes a function, not {function!r}; pass options by keyword")
        functools.update_wrapper(self, function, updated=())
        self._traceable, self._dynamic = function, dynamic
        self._title = getattr(self, "__name__", "the function")
        self._options, self._steps = options, steps
        self._compiler = functools.cache(lambda home=None: Compiler(**options, home=home))
        self._signature = _signature(function)
        self._static = frozenset([static] if isinstance(static, str) else static)
        names = list(self._signature.parameters)
        for name in self._static.difference(names):
            raise InputError(
                f"static names {name!r}, which is no argument. {near_match(name, names)}"
            )
        check_dynamic(dynamic, names)
        self._families: dict[object, _Family] = {}
        self._quick: dict[object, tuple[Quick, tuple[int, ...]]] = {}
        self._history: History = {}
        self._gaps = 0
        self._has_been_exact = self._has_handlers = False
        self._graphs: dict[str, Runnable] = {}

    def _with_options(self, options: Mapping[str, Any]) -> Function:
        chosen = {**self._options, **options}
        dynamic = chosen.pop("dynamic", self._dynamic)
        return Function(self._traceable, chosen, dynamic, self._static, self._steps)

    def __reduce__(self) -> Any:
        """The function and its options go, with the contents of a pipeline's file, and no code."""
        options, named = dict(self._options), named_like(self)
        if isinstance(file := options["pipeline"], str | os.PathLike) and file not in BUILT_IN:
            options["pipeline"] = load_pipeline(file)
        decorated = isinstance(named, Function) and named._traceable is self._traceable
        origin = (named._courier, None) if decorated else (None, self._traceable)
        state = *origin, options, self._dynamic, self._static, self._steps
        # The code goes in the state and not in the arguments, since it may refer to this object.
        return _revive, (self._herald if named is self else None,), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if not vars(self):
            carrier, function, *rest = state
            Function.__init__(self, carrier.cargo if carrier else function, *rest)

    @unlocked_property
    def _herald(self) -> Any:
        return courier(self, "_herald", None)

    @unlocked_property
    def _courier(self) -> Any:
        return courier(self, "_courier", self._traceable)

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
        if found := self._quick.get(tuple(spelling)):
            try:
                if (result := found[0](leaves, found[1])) is not MISSING:
                    return result
            except InputError as error:
                return self._call_exactly(args, kwargs, error)
        if (arguments := self._sort(args, kwargs)) is None:
            return self._traceable(*args, **kwargs)  # inside another trace, it is inlined
        keys = key_spellings(k for outline in arguments.outlines.values() for k in keys_in(outline))
        key = (arguments.home, *arguments.outlines.items(), *arguments.kinds, *keys)
        if (family := self._families.get(key)) is None:
            if len(self._families) >= _CALLS_KEPT:  # an int may take a new value in every call
                self._families.clear()
            family = self._families.setdefault(key, _Family())
        try:
            program, sizes, filled = family.find(arguments) or self._make(family, arguments)
        except HostCheckError as error:  # to compile, it has worked out the hidden inputs
            return self._call_exactly(args, kwargs, error)
        if program.traced.check and is_described(arguments):
            order = leaf_order(self._signature, args, kwargs) if kwargs else ()
            if order not in program.quick:
                program.quick[order] = generate_quick(
                    program.traced, program.runnable, filled, order
                )
            _remember(self._quick, tuple(spelling), (program.quick[order], sizes))
        try:
            return run_traced(program.traced, program.runnable, filled, sizes)
        except InputError as error:
            if program.traced.check is None:  # the trace may have had effects
                raise
            return self._call_exactly(args, kwargs, error)

    def _call_exactly(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], error: InputError
    ) -> Any:
        """Give Python's answer for a call that has failed a late check, and so changed nothing."""
        may_be_caught = is_late(error) or self._has_handlers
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
        if not self._has_been_exact and NOT_FINITE not in str(error):
            self._has_been_exact = True
            message = "%s is traced again, which is slow, in each call where this happens: %s."
            _log.warning(message, self._title, cause_of(error))
        runnable = self._compile(traced.request(filled, ()), arguments.home)
        return run_traced(traced, runnable, filled, ())

    @reports_shortage
    def _make(
        self, family: _Family, arguments: Arguments
    ) -> tuple[_Program, tuple[int, ...], Arguments]:
        with family.seen.lock():
            if found := family.find(arguments):  # another thread has made it
                return found
            shapes = arguments.shapes
            if (symbols := family.symbols.get(shapes)) is None:
                symbols = self._symbols(arguments, family.seen)
            traced, pattern, filled = self._trace(arguments, symbols)
            sizes = pattern.match(shapes)
            assert sizes is not None, "a trace must serve the shapes that it was made from"
            self._has_handlers |= traced.has_handlers
            try:
                runnable = self._compile(traced.request(filled, sizes), arguments.home)
            except HostCheckError as error:  # a trace that may have had effects cannot run again
                raise (error if traced.check else InputError(*error.args)) from None
            family.seen.note(shapes)
            _remember(family.symbols, shapes, symbols)
            program = _Program(pattern, traced, runnable)
            if traced.check:  # otherwise every call traces, and finds its program by hash
                family.add(program, shapes)
            self._note_gap(traced.gap)
            return program, sizes, filled

    def _note_gap(self, gap: str | None) -> None:
        if self._gaps > _GAPS_ALLOWED:
            return
        self._gaps = self._gaps + 1 if gap else 0
        if self._gaps > _GAPS_ALLOWED:
            advice = "Move that out of the function, and pass in what it gives."
            _log.warning(
                "%s is traced in every call, which is slow: %s. %s", self._title, gap, advice
            )

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The code that these arguments would get, without building or running it."""
        request, arguments = self._request(args, kwargs), self._sort(args, kwargs)
        return self._compiler(arguments and arguments.home).lower(request)

    def schedule(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """The loop nests for these arguments, with no steps beside those that it was given."""
        plain = Function(self._traceable, self._options, self._dynamic, self._static)
        _, node = as_one_group(plain._request(args, kwargs).graph, ())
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
        return Function(self._traceable, self._options, dynamic, self._static, listed)

    def _request(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Request:
        if (arguments := self._sort(args, kwargs)) is None:
            raise UnsupportedError("lower and schedule cannot be called on traced values")
        with np.errstate(all="ignore"):  # the caller's settings would add checks to the graph
            traced, pattern, filled = self._trace(arguments, self._symbols(arguments, Variants()))
        return traced.request(filled, pattern.match(arguments.shapes) or ())

    def _compile(self, request: Request, home: str | None) -> Runnable:
        key = digest((request.graph, home))
        if (runnable := self._graphs.get(key)) is None:
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            runnable = self._graphs[key] = self._compiler(home).compile(request)
        return runnable

    def _sort(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments | None:
        return sort_arguments(self._title, self._signature, self._static, args, kwargs)

    def _symbols(self, arguments: Arguments, variants: Variants[Any]) -> dict[Place, str]:
        places = dynamic_places(self._dynamic, arguments.owners, arguments.shapes, variants)
        return {(k, axis): f"n{k}_{axis}" for k, axis in places}

    def _trace(
        self, arguments: Arguments, symbols: dict[Place, str]
    ) -> tuple[Traced, Pattern, Arguments]:
        return trace_function(
            self._traceable,
            self._signature,
            arguments,
            symbols,
            self._steps,
            self._history,
            may_specialise=self._dynamic is None,
        )


def _revive(herald: Any) -> Function:
    """The decorated function itself if it came by its name, and else one to be filled in."""
    return (herald and holder_of(herald)) or Function.__new__(Function)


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
        options = {"backend": backend, "pipeline": pipeline, "threads": threads}
        return Function(function, options, dynamic, static)

    return wrap if function is None else wrap(function)
