"""Hand CPU tensors to a model as NumPy arrays, cheaply enough for hundreds of weights a call."""

import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from treadle import InputError
from treadle.ir import Array, DType


class Windows:
    """Keeps an array for each input, for as long as its tensors lie at the same place.

    Such an array is only an address and a layout. It owns nothing, so it neither keeps a tensor
    alive nor goes stale, and it may be read only while the call holds the tensor.
    """

    def __init__(self) -> None:
        self._known: dict[str, tuple[tuple[Any, ...], Array]] = {}

    def onto(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
        arrays, known = {}, self._known
        for name, tensor in tensors.items():
            place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if (found := known.get(name)) is None or found[0] != place:
                found = known[name] = place, _window(*place)
            arrays[name] = found[1]
        return arrays


def _window(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], element: torch.dtype
) -> Array:
    dtype = DType(str(element).removeprefix("torch.")).numpy
    if 0 in shape:
        return np.empty(shape, dtype)
    if not address:
        raise InputError("a tensor has no storage")
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "typestr": "=u2" if dtype.kind == "V" else dtype.str,  # bfloat16 has no such name
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(dtype)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":  # bfloat16
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
