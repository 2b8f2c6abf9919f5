"""The machine's limits for a case, measured in turns among the engines' own."""

import ctypes
import itertools
from pathlib import Path

import numpy as np
from cases import Case

import treadle
from treadle.explain._work import count_work
from treadle.plugins.cfamily import HostCompiler, open_library

_REPEATS = 4  # the first brings the bytes into whichever cache they fit


class Limits:
    """Takes turns as an engine does. It moves as many bytes as the case, so they fit alike."""

    def __init__(self, threads: int, device: str) -> None:
        self._machine = _Gpu() if device == "cuda" else _Cpu(threads)

    def start(self, case: Case) -> dict:
        if case.function:
            lowered = treadle.jit(case.function, backend="reference").lower(*case.feeds.values())
        else:
            lowered = treadle.load(case.onnx, backend="reference").lower(case.feeds)
        work, self._steps = count_work(lowered.graph, {}), case.tokens or 1
        self._arrays = self._machine.filled(work.read), self._machine.filled(work.written)
        return {
            "flops": work.products * self._steps,
            "bytes": (work.read + work.written) * self._steps,
        }

    def turn(self, seconds: float) -> dict:
        return {
            "flops_per_second": self._machine.flops_per_second(),
            "seconds_to_move": self._machine.seconds_to_move(*self._arrays) * self._steps,
        }


class _Cpu:
    def __init__(self, threads: int) -> None:
        compiler = HostCompiler.find("c", "-O2", "-ffp-contract=fast")
        source = Path(__file__).with_name("limits.c").read_text()
        self._library, self._threads = open_library(compiler.build(source)), threads
        self._library.flops_per_second.restype = ctypes.c_double
        self._library.seconds_to_move.restype = ctypes.c_double
        self._ways = itertools.cycle(itertools.product((4, 1), (False, True)))

    def filled(self, nbytes: int) -> np.ndarray:
        block = np.ones(nbytes // 4 + 17, np.float32).view(np.uint8)
        return block[-block.ctypes.data % 64 :][:nbytes]

    def flops_per_second(self) -> float:
        return self._run("flops_per_second")

    def seconds_to_move(self, source: np.ndarray, target: np.ndarray) -> float:
        """Each turn tries two ways out of four: 1 or 4 streams, through or past the caches."""
        places = [
            part
            for array in (source, target)
            for part in (ctypes.c_void_p(array.ctypes.data), ctypes.c_longlong(array.nbytes))
        ]
        return min(self._run("seconds_to_move", *places, *next(self._ways)) for _ in range(2))

    def _run(self, name: str, *arguments) -> float:
        if found := getattr(self._library, name)(self._threads, _REPEATS, *arguments):
            return found
        raise RuntimeError(f"cannot start {self._threads} threads")


class _Gpu:
    _BLOCK, _CHAINS, _STEPS = 256, 16, 8192

    def __init__(self) -> None:
        import cupy

        self._cupy, self._sink = cupy, cupy.zeros(1, np.float32)
        self._module = cupy.RawModule(code=Path(__file__).with_name("limits.cu").read_text())

    def filled(self, nbytes: int):
        return self._cupy.ones((nbytes // 16, 4), np.float32)

    def flops_per_second(self) -> float:
        blocks = 32 * self._cupy.cuda.Device().attributes["MultiProcessorCount"]
        seconds = self._run("multiply_add", blocks, np.float32(0.5), np.int32(self._STEPS))
        return 2 * self._STEPS * self._CHAINS * self._BLOCK * blocks / seconds

    def seconds_to_move(self, source, target) -> float:
        blocks = max(len(source), len(target)) // self._BLOCK + 1
        reads, writes = np.int64(len(source)), np.int64(len(target))
        return self._run("move", blocks, source, reads, target, writes)

    def _run(self, name: str, blocks: int, *arguments) -> float:
        """Launches are queued back to back, so that their events do not wait for the host."""
        cuda, kernel = self._cupy.cuda, self._module.get_function(name)
        events = [cuda.Event() for _ in range(4 * _REPEATS)]
        for event in events:
            kernel((blocks,), (self._BLOCK,), (self._sink, *arguments))
            event.record()
        events[-1].synchronize()
        return min(itertools.starmap(cuda.get_elapsed_time, itertools.pairwise(events))) / 1e3
