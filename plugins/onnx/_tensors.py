"""Read the contents of tensors from a model's files, straight into the arrays that keep them."""

import math
import os
from pathlib import Path

import attrs
import numpy as np

from treadle import ModelError, UnsupportedError
from treadle.ir import Array
from treadle.plugins.onnx._messages import numpy_dtype, proto, to_array
from treadle.plugins.onnx._wire import IN_PLACE

_ALIGNMENT = 128  # what OpenCL asks of host memory that a device is to use in place


class DataError(ModelError):
    """A fault in a data file, and not in the model that names it."""


@attrs.frozen
class TensorReader:
    """`path` is the model's file, if it has one."""

    path: Path | None
    _files: dict[str, Path] = attrs.Factory(dict)

    def __call__(self, tensor: proto.TensorProto) -> Array:
        if tensor.data_location != proto.TensorProto.EXTERNAL:
            return to_array(tensor)
        if self.path is None:
            raise UnsupportedError(
                f"the data of {tensor.name!r} is in another file; load the model by its path"
            )
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if (location := entries.get("location")) is None:
            raise ModelError(f"{tensor.name!r} has external data, but no location")
        if location not in self._files:
            self._files[location] = _locate(self.path, location)
        dtype, shape = numpy_dtype(tensor.data_type), tuple(tensor.dims)
        offset, whole = int(entries.get("offset", 0)), math.prod(shape) * dtype.itemsize
        length = int(entries.get("length", whole))
        is_packed = dtype.kind == "V" and length < whole  # several elements to a byte
        if min(offset, length, *shape) < 0 or dtype.hasobject or not (length == whole or is_packed):
            raise ModelError(
                f"{length} bytes at offset {offset} cannot be {tensor.name!r},"
                f" which is {dtype} of shape {shape}"
            )
        data = _read(self._files[location], offset, length, tensor.name)
        if is_packed:
            inline = proto.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(data))
            return to_array(inline)
        return data.view(dtype).reshape(shape)


def _locate(model: Path, location: str) -> Path:
    """A model from a stranger must not bring other files of this machine into its outputs.

    A download cache may hold the model and its data as links, which then lead to one folder.
    """
    if location == IN_PLACE:
        return model
    folder, named = model.parent.resolve(), Path(os.path.normpath(location))
    real = (folder / named).resolve()
    if (
        named.is_absolute()
        or ".." in named.parts
        or not (real.is_relative_to(folder) or real.parent == model.resolve().parent)
    ):
        raise DataError(f"{model} names the data file {location!r}, which is outside its folder")
    if not real.is_file():
        raise DataError(f"{model} needs the data file {model.parent / named}, which is missing")
    return real


def _read(path: Path, offset: int, length: int, name: str) -> Array:
    with path.open("rb") as file:
        if offset + length <= (size := os.fstat(file.fileno()).st_size):
            block = np.empty(length + _ALIGNMENT, np.uint8)
            data = block[-block.ctypes.data % _ALIGNMENT :][:length]
            file.seek(offset)
            if file.readinto(data.data) == length:
                data.flags.writeable = False
                return data
    raise DataError(
        f"{path} is cut short: it has {size} bytes, and {name!r} ends at byte {offset + length}"
    )
