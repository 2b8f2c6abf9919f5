"""Find the OpenCL devices that really work."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from treadle import BackendError
from treadle.runtime import Adapter, Backend, Device, ProcessLock

if TYPE_CHECKING:
    from treadle.plugins.opencl._device import OpenCLDevice

_FIX = (
    "Install your GPU's OpenCL driver or, for the CPU, PoCL (apt-get install pocl-opencl-icd;"
    " conda install -c conda-forge pocl)."
)
_FORKED_WITHOUT_EXEC = 0x40
_searching = ProcessLock()


class OpenCL(Backend):
    """OpenCL C through pyopencl, on GPUs and CPUs."""

    name: ClassVar[str] = "opencl"

    def devices(self) -> Sequence[Device]:
        return _working_devices()

    def device(self, selector: str | None) -> Device:
        if not selector or "@" not in selector:
            return super().device(selector)
        for device in _working_devices():
            if found := device.find_within(f"{self.name}:{selector}"):
                return found
        raise BackendError(f"no context of pyopencl arrays has the device {self.name}:{selector}")

    def adapter(self, kind: type) -> Adapter | None:
        arrays = sys.modules.get("pyopencl.array")
        if not (arrays and issubclass(kind, arrays.Array)):
            return None
        from treadle.plugins.opencl._arrays import PyOpenCLArrays

        return PyOpenCLArrays(_working_devices)


def _working_devices() -> list[OpenCLDevice]:
    """All threads must get the same ones, since memory belongs to one device's context."""
    with _searching():
        return _search()


def _is_forked() -> bool:
    """Whether Linux says that this process runs on in a copy of its parent's program."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


@functools.cache
def _search() -> list[OpenCLDevice]:
    may_be_inherited = "pyopencl" in sys.modules and _is_forked()
    try:
        import pyopencl as cl
    except ImportError as error:
        raise BackendError(
            f"pyopencl cannot be imported: {error}. Run: pip install pyopencl"
        ) from None
    from treadle.plugins.opencl._device import OpenCLDevice

    working, problems = [], []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            handles = platform.get_devices()
        except cl.Error as error:
            problems.append(_problem(platform.name, error))
            continue
        for handle in handles:
            try:
                device = OpenCLDevice(handle)
                device.probe()
                if may_be_inherited:
                    device.check_for_threads()
                working.append(device)
            except (cl.Error, BackendError) as error:
                problems.append(_problem(platform.name, error))
    if not working:
        raise BackendError(f"no OpenCL device works. {_FIX}{''.join(problems)}")
    working.sort(key=lambda device: device.on_cpu)
    for number, device in enumerate(working):
        device.name = f"opencl:{number}"
    return list(working)


def _problem(platform: str, error: Exception) -> str:
    return f"\n  {platform}: {' '.join(str(error).split())[:300]}"
