"""The model that `treadle.load` returns."""

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from treadle._errors import InputError
from treadle.ir import CheckError
from treadle.pipeline import ImportedModel, TensorInfo
from treadle.runtime import AdaptedArrays, CompiledGraph, Lowered, Session, ShapePattern, Variants
from treadle.runtime._compiling._compiler import Compiler, Request, Runnable
from treadle.runtime._contents import ContentGuard
from treadle.runtime._feeds import Signature
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._model_graphs import ModelGraph, build_graph
from treadle.runtime._patterns import Symbols
from treadle.runtime._running._stray import stray_index
from treadle.runtime._seeds import RandomStates
from treadle.runtime._variants import Dynamic

Feeds: TypeAlias = Mapping[str, Any]

_CALLS_KEPT = 256
_NONE: Sequence[str] = ()


class _Program(NamedTuple):
    runnable: Runnable
    guards: tuple[ContentGuard, ...]


class _Prepared(NamedTuple):
    """What the names, dtypes and shapes of a call's feeds come to, once they have been checked."""

    runnable: Runnable
    sizes: tuple[int, ...]
    order: list[int] | None  # of the feeds, unless they are in the model's
    names: tuple[str, ...]
    kept: Container[int]


def _key(
    feeds: Feeds, adapted: AdaptedArrays, outputs: Sequence[str] | None, kept: Sequence[str]
) -> list[Hashable] | None:
    """All that the checks of a call look at, or None if it holds more than arrays and names."""
    key: list[Hashable] = [*feeds]
    for array in adapted.arrays:
        if type(array) is not np.ndarray and not isinstance(array, DeviceArray):
            return None
        key += array.dtype, array.shape
    if outputs is None and kept is _NONE and adapted.device is None:
        return key
    for names in (() if outputs is None else outputs, kept):
        if type(names) not in (list, tuple) or not all(type(name) is str for name in names):
            return None
    return [tuple(key), adapted.device, outputs if outputs is None else tuple(outputs), tuple(kept)]


def _checking_writes(compiled: CompiledGraph, runnable: Runnable) -> Runnable:
    def run(
        arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        compiled._check_written(arguments)
        return runnable(arguments, sizes, kept)

    return run


class Model:
    """A loaded model. Threads may run it at once."""

    def __init__(
        self, imported: ImportedModel, session: Session, dynamic: Dynamic, states: RandomStates
    ) -> None:
        self._states = states
        self._imported, self._session, self._dynamic = imported, session, dynamic
        self._signature = Signature.of(imported)
        self._variants = Variants[_Program](list(self._signature.inputs), dynamic)
        # For each key, a list that holds its prepared call once there is one.
        self._recent = functools.lru_cache(_CALLS_KEPT)(lambda *key: list[_Prepared]())

    def __reduce__(self) -> Any:
        """Its weights and its pipeline go with it, so the receiver needs none of their files."""
        return Model, (self._imported, self._session, self._dynamic, self._states)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._imported.inputs

    @property
    def optional_inputs(self) -> tuple[TensorInfo, ...]:
        """The inputs that have a default, which a feed of the same name overrides."""
        return self._imported.optional_inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._imported.outputs

    def run(
        self,
        feeds: Feeds,
        *,
        outputs: Sequence[str] | None = None,
        keep_on_device: Sequence[str] = _NONE,
    ) -> dict[str, Any]:
        """The outputs by name: all of them in the model's order, or those that `outputs` names.

        Those in `keep_on_device` come as a `DeviceArray`, which a later call takes as an input.
        The others are arrays of the library that the feeds are from.
        """
        # Most of a small model's time would go to checks, so a call like an earlier one skips them.
        if type(feeds) is dict and outputs is None and keep_on_device is _NONE:
            arrays, key = [*feeds.values()], [*feeds]
            for array in arrays:
                if type(array) is not np.ndarray:
                    break
                key += array.dtype, array.shape
            else:
                if recent := self._recent(*key):
                    runnable, sizes, order, names, _ = recent[0]
                    if order:
                        arrays = [arrays[k] for k in order]
                    try:
                        results = runnable(arrays, sizes)
                    except InputError as error:
                        raise self._explained(error, feeds, None) from None
                    return dict(zip(names, results))  # noqa: B905 - the keyword costs 0.2 us
        adapted = self._signature.adapt(feeds)
        with adapted.ordered():
            prepared, arrays = self._prepare(feeds, adapted, outputs, keep_on_device)
            runnable, sizes, _, names, kept = prepared
            try:
                results = adapted._run(runnable, arrays, sizes, kept, len(names))
            except InputError as error:
                raise self._explained(error, feeds, names) from None
        return dict(zip(names, results, strict=True))

    def lower(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> Lowered:
        """The code that these inputs would get, without building or running it."""
        adapted = self._signature.adapt(feeds)
        with adapted.ordered():
            graph, arguments = self._first_graph(feeds, outputs)
            return graph.compiled.lower(*arguments)

    def compile(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> None:
        """Build the program for these inputs and prepare its weights, without running it."""
        adapted = self._signature.adapt(feeds)
        with adapted.ordered():
            self._prepare(feeds, adapted, outputs, _NONE)

    @property
    def _compiler(self) -> Compiler:
        return self._session._on().compiler

    def _request(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Request:
        graph, arguments = self._first_graph(feeds, outputs)
        return graph.compiled._request(*arguments)

    def _outputs_from(self, results: Sequence[Any]) -> dict[str, Any]:
        """What `run` would give for the results of the graph of `_request`."""
        return dict(zip(self._signature.outputs, results, strict=True))

    def _first_graph(
        self, feeds: Feeds, outputs: Sequence[str] | None
    ) -> tuple[ModelGraph, list[Argument]]:
        """The graph that these feeds would get in the model's first call, and its arguments."""
        adapted = self._signature.adapt(feeds)
        arrays = self._signature.arguments(dict(zip(feeds, adapted.arrays, strict=True)))
        symbols = self._variants.symbols(list(arrays), tuple(x.shape for x in arrays.values()))
        graph = self._graph(arrays, self._names(outputs), symbols)
        return graph, self._first_arguments(graph, [*arrays.values()])

    def _first_arguments(self, graph: ModelGraph, feeds: list[Argument]) -> list[Argument]:
        return [*feeds, self._states.of_call(0)] if graph.is_random else feeds

    def _graph(
        self, arrays: dict[str, Argument], names: tuple[str, ...], symbols: Symbols
    ) -> ModelGraph:
        return build_graph(self._imported, self._signature, self._session, arrays, names, symbols)

    def _explained(
        self, error: InputError, feeds: Feeds, outputs: Sequence[str] | None
    ) -> InputError:
        """A kernel knows only that some index was out of range."""
        if isinstance(error, CheckError):
            return error
        return stray_index(self._request(feeds, outputs)) or error

    def _prepare(
        self,
        feeds: Feeds,
        adapted: AdaptedArrays,
        outputs: Sequence[str] | None,
        keep_on_device: Sequence[str],
    ) -> tuple[_Prepared, list[Argument]]:
        """The program for a call, and its arguments."""
        for name in self._imported.writes.values():
            if type(feeds.get(name)) is not np.ndarray or not feeds[name].dtype.isnative:
                raise InputError(
                    f"the model writes to {name!r}, so it must be a NumPy array of native dtype"
                )
        given, key = adapted.arrays, _key(feeds, adapted, outputs, keep_on_device)
        if recent := [] if key is None else self._recent(*key):
            found = recent[0]
            return found, given if found.order is None else [given[k] for k in found.order]
        arrays = self._signature.arguments(dict(zip(feeds, given, strict=True)))
        names = self._names(outputs)
        device = self._session._on(adapted.device).compiler.device.name
        kept = self._kept(keep_on_device, names)
        program, sizes = self._program(arrays, names, device)
        places = {name: k for k, name in enumerate(feeds)}
        order = None if [*feeds] == [*arrays] else [places[name] for name in arrays]
        found = _Prepared(program.runnable, sizes, order, names, kept)
        if not program.guards:  # so the shapes alone choose it
            recent[:] = [found]
        return found, [*arrays.values()]

    def _program(
        self, arrays: dict[str, Argument], names: tuple[str, ...], device: str
    ) -> tuple[_Program, tuple[int, ...]]:
        arguments = [*arrays.values()]

        def make(symbols: Symbols) -> tuple[_Program, ShapePattern]:
            graph = self._graph(arrays, names, symbols)
            runnable = graph.compiled.unchecked(*self._first_arguments(graph, arguments))
            if self._imported.writes:
                runnable = _checking_writes(graph.compiled, runnable)
            if graph.is_random:
                runnable = self._states.supplying(runnable)
            return _Program(runnable, graph.guards), graph.pattern

        def holds(program: _Program, sizes: tuple[int, ...]) -> bool:
            return all(guard.holds(arguments, sizes) for guard in program.guards)

        key = device, names, tuple(arrays), tuple((x.dtype, x.ndim) for x in arguments)
        shapes = tuple(array.shape for array in arguments)
        return self._variants.get(key, list(arrays), shapes, make, holds=holds)

    def _names(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        signature = self._signature
        return signature.outputs if outputs is None else signature.chosen("outputs", outputs)

    def _kept(self, keep_on_device: Sequence[str], names: tuple[str, ...]) -> set[int]:
        kept = set(self._signature.chosen("keep_on_device", keep_on_device))
        if strays := sorted(kept.difference(names)):
            raise InputError(f"keep_on_device names {strays[0]!r}, which is not among outputs")
        return {position for position, name in enumerate(names) if name in kept}
