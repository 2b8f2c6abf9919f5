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


def views_of(ports: Sequence[Port], memory: Sequence[Array] | Mapping[int, Array]) -> list[Array]:
    """For each port, the start of its slot's memory as an array of its type."""
    views = []
    for slot, shape, dtype, writeable in ports:
        views.append(view := np.ndarray(shape, dtype, memory[slot]))
        if not writeable:
            # That is `write`. As a keyword it would cost as much as making the view.
            view.setflags(False)  # type: ignore[call-arg]
    return views


def unguarded(ports: Sequence[Port], memory: Sequence[Array]) -> list[Array]:
    """As `views_of`, for Treadle's own ops: an argument goes as it is, and nothing is read-only."""
    return [
        block
        if (block := memory[slot]).shape == shape and block.dtype is dtype
        else np.ndarray(shape, dtype, block)
        for slot, shape, dtype, _ in ports
    ]


def ports(
    node: HostCall, slots: Sequence[int], sizes: Mapping[Size, int]
) -> tuple[list[Port], list[Port]]:
    """The operands and the results of a host call."""
    count, found = len(node.inputs), []
    for position, type_ in enumerate([*(value.type for value in node.inputs), *node.types]):
        shape = tuple([e if type(e) is int else evaluate_index(e, sizes) for e in type_.shape])
        found.append(Port(slots[position], shape, type_.dtype.numpy, position >= count))
    return found[:count], found[count:]
