"""ONNX's protobuf messages and their contents, for most models without importing `onnx`.

That package imports `ml_dtypes` (0.7), which nearly doubles a warm start: to load YOLOv8n and run
it once takes 1.7 s of CPU time with `import onnx`, and 0.9 s without.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir import Array

__all__ = ["attribute_value", "numpy_dtype", "proto", "to_array"]


def _generated() -> ModuleType:
    """The module that protobuf generated for `onnx`, or that package if it is no dearer."""
    package = None if "onnx" in sys.modules else importlib.util.find_spec("onnx")
    if package and package.origin:
        file = Path(package.origin).with_name("onnx_ml_pb2.py")
        spec = importlib.util.spec_from_file_location(f"{__name__}.generated", file)
        if file.is_file() and spec and spec.loader:
            spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    import onnx as proto
else:
    proto = _generated()

_TENSOR, _ATTRIBUTE = proto.TensorProto, proto.AttributeProto
_DTYPES: dict[int, np.dtype[Any]] = {
    getattr(_TENSOR, name.upper()): np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 double".split()
} | {_TENSOR.FLOAT: np.dtype(np.float32)}
_LISTED: dict[int, str] = {_TENSOR.FLOAT: "float_data", _TENSOR.INT64: "int64_data"}
_SINGLE: dict[int, str] = {
    _ATTRIBUTE.FLOAT: "f",
    _ATTRIBUTE.INT: "i",
    _ATTRIBUTE.STRING: "s",
    _ATTRIBUTE.TENSOR: "t",
    _ATTRIBUTE.GRAPH: "g",
}
_REPEATED: dict[int, str] = {_ATTRIBUTE.FLOATS: "floats", _ATTRIBUTE.INTS: "ints"}


def numpy_dtype(code: int) -> np.dtype[Any]:
    if code in _DTYPES:
        return _DTYPES[code]
    from onnx import helper

    return helper.tensor_dtype_to_np_dtype(code)


def to_array(tensor: proto.TensorProto) -> Array:
    """The contents of a tensor that holds them itself."""
    if (code := tensor.data_type) in _DTYPES and not tensor.HasField("segment"):
        if tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, _DTYPES[code]).reshape(tuple(tensor.dims))
        if code in _LISTED:
            listed = getattr(tensor, _LISTED[code])
            return np.array(listed, _DTYPES[code]).reshape(tuple(tensor.dims))
    from onnx import numpy_helper

    return numpy_helper.to_array(tensor)


def attribute_value(attribute: proto.AttributeProto) -> Any:
    if attribute.type in _SINGLE:
        return getattr(attribute, _SINGLE[attribute.type])
    if attribute.type in _REPEATED:
        return list(getattr(attribute, _REPEATED[attribute.type]))
    from onnx import helper

    return helper.get_attribute_value(attribute)
