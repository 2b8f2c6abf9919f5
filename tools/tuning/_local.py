"""Run trials on this machine's device, in a child process that is replaced when one goes wrong."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from treadle import BackendError, PipelineError
from treadle.pipeline._winners import Identity
from treadle.runtime._compiling._tuning_file import NONE, VARIABLE
from treadle.runtime._selection import select_device
from treadle.tuning._jobs import FAULTS, Listing, Obstacle, Setup, Status, Task, Trial
from treadle.tuning._turns import turn

REFERENCE_SECONDS = 3.0  # beyond which the first guess stands in for the reference
_RUNS = 100  # of the first guess, which a trial may take on top of the timeout


class _NoAnswerError(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


class _Child:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "treadle.tuning._child", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), VARIABLE: NONE},
                start_new_session=True,  # out of Ctrl-C's reach, and one group with its compilers
            )

    def ask(self, request: tuple[Any, ...], seconds: float, hear: Callable[[Any], None]) -> Any:
        deadline = time.monotonic() + seconds
        try:
            self._connection.send((*request, seconds))
            while (left := deadline - time.monotonic()) > 0:
                if self._connection.poll(min(left, 60)):
                    kind, content = self._connection.recv()
                    if kind == "done":
                        return content
                    if kind == "failed":
                        raise _NoAnswerError("failed", content)
                    hear(content)
        except (EOFError, OSError):
            raise _NoAnswerError("crashed", self._cause_of_death()) from None
        raise _NoAnswerError("hung", f"it was stopped after {seconds:.3g} s")

    def _cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.kill()
        code = self.process.wait()
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 300))
        last = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"its process ended ({cause})", *last])

    def kill(self) -> None:
        if self.process.returncode is None:  # once it is reaped, its number may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        with self.process, self._connection, self._output:
            pass


class LocalRunner:
    def __init__(self, setup: Setup) -> None:
        try:
            pickle.dumps(setup)
        except Exception as error:
            raise PipelineError(
                f"the pipeline holds an instance that cannot go to another process: {error}"
            ) from None
        self._setup, self._device = setup, select_device(setup.backend)
        self._child: _Child | None = None
        self._opened: object = None
        self._too_slow: set[object] = set()
        self._first_guess_seconds = self._deadline = 0.0
        self._closed, self._busy = False, threading.Lock()

    def list_candidates(self, task: Task, seconds: float) -> Listing | Obstacle | None:
        found = Listing([], [])
        with self._busy:
            self._deadline = time.monotonic() + seconds
            for position, entry in enumerate(self._setup.pipeline.schedulers):
                try:
                    request = "offers", (task.graph, position)
                    self._ask(request, self._setup.timeout, found.candidates.append)
                except _NoAnswerError as error:
                    if error.status == "unfinished":
                        return None
                    found.problems.append(
                        f"{entry.name!r} {error.status} while it listed candidates: {error.detail}"
                    )
        return found

    def trial(self, task: Task, candidate: Identity, seconds: float) -> Trial | Obstacle | None:
        with self._busy:
            self._deadline = time.monotonic() + seconds
            with turn(self._device, self._is_over) as came:
                try:
                    if not came or (obstacle := self._open(task)):
                        return obstacle if came else None
                except _NoAnswerError as error:
                    reason = f"its first guess {error.status}: {error.detail}"
                    return None if error.status == "unfinished" else Obstacle(reason)
                limit = self._setup.timeout + _RUNS * self._first_guess_seconds
                try:
                    trial: Trial = self._ask(("measure", (candidate,)), limit)
                except _NoAnswerError as error:
                    return None if self._closed else Trial(candidate, error.status, error.detail)
                if trial.status in FAULTS:
                    self._discard()  # it may have written anywhere
                return trial

    def close(self) -> None:
        self._closed = True
        while not self._busy.acquire(timeout=0.02):
            if child := self._child:
                child.kill()
        self._discard()
        self._busy.release()

    def _is_over(self) -> bool:
        return self._closed or time.monotonic() >= self._deadline

    def _open(self, task: Task) -> Obstacle | None:
        if self._opened == task.key and self._child and self._child.process.poll() is None:
            return None
        self._opened = None
        if isinstance(fed := self._ask(("open", (task,))), Obstacle):
            return fed
        if task.key not in self._too_slow:
            try:
                if isinstance(
                    obstacle := self._ask(("reference", ()), REFERENCE_SECONDS), Obstacle
                ):
                    return obstacle
            except _NoAnswerError as error:  # it may also run out of memory
                if error.status == "unfinished":
                    raise
                self._too_slow.add(task.key)
                return self._open(task)
        self._opened, self._first_guess_seconds = task.key, fed
        return None

    def _ask(
        self,
        request: tuple[Any, ...],
        limit: float = float("inf"),
        hear: Callable[[Any], None] = print,
    ) -> Any:
        if self._child and self._child.process.poll() is not None:
            self._discard()
        if not self._child and not self._is_over():
            self._child = _Child()
            try:
                self._exchange(("start", (self._setup,)), float("inf"), hear)
            except _NoAnswerError as error:
                if error.status != "unfinished":
                    raise BackendError(
                        f"cannot start a process for trials: {error.detail}"
                    ) from None
        return self._exchange(request, limit, hear)

    def _exchange(self, request: tuple[Any, ...], limit: float, hear: Callable[[Any], None]) -> Any:
        try:
            if self._child and not self._is_over():
                return self._child.ask(request, min(limit, self._deadline - time.monotonic()), hear)
        except _NoAnswerError:
            self._discard()
            if not self._is_over():
                raise
        raise _NoAnswerError("unfinished", "the budget ran out")

    def _discard(self) -> None:
        child, self._child, self._opened = self._child, None, None
        if child:
            child.close()
