"""What `lower` returns: the generated code, for inspection."""

import logging

import attrs

from treadle._errors import BackendError
from treadle.ir import Graph, Kernel, Plan
from treadle.pipeline._registry import digest
from treadle.runtime._cache import cached
from treadle.runtime._device import Device


def binary_key(device: Device, source: str) -> str:
    return digest(("binary", source, device.toolchain()))


def build_module(device: Device, source: str) -> bytes:
    """The binary for a module, from the cache if it is there."""

    def build() -> bytes:
        logging.getLogger("treadle").info("building a module for %s", device.name)
        return device.build(source)

    return cached(binary_key(device, source), build)


@attrs.frozen
class LoweredKernel:
    """One distinct kernel. `source` compiles by itself."""

    name: str
    source: str = attrs.field(repr=False)
    ir: Kernel = attrs.field(repr=False)
    _device: Device = attrs.field(repr=False)
    tuned: str | None = None
    """The scheduler and parameters that `treadle tune` chose, or None for a first guess."""

    @property
    def binary(self) -> bytes:
        """The compiled kernel: a shared library, a cubin or an OpenCL binary (on PoCL, source)."""
        if self._device.runs_ir:
            raise BackendError(f"{self._device.name} interprets its kernels; they have no binary")
        return build_module(self._device, self.source)


@attrs.frozen
class Lowered:
    """A program after all passes. A launch of `plan` gives its kernel's place in `kernels`."""

    graph: Graph = attrs.field(repr=False)
    kernels: tuple[LoweredKernel, ...]
    plan: Plan | None = attrs.field(repr=False)
    key: str | None
    """The cache key, or None if the pipeline holds code that a key cannot cover."""
