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
from collections.abc import Iterator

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
    for module in _modules_around(code, text):
        originals = _namesakes(code, _as_imported(module, code, text))
        if code in originals:
            new = _namesakes(code, Rewriter().visit(copy.deepcopy(module)))
            if len(new) == len(originals):
                found = new[originals.index(code)]
                return _finished(found, runtime, code) if _has_cells_of(found, code) else code
    return code


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _modules_around(code: types.CodeType, text: str) -> Iterator[ast.Module]:
    """The top-level statement that holds the code, alone as in a notebook, or in its module.

    Python compiles `np.sin(x)` in another way if it sees that `np` is imported.
    """
    tree = _parsed(text)
    for statement in tree.body:
        start = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        if start <= code.co_firstlineno <= (statement.end_lineno or start):
            yield ast.Module([*_imports(tree), statement], [])
            yield ast.Module([statement], [])


def _imports(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        if getattr(node, "module", None) != "__future__":
            yield node
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _imports(child)


def _as_imported(module: ast.Module, code: types.CodeType, text: str) -> ast.Module:
    """pytest changes each `assert` in the files that it imports."""
    if any("@pytest_ar" in part.co_names for part in nested_code(code)):
        module = copy.deepcopy(module)
        rewrite = sys.modules["_pytest.assertion.rewrite"].rewrite_asserts
        rewrite(module, text.encode(), code.co_filename)
    return module


def _namesakes(code: types.CodeType, module: ast.Module) -> list[types.CodeType]:
    """The user's functions in the module that have the name and the first line of this one."""
    flags = code.co_flags & _ANNOTATIONS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # the import has shown them
        compiled = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    return [
        part
        for part in nested_code(compiled)
        if (part.co_name, part.co_firstlineno) == (code.co_name, code.co_firstlineno)
        if THUNK not in part.co_varnames
    ]


def _has_cells_of(new: types.CodeType, old: types.CodeType) -> bool:
    return new.co_freevars == old.co_freevars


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
