"""The interface of backends, and the disk cache that they may use."""

from treadle.runtime._adapter import Adapter
from treadle.runtime._arrays import BorrowedArray
from treadle.runtime._cache import cached
from treadle.runtime._device import Backend, Call, Device, Source
from treadle.runtime._export import Export, Exported
from treadle.runtime._lowered import Lowered, LoweredKernel

__all__ = [
    "Adapter",
    "Backend",
    "BorrowedArray",
    "Call",
    "Device",
    "Export",
    "Exported",
    "Lowered",
    "LoweredKernel",
    "Source",
    "cached",
]
