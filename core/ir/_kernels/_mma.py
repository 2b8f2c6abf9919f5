"""The matrix product that the threads of a subgroup compute together."""

import functools
from collections.abc import Callable
from typing import ClassVar, TypeAlias

import attrs
import numpy as np

from treadle.ir._indices._index import Index
from treadle.ir._kernels._expr import SUBGROUP, Expr
from treadle.ir._types import Array, DType

Layout: TypeAlias = Callable[[Index, Index], tuple[Index, ...]]
"""For a thread of a subgroup and a slot of its fragment, the indices of the element held there."""


def _left(thread: Index, slot: Index) -> tuple[Index, Index]:
    return thread // 4 + slot // 2 % 2 * 8, thread % 4 * 2 + slot % 2 + slot // 4 * 8


def _right(thread: Index, slot: Index) -> tuple[Index, Index]:
    return thread % 4 * 2 + slot % 2 + slot // 2 * 8, thread // 4


def _result(thread: Index, slot: Index) -> tuple[Index, Index]:
    return thread // 4 + slot // 2 * 8, thread % 4 * 2 + slot % 2


@attrs.frozen(eq=False)
class Mma(Expr):
    """`left @ right + addend`: 16 x 16 by 16 x 8 in a 16-bit float, into 16 x 8 in float32.

    Each thread has a fragment of each matrix, in vectors of 8, 4 and 4 lanes. The order and the
    rounding of the sum are open. Like a `Shuffle`, it must be reached by all threads of a group.
    """

    LAYOUTS: ClassVar[tuple[Layout, Layout, Layout]] = _left, _right, _result
    """Of `left`, of `right`, and of both `addend` and the result, as for PTX's m16n8k16."""

    left: Expr
    right: Expr
    addend: Expr

    @property
    def dtype(self) -> DType:
        return DType.FLOAT32

    @property
    def lanes(self) -> int:
        return 4


def places(layout: Layout, slots: int) -> tuple[Array, ...]:
    """The layout as NumPy indices: `matrix[places(...)]` has a row for each thread."""
    table = [[layout(thread, slot) for slot in range(slots)] for thread in range(SUBGROUP)]
    return tuple(np.moveaxis(np.array(table), -1, 0))


_places = functools.cache(places)


def evaluate_mma(left: Array, right: Array, addend: Array, threads: int) -> Array:
    """Operands and result have a row for each thread, and a column for each lane."""

    def matrices(fragments: Array, layout: Layout, columns: int) -> Array:
        slots = 16 * columns // SUBGROUP
        row, column = _places(layout, slots)
        each = np.broadcast_to(fragments, (threads, slots)).reshape(-1, SUBGROUP, slots)
        whole = np.empty((len(each), 16, columns))
        whole[:, row, column] = each
        return whole

    row, column = _places(_result, 4)
    with np.errstate(all="ignore"):
        product = matrices(left, _left, 16) @ matrices(right, _right, 8)
        return np.asarray(product[:, row, column].reshape(threads, 4) + addend, np.float32)
