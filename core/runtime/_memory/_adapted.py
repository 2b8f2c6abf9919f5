"""Where the arrays of a call come from, so that it runs there and returns the same kind."""

import contextlib
import functools
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, TreadleError, UnsupportedError
from treadle.pipeline._registry import registry
from treadle.runtime._memory._adapter import Adapter
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._memory._host_adapters import OnHost, Tensors


@functools.lru_cache(256)
def _adapters_for(kind: type) -> tuple[Adapter, ...]:
    """Those that may take an array of this type, in the order in which they are asked."""
    if issubclass(kind, np.ndarray | np.generic | DeviceArray) or kind.__module__ == "builtins":
        return ()
    found: list[Adapter | None] = []
    torch = sys.modules.get("torch")
    # Any folder named `torch` can be imported as one.
    if torch and issubclass(kind, getattr(torch, "Tensor", ())):
        found.append(Tensors(torch))
    elif hasattr(kind, "__dlpack_device__"):
        found.append(OnHost())
    for entry in registry().entries["backend"]:
        with contextlib.suppress(Exception):  # a broken one harms only those who name it
            found.append(entry.item.adapter(kind))
    return tuple(filter(None, found))


def _library(array: object) -> str:
    return f"{type(array).__module__.partition('.')[0]}.{type(array).__name__}"


class AdaptedArrays:
    """The arrays of one call, which may be another library's.

    NumPy arrays, and others on the host that have rank 0, may join arrays of any one kind.
    `title(position)` names an array in errors.
    """

    arrays: list[Any]
    """The values, with a NumPy array or a `BorrowedArray` in place of another library's."""
    device: str | None
    """The name of the device that they live on, or None for the host."""

    def __init__(self, values: Sequence[Any], title: Callable[[int], str]) -> None:
        self._given, self._title = values, title
        self._adapters: dict[int, Adapter] = {}
        self._leader: int | None = None  # the array whose kind the results take
        self._resident: int | None = None  # the first array on a device
        self.arrays, self.device = list(values), None
        leading = None
        for k, value in enumerate(values):
            kind: type = type(value)
            if kind is np.ndarray:
                continue
            if not (candidates := _adapters_for(kind)):
                if isinstance(value, DeviceArray):
                    self._settle(k, value)
                continue
            adapter, array = self._adopt(k, candidates)
            self._adapters[k], self.arrays[k] = adapter, array
            if type(array) is not np.ndarray:
                self._settle(k, array)
            elif not array.ndim:
                continue
            if type(adapter) is not leading:
                if self._leader is not None:
                    raise self._mixed(self._leader, k, "pass arrays of one kind, in one place")
                self._leader, leading = k, type(adapter)
        if self._leader is None and self.device is None:
            self._leader = next(iter(self._adapters), None)

    @staticmethod
    def is_foreign(kind: type) -> bool:
        """Whether an adapter may take arrays of this type."""
        return bool(_adapters_for(kind))

    def _adopt(self, k: int, candidates: Sequence[Adapter]) -> tuple[Adapter, Any]:
        value = self._given[k]
        try:
            for adapter in candidates:
                if (array := adapter.adopt(value)) is not None:
                    return adapter, array
        except TreadleError as error:
            raise type(error)(f"{self._title(k)} {error}") from None
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._title(k)} is a {_library(value)} that cannot share its memory: {error}"
            ) from None
        raise UnsupportedError(
            f"{self._title(k)} is a {_library(value)} on {getattr(value, 'device', 'a device')},"
            " where no backend runs"
        )

    def _settle(self, k: int, array: DeviceArray) -> None:
        if self._resident is None:
            self._resident, self.device = k, array.device.name
        elif array.device.name != self.device:
            raise self._mixed(self._resident, k, "move one of them")

    def _mixed(self, first: int, second: int, fix: str) -> InputError:
        def describe(k: int) -> str:
            array = self.arrays[k]
            place = array.device.name if isinstance(array, DeviceArray) else "the host"
            return f"{self._title(k)} is a {_library(self._given[k])} on {place}"

        return InputError(f"{describe(first)}, but {describe(second)}; {fix}")

    @property
    def results_stay(self) -> bool:
        """Whether results must be kept on the device, to be of the same kind as the arrays."""
        if self._leader is None:
            return self.device is not None
        return isinstance(self.arrays[self._leader], DeviceArray)

    def ordered(self) -> contextlib.AbstractContextManager[object]:
        """A context for using the device, in which work comes after what produces the arrays."""
        if self._leader is None or self.device is None:
            return contextlib.nullcontext()
        adapter = self._adapters[self._leader]
        alike = [self._given[k] for k, a in self._adapters.items() if type(a) is type(adapter)]
        return adapter.ordered(alike)

    def wrap(self, result: Argument) -> Any:
        """A result as an array of the caller's library."""
        if self._leader is None:
            return result
        adapter, like = self._adapters[self._leader], self._given[self._leader]
        return adapter.wrap(_memory(result), result.shape, result.dtype, like)

    def assign(self, position: int, contents: Argument) -> None:
        """Write a result to one of the caller's arrays. It must be on the device if that is.

        If `contents` is `arrays[position]` itself, its library only hears that it has changed.
        """
        if contents is self.arrays[position]:
            if position in self._adapters:
                self._adapters[position].note_write(self._given[position])
        elif position in self._adapters:
            self._adapters[position].assign(self._given[position], _memory(contents))
        else:
            np.copyto(self.arrays[position], contents)

    def _run(
        self,
        runnable: Callable[..., list[Any]],
        arguments: Sequence[Argument],
        sizes: tuple[int, ...],
        kept: Container[int],
        count: int,
    ) -> list[Any]:
        """A program's `count` results. All but the `kept` are of the caller's library."""
        if self._leader is None:
            return runnable(arguments, sizes, kept)
        results = runnable(arguments, sizes, range(count) if self.results_stay else kept)
        return [y if k in kept else self.wrap(y) for k, y in enumerate(results)]


def _memory(result: Argument) -> Any:
    return result._memory if isinstance(result, DeviceArray) else result
