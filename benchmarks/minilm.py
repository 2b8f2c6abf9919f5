"""Time all-MiniLM-L6-v2 on Treadle beside ONNX Runtime.

Each engine runs in a process of its own, one at a time, with the same inputs and threads. The
engines take turns over several rounds, so that a drifting machine slows them all alike. A
Treadle backend starts its first round with every cache empty, PoCL's included.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PEER = "onnxruntime"
TOLERANCE = 1e-4  # relative L2


def make_feeds(batch: int, length: int) -> dict[str, np.ndarray]:
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    ones = np.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": ones * 0}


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


def measure(options: argparse.Namespace) -> None:
    """One engine's turn, in this process."""
    work: list[logging.LogRecord] = []
    logging.getLogger("treadle").setLevel(logging.INFO)
    logging.getLogger("treadle").addFilter(work.append)
    feeds = make_feeds(*options.shape)
    start = time.perf_counter()
    run = open_engine(options.engine, options.model, options.threads)
    output = run(feeds)
    first = time.perf_counter() - start
    np.save(options.save, output)
    times = []
    for _ in range(options.warm_up + options.calls):
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    print(json.dumps({"first": first, "times": times[options.warm_up :], "compiles": len(work)}))


def take_turn(engine: str, options: argparse.Namespace, folder: Path) -> dict:
    folder.mkdir(exist_ok=True)
    caches = ("TREADLE_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
    environment = os.environ | {name: str(folder / name) for name in caches}
    environment |= dict.fromkeys(
        ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"), str(options.threads)
    )
    before = set(folder.glob("POCL_CACHE_DIR/**/*.so"))
    command = [sys.executable, __file__, *sys.argv[1:], "--model", options.model]
    command += ["--engine", engine, "--save", str(folder / "output.npy")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: {engine} failed: {done.stderr.strip().splitlines()[-1]}")
    turn = json.loads(done.stdout.splitlines()[-1])
    turn["compiles"] += len(set(folder.glob("POCL_CACHE_DIR/**/*.so")) - before)
    return turn | {"output": np.load(folder / "output.npy")}


def summarise(turns: list[dict], peer: list[dict]) -> dict:
    def medians(rounds):
        return np.array([statistics.median(turn["times"]) for turn in rounds])

    expected = peer[0]["output"]
    ratios = medians(turns) / medians(peer)
    return {
        "median_ms": float(np.median(medians(turns)) * 1e3),
        "ratio": float(np.median(ratios)),
        "ratio_range": [float(ratios.min()), float(ratios.max())],
        "cold_s": turns[0]["first"],
        "warm_s": statistics.median(turn["first"] for turn in turns[1:]),
        "later_compiles": sum(turn["compiles"] for turn in turns[1:]),
        "error": float(
            np.max([np.linalg.norm(t["output"] - expected) for t in turns])
            / np.linalg.norm(expected)
        ),
    }


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--model", help="an ONNX file; by default the model is downloaded")
    parser.add_argument("--shape", nargs=2, type=int, default=[1, 128], metavar=("BATCH", "LENGTH"))
    parser.add_argument("--threads", type=int, default=cores)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=50, help="timed calls in each round")
    parser.add_argument("--warm-up", type=int, default=10)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine:
        return measure(options)
    if options.rounds < 2:
        parser.error("a warm start needs at least 2 rounds")
    if options.model is None:
        from huggingface_hub import hf_hub_download

        options.model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    turns: dict[str, list[dict]] = {engine: [] for engine in (PEER, *options.backends)}
    with tempfile.TemporaryDirectory() as root:
        for _ in range(options.rounds):
            for number, engine in enumerate(turns):
                turns[engine].append(take_turn(engine, options, Path(root, str(number))))
    rows = {engine: summarise(rounds, turns[PEER]) for engine, rounds in turns.items()}
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print(f"{options.shape[0]}x{options.shape[1]} tokens, {options.threads} threads")
        print("engine       median ms  ratio  (range)     cold s  warm s  later compiles  error")
        for engine, row in rows.items():
            low, high = row["ratio_range"]
            print(
                f"{engine:<12} {row['median_ms']:9.2f}  {row['ratio']:5.2f}  ({low:.2f}-{high:.2f})"
                f" {row['cold_s']:6.1f}  {row['warm_s']:6.1f}"
                f"  {row['later_compiles']:14}  {row['error']:.1e}"
            )
    if wrong := [engine for engine, row in rows.items() if not row["error"] <= TOLERANCE]:
        sys.exit(f"error: the outputs of {', '.join(wrong)} differ from those of {PEER}")
    return None


if __name__ == "__main__":
    main()
