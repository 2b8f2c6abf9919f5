"""Write a branch, or both of its arms in a row if that costs less than a wrong guess.

`simplify-regions` has made selects of the cheap branches that cannot fail. Those left here have
checks, such as the ones for overflow in `n = n // 2 if n % 2 == 0 else 3 * n + 1`.
"""

from collections.abc import Sequence

from treadle.ir import (
    Apply,
    Assert,
    Assign,
    Block,
    Expr,
    If,
    Let,
    Load,
    Op,
    Statement,
    apply,
    expressions,
)

_MOST_STATEMENTS = 16  # in both arms. A branch that the processor guesses wrong takes as long.
_CHEAP = (
    *(Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.SELECT, Op.CAST),
    *(Op.EQ, Op.NE, Op.LT, Op.LE, Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR),
)


def either(flag: Expr, then: Sequence[Statement], otherwise: Sequence[Statement]) -> Block:
    """Both arms must assign the same variables, and read none of them."""
    both = (*then, *otherwise)
    has_checks = any(isinstance(statement, Assert) for statement in both)
    if not has_checks or len(both) > _MOST_STATEMENTS or not all(map(_is_cheap, both)):
        return (If(flag, tuple(then), tuple(otherwise)),)
    flat: list[Statement] = []
    for arm, is_skipped in ((then, ~flag), (otherwise, flag)):
        for statement in arm:
            if isinstance(statement, Assert):
                statement = Assert(statement.value | is_skipped, statement.failure)
            elif isinstance(statement, Assign) and arm is otherwise:
                old = statement.temp
                statement = Assign(old, _selected(flag, old, statement.value))
            flat.append(statement)
    return tuple(flat)


def _selected(flag: Expr, first: Expr, second: Expr) -> Expr:
    """A C compiler would make a branch of a select again, since the checks test its flag too."""
    if first.dtype.kind not in "iu":
        return apply(Op.SELECT, flag, first, second)
    return apply(Op.XOR, second, apply(Op.XOR, first, second) & -flag.cast(first.dtype))


def _is_cheap(statement: Statement) -> bool:
    return isinstance(statement, Let | Assign | Assert) and not any(
        isinstance(expr, Load) or (isinstance(expr, Apply) and expr.op not in _CHEAP)
        for expr in expressions(statement)
    )
