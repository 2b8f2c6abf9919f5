"""`treadle.jit`: trace a NumPy function, compile it, and call the result."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, overload

import attrs

from treadle._errors import InputError, ScheduleError, UnsupportedError, near_match
from treadle.array._arguments import OPAQUE, Arguments, sort_arguments
from treadle.array._call import run_traced
from treadle.array._purity import Watch
from treadle.array._tracing import Traced, trace_function
from treadle.pipeline._config import PipelineSource
from treadle.pipeline._registry import digest
from treadle.runtime._compiler import Compiler, Request, Runnable
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._lowered import Lowered
from treadle.runtime._variants import Pattern, Place, Variants
from treadle.schedule import Group, Schedule, Step
from treadle.schedule._whole import as_one_group

_GRAPHS_KEPT = 64


@attrs.define
class _Memory:
    """What is known about a function while nothing that it reads has been rebound."""

    watch: Watch
    variants: dict[object, Variants[tuple[Traced, Runnable]]] = attrs.Factory(dict)
    symbols: dict[object, dict[Place, str]] = attrs.Factory(dict)


class Function:
    """A compiled function. Threads may call it at once."""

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
        self._memory: _Memory | None = None
        self._graphs: dict[str, Runnable] = {}

    def _with_options(self, options: Mapping[str, Any]) -> Function:
        chosen = {**self._options, **options}
        dynamic = chosen.pop("dynamic", self._dynamic)
        return Function(self._traceable, chosen, dynamic, self._static, self._steps)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (arguments := self._sort(args, kwargs)) is None:
            return self._traceable(*args, **kwargs)  # inside another trace, it is inlined
        if (memory := self._memory) is None or not memory.watch.is_current():
            memory = _Memory(Watch())
            memory.watch.add(self._traceable)
            self._memory = memory
        key, shapes = (
            (arguments.home, *arguments.outlines.items(), *arguments.kinds),
            arguments.shapes,
        )
        variants = memory.variants.get(key) or memory.variants.setdefault(key, Variants())

        def make(
            symbols: dict[Place, str] | None = None,
        ) -> tuple[Pattern, tuple[Traced, Runnable]]:
            traced, pattern = self._trace(
                arguments, self._symbols(arguments, variants) if symbols is None else symbols
            )
            return pattern, (
                traced,
                self._compile(
                    traced.request(arguments, pattern.match(shapes) or ()), arguments.home
                ),
            )

        if memory.watch.complete and OPAQUE not in arguments.kinds:
            (traced, runnable), sizes = variants.get(shapes, make)
            return run_traced(traced, runnable, arguments, sizes)
        # No guard can tell whether what the function reads has changed, so it is traced again.
        # An unchanged graph finds its program by its hash.
        if (key, shapes) not in memory.symbols:
            memory.symbols[key, shapes] = self._symbols(arguments, variants)
            variants.note(shapes)
        pattern, (traced, runnable) = make(memory.symbols[key, shapes])
        return run_traced(traced, runnable, arguments, pattern.match(shapes) or ())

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
        traced, pattern = self._trace(arguments, self._symbols(arguments, Variants()))
        return traced.request(arguments, pattern.match(arguments.shapes) or ())

    def _compile(self, request: Request, home: str | None) -> Runnable:
        key = digest((request.graph, home))
        if (runnable := self._graphs.get(key)) is None:
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            runnable = self._graphs[key] = self._compiler(home).compile(request)
        return runnable

    def _sort(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments | None:
        title = getattr(self, "__name__", "the function")
        return sort_arguments(title, self._signature, self._static, args, kwargs)

    def _symbols(self, arguments: Arguments, variants: Variants[Any]) -> dict[Place, str]:
        places = dynamic_places(self._dynamic, arguments.owners, arguments.shapes, variants)
        return {(k, axis): f"n{k}_{axis}" for k, axis in places}

    def _trace(self, arguments: Arguments, symbols: dict[Place, str]) -> tuple[Traced, Pattern]:
        return trace_function(self._traceable, self._signature, arguments, symbols, self._steps)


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
