"""Integer expressions over sizes and loop variables, kept in a normal form.

An index is an `int` or a polynomial over atoms. Every variable carries its range, so an
expression simplifies with no context: `(4*i + j) // 4` is `i` when `j` has extent 4.
Division rounds down and divisors are never negative. A zero divisor gives zero; it only
arises from the extents of an empty array.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import attrs

from treadle.ir._fields import UNHASHED, Binder
from treadle.ir._indices._interception import interceptable, interceptor, with_intercepted_hash
from treadle.ir._indices._memo import memoised

if TYPE_CHECKING:
    from treadle.ir._indices._run_time import Origin
    from treadle.ir._indices._sizes import SizeScope

MAX_RANK = 64
next_serial = itertools.count(MAX_RANK).__next__  # lower serials number the axes of a shape
_cached = memoised(1 << 14)
_MAX_MINIMA = 8  # in a sum whose sign is to be proved, since each one doubles the cases


class Symbolic:
    """An index that is not a plain integer."""

    __slots__ = ()

    def __add__(self, other: Index) -> Index:
        return _add(self, other)

    def __sub__(self, other: Index) -> Index:
        return _add(self, -other)

    def __rsub__(self, other: Index) -> Index:
        return _add(-self, other)

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]

    __radd__ = __add__
    __rmul__ = __mul__

    if not TYPE_CHECKING:  # the compiler itself must use `is_less`
        __lt__, __le__ = interceptable("<", NotImplemented), interceptable("<=", NotImplemented)
        __gt__, __ge__ = interceptable(">", NotImplemented), interceptable(">=", NotImplemented)
        __bool__ = interceptable("bool", True)


Index: TypeAlias = int | Symbolic
"""An integer, or an expression over sizes and variables. It takes `+`, `-`, `*`, `//` and `%`."""
Monomial: TypeAlias = tuple[Symbolic, ...]


@with_intercepted_hash
@attrs.frozen(eq=False, unsafe_hash=True, cache_hash=True)
class Size(Symbolic, Binder):
    """An extent that is known only when the program runs. It is zero or more."""

    label: str = attrs.field(default="n", eq=False, metadata=UNHASHED)
    _scope: SizeScope | None = attrs.field(
        alias="_scope", default=None, eq=False, repr=False, metadata=UNHASHED
    )
    _serial: int = attrs.field(alias="_serial", factory=next_serial, metadata=UNHASHED)
    _origin: Origin | None = attrs.field(
        alias="_origin", default=None, eq=False, repr=False, metadata=UNHASHED
    )

    def __eq__(self, other: Any) -> Any:
        if (ask := interceptor.get()) and (answer := ask("==", self, other)) is not None:
            return answer
        if type(other) is not Size:
            return NotImplemented
        return self._serial == other._serial


@with_intercepted_hash
@attrs.frozen(eq=False, unsafe_hash=True, cache_hash=True)
class Var(Symbolic, Binder):
    """A variable in `range(extent)`. The extent may hold sizes, but no other variable."""

    extent: Index
    _serial: int = attrs.field(alias="_serial", factory=next_serial, metadata=UNHASHED)

    def __eq__(self, other: Any) -> Any:
        if (ask := interceptor.get()) and (answer := ask("==", self, other)) is not None:
            return answer
        if type(other) is not Var:
            return NotImplemented
        return self._serial == other._serial and self.extent == other.extent


@with_intercepted_hash
@attrs.frozen(eq=False, unsafe_hash=True, cache_hash=True)
class Binary(Symbolic):
    """An atom with two operands. Build one with `//`, `%`, `minimum` or `maximum`."""

    left: Index
    right: Index

    def __eq__(self, other: Any) -> Any:
        if (ask := interceptor.get()) and (answer := ask("==", self, other)) is not None:
            return answer
        if type(other) is not type(self):
            return NotImplemented
        return self.left == other.left and self.right == other.right


class Quotient(Binary):
    """`left // right`."""

    __slots__ = ()


class Remainder(Binary):
    """`left % right`."""

    __slots__ = ()


class Least(Binary):
    """The lesser of two indices."""

    __slots__ = ()


@with_intercepted_hash
@attrs.frozen(eq=False, unsafe_hash=True, cache_hash=True)
class Sum(Symbolic):
    """Monomials with their coefficients, in a fixed order. The empty monomial is 1."""

    terms: tuple[tuple[Monomial, int], ...]

    def __eq__(self, other: Any) -> Any:
        if (ask := interceptor.get()) and (answer := ask("==", self, other)) is not None:
            return answer
        if type(other) is not Sum:
            return NotImplemented
        return self.terms == other.terms


def terms(index: Index) -> tuple[tuple[Monomial, int], ...]:
    """The index as a sum of (product of atoms, coefficient) pairs."""
    if type(index) is Sum:
        return index.terms
    if type(index) is Var:
        return () if index.extent == 1 else (((index,), 1),)
    if isinstance(index, Symbolic):
        return (((index,), 1),)
    return (((), int(index)),) if index else ()


@_cached
def _order(index: Index) -> tuple[object, ...]:
    match index:
        case Var() | Size():
            return (1, index._serial)
        case Binary(left, right):
            return (2, type(index).__name__, _order(left), _order(right))
        case Sum(parts):
            return (3, tuple((tuple(map(_order, atoms)), c) for atoms, c in parts))
    return (0, index)


def _term_order(term: tuple[Monomial, int]) -> tuple[object, ...]:
    atoms = term[0]
    if len(atoms) == 1 and type(var := atoms[0]) is Var:  # what `_order` gives, without hashing
        return False, ((1, var._serial),)
    return not atoms, tuple(map(_order, atoms))


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Index:
    """The inverse of `terms`."""
    merged: dict[Monomial, int] = {}
    for atoms, coefficient in parts:
        merged[atoms] = merged.get(atoms, 0) + coefficient
    return _from_merged([term for term in merged.items() if term[1]])


def _from_merged(kept: list[tuple[Monomial, int]], is_sorted: bool = False) -> Index:
    """The sum of terms whose monomials differ and whose coefficients are not zero."""
    if not kept:
        return 0
    if len(kept) == 1:
        atoms, coefficient = kept[0]
        if not atoms:
            return coefficient
        if len(atoms) == 1 and coefficient == 1:
            return atoms[0]
    if not is_sorted:
        kept.sort(key=_term_order)
    return Sum(tuple(kept))


def total(indices: Iterable[Index]) -> Index:
    """The sum of the indices."""
    return from_terms([term for index in indices for term in terms(index)])


def _add(left: Index, right: Index) -> Index:
    if type(right) is not int:
        return from_terms(terms(left) + terms(right))
    parts = list(terms(left))
    if parts and not parts[-1][0]:  # the constant comes last
        right += parts.pop()[1]
    return _from_merged([*parts, ((), right)] if right else parts, is_sorted=True)


def product(indices: Iterable[Index]) -> Index:
    """The product of the indices."""
    return math.prod(indices)


def _multiply(left: Index, right: Index) -> Index:
    if type(right) is int:
        return _from_merged([(a, c * right) for a, c in terms(left) if right], is_sorted=True)
    return from_terms(
        (tuple(sorted(a + b, key=_order)) if a and b else a + b, c * d)
        for a, c in terms(left)
        for b, d in terms(right)
    )


@overload
def ceil_div(index: int, divisor: int) -> int: ...
@overload
def ceil_div(index: Index, divisor: Index) -> Index: ...
def ceil_div(index: Index, divisor: Index) -> Index:
    """Division that rounds up. Two integers give an integer."""
    return (index + divisor - 1) // divisor


def tile_size(extent: Index, limit: int) -> int:
    """The least power of two that covers a constant extent, but never more than `limit`."""
    return min(limit, 1 << max(extent - 1, 0).bit_length()) if isinstance(extent, int) else limit


def minimum(left: Index, right: Index) -> Index:
    """The lesser of two indices."""
    if nonnegative(right - left):
        return left
    if nonnegative(left - right):
        return right
    return Least(*sorted((left, right), key=_order))


def maximum(left: Index, right: Index) -> Index:
    """The greater of two indices."""
    return -minimum(-left, -right)


def split_multiple(index: Index, divisor: Index) -> tuple[Index, Index]:
    """(q, r) with `index == q * divisor + r`, where q takes the terms that divide exactly."""
    lead, scale = max(terms(divisor), key=lambda term: len(term[0]))
    parts = []
    for atoms, coefficient in terms(index):
        if coefficient % scale == 0 and all(atoms.count(a) >= lead.count(a) for a in lead):
            rest = list(atoms)
            for atom in lead:
                rest.remove(atom)
            parts.append((tuple(rest), coefficient // scale))
    quotient = from_terms(parts)
    remainder = index - quotient * divisor
    return (quotient, remainder) if len(terms(remainder)) < len(terms(index)) else (0, index)


@_cached
def _divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 0:
        return 0, 0
    if isinstance(divisor, int) and divisor < 0:
        raise ValueError(f"an index cannot be divided by the negative number {divisor}")
    whole, rest = split_multiple(index, divisor)
    if isinstance(divisor, int):
        carry = dict(terms(rest)).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
    if rest == 0 or within(rest, divisor):
        return whole, rest
    if within(rest + divisor, divisor):
        return whole - 1, rest + divisor
    for factor in _common_factors(rest, divisor):
        high, low = split_multiple(rest, factor)
        if high != 0 and (low == 0 or within(low, factor)):
            quotient, remainder = _divide(high, split_multiple(divisor, factor)[0])
            return whole + quotient, remainder * factor + low
    if isinstance(rest, Remainder):
        count, spare = split_multiple(rest.right, divisor)
        if spare == 0:
            quotient, remainder = _divide(rest.left, divisor)
            return whole + quotient % count, remainder
    for atoms, coefficient in terms(rest):
        if coefficient == 1 and len(atoms) == 1 and isinstance(inner := atoms[0], Quotient):
            unnested = (rest - inner) * inner.right + inner.left
            return whole + unnested // (inner.right * divisor), Remainder(rest, divisor)
    return whole + Quotient(rest, divisor), Remainder(rest, divisor)


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    """Proper factors that the divisor shares with a term of the index, largest first."""
    if len(terms(divisor)) != 1:
        return []
    ((lead, scale),) = terms(divisor)
    shared = {
        (tuple(a for a in dict.fromkeys(lead) if a in atoms), math.gcd(scale, coefficient)): None
        for atoms, coefficient in terms(index)
    }
    ranked = sorted(shared, key=lambda term: (-len(term[0]), -term[1]))
    return [f for f in (from_terms([term]) for term in ranked) if f not in (1, divisor)]


@_cached
def interval(index: Index) -> tuple[float, float]:
    """Numbers that the index never goes below or above. They may be infinite."""
    match index:
        case int():
            return index, index
        case Var(extent):
            return 0, max(interval(extent)[1] - 1, 0)
        case Quotient(left, right):
            low, high = interval(left)
            if isinstance(right, int):
                return tuple(v if math.isinf(v) else v // right for v in (low, high))  # type: ignore[return-value]
            return min(low, 0), max(high, 0)
        case Remainder(_, right):
            return 0, max(interval(right)[1] - 1, 0)
        case Least(left, right):
            (a, b), (c, d) = interval(left), interval(right)
            return min(a, c), min(b, d)
        case Sum(parts):
            spans = [
                functools.reduce(_span_product, map(interval, m), interval(c)) for m, c in parts
            ]
            return sum(span[0] for span in spans), sum(span[1] for span in spans)
    return 0, math.inf


def _span_product(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


@_cached
def extreme(index: Index, highest: bool) -> Index | None:
    """A bound on the index in terms of sizes alone, or None if none is found."""
    if not variables(index):
        return index
    match index:
        case Var(extent):
            return extent - 1 if highest else 0
        case Remainder(_, right) if not variables(right):
            return right - 1 if highest else 0
        case Quotient(left, right) if not variables(right):
            bound = extreme(left, highest)
            return None if bound is None else bound // right
        case Least(left, right):
            a, b = extreme(left, highest), extreme(right, highest)
            return None if a is None or b is None else minimum(a, b)
        case Sum(parts):
            bounds: list[Index] = []
            for atoms, coefficient in parts:
                if len(atoms) > 1 and not all(map(nonnegative, atoms)):
                    return None
                ends = [extreme(atom, highest == (coefficient > 0)) for atom in atoms]
                if None in ends:
                    return None
                bounds.append(product(end for end in ends if end is not None) * coefficient)
            return total(bounds)
    return None


@_cached
def nonnegative(index: Index) -> bool:
    """Whether `index >= 0` is proved for all values of its variables and sizes."""
    low, high = interval(index)
    if low >= 0 or high < 0:
        return low >= 0
    minima = [(m[0], c) for m, c in terms(index) if len(m) == 1 and isinstance(m[0], Least)]
    if len(minima) > _MAX_MINIMA:
        return False
    if minima:
        least, coefficient = minima[0]
        cases = (index + (side - least) * coefficient for side in (least.left, least.right))
        return (all if coefficient > 0 else any)(map(nonnegative, cases))
    bound = extreme(index, False) if variables(index) else None
    return bound is not None and nonnegative(bound)


def within(index: Index, extent: Index) -> bool:
    """Whether `0 <= index < extent` is proved."""
    return nonnegative(index) and nonnegative(extent - 1 - index)


def subexpressions(index: Index) -> Iterator[Index]:
    """The index and every atom and operand inside it. The extents of variables are left out."""
    yield index
    if isinstance(index, Binary):
        yield from subexpressions(index.left)
        yield from subexpressions(index.right)
    elif isinstance(index, Sum):
        for atoms, _ in index.terms:
            for atom in atoms:
                yield from subexpressions(atom)


@_cached
def variables(index: Index) -> frozenset[Var]:
    """The variables that the index depends on."""
    return frozenset(part for part in subexpressions(index) if isinstance(part, Var))


@_cached
def sizes_in(index: Index) -> frozenset[Size]:
    """The sizes that the index depends on. Those in the extents of its variables are left out."""
    return frozenset(part for part in subexpressions(index) if isinstance(part, Size))


def substitute(index: Index, values: Mapping[Var, Index] | Mapping[Size, Index]) -> Index:
    """Replace variables or sizes, all at once, and simplify."""
    if type(index) is int:
        return index
    match index:
        case Var() | Size():
            new: Index = values.get(index, index)  # type: ignore[arg-type]
            return new if type(new) in (int, Sum) else _from_merged([*terms(new)])
        case Sum(parts):
            expanded: list[tuple[Monomial, int]] = []
            for atoms, c in parts:
                if len(atoms) == 1:
                    expanded += [(m, c * d) for m, d in terms(substitute(atoms[0], values))]
                else:
                    expanded += terms(product([c, *(substitute(a, values) for a in atoms)]))
            return from_terms(expanded)
        case Quotient(left, right):
            return _divide(substitute(left, values), substitute(right, values))[0]
        case Remainder(left, right):
            return _divide(substitute(left, values), substitute(right, values))[1]
        case Least(left, right):
            return minimum(substitute(left, values), substitute(right, values))
    return index
