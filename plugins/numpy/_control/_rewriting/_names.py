"""Which variables a piece of a function binds and reads, and which of them are read later."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Names: TypeAlias = frozenset[str]
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NONE: Names = frozenset()


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and all below them, but nothing in the body of a nested function or class."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        for field, value in ast.iter_fields(node):
            is_inner = field == "body" and isinstance(node, SCOPES)
            if not is_inner and not (field == "target" and isinstance(node, ast.comprehension)):
                children = value if isinstance(value, list) else [value]
                pending += [child for child in children if isinstance(child, ast.AST)]


def bound(nodes: Iterable[ast.AST]) -> Names:
    names: set[str | None] = set()
    for node in own_nodes(nodes):
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                names.add(node.id)
            case ast.alias():
                names.add(node.asname or node.name.partition(".")[0])
            case ast.MatchMapping():
                names.add(node.rest)
            case ast.Name() | ast.Attribute() | ast.keyword():
                pass
            case _:  # a definition, a handler or a pattern
                names.add(getattr(node, "name", None))
    return frozenset(filter(None, names))


def read(*nodes: ast.AST | None) -> Names:
    """`del x` and `x += 1` count too, since they need a value."""
    every = [part for node in nodes if node for part in ast.walk(node)]
    names = [part for part in every if isinstance(part, ast.Name)]
    changed = [part.target for part in every if isinstance(part, ast.AugAssign)]
    return frozenset(n.id for n in names if not isinstance(n.ctx, ast.Store) or n in changed)


def read_later(statements: Sequence[ast.stmt]) -> Names:
    """What nested functions and generators name. They may run at any time."""
    nodes = list(own_nodes(statements))
    used_up = {node.args[0] for node in nodes if is_fold(node) and isinstance(node, ast.Call)}
    lazy = [n for n in nodes if isinstance(n, (*SCOPES, ast.GeneratorExp)) and n not in used_up]
    return frozenset(n.id for node in lazy for n in ast.walk(node) if isinstance(n, ast.Name))


def is_fold(node: ast.AST) -> bool:
    """Whether it looks like `sum(... for ...)`, which is done with its generator at once."""
    match node:
        case ast.Call(ast.Name("sum" | "min" | "max" | "any" | "all"), [ast.GeneratorExp()], more):
            return all(keyword.arg == "default" for keyword in more)
    return False


class Live(NamedTuple):
    """The variables that may be read after a statement, for each way in which it can end."""

    ordinarily: Names
    on_continue: Names
    on_break: Names
    on_return: Names


class Liveness:
    """For each `if` and loop of a function, and each other compound statement, what is live."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, Live] = {}
        self.between_trips: dict[ast.stmt, Names] = {}
        self._always = read_later(body)
        self._block(body, Live(*[self._always] * 4))

    def _block(self, statements: Sequence[ast.stmt], after: Live) -> Names:
        live = after.ordinarily
        for statement in reversed(statements):
            self.after[statement] = ends = after._replace(ordinarily=live)
            live = self._statement(statement, ends) | self._always
        return live

    def _statement(self, node: ast.stmt, after: Live) -> Names:
        match node:
            case ast.If():
                return read(node.test).union(*(self._block(b, after) for b in blocks_of(node)))
            case ast.For() | ast.While():
                return self._loop(node, after)
            case ast.Continue():
                return after.on_continue
            case ast.Break():
                return after.on_break
            case ast.Return() | ast.Raise():
                return after.on_return | read(node)
            case ast.Assign():
                return after.ordinarily - _targets(node.targets) | read(node)
        if not blocks_of(node):
            return after.ordinarily | read(node)
        # An exception can leave a `try` or a `with` at any point, for a handler or what follows.
        outer, self._always = self._always, self._always.union(*after, read(*_handlers(node)))
        inside = Live(*[self._always] * 4)
        live = _NONE.union(*(self._block(block, inside) for block in blocks_of(node)))
        self._always = outer
        return live | read(*_header(node))

    def _loop(self, node: ast.For | ast.While, after: Live) -> Names:
        """One round finds all that a trip reads before it writes, and a second passes that on."""
        test, target = getattr(node, "test", None), getattr(node, "target", None)
        head = self._block(node.orelse, after) | read(test)
        for _ in range(2):
            entry = self._block(node.body, Live(head, head, after.ordinarily, after.on_return))
            entry = entry - _targets([target]) | read(target)
            if entry <= head:
                break
            head |= entry
        self.between_trips[node] = head | after.ordinarily
        return head | read(getattr(node, "iter", None))


def _targets(nodes: Iterable[ast.AST | None]) -> Names:
    """The variables that are sure to be assigned."""
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            names.add(node.id)
        elif isinstance(node, ast.Tuple | ast.List):
            names |= _targets(node.elts)
    return frozenset(names)


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly in a compound one, which is no definition."""
    if isinstance(node, SCOPES):
        return []
    owners = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    fields = ("body", "orelse", "finalbody")
    return [getattr(owner, field) for owner in owners for field in fields if hasattr(owner, field)]


def _handlers(node: ast.stmt) -> list[ast.AST]:
    """What may run after the body of a `try`."""
    return [part for f in ("handlers", "orelse", "finalbody") for part in getattr(node, f, ())]


def _header(node: ast.stmt) -> list[ast.AST | None]:
    cases = [part for case in getattr(node, "cases", ()) for part in (case.pattern, case.guard)]
    return [*getattr(node, "items", ()), getattr(node, "subject", None), *cases]
