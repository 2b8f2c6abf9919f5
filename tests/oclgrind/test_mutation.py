"""Delete each barrier of the corpus in turn, and compare the checker with two judges."""

import collections
import contextlib
import itertools
from unittest import mock

import attrs
import numpy as np
import pytest
from by_hand import Written
from corpus import programs
from judge import OCLGRIND, OclgrindError, judged
from targets import Target, listed

import treadle
from treadle.ir import Barrier, Shuffle, map_statements, map_values
from treadle.pipeline import KernelPass
from treadle.pipeline._races._checker import find_race
from treadle.runtime._selection import select_device

pytestmark = [pytest.mark.backend("oclgrind"), pytest.mark.slow]

EMULATORS = ("cuda-emu", "cuda-emu:reverse")
COLUMNS = ("barriers", "oclgrind", "emulator", "harmful", "refused", "missed", "needless")


@attrs.frozen(eq=False)
class Delete(KernelPass):
    """Delete the barrier with this number, counting through all kernels of a program."""

    name = "delete-a-barrier"
    number: int | None
    counter: object = attrs.field(factory=itertools.count)

    def run(self, kernel, context):
        def keep(s):
            return () if isinstance(s, Barrier) and next(self.counter) == self.number else (s,)

        return attrs.evolve(kernel, body=map_statements(kernel.body, keep))


@attrs.frozen
class DropShuffles(KernelPass):
    """Oclgrind has none. They touch no memory, so the races stay as they were."""

    name = "drop-shuffles"

    def run(self, kernel, context):
        def drop(statement):
            return [map_values(statement, lambda e: e.value if isinstance(e, Shuffle) else e)]

        return attrs.evolve(kernel, body=map_statements(kernel.body, drop))


@attrs.frozen
class Mutant:
    function: object
    arguments: list
    write: object
    number: int | None

    @contextlib.contextmanager
    def compiled(self, backend):
        """The function, its deleting pass, and the checker's verdicts, which stop nothing."""
        deletion, races = Delete(self.number), []
        passes = [deletion, *[DropShuffles()] * (backend == OCLGRIND.backend)]
        pipeline = {"insert": [{"pass": each, "after": "barriers"} for each in passes]}
        if self.write:
            pipeline["schedulers"] = [Written(self.write)]
        options = Target(backend, "gpu-schedules").options(**pipeline)
        with mock.patch("treadle.pipeline._runner.find_race", lambda k: races.append(find_race(k))):
            yield treadle.jit(self.function, **options), deletion, races

    def emulate(self, backend):
        """The results, how many barriers there were, and whether the checker refuses."""
        with self.compiled(backend) as (function, deletion, races):
            return listed(function(*self.arguments)), next(deletion.counter), any(races)

    def oclgrind_report(self, barriers):
        with self.compiled(OCLGRIND.backend) as (function, deletion, _):
            try:
                with judged():
                    function(*self.arguments)
                report = ""
            except OclgrindError as error:
                report = str(error)
        assert next(deletion.counter) == barriers, "the judges must see the same kernels"
        return report


def mutate(function, arguments, write):
    whole = Mutant(function, arguments, write, None)
    expected = {}
    for backend in EMULATORS:
        with whole.compiled(backend) as (compiled, _, _):
            Target(backend).check(function, *arguments, compiled=compiled)
        expected[backend], barriers, refused = whole.emulate(backend)
        assert not refused
    assert not whole.oclgrind_report(barriers)
    counts = collections.Counter(barriers=barriers)
    for number in range(barriers):
        mutant, wrong = attrs.evolve(whole, number=number), False
        for backend in EMULATORS:
            results, _, refused = mutant.emulate(backend)
            # Atomic sums may come in another order, which is no harm.
            pairs = zip(results, expected[backend], strict=True)
            wrong |= not all(np.allclose(*pair, rtol=2e-5, atol=2e-5) for pair in pairs)
        report = mutant.oclgrind_report(barriers)
        assert not report or "data race" in report, report
        harmful = wrong or bool(report)
        counts.update(oclgrind=bool(report), emulator=wrong, harmful=harmful, refused=refused)
        counts.update(missed=harmful and not refused, needless=not harmful)
    return counts


@pytest.mark.parametrize("shuffles", [True, False], ids=["shuffles", "no-shuffles"])
def test_the_checker_refuses_every_harmful_deletion(shuffles, monkeypatch):
    traits = attrs.evolve(select_device(OCLGRIND.backend).traits, shuffles=shuffles)
    for backend in (OCLGRIND.backend, EMULATORS[0]):
        monkeypatch.setattr(type(select_device(backend)), "traits", property(lambda _: traits))
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # or each C++ compiler would load Oclgrind
    table = {name: mutate(*program) for name, *program in programs()}
    table["all"] = total = sum(table.values(), collections.Counter())
    print(" " * 36, *COLUMNS)
    for name, counts in table.items():
        print(f"{name:36}", *(f"{counts[column]:{len(column)}d}" for column in COLUMNS))
    assert total["missed"] == 0
    assert total["needless"] <= total["barriers"] / 10
    assert min(total["oclgrind"], total["emulator"]) > total["barriers"] / 2
