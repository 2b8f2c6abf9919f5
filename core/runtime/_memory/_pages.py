"""Memory for large outputs, reused once the caller has dropped every view of it.

Filling fresh pages takes 5 to 20 times as long as filling ones that the process has used.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from treadle.ir import Array
from treadle.runtime._shortage import MOST_BYTES, shortage

T = TypeVar("T")

SMALLEST = 64 << 10  # bytes; below this the C library keeps freed pages itself
_ALIGNMENT = 64
_KEPT = 256 << 20


class _Block:
    """Aligned memory, with NumPy's description of it, which is too slow to make for each output."""

    __slots__ = ("description", "memory", "size")

    def __init__(self, size: int) -> None:
        padded = np.empty(size + _ALIGNMENT, np.uint8)
        start = -padded.ctypes.data % _ALIGNMENT
        self.memory, self.size = padded[start : start + size], size
        self.description = self.memory.__array_struct__


class _Pool:
    """Free blocks by size, with the size last freed at the end.

    It has no lock, since a block may come back in any thread, even in the middle of `take`.
    """

    def __init__(self) -> None:
        self.free: dict[int, list[_Block]] = {}
        self._free_bytes = 0  # an estimate, which says when to count them

    def take(self, nbytes: int) -> _Block:
        # Eight sizes to a doubling, so that an output that grows a little finds its last block.
        size = nbytes + -nbytes % (1 << nbytes.bit_length() - 4)
        try:
            block = self.free[size].pop()
        except LookupError:
            return insist(lambda: _Block(size), nbytes, "the host")
        self._free_bytes -= size
        return block

    def give(self, block: _Block) -> None:
        if block.size > _KEPT:
            return
        self.free[block.size] = same = self.free.pop(block.size, [])
        same.append(block)
        self._free_bytes += block.size
        if self._free_bytes > _KEPT:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        sizes = self.free.copy()
        total = sum([size * len(blocks) for size, blocks in sizes.items()])
        for size, blocks in sizes.items():
            with contextlib.suppress(IndexError):
                while total > _KEPT:
                    blocks.pop(0)
                    total -= size
        self._free_bytes = total


class _Lease:
    """The base of an output, which every view of that output keeps alive."""

    __slots__ = ("__array_struct__", "_block", "_pool")

    def __init__(self, pool: _Pool, block: _Block) -> None:
        self._pool, self._block, self.__array_struct__ = pool, block, block.description

    def __del__(self) -> None:
        self._pool.give(self._block)


_pool = _Pool()


def insist(allocate: Callable[[], T], nbytes: int, place: str) -> T:
    """Allocate, if need be at the cost of the blocks that are kept for later outputs."""
    for _ in range(2 if nbytes <= MOST_BYTES else 0):
        try:
            return allocate()
        except MemoryError:
            _pool.free.clear()
    raise shortage(place, nbytes)


def on_used_pages(nbytes: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Like `np.empty`, for an array of `nbytes`, which is at least `SMALLEST`."""
    return np.ndarray(shape, dtype, np.asarray(_Lease(_pool, _pool.take(nbytes))))
