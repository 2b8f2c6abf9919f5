"""Oclgrind reports nothing on generated kernels, and a report does fail a test."""

import pytest
from by_hand import Written
from corpus import mirrored, programs, reverse_each_row
from judge import OCLGRIND, OclgrindError, judged
from targets import normal

import treadle

pytestmark = [pytest.mark.backend("oclgrind"), pytest.mark.slow]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [pytest.param(f, given, id=name) for name, f, given, write in programs() if not write],
)
def test_kernels_for_symbolic_sizes_are_clean(function, arguments):
    """The mutation test runs those for fixed sizes."""
    OCLGRIND.check(function, *arguments, compiled=OCLGRIND.jit(function, dynamic=True))


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr("treadle.pipeline._runner.find_race", lambda kernel: None)
    options = OCLGRIND.options(schedulers=[Written(reverse_each_row)], remove=["barriers"])
    return lambda: treadle.jit(mirrored, **options)(normal(2, 64))


def test_a_planted_race_is_reported(planted):
    with pytest.raises(OclgrindError, match="data race at local memory"), judged():
        planted()


@pytest.mark.xfail(raises=OclgrindError, strict=True, reason="the race is planted")
def test_a_report_fails_a_test_that_does_not_look_for_it(planted):
    planted()
