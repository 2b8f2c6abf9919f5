"""`treadle.jit`: trace a NumPy function, compile it, and call the result."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, overload

import attrs
import numpy as np

from treadle._errors import InputError, ScheduleError, UnsupportedError, near_match
from treadle.array._nesting import put_together, take_apart
from treadle.array._purity import Watch, is_immutable
from treadle.array._trace import Known, RuntimeFloat, StandIn, SymbolicInt, Trace, on_host
from treadle.array._traced import TracedArray
from treadle.ir import Array, DType, Graph, Input, Shape, Size, TensorType
from treadle.pipeline._config import PipelineSource
from treadle.pipeline._registry import digest, registry
from treadle.runtime._compiler import Compiler, Request, Runnable
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._lowered import Lowered
from treadle.runtime._variants import Pattern, Place, Shapes, Variants, trace_shapes
from treadle.runtime._weights import Weights
from treadle.schedule import Group, Schedule, Step
from treadle.schedule._whole import as_one_group

_ARRAY, _FLOAT, _OPAQUE = "array", "float", "opaque"
_GRAPHS_KEPT = 64


@attrs.frozen
class _Arguments:
    """The arguments of one call, sorted by what they mean for compiling."""

    outlines: dict[str, object]
    leaves: list[Any]
    kinds: list[object]
    arrays: list[Array]
    owners: list[str]  # the parameter that each array came in by

    @property
    def shapes(self) -> Shapes:
        return tuple(array.shape for array in self.arrays)


@attrs.frozen
class _Traced:
    """A graph, and how to get its hidden inputs and the function's results."""

    graph: Graph
    hidden: list[Callable[[Known], Array]]
    outline: object
    results: list[Callable[[Known], Any] | None]  # None stands for the graph's next output

    def known(self, arguments: _Arguments, sizes: tuple[int, ...]) -> Known:
        return {
            **dict(enumerate(arguments.leaves)),
            **dict(zip(self.graph.sizes, sizes, strict=True)),
        }

    def inputs(self, arguments: _Arguments, known: Known) -> list[Array]:
        return arguments.arrays + [fetch(known) for fetch in self.hidden]

    def request(self, arguments: _Arguments, sizes: tuple[int, ...]) -> Request:
        return Request(
            self.graph, Weights(), self.inputs(arguments, self.known(arguments, sizes)), sizes
        )

    def run(self, runnable: Runnable, arguments: _Arguments, sizes: tuple[int, ...]) -> Any:
        known = self.known(arguments, sizes)
        outputs = iter(runnable(self.inputs(arguments, known), sizes))
        leaves = [next(outputs) if result is None else result(known) for result in self.results]
        return put_together(self.outline, iter(leaves))


@attrs.define
class _Memory:
    """What is known about a function while nothing that it reads has been rebound."""

    watch: Watch
    variants: dict[object, Variants[tuple[_Traced, Runnable]]] = attrs.Factory(dict)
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
        self._compiler = functools.cache(functools.partial(Compiler, **options))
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
        return Function(self._traceable, chosen, self._dynamic, self._static, self._steps)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (arguments := self._sort(args, kwargs)) is None:
            return self._traceable(*args, **kwargs)  # inside another trace, it is inlined
        if (memory := self._memory) is None or not memory.watch.is_current():
            memory = _Memory(Watch())
            memory.watch.add(self._traceable)
            self._memory = memory
        key, shapes = (*arguments.outlines.items(), *arguments.kinds), arguments.shapes
        variants = memory.variants.get(key) or memory.variants.setdefault(key, Variants())

        def make(
            symbols: dict[Place, str] | None = None,
        ) -> tuple[Pattern, tuple[_Traced, Runnable]]:
            traced, pattern = self._trace(
                arguments, self._symbols(arguments, variants) if symbols is None else symbols
            )
            return pattern, (
                traced,
                self._compile(traced.request(arguments, pattern.match(shapes) or ())),
            )

        if memory.watch.complete and _OPAQUE not in arguments.kinds:
            (traced, runnable), sizes = variants.get(shapes, make)
            return traced.run(runnable, arguments, sizes)
        # No guard can tell whether what the function reads has changed, so it is traced again.
        # An unchanged graph finds its program by its hash.
        if (key, shapes) not in memory.symbols:
            memory.symbols[key, shapes] = self._symbols(arguments, variants)
            variants.note(shapes)
        pattern, (traced, runnable) = make(memory.symbols[key, shapes])
        return traced.run(runnable, arguments, pattern.match(shapes) or ())

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        """The code that these arguments would get, without building or running it."""
        return self._compiler().lower(self._request(args, kwargs))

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

    def _compile(self, request: Request) -> Runnable:
        key = digest(request.graph)
        if (runnable := self._graphs.get(key)) is None:
            if len(self._graphs) >= _GRAPHS_KEPT:
                self._graphs.clear()
            runnable = self._graphs[key] = self._compiler().compile(request)
        return runnable

    def _sort(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Arguments | None:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            problem, names = str(error), self._signature.parameters
            if not any(p.kind is p.VAR_KEYWORD for p in names.values()):
                for name in kwargs.keys() - names.keys():
                    problem = f"it has no argument {name!r}. {near_match(name, names)}"
            raise InputError(f"{getattr(self, '__name__', 'the function')}: {problem}") from None
        found = _Arguments({}, [], [], [], [])
        for name, argument in bound.arguments.items():
            found.outlines[name] = take_apart(argument, found.leaves)
            for leaf in found.leaves[len(found.kinds) :]:
                if isinstance(leaf, StandIn):
                    return None
                if isinstance(leaf, np.ndarray) or (
                    isinstance(leaf, np.generic) and name not in self._static
                ):
                    if isinstance(leaf, np.matrix) or hasattr(leaf, "mask"):
                        raise UnsupportedError(
                            f"argument {name!r} is a {type(leaf).__name__}; pass a plain array"
                        )
                    found.arrays.append(np.asarray(leaf))
                    found.owners.append(name)
                    found.kinds.append((_ARRAY, leaf.dtype, leaf.ndim, type(leaf)))
                elif type(leaf) is float and name not in self._static:
                    found.kinds.append(_FLOAT)
                elif is_immutable(leaf):
                    found.kinds.append(
                        (type(leaf), repr(leaf))
                    )  # equality would confuse 0.0 and -0.0
                elif not isinstance(leaf, type) and (
                    hasattr(leaf, "__dlpack__") or hasattr(leaf, "__array__")
                ):
                    raise UnsupportedError(
                        f"argument {name!r} is a {type(leaf).__name__}; pass a NumPy array"
                    )
                else:
                    found.kinds.append(_OPAQUE)
        return found

    def _symbols(self, arguments: _Arguments, variants: Variants[Any]) -> dict[Place, str]:
        places = dynamic_places(self._dynamic, arguments.owners, arguments.shapes, variants)
        return {(k, axis): f"n{k}_{axis}" for k, axis in places}

    def _trace(self, arguments: _Arguments, symbols: dict[Place, str]) -> tuple[_Traced, Pattern]:
        def attempt(shapes: tuple[Shape, ...], sizes: tuple[Size, ...]) -> _Traced:
            trace = Trace(registry().converters("numpy"))
            inputs = [
                Input(TensorType(DType.of(array.dtype), shape), label=owner).output()
                for array, shape, owner in zip(
                    arguments.arrays, shapes, arguments.owners, strict=True
                )
            ]
            values = iter(inputs)
            leaves = (
                RuntimeFloat(trace, operator.itemgetter(k))
                if kind == _FLOAT
                else TracedArray(trace, next(values), True, isinstance(leaf, np.generic))
                if isinstance(kind, tuple) and kind[0] == _ARRAY
                else leaf
                for k, (leaf, kind) in enumerate(
                    zip(arguments.leaves, arguments.kinds, strict=True)
                )
            )
            stand_ins = {name: put_together(o, leaves) for name, o in arguments.outlines.items()}
            bound = inspect.BoundArguments(self._signature, stand_ins)
            returned: list[Any] = []
            outline = take_apart(self._traceable(*bound.args, **bound.kwargs), returned)
            results = [_result(leaf) for leaf in returned]
            outputs = tuple(
                trace.value(leaf) for leaf, r in zip(returned, results, strict=True) if r is None
            )
            graph = Graph((*inputs, *(value for value, _ in trace._hidden)), outputs, sizes)
            if self._steps is not None and outputs:
                graph, _ = as_one_group(graph, self._steps)
            return _Traced(graph, [fetch for _, fetch in trace._hidden], outline, results)

        return trace_shapes(arguments.shapes, symbols, attempt)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, follow_wrapped=isinstance(function, Function))
    except ValueError:  # some built-in functions do not say
        return inspect.signature(lambda *args, **kwargs: None)


def _result(leaf: Any) -> Callable[[Known], Any] | None:
    if isinstance(leaf, TracedArray | np.ndarray):
        return None
    if isinstance(leaf, RuntimeFloat | SymbolicInt):
        return on_host(leaf)
    if not is_immutable(leaf):
        raise UnsupportedError(
            f"a compiled function cannot return a {type(leaf).__name__}; it can return arrays and"
            " numbers, in tuples, lists and dicts"
        )
    return lambda _: leaf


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
