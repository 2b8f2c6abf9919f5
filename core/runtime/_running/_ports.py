"""The operands and results of a host call, as arrays on the memory of their slots."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.ir import Array, HostCall, Size, evaluate_index


class Port(NamedTuple):
    """An operand or a result of a host call, with its sizes filled in."""

    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool

    def new_array(self) -> Array:
        return np.empty(self.shape, self.dtype)

    def view(self, memory: Array) -> Array:
        """The start of the memory as an array of this type."""
        view = np.ndarray(self.shape, self.dtype, memory)
        if not self.writeable:
            view.setflags(write=False)
        return view


def ports(
    node: HostCall, slots: Sequence[int], sizes: Mapping[Size, int]
) -> tuple[list[Port], list[Port]]:
    """The operands and the results of a host call."""
    count, found = len(node.inputs), []
    for position, type_ in enumerate([*(value.type for value in node.inputs), *node.types]):
        shape = tuple(evaluate_index(extent, sizes) for extent in type_.shape)
        found.append(Port(slots[position], shape, type_.dtype.numpy, position >= count))
    return found[:count], found[count:]
