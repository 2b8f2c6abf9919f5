"""What the graphs of one model or function share: their options, and their weights on a device."""

import functools
import os
from collections.abc import Hashable
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError
from treadle.ir import Array
from treadle.pipeline._config import BUILT_IN, Pipeline, PipelineSource, load_pipeline
from treadle.runtime._compiling._compiler import Compiler


@attrs.frozen
class OnDevice:
    """A session's compiler for one device, and the weights that it has prepared there."""

    compiler: Compiler
    prepared: dict[Hashable, Any] = attrs.Factory(dict)


@attrs.frozen(eq=False, kw_only=True)
class Session:
    """Options for several graphs, which then also share the device's copy of each weight.

    The options are those of `treadle.compile`, and are checked when the first graph is built.
    A pickled session takes the contents of its pipeline's file along, and no weight.
    """

    backend: str | None = None
    pipeline: PipelineSource | Pipeline | None = None
    threads: int | None = None
    _devices: dict[str | None, OnDevice] = attrs.field(init=False, repr=False, factory=dict)
    _weights: dict[str, Array] = attrs.field(init=False, repr=False, factory=dict)

    def __reduce__(self) -> Any:
        pipeline = self.pipeline
        if isinstance(pipeline, str | os.PathLike) and pipeline not in BUILT_IN:
            pipeline = load_pipeline(pipeline)
        options: dict[str, Any] = {"backend": self.backend, "threads": self.threads}
        return functools.partial(Session, pipeline=pipeline, **options), ()

    def _on(self, device: str | None = None) -> OnDevice:
        """The state for arrays that live on that device, or with None on the host."""
        if (found := self._devices.get(device)) is None:
            compiler = Compiler(self.backend, self.pipeline, self.threads, device)
            found = self._devices.setdefault(compiler.device.name, OnDevice(compiler))
            self._devices[device] = found
        return found

    def _admit(self, name: str, weight: Array) -> Array:
        """Prepared weights are found by name, so a name must always mean the same values."""
        first = self._weights.setdefault(name, weight)
        if first is not weight and not _are_identical(first, weight):
            raise InputError(
                f"this session already has another weight named {name!r}. Give the new one a name"
                " of its own, or make a new session."
            )
        return first


def _are_identical(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))
