"""Read sizes, indices, masks and types."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from treadle.ir._indices._addressing import Mask
from treadle.ir._indices._index import (
    MAX_RANK,
    Index,
    Least,
    Quotient,
    Remainder,
    Size,
    Var,
    minimum,
    terms,
    total,
    variables,
)
from treadle.ir._indices._run_time import Origin
from treadle.ir._indices._sizes import Guard, SizeScope, is_equal, is_less
from treadle.ir._text._tokens import MAX_DIGITS, Cursor, Token
from treadle.ir._text._vocabulary import DTYPES
from treadle.ir._types import DType, TensorType

_T = TypeVar("_T")
_MAX_TERMS = 1024  # products are multiplied out, so a short text could ask for very many
_AXIS = re.compile("i([0-9]{1,2})")
_RANK = re.compile(r"_([0-9]{1,18})\Z")


def stem(name: str) -> str:
    return _RANK.sub("", name)


def _rank(name: str) -> int:
    return int(found[1]) if (found := _RANK.search(name)) else -1


class IndexParser(Cursor):
    """A name that is declared again with the same type is the same binder, in the whole text."""

    def __init__(self, text: str, origin: str, given: Mapping[str, Index]) -> None:
        super().__init__(text, origin)
        self.symbols: dict[str, Any] = {}
        self.sizes: dict[str, Index] = {}
        self._given = given
        # Names with no number are the oldest, in order of appearance.
        names = {token.text: None for token in self.tokens if token.kind == "name"}
        self._serials = {name: Size()._serial for name in sorted(names, key=_rank)}

    def lookup(self, kind: type[_T], what: str) -> _T:
        token = self.take("name")
        if isinstance(found := self.symbols.get(token.text), kind):
            return found
        raise self.unknown(token, what, (n for n, s in self.symbols.items() if isinstance(s, kind)))

    def declarations(self) -> None:
        """`size n "label" = 3` and `assume n - 1 != 0`. A size that was given stands for that."""
        scope = SizeScope(closed=True)
        while self.accept("size"):
            token = self.take("name")
            if (name := token.text) in self.sizes:
                raise self.error(token, f"the size {token} is declared twice")
            label, known = self.label(name), self.accept("=")
            origin = None
            if not known and self.accept("at"):
                self.expect("run"), self.expect("time")
                origin = Origin(closed=True, is_from_text=True)
            size = Size(label, scope if known else None, self._serials[name], origin)
            if known:
                scope.examples[size] = self.integer()
            self.symbols[name] = self.sizes[name] = self._given.get(name, size)
        while self.accept("assume"):
            token, left = self.peek(), self.index()
            relation = self.expect("==", "!=", ">=", "<").text
            guard = Guard(left - self.index(), relation in ("==", "!="), relation in ("==", ">="))
            scope.guards[guard] = None
            try:
                holds = self._holds(guard) if self._given else guard.holds(scope.examples)
            except KeyError:
                raise self.error(token, "its sizes need examples, as in 'size n = 3'") from None
            if not holds:
                what = "these inputs" if self._given else "the examples of its sizes"
                raise self.error(token, f"this assumption does not hold for {what}")

    @staticmethod
    def _holds(guard: Guard) -> bool:
        """On sizes of a trace, which is then guarded in turn."""
        fact = is_equal(guard.index, 0) if guard.equality else not is_less(guard.index, 0)
        return fact == guard.outcome

    def binding(self) -> Var:
        """`name < extent`. The names i0, i1, ... are the axes of a shape."""
        name = self.take("name").text
        self.expect("<")
        token, extent = self.peek(), self.index()
        if variables(extent) or (isinstance(extent, int) and extent < 0):
            raise self.error(token, "an extent cannot be negative or use a variable")
        axis = int(found[1]) if (found := _AXIS.fullmatch(name)) else MAX_RANK
        var = self.symbols[name] = Var(extent, axis if axis < MAX_RANK else self._serials[name])
        return var

    def index(self) -> Index:
        with self.nested():
            parts = [self._product()]
            while self.peek().text in ("+", "-"):
                parts.append(self._product() if self.take().text == "+" else -self._product())
        return total(parts) if len(parts) > 1 else parts[0]

    def _product(self) -> Index:
        left, count = self._factor(), 0
        while self.peek().text in ("*", "//", "%"):
            operator, count = self.take(), count + 1
            with self.nested(count):
                left = self._combine(operator, left, self._factor())
        return left

    def _combine(self, operator: Token, left: Index, right: Index) -> Index:
        """Divisions stay as they are written: simplifying one again might change it."""
        if operator.text == "*":
            if len(terms(left)) * len(terms(right)) <= _MAX_TERMS:
                result = left * right
                if all(len(m) <= MAX_RANK and abs(c) < 10**MAX_DIGITS for m, c in terms(result)):
                    return result
            raise self.error(operator, "this product is too large")
        if isinstance(right, int) and right < 0:
            raise self.error(operator, "a divisor cannot be negative")
        if right == 0:
            return 0
        if self._given or (isinstance(left, int) and isinstance(right, int)):
            return left // right if operator.text == "//" else left % right
        return (Quotient if operator.text == "//" else Remainder)(left, right)

    def _factor(self) -> Index:
        negative = self.accept("-")
        if self.peek().kind == "number":
            index: Index = self.integer()
        elif self.accept("("):
            index = self.binding() if self.accept("for") else self.index()
            self.expect(")")
        elif self.peek().text == "min" and self.peek(1).text == "(":
            self.take(), self.take()
            left, _, right, _ = self.index(), self.expect(","), self.index(), self.expect(")")
            both = isinstance(left, int) and isinstance(right, int)
            index = minimum(left, right) if both or self._given else Least(left, right)
        elif self.peek().kind == "name":
            index = self.lookup(Index, "size or variable")  # type: ignore[arg-type]
        else:
            raise self.expected("an index")
        return -index if negative else index

    def mask(self) -> Mask:
        conditions: list[Index] = []
        while not conditions or self.accept("and"):
            left, relation, right = self.index(), self.expect(">=", ">", "<=", "<"), self.index()
            high, low = (left, right) if ">" in relation.text else (right, left)
            margin = high if low == 0 else high - low
            conditions.append(margin if "=" in relation.text else margin - 1)
        return tuple(conditions)

    def dtype(self) -> DType:
        if (token := self.take("name")).text not in DTYPES:
            raise self.unknown(token, "dtype", DTYPES)
        return DTYPES[token.text]

    def tensor_type(self) -> TensorType:
        token, dtype = self.peek(), self.dtype()
        self.expect("(")
        shape = tuple(self.listed(self.index, ")"))
        if math.prod(len(terms(extent)) or 1 for extent in shape[:MAX_RANK]) > _MAX_TERMS:
            raise self.error(token, "the product of these extents is too large")
        with self.blaming(token):
            return TensorType(dtype, shape)
