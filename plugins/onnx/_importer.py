"""Recognise ONNX models without importing `onnx`."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from treadle.pipeline import ImportedModel, Importer


class OnnxImporter(Importer):
    """Reads `.onnx` files, with their external data, and `onnx.ModelProto` objects."""

    name: ClassVar[str] = "onnx"

    def accepts(self, source: object) -> bool:
        if isinstance(source, Path):
            return source.suffix.lower() in (".onnx", ".pb", "")
        return "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto)

    def read(self, source: Any, converters: Mapping[str, Callable[..., Any]]) -> ImportedModel:
        from treadle.plugins.onnx._reading._reader import read_model

        return read_model(source, converters)
