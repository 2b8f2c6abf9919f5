"""What is public is in the API reference, and what has been promised still holds."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROMISED = set((ROOT / "tests/promised.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        return importlib.import_module("api_reference")


def test_nothing_promised_has_gone_and_all_that_is_new_is_documented(reference):
    page, facts = reference.surface()
    assert sorted(PROMISED - facts) == [], "these are promised, and have gone or changed"
    advice = "run scripts/api_reference.py, unless what is new should be private"
    assert sorted(facts - PROMISED) == [], advice
    assert reference.PAGE.read_text().splitlines() == page.splitlines(), advice


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda a, b=1, *, new=3, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, renamed=1, *, c=2: 0, False),
        (lambda a, b=1, new=3, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
    ],
)
def test_a_signature_may_gain_only_an_optional_keyword(reference, later, is_kept):
    promised = reference._signature_facts("f", lambda a, b=1, *, c=2: 0)
    assert ({*promised} <= {*reference._signature_facts("f", later)}) is is_kept


def test_the_page_shows_types_in_public_terms(reference):
    page = " ".join(reference.PAGE.read_text().split())
    assert "`ceil_div(index: Index, divisor: " in page
    assert "`Shape = tuple[Index, ...]`" in page
    assert "`Gather(table: Value, indices: Value, axis: int, *, place: str" in page
    assert "`.optional_inputs: " in page
    assert re.search(r"`load\([^`]* pipeline: str \| [^`]*Mapping[^`]* -> Model`", page)


def test_a_name_from_a_new_file_of_the_ir_gets_a_heading(reference):
    new = reference.Definition("treadle.ir._new_folder._new_file", None, "")
    assert reference._topic(new) == reference.OTHER_TOPIC


def test_a_public_package_holds_only_what_it_exports(reference):
    """It exports what its `__all__` spells out, and what it imports as `name as name`."""
    for module in map(importlib.import_module, reference.MODULES):
        if hasattr(module, "__path__"):
            source = inspect.getsource(module)
            held = {k for k, v in inspect.getmembers(module) if not inspect.ismodule(v)}
            held = {name for name in held if not name.startswith("_")}
            assert held == set(module.__all__)
            assert {
                name for name in held if not re.search(rf'"{name}"| as {name}\b', source)
            } == set()


def test_nothing_private_can_be_imported_without_an_underscore(reference):
    """But for a plugin's hooks, and for what `pyproject.toml` and pytest must find."""
    modules = map(importlib.import_module, reference.MODULES)
    public = {id(getattr(module, name)) for module in modules for name in module.__all__}
    leaked = set()
    for top, package in (("core", "treadle"), ("plugins", "treadle.plugins"), ("tools", "treadle")):
        for file in (ROOT / top).glob("**/*.py"):
            parts = file.relative_to(ROOT / top).with_suffix("").parts
            path = ".".join([package, *parts]).removesuffix(".__init__")
            if "._" not in path and path != "treadle.testing.fixtures":
                leaked |= {
                    f"{path}.{name}"
                    for name, thing in vars(importlib.import_module(path)).items()
                    if getattr(thing, "__module__", "").startswith("treadle")
                    and id(thing) not in public
                    and not name.startswith(("_", "treadle_"))
                }
    assert leaked <= {"treadle.cli.main"}


def test_the_manual_names_only_what_is_public(reference):
    names = {re.match(r"[\w.]+", fact)[0] for fact in PROMISED}
    names |= {*reference.MODULES, "treadle.plugins", "treadle.testing.fixtures"}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text()
        used = set(re.findall(r"(?<![\w.-])treadle(?:\.\w+)+", text))
        for module, listed in re.findall(r"^from (treadle\S*) import (.*)", text, re.M):
            used = used - {module} | {f"{module}.{name}" for name in listed.split(", ")}
        assert used - names == set(), page
