"""The long mode. In `tests`, run `python -m differential JOURNAL`; run it again to go on."""

import argparse
import collections
import faulthandler
import gc
import hashlib
import json
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np

from differential.compare import TARGETS, faults
from differential.generate import cases, numbered, shrunk

ROUND = 48  # programs between two lines of the journal
BATCH = 12  # programs in one compile
INTERPRETED, INTERPRETED_SORT = 3000, 130  # elements of an array
WEIGHTS = {"cpu": 6, "cuda-emu": 3, "opencl": 3, "reference:kernels+gpu-schedules": 2}


def cpu_time():
    return time.process_time() + sum(os.times()[2:4])  # with that of compilers


def is_quick_to_interpret(case):
    """A long loop can take minutes, and a sort has many."""
    sorts = re.search("sort|median|partition|quantile|percentile", repr(case.program))
    largest = max(np.size(value) for value, _ in case.values.values())
    return largest <= (INTERPRETED_SORT if sorts else INTERPRETED)


def batches(numbers):
    return [numbers[start : start + BATCH] for start in range(0, len(numbers), BATCH)]


class Tally:
    """The sum of a journal's lines."""

    def __init__(self, path):
        self.path, self.next, self.seen, self.faults = path, 0, set(), []
        self.counts = collections.defaultdict(collections.Counter)
        for line in path.read_text().splitlines(keepends=True) if path.exists() else ():
            if line.endswith("}\n"):  # a kill may cut one short
                self._take(json.loads(line))

    def _take(self, entry):
        self.next = max(self.next, entry["next"])
        self.seen.update(entry["digests"])
        self.faults += entry["faults"]
        for name, counts in entry["counts"].items():
            self.counts[name].update(counts)

    def add(self, entry):
        self._take(entry)
        with self.path.open("a") as file:
            file.write(f"\n{json.dumps(entry)}\n")

    def __str__(self):
        programs, seconds, elements = (self.counts[n] for n in ("programs", "seconds", "elements"))
        lines = [f"{t:32}{programs[t]:7} programs{seconds[t]:7.0f} s" for t in TARGETS]
        shares = (f"{n / max(elements.total(), 1):.1%} {name}" for name, n in elements.items())
        lines.append(f"elements checked: {', '.join(shares)}")
        return "\n".join([*lines, f"{programs['refused']} refused, {len(self.faults)} faults"])


def sharpness(case):
    """How tightly the oracle holds the outputs of a case, as shares of one."""
    counts = collections.Counter()
    for value, slack in (case.values[k] for k in case.program.outputs):
        slack = np.zeros(value.shape) if slack is None else slack
        counts["exactly"] += int(np.sum(slack == 0))
        counts["within a bound"] += int(np.sum((slack > 0) & np.isfinite(slack)))
        counts["not at all"] += int(np.sum(np.isinf(slack)))
    return counts


def play_round(tally, targets, share):
    """Check new programs on `reference`, and deal some out to the targets that are owed time."""
    entry = {"next": tally.next + ROUND, "digests": [], "faults": []}
    entry["counts"] = counts = collections.defaultdict(collections.Counter)

    def check(numbers, target):
        """A program that fails or is refused goes no further."""
        print(target, numbers, end="\r", flush=True)  # in case of a crash
        since, batch = cpu_time(), {n: drawn[n] for n in numbers}
        found = faults(list(batch.values()), target)
        counts["seconds"][target] += cpu_time() - since
        refused = sum(fault.is_refusal for fault in found)
        counts["programs"].update({target: len(batch) - refused, "refused": refused})
        for fault in found:
            lines = fault.programs[0].lines.items()
            number = next(n for n, case in batch.items() if lines <= case.program.lines.items())
            drawn.pop(number, None)
            if not fault.is_refusal:
                entry["faults"].append([target, number, fault.message, repr(fault.programs)])
                print("\nFAULT", *entry["faults"][-1], sep="  ", flush=True)

    drawn, since = {}, cpu_time()
    for number, case in numbered(cases(), range(tally.next, entry["next"])):
        digest = hashlib.sha256(repr(case.program).encode()).hexdigest()[:12]
        if digest not in tally.seen and digest not in entry["digests"]:
            entry["digests"].append(digest)
            counts["elements"].update(sharpness(case))
            drawn[number] = case
    counts["seconds"]["reference"] += cpu_time() - since
    # One dynamic program would have a whole batch traced again.
    alone = [[n] for n, case in drawn.items() if case.program.dynamic]
    for numbers in *alone, *batches([n for n in drawn if [n] not in alone]):
        check(numbers, "reference")

    for numbers in batches(list(drawn)) if targets else ():
        spent = tally.counts["seconds"] + counts["seconds"]
        if spent.total() - spent["reference"] > share * spent.total():
            break
        target = min(targets, key=lambda target: spent[target] / WEIGHTS.get(target, 1))
        if target.startswith("reference:kernels"):
            numbers = [n for n in numbers if is_quick_to_interpret(drawn[n])]
        check(numbers, target)
    tally.add(entry)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="differential", description=__doc__)
    parser.add_argument("journal", type=Path, nargs="?")
    parser.add_argument("--count", type=int, default=20_000, help="programs in all")
    parser.add_argument("--minutes", type=float, default=np.inf, help="stop sooner, by the clock")
    parser.add_argument("--start", type=int, default=0, help="skip the programs before this one")
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=TARGETS[1:])
    parser.add_argument("--share", type=float, default=0.8, help="of CPU time, for those targets")
    parser.add_argument("--shrink", type=int, help="print a simpler form of this failing program")
    options = parser.parse_args(arguments)
    if options.shrink is not None:
        for target in options.targets or TARGETS[:1]:
            case = shrunk(cases(), options.shrink, lambda c, t=target: faults([c], t), 500)
            print(target, faults([case], target) if case else "passes")
        return 0
    if options.journal is None:
        parser.error("name a journal, or a program to shrink")
    tally, end = Tally(options.journal), time.monotonic() + 60 * options.minutes
    tally.next = max(tally.next, options.start)
    while tally.counts["programs"]["reference"] < options.count and time.monotonic() < end:
        play_round(tally, options.targets, options.share)
    print(f"\n{tally}")
    return int(bool(tally.faults))


if __name__ == "__main__":
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(50_000)  # IR has no cycles, so collecting often only costs time
    with tempfile.TemporaryDirectory(prefix="treadle-differential-") as folder:
        os.environ.update(TREADLE_CACHE_DIR=folder, POCL_CACHE_DIR=folder, TREADLE_TUNING="none")
        raise SystemExit(main())
