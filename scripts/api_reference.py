"""Write docs/api.md from the docstrings, and add what is new in it to tests/promised.txt."""

import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import attrs
import click

from treadle.cli import main as command_line
from treadle.pipeline import _config, _hooks
from treadle.pipeline._registry import KINDS, registry

ROOT = Path(__file__).resolve().parent.parent
PAGE, PROMISED = ROOT / "docs" / "api.md", ROOT / "tests" / "promised.txt"
MARK = "<!-- scripts/api_reference.py writes the rest of this page. -->\n"

MODULES = (
    "treadle",
    *(f"treadle.{name}" for name in "array ir ops schedule pipeline runtime testing".split()),
    "treadle.testing.conformance",
    "treadle.plugins.cfamily",
    "treadle.plugins.onnx.backend",
)
# `treadle.ir` is long enough to need headings. Each takes the names of these files and folders.
TOPICS = {
    "Types and devices": "_types _scalar _traits",
    "Indices": "_indices",
    "Graphs": "_graphs _failure",
    "Kernels": "_kernels",
    "Plans": "_plan",
    "Text and the hash": "_text _fields",
}
CONVERTER_ARGUMENTS = {
    "node": ("treadle.plugins.onnx._node", "OnnxNode"),
    "call": ("treadle.plugins.torch._part", "Call"),
}
# Others get these from Treadle or subclass them, so their constructors are not promised.
NOT_CONSTRUCTED = """
    Adapter Backend BackendSuite Binder Call Composite Context Device DeviceArray Dialect Domain
    Element Export Expr Function GraphPass Hasher HostCall HostCompiler ImportedModel Importer
    Intrinsic KernelPass Launch Least Lowered LoweredKernel Model ModelInputs Node OnnxNode Opaque
    Plan PlanPass Pointer Quotient Reducer Remainder Scheduler Step Sum Trace Value
""".split()
BUILT_IN_BASES = (AssertionError, ValueError, dict)
# Members that only Treadle itself may use. They have no underscore because IR text spells them.
INTERNAL = ("Intrinsic.definition", "Intrinsic.implementation", "Intrinsic.layouts")


class Entry(NamedTuple):
    """A line of the page, and what it promises: facts that must each hold in every release."""

    line: str
    facts: tuple[str, ...] = ()


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    doc: str


def _definitions(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
    """What a module or a class defines. A string after an assignment is its docstring."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = Definition(module, node, ast.get_docstring(node) or "")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            is_doc = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            targets = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            for name in re.findall(r"[\w.]+", targets):
                found[name] = Definition(module, node, following.value.value if is_doc else "")
    return found


@functools.cache
def _source(module: str) -> list[ast.stmt]:
    return ast.parse(Path(importlib.import_module(module).__file__).read_text()).body


@functools.cache
def _defined(module: str) -> dict[str, Definition]:
    return _definitions(module, _source(module))


def _definition(module: str, name: str) -> Definition:
    """Follows imports, including the relative ones that stand for lazy names."""
    for statement in _source(module):
        for node in statement.body if isinstance(statement, ast.If) else [statement]:
            if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
                return _definition(f"treadle.{node.module}" if node.level else node.module, name)
    return _defined(module)[name]


@functools.cache
def _public_classes() -> set[type]:
    things = (getattr(m, name) for m in map(importlib.import_module, MODULES) for name in m.__all__)
    return {thing for thing in things if isinstance(thing, type)}


def _members(cls: type) -> dict[str, Definition]:
    """Those of the class and of its private bases, but for what a public base has described."""
    own, inherited = {}, set()
    described = {b for base in cls.__mro__[1:] if base in _public_classes() for b in base.__mro__}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("treadle."):
            found = _definitions(
                base.__module__, _defined(base.__module__)[base.__name__].node.body
            )
            if start := found.get("__init__"):
                assigned = _definitions(base.__module__, start.node.body).items()
                found = {k[5:]: v for k, v in assigned if k.startswith("self.")} | found
            (inherited if base in described else own).update(found)
    return {
        name: definition
        for name, definition in own.items()
        if not name.startswith(("_", "test_"))
        and name not in inherited
        and f"{cls.__name__}.{name}" not in INTERNAL
    }


def _default(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return "..." if type(value) is object or callable(value) else repr(value)


def _signature(path: str, function: object) -> tuple[str, tuple[str, ...]]:
    """Each optional keyword is a fact of its own, since that is all that a release may add."""
    spelled, fixed, optional, starred = [], [], [], False
    given = inspect.signature(function).parameters.values()
    parameters = [p for p in given if p.name != "self" and not p.name.startswith("_")]
    for p in parameters:
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        text = stars + p.name + ("" if p.default is p.empty else f"={_default(p.default)}")
        if p.kind is p.KEYWORD_ONLY:
            spelled += ["*"] * (not starred)
            (fixed if p.default is p.empty else optional).append(f"*, {text}")
        else:
            fixed.append(text)
        spelled.append(text)
        starred |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
    if unnamed := sum(p.kind is p.POSITIONAL_ONLY for p in parameters):
        spelled.insert(unnamed, "/")
        fixed.insert(unnamed, "/")
    facts = (f"{path}({', '.join(fixed)})", *(f"{path}(..., {text})" for text in optional))
    return f"({', '.join(spelled)})", facts


def _item(head: str, doc: str, depth: int = 0) -> str:
    text = f"- {head}: {' '.join(doc.split())}" if doc else f"- {head}"
    indents = {"initial_indent": "  " * depth, "subsequent_indent": "  " * (depth + 1)}
    # A line that starts with an operator or a number would be read as a list or a quotation.
    glued = re.sub(r" (?=[-+*>] |\d+\. )", "\0", text)
    lines = textwrap.fill(glued, 100, break_on_hyphens=False, break_long_words=False, **indents)
    return lines.replace("\0", " ")


def _listed(names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _needed(path: str, doc: str) -> str:
    if not doc:
        raise SystemExit(f"{path} is public, so it needs a docstring, or else an underscore")
    return doc


def _value(node: ast.stmt) -> str:
    return f" = {node.value.value!r}" if isinstance(node.value, ast.Constant) else ""


def _class(path: str, cls: type, doc: str) -> Iterator[Entry]:
    name, members = path.rpartition(".")[2], _members(cls)
    shown, facts = "", (path,)
    if not (cls.__name__ in NOT_CONSTRUCTED or issubclass(cls, enum.Enum | Exception)):
        shown, facts = _signature(path, cls)
    bases = [b.__name__ for b in cls.__bases__ if b in _public_classes() or b in BUILT_IN_BASES]
    head = f"`{name}{shown}`" + (f" ({_listed(bases)})" if bases else "")
    yield Entry(_item(head, doc), (*facts, *(f"{path} is a {base}" for base in bases)))
    parameters, plain, described = re.findall(r"\w+", shown), [], []
    fields = attrs.fields_dict(cls) if attrs.has(cls) else getattr(cls, "_fields", ())
    for member, (_, node, doc) in members.items():
        where = f"{path}.{member}"
        if inspect.isfunction(found := getattr(cls, member, None)) or inspect.ismethod(found):
            shown, facts = _signature(where, found)
            described.append(Entry(_item(f"`.{member}{shown}`", _needed(where, doc), 1), facts))
        elif doc or not (member in parameters and member in fields):
            value = "" if member in fields or isinstance(node, ast.FunctionDef) else _value(node)
            if doc:
                described.append(Entry(_item(f"`.{member}{value}`", doc, 1), (where + value,)))
            else:
                plain.append(member + value)
    if plain:
        facts = tuple(f"{path}.{member}" for member in plain)
        yield Entry(_item(_listed(f".{member}" for member in plain), "", 1), facts)
    yield from described


def _name(module: str, name: str) -> Iterator[Entry]:
    path, thing = f"{module}.{name}", getattr(importlib.import_module(module), name)
    _, node, doc = _definition(module, name)
    if isinstance(node, ast.ClassDef):
        yield from _class(path, thing, _needed(path, doc))
    else:
        is_function = isinstance(node, ast.FunctionDef)
        shown, facts = _signature(path, thing) if is_function else (_value(node), ())
        yield Entry(_item(f"`{name}{shown}`", _needed(path, doc)), facts or (path + shown,))


def _module(module: str) -> Iterator[Entry]:
    yield Entry(f"\n## `{module}`\n")
    places = {name: _definition(module, name) for name in importlib.import_module(module).__all__}
    names = sorted(places, key=lambda name: (places[name].module, places[name].node.lineno))
    if module != "treadle.ir":
        for name in names:
            yield from _name(module, name)
        return
    topic_of = {part: topic for topic, parts in TOPICS.items() for part in parts.split()}
    for topic in TOPICS:
        yield Entry(f"\n### {topic}\n")
        for name in names:
            if topic_of[places[name].module.split(".")[2]] == topic:
                yield from _name(module, name)


def _functions(kind: str, module: str, names: object) -> Iterator[Entry]:
    for name in names:
        doc = _needed(name, _definition(module, name).doc)
        yield Entry(_item(f"`{name}`", doc), (f"{kind} {name}",))


def _names(head: str, path: str, names: list[str]) -> Entry:
    return Entry(_item(head, _listed(names)), tuple(f"{path} {name}" for name in names))


def _built_in(kind: str) -> list[str]:
    """Each with its options."""
    names = []
    for entry in registry().entries[kind]:
        if entry.owner == "treadle":
            fields = attrs.fields(entry.item) if kind != "backend" else ()
            names += [entry.name, *(f"{entry.name}:{field.alias}" for field in fields)]
    return sorted(names)


def _variables() -> list[str]:
    folders = ("core", "plugins", "tools")
    sources = (file.read_text() for top in folders for file in ROOT.glob(top + "/**/*.py"))
    found = {name for text in sources for name in re.findall(r'"(TREADLE_\w+)"', text)}
    return sorted(found - {"TREADLE_API"})


def _flags(command: click.Command) -> list[str]:
    return [
        word if isinstance(parameter, click.Option) else word.upper()
        for parameter in command.params
        for word in parameter.opts
    ]


def entries() -> Iterator[Entry]:
    for module in MODULES:
        yield from _module(module)
    yield Entry("\n## What a converter gets\n")
    for argument, (module, name) in CONVERTER_ARGUMENTS.items():
        cls = getattr(importlib.import_module(module), name)
        yield from _class(f"converter.{argument}", cls, cls.__doc__)
    yield Entry("\n## Hooks\n")
    yield from _functions("hook", _hooks.__name__, KINDS.values())
    yield Entry("\n## pytest fixtures\n")
    fixtures = "treadle.testing.fixtures"
    defined = _defined(fixtures).items()
    marked = [name for name, found in defined if getattr(found.node, "decorator_list", None)]
    yield from _functions("fixture", fixtures, marked)
    seed = _item("`treadle_seed`", "Each of the first `--treadle-seeds` seeds in turn.")
    yield Entry(seed, ("fixture treadle_seed", "fixture --treadle-seeds"))
    yield Entry("\n## Commands\n")
    for name, command in command_line.commands.items():
        entry = _names(f"`treadle {name}`", f"command {name}", _flags(command))
        yield entry._replace(facts=(f"command {name}", *entry.facts))
    yield Entry("\n## Names in pipelines and the environment\n")
    yield _names("Passes, and `pass:option`", "pass", _built_in("pass"))
    yield _names("Schedulers, likewise", "scheduler", _built_in("scheduler"))
    yield _names("Backends", "backend", _built_in("backend"))
    yield _names("Pipelines", "pipeline", list(_config.BUILT_IN))
    yield _names("Keys of a pipeline", "key", list(_config._KEYS))
    yield _names("Variables", "variable", _variables())


def surface() -> tuple[str, set[str]]:
    """The page as it should be, and the facts that it states."""
    found = list(entries())
    lines = re.sub(r"\n\n\n", "\n\n", "".join(f"{entry.line}\n" for entry in found))
    return PAGE.read_text().partition(MARK)[0] + MARK + lines, {f for e in found for f in e.facts}


def main() -> None:
    page, facts = surface()
    PAGE.write_text(page)
    promised = facts.union(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(f"{fact}\n" for fact in sorted(promised)))


if __name__ == "__main__":
    main()
