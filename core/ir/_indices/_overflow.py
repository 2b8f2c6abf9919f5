"""Bound every number that computing an index goes through, so that none can overflow.

An index is exact in Python, but a kernel computes it in 32 or 64 bits. The bound counts every term
as positive, so it holds for the partial sums in any order. With `i < n` and `j < 8`, the index
`8*i - j` has the bound `8*(n + 1) + 7`. A bound that depends on sizes is checked at each call.
"""

import functools
import math
from collections.abc import Iterable, Mapping

from treadle._errors import UnsupportedError
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import (
    Binary,
    Index,
    Least,
    Monomial,
    Quotient,
    Remainder,
    Size,
    Sum,
    Var,
    from_terms,
    interval,
    nonnegative,
    product,
    subexpressions,
    terms,
    total,
    variables,
)
from treadle.ir._indices._memo import memoised
from treadle.ir._kernels._kernel import Kernel
from treadle.ir._kernels._walk import kernel_indices

_HEADROOM = 32  # for the small steps that an emitter adds, such as the lanes of a vector
_VAST = 2**40  # no array in memory has as many elements


def kernel_bound(kernel: Kernel) -> Index:
    """A number, or a formula in sizes, above the magnitude of all that a kernel's indices reach."""
    return index_bound([kernel.group_count, *kernel_indices(kernel)])


def index_bound(indices: Iterable[Index]) -> Index:
    parts = (part for index in dict.fromkeys(indices) for part in _parts(index))
    return joint_bound(map(_magnitude, dict.fromkeys(parts))) + _HEADROOM


def _parts(index: Index) -> Iterable[Index]:
    """Any size fits 64 bits, so one that is only clamped, such as a limit on trips, may be vast."""
    match index:
        case Least(int(limit), Size()) if limit >= _VAST:
            return (limit,)
    return subexpressions(index)


def joint_bound(bounds: Iterable[Index]) -> Index:
    """One bound for several. No term of any is negative, so the greatest of each will do."""
    greatest: dict[Monomial, int] = {}
    for bound in bounds:
        for atoms, coefficient in terms(bound):
            greatest[atoms] = max(greatest.get(atoms, 0), coefficient)
    return from_terms(greatest.items())


def require_64_bits(bound: Index, sizes: Mapping[Size, int] | None = None) -> None:
    """Refuse a bound that is too great for these sizes or, given none, whatever they are."""
    # Each coefficient stands for a literal, which must fit even where it is multiplied by zero.
    reached = sum(c for _, c in terms(bound)) if sizes is None else evaluate_index(bound, sizes)
    if reached >= 2**63:
        raise UnsupportedError(
            "the program's index arithmetic could pass 64 bits. Look for a step, an offset, a"
            " padding or a number of repeats that is far greater than its array, and reduce it."
        )


def fits_up_to(bound: Index, sizes: Mapping[Size, int]) -> bool:
    """Whether 64 bits are sure to do for these sizes and for all smaller ones."""

    @functools.cache
    def ceiling(index: Index) -> int:
        match index:
            case Size():
                return sizes[index]
            case Sum(parts):
                return sum(abs(c) * math.prod(map(ceiling, atoms)) for atoms, c in parts)
            case Quotient(left, int(divisor)):
                return ceiling(left) // divisor + 1
            case Binary(left, right):
                return max(ceiling(left), ceiling(right))
        assert isinstance(index, int), "a bound holds no variable"
        return abs(index)

    return ceiling(bound) < 2**63


def _rounded_up(bound: Index) -> Index:
    """With a power of two for its constant, so that an unrolled loop's copies have one bound."""
    constant = dict(terms(bound)).get((), 0)
    return bound - constant + (1 << constant.bit_length())


@memoised(1 << 14)
def _magnitude(index: Index) -> Index:
    """At least `abs(index)` and at least 1, so that a product bounds the ones on the way to it."""
    if isinstance(index, Sum):
        return total(product([abs(c), *map(_magnitude, atoms)]) for atoms, c in index.terms)
    low, high = interval(index)
    # Under a vast limit, the sizes give the closer bound.
    is_loose = high >= _VAST and isinstance(index, Var | Least)
    if -math.inf < low and high < math.inf and not is_loose:
        return int(max(-low, high, 1))
    if not variables(index) and low >= 0:
        return index + 1
    match index:
        case Var(limit) | Remainder(_, limit):
            return _magnitude(limit)
        case Quotient(left, right):
            dividend = _rounded_up(_magnitude(left))
            return dividend if variables(right) else Quotient(dividend, right) + 1
        case Least(left, right) if nonnegative(index):
            return Least(_magnitude(left), _magnitude(right))
        case Least(left, right):
            return joint_bound([_magnitude(left), _magnitude(right)])
    raise AssertionError(f"{type(index).__name__} is no kind of index")
