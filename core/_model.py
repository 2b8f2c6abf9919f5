"""`treadle.load`, and the model that it returns."""

import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from treadle._errors import InputError, ModelError, near_match
from treadle.ir import DType, Graph, Input, Shape, Size, TensorType
from treadle.ir._sizes import example_shape
from treadle.pipeline import ImportedModel, Importer, ModelInputs, TensorInfo
from treadle.pipeline._config import PipelineSource
from treadle.pipeline._registry import registry
from treadle.runtime._arrays import Argument
from treadle.runtime._compiler import Compiler, Request, Runnable
from treadle.runtime._contents import Observer
from treadle.runtime._dynamic import Dynamic, check_dynamic, dynamic_places
from treadle.runtime._feeds import Signature
from treadle.runtime._lowered import Lowered
from treadle.runtime._stray import stray_index
from treadle.runtime._variants import Pattern, Variants, trace_shapes
from treadle.runtime._weights import Weights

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
    importer = _importer(source)
    return Model(importer.read(source, registry().converters(importer.name)), compiler, dynamic)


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


class Model:
    """A loaded model. Threads may run it at once."""

    def __init__(self, imported: ImportedModel, compiler: Compiler, dynamic: Dynamic) -> None:
        self._signature = Signature(
            {info.name: info for info in (*imported.inputs, *imported.optional_inputs)},
            tuple(info.name for info in imported.inputs),
            tuple(info.name for info in imported.outputs),
            compiler.device,
        )
        check_dynamic(dynamic, list(self._signature.inputs))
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

    def run(
        self,
        feeds: Feeds,
        *,
        outputs: Sequence[str] | None = None,
        keep_on_device: Sequence[str] = (),
    ) -> dict[str, Any]:
        """The outputs by name: all of them in the model's order, or those that `outputs` names.

        Those in `keep_on_device` come as a `DeviceArray`, which a later call takes as an input.
        """
        arrays, names = self._signature.arguments(feeds), self._names(outputs)
        kept = self._kept(keep_on_device, names)
        runnable, sizes = self._compiled(arrays, names)
        try:
            results = runnable([*arrays.values()], sizes, kept)
        except InputError as error:  # a kernel knows only that some index was out of range
            request = self._trace(arrays, names, Variants())[1]
            raise stray_index(request) or error from None
        return dict(zip(names, results, strict=True))

    def lower(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> Lowered:
        """The code that these inputs would get, without building or running it."""
        return self._compiler.lower(self._request(feeds, outputs))

    def _request(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Request:
        arrays, names = self._signature.arguments(feeds), self._names(outputs)
        return self._trace(arrays, names, Variants())[1]

    def compile(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> None:
        """Build the program for these inputs and prepare its weights, without running it."""
        self._compiled(self._signature.arguments(feeds), self._names(outputs))

    def _compiled(
        self, arrays: dict[str, Argument], names: tuple[str, ...]
    ) -> tuple[Runnable, tuple[int, ...]]:
        arguments = [*arrays.values()]
        key = names, tuple(arrays), tuple((array.dtype, array.ndim) for array in arguments)
        variants = self._variants.get(key) or self._variants.setdefault(key, Variants())

        def make() -> tuple[Pattern, Runnable]:
            pattern, request = self._trace(arrays, names, variants)
            return pattern, self._compiler.compile(request)

        return variants.get(tuple(array.shape for array in arguments), make, arguments)

    def _trace(
        self, arrays: dict[str, Argument], names: tuple[str, ...], variants: Variants[Runnable]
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
        infos, symbols = [self._signature.inputs[name] for name in arrays], {}
        for k, axis in dynamic_places(self._dynamic, list(arrays), shapes, variants):
            info = infos[k]
            declared = info.shape[axis] if info.shape else None
            if not isinstance(declared, int):
                symbols[k, axis] = declared or f"{info.name}.shape[{axis}]"
        (graph, weights, observer), pattern = trace_shapes(shapes, symbols, trace)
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
