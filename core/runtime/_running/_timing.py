"""Time a program on its device: whole calls, and each launch by itself."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from treadle.ir import Array, evaluate_index
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._device import Call, Device
from treadle.runtime._running._executable import Executable
from treadle.runtime._running._loaded import Launcher, Loaded


@attrs.frozen
class Timing:
    """Seconds. A launch counts from its start on the host until the device is idle."""

    calls: tuple[float, ...]
    launches: tuple[float, ...]
    """A median for each launch of the plan's `run`. One with no work takes zero."""

    @property
    def call(self) -> float:
        return statistics.median(self.calls)

    @property
    def repeats(self) -> int:
        return len(self.calls)


class Stopwatch(Device):
    """A device that waits after each launch. It appends each launch's time to `laps`."""

    def __init__(self, device: Device) -> None:
        self._device, self.name, self.description = device, device.name, device.description
        self.laps: list[float] = []

    def allocate(self, nbytes: int) -> Any:
        return self._device.allocate(nbytes)

    def mirror(self, array: Array, *, filled: bool) -> Any:
        return self._device.mirror(array, filled=filled)

    def finish(self, results: Sequence[tuple[Any, Array]]) -> None:
        self._device.finish(results)

    def launcher(self, calls: Sequence[Call], threads: int) -> Launcher:
        # Each launch gets only its own memory, or a long program would slow every one of them.
        alone = [attrs.evolve(call, slots=tuple(range(len(call.slots)))) for call in calls]
        launchers = [self._device.launcher([call], threads) for call in alone]

        def launch(memory: Sequence[Any]) -> None:
            self.finish([])  # the arguments may still be on their way
            for call, start_it in zip(calls, launchers, strict=True):
                own = [memory[slot] for slot in call.slots]
                start = time.perf_counter()
                start_it(own)
                self.finish([])
                self.laps.append(time.perf_counter() - start)

        return launch

    def timing(self, function: Callable[..., None]) -> Callable[..., None]:
        """A host call's function that adds a lap too."""

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            function(*arguments)
            self.laps.append(time.perf_counter() - start)

        return timed


def time_launches(loaded: Loaded, request: Request, repeats: int, seconds: float) -> Timing:
    """After a warm-up, time `repeats` calls each way, or as many as start within `seconds`.

    Launches run in the program's order on its real data, so each finds the caches as a call would.
    """
    watch = Stopwatch(loaded.device)
    whole = Executable(loaded, request.weights)
    watched = attrs.evolve(loaded, device=watch, wrap_host_call=watch.timing)
    stepped = Executable(watched, request.weights)

    def timed(run: Callable[..., object]) -> float:
        start = time.perf_counter()
        run(request.arguments, request.sizes)
        return time.perf_counter() - start

    timed(whole), timed(stepped)
    calls: list[float] = []
    laps, deadline = [], time.perf_counter() + seconds
    while not calls or (len(calls) < repeats and time.perf_counter() < deadline):
        calls.append(timed(whole))
        watch.laps = []
        timed(stepped)
        laps.append(watch.laps)
    plan, medians = loaded.program.plan, map(statistics.median, zip(*laps, strict=True))
    sizes = dict(zip(plan.sizes, request.sizes, strict=True))
    launches = [next(medians) if evaluate_index(c.groups, sizes) else 0.0 for c in plan.launches]
    return Timing(tuple(calls), tuple(launches))
