"""Solve, invert and factor stacks of matrices, with the dtypes and errors of `numpy.linalg`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treadle.ir import DType, Index, Op, Value, expect_equal, specialise
from treadle.ops._arithmetic import bitwise_or, equal, isnan, multiply, sign, where
from treadle.ops._checks import check
from treadle.ops._composites import stack
from treadle.ops._elementwise import cast, constant, elementwise
from treadle.ops._linalg import _looped, _unrolled
from treadle.ops._linalg._lapack import Lapack, linalg_error, result_dtype
from treadle.ops._linalg._pivots import Outcome
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce
from treadle.ops._views import broadcast_to, describe_shape, expand_dims, squeeze, swap_axes

# The largest orders. Straight code for an order of 6 takes four seconds to compile. It is twice as
# fast as the loops for one matrix of order 2, and ten times for a stack, which loops do not repay.
_UNROLLED, _UNROLLED_IN_A_STACK, _LOOPED = 3, 4, 8
_SINGULAR, _NOT_DEFINITE = "Singular matrix", "Matrix is not positive definite"


class _Method(NamedTuple):
    """A way to generate code. It takes float64, in which NumPy computes whatever it is given."""

    solve: Callable[[Value, Value], Outcome]
    pivots: Callable[[Value], list[Value]]
    cholesky: Callable[[Value], Outcome]


def _is_at_most(extent: Index, limit: int) -> bool:
    """It asks nothing about a symbolic size, so that one program serves every order."""
    return isinstance(extent, int) and 1 <= extent <= limit


def _method(*operands: Value) -> _Method | None:
    """How to generate code for a square matrix and a right-hand side, or None to call LAPACK."""
    (height, width), is_stack = operands[0].shape[-2:], any(len(x.shape) > 2 for x in operands)
    if result_dtype(*operands).kind != "f" or height != width:
        return None
    if _is_at_most(height, _UNROLLED_IN_A_STACK if is_stack else _UNROLLED):
        return _Method(_unrolled.solve, _unrolled.pivots, _unrolled.cholesky)
    if not is_stack and _is_at_most(height, _LOOPED):
        return _Method(_looped.solve, _looped.pivots, _looped.cholesky)
    return None


def require_matrices(a: Value) -> Value:
    """The value, which must be a matrix or a stack of them."""
    if len(a.shape) < 2:
        raise linalg_error(
            f"{len(a.shape)}-dimensional array given. Array must be at least two-dimensional"
        )
    return a


def require_square(a: Value) -> Value:
    """The value, which must be a square matrix or a stack of them."""
    problem = "Last 2 dimensions of the array must be square"
    height, width = require_matrices(a).shape[-2:]
    if not expect_equal(height, width, problem):
        raise linalg_error(f"{problem}, and not {describe_shape(a.shape[-2:])}")
    return a


def _wide(a: Value) -> Value:
    return cast(a, DType.FLOAT64)


def _checked(outcome: Outcome, dtype: DType, message: str, doubt: str | None) -> Value:
    is_bad = bitwise_or(outcome.has_failed, outcome.is_doubtful) if doubt else outcome.has_failed
    holds, result = expand_dims(equal(is_bad, False), [-2, -1]), cast(outcome.result, dtype)
    return check(result, holds, doubt or message, error=np.linalg.LinAlgError)


def solve(a: Value, b: Value, *, by_lapack: bool = False, doubt: str | None = None) -> Value:
    """`numpy.linalg.solve`. `b` is a vector, or a stack of matrices.

    A small system gets generated code, unless `by_lapack`. That code and LAPACK may disagree on
    a matrix that is singular to within rounding. With `doubt`, the code fails with that message
    wherever LAPACK might fail, so that the caller can then ask LAPACK.
    """
    order, problem = require_square(a).shape[-1], "the right-hand side does not fit the matrix"
    if not b.shape or not expect_equal(b.shape[-2:][0], order, problem):
        raise linalg_error(f"{problem}: {describe_shape(b.shape)} and {describe_shape(a.shape)}")
    method = None if by_lapack else _method(a, b)
    if method and len(b.shape) == 1:
        return squeeze(solve(a, expand_dims(b, [1]), doubt=doubt), [-1])
    if method and _is_at_most(b.shape[-1], _LOOPED):
        b = broadcast_to(b, (*b.shape[:-2], order, b.shape[-1]))
        return _checked(method.solve(_wide(a), _wide(b)), result_dtype(a, b), _SINGULAR, doubt)
    if method and _is_at_most(order, _UNROLLED_IN_A_STACK):  # many columns become a stack
        columns = solve(expand_dims(a, [-3]), expand_dims(swap_axes(b), [-1]), doubt=doubt)
        return swap_axes(squeeze(columns, [-1]))
    return Lapack((a, b), "solve").output()


def inverse(a: Value, *, by_lapack: bool = False, doubt: str | None = None) -> Value:
    """`numpy.linalg.inv`. The keywords are those of `solve`."""
    if not _method(require_square(a)) or by_lapack:
        return Lapack((a,), "inv").output()
    return solve(a, constant(np.eye(specialise(a.shape[-1])), result_dtype(a)), doubt=doubt)


def _product(factors: list[Value]) -> Value:
    """A singular matrix gets a zero with no sign, as in NumPy."""
    is_singular = functools.reduce(bitwise_or, [equal(factor, 0) for factor in factors])
    return where(is_singular, 0, functools.reduce(multiply, factors))


def determinant(a: Value) -> Value:
    """`numpy.linalg.det`."""
    if not (method := _method(require_square(a))):
        return Lapack((a,), "det").output()
    return cast(_product(method.pivots(_wide(a))), result_dtype(a))


def log_determinant(a: Value) -> tuple[Value, Value]:
    """`numpy.linalg.slogdet`: the determinant's sign, and the logarithm of its magnitude."""
    if not (method := _method(require_square(a))):
        node = Lapack((a,), "slogdet")
        return node.output(0), node.output(1)
    pivots, dtype = method.pivots(_wide(a)), result_dtype(a)
    logarithms = elementwise(Op.LOG, elementwise(Op.ABS, stack(pivots, 0)))
    signs = _product([where(isnan(pivot), 1, sign(pivot)) for pivot in pivots])
    return cast(signs, dtype), cast(reduce(Fold(Op.ADD), logarithms, [0]), dtype)


def cholesky(
    a: Value, *, upper: bool = False, by_lapack: bool = False, doubt: str | None = None
) -> Value:
    """`numpy.linalg.cholesky`, which reads only one triangle. The other keywords are `solve`'s."""
    if not (method := _method(require_square(a))) or by_lapack:
        return Lapack((a,), "cholesky", {"upper": upper}).output()
    outcome = method.cholesky(_wide(swap_axes(a) if upper else a))
    lower = _checked(outcome, result_dtype(a), _NOT_DEFINITE, doubt)
    return swap_axes(lower) if upper else lower
