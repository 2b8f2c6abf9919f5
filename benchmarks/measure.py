"""Measure one case on several engines: their starts, their outputs, and their times in turns."""

import contextlib
import dataclasses
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from cases import INDUCTOR, LIMIT, NUMPY, ON_TORCH, PEERS, PROGRAM_PEERS, TORCH, TORCH_TREADLE, Case
from figures import relative_error
from scientific import agreement
from turns import PATIENCE, EngineError, Worker

# Importing torch and transformers again for each warm start would take a tenth of the whole run.
_FORKED = (INDUCTOR, TORCH_TREADLE) if sys.platform == "linux" else ()
# No start of these is timed, so they keep their processes and their caches from case to case.
_NEVER_COLD = LIMIT, NUMPY, *PROGRAM_PEERS


@dataclasses.dataclass(frozen=True)
class Method:
    rounds: int
    seconds: float
    """Of calls in each turn."""
    cold: bool = False
    """Whether each case gets new processes with empty caches."""
    warm_starts: int = 0
    limits: bool = True
    """Whether the machine's limits are measured beside the engines."""
    patience: float = PATIENCE
    """The seconds that each engine has for a case, after which it has failed."""


def _checked_error(case: Case, engine: str, outputs: list, expected: list) -> float:
    if case.tolerance is None:
        try:  # Numba and JAX have rules of their own for the widths of numbers
            return agreement(outputs, expected, same_dtypes=engine not in PROGRAM_PEERS)
        except ValueError as error:
            raise EngineError(str(error)) from None
    error = relative_error(outputs, expected)
    if error > ((engine in PEERS and case.peer_tolerance) or case.tolerance):
        raise EngineError(f"its outputs are {error:.1e} away from those of {case.oracle}")
    return error


class Bench:
    """The workers of a suite. Closing it ends them."""

    def __init__(self, method: Method, threads: int, device: str, log: Path) -> None:
        self._method, self._settings = method, (threads, device, log)
        self._workers: dict[str, Worker] = {}
        self._forked = _FORKED if device == "cpu" else ()  # an import may already have opened CUDA

    def close(self, keep: Sequence[str] = ()) -> None:
        for engine in [engine for engine in self._workers if engine not in keep]:
            self._workers.pop(engine).close()

    def measure(self, case: Case, engines: Sequence[str]) -> dict[str, dict]:
        """A record for each engine. One that fails has `failure`, and takes no further part."""
        method, records = self._method, {engine: {} for engine in engines}

        def working() -> list[str]:
            return [engine for engine, record in records.items() if "failure" not in record]

        @contextlib.contextmanager
        def recording(engine: str) -> Iterator[dict]:
            try:
                yield records[engine]
            except EngineError as error:
                records[engine]["failure"] = str(error)

        def check(engine: str, outputs: list[np.ndarray]) -> None:
            error = _checked_error(case, engine, outputs, expected)
            records[engine]["error"] = max(error, records[engine].get("error", 0.0))

        try:
            expected = self._worker(case.oracle).ask("start", case)["outputs"]
        except EngineError as error:
            return {case.oracle: {"failure": f"{error}; so no other engine could be checked"}}
        with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
            cold = [engine for engine in engines if method.cold and engine not in _NEVER_COLD]
            caches = {engine: Path(folder, str(k)) for k, engine in enumerate(cold)}
            if method.cold:
                self.close(keep=_NEVER_COLD)
            for engine in engines:
                with recording(engine) as record:
                    spare = [True] if method.warm_starts and engine in self._forked else []
                    start = self._worker(engine, caches.get(engine)).ask("start", case, *spare)
                    if engine == LIMIT:
                        record["work"] = start
                        continue
                    check(engine, start.pop("outputs"))
                    if engine in cold:
                        record["cold"] = start
            for number in range(method.rounds):
                order = working()
                shift = number % max(len(order), 1)  # no engine always follows the pause
                for engine in order[shift:] + order[:shift]:
                    with recording(engine) as record:
                        turn = self._workers[engine].ask("turn", method.seconds)
                        record.setdefault("rounds", []).append(turn)
            for engine in (engine for engine in working() if engine != LIMIT and method.rounds):
                with recording(engine):  # the calls that were timed must be right too
                    check(engine, self._workers[engine].ask("outputs"))
            for number in range(method.warm_starts):
                # A start of torch takes seconds, and eager torch has no cache to warm.
                once = ON_TORCH if number else (TORCH,)
                for engine in (engine for engine in working() if engine not in (LIMIT, *once)):
                    with recording(engine) as record:
                        start = self._start_again(engine, case, caches[engine])
                        check(engine, start.pop("outputs"))
                        record.setdefault("warm", []).append(start)
            if method.cold:
                self.close(keep=_NEVER_COLD)
        return records

    def _worker(self, engine: str, caches: Path | None = None) -> Worker:
        if engine not in self._workers or not self._workers[engine].alive:
            self._workers[engine] = Worker(engine, *self._settings, caches)
        self._workers[engine].allow(self._method.patience)
        return self._workers[engine]

    def _start_again(self, engine: str, case: Case, caches: Path) -> dict:
        def built() -> set[Path]:
            return set(caches.glob("POCL_CACHE_DIR/**/*.so"))

        if engine in self._forked:
            return self._workers[engine].ask("start_spare")
        before = built()
        with contextlib.closing(Worker(engine, *self._settings, caches)) as worker:
            start = worker.ask("start", case)
        start["compiles"] += len(built() - before)
        return start
