"""One engine in a process of its own, which answers the requests of turns.py.

usage: python benchmarks/worker.py DESCRIPTOR ENGINE THREADS DEVICE
"""

import dataclasses
import gc
import itertools
import os
import resource
import statistics
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import engines
from cases import LIMIT, Case

_SAMPLE_SECONDS = 2e-4  # shorter calls are timed in batches, so that the clock costs them nothing


def time_calls(call: engines.Call, seconds: float) -> float:
    """The median time of a call. The first third of a turn only wakes threads and fills caches.

    However slow a call is, the first never counts: or only the slower engine would be timed cold.
    """
    times, batch, end = [], 1, time.perf_counter() + seconds
    writes = isinstance(call, engines.WritingCall)
    while len(times) < 2 or time.perf_counter() < end:
        if writes:
            call.restore()
        start = time.perf_counter()
        for _ in itertools.repeat(None, batch):
            call()
        spent = time.perf_counter() - start
        times.append(spent / batch)
        batch *= 2 if spent < _SAMPLE_SECONDS and not writes else 1
    return statistics.median(times[(len(times) + 1) // 3 :])


def peak_bytes() -> int:
    if sys.platform == "linux":  # where `getrusage` counts the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Engine:
    def __init__(self, name: str, threads: int, device: str) -> None:
        self.name, self.settings, self.call = name, (threads, device), None

    def start(self, case: Case, spare: bool = False) -> dict:
        """With `spare`, a copy of this process waits after the import, for `start_spare`."""
        self.call = None
        if case.make_feeds:
            case = dataclasses.replace(case, feeds=case.make_feeds())
        gc.collect()
        compiled, begun = len(engines.compiles), time.perf_counter()
        engines.import_engine(self.name, case)
        idle, importing = peak_bytes(), time.perf_counter() - begun
        is_copy = spare and self._fork()
        loading = time.perf_counter()
        self.call = engines.load(self.name, case, *self.settings)
        result = self.call()
        return {
            "load_seconds": time.perf_counter() - loading,
            "import_seconds": importing,
            "import_bytes": idle,
            "peak_bytes": None if is_copy else peak_bytes(),  # a copy's leaves out its libraries
            "compiles": len(engines.compiles) - compiled,
            "outputs": engines.to_host(result),
        }

    def _fork(self) -> bool:
        """Whether this is the copy, in which it returns only once the copy is wanted."""
        waiting, self._wake = os.pipe()
        self._spare = os.fork()
        if not self._spare:
            os.close(self._wake)
            if not os.read(waiting, 1):
                os._exit(0)
        return not self._spare

    def start_spare(self) -> None:
        """The copy finishes its `start`, and answers in this process's place."""
        os.write(self._wake, b"!")
        os._exit(os.waitstatus_to_exitcode(os.waitpid(self._spare, 0)[1]))

    def turn(self, seconds: float) -> float:
        return time_calls(self.call, seconds)

    def outputs(self) -> list:
        if isinstance(self.call, engines.WritingCall):
            self.call.restore()
        return engines.to_host(self.call())


def serve(connection: Connection, name: str, threads: int, device: str) -> None:
    if name == LIMIT:
        from limits import Limits

        engine = Limits(threads, device)
    else:
        engine = Engine(name, threads, device)
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((getattr(engine, method)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            connection.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), sys.argv[2], int(sys.argv[3]), sys.argv[4])
