"""Time whole models on Treadle beside ONNX Runtime.

Each engine runs in a process of its own, one at a time, with the same inputs and threads. The
engines take turns over several rounds, so that a drifting machine slows them all alike. A
Treadle backend starts its first round with every cache empty, PoCL's included.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from turn import PEER
from workloads import MODELS, locate, make_feeds, weight_bytes

TOLERANCE = 1e-4  # relative L2


def take_turn(engine: str, model: Path, options: argparse.Namespace, folder: Path) -> dict:
    folder.mkdir(exist_ok=True)
    caches = ("TREADLE_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
    environment = os.environ | {name: str(folder / name) for name in caches}
    environment |= dict.fromkeys(
        ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"), str(options.threads)
    )
    before = set(folder.glob("POCL_CACHE_DIR/**/*.so"))
    command = [sys.executable, Path(__file__).with_name("turn.py"), engine, model]
    command += [options.threads, options.seconds, folder.parent / "feeds.npz", folder / "out.npy"]
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {engine} failed on {model}: {done.stderr.strip().rpartition(chr(10))[2]}")
    turn = json.loads(done.stdout.splitlines()[-1])
    turn["compiles"] += len(set(folder.glob("POCL_CACHE_DIR/**/*.so")) - before)
    got, expected = (np.load(f / "out.npy").astype(float) for f in (folder, folder.with_name("0")))
    return turn | {"error": float(np.linalg.norm(got - expected) / np.linalg.norm(expected))}


def summarise(turns: list[dict], peer: list[dict]) -> dict:
    def medians(rounds):
        return np.array([statistics.median(turn["times"]) for turn in rounds])

    ratios = medians(turns) / medians(peer)
    return {
        "median_ms": float(np.median(medians(turns)) * 1e3),
        "ratio": float(np.median(ratios)),
        "ratio_range": [float(ratios.min()), float(ratios.max())],
        "cold_s": turns[0]["first"],
        "warm_s": statistics.median(turn["first"] for turn in turns[1:]),
        "later_compiles": sum(turn["compiles"] for turn in turns[1:]),
        "peak_mb": max(turn["peak"] for turn in turns) / 1e6,
        "error": float(np.max([turn["error"] for turn in turns])),
    }


def compare(model: Path, options: argparse.Namespace) -> dict[str, dict]:
    turns: dict[str, list[dict]] = {engine: [] for engine in (PEER, *options.backends)}
    with tempfile.TemporaryDirectory() as root:
        np.savez(Path(root, "feeds.npz"), **make_feeds(model, options.shape))
        for _ in range(options.rounds):
            for number, engine in enumerate(turns):
                turns[engine].append(take_turn(engine, model, options, Path(root, str(number))))
    return {engine: summarise(rounds, turns[PEER]) for engine, rounds in turns.items()}


def show(title: str, rows: dict[str, dict]) -> None:
    print(title)
    print("engine       median ms  ratio  (range)     cold s  warm s  recompiles  peak MB  error")
    for engine, row in rows.items():
        low, high = row["ratio_range"]
        print(
            f"{engine:<12} {row['median_ms']:9.2f}  {row['ratio']:5.2f}  ({low:.2f}-{high:.2f})"
            f" {row['cold_s']:6.1f}  {row['warm_s']:6.1f}  {row['later_compiles']:10}"
            f"  {row['peak_mb']:7.0f}  {row['error']:.1e}"
        )
    print(flush=True)


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--models", nargs="+", default=MODELS, help="names, or ONNX files")
    parser.add_argument("--shape", nargs=2, type=int, default=[1, 128], metavar=("BATCH", "LENGTH"))
    parser.add_argument("--threads", type=int, default=cores)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5, help="of calls in each turn")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("a warm start needs at least 2 rounds")

    results = {}
    for name, model in {name: locate(name) for name in options.models}.items():
        results[name] = compare(model, options)
        if not options.json:
            weights = f"{weight_bytes(model) / 1e6:.0f} MB of weights"
            show(f"{name}: {weights}, {options.threads} threads", results[name])
    if options.json:
        print(json.dumps(results, indent=2))
    for name, rows in results.items():
        if wrong := [engine for engine, row in rows.items() if not row["error"] <= TOLERANCE]:
            sys.exit(f"error: on {name}, {', '.join(wrong)} and {PEER} give different outputs")


if __name__ == "__main__":
    main()
