"""The process in which candidates are listed, built and run. It may die at any moment."""

import functools
import math
import os
import resource
import signal
import sys
import threading
from multiprocessing.connection import Connection

from treadle import TreadleError
from treadle.ir import fixed_values, parse_graph
from treadle.pipeline._runner import blaming
from treadle.pipeline._winners import Identity, offers
from treadle.runtime._compiling._compiler import Compiler
from treadle.schedule import Group
from treadle.tuning._jobs import Obstacle, Setup, Task, Trial
from treadle.tuning._measurer import Measurer

_IDLE_SECONDS = 600  # a cluster's worker outlives a tuner that is killed
_GRACE_SECONDS = 5


@functools.lru_cache(1)
def _group(text: str) -> Group:
    graph = parse_graph(text)
    return Group(graph, fixed_values(graph))


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(self, setup: Setup) -> None:
        self._weight_bytes = setup.weight_bytes
        self._compiler = Compiler(setup.backend, setup.pipeline, setup.threads)

    def offers(self, text: str, position: int) -> None:
        """Each is sent at once, so that a generator that fails loses only the rest."""
        runner, group = self._compiler.runner, _group(text)
        entry = runner.pipeline.schedulers[position]
        with blaming("scheduler", entry):
            if entry.item.refusal(group, runner.traits) is None:
                for identity, _ in offers(entry, group, runner.traits):
                    self._connection.send(("part", identity))

    def open(self, task: Task) -> Obstacle | float:
        self._measurer = Measurer(self._compiler, _group(task.graph).graph, self._weight_bytes)
        return self._measurer.choose_inputs(task.sizes, task.arrays)

    def reference(self) -> Obstacle | None:
        return self._measurer.consult_reference()

    def measure(self, candidate: Identity) -> Trial:
        return self._measurer.measure(candidate)


def _die_with_parent() -> None:
    os.read(0, 1)  # the parent writes nothing, so this returns when it has gone
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    server = _Server(connection)
    while True:
        signal.alarm(_IDLE_SECONDS)
        try:
            method, arguments, seconds = connection.recv()
            # An alarm needs no thread, so it also ends code that hangs with the interpreter's lock.
            signal.alarm(math.ceil(min(seconds, 1e6)) + _GRACE_SECONDS)
            answer = "done", getattr(server, method)(*arguments)
        except TreadleError as error:
            answer = "failed", str(error)
        except Exception as error:
            answer = "failed", f"{type(error).__name__}: {error}"
        connection.send(answer)


if __name__ == "__main__":
    main()
