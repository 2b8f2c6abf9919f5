"""The tutorial shows tested code, and that code uses only the public API."""

import ast
import importlib
import re
import textwrap

import pytest
from manual import ROOT, blocks

FILES = [
    *ROOT.glob("tools/cli/_template/*.in"),
    *ROOT.glob("examples/*/pipeline.yaml"),
    *ROOT.glob("examples/*/src/**/*.py"),
    *ROOT.glob("examples/*/tests/*.py"),
]
PUBLIC = {
    "treadle",
    *(f"treadle.{name}" for name in "array ir ops pipeline runtime schedule testing".split()),
    "treadle.plugins.cfamily",
    "treadle.testing.conformance",
}


def is_excerpt(block, text):
    """Whether the block is consecutive whole lines of the text, at any one indentation."""
    return any(f"\n{textwrap.indent(block, ' ' * n)}" in f"\n{text}" for n in (0, 4, 8))


def test_every_block_of_the_tutorial_is_in_a_tested_file():
    code = [block for language, block in blocks("tutorial.md") if language != "sh"]
    assert code
    for block in code:
        assert any(is_excerpt(block, file.read_text()) for file in FILES), block


def is_public(path):
    """Whether a dotted name is a public module, or begins with a name that one exports."""
    module = max((m for m in PUBLIC if f"{path}.".startswith(f"{m}.")), key=len, default=None)
    if module is None or any(f"{m}.".startswith(f"{path}.") for m in PUBLIC):
        return True
    return re.split(r"\W", path[len(module) + 1 :])[0] in importlib.import_module(module).__all__


def private_uses(source):
    nodes, bound, used = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            bound[alias.asname or alias.name] = path
            used.append(path)
    hidden = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            head, _, rest = ast.unparse(node).partition(".")
            used.append(f"{bound.get(head, head)}.{rest}")
            if re.match("_(?!_)", node.attr) and ast.unparse(node.value) != "self":
                hidden.append(ast.unparse(node))
    return hidden + [path for path in used if not is_public(path)]


@pytest.mark.parametrize(
    "file",
    [file for file in FILES if ".py" in file.suffixes],
    ids=lambda f: str(f.relative_to(ROOT)),
)
def test_the_examples_use_only_the_public_api(file):
    assert private_uses(file.read_text()) == []


@pytest.mark.parametrize(
    "source",
    [
        "import treadle.diagnosis",
        "from treadle.plugins import cpu",
        "from treadle.ir._graphs._graph import Graph",
        "from treadle import ops as o\no.describe",
        "import treadle\ntreadle.cli.main",
        "node._values",
    ],
)
def test_a_private_name_is_noticed(source):
    assert private_uses(source)
