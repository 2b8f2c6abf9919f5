"""How the arrays of another library enter a call, and how its results become such arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir import Array

if TYPE_CHECKING:
    from treadle.runtime._memory._arrays import BorrowedArray


class Adapter:
    """One kind of array. For a kind that lives on the host, memory is a NumPy array."""

    def adopt(self, array: Any) -> Array | BorrowedArray | None:
        """The array's own memory, or None if it lives where this adapter does not reach.

        The message of an error follows the argument's name, as in "has no queue".
        """
        raise NotImplementedError

    def ordered(self, arrays: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
        """While this is held, the thread's work goes to the caller's stream, after the arrays'."""
        return contextlib.nullcontext()

    def wrap(self, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any], like: Any) -> Any:
        """A contiguous array of the kind of `like`, in memory from the device's `allocate`."""
        raise NotImplementedError

    def assign(self, array: Any, memory: Any) -> None:
        """Give an array the contents of such memory, which are in C order and native byte order."""
        raise NotImplementedError

    def note_write(self, array: Any) -> None:
        """Tell the array's library that a program has written to its memory."""
