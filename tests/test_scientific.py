"""The NumPy programs of the benchmark compile unchanged, and agree with NumPy at the small size."""

import sys
from pathlib import Path

import numpy as np
import pytest

import treadle

with pytest.MonkeyPatch.context() as patch:  # its modules have common names
    patch.setattr(sys, "path", [str(Path(__file__).parent.parent / "benchmarks"), *sys.path])
    from engines import to_host
    from scientific import PROGRAMS, agreement, program_feeds


def cases():
    """Every program on `cpu`, a third on `opencl`, and another third on `cuda-emu`."""
    for number, name in enumerate(sorted(PROGRAMS)):
        yield pytest.param(name, "cpu", marks=pytest.mark.slow)
        for third, (backend, needs) in enumerate([("opencl", "opencl"), ("cuda-emu", "cuda")]):
            when = pytest.mark.slow if number % 3 == third else pytest.mark.long
            yield pytest.param(name, backend, marks=[when, pytest.mark.backend(needs)])


def outputs(function, name):
    """The results, and then every array that was passed."""
    arguments = PROGRAMS[name].arguments("small")
    return to_host([function(*arguments), [x for x in arguments if isinstance(x, np.ndarray)]])


@pytest.mark.parametrize(("name", "backend"), list(cases()))
def test_a_program_gives_numpys_results_and_writes(name, backend):
    function = PROGRAMS[name].function
    agreement(outputs(treadle.jit(function, backend=backend), name), outputs(function, name))


def test_the_benchmark_knows_which_arguments_to_restore():
    for name, program in PROGRAMS.items():
        before, after = program_feeds(name, "small"), program_feeds(name, "small")
        program.function(**after)
        changed = [key for key in before if not np.array_equal(before[key], after[key])]
        assert changed == [*program.writes], name
