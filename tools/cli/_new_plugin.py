"""`treadle new-plugin`: write a package that holds a working pass, a pipeline and tests.

The template is a valid plugin named `my-pass`. Its distribution and module get a `treadle` prefix,
so that a pass may be called `class`, `3d` or `numpy` and installing it replaces nothing.
"""

import importlib.metadata
import importlib.resources
import importlib.util
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import click

from treadle import InputError
from treadle.cli._inventory import json_flag
from treadle.pipeline._registry import registry

_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,62}[A-Za-z0-9])?")
_FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "pipeline.yaml": "pipeline.yaml.in",
    "src/treadle_my_pass/__init__.py": "plugin.py.in",
    "tests/test_treadle_my_pass.py": "test_plugin.py.in",
}


def _spellings(name: str) -> dict[str, str]:
    """What stands for each of the template's names."""
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a plugin. Use up to 64 ASCII letters, digits, '-', '_' and '.',"
            " with a letter or a digit at each end."
        )
    words = re.findall("[a-z0-9]+", name.lower())
    if words == ["treadle"]:
        raise InputError(f"{name!r} is Treadle's own name. Choose another.")
    if words[0] == "treadle":
        del words[0]
    cls = "".join(map(str.capitalize, words)).removesuffix("Pass") + "Pass"
    return {
        "treadle-my-pass": "-".join(["treadle", *words]),
        "treadle_my_pass": "_".join(["treadle", *words]),
        "my-pass": name,
        "MyPass": cls if cls.isidentifier() and cls != "GraphPass" else "MyPass",
    }


def _refuse_clashes(name: str, distribution: str, module: str) -> None:
    for kind in ("pass", "scheduler"):  # a pipeline's options go by the name alone
        for entry in registry().entries[kind]:
            if entry.name == name:
                raise InputError(
                    f"{entry.owner} already has a {kind} named {name!r}. Choose another name."
                )
    if any(importlib.metadata.distributions(name=distribution)):
        raise InputError(
            f"its distribution would replace the installed {distribution!r}. Choose another name."
        )
    if importlib.util.find_spec(module):
        raise InputError(
            f"its module would clash with the importable {module!r}. Choose another name."
        )


def _write(folder: Path, files: dict[str, str]) -> None:
    """All of the files in a new folder, or none."""
    try:
        folder.mkdir()
        try:
            for path, text in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    except FileExistsError:
        raise InputError(f"./{folder} already exists. Move it, or choose another name.") from None
    except OSError as error:
        raise InputError(f"cannot write ./{folder}: {error.strerror}") from None


@click.command("new-plugin")
@click.argument("name")
@json_flag
def new_plugin(name: str, as_json: bool) -> None:
    """Write a package in ./NAME with a pass called NAME, a pipeline and tests."""
    spellings = _spellings(name)
    _refuse_clashes(name, spellings["treadle-my-pass"], spellings["treadle_my_pass"])

    def renamed(text: str) -> str:
        return re.sub("|".join(spellings), lambda found: spellings[found[0]], text)

    template = importlib.resources.files("treadle.cli") / "_template"
    files = {
        renamed(path): renamed((template / source).read_text(encoding="utf-8"))
        for path, source in _FILES.items()
    }
    _write(Path(name), files)
    paths = [f"{name}/{path}" for path in files]
    # The plugin must go where this Treadle is, even if that environment is not activated.
    python = "python" if shutil.which("python") == sys.executable else shlex.quote(sys.executable)
    commands = [f"{python} -m pip install -e './{name}[test]'", f"{python} -m pytest {name}"]
    if as_json:
        click.echo(json.dumps({"files": paths, "next": commands}))
        return
    click.echo("\n  ".join(["Wrote", *paths]))
    click.echo("\n  ".join(["Install it and run its tests:", *commands]))
    click.echo(
        "Then try it on a model of yours, with a --shape for each input:\n"
        f"  {python} -m treadle verify model.onnx --shape INPUT=1,128"
        f" --pipeline {name}/pipeline.yaml"
    )
