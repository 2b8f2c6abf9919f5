"""A plugin adds a command, and cannot harm the built-in ones."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from treadle.cli import main

PLUGIN = '''
import treadle
from treadle.pipeline import hook

TREADLE_API = 1

@hook
def treadle_commands():
    import click

    @click.command("greet")
    @click.argument("whom")
    def greet(whom):
        """Say hello."""
        if whom == "nobody":
            raise treadle.InputError("name somebody")
        click.echo(f"hello {whom} from {__name__}")

    return [greet]
'''


def treadle(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_a_command_runs_and_is_listed(site):
    site("stranger", PLUGIN)
    assert treadle("greet you").stdout == "hello you from stranger\n"
    for listing in ("--help", "plugins"):
        (line,) = (line for line in treadle(listing).stdout.splitlines() if "greet" in line)
        assert line.endswith("Say hello.")
    listed = json.loads(treadle("plugins --json").stdout)["command"]
    assert listed == [{"name": "greet", "owner": "stranger", "summary": "Say hello."}]
    failed = treadle("greet nobody")
    assert (failed.exit_code, failed.stderr) == (1, "error: name somebody\n")


def test_a_built_in_command_keeps_its_name(site):
    site("stranger", PLUGIN.replace('"greet"', '"cache"'))
    assert "entries" in treadle("cache").stdout
    assert treadle("stranger/cache you").stdout == "hello you from stranger\n"
    assert "stranger/cache" in treadle("--help").stdout
    assert "stranger/cache" in treadle("plugins").stdout


def test_a_name_that_two_plugins_use_must_be_qualified(site):
    site("one", PLUGIN), site("two", PLUGIN)
    assert "Write 'one/greet' or 'two/greet'" in treadle("greet you").stderr
    assert treadle("two/greet you").stdout == "hello you from two\n"
    assert "one/greet" in treadle("--help").stdout


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import click", "import absent_module", "absent_module"),
        ("import click", "raise SystemExit(3)", "SystemExit: 3"),
        ("TREADLE_API = 1", "import absent_module", "absent_module"),
        ("return [greet]", "return greet", "treadle_commands must return a list"),
        ("[greet]", "[greet, greet]", "more than one command named 'greet'"),
        ('@click.command("greet")', "", "@click.command()"),
        ('"greet"', '"a/b"', "cannot be named 'a/b'"),
        ("@hook", "", "treadle_commands lacks the decorator"),
    ],
)
def test_a_broken_plugin_is_reported_and_harms_no_other_command(site, old, new, cause):
    site("broken", PLUGIN.replace(old, new))
    site("sound", PLUGIN.replace('"greet"', '"welcome"'))
    assert "welcome" in treadle("--help").stdout
    assert "entries" in treadle("cache").stdout
    assert treadle("welcome you").stdout == "hello you from sound\n"
    assert cause in json.loads(treadle("plugins --json").stdout)["broken"]["broken/plugin"]
    missing = treadle("greet you")
    assert missing.exit_code == 2
    assert cause in missing.stderr


def test_a_compile_does_not_import_click(site):
    site("stranger", PLUGIN)
    code = """
import sys, numpy, treadle
treadle.jit(numpy.negative, backend="reference")(numpy.ones(2))
print("stranger" in sys.modules, "click" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
