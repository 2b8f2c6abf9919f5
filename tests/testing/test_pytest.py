"""What the author of a plugin writes, in a pytest run of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
from treadle.testing import verify
from treadle.testing.conformance import BackendSuite

class TestRight(BackendSuite):
    backend = "cpu"

class TestUnbarred(BackendSuite):
    backend = "unbarred"

class TestLabelled(BackendSuite):
    backend = "labelled"

def test_samples(graph_sample, kernel_sample, treadle_cache):
    for sample in (graph_sample, kernel_sample):
        verify(sample.graph, sample.inputs, sizes=sample.sizes)
    assert any(treadle_cache.iterdir())
"""


@pytest.mark.slow
def test_the_fixtures_work_and_the_suite_fails_faulty_backends(site, tmp_path):
    site("stranger", (Path(__file__).parents[1] / "diagnosis/faulty.py").read_text())
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["treadle.testing.fixtures"]')
    (tmp_path / "test_mine.py").write_text(TESTS)
    chosen = "test_samples or structure_alone or atomic_adds or (random_kernels and Unbarred)"
    command = [sys.executable, "-m", "pytest", "-rA", "--treadle-seeds=2", "-k", chosen]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    failed = re.findall(r"^FAILED test_mine.py::Test(\w+)::test_([a-z]+)", output, re.M)
    assert sorted(failed) == [
        ("Labelled", "barriers"),
        ("Labelled", "source"),
        ("Unbarred", "barriers"),
        ("Unbarred", "random"),
    ], output
    assert "4 failed, 5 passed" in output
    assert "backend 'unbarred' from stranger is at fault" in output
