"""Worker processes that run one at a time. Idle threads spin, so a waiting worker is stopped."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import platformdirs

PATIENCE = 900
_THREADS = (
    *("TREADLE_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "NUMBA_NUM_THREADS", "PJRT_NPROC"),
)
# Inductor keeps its precompiled headers under TMPDIR, wherever its other caches are.
_CACHES = (
    *("TREADLE_CACHE_DIR", "POCL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
    *("CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"),
)


class EngineError(Exception):
    """An engine raised an error, crashed, hung, or gave wrong outputs."""


def environment(threads: int, caches: Path | None) -> dict[str, str]:
    """With `caches`, every cache of compiled code lies in that folder."""
    variables = os.environ | dict.fromkeys(_THREADS, str(threads))
    variables["TREADLE_TUNING"] = "none"  # the targets are for the default schedules
    for name in ("PYTHONDONTWRITEBYTECODE", "TREADLE_BACKEND"):
        variables.pop(name, None)
    for name in ("NUMBA_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"):  # their starts are not timed
        variables[name] = str(platformdirs.user_cache_path("treadle-benchmarks") / name)
    variables["JAX_PLATFORMS"] = "cpu"
    for name in _CACHES if caches else ():
        (caches / name).mkdir(parents=True, exist_ok=True)
        variables[name] = str(caches / name)
    return variables


class Worker:
    """A process group that runs only while `ask` waits for it. What it prints goes to `log`."""

    def __init__(
        self, engine: str, threads: int, device: str, log: Path, caches: Path | None = None
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, Path(__file__).with_name("worker.py"), theirs.fileno()]
        with theirs, log.open("a") as output:
            self._process = subprocess.Popen(
                [*map(str, command), engine, str(threads), device],
                env=environment(threads, caches),
                pass_fds=[theirs.fileno()],
                process_group=0,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._signal(signal.SIGSTOP)
        self.allow(PATIENCE)

    def allow(self, seconds: float) -> None:
        """From now on, all its answers together may take this long."""
        self._allowed = self._left = seconds

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def ask(self, method: str, *arguments):
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            asked = time.monotonic()
            if not self._connection.poll(max(self._left, 0)):
                self.close()
                raise EngineError(f"it was not done in {self._allowed:g} s")
            self._left -= time.monotonic() - asked
            answer, error = self._connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            self.close()
            raise EngineError(f"its process ended with status {self._process.returncode}") from None
        self._signal(signal.SIGSTOP)
        if error:
            raise EngineError(" ".join(error.split())[:300])
        return answer

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._connection.close()

    def _signal(self, number: int) -> None:
        if self.alive:  # once it has been waited for, its number may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
