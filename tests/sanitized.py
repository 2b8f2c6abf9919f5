"""The pytest plugin of scripts/sanitize.sh, which takes away what would hide a bad access.

Each buffer of a kernel gets memory of just its size between poisoned margins, in place of an arena
block, a pooled page or a view of the caller's array. So does each table of `driver.c`. The masked
instructions, which GCC does not check, touch their lanes one by one first.
"""

import ctypes
import re
import types

import numpy as np
import pytest

MARGIN = 1 << 16  # at least; an access that is a whole buffer off still lands in it

_TOUCH = """
__attribute__((noinline, unused)) static void touch(const void* p, int size, unsigned lanes) {
  for (int k = 0; k < 64; k++)
    if (lanes >> k / size & 1) (void)((const volatile char*)p)[k];
}
#define NEGATIVE_LANES(m) ({ __auto_type signs = (m); unsigned bits = 0; \\
  for (unsigned n = 0; n < sizeof signs / sizeof signs[0]; n++) bits |= (signs[n] < 0) << n; \\
  bits; })
"""
_WRAPPED = {
    **{
        f"{verb}up{kind}512_mask": ("p, v, m", f"{size}, m")
        for verb in ("load", "store")
        for kind, size in (("s", 4), ("d", 8))
    },
    **{
        f"mask{verb}{kind}{width}": (parameters, f"{size}, NEGATIVE_LANES(m)")
        for verb, parameters in (("load", "p, m"), ("store", "p, m, v"))
        for kind, size in (("ps", 4), ("pd", 8), ("d", 4), ("q", 8))
        for width in ("", "256")
    },
}
PRELUDE = _TOUCH + "".join(
    f"#define __builtin_ia32_{name}({parameters})"
    f" (touch(p, {lanes}), __builtin_ia32_{name}({parameters}))\n"
    for name, (parameters, lanes) in _WRAPPED.items()
)

_poison = getattr(ctypes.CDLL(None), "__asan_poison_memory_region")
_poison.argtypes, _poison.restype = [ctypes.c_size_t] * 2, None


def allocate(device, nbytes):
    margin = max(MARGIN, nbytes)
    block = np.empty(nbytes + 2 * margin, np.uint8)
    start = margin + -(block.ctypes.data + margin) % 64
    _poison(block.ctypes.data, start)
    _poison(block.ctypes.data + start + nbytes, block.size - start - nbytes)
    memory = np.ndarray(nbytes, np.uint8, block, start)
    memory[:] = 0xFF  # a NaN, so that what was never written shows in a result
    return memory


def mirror(device, array, *, filled):
    memory = allocate(device, array.nbytes).view(array.dtype).reshape(array.shape)
    if filled:
        memory[...] = array
    return memory


def finish(device, results):
    for memory, array in results:
        array[...] = memory


def table(typecode, numbers):
    """As much of an `array.array` as the driver of control flow uses."""

    class Table(ctypes.c_int64 * len(numbers)):
        def buffer_info(self):
            return ctypes.addressof(self), len(self)

    guarded = Table.from_buffer(allocate(None, 8 * len(numbers)))
    guarded[:] = numbers
    return guarded


@pytest.fixture(autouse=True, scope="session")
def _guarded():
    from exact_memory import exact_allocations

    from treadle.plugins.cpu import _driver
    from treadle.plugins.cpu._backend import CpuDevice
    from treadle.plugins.memory._reuse import PlanMemory
    from treadle.runtime._running._executable import Executable

    real_build, real_call, real_plan = CpuDevice.build, Executable.__call__, PlanMemory.run

    def plan_memory(self, plan, context):
        """Slots may share a block only where an `Allocate` step replaces it each time."""
        return plan if plan.is_straight else real_plan(self, plan, context)

    def build(device, source):
        accesses = re.findall(r"__builtin_ia32_(\w*(?:load|store|gather|scatter)\w*)", source)
        assert _WRAPPED.keys() >= set(accesses), "the sanitizer cannot see one of these"
        return real_build(device, PRELUDE + source)

    def call(executable, *arguments, **options):
        executable._frames.clear()  # an earlier call's buffers may be larger than this one's
        return real_call(executable, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, exact_allocations():
        for method in (allocate, mirror, finish, build):
            patch.setattr(CpuDevice, method.__name__, method)
        patch.setattr(CpuDevice, "runs_on_arrays", False)
        patch.setattr(PlanMemory, "run", plan_memory)
        patch.setattr(_driver, "array", types.SimpleNamespace(array=table))
        patch.setattr(Executable, "__call__", call)
        yield
