"""Read an ONNX protobuf into plain data, and refuse at once what cannot be compiled."""

import errno
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle import ModelError, TreadleError, UnsupportedError
from treadle.ir import Array
from treadle.pipeline import ContainerInfo, TensorInfo
from treadle.plugins.onnx._flow import FLOW_CONVERTERS
from treadle.plugins.onnx._library import Library
from treadle.plugins.onnx._model import LARGEST_CONSTANT, OnnxModel
from treadle.plugins.onnx._reading._body import Body
from treadle.plugins.onnx._reading._decoding import Decoder, qualified, read_opsets
from treadle.plugins.onnx._reading._limits import check_expansion, too_deep
from treadle.plugins.onnx._reading._messages import numpy_dtype, proto
from treadle.plugins.onnx._reading._schemas import is_unchanged
from treadle.plugins.onnx._reading._tensors import DataError, TensorReader
from treadle.plugins.onnx._reading._wire import without_large_tensors

_OLDEST_OPSET = 7
_KNOWN_OPSET = 22  # to every release of `onnx` that Treadle accepts
_UNNAMED = ("", "?", "-1", "None")  # what exporters call any open axis: two need not be equal
_LFS_POINTER = b"version https://git-lfs"


def read_model(
    source: Path | proto.ModelProto, converters: Mapping[str, Callable[..., Any]]
) -> OnnxModel:
    origin = str(source) if isinstance(source, Path) else "the model"
    try:
        path, model = (source, _parse(source)) if isinstance(source, Path) else (None, source)
        with TensorReader(path) as tensors:
            return _read(model, tensors, converters)
    except DataError as error:
        raise ModelError(str(error)) from None
    except ModelError as error:
        raise ModelError(f"{origin} is damaged or is not an ONNX model: {error}") from None
    except (TreadleError, MemoryError):
        raise
    except RecursionError:
        raise too_deep() from None
    except OSError as error:
        if error.errno == errno.ENOMEM and isinstance(source, Path):
            raise MemoryError(f"cannot map the {source.stat().st_size} bytes of {source}") from None
        raise ModelError(
            f"cannot read {error.filename or origin}: {error.strerror or error}"
        ) from None
    except Exception as error:  # protobuf, onnx and NumPy each have their own for bad bytes
        raise ModelError(f"{origin} is damaged or is not an ONNX model: {error}") from None


def _parse(path: Path) -> proto.ModelProto:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError("it is a Git LFS pointer. Fetch the model with 'git lfs pull'.")
        if not file.tell():
            raise ModelError("it is empty")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            (model := proto.ModelProto()).ParseFromString(without_large_tensors(data))
    return model


def _read(
    model: proto.ModelProto, tensors: TensorReader, converters: Mapping[str, Callable[..., Any]]
) -> OnnxModel:
    graph = model.graph
    if not graph.output:
        raise ModelError("it has no graph with outputs")
    if not (opsets := read_opsets(model.opset_import)):
        raise ModelError("it names no opset")
    weights: dict[str, Array] = {}

    def keep(name: str, array: Array) -> None:
        if array.size > LARGEST_CONSTANT:
            while name in weights:  # each body has its own names
                name += f"#{len(weights)}"
            weights[name] = array

    decoder = Decoder(opsets, tensors, keep)
    functions = {
        (qualified(f.domain, f.name), f.overload): decoder.function(f) for f in model.functions
    }
    body, library = decoder.graph(graph), Library({**FLOW_CONVERTERS, **converters}, functions)
    check_expansion(body, functions)
    _check_opset(opsets.get(""), body, library)
    library.require(body, "the model")
    return OnnxModel(
        tuple(_describe(info) for info in graph.input if info.name not in body.arrays),
        tuple(_describe(info) for info in graph.input if info.name in body.arrays),
        tuple(map(_describe, graph.output)),
        weights,
        body,
        library,
    )


def _check_opset(opset: int | None, body: Body, library: Library) -> None:
    steps = (step for b in (body, *library.functions.values()) for step in b.walk())
    standard = {step.op for step in steps if "." not in step.op}
    if opset is None:
        if any(step.opset == 0 and step.op in standard for step in body.walk()):
            raise ModelError("it names no opset for ONNX's own ops")
        return
    if _OLDEST_OPSET <= opset <= _KNOWN_OPSET:
        return
    import onnx

    newest = onnx.defs.onnx_opset_version()
    if opset > newest or (
        opset < _OLDEST_OPSET and not all(is_unchanged(op, opset, _OLDEST_OPSET) for op in standard)
    ):
        raise UnsupportedError(
            f"the model has opset {opset}; Treadle reads {_OLDEST_OPSET} to {newest}."
            " onnx.version_converter can change it."
        )


def _describe(info: proto.ValueInfoProto) -> TensorInfo:
    inner = info.type
    if is_optional := inner.HasField("optional_type"):
        inner = inner.optional_type.elem_type
    if is_sequence := inner.HasField("sequence_type"):
        inner = inner.sequence_type.elem_type
    if (kind := inner.WhichOneof("value")) not in ("tensor_type", None):
        raise UnsupportedError(
            f"{info.name!r} has a {kind}; only tensors, and sequences and optionals of them, are"
            " supported"
        )
    plain = _describe_tensor(info.name, inner.tensor_type)
    if is_sequence or is_optional:
        return ContainerInfo(plain.name, plain.dtype, plain.shape, is_sequence, is_optional)
    return plain


def _describe_tensor(name: str, tensor: proto.TypeProto.Tensor) -> TensorInfo:
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in _UNNAMED
        else dim.dim_param
        for dim in tensor.shape.dim
    )
    dtype = numpy_dtype(tensor.elem_type) if tensor.elem_type else None
    return TensorInfo(name, dtype, shape if tensor.HasField("shape") else None)
