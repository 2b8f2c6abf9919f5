"""One engine's turn at one model, in a process of its own.

usage: python benchmarks/turn.py ENGINE MODEL THREADS SECONDS FEEDS.npz OUTPUT.npy
"""

import json
import logging
import resource
import sys
import time
from pathlib import Path

import numpy as np

PEER = "onnxruntime"
_LEAST_CALLS = 5


def open_engine(engine: str, model: str, threads: int):
    """Import the engine and load the model. Gives a function from feeds to the first output."""
    if engine == PEER:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)[0]
    import treadle

    loaded = treadle.load(model, backend=engine, threads=threads)
    return lambda feeds: next(iter(loaded.run(feeds).values()))


def time_calls(call, seconds: float) -> list[float]:
    times, end = [], time.perf_counter() + seconds
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times


def peak_bytes() -> int:
    if sys.platform == "linux":  # where `getrusage` counts the parent's peak too
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(engine: str, model: str, threads: str, seconds: str, inputs: str, output: str) -> None:
    work: list[logging.LogRecord] = []
    logging.getLogger("treadle").setLevel(logging.INFO)
    logging.getLogger("treadle").addFilter(work.append)
    feeds = dict(np.load(inputs))
    start = time.perf_counter()
    run = open_engine(engine, model, int(threads))
    result = run(feeds)
    first = time.perf_counter() - start
    np.save(output, result)
    del result
    times = time_calls(lambda: run(feeds), float(seconds))
    settled = times[len(times) // 4 :]
    print(
        json.dumps({"first": first, "times": settled, "compiles": len(work), "peak": peak_bytes()})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
