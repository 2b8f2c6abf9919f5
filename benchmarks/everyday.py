"""Time the functions of examples/everyday.py on Treadle beside NumPy.

Each engine runs in a process of its own, one at a time, with the same inputs. The engines take
turns over several rounds, so that a drifting machine slows them all alike.
"""

import argparse
import json
import os
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from turn import time_calls

PEER = "numpy"
TOLERANCE = 1e-12  # relative L2
SOURCE = runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples" / "everyday.py"))


def measure(example, engine: str, threads: int, seconds: float) -> dict:
    given, function = SOURCE["arguments"](example), example
    if engine != PEER:
        import treadle

        function = treadle.jit(example, backend=engine, threads=threads)
    expected = np.asarray(example(*given))
    error = np.linalg.norm(np.asarray(function(*given)) - expected) / np.linalg.norm(expected)
    times = time_calls(lambda: function(*given), seconds)
    return {"seconds": statistics.median(times[len(times) // 4 :]), "error": float(error)}


def take_turn(engine: str, options: argparse.Namespace) -> dict[str, dict]:
    limits = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "OPENBLAS_NUM_THREADS")
    environment = os.environ | dict.fromkeys(limits, str(options.threads))
    command = [sys.executable, __file__, "--turn", engine]
    command += ["--threads", str(options.threads), "--seconds", str(options.seconds)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {engine} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    return json.loads(done.stdout)


def summarise(turns: list[dict], peer: list[dict], name: str) -> dict:
    own, theirs = (np.array([turn[name]["seconds"] for turn in t]) for t in (turns, peer))
    return {
        "numpy_ms": float(np.median(theirs) * 1e3),
        "median_ms": float(np.median(own) * 1e3),
        "speedup": float(np.median(theirs / own)),
        "speedup_range": [float(np.min(theirs / own)), float(np.max(theirs / own))],
        "error": float(np.max([turn[name]["error"] for turn in turns])),
    }


def show(title: str, rows: dict[str, dict]) -> None:
    print(title)
    print("example              NumPy ms  Treadle ms  speed-up  (range)      error")
    for name, row in rows.items():
        spread = "({:.1f}-{:.1f})".format(*row["speedup_range"])
        print(
            f"{name:<20} {row['numpy_ms']:8.2f}  {row['median_ms']:10.2f}"
            f"  {row['speedup']:8.1f}  {spread:<12} {row['error']:.1e}"
        )
    mean = statistics.geometric_mean(row["speedup"] for row in rows.values())
    print(f"{'geometric mean':<42} {mean:8.1f}\n", flush=True)


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu"])
    parser.add_argument("--threads", type=int, default=cores)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="of calls to each example")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--turn", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("it takes at least 1 round")
    examples = {example.__name__: example for example in SOURCE["EXAMPLES"]}
    if options.turn:
        settings = options.turn, options.threads, options.seconds
        print(json.dumps({name: measure(each, *settings) for name, each in examples.items()}))
        return

    turns: dict[str, list[dict]] = {engine: [] for engine in (PEER, *options.backends)}
    for _ in range(options.rounds):
        for engine in turns:
            turns[engine].append(take_turn(engine, options))
    results = {
        engine: {name: summarise(turns[engine], turns[PEER], name) for name in examples}
        for engine in options.backends
    }
    if options.json:
        print(json.dumps(results, indent=2))
    for engine, rows in results.items():
        if not options.json:
            show(f"{engine}, {options.threads} threads", rows)
        if wrong := [name for name, row in rows.items() if not row["error"] <= TOLERANCE]:
            sys.exit(f"error: on {', '.join(wrong)}, {engine} and NumPy give different outputs")


if __name__ == "__main__":
    main()
