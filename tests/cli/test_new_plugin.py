"""`treadle new-plugin`. `tox -e examples` installs what it writes, and runs those tests."""

import json
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

import treadle
from treadle.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_plugin(*arguments):
    return CliRunner().invoke(main, ["new-plugin", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("fold-signs", "treadle_fold_signs"),
        ("Acme.fold__v2", "treadle_acme_fold_v2"),
        ("3d", "treadle_3d"),
        ("1.5", "treadle_1_5"),
        ("class", "treadle_class"),
        ("true", "treadle_true"),
        ("numpy", "treadle_numpy"),
        ("graph", "treadle_graph"),
        ("treadle-x", "treadle_x"),
        ("my-pass-my-pass", "treadle_my_pass_my_pass"),
    ],
)
def test_the_pass_works_under_the_given_name(name, module):
    written = json.loads(new_plugin("--json", name).stdout)["files"]
    assert sorted(written) == sorted(str(p) for p in Path().rglob("*") if p.is_file())
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["name"] == module.replace("_", "-")
    assert project["entry-points"]["treadle"] == {name: module}
    (cls,) = runpy.run_path(f"{name}/src/{module}/__init__.py")["treadle_passes"]()
    test = Path(name, f"tests/test_{module}.py").read_text()
    assert f"from {module} import {cls.__name__}\n" in test
    (insert,) = YAML(typ="safe").load(Path(name, "pipeline.yaml"))["insert"]
    assert insert["pass"] == cls.name == name
    pipeline = {"insert": [{"pass": cls(**insert["options"]), "after": insert["after"]}]}
    twice = treadle.jit(lambda x: np.negative(-x), backend="reference", pipeline=pipeline)
    assert not twice.lower(np.ones(3)).graph.nodes


def test_it_prints_the_next_commands():
    output = new_plugin("fold-signs").stdout
    assert " -m pip install -e './fold-signs[test]'\n" in output
    assert " -m pytest fold-signs\n" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "cannot name a plugin") for name in ("", "..", "a/b", "a b", "é", "a-", "a\n")),
        ("a" * 65, "up to 64"),
        ("treadle", "Treadle's own name"),
        ("simplify", "treadle already has a pass named 'simplify'"),
        ("matmul", "treadle already has a scheduler named 'matmul'"),
        ("module", "the importable 'treadle_module'"),
        ("dist", "the installed 'treadle-dist'"),
    ],
)
def test_a_bad_name_is_refused(name, message, tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "treadle_module.py").touch()
    (site / "treadle_dist-1.dist-info").mkdir()
    (site / "treadle_dist-1.dist-info/METADATA").write_text("Name: treadle-dist\nVersion: 1\n")
    monkeypatch.syspath_prepend(site)
    result = new_plugin(name)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not any(Path().iterdir())


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("absent")])
def test_nothing_is_overwritten(make):
    make(Path("taken"))
    assert "./taken already exists" in new_plugin("taken").stderr
    assert [path.name for path in Path().iterdir()] == ["taken"]
    assert not Path("taken", "pyproject.toml").exists()


def test_a_failed_write_leaves_nothing(monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    assert "cannot write ./late: No space left" in new_plugin("late").stderr
    assert not any(Path().iterdir())
