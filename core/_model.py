"""`treadle.load`, and the model that it returns."""

import os
from collections.abc import Container, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np

from treadle._collector import collector_paused
from treadle._errors import InputError, ModelError, near_match
from treadle._forks import delays_forks
from treadle.ir import CheckError, DType, Graph, Input, Shape, Size, TensorType
from treadle.ir._indices._sizes import example_shape
from treadle.pipeline import ImportedModel, Importer, ModelInputs, TensorInfo
from treadle.pipeline._config import Pipeline, PipelineSource, load_pipeline
from treadle.pipeline._registry import registry
from treadle.runtime._compiling._compiler import Compiler, Request, Runnable
from treadle.runtime._compiling._lowered import Lowered
from treadle.runtime._contents import Observer
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._feeds import Signature
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._memory._origin import Origin
from treadle.runtime._running._stray import stray_index
from treadle.runtime._running._weights import Weights
from treadle.runtime._shortage import reports_shortage
from treadle.runtime._variants import Pattern, Variants, trace_shapes

Feeds: TypeAlias = Mapping[str, Any]
_Options: TypeAlias = tuple[str | None, Pipeline | None, int | None]  # those of a `Compiler`

_CALLS_KEPT = 256
_NONE: Sequence[str] = ()


@delays_forks
@reports_shortage
@collector_paused
def load(
    source: Any,
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    threads: int | None = None,
) -> "Model":
    """Read a model from a path or an `onnx.ModelProto`. It compiles when it is first run."""
    options = backend, None if pipeline is None else load_pipeline(pipeline), threads
    compiler = Compiler(*options)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        try:
            if not source.is_file():
                raise ModelError(_missing(source))
        except OSError as error:
            raise ModelError(f"cannot read {source}: {error.strerror}") from None
    importer = _importer(source)
    imported = importer.read(source, registry().converters(importer.name))
    return Model(imported, options, dynamic, compiler)


def _importer(source: object) -> Importer:
    """The first that accepts the source. A plugin's cannot take a built-in format over."""
    entries, failures = registry().entries["importer"], ""
    for entry in sorted(entries, key=lambda entry: entry.owner != "treadle"):
        importer: Importer = entry.item
        try:
            if importer.accepts(source):
                return importer
        except Exception as error:
            failures += f"\nImporter {entry.qualified} failed: {type(error).__name__}: {error}"
    what = source if isinstance(source, Path) else f"an object of type {type(source).__name__}"
    formats = ", ".join(entry.name for entry in entries)
    raise ModelError(f"cannot load {what}; the formats are: {formats}{failures}")


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder; give the model file itself"
    siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
    return f"there is no file {path}. {near_match(path.name, siblings) if siblings else ''}".strip()


class _Prepared(NamedTuple):
    """What the names, dtypes and shapes of a call's feeds come to, once they have been checked."""

    runnable: Runnable
    sizes: tuple[int, ...]
    order: list[int] | None  # of the feeds, unless they are in the model's
    names: tuple[str, ...]
    kept: Container[int]


@attrs.frozen
class _Residence:
    """The programs and the weights on one device."""

    compiler: Compiler
    variants: dict[Hashable, Variants[Runnable]] = attrs.Factory(dict)
    weights: dict[Hashable, Any] = attrs.Factory(dict)


def _key(
    feeds: Feeds, origin: Origin, outputs: Sequence[str] | None, kept: Sequence[str]
) -> Hashable:
    """All that the checks of a call look at, or None if it holds more than arrays and names."""
    key: list[Hashable] = [*feeds]
    for array in origin.arrays:
        if type(array) is not np.ndarray and not isinstance(array, DeviceArray):
            return None
        key += array.dtype, array.shape
    if outputs is None and kept is _NONE and origin.home is None:
        return tuple(key)
    for names in (() if outputs is None else outputs, kept):
        if type(names) not in (list, tuple) or not all(type(name) is str for name in names):
            return None
    return tuple(key), origin.home, outputs if outputs is None else tuple(outputs), tuple(kept)


class Model:
    """A loaded model. Threads may run it at once."""

    def __init__(
        self,
        imported: ImportedModel,
        options: _Options,
        dynamic: Dynamic,
        compiler: Compiler | None = None,
    ) -> None:
        self._signature = Signature(
            {info.name: info for info in (*imported.inputs, *imported.optional_inputs)},
            tuple(info.name for info in imported.inputs),
            tuple(info.name for info in imported.outputs),
        )
        check_dynamic(dynamic, list(self._signature.inputs))
        self._imported, self._options, self._dynamic = imported, options, dynamic
        # One that was unpickled finds its device later: a scheduler may only be passing it on.
        self._chosen = compiler
        self._residences: dict[str, _Residence] = {}
        self._recent: dict[Hashable, _Prepared] = {}

    def __reduce__(self) -> Any:
        """Its weights and its pipeline go with it, so the receiver needs none of their files."""
        return Model, (self._imported, self._options, self._dynamic)

    @property
    def _compiler(self) -> Compiler:
        self._chosen = self._chosen or Compiler(*self._options)
        return self._chosen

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
                if found := self._recent.get(tuple(key)):
                    if found.order:
                        arrays = [arrays[k] for k in found.order]
                    try:
                        results = found.runnable(arrays, found.sizes)
                    except InputError as error:
                        raise self._explained(error, feeds, None) from None
                    return dict(zip(found.names, results))  # noqa: B905 - the keyword costs 0.2 us
        origin = self._signature.origin(feeds)
        with origin.ordered():
            found, arrays = self._prepare(feeds, origin, outputs, keep_on_device)
            runnable, sizes, _, names, kept = found
            stay = range(len(names)) if origin.is_foreign and origin.on_device else kept
            try:
                results = runnable(arrays, sizes, stay)
            except InputError as error:
                raise self._explained(error, feeds, names) from None
            if origin.is_foreign:
                results = [r if k in kept else origin.wrap(r) for k, r in enumerate(results)]
        return dict(zip(names, results, strict=True))

    def lower(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> Lowered:
        """The code that these inputs would get, without building or running it."""
        origin = self._signature.origin(feeds)
        with origin.ordered():
            return self._residence(origin).compiler.lower(self._request(feeds, outputs))

    def _request(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Request:
        origin = self._signature.origin(feeds)
        arrays = self._signature.arguments(dict(zip(feeds, origin.arrays, strict=True)))
        return self._trace(arrays, self._names(outputs), Variants())[1]

    def compile(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> None:
        """Build the program for these inputs and prepare its weights, without running it."""
        origin = self._signature.origin(feeds)
        with origin.ordered():
            self._prepare(feeds, origin, outputs, _NONE)

    def _explained(
        self, error: InputError, feeds: Feeds, outputs: Sequence[str] | None
    ) -> InputError:
        """A kernel knows only that some index was out of range."""
        if isinstance(error, CheckError):
            return error
        return stray_index(self._request(feeds, outputs)) or error

    def _residence(self, origin: Origin) -> _Residence:
        compiler = self._compiler
        home = origin.home or compiler.device.name
        return self._residences.get(home) or self._residences.setdefault(
            home, _Residence(compiler if home == compiler.device.name else compiler.at(home))
        )

    def _prepare(
        self,
        feeds: Feeds,
        origin: Origin,
        outputs: Sequence[str] | None,
        keep_on_device: Sequence[str],
    ) -> tuple[_Prepared, list[Argument]]:
        """The program for a call, and its arguments."""
        given, key = origin.arrays, _key(feeds, origin, outputs, keep_on_device)
        if found := self._recent.get(key):
            return found, given if found.order is None else [given[k] for k in found.order]
        arrays = self._signature.arguments(dict(zip(feeds, given, strict=True)))
        names, residence = self._names(outputs), self._residence(origin)
        kept, arguments = self._kept(keep_on_device, names), [*arrays.values()]
        types = names, tuple(arrays), tuple((array.dtype, array.ndim) for array in arguments)
        if (variants := residence.variants.get(types)) is None:
            if len(residence.variants) >= _CALLS_KEPT:
                residence.variants.clear()
            variants = residence.variants.setdefault(types, Variants())

        @reports_shortage
        def make() -> tuple[Pattern, Runnable]:
            pattern, request = self._trace(arrays, names, variants, residence.weights)
            return pattern, residence.compiler.compile(request)

        runnable, sizes = variants.get(tuple(array.shape for array in arguments), make, arguments)
        places = {name: k for k, name in enumerate(feeds)}
        order = None if [*feeds] == [*arrays] else [places[name] for name in arrays]
        found = _Prepared(runnable, sizes, order, names, kept)
        if key is not None and not variants.reads_contents:
            if len(self._recent) >= _CALLS_KEPT:
                self._recent.clear()
            self._recent[key] = found
        return found, arguments

    @delays_forks
    @collector_paused
    def _trace(
        self,
        arrays: dict[str, Argument],
        names: tuple[str, ...],
        variants: Variants[Runnable],
        resident: dict[Hashable, Any] | None = None,
    ) -> tuple[Pattern, Request]:
        arguments, imported = [*arrays.values()], self._imported

        def trace(
            shapes: tuple[Shape, ...], sizes: tuple[Size, ...]
        ) -> tuple[Graph, Weights, Observer]:
            inputs = {
                name: Input(TensorType(DType.of(array.dtype), shape), label=name).output()
                for (name, array), shape in zip(arrays.items(), shapes, strict=True)
            }
            examples = dict(zip(sizes, example_shape(sizes), strict=True))
            observer = Observer([*inputs.values()], arguments, imported.weights, examples)
            results, fixed = imported.build(ModelInputs(inputs, observer.specialise))
            graph = Graph(
                (*inputs.values(), *fixed.values()), tuple(results[n] for n in names), sizes
            )
            named = {k: (n, imported.weights[n]) for k, n in enumerate(fixed, len(inputs))}
            return graph, Weights(named, {} if resident is None else resident), observer

        shapes = tuple(array.shape for array in arguments)
        fed, symbols = list(arrays), {}
        for k, axis in dynamic_places(self._dynamic, fed, shapes, variants):
            if label := self._signature.size_label(arrays, fed[k], axis):
                symbols[k, axis] = label
        try:
            (graph, weights, observer), pattern = trace_shapes(shapes, symbols, trace)
        except InputError as error:
            if cause := self._signature.disagreement(arrays):
                raise InputError(f"{error}\n{cause}") from None
            raise
        pattern = attrs.evolve(pattern, contents=tuple(observer.guards.values()))
        return pattern, Request(graph, weights, arguments, pattern.match(shapes) or ())

    def _names(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        signature = self._signature
        return signature.outputs if outputs is None else signature.chosen("outputs", outputs)

    def _kept(self, keep_on_device: Sequence[str], names: tuple[str, ...]) -> set[int]:
        kept = set(self._signature.chosen("keep_on_device", keep_on_device))
        for name in sorted(kept.difference(names)):
            raise InputError(f"keep_on_device names {name!r}, which is not among outputs")
        return {position for position, name in enumerate(names) if name in kept}
