"""Time Treadle beside ONNX Runtime, torch, NumPy, Numba and JAX, and say which targets it meets.

docs/performance.md has the method. The command fails if an engine does; a missed target does not.
"""

import argparse
import compileall
import contextlib
import dataclasses
import importlib.metadata
import json
import math
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart
import figures
import goals
import report
from cases import LIMIT, NUMPY, ON_TORCH, ORT, PROGRAM_PEERS, is_backend
from measure import Bench
from suites import Suite, all_suites, zoo_suite

import treadle.plugins
from treadle.plugins.cfamily import processor
from treadle.runtime._selection import available_cores

VERSION = 1
ENGINES = {
    "cpu": ["cpu", "opencl", ORT, *ON_TORCH, NUMPY, *PROGRAM_PEERS],
    "cuda": ["cuda", *ON_TORCH, NUMPY],
}
OPTIONAL = "odd", "small-programs"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def describe(backend: str) -> str | None:
    """The backend's device, if it works. No driver is loaded here, where its threads would run."""
    command = [sys.executable, "-m", "treadle", "doctor", "--backend", backend, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else json.loads(done.stdout)[0]["detail"]


def describe_machine(backends: list[str], threads: int) -> dict:
    versions = {"Python": platform.python_version()}
    for name in ("treadle", "numpy", "onnxruntime", "torch", "transformers", "numba", "jax"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    others = (describe(backend) for backend in backends if backend != "cpu")
    devices = [processor().get("model name") or platform.machine(), *filter(None, others)]
    return {"devices": devices, "threads": threads, "versions": versions}


def count(least: int):
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise ValueError
        return int(text)

    return whole_number


def duration(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def make_parser() -> argparse.ArgumentParser:
    suites = all_suites(Path(), [], (1, 1))
    listed = "\n".join(f"  {name:<15} {' '.join(s.workloads)}" for name, s in suites.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"suites and their workloads:\n{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, names = parser.add_argument, {"nargs": "+", "metavar": "NAME"}
    add("--suites", **names, choices=suites, help=f"default: all but {' and '.join(OPTIONAL)}")
    add("--workloads", **names, help="some of those below, or ONNX files of your own")
    add("--zoo", type=Path, metavar="FOLDER", help="run only its NAME.onnx files, on each NAME.npz")
    add("--dynamic", action="store_true", help="with --zoo: use one program for all shapes")
    add("--engines", **names, help=f"Treadle's backends and the peers: {' '.join(ENGINES['cpu'])}")
    add("--without", **names, action="extend", default=[], help="engines to leave out")
    add("--device", choices=ENGINES, help="default: cuda where it works")
    add("--threads", type=count(1), default=available_cores(), metavar="N")
    add("--rounds", type=count(1), metavar="N", help="turns for each engine; default: 9 to 15")
    add("--seconds", type=duration, metavar="S", help="of calls in a turn; default: 0.03 to 0.1")
    add(
        "--patience",
        type=duration,
        metavar="S",
        help="for an engine on a workload; default: 90 to 900",
    )
    add("--no-starts", action="store_true", help="run on your own caches, which is quick")
    add("--shape", nargs=2, type=count(1), default=[1, 128], metavar=("BATCH", "LENGTH"))
    add("--output", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "benchmark")
    add("--report", type=Path, metavar="RESULTS.json", help="measure nothing, and report that run")
    return parser


def offered(options: argparse.Namespace, folder: Path) -> dict[str, Suite]:
    if options.zoo:
        suite = zoo_suite(options.zoo, dynamic=options.dynamic)
        return (
            {"zoo": suite}
            if suite.workloads
            else sys.exit(f"error: {options.zoo} has no .onnx file")
        )
    if options.dynamic:
        sys.exit("error: --dynamic goes with --zoo")
    known = {name for s in all_suites(folder, [], (1, 1)).values() for name in s.workloads}
    files = [name for name in options.workloads or [] if name not in known]
    for name in (name for name in files if not Path(name).is_file()):
        sys.exit(f"error: {name} is neither a file nor a workload; --help lists those")
    return all_suites(folder, files, tuple(options.shape))


def choose(options: argparse.Namespace, folder: Path) -> dict[str, Suite]:
    wanted = options.workloads or []
    suites, chosen = offered(options, folder), {}
    usual = {k for name, suite in suites.items() if name not in OPTIONAL for k in suite.workloads}
    for name, suite in suites.items():
        workloads = {k: make for k, make in suite.workloads.items() if k in wanted or not wanted}
        needed = name not in OPTIONAL or (wanted and not usual.issuperset(workloads))
        asked = name in options.suites if options.suites else needed
        method = dataclasses.replace(
            suite.method, patience=options.patience or suite.method.patience
        )
        if method.rounds:
            rounds, seconds = options.rounds or method.rounds, options.seconds or method.seconds
            method = dataclasses.replace(method, rounds=rounds, seconds=seconds)
            if options.no_starts:
                method = dataclasses.replace(method, cold=False, warm_starts=0)
        if asked and workloads and suite.engines(options.engines):
            chosen[name] = dataclasses.replace(suite, workloads=workloads, method=method)
    for name in set(wanted).difference(*(suite.workloads for suite in chosen.values())):
        sys.exit(f"error: none of the chosen suites and engines runs {name}")
    return chosen or sys.exit("error: none of the chosen engines runs the chosen suites")


def run_suite(name: str, suite: Suite, options: argparse.Namespace, results: dict) -> None:
    rows, started = results["suites"].setdefault(name, {}), time.monotonic()
    bench = Bench(suite.method, options.threads, options.device, options.output / "workers.log")
    with contextlib.closing(bench):
        for workload, make in suite.workloads.items():
            say(f"{name}: {workload}")
            try:
                case = make()
            except Exception as error:  # of a download, an export or a user's file
                rows[workload] = {"preparation": {"failure": f"{type(error).__name__}: {error}"}}
            else:
                engines = [e for e in suite.engines(options.engines) if case.suits(e)]
                limits = [LIMIT] if suite.method.limits else []
                rows[workload] = bench.measure(case, engines + limits)
            results["seconds"][name] = time.monotonic() - started
            save(results, options.output)


def save(results: dict, folder: Path) -> None:
    suites = results["suites"]
    derived = {
        "figures": {s: {k: figures.summary(r) for k, r in suites[s].items()} for s in suites},
        "targets": [v._asdict() for v in goals.verdicts(suites, results["backends"])],
        "failures": report.failures(results),
    }
    draft = folder / ".results.json"
    draft.write_text(json.dumps(results | derived, indent=1) + "\n")
    draft.replace(folder / "results.json")


def choose_engines(options: argparse.Namespace) -> tuple[str, list[str]]:
    """The device, and the engines to run on it."""
    for name in set(options.without).difference(options.engines or [], *ENGINES.values()):
        sys.exit(f"error: there is no engine {name} to leave out; --help lists those")
    on_cuda = "cuda" in (options.engines or ["cuda"]) and "cuda" not in options.without
    device = options.device or ("cuda" if on_cuda and describe("cuda") else "cpu")
    engines = dict.fromkeys(options.engines or ENGINES[device])
    return device, [engine for engine in engines if engine not in (*options.without, LIMIT)]


def measure(options: argparse.Namespace, folder: Path) -> dict:
    options.device, options.engines = choose_engines(options)
    suites, backends = choose(options, folder), [*filter(is_backend, options.engines)]
    results = {"version": VERSION, "arguments": sys.argv[1:], "device": options.device}
    results |= {"machine": describe_machine(backends, options.threads), "backends": backends}
    results |= {"seconds": {}, "suites": {}}
    for source in (*treadle.__path__, *treadle.plugins.__path__):
        compileall.compile_dir(source, quiet=2)  # as pip has done for the peers
    (options.output / "workers.log").write_text("")
    print(report.machine_line(results), flush=True)
    for name, suite in suites.items():
        run_suite(name, suite, options, results)
        print(report.suite_tables(name, results["suites"][name], backends), flush=True)
    return results


def read(path: Path) -> dict:
    try:
        results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    if not isinstance(results, dict) or results.get("version") != VERSION:
        sys.exit(f"error: {path} holds no results of version {VERSION}")
    return results


def main() -> None:
    options = make_parser().parse_args()
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot make {options.output}: {error.strerror}")
    with tempfile.TemporaryDirectory(prefix="treadle-benchmark-") as folder:
        results = read(options.report) if options.report else measure(options, Path(folder))
    suites, backends = results["suites"], results["backends"]
    head = report.machine_line(results), report.verdict_table(goals.verdicts(suites, backends))
    body = [report.suite_tables(name, rows, backends) for name, rows in suites.items()]
    print(*([head[0], *body] if options.report else []), head[1], sep="\n")
    (options.output / "tables.md").write_text("\n".join([*head, *body]))
    for name, draw in (("chart.svg", chart.draw), ("programs.svg", chart.draw_programs)):
        (options.output / name).unlink(missing_ok=True)
        draw(results, options.output / name)
    say(f"The suites took {sum(results['seconds'].values()):.0f} s. See {options.output}")
    if failures := report.failures(results):
        sys.exit("\n".join(f"error: {failure}" for failure in failures))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("error: interrupted; results.json has the workloads that had finished")
