"""Take turns on a device with every other tuner of this user on this machine."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator

import filelock

from treadle import BackendError
from treadle.ir import DeviceClass
from treadle.runtime import Device

_FOLDER = "/tmp"  # not TMPDIR or the cache, in which two processes may differ
_POLL_SECONDS = 0.01


@contextlib.contextmanager
def turn(device: Device, gives_up: Callable[[], bool] = bool) -> Iterator[bool]:
    """Gives whether the turn came. The system frees the lock of a process that dies."""
    on_host = device.emulated or device.traits.device_class is DeviceClass.CPU
    name = hashlib.sha256(f"{device.name} {device.description}".encode()).hexdigest()[:16]
    stem = f"{_FOLDER}/treadle-{os.getuid()}-{'host' if on_host else name}"
    with contextlib.ExitStack() as held:
        # Whoever waits holds the queue, so a tuner that has just had its turn cannot cut in.
        with contextlib.ExitStack() as queued:
            came = _take(f"{stem}.queue", queued, gives_up) and _take(
                f"{stem}.lock", held, gives_up
            )
        yield came


def _take(path: str, stack: contextlib.ExitStack, gives_up: Callable[[], bool]) -> bool:
    lock = filelock.FileLock(path)
    while not gives_up():
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise BackendError(f"cannot lock the device with {path}: {error.strerror}") from None
        else:
            return True
    return False
