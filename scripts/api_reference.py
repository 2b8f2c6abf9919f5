"""Write docs/api.md from the source, and add what is new in it to tests/promised.txt."""

import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import attrs
import click
from api_source import Definition, alias_of, defined_in, definitions, find, spell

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
    "treadle.plugins.onnx.converters",
)
# `treadle.ir` is long enough to need headings. Each takes the names of these files and folders,
# and a name from any other goes under OTHER_TOPIC.
TOPICS = {
    "Types and devices": "_types _scalar _traits",
    "Indices": "_indices",
    "Graphs": "_graphs _failure",
    "Kernels": "_kernels",
    "Plans": "_plan",
    "Text and the hash": "_text _fields",
}
OTHER_TOPIC = "Other names"
CONVERTER_ARGUMENTS = {
    "node": ("treadle.plugins.onnx._node", "OnnxNode"),
    "call": ("treadle.plugins.torch._steps", "Call"),
}
# Others get these from Treadle or subclass them, so their constructors are not promised.
NOT_CONSTRUCTED = """
    Adapter Backend BackendSuite Binder Call Composite Context Device DeviceArray Dialect Domain
    Element Export Expr Function GraphPass Hasher HostCall HostCompiler ImportedModel Importer
    Intrinsic KernelPass Launch Least Lowered LoweredKernel Model ModelInputs Node OnnxNode Opaque
    Plan PlanPass Pointer Quotient Reducer Remainder Scheduler Step Sum Symbolic Trace Value
    CompiledGraph ShapePattern
""".split()
BUILT_IN_BASES = (AssertionError, ValueError, dict)
# Members that only Treadle itself may use. They have no underscore because IR text spells them.
INTERNAL = ("Intrinsic.definition", "Intrinsic.implementation", "Intrinsic.layouts")


class Entry(NamedTuple):
    """A line of the page, and what it promises: facts that must each hold in every release."""

    line: str
    facts: tuple[str, ...] = ()


@functools.cache
def _public_definitions() -> set[Definition]:
    return {find(m, name) for m in MODULES for name in importlib.import_module(m).__all__}


@functools.cache
def _public_classes() -> set[type]:
    things = (getattr(m, name) for m in map(importlib.import_module, MODULES) for name in m.__all__)
    return {thing for thing in things if isinstance(thing, type)}


def _declared(cls: type) -> dict[str, Definition]:
    """What the body of one class defines, and the attributes that its `__init__` assigns."""
    found = definitions(cls.__module__, defined_in(cls.__module__)[cls.__name__].node.body)
    if "__init__" not in found:
        return found
    assigned = definitions(cls.__module__, found["__init__"].node.body).items()
    return {k.removeprefix("self."): v for k, v in assigned if k.startswith("self.")} | found


def _own_bases(cls: type) -> list[type]:
    """The class and those of its bases that Treadle defines, the most general first."""
    return [base for base in reversed(cls.__mro__) if base.__module__.startswith("treadle.")]


def _members(cls: type) -> dict[str, Definition]:
    """Those of the class and of its private bases, but for what a public base has described."""
    own, inherited = {}, set()
    described = {b for base in cls.__mro__[1:] if base in _public_classes() for b in base.__mro__}
    for base in _own_bases(cls):
        (inherited if base in described else own).update(_declared(base))
    return {
        name: definition
        for name, definition in own.items()
        if not name.startswith(("_", "test_"))
        and name not in inherited
        and f"{cls.__name__}.{name}" not in INTERNAL
    }


def _type(definition: Definition) -> str:
    """The type of a variable, or of the result of a function or a property; "" if none is given."""
    module, node, _ = definition
    if not isinstance(node, ast.FunctionDef):
        return spell(module, getattr(node, "annotation", None), _public_definitions())
    result = spell(module, node.returns, _public_definitions())
    if any("contextmanager" in ast.unparse(decorator) for decorator in node.decorator_list):
        return re.sub(r"^\w+", "AbstractContextManager", result)
    return result


def _parameter_types(function: Definition) -> dict[str, str]:
    return {
        node.arg: spell(function.module, node.annotation, _public_definitions())
        for node in ast.walk(function.node.args)
        if isinstance(node, ast.arg)
    }


def _attribute_types(cls: type) -> tuple[dict[str, str], dict[str, str]]:
    """The types of a class's attributes, and those of its constructor's parameters.

    An attribute with no annotation has the type of the parameter of its name, and the reverse.
    """
    attributes, parameters = {}, {}
    for base in _own_bases(cls):
        for name, definition in _declared(base).items():
            if name in ("__new__", "__init__"):
                parameters = _parameter_types(definition)
            elif text := _type(definition):
                attributes[name] = text
    return parameters | attributes, attributes | parameters


def _default(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return "..." if type(value) is object or callable(value) else repr(value)


def _parameters(function: object) -> list[inspect.Parameter]:
    given = inspect.signature(function).parameters.values()
    return [p for p in given if p.name != "self" and not p.name.startswith("_")]


def _parameter(p: inspect.Parameter, type_: str = "") -> str:
    text = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + _typed(p.name, type_)
    if p.default is p.empty:
        return text
    return f"{text} = {_default(p.default)}" if type_ else f"{text}={_default(p.default)}"


def _typed(name: str, type_: str) -> str:
    return f"{name}: {type_}" if type_ else name


def _signature_facts(path: str, function: object) -> tuple[str, ...]:
    """Each optional keyword is a fact of its own, since that is all that a release may add."""
    fixed, optional, parameters = [], [], _parameters(function)
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY:
            (fixed if p.default is p.empty else optional).append(f"*, {_parameter(p)}")
        else:
            fixed.append(_parameter(p))
    if unnamed := sum(p.kind is p.POSITIONAL_ONLY for p in parameters):
        fixed.insert(unnamed, "/")
    return f"{path}({', '.join(fixed)})", *(f"{path}(..., {text})" for text in optional)


def _signature(function: object, types: Mapping[str, str]) -> str:
    spelled, starred, parameters = [], False, _parameters(function)
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and not starred:
            spelled.append("*")
        spelled.append(_parameter(p, types.get(p.name, "")))
        starred |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
    if unnamed := sum(p.kind is p.POSITIONAL_ONLY for p in parameters):
        spelled.insert(unnamed, "/")
    return f"({', '.join(spelled)})"


def _wrapped(text: str, first: str = "", rest: str = "") -> str:
    # A line that starts with an operator or a number would be read as a list or a quotation.
    glued = re.sub(r" (?=[-+*>=] |\d+\. )", "\0", " ".join(text.split()))
    options = {"break_on_hyphens": False, "break_long_words": False}
    lines = textwrap.fill(glued, 100, initial_indent=first, subsequent_indent=rest, **options)
    return lines.replace("\0", " ")


def _code(text: str) -> str:
    """A signature in backticks, which `_wrapped` breaks only between parameters."""
    return "`" + re.sub(r"(?<!,) | (?![*/]|\w+[:=])", "\0", text) + "`"


def _item(head: str, doc: str) -> str:
    return _wrapped(f"{head}: {doc}" if doc else head, "- ", "  ")


def _described(code: str, doc: str) -> str:
    """The description starts on a line of its own, so that the signatures stand out."""
    return f"{_wrapped(_code(code), '- ', '  ')}\\\n{_wrapped(doc, '  ', '  ')}"


def _listed(names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _needed(path: str, doc: str) -> str:
    if not doc:
        raise SystemExit(f"{path} is public, so it needs a docstring, or else an underscore")
    return doc


def _value(node: ast.stmt) -> str:
    return f" = {node.value.value!r}" if isinstance(node.value, ast.Constant) else ""


def _function(path: str, name: str, function: object, definition: Definition) -> Entry:
    shown = name + _signature(function, _parameter_types(definition))
    if result := _type(definition):
        shown += f" -> {result}"
    line = _described(shown, _needed(path, definition.doc))
    return Entry(line, _signature_facts(path, function))


def _class(path: str, cls: type, doc: str) -> Iterator[Entry]:
    name = path.rpartition(".")[2]
    attribute_types, parameter_types = _attribute_types(cls)
    is_constructed = not (cls.__name__ in NOT_CONSTRUCTED or issubclass(cls, enum.Enum | Exception))
    bases = [b.__name__ for b in cls.__bases__ if b in _public_classes() or b in BUILT_IN_BASES]
    yield Entry(f"\n#### `{name}`\n", tuple(f"{path} is a {base}" for base in bases))
    if is_constructed:
        yield Entry(_wrapped(_code(name + _signature(cls, parameter_types))) + "\n")
    first, *others = doc.split("\n\n")
    if bases:
        first += f" It derives from {' and '.join(f'`{base}`' for base in bases)}."
    text = "\n\n".join(map(_wrapped, [first, *others]))
    yield Entry(text + "\n", _signature_facts(path, cls) if is_constructed else (path,))
    arguments = [p.name for p in _parameters(cls)] if is_constructed else []
    yield from _class_members(path, cls, attribute_types, arguments)


def _class_members(
    path: str, cls: type, types: Mapping[str, str], arguments: list[str]
) -> Iterator[Entry]:
    """Attributes with no docstring share one line, unless the constructor already shows them."""
    fields = attrs.fields_dict(cls) if attrs.has(cls) else getattr(cls, "_fields", ())
    plain, described = [], []
    for member, definition in _members(cls).items():
        where, (_, node, doc) = f"{path}.{member}", definition
        if inspect.isfunction(found := getattr(cls, member, None)) or inspect.ismethod(found):
            described.append(_function(where, f".{member}", found, definition))
        elif doc or not (member in arguments and member in fields):
            value = "" if member in fields or isinstance(node, ast.FunctionDef) else _value(node)
            shown = _typed(f".{member}", types.get(member, "")) + value
            if doc:
                described.append(Entry(_described(shown, doc), (where + value,)))
            else:
                plain.append(Entry(_code(shown), (where + value,)))
    if plain:
        facts = tuple(fact for entry in plain for fact in entry.facts)
        yield Entry(_item(", ".join(entry.line for entry in plain), ""), facts)
    yield from described


def _name(module: str, name: str) -> Iterator[Entry]:
    path, thing = f"{module}.{name}", getattr(importlib.import_module(module), name)
    home, node, doc = definition = find(module, name)
    if isinstance(node, ast.ClassDef):
        yield from _class(path, thing, _needed(path, doc))
    elif isinstance(node, ast.FunctionDef):
        yield _function(path, name, thing, definition)
    else:
        if alias := alias_of(node):
            shown = f"{name} = {spell(home, alias, _public_definitions())}"
        else:
            shown = _typed(name, _type(definition)) + _value(node)
        yield Entry(_described(shown, _needed(path, doc)), (path + _value(node),))


def _topic(definition: Definition) -> str:
    parts = set(definition.module.split("."))
    return next((t for t, files in TOPICS.items() if parts & set(files.split())), OTHER_TOPIC)


def _module(module: str) -> Iterator[Entry]:
    """Functions and constants come first, since each class starts a heading."""
    yield Entry(f"\n## `{module}`\n")
    places = {name: find(module, name) for name in importlib.import_module(module).__all__}

    def order(name: str) -> tuple[bool, str, int]:
        home, node, _ = places[name]
        return isinstance(node, ast.ClassDef), home, node.lineno

    sections = {topic: [] for topic in ("", *TOPICS, OTHER_TOPIC)}
    for name in sorted(places, key=order):
        sections[_topic(places[name]) if module == "treadle.ir" else ""].append(name)
    for topic, names in sections.items():
        if topic and names:
            yield Entry(f"\n### {topic}\n")
        for name in names:
            yield from _name(module, name)


def _functions(kind: str, module: str, names: object) -> Iterator[Entry]:
    for name in names:
        doc = _needed(name, find(module, name).doc)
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
        yield from _class(f"converter.{argument}", cls, inspect.getdoc(cls))
    yield Entry("\n## Hooks\n")
    yield from _functions("hook", _hooks.__name__, KINDS.values())
    yield Entry("\n## pytest fixtures\n")
    fixtures = "treadle.testing.fixtures"
    defined = defined_in(fixtures).items()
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
    lines = re.sub(r"\n\n\n+", "\n\n", "".join(f"{entry.line}\n" for entry in found))
    return PAGE.read_text().partition(MARK)[0] + MARK + lines, {f for e in found for f in e.facts}


def main() -> None:
    page, facts = surface()
    PAGE.write_text(page)
    promised = facts.union(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(f"{fact}\n" for fact in sorted(promised)))


if __name__ == "__main__":
    main()
