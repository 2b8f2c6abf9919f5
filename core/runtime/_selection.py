"""Choose a device and a thread count from arguments and the environment."""

import contextlib
import math
import os
from pathlib import Path

from treadle._errors import BackendError, InputError, TreadleError
from treadle._forks import delays_forks
from treadle.ir import DeviceClass
from treadle.pipeline._registry import Entry, registry
from treadle.runtime._device import Device

_MAX_THREADS = 1024


@delays_forks
def _available() -> list[tuple[Entry, Device]]:
    found: list[tuple[Entry, Device]] = []
    for entry in registry().entries["backend"]:
        with contextlib.suppress(Exception):  # a broken one harms only those who name it
            found += [(entry, device) for device in entry.item.devices()]
    return found


def devices() -> list[Device]:
    """Every device of every backend that is available. Pass a device's `name` as `backend`."""
    return [device for _, device in _available()]


@delays_forks
def select_backend(backend: str) -> tuple[Entry, Device]:
    if not isinstance(backend, str):
        raise BackendError(f"a backend is chosen by its name, not by {backend!r}")
    if backend == "gpu":
        for entry, device in _available():
            if not device.emulated and device.traits.device_class is DeviceClass.GPU:
                return entry, device
        raise BackendError("no GPU is available. 'treadle doctor' says what each backend lacks.")
    name, _, selector = backend.partition(":")
    entry = registry().find("backend", name, BackendError)
    try:
        return entry, entry.item.device(selector or None)
    except TreadleError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise BackendError(f"backend {entry.name!r} from {entry.owner} failed: {cause}") from error


def select_device(backend: str) -> Device:
    return select_backend(backend)[1]


def select_threads(threads: int | None) -> int:
    if threads is not None:
        name, value = "threads", threads
    elif text := os.environ.get("TREADLE_THREADS"):
        name, value = "TREADLE_THREADS", int(text) if text.strip().isdecimal() else text  # type: ignore[assignment]
    else:
        return available_cores()
    if type(value) is not int or not 1 <= value <= _MAX_THREADS:
        raise InputError(f"{name} must be a whole number from 1 to {_MAX_THREADS}, not {value!r}")
    return value


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores the affinity mask and the cgroup's quota allow."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
