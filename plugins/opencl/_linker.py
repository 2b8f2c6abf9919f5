"""Find out whether PoCL can link a kernel. If it cannot, it aborts the process at the launch."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile

from treadle import BackendError

_SECONDS = 120
_TRIAL = """
import resource, sys
import pyopencl as cl

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
devices = [d for p in cl.get_platforms() if p.version == sys.argv[1] for d in p.get_devices()]
context = cl.Context([d for d in devices if d.name == sys.argv[2]][:1])
queue = cl.CommandQueue(context)
cl.Program(context, "__kernel void trial() {}").build().trial(queue, (1,), (1,)).wait()
"""


def require_linker(platform_version: str, device_name: str) -> None:
    if not _links(platform_version, device_name, os.environ.get("PATH")):
        raise BackendError(
            "PoCL cannot link kernels, because no working 'ld' is on PATH. Add its folder to PATH,"
            " or install it (apt-get install binutils)."
        )


@functools.cache
def _links(platform_version: str, device_name: str, path: str | None) -> bool:
    if (linker := shutil.which("ld", path=path)) and _succeeds([linker, "-v"], {}):
        return True
    # Some builds of PoCL bring a linker of their own, and only a launch can tell.
    with tempfile.TemporaryDirectory(prefix="treadle-") as cache:
        command = [sys.executable, "-P", "-c", _TRIAL, platform_version, device_name]
        settings = {"POCL_CACHE_DIR": cache, "PYTHONPATH": os.pathsep.join(sys.path)}
        return _succeeds(command, settings)


def _succeeds(command: list[str], settings: dict[str, str]) -> bool:
    try:
        done = subprocess.run(
            command,
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_SECONDS,
            close_fds=False,  # or it would wait on a pipe that a forked child may hold open
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0
