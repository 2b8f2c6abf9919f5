"""`scripts/gpu.sh` goes on to its last stage whatever the machine lacks, and keeps what it has."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(TESTS.parent / "scripts")
    module = importlib.import_module("gpu")
    monkeypatch.setattr(module.offline, "install", lambda wheels, site: None)
    for name in ("PYTHONPATH", "PYTHONUNBUFFERED", "TMPDIR"):  # so that they are put back
        monkeypatch.setenv(name, os.environ.get(name, ""))
    monkeypatch.setitem(module.STAGES, "models", lambda stage: module.PASSED)
    return module


def run(script, monkeypatch, output, *arguments):
    """The exit status, and the verdict on each stage."""
    monkeypatch.setattr(sys, "argv", ["gpu.py", str(output), *arguments])
    with pytest.raises(SystemExit) as ended:
        script.main()
    lines = (output / "summary.txt").read_text().splitlines()
    return ended.value.code, {line.split()[0]: line.partition("GPU  ")[2] for line in lines}


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_keeps_its_output(script, monkeypatch, tmp_path):
    stubborn = "trap '' INT; echo half of the work; sleep 1000"
    monkeypatch.setitem(script.STAGES, "tests", lambda stage: stage.run("sh", "-c", stubborn))
    monkeypatch.setattr(script, "GRACE_SECONDS", 5)
    status, verdicts = run(script, monkeypatch, tmp_path, "models", "tests", "--seconds", "7")
    assert status == 1
    assert list(verdicts) == ["tests", "models"]
    assert verdicts["tests"].startswith("OUT OF TIME")
    assert "\nhalf of the work\n" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("installed", [False, True])
def test_an_unsupported_racecheck_does_not_end_the_run(script, monkeypatch, tmp_path, installed):
    if installed:
        sanitizer = tmp_path / "compute-sanitizer"
        sanitizer.write_text("#!/bin/sh\necho Device not supported\nexit 1\n")
        sanitizer.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    status, verdicts = run(script, monkeypatch, tmp_path / "results", "racecheck", "models")
    assert status == 0
    assert verdicts["racecheck"].startswith("NOT SUPPORTED")
    assert verdicts["models"] == "passed"
    assert ("Device not supported" in (tmp_path / "results/log.txt").read_text()) == installed


def test_a_failed_smoke_test_ends_a_run_of_all_stages(script, monkeypatch, tmp_path):
    monkeypatch.setitem(script.STAGES, "smoke", lambda stage: script.FAILED)
    assert run(script, monkeypatch, tmp_path, "--seconds", "60") == (1, {"smoke": "FAILED"})


@pytest.mark.slow
def test_only_tests_that_lack_an_optional_package_are_skipped(tmp_path):
    (tmp_path / "conftest.py").write_text("import sys\nsys.modules['pandas'] = None\n")
    (tmp_path / "test_top.py").write_text("import pandas\n")
    (tmp_path / "test_inside.py").write_text(
        "def test_optional():\n    import pandas\ndef test_misspelt():\n    import pandsa\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "missing_modules"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
    )
    assert "1 failed, 2 skipped" in done.stdout
