"""Where the arrays of a call come from, so that it runs there and returns the same kind."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle._errors import InputError, TreadleError, UnsupportedError
from treadle.pipeline._registry import registry
from treadle.runtime._memory._adapter import Adapter
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._memory._host_adapters import OnHost, Tensors


@functools.lru_cache(256)
def adapters(kind: type) -> tuple[Adapter, ...]:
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


class Origin:
    """The values of one call. In `arrays`, those of other libraries are seen through adapters.

    NumPy arrays, and others on the host that have rank 0, may join arrays of any one kind.
    """

    def __init__(self, values: Sequence[Any], title: Callable[[int], str]) -> None:
        self._given, self._title = values, title
        self._adapters: dict[int, Adapter] = {}
        self._leader: int | None = None  # the array whose kind the results take
        self._resident: int | None = None  # the first array on a device
        self.arrays: list[Any] = list(values)
        self.home: str | None = None
        leading = None
        for k, value in enumerate(values):
            kind: type = type(value)
            if kind is np.ndarray:
                continue
            if not (candidates := adapters(kind)):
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
        if self._leader is None and self.home is None:
            self._leader = next(iter(self._adapters), None)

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
            self._resident, self.home = k, array.device.name
        elif array.device.name != self.home:
            raise self._mixed(self._resident, k, "move one of them")

    def _mixed(self, first: int, second: int, fix: str) -> InputError:
        def describe(k: int) -> str:
            array = self.arrays[k]
            place = array.device.name if isinstance(array, DeviceArray) else "the host"
            return f"{self._title(k)} is a {_library(self._given[k])} on {place}"

        return InputError(f"{describe(first)}, but {describe(second)}; {fix}")

    @property
    def is_foreign(self) -> bool:
        """Whether results are another library's."""
        return self._leader is not None

    @property
    def on_device(self) -> bool:
        """Whether results that take the kind of the arguments stay on the device."""
        if self._leader is None:
            return self.home is not None
        return isinstance(self.arrays[self._leader], DeviceArray)

    def ordered(self) -> contextlib.AbstractContextManager[object]:
        """To be held while the call uses the device."""
        if self._leader is None or self.home is None:
            return contextlib.nullcontext()
        adapter = self._adapters[self._leader]
        alike = [self._given[k] for k, a in self._adapters.items() if type(a) is type(adapter)]
        return adapter.ordered(alike)

    def wrap(self, result: Argument) -> Any:
        if self._leader is None:
            return result
        adapter, like = self._adapters[self._leader], self._given[self._leader]
        return adapter.wrap(_memory(result), result.shape, result.dtype, like)

    def assign(self, position: int, target: Argument, contents: Argument) -> None:
        """Write to an input. The contents are on the device if it is."""
        if position in self._adapters:
            self._adapters[position].assign(self._given[position], _memory(contents))
        else:
            assert isinstance(target, np.ndarray)
            np.copyto(target, contents)


def _memory(result: Argument) -> Any:
    return result._memory if isinstance(result, DeviceArray) else result
