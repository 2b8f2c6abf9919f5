"""Time each NumPy function and the common ATen ops beside NumPy and torch, to find the slow ones.

docs/performance.md has the method. It needs Linux, for its count of resident memory.
The command fails if a case does; a missed target does not.
"""

import argparse
import dataclasses
import faulthandler
import json
import multiprocessing
import os
import re
import resource
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from operation_cases import FAMILIES, SIZES, Case, cases, summary
from turns import environment

from treadle.runtime._selection import available_cores

_PATIENCE = 120  # seconds for a case
_MOST_MEMORY = 12 << 30


def _in_worker(step: str, *arguments) -> dict:
    from operation_cases import measuring

    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    try:
        return getattr(measuring, step)(*arguments)
    except Exception as error:
        return {"failure": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
    finally:
        faulthandler.cancel_dump_traceback_later()


def in_workers(step: str, chosen: list[Case], settings: tuple, jobs: int) -> Iterator[dict]:
    """The record of each case. A worker that crashes or hangs is replaced."""
    context, pools = multiprocessing.get_context("spawn"), {}

    def run(case: Case) -> dict:
        thread = threading.get_ident()
        if thread not in pools:
            pools[thread] = ProcessPoolExecutor(1, context, max_tasks_per_child=300)
        try:
            return pools[thread].submit(_in_worker, step, case, *settings).result()
        except BrokenProcessPool:
            del pools[thread]
            return {"failure": f"its process crashed, or was not done in {_PATIENCE} s"}

    with ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(run, chosen)
    for pool in pools.values():
        pool.shutdown()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=re.compile, default="", metavar="REGEX", help="of a case's name")
    add("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    add("--peer", nargs="+", choices=["numpy", "torch"], default=["numpy", "torch"])
    add("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    add("--seed", type=int, default=0, help="chooses the dtype and the axis for each shape")
    add("--all-forms", action="store_true", help="every dtype with every shape and axis")
    add("--backend", default="cpu")
    add("--threads", type=int, default=available_cores(), metavar="N")
    add("--cpu-time", action="store_true", help="one thread and its CPU time, for a busy machine")
    add("--over", type=float, default=0, metavar="RATIO", help="print only the slower cases")
    add("--list", action="store_true", help="print the names, and measure nothing")
    add("--output", type=Path, metavar="RESULTS.jsonl", help="add the records to this file")
    add("--report", type=Path, metavar="RESULTS.jsonl", help="measure nothing, and report on it")
    return parser


def measure(chosen: list[Case], options: argparse.Namespace) -> Iterator[dict]:
    os.environ.update(environment(1 if options.cpu_time else options.threads, None))
    firsts: list[dict] = [{}] * len(chosen)
    if not options.cpu_time:  # compiling takes longest, and can use every core
        print(f"Compiling {len(chosen)} cases", file=sys.stderr, flush=True)
        firsts = list(in_workers("prepare", chosen, (options.backend,), available_cores()))
    records = in_workers("measure", chosen, (options.backend, options.cpu_time), 1)
    for case, first, record in zip(chosen, firsts, records, strict=True):
        yield {"name": case.name} | dataclasses.asdict(case) | first | record


def main() -> None:
    options = make_parser().parse_args()
    chosen = [
        case
        for case in cases(options.sizes, None if options.all_forms else options.seed)
        if case.family in options.family and case.peer in options.peer
        if options.only.search(case.name)
    ]
    if not chosen:
        sys.exit("error: no case is among those chosen; --list alone prints them all")
    if options.list:
        print(*dict.fromkeys(case.name for case in chosen), sep="\n")
        return
    records = {}  # of two records of a case, the later one counts
    lines = options.report.read_text().splitlines() if options.report else None
    for record in measure(chosen, options) if lines is None else map(json.loads, lines):
        records[record["name"], record["size"]] = record
        if lines is None and options.output:
            with options.output.open("a") as file:
                print(json.dumps(record), file=file)
        if lines is None and summary.stands_out(record, options.over):
            print(summary.line(record), flush=True)
    print(summary.tables(list(records.values())))
    if failed := sum("failure" in record for record in records.values()):
        sys.exit(f"error: {failed} cases failed")


if __name__ == "__main__":
    main()
