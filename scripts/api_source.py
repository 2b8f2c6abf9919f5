"""Read definitions, docstrings and types from Treadle's source, for api_reference.py.

Types are read from the source because evaluating an annotation loses the names of its aliases.
"""

import ast
import copy
import functools
import importlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    doc: str


def definitions(module: str, body: list[ast.stmt]) -> dict[str, Definition]:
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
def defined_in(module: str) -> dict[str, Definition]:
    return definitions(module, _source(module))


@functools.cache
def find(module: str, name: str) -> Definition | None:
    """Where Treadle defines a name that the module uses. None if it is another library's."""
    for statement in _source(module):
        for node in statement.body if isinstance(statement, ast.If) else [statement]:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if name == (alias.asname or alias.name):
                    # A relative import stands for one of the lazy names of `treadle` itself.
                    origin = f"treadle.{node.module}" if node.level else node.module
                    return find(origin, alias.name) if origin.startswith("treadle") else None
    return defined_in(module).get(name)


def alias_of(node: ast.stmt) -> ast.expr | None:
    """The type that a statement gives a name to, if it is a type alias."""
    if isinstance(node, ast.AnnAssign):
        return node.value if ast.unparse(node.annotation) == "TypeAlias" else None
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Subscript | ast.BinOp):
        return node.value if re.match("_?[A-Z][a-z]", ast.unparse(node.targets[0])) else None
    return None


class _InPublicTerms(ast.NodeTransformer):
    """Expands private aliases, and replaces a private class by a public base if it has one."""

    def __init__(self, module: str, public: Collection[Definition], expanding: tuple = ()) -> None:
        self.module, self.public, self.expanding = module, public, expanding

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if isinstance(node.value, str):
            return self.visit(ast.parse(node.value, mode="eval").body)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        is_literal = ast.unparse(node.value).endswith("Literal")  # its strings are not types
        return node if is_literal else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        found = find(self.module, node.id)
        if found is None or found in self.public or found in self.expanding:
            return node
        inner = _InPublicTerms(found.module, self.public, (*self.expanding, found))
        if alias := alias_of(found.node):
            return inner.visit(copy.deepcopy(alias))
        for base in found.node.bases if isinstance(found.node, ast.ClassDef) else ():
            if find(found.module, ast.unparse(base)) in self.public:
                return base
        return ast.Name(node.id.lstrip("_"))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """An alias inside a union may repeat a member of it, and needs no brackets."""
        members = [*_union_members(self.visit(node.left)), *_union_members(self.visit(node.right))]
        distinct = {ast.unparse(member): member for member in members}.values()
        return functools.reduce(lambda left, right: ast.BinOp(left, node.op, right), distinct)


def _union_members(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return [*_union_members(node.left), *_union_members(node.right)]
    return [node]


def spell(module: str, annotation: ast.expr | None, public: Collection[Definition]) -> str:
    """An annotation of the module as text, or "" if there is none."""
    if annotation is None:
        return ""
    return ast.unparse(_InPublicTerms(module, public).visit(copy.deepcopy(annotation)))
