"""Find the source of a code object, and compile it again with its control flow rewritten.

A file may have changed since it was imported, so the source counts only if it compiles to the very
code that is running.
"""

import __future__

import ast
import copy
import dis
import functools
import linecache
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from treadle.plugins.numpy._control._rewriting._expressions import RUNTIME, THUNK
from treadle.plugins.numpy._control._rewriting._functions import BLOCKS, Rewriter
from treadle.plugins.numpy._introspection._bytecode import nested_code

_ASKS = {*dis.hasjrel, *(dis.opmap[name] for name in ("UNARY_NOT", "CONTAINS_OP"))}
_ANNOTATIONS = __future__.annotations.compiler_flag


def rewritten(code: types.CodeType, runtime: object) -> types.CodeType:
    """The code with calls of `runtime`, or itself if it has no control flow or no source."""
    if not any(_ASKS.intersection(part.co_code[::2]) for part in nested_code(code)):
        return code
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    flags = code.co_flags & _ANNOTATIONS
    is_pytests = any("@pytest_ar" in part.co_names for part in nested_code(code))
    for statement in _statements_around(code, text):
        # Python compiles `np.sin(x)` in another way if it sees the import. A notebook's may not.
        for sees_imports in (True, False):
            unit = _Unit(text, code.co_filename, statement, sees_imports, flags)
            originals = _namesakes(code, _compiled(unit, _as_pytest_does if is_pytests else None))
            if code not in originals:
                continue
            new = _namesakes(code, _compiled(unit, _with_blocks))
            found = new[originals.index(code)] if len(new) == len(originals) else None
            is_usable = found and found.co_freevars == code.co_freevars
            return _finished(found, runtime, code) if found and is_usable else code
    return code


class _Unit(NamedTuple):
    """A top-level statement of a file. A whole class is compiled once, for all its methods."""

    text: str
    filename: str
    statement: ast.stmt
    sees_imports: bool
    flags: int


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _statements_around(code: types.CodeType, text: str) -> Iterator[ast.stmt]:
    for statement in _parsed(text).body:
        start = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        if start <= code.co_firstlineno <= (statement.end_lineno or start):
            yield statement


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        if getattr(node, "module", None) != "__future__":
            yield node
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _as_pytest_does(module: ast.Module, unit: _Unit) -> None:
    """It changes each `assert` in the files that it imports."""
    rewrite = sys.modules["_pytest.assertion.rewrite"].rewrite_asserts
    rewrite(module, unit.text.encode(), unit.filename)


def _with_blocks(module: ast.Module, unit: _Unit) -> None:
    Rewriter().visit(module)


@functools.lru_cache(maxsize=64)
def _compiled(unit: _Unit, change: Callable[[ast.Module, _Unit], None] | None) -> types.CodeType:
    imports = _imports(_parsed(unit.text)) if unit.sees_imports else ()
    module = ast.Module([*imports, unit.statement], [])
    if change:
        change(module := copy.deepcopy(module), unit)
    flags = unit.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # the import has shown them
        compiled: types.CodeType = compile(module, unit.filename, "exec", flags, dont_inherit=True)
    return compiled


def _namesakes(code: types.CodeType, compiled: types.CodeType) -> list[types.CodeType]:
    """The user's functions in a module that have the name and the first line of this one."""
    return [
        part
        for part in nested_code(compiled)
        if (part.co_name, part.co_firstlineno) == (code.co_name, code.co_firstlineno)
        if THUNK not in part.co_varnames
    ]


def _finished(code: types.CodeType, runtime: object, outer: types.CodeType) -> types.CodeType:
    """With the runtime in place of its marker. In a traceback, a block has its function's name."""
    if code.co_name in BLOCKS or THUNK in code.co_varnames:
        code = code.replace(co_name=outer.co_name, co_qualname=outer.co_qualname)
    elif code.co_firstlineno == outer.co_firstlineno and code.co_name == outer.co_name:
        code = code.replace(co_qualname=outer.co_qualname)
    else:
        parts = code.co_qualname.split(".<locals>.")
        code = code.replace(co_qualname=".<locals>.".join(p for p in parts if p not in BLOCKS))

    def finish(constant: object) -> object:
        if isinstance(constant, types.CodeType):
            return _finished(constant, runtime, code)
        return runtime if type(constant) is str and constant == RUNTIME else constant

    return code.replace(co_consts=tuple(map(finish, code.co_consts)))
