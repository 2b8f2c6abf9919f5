"""Read the contents of tensors from a model's files, straight into the arrays that keep them."""

import math
import os
import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import attrs
import numpy as np

from treadle import ModelError, UnsupportedError
from treadle.ir import Array, ceil_div
from treadle.plugins.onnx._reading._messages import numpy_dtype, proto, to_array
from treadle.plugins.onnx._reading._wire import IN_PLACE

_ALIGNMENT = 128  # what OpenCL asks of host memory that a device is to use in place
_READERS = 4  # most of their time goes to fresh pages, which cores fault in at once
_SMALL, _PIECE = 1 << 18, 1 << 23  # the least and the most bytes to hand to a thread
_PACKED = re.compile(r"(?:u?int|float)([246])(?!\d)")  # types with fewer bits than a byte


class DataError(ModelError):
    """A fault in a data file, and not in the model that names it."""


@attrs.frozen
class TensorReader:
    """`path` is the model's file, if it has one.

    Threads fill the arrays, so they are not to be read until the `with` block has ended.
    """

    path: Path | None
    _files: dict[str, Path] = attrs.Factory(dict)
    _threads: ThreadPoolExecutor = attrs.Factory(
        lambda: ThreadPoolExecutor(min(_READERS, os.cpu_count() or 1))
    )
    _reads: list[Future[None]] = attrs.Factory(list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._threads.shutdown(cancel_futures=kind is not None)
        for read in self._reads if kind is None else ():
            read.result()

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
        packed = _PACKED.match(dtype.name)
        bits = int(packed[1]) if packed else 8 * dtype.itemsize
        whole = ceil_div(math.prod(shape) * bits, 8)
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", whole))
        if min(offset, length, *shape) < 0 or dtype.hasobject or length != whole:
            raise ModelError(
                f"{length} bytes at offset {offset} cannot be {tensor.name!r},"
                f" which is {dtype} of shape {shape}"
            )
        data = self._start(self._files[location], offset, length, tensor.name, wait=bool(packed))
        if packed:
            inline = proto.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=bytes(data))
            return to_array(inline)
        return data.view(dtype).reshape(shape)

    def _start(self, path: Path, offset: int, length: int, name: str, *, wait: bool) -> Array:
        if offset + length > (size := path.stat().st_size):
            raise DataError(
                f"{path} is cut short: it has {size} bytes,"
                f" and {name!r} ends at byte {offset + length}"
            )
        block = np.empty(length + _ALIGNMENT, np.uint8)
        data = block[-block.ctypes.data % _ALIGNMENT :][:length]
        if wait or length < _SMALL:
            _fill(data, path, offset)
        else:
            for at in range(0, length, _PIECE):
                self._reads.append(
                    self._threads.submit(_fill, data[at : at + _PIECE], path, offset + at)
                )
        data.flags.writeable = False
        return data


def _locate(model: Path, location: str) -> Path:
    """A model from a stranger must not bring other files of this machine into its outputs."""
    if location == IN_PLACE:
        return model
    folder, named = model.parent.resolve(), Path(os.path.normpath(location))
    real = (folder / named).resolve()
    if (
        named.is_absolute()
        or ".." in named.parts
        or not (real.is_relative_to(folder) or _is_linked_alike(model, folder / named))
    ):
        raise DataError(f"{model} names the data file {location!r}, which is outside its folder")
    if not real.is_file():
        raise DataError(f"{model} needs the data file {model.parent / named}, which is missing")
    return real


def _is_linked_alike(model: Path, data: Path) -> bool:
    """Whether the data is a link that leads where the model's does, as in a download cache.

    Hugging Face links both into the repository's `blobs`. Either may lead on from there to
    `blobs/<prefix>/`, a store for all repositories.
    """
    home = data.resolve().parent
    if home == model.resolve().parent:
        return True
    if not (model.is_symlink() and data.is_symlink()):
        return False
    blobs, other = ((link.parent / link.readlink()).parent.resolve() for link in (model, data))
    store = blobs.parent.parent / "blobs"
    return blobs == other and blobs.name == "blobs" and (home == blobs or home.parent == store)


def _fill(data: Array, path: Path, offset: int) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) != data.size:
            raise DataError(f"{path} was cut short while it was being read")
