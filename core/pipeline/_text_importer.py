"""Take a file of graph text as a model."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from treadle._errors import InputError, ModelError
from treadle.ir import (
    Index,
    Value,
    View,
    axes_of,
    format_shape,
    is_equal,
    is_run_time,
)
from treadle.ir._indices._sizes import example_shape
from treadle.ir._text._parser import Parser
from treadle.ir._verify import verify_graph, verify_sizes
from treadle.pipeline._hooks import hook
from treadle.pipeline._importing import ImportedModel, Importer, ModelInputs, TensorInfo
from treadle.pipeline._text_bounds import confined

TREADLE_API = 1
SUFFIX = ".tir"


def decode(data: bytes, origin: str) -> str:
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError as error:
        raise ModelError(f"{origin} is not UTF-8 text, at byte {error.start}") from None


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


class _TextModel(ImportedModel):
    """The text holds no weights, so its fixed inputs are inputs like the others."""

    def __init__(self, path: Path) -> None:
        self._text, self._origin = read_text(path), str(path)
        parser = Parser(self._text, self._origin)
        graph = parser.graph_document()
        given = {*graph.sizes, *(size for size in parser.sizes.values() if not is_run_time(size))}
        sizes = {size: name for name, size in parser.sizes.items() if size in given}
        for size, name in sizes.items():
            if not any(size in value.shape for value in graph.inputs):
                raise ModelError(
                    f"{path}: the size {name!r} is not an axis of any input. If the graph itself"
                    f" gives it a value, declare it as 'size {name} at run time'."
                )

        def info(name: str, value: Value) -> TensorInfo:
            shape = (e if isinstance(e, int) else sizes.get(e) for e in value.shape)
            return TensorInfo(name, value.dtype.numpy, tuple(shape))

        names = [getattr(value.node, "label", "") for value in graph.inputs]
        if "" in names or len(set(names)) < len(names):
            names = parser.input_names
        self.inputs = tuple(map(info, names, graph.inputs))
        self.outputs = tuple(info(f"output_{k}", value) for k, value in enumerate(graph.outputs))
        self.weights = {}

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        sizes: dict[str, Index] = {
            axis: extent
            for info in self.inputs
            for axis, extent in zip(info.shape or (), inputs[info.name].shape, strict=True)
            if isinstance(axis, str)
        }
        graph = Parser(self._text, self._origin, sizes).graph_document()
        verify_graph(graph)  # the proofs of bounds rely on where each size is known
        verify_sizes(graph)
        operands = []
        for info, declared in zip(self.inputs, graph.inputs, strict=True):
            value, axes = inputs[info.name], axes_of(declared.shape)
            if not all(map(is_equal, value.shape, declared.shape)):
                found, needed = (format_shape(example_shape(v.shape)) for v in (value, declared))
                raise InputError(f"input {info.name!r} has shape {found}, but must have {needed}")
            alike = value.shape == declared.shape
            operands.append(value if alike else View(value, axes, axes).output())
        results = confined(graph).rewrite(lambda _: None, operands).outputs
        return {info.name: value for info, value in zip(self.outputs, results, strict=True)}, {}


class TextImporter(Importer):
    """Reads `.tir` files, which hold a graph as text."""

    name: ClassVar[str] = "text"

    def accepts(self, source: object) -> bool:
        return isinstance(source, Path) and source.suffix.lower() == SUFFIX

    def read(self, source: Any, converters: Mapping[str, Callable[..., Any]]) -> ImportedModel:
        return _TextModel(source)


@hook
def treadle_importers() -> list[Importer]:
    return [TextImporter()]
