"""Rewrite the statements of a function, so that a `Flow` runs its branches and loops.

    for i in range(n):          def body(item):
        if x[i] < 0:                nonlocal i
            break                   i = item
        total += x[i]               def then():
                                        flow.jump("break")
                                    def otherwise():
                                        nonlocal total
                                        total += x[i]
                                    flow.branch(truth(x[i] < 0), then, otherwise, dead)
                                flow.each(iterator(range, n), body, dead)

A jump only sets flags of the flow, so what follows a possible jump is a branch on those. `dead`
names the variables that nothing reads afterwards, which a region need not carry.
"""

import ast
from collections.abc import Sequence
from typing import Any

import attrs

from treadle.plugins.numpy._control._rewriting._expressions import (
    Expressions,
    can_wait,
    load,
    method,
    parameters,
    placed,
    runtime,
    thunk,
)
from treadle.plugins.numpy._control._rewriting._names import (
    Liveness,
    Names,
    blocks_of,
    bound,
    own_nodes,
)

_FLOW, _ITEM = "<flow>", "<item>"
BLOCKS = _THEN, _OTHERWISE, _BODY, _TEST = "<then>", "<otherwise>", "<body>", "<test>"
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_LOOPS = (ast.For, ast.While)
_SEE_THE_FRAME = {"dir", "eval", "exec", "locals", "vars", "UnboundLocalError", "_getframe"}


@attrs.frozen
class _Function:
    """What is known of the function whose statements are being rewritten."""

    variables: Names
    globals: Names
    liveness: Liveness


class Rewriter(Expressions):
    _function: _Function

    def visit_Module(self, node: ast.Module) -> Any:
        """Code outside functions never runs in a trace, and a thunk could not see a class's."""
        for part in list(own_nodes(node.body)):
            if isinstance(part, ast.FunctionDef | ast.Lambda | ast.ClassDef):
                self.visit(part)
        return node

    visit_ClassDef = visit_Module  # type: ignore[assignment]

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> Any:
        return self.visit_FunctionDef(node)  # type: ignore[arg-type]

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        if not _sees_its_frame([node.body]):
            node.body = self._inside(node, frozenset()).visit(node.body)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        nodes = list(own_nodes(node.body))
        if _sees_its_frame(node.body):
            return node
        declarations = [part for part in nodes if isinstance(part, ast.Global | ast.Nonlocal)]
        declared = {name: type(part) for part in declarations for name in part.names}
        globals_ = frozenset(name for name, kind in declared.items() if kind is ast.Global)
        inner = self._inside(node, bound(node.body) - globals_)
        inner.merged -= globals_
        if isinstance(node, ast.AsyncFunctionDef) or not _can_be_blocks(nodes):
            node.body = [inner.visit(statement) for statement in node.body]
            return node
        docstring = node.body[:1] if ast.get_docstring(node) is not None else []
        body = [_Simplifier().visit(statement) for statement in node.body]
        if not _always_jumps(body):
            body.append(placed(ast.Return(ast.Constant(None)), node.body[-1]))
        _move_into_branches(body)
        variables = bound(body).difference(declared)
        inner._function = _Function(variables, globals_, Liveness(body))
        # A bare annotation makes a variable local, now that only blocks assign to it.
        unset = [ast.AnnAssign(_store(name), ast.Constant(0), None, 1) for name in variables]
        start = ast.Assign([_store(_FLOW)], runtime("Flow", _constant(variables)))
        end = ast.Return(_flow("outcome"))
        ends = [placed(part, node.body[0]) for part in (*unset, start)]
        node.body = [*docstring, *declarations, *ends, *inner._block(body), placed(end, body[-1])]
        return node

    def _inside(self, node: ast.FunctionDef | ast.Lambda, assigned: Names) -> "Rewriter":
        inner, given = Rewriter(), [*node.args.posonlyargs, *node.args.args]
        inner.merged = self.merged | assigned
        inner.receiver = given[0].arg if given else None
        return inner

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if not (isinstance(node.target, ast.Name) and node.target.id in self.merged):
            return node
        reload = ast.Assign([_store(node.target.id)], runtime("load", load(node.target.id)))
        return placed(ast.If(ast.Constant(True), [reload, node], []), node)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for k, statement in enumerate(statements):
            may_jump = _jumps_in([statement])  # before it is rewritten
            result += [placed(part, statement) for part in self._statement(statement)]
            if may_jump and (rest := statements[k + 1 :]):
                return result + self._unless_jumped(rest)
        return result or [ast.Pass()]

    def _unless_jumped(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        call = _flow("unless_jumped", load(_THEN), self._dead_after(statements[-1]))
        parts = (self._define(_THEN, statements), ast.Expr(call))
        return [placed(part, statements[0]) for part in parts]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.If():
                return self._branch(self.test(node.test), node.body, node.orelse, node)
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.Return(ast.Name() as value):  # the caller may take any of its alternatives
                return [ast.Expr(_flow("give", value))]
            case ast.Return(ast.Tuple(items) as value):
                value.elts = [x if isinstance(x, ast.Name) else self.visit(x) for x in items]
                return [ast.Expr(_flow("give", value))]
            case ast.Return(ast.IfExp() as value):
                return [ast.Expr(_flow("give", self.visit_IfExp(value, "choose_any")))]
            case ast.Assign([ast.Name(name)], ast.IfExp() as value) if name in self.merged:
                node.value = self.visit_IfExp(value, "choose_any")
                return [node]
            case ast.Return(value):
                return [ast.Expr(_flow("give", self.visit(value or ast.Constant(None))))]
            case ast.Break() | ast.Continue():
                return [ast.Expr(_flow("jump", ast.Constant(type(node).__name__.lower())))]
            case ast.Raise(error) if error and can_wait(error):
                node.exc = placed(runtime("exception", thunk(self.visit(error))), node)
                node.cause = node.cause and self.visit(node.cause)
                return [node]
        blocks = blocks_of(node)
        if not blocks:
            return [self.visit(node)]
        contents = [block[:] for block in blocks]
        for block in blocks:
            block.clear()
        self.visit(node)
        is_try_with_jumps = isinstance(node, ast.Try) and _jumps_in(contents[0])
        for block, statements in zip(blocks_of(node), contents, strict=True):
            if is_try_with_jumps and block is getattr(node, "orelse", None) and statements:
                block += self._unless_jumped(statements)
            elif statements:
                block += [placed(part, node) for part in self._block(statements)]
        for handler in getattr(node, "handlers", ()) if is_try_with_jumps else ():
            handler.body.insert(0, placed(ast.Expr(_flow("resume")), handler))
        return [node]

    def _branch(
        self, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt], node: ast.stmt
    ) -> list[ast.stmt]:
        call = _flow("branch", test, load(_THEN), load(_OTHERWISE), self._dead_after(node))
        return [self._define(_THEN, then), self._define(_OTHERWISE, otherwise), ast.Expr(call)]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        function = self._function
        dead = _constant(function.variables - function.liveness.between_trips[node])
        if isinstance(node, ast.For):
            start = placed(ast.Assign([node.target], load(_ITEM)), node)
            parts = [self._define(_BODY, [start, *node.body], _ITEM)]
            call = _flow("each", self.iterable(node.iter), load(_BODY), dead)
        else:
            test = self._define(_TEST, [], names=bound([node.test]))
            test.body.append(placed(ast.Return(self.test(node.test)), node))
            parts = [self._define(_BODY, node.body), test]
            call = _flow("repeat", load(_TEST), load(_BODY), dead)
        return [
            *parts,
            *(self._branch(call, node.orelse, [], node) if node.orelse else [ast.Expr(call)]),
        ]

    def _define(
        self, name: str, statements: Sequence[ast.stmt], *given: str, names: Names = frozenset()
    ) -> ast.FunctionDef:
        """A function that runs the statements on the variables of the user's."""
        names, globals_ = names | bound(statements), self._function.globals
        declared = ((ast.Global, globals_), (ast.Nonlocal, names - globals_))
        body = [kind(sorted(some)) for kind, some in declared if some]
        definition: Any = ast.parse("def f(): pass").body[0]  # its fields depend on the version
        del definition.lineno
        definition.name, definition.args = name, parameters(*given)
        definition.body = body + self._block(statements)
        return definition  # type: ignore[no-any-return]

    def _dead_after(self, node: ast.stmt) -> ast.expr:
        ends = self._function.liveness.after[node]
        return ast.Constant(tuple(self._function.variables - live for live in ends))  # type: ignore[arg-type]


class _Simplifier(ast.NodeTransformer):
    """Spell `assert` as a branch, and drop what a block could not hold."""

    def generic_visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            for block in blocks_of(node):
                block[:] = map(self.visit, block)
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        error = runtime("assertion", *[node.msg] if node.msg else [])
        test = ast.UnaryOp(ast.Not(), node.test)
        return placed(ast.If(test, [ast.Raise(error)], []) if __debug__ else ast.Pass(), node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return placed(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        return placed(ast.Pass(), node)

    visit_Nonlocal = visit_Global


def _flow(name: str, *args: ast.expr) -> ast.Call:
    return method(load(_FLOW), name, *args)


def _store(name: str) -> ast.Name:
    return ast.Name(name, ast.Store())


def _constant(names: Names) -> ast.expr:
    return ast.Constant(names)  # type: ignore[arg-type]


def _sees_its_frame(body: Sequence[ast.AST]) -> bool:
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in own_nodes(body)}
    return not names.isdisjoint(_SEE_THE_FRAME)


def _can_be_blocks(nodes: Sequence[ast.AST]) -> bool:
    """Whether it has statements that branch, and they mean the same inside other functions."""
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.TryStar) for node in nodes):
        return False
    finals = [part for node in nodes if isinstance(node, ast.Try) for part in node.finalbody]
    if any(isinstance(node, _JUMPS) for node in own_nodes(finals)):
        return False
    return any(isinstance(node, (ast.If, ast.IfExp, ast.Assert, *_LOOPS)) for node in nodes)


def _jumps_in(statements: Sequence[ast.stmt], kinds: Any = _JUMPS) -> bool:
    """Whether one of them may jump to a place outside of them all."""
    for node in statements:
        if isinstance(node, kinds):
            return True
        for block in blocks_of(node):
            is_trip = isinstance(node, _LOOPS) and block is node.body
            inner = tuple(kind for kind in kinds if kind is ast.Return) if is_trip else kinds
            if _jumps_in(block, inner):
                return True
    return False


def _always_jumps(statements: Sequence[ast.stmt]) -> bool:
    match statements:
        case [*_, ast.If(body=then, orelse=otherwise)]:
            return _always_jumps(then) and _always_jumps(otherwise)
        case [*_, ast.While(test=ast.Constant(forever), body=body)] if forever:
            return not _jumps_in(body, (ast.Break,))
    return bool(statements) and isinstance(statements[-1], (*_JUMPS, ast.Raise))


def _move_into_branches(block: list[ast.stmt]) -> None:
    """What follows `if c: ...; continue` is its `else`, and needs no branch on the flags."""
    for k, node in enumerate(block):
        if isinstance(node, ast.If) and _jumps_in([node]):
            ends = [_always_jumps(part) for part in (node.body, node.orelse)]
            if ends.count(True) == 1:
                (node.orelse if ends[0] else node.body).extend(block[k + 1 :])
                del block[k + 1 :]
        for inner in blocks_of(node):
            _move_into_branches(inner)
