"""Copy contiguous elements to their places in a strided array on the device.

CuPy's own assignment would compile a kernel that needs CUDA's headers, which a driver lacks.
"""

import functools
import math
from typing import Any

import numpy as np

from treadle.pipeline import digest
from treadle.runtime import BorrowedArray, Call, Device, cached

_THREADS = 256
_UNITS = {1: "char", 2: "short", 4: "int", 8: "long long"}
# `layout` holds an extent and a stride for each axis, the innermost first.
_KERNEL = """
extern "C" __global__ void spread(
    const UNIT* from, UNIT* to, const long long* layout,
    long long count, long long rank, long long place) {
  const long long item = (long long)blockIdx.x * THREADS + threadIdx.x;
  if (item >= count) return;
  for (long long axis = 0, rest = item; axis < rank; rest /= layout[2 * axis], axis++)
    place += rest % layout[2 * axis] * layout[2 * axis + 1];
  to[place] = from[item];
}
""".replace("THREADS", str(_THREADS))


@functools.cache
def _function(device: Device, unit: int) -> Any:
    source = _KERNEL.replace("UNIT", _UNITS[unit])
    binary = cached(digest((source, device.toolchain())), lambda: device.build(source))
    return device.load(binary, ["spread"])[0]


def spread(source: Any, storage: Any, target: BorrowedArray) -> None:
    """Fill `target`, whose memory is `storage`, and wait for that. It must not be empty."""
    device, itemsize = target.device, target.dtype.itemsize
    # A GPU faults on a misaligned access, so an element may have to go in several smaller units.
    unit = math.gcd(itemsize, target.offset, *target.strides)
    layout = [(itemsize // unit, 1)]
    for extent, stride in zip(target.shape[::-1], target.strides[::-1], strict=True):
        inner_extent, inner_stride = layout[-1]
        if stride // unit == inner_extent * inner_stride:  # one axis fewer saves a division
            layout[-1] = extent * inner_extent, inner_stride
        else:
            layout.append((extent, stride // unit))
    count = target.size * itemsize // unit
    sizes = count, len(layout), target.offset // unit
    call = Call(_function(device, unit), (0, 1, 2), sizes, math.ceil(count / _THREADS), _THREADS)
    memory = [source, storage, device.mirror(np.array(layout, np.int64), filled=True)]
    device.launcher([call], 1)(memory)
    device.finish([])
