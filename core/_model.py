"""`treadle.load`, and the model that it returns."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle._errors import InputError, ModelError, UnsupportedError, near_match
from treadle.ir import Array, DType, Graph, Input, Shape, Size, TensorType
from treadle.ir._sizes import example_shape
from treadle.pipeline import ImportedModel, ModelInputs, TensorInfo
from treadle.pipeline._config import PipelineSource
from treadle.pipeline._registry import registry
from treadle.runtime._compiler import Compiler, Request, Runnable
from treadle.runtime._contents import Observer
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._executable import Weights
from treadle.runtime._lowered import Lowered
from treadle.runtime._variants import Pattern, Variants, trace_shapes

Feeds: TypeAlias = Mapping[str, Any]


def load(
    source: Any,
    *,
    backend: str | None = None,
    pipeline: PipelineSource | None = None,
    dynamic: Dynamic = None,
    threads: int | None = None,
) -> "Model":
    """Read a model from a path or an `onnx.ModelProto`. It compiles when it is first run."""
    compiler = Compiler(backend, pipeline, threads)
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        try:
            if not source.is_file():
                raise ModelError(_missing(source))
        except OSError as error:
            raise ModelError(f"cannot read {source}: {error.strerror}") from None
    importers = [entry.item for entry in registry().entries["importer"]]
    for importer in importers:
        if importer.accepts(source):
            return Model(
                importer.read(source, registry().converters(importer.name)), compiler, dynamic
            )
    what = source if isinstance(source, Path) else f"an object of type {type(source).__name__}"
    raise ModelError(f"cannot load {what}; the formats are: {', '.join(i.name for i in importers)}")


def _missing(path: Path) -> str:
    if path.is_dir():
        return f"{path} is a folder; give the model file itself"
    siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
    return f"there is no file {path}. {near_match(path.name, siblings) if siblings else ''}".strip()


class Model:
    """A loaded model. Threads may run it at once."""

    def __init__(self, imported: ImportedModel, compiler: Compiler, dynamic: Dynamic) -> None:
        self._infos = {info.name: info for info in (*imported.inputs, *imported.optional_inputs)}
        check_dynamic(dynamic, list(self._infos))
        self._imported, self._compiler, self._dynamic = imported, compiler, dynamic
        self._variants: dict[Hashable, Variants[Runnable]] = {}
        self._resident: dict[Hashable, Any] = {}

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

    def run(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        """The outputs by name: all of them in the model's order, or those that `outputs` names."""
        arrays, names = self._arrays(feeds), self._names(outputs)
        runnable, sizes = self._compiled(arrays, names)
        return dict(zip(names, runnable([*arrays.values()], sizes), strict=True))

    def lower(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> Lowered:
        """The code that these inputs would get, without building or running it."""
        arrays, names = self._arrays(feeds), self._names(outputs)
        return self._compiler.lower(self._trace(arrays, names, Variants())[1])

    def compile(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> None:
        """Build the program for these inputs and prepare its weights, without running it."""
        self._compiled(self._arrays(feeds), self._names(outputs))

    def _compiled(
        self, arrays: dict[str, Array], names: tuple[str, ...]
    ) -> tuple[Runnable, tuple[int, ...]]:
        arguments = [*arrays.values()]
        key = names, tuple(arrays), tuple((array.dtype, array.ndim) for array in arguments)
        variants = self._variants.get(key) or self._variants.setdefault(key, Variants())

        def make() -> tuple[Pattern, Runnable]:
            pattern, request = self._trace(arrays, names, variants)
            return pattern, self._compiler.compile(request)

        return variants.get(tuple(array.shape for array in arguments), make, arguments)

    def _trace(
        self, arrays: dict[str, Array], names: tuple[str, ...], variants: Variants[Runnable]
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
            return graph, Weights(named, self._resident), observer

        shapes = tuple(array.shape for array in arguments)
        infos, symbols = [self._infos[name] for name in arrays], {}
        for k, axis in dynamic_places(self._dynamic, list(arrays), shapes, variants):
            info = infos[k]
            declared = info.shape[axis] if info.shape else None
            if not isinstance(declared, int):
                symbols[k, axis] = declared or f"{info.name}.shape[{axis}]"
        (graph, weights, observer), pattern = trace_shapes(shapes, symbols, trace)
        pattern = attrs.evolve(pattern, contents=tuple(observer.guards.values()))
        return pattern, Request(graph, weights, arguments, pattern.match(shapes) or ())

    def _names(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        known = tuple(info.name for info in self.outputs)
        if outputs is None:
            return known
        if isinstance(outputs, str):
            raise InputError(f"outputs must be a list of names: write [{outputs!r}]")
        if not isinstance(outputs, Iterable):
            raise InputError(f"outputs must be a list of names, not {outputs!r}")
        wanted = list(outputs)
        for name in wanted:
            if name not in known:
                raise InputError(f"the model has no output {name!r}. {near_match(name, known)}")
        return tuple(dict.fromkeys(wanted))

    def _arrays(self, feeds: Feeds) -> dict[str, Array]:
        known, needed = self._infos, [info.name for info in self.inputs]
        if not isinstance(feeds, Mapping):
            raise InputError(f"give the inputs as a dict with the keys {needed}")
        for name in feeds:
            if name not in known:
                raise InputError(f"the model has no input {name!r}. {near_match(name, known)}")
        if missing := [name for name in needed if name not in feeds]:
            raise InputError(
                f"missing input{'s' * (len(missing) > 1)}: {', '.join(map(repr, missing))}"
            )
        lengths: dict[str, tuple[int, str]] = {}
        return {n: _checked(info, feeds[n], lengths) for n, info in known.items() if n in feeds}


def _adopted_dtype(info: TensorInfo, feed: Any) -> np.dtype[Any] | None:
    """A Python number has no dtype of its own, so as in NumPy it takes one that can hold it."""
    kinds = {int: "iuf", float: "f"}.get(type(feed), "")
    return info.dtype if info.dtype is not None and info.dtype.kind in kinds else None


def _checked(info: TensorInfo, feed: Any, lengths: dict[str, tuple[int, str]]) -> Array:
    if isinstance(feed, np.ndarray) and hasattr(feed, "mask"):
        raise UnsupportedError(f"input {info.name!r} is a masked array; pass a plain array")
    try:
        array = np.asarray(feed, _adopted_dtype(info, feed))
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {info.name!r} cannot become an array: {error}") from None
    if info.dtype is not None and array.dtype.newbyteorder("=") != info.dtype:
        raise InputError(
            f"input {info.name!r} has dtype {array.dtype}, but the model takes {info.dtype}."
            f" Convert it with .astype(np.{info.dtype})."
        )
    if info.shape is None:
        return array
    pairs = list(zip(info.shape, array.shape, strict=False))
    if len(info.shape) != array.ndim or any(isinstance(e, int) and e != n for e, n in pairs):
        declared = ", ".join("?" if extent is None else str(extent) for extent in info.shape)
        raise InputError(
            f"input {info.name!r} has shape {array.shape}, but the model takes ({declared})"
        )
    for extent, length in pairs:
        if isinstance(extent, str) and lengths.setdefault(extent, (length, info.name))[0] != length:
            raise InputError(
                f"input {info.name!r} has shape {array.shape}, so its axis {extent!r} is {length},"
                f" but that axis is {lengths[extent][0]} in input {lengths[extent][1]!r}"
            )
    return array
