"""The interface of backends, and the disk cache that they may use."""

from treadle.runtime._cache import cached
from treadle.runtime._compiling._lowered import Lowered, LoweredKernel
from treadle.runtime._device import Backend, Call, Device, Source
from treadle.runtime._export import Export, Exported
from treadle.runtime._memory._adapter import Adapter
from treadle.runtime._memory._arrays import BorrowedArray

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
