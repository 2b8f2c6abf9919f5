"""What Python's comparisons mean in a hand-written kernel, reducer or op."""

import contextlib
import dis
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle import IRError, TreadleError
from treadle.ir import (
    Access,
    Expr,
    Index,
    Symbolic,
    intercept_comparisons,
    is_equal,
    nonnegative,
    specialise,
    variables,
)
from treadle.plugins.numpy._introspection._frames import is_ours, is_stdlib, module_of
from treadle.plugins.numpy._tracer._sizes import SIZE_COMPARISONS

_OPERATOR_NAMES = {"==": "eq", "bool": "ne", "<": "lt", ">": "gt", "<=": "le", ">=": "ge"}
_MASKS = (
    "Use the builder's 'when' with a mask: below(i, n) for i < n, below(i, 1) for i == 0, and + to"
    " join two. treadle.ir.minimum and maximum take indices."
)
_INSERTIONS = ("BUILD_MAP", "MAP_ADD", "STORE_SUBSCR")
_NUMBERS = int | float | np.number | np.bool_
# By the names that Python's own `TypeError` gives the classes.
_WHAT_THEY_TAKE = {
    "UsersMask": (
        "A mask takes only +, which joins two. The opposite of below(i, n) is below(n - 1, i), and"
        " treadle.ir.Holds(mask) is a value, which takes & | ~."
    ),
    "Buffer|Access": "Read an element with k.load(x[i]), and write one with k.store(y[i], value).",
    "Temp|Apply|Literal": (
        "A value of a kernel takes + - * /, < <= > >=, & | ~ and abs. For the rest, use"
        " treadle.ir.apply, as in apply(Op.SQRT, value)."
    ),
    "Var|Size|Sum|Quotient|Remainder|Least": (
        "An index takes + - * // %, and indexes only buffers. treadle.ir.IndexValue(index) is its"
        " value, and the builder's 'loop' counts up to a size."
    ),
}


def checking_comparisons() -> contextlib.AbstractContextManager[None]:
    """Comparing sizes adds a guard, and comparing what differs between threads is refused."""
    return intercept_comparisons(functools.partial(_decide, set()))


@contextlib.contextmanager
def explaining_operators() -> Iterator[None]:
    """Say what to write where Python cannot apply an operator or a function to a part of the IR."""
    try:
        yield
    except TypeError as error:
        for classes, advice in _WHAT_THEY_TAKE.items():
            if re.search(rf"\b({classes})\b", str(error)) and not isinstance(error, TreadleError):
                raise IRError(f"{error}. {advice}").with_traceback(error.__traceback__) from None
        raise


def _decide(keys: set[Any], operator: str, left: Any, right: Any) -> int | None:
    """`keys` are the indices and values that the user's code has made keys of its dicts."""
    frame = sys._getframe(2)
    if is_ours(frame) or is_stdlib(module_of(frame)):
        return None
    if operator == "below":
        return True
    if isinstance(left, tuple):
        raise IRError(f"Python cannot branch on a mask. {_MASKS}")
    running = _instructions(frame.f_code)[frame.f_lasti]
    if operator == "hash":
        return _hash(keys, left, running)
    if not isinstance(right, _NUMBERS | Symbolic | Expr):
        return None
    if isinstance(left, Access):
        raise IRError("Python cannot compare or branch on an element. Load it, and use 'when'.")
    if isinstance(left, Expr) or isinstance(right, Expr):
        seeks_object = (
            running != "COMPARE_OP" and isinstance(left, Expr) and isinstance(right, Expr)
        )
        if operator == "==" and not seeks_object:
            raise IRError(
                "==, != and 'in' would compare Python objects. For values, apply Op.EQ or Op.NE."
            )
        return None
    if not isinstance(right, Symbolic) and right != int(right):
        raise IRError(f"an index cannot be compared with {right}")
    right = right if isinstance(right, Symbolic) else int(right)
    if variables(left - right):
        raise IRError(
            "Python cannot compare or branch on an index that depends on a thread,"
            f" a group, a loop or the data. {_MASKS}"
        )
    return SIZE_COMPARISONS[_OPERATOR_NAMES[operator]](left, right)


def _hash(keys: set[Any], key: Index | Expr, running: str) -> int | None:
    """A dict may keep things under an index or a value, but nothing may be searched for one."""
    if running in _INSERTIONS:
        keys.add(key)
        return None
    if running == "BINARY_SUBSCR" and key in keys and not any(_may_meet(key, k) for k in keys):
        return None
    if isinstance(key, Expr) or variables(key):
        raise IRError(
            "a set or a dict cannot be searched for a value, or for an index that depends on a"
            f" thread, a group, a loop or the data. Keep a table in a buffer. {_MASKS}"
        )
    size = specialise(key)
    if any(not isinstance(k, Expr) and not variables(k) and is_equal(k, size) for k in keys):
        raise IRError("a dict with a symbolic size for a key cannot be searched. Use a list.")
    return hash(size)


def _may_meet(key: Index | Expr, other: Index | Expr) -> bool:
    """Whether two indices are different keys to Python, but may be equal in some thread."""
    if isinstance(key, Expr) or isinstance(other, Expr) or key == other:
        return False
    if not variables(key - other):
        return is_equal(key, other)
    return not (nonnegative(key - other - 1) or nonnegative(other - key - 1))


def _is_subscript(instruction: dis.Instruction) -> bool:
    """From Python 3.14 on, a subscript is one of the binary operators."""
    return (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> dict[int, str]:
    """The name of the instruction at each offset."""
    return {
        offset: "BINARY_SUBSCR" if _is_subscript(this) else this.opname
        for this, after in itertools.pairwise(dis.get_instructions(code))
        for offset in range(this.offset, after.offset)
    }
