"""Compute single elements of graph values in kernel IR, inlining maps, views and gathers."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from treadle._errors import ScheduleError
from treadle.ir import (
    NEVER,
    Access,
    Apply,
    Assert,
    Buffer,
    Check,
    Constant,
    DType,
    Expr,
    Gather,
    Holds,
    Index,
    IndexValue,
    Iota,
    KernelBuilder,
    Literal,
    Load,
    Map,
    Mask,
    Op,
    Size,
    Value,
    Var,
    View,
    apply,
    at_least,
    simplify_mask,
    substitute,
)
from treadle.ir._indices._index import interval, within

_VAST = 2**48


class Element(NamedTuple):
    """An element of a value. It matters only where `mask` holds."""

    value: Value
    indices: tuple[Index, ...]
    mask: Mask = ()

    def skip_views(self) -> "Element":
        """The same element in what a chain of views reads. It ends at a view with a mask."""
        value, indices, mask = self
        while isinstance(view := value.node, View) and not view.mask:
            value, indices = view.source, view.locate(indices)[0]
        return Element(value, indices, mask)


Provider: TypeAlias = Buffer | Callable[[Element], Expr]
"""A buffer that holds a value, or a function from an `Element` of it to an expression."""


class Elements:
    """Emits each element once. Use a new one for each block, since it remembers temporaries.

    `providers` say where inlining stops: a value comes from its buffer or from its function.
    `sizes` has the kernel's own index for each size that is not one of its arguments.
    """

    def __init__(
        self,
        builder: KernelBuilder,
        providers: Mapping[Value, Provider],
        *,
        sizes: Mapping[Size, Index] | None = None,
    ) -> None:
        self._builder = builder
        self._providers = providers
        self._stand_ins: dict[tuple[Index, Index, int], Var] = {}
        self._meanings: dict[Any, Index] = {**(sizes or {})}
        self._numbers: dict[Element, Index] = {}  # the int64 elements that are sums of indices
        self.known: dict[Element, Expr] = {}
        """The expression of each element so far."""

    def get(self, value: Value, indices: tuple[Index, ...], mask: Mask = ()) -> Expr:
        """The element. The caller's guards or `mask` must keep `indices` within the shape."""
        places = enumerate(zip(indices, value.shape, strict=True))
        wanted = Element(value, tuple(self._in_range(*pair, axis) for axis, pair in places), mask)
        # Each generator yields the operands that it needs, so depth costs no Python stack.
        stack = [] if wanted in self.known else [(wanted, self._compute(wanted))]
        answer: Expr | None = None
        while stack:
            element, steps = stack[-1]
            try:
                operand = next(steps) if answer is None else steps.send(answer)
            except StopIteration as finished:
                answer = self.known[element] = self._builder.let(finished.value)
                stack.pop()
            else:
                if (answer := self.known.get(operand)) is None:
                    stack.append((operand, self._compute(operand)))
        return self.known[wanted]

    def _in_range(self, index: Index, extent: Index, axis: int) -> Index:
        """The index of a split that does not divide can seem to overshoot its extent, and then
        views do not simplify. So a variable with the true range stands in until the leaves."""
        if isinstance(index, int) or (isinstance(index, Var) and index.extent == extent):
            return index
        var = self._stand_ins.setdefault((index, extent, axis), Var(extent))
        self._meanings[var] = index
        return var + 0

    def _index(self, index: Index) -> Index:
        return substitute(index, self._meanings) if self._meanings else index

    def _mask(self, mask: Mask) -> Mask:
        return simplify_mask(mask, self._meanings)

    def _has_same_number(self, element: Element, other: Element) -> None:
        if other in self._numbers:
            self._numbers[element] = self._numbers[other]

    def _combine_numbers(self, element: Element, op: Op, operands: Sequence[Value]) -> None:
        """Follow the arithmetic of offsets, so that a gather need not check what is in range."""
        a, b = (self._numbers.get(element._replace(value=operand)) for operand in operands)
        if a is None or b is None or (op is Op.MUL and not isinstance(b, int)):
            return
        number = a + b if op is Op.ADD else a * b
        if max(map(abs, interval(number))) < _VAST:
            self._numbers[element] = number

    def _compute(self, element: Element) -> Generator[Element, Expr, Expr]:
        value, indices, mask = element
        if mask == NEVER:
            return Literal(0, value.dtype)
        if (provider := self._providers.get(value)) is not None:
            indices, mask = tuple(map(self._index, indices)), self._mask(mask)
            if isinstance(provider, Buffer):
                return Load(Access(provider, indices, mask))
            return provider(Element(value, indices, mask))
        match node := value.node:
            case Constant() if value.type.size == 1:
                if value.dtype is DType.INT64 and not mask:
                    self._numbers[element] = node.array.item()
                return Literal(node.array.item(), value.dtype)
            case Iota(axes, index):
                number = substitute(index, dict(zip(axes, indices, strict=True)))
                if not mask:
                    self._numbers[element] = number
                return IndexValue(self._index(number))
            case Map(op, operands):
                arguments = []
                for operand in operands:
                    arguments.append((yield Element(operand, indices, mask)))
                if op in (Op.ADD, Op.MUL) and self._numbers:
                    self._combine_numbers(element, op, operands)
                if op is Op.SELECT and isinstance(settled := arguments[0], Literal):
                    return arguments[1 if settled.value else 2]
                return Apply(op, tuple(arguments), value.dtype)
            case Check(source, condition):
                found = yield Element(source, indices, mask)
                holds = yield Element(condition, indices, mask)
                if mask:  # where the element does not matter, its operands are only zeros
                    holds = holds | ~Holds(self._mask(mask))
                self._builder.emit(Assert(holds, node.failure))
                return found
            case View(source):
                located, inside = node.locate(indices)
                found = yield Element(source, located, simplify_mask(mask + inside))
                if not inside:
                    self._has_same_number(element, Element(source, located, mask))
                if inside in ((), NEVER) or isinstance(self._providers.get(source), Buffer):
                    return found  # a masked load is zero already
                return apply(Op.SELECT, Holds(self._mask(inside)), found, 0)
            case Gather(table, positions, axis):
                end = axis + len(positions.shape)
                position = yield (where := Element(positions, indices[axis:end], mask))
                place = self._numbers.get(where)
                if place is None or not within(place, table.shape[axis]):
                    extent, wanted = self._index(table.shape[axis]), self._mask(mask)
                    place = self._builder.index(position, extent, wanted, failure=node.failure)
                # A bad index binds zero, which an empty table does not have either.
                safe = simplify_mask(mask + at_least(table.shape[axis], 1))
                found = yield (at := Element(table, (*indices[:axis], place, *indices[end:]), safe))
                self._has_same_number(element, at)
                return found
        raise ScheduleError(f"{node.name} cannot be computed element by element")
