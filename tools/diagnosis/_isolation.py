"""Run a trial so that it can be cut off, and so that a crash in it is only a result."""

import collections
import concurrent.futures
import contextlib
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeAlias, TypeVar

from treadle import TreadleError
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._results import Approximation

T = TypeVar("T")
Report: TypeAlias = Callable[[str | Approximation], None]
"""Passes a trial's news on to `Listener.hear`."""

THREAD_NAME = "treadle-trial"
_POLL_SECONDS = 0.1


class CrashError(TreadleError):
    """A trial's process ended without an answer. `signal` is None if it exited by itself."""

    def __init__(self, status: int) -> None:
        code = os.waitstatus_to_exitcode(status)
        self.signal = signal.Signals(-code) if code < 0 else None
        ending = f"dies of {self.signal.name}" if self.signal else f"exits with status {code}"
        super().__init__(f"the process {ending}")


def within(budget: Budget, work: Callable[[Report], T]) -> T:
    """For work that needs no driver. It gets a process only if it may have to be cut off."""
    return in_a_child(budget, work) if budget.is_limited else work(budget.listener.hear)


def in_a_child(budget: Budget, work: Callable[[Report], T]) -> T:
    """The result from a forked process, which is killed with its compilers when time is up."""
    budget.check()
    parent = os.getpid()
    receiver, sender = Pipe(duplex=False)
    # A process that is killed cannot remove its temporary files, so its parent does.
    with receiver, sender, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the threads of idle pools
            child = os.fork()
        if not child:
            _serve(work, sender, folder, parent)
        try:
            sender.close()
            kind, content = _await_answer(receiver, budget)
        finally:
            for kill in (os.killpg, os.kill):  # it may not have started its group yet
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
    if kind == "crash":
        raise CrashError(status)
    if isinstance(content, Exception):
        raise content
    return content  # type: ignore[return-value]


def _await_answer(receiver: Connection, budget: Budget) -> tuple[str, object]:
    while True:
        is_late = budget.remaining <= 0  # what the child has sent by then is still read
        while receiver.poll(0 if is_late else _POLL_SECONDS):
            try:
                kind, content = receiver.recv()
            except (EOFError, OSError):
                return "crash", None
            if kind != "news":
                return kind, content
            budget.listener.hear(content)
        budget.listener.tick()
        if is_late:
            raise OutOfTimeError


def _serve(
    work: Callable[[Report], object], sender: Connection, folder: str, parent: int
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        threading.Thread(target=_die_with, args=(parent, folder), daemon=True).start()
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # no dump from `faulthandler`
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # no handler runs during a kernel
        try:
            answer = work(lambda news: sender.send(("news", news)))
        except Exception as error:
            answer = error
        sender.send(("answer", answer))
    finally:
        os._exit(1)


def _die_with(parent: int, folder: str) -> None:
    """A signal to the parent's group does not reach a child that has a group of its own."""
    never = threading.Event()
    while os.getppid() == parent:
        never.wait(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def in_a_thread(budget: Budget, work: Callable[[Report], T]) -> T:
    """For a driver that a fork would break. When time is up the thread is left to run on."""
    if not budget.is_limited:
        return work(budget.listener.hear)
    budget.check()
    answer = concurrent.futures.Future[T]()
    news = collections.deque[str | Approximation]()

    def serve() -> None:
        try:
            answer.set_result(work(news.append))
        except BaseException as error:
            answer.set_exception(error)

    thread = threading.Thread(target=serve, name=THREAD_NAME, daemon=True)
    thread.start()
    while True:
        is_done = concurrent.futures.wait([answer], _POLL_SECONDS).done
        while news:
            budget.listener.hear(news.popleft())
        if is_done:
            break
        budget.listener.tick()
        budget.check()
    thread.join()
    return answer.result()
