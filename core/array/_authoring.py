"""What Python's comparisons mean in a hand-written kernel, reducer or op."""

import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from treadle._errors import IRError
from treadle.array._origins import is_treadles
from treadle.ir import Expr, Index, is_equal, is_less, variables
from treadle.ir._asking import referee
from treadle.ir._index import Symbolic

_ON_SIZES: dict[str, Callable[[Index, Index], bool]] = {
    "==": is_equal,
    "bool": lambda a, b: not is_equal(a, b),
    "<": is_less,
    ">": lambda a, b: is_less(b, a),
    "<=": lambda a, b: not is_less(b, a),
    ">=": lambda a, b: not is_less(a, b),
}
_MASKS = (
    "Use the builder's 'when' with a mask: below(i, n) for i < n, below(i, 1) for i == 0, and + to"
    " join two. treadle.ir.minimum and maximum take indices."
)


@contextlib.contextmanager
def authoring() -> Iterator[None]:
    """Comparing sizes adds a guard, and comparing what differs between threads is refused."""
    token = referee.set(_decide)
    try:
        yield
    finally:
        referee.reset(token)


def _decide(operator: str, left: Any, right: Any) -> bool | None:
    frame = sys._getframe(2)
    module = str(frame.f_globals.get("__name__"))
    if is_treadles(module) or module.partition(".")[0] in sys.stdlib_module_names:
        return None
    running, following = _instructions(frame.f_code)[frame.f_lasti]
    if operator == "below":
        if "JUMP" in following and following.endswith(("TRUE", "FALSE", "OR_POP")):
            raise IRError(f"Python cannot branch on a mask. {_MASKS}")
        return None
    # A cache that the user's line calls compares its keys with no frame between.
    if operator == "==" and running not in ("COMPARE_OP", "CONTAINS_OP"):
        return None
    if not isinstance(right, int | float | np.number | np.bool_ | Symbolic | Expr):
        return None
    if isinstance(left, Expr) or isinstance(right, Expr):
        if operator == "==" and running == "COMPARE_OP":
            raise IRError(
                "== and != would compare Python objects. For values, apply Op.EQ or Op.NE."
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
    return _ON_SIZES[operator](left, right)


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> dict[int, tuple[str, str]]:
    """For each offset, the instruction there and the next one that does more than test a truth."""
    skipped = ("EXTENDED_ARG", "TO_BOOL", "COPY", "UNARY_NOT")
    listed = list(dis.get_instructions(code))
    names, following = {}, ""
    for this, after in reversed(list(itertools.pairwise(listed))):
        following = following if after.opname in skipped else after.opname
        names.update(dict.fromkeys(range(this.offset, after.offset), (this.opname, following)))
    return names
