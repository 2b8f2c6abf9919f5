"""Rewrite the expressions that branch: `and`, `or`, `not`, `in`, `a if c else b` and `a < b < c`.

An operand that Python may skip becomes a function with no arguments, a *thunk*.
"""

import ast
from collections.abc import Iterable
from typing import Any

from treadle.plugins.numpy._control._rewriting._names import Names, is_fold

RUNTIME = "<the runtime of a rewritten function>"
"""A constant of the compiled code, which is replaced by the module of `_statements.py`."""
THUNK = "<thunk>"  # names in angle brackets cannot clash with the user's
_ITERATORS = ("range", "enumerate", "zip", "reversed", "ndindex", "ndenumerate", "product", "count")


def runtime(function: str, *args: ast.expr) -> ast.Call:
    return method(ast.Constant(RUNTIME), function, *args)


def method(owner: ast.expr, name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(owner, name, ast.Load()), list(args), [])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def parameters(*names: str, rest: str | None = None) -> ast.arguments:
    listed = [ast.arg(name) for name in names]
    return ast.arguments([], listed, ast.arg(rest) if rest else None, [], [], None, [])


def thunk(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(*names, rest=THUNK), body)


def placed(node: Any, original: Any) -> Any:
    """Give the new nodes the original's line, and no column, as they are none of the user's."""
    pending = [node]
    while pending:
        if "lineno" in (new := pending.pop())._attributes:
            if hasattr(new, "lineno"):
                continue
            new.lineno = new.end_lineno = original.lineno
            new.col_offset = new.end_col_offset = -1
        pending += ast.iter_child_nodes(new)
    return node


def _contains(nodes: Iterable[ast.AST], *kinds: type) -> bool:
    return any(isinstance(part, kinds) for node in nodes for part in ast.walk(node))


def can_wait(*nodes: ast.AST) -> bool:
    """Whether they mean the same inside a thunk."""
    return not _contains(nodes, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


class Expressions(ast.NodeTransformer):
    """`merged` are the variables in scope that a region may have assigned."""

    merged: Names = frozenset()
    receiver: str | None = None
    """The first parameter of the method, which `super()` finds only in the method's own frame."""

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and can_wait(*node.values[1:]):
            return self._joined(node, [self.test(value) for value in node.values])
        return placed(runtime("truth", self.visit(node)), node)  # type: ignore[no-any-return]

    def iterable(self, node: ast.expr) -> ast.expr:
        """That of a `for`. A call such as `range(n)` or `zip(a, b)` may take traced values."""
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _ITERATORS:
                call = runtime("iterator", self.visit(node.func), *map(self.iterable, node.args))
                call.keywords = [self.visit(keyword) for keyword in node.keywords]
                return placed(call, node)  # type: ignore[no-any-return]
        return self.visit(node)  # type: ignore[no-any-return]

    def visit_Name(self, node: ast.Name) -> Any:
        is_merged = node.id in self.merged and isinstance(node.ctx, ast.Load)
        return placed(runtime("load", node), node) if is_merged else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple):
            node.value = placed(runtime("indexable", node.value), node)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if not can_wait(*node.values[1:]):
            return self.generic_visit(node)
        return self._joined(node, [self.visit(value) for value in node.values])

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        *others, result = values
        for value in reversed(others):
            name = "both" if isinstance(node.op, ast.And) else "either"
            result = runtime(name, value, thunk(result))
        return placed(result, node)  # type: ignore[no-any-return]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return placed(runtime("negated", self.test(node.operand)), node)

    def visit_IfExp(self, node: ast.IfExp, function: str = "choose") -> Any:
        if not can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        choices = (thunk(self.visit(choice)) for choice in (node.body, node.orelse))
        return placed(runtime(function, self.test(node.test), *choices), node)

    def visit_Compare(self, node: ast.Compare) -> Any:
        match node:
            case ast.Compare(ast.Name(name), [op], [ast.Constant() as constant]):
                is_negated = isinstance(op, ast.IsNot)
                if name in self.merged and (test := _test_of_type(node.left, op, constant)):
                    return placed(runtime("negated", test) if is_negated else test, node)
        if not can_wait(*node.comparators[1:]):
            return self.generic_visit(node)
        operands = [self.visit(operand) for operand in (node.left, *node.comparators)]
        return placed(_chained(operands, node.ops), node)

    def visit_Call(self, node: ast.Call) -> Any:
        match node:
            case ast.Call(ast.Name("super"), [], []) if self.receiver:
                node.args = [placed(load(name), node) for name in ("__class__", self.receiver)]
            case ast.Call(args=[ast.GeneratorExp() as items]) if is_fold(node) and _is_plain(items):
                call = runtime("fold", self.visit(node.func), *self._items(items))
                call.keywords = [self.visit(keyword) for keyword in node.keywords]
                return placed(call, node)
        return self.generic_visit(node)

    def visit_ListComp(self, node: ast.ListComp) -> Any:
        if not _is_plain(node):
            return self.generic_visit(node)
        return placed(runtime("collect", *self._items(node)), node)

    def _items(self, node: ast.ListComp | ast.GeneratorExp) -> list[ast.expr]:
        """The first iterable, and a function that takes its items and a `Comprehension`.

        `[y for x in xs if c]` gives `xs` and, with a loop that only unpacks the item:

            lambda item, out: [out.when(c, lambda: out.add(y)) for x in (item,)]
        """
        out, item = load("<out>"), load("<item>")
        body: ast.expr = method(out, "add", self.visit(node.elt))
        for level in reversed(node.generators):
            for condition in reversed(level.ifs):
                body = method(out, "when", self.test(condition), thunk(body))
            once = ast.comprehension(level.target, ast.Tuple([item], ast.Load()), [], 0)
            parts = [self.iterable(level.iter), thunk(ast.ListComp(body, [once]), item.id, out.id)]
            body = method(out, "each", *parts)
        return parts

    def visit_match_case(self, node: ast.match_case) -> Any:
        node.guard = node.guard and self.visit(node.guard)
        node.body = [self.visit(statement) for statement in node.body]
        return node


def _test_of_type(variable: ast.expr, op: ast.cmpop, constant: ast.Constant) -> ast.expr | None:
    """A comparison that can be made whatever type the data has given a variable."""
    if isinstance(op, ast.Is | ast.IsNot) and constant.value is None:
        return runtime("is_none", variable)
    if isinstance(op, ast.Is | ast.IsNot) and type(constant.value) is bool:
        return runtime("is_flag", variable, constant)
    if isinstance(op, ast.Eq) and isinstance(constant.value, str | None):
        return runtime("equals", variable, constant)
    return None


def _is_plain(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether nothing in it could tell that each item gets variables of its own."""
    folded = {call.args[0] for call in ast.walk(node) if is_fold(call) and type(call) is ast.Call}
    lazy = (part for part in ast.walk(node) if isinstance(part, ast.Lambda | ast.GeneratorExp))
    is_async = any(level.is_async for level in node.generators)
    return can_wait(node) and not is_async and {*lazy} <= {node, *folded}


def _chained(operands: list[ast.expr], ops: list[ast.cmpop]) -> ast.expr:
    """`a < b < c` computes `b` once, and `c` only if `a < b`."""
    if len(ops) > 1:
        left, middle = load("<left>"), load("<middle>")
        rest = thunk(_chained([middle, *operands[2:]], ops[1:]))
        both = runtime("both", _chained([left, middle], ops[:1]), rest)
        return ast.Call(thunk(both, left.id, middle.id), operands[:2], [])
    if not isinstance(ops[0], ast.In | ast.NotIn):
        return ast.Compare(operands[0], ops, operands[1:])
    found = runtime("is_in", *operands)
    return found if isinstance(ops[0], ast.In) else runtime("negated", found)
