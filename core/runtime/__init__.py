"""What front ends use to compile and run graphs, the interface of backends, and the disk cache."""

from treadle._forks import ProcessLock
from treadle.runtime._cache import cached
from treadle.runtime._compiled import CompiledGraph
from treadle.runtime._compiling._lowered import Lowered, LoweredKernel
from treadle.runtime._device import Backend, Call, Device, Source
from treadle.runtime._export import Export, Exported
from treadle.runtime._memory._adapted import AdaptedArrays
from treadle.runtime._memory._adapter import Adapter
from treadle.runtime._memory._arrays import BorrowedArray
from treadle.runtime._patterns import ShapePattern, trace_shapes
from treadle.runtime._running._arena import Arena, Driver
from treadle.runtime._session import Session
from treadle.runtime._variants import Variants

__all__ = [
    "AdaptedArrays",
    "Adapter",
    "Arena",
    "Backend",
    "BorrowedArray",
    "Call",
    "CompiledGraph",
    "Device",
    "Driver",
    "Export",
    "Exported",
    "Lowered",
    "LoweredKernel",
    "ProcessLock",
    "Session",
    "ShapePattern",
    "Source",
    "Variants",
    "cached",
    "trace_shapes",
]
