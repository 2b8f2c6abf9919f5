"""Time a program on its device: whole calls, and each launch by itself."""

import collections
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from treadle.ir import Array, Launch, Size
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._device import Call, Device
from treadle.runtime._running._arena import Arena, Driver
from treadle.runtime._running._driver import python_driver
from treadle.runtime._running._executable import Executable
from treadle.runtime._running._loaded import Launcher, Loaded

_SAMPLES = 32


@attrs.define
class LaunchTime:
    """All the runs of one launch in a call. A run with no work does not count."""

    seconds: float = 0.0
    count: int = 0
    sizes: list[Mapping[Size, int]] = attrs.Factory(list)
    """The known sizes in some of the runs, which are evenly spread."""
    _stride: int = 1

    def add(self, seconds: float, sizes: Mapping[Size, int]) -> None:
        if self.count % self._stride == 0:
            self.sizes.append(dict(sizes))
            if len(self.sizes) > _SAMPLES:
                self.sizes, self._stride = self.sizes[::2], 2 * self._stride
        self.seconds += seconds
        self.count += 1


@attrs.frozen
class Timing:
    """Seconds. A launch counts from its start on the host until the device is idle."""

    calls: tuple[float, ...]
    launches: tuple[LaunchTime, ...]
    """One for each of the plan's `launches`, with the median of its time."""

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
        self.runs_on_arrays = device.runs_on_arrays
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

    def download(self, memory: Any, target: Array) -> None:
        self._device.download(memory, target)

    def timing(self, function: Callable[..., None]) -> Callable[..., None]:
        """A host call's function that adds a lap too."""

        def timed(*arguments: Any) -> None:
            start = time.perf_counter()
            function(*arguments)
            self.laps.append(time.perf_counter() - start)

        return timed


class _Profiler(Stopwatch):
    """It walks the plan from Python, and adds each lap to the time of its launch."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.times = collections.defaultdict[int, LaunchTime](LaunchTime)  # by the launch's `id`

    def driver(self, arena: Arena) -> Driver:
        return python_driver(arena, lambda launch, run: functools.partial(self._run, launch, run))

    def _run(self, launch: Launch, run: Driver, sizes: dict[Size, int]) -> None:
        self.laps.clear()
        run(sizes)
        if self.laps:
            self.times[id(launch)].add(sum(self.laps), sizes)


def time_launches(loaded: Loaded, request: Request, repeats: int, seconds: float) -> Timing:
    """After a warm-up, time `repeats` calls each way, or as many as start within `seconds`.

    Launches run in the program's order on its real data, so each finds the caches as a call would.
    """
    profiler, plan = _Profiler(loaded.device), loaded.program.plan.with_allocations()
    whole = Executable(loaded, request.weights)
    program = attrs.evolve(loaded.program, plan=plan)
    watched = attrs.evolve(loaded, program=program, device=profiler, wrap_host_call=profiler.timing)
    stepped = Executable(watched, request.weights)

    def timed(run: Callable[..., object]) -> float:
        arguments = request.spare_arguments()
        start = time.perf_counter()
        run(arguments, request.sizes)
        return time.perf_counter() - start

    timed(whole), timed(stepped)
    calls: list[float] = []
    rounds, deadline = [], time.perf_counter() + seconds
    while not calls or (len(calls) < repeats and time.perf_counter() < deadline):
        calls.append(timed(whole))
        profiler.times.clear()
        timed(stepped)
        rounds.append([profiler.times[id(launch)].seconds for launch in plan.launches])
    medians = map(statistics.median, zip(*rounds, strict=True))
    last = (profiler.times[id(launch)] for launch in plan.launches)
    launches = (attrs.evolve(one, seconds=s) for one, s in zip(last, medians, strict=True))
    return Timing(tuple(calls), tuple(launches))
