"""Build a wheel, install it alone, and use it from outside the checkout. Run by `tox -e wheel`."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_and_only_under_treadle(wheel):
    packages = {"core": "treadle", "plugins": "treadle/plugins", "tools": "treadle"}
    expected = {
        f"{package}/{file.relative_to(ROOT / folder).as_posix()}"
        for folder, package in packages.items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == expected


def test_the_installed_command_runs_a_function(wheel, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", wheel], check=True)
    (tmp_path / "f.py").write_text("def f(x):\n    return (x * 0 + 2).sum(1)\n")
    command = [tmp_path / "env/bin/treadle", "run", "f.py:f", "--shape", "x=3,50"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env={"PATH": "/usr/bin:/bin", "HOME": tmp_path}, text=True
    )
    assert output == "output: float32(3,)  min 100  mean 100  max 100\n"
