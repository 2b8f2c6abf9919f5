"""What front ends use to compile and run graphs, the interface of backends, and the disk cache."""

import typing as _typing

from treadle import _exports
from treadle._forks import ProcessLock as ProcessLock
from treadle.runtime._cache import cached as cached
from treadle.runtime._compiled import CompiledGraph as CompiledGraph
from treadle.runtime._compiling._lowered import Lowered as Lowered
from treadle.runtime._compiling._lowered import LoweredKernel as LoweredKernel
from treadle.runtime._device import Backend as Backend
from treadle.runtime._device import Call as Call
from treadle.runtime._device import Device as Device
from treadle.runtime._device import Source as Source
from treadle.runtime._export import Export as Export
from treadle.runtime._export import Exported as Exported
from treadle.runtime._memory._adapted import AdaptedArrays as AdaptedArrays
from treadle.runtime._memory._adapter import Adapter as Adapter
from treadle.runtime._memory._arrays import BorrowedArray as BorrowedArray
from treadle.runtime._patterns import ShapePattern as ShapePattern
from treadle.runtime._patterns import trace_shapes as trace_shapes
from treadle.runtime._running._arena import Arena as Arena
from treadle.runtime._running._arena import Driver as Driver
from treadle.runtime._session import Session as Session
from treadle.runtime._variants import Variants as Variants
from treadle.runtime._writing._overlap import overlap as overlap
from treadle.runtime._writing._overlap import overlaps_itself as overlaps_itself
from treadle.runtime._writing._overlap import require_writable as require_writable

if not _typing.TYPE_CHECKING:
    __all__ = _exports.public_names(globals())
