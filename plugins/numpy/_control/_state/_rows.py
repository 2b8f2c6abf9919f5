"""The items of a list that the program holds, as rows of buffers: one for each value of an item."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import DType, Shape, TensorType, Value, sizes_in
from treadle.plugins.numpy._control._state._forms import Form, is_number
from treadle.plugins.numpy._control._state._snapshot import DEAD
from treadle.plugins.numpy._nesting import kinds_in, take_apart
from treadle.plugins.numpy._tracer._base import Trace
from treadle.plugins.numpy._tracer._scalars._mixed import type_of, values_of
from treadle.plugins.numpy._tracer._scalars._number_types import NumberType

_UNEVEN = "it puts items of different shapes or types in a list"


@attrs.frozen
class Leaf:
    """A number or an array in an item."""

    type: NumberType
    shape: Shape | None
    """None for a number."""
    is_list: bool = False
    """Whether it is itself a list that the program holds."""

    def join(self, other: Leaf) -> Leaf:
        is_alike = (self.shape, self.is_list) == (other.shape, other.is_list)
        if not is_alike or not (joint := self.type.join(other.type)):
            raise UnsupportedError(_UNEVEN)
        if self.shape is not None and len(joint.kinds) > 1:
            raise UnsupportedError(_UNEVEN)
        return attrs.evolve(self, type=joint if joint == self.type else joint.with_room())


@attrs.frozen
class Rows(Form):
    outline: object
    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, trace: Trace, item: Any) -> tuple[Rows, list[Value]]:
        """The form of one item, and its values."""
        found, leaves, values = list[Any](), [], []
        outline = take_apart(item, found)
        for each in found:
            if is_number(each):
                leaves.append(Leaf(type_ := type_of(trace, each), None))
                values += values_of(trace, each, type_)
            elif isinstance(each, np.ndarray | list):
                values.append(value := trace.value(each))
                type_ = NumberType(frozenset([value.dtype]))
                leaves.append(Leaf(type_, value.shape, isinstance(each, list)))
        if not found or len(leaves) < len(found):
            raise UnsupportedError("it puts something other than numbers and arrays in a list")
        if any(s in trace._counters for v in values for e in v.shape for s in sizes_in(e)):
            raise UnsupportedError(_UNEVEN)
        return cls(outline, tuple(leaves)), values

    @property
    def has_containers(self) -> bool:
        """Whether an item holds a list or a dict, which could be changed in place."""
        is_changeable = any(not issubclass(kind, tuple) for kind in kinds_in(self.outline))
        return is_changeable or any(leaf.is_list for leaf in self.leaves)

    def join(self, trace: Trace, other: Rows) -> Rows:
        if self.outline != other.outline:
            raise UnsupportedError(_UNEVEN)
        return Rows(self.outline, tuple(map(Leaf.join, self.leaves, other.leaves)))

    def by_leaf(self, values: Sequence[Value]) -> list[list[Value]]:
        supply = iter(values)
        return [list(itertools.islice(supply, len(leaf.type.dtypes))) for leaf in self.leaves]

    def convert(self, source: Rows, values: Sequence[Value]) -> list[Value]:
        triples = zip(self.leaves, source.leaves, source.by_leaf(values), strict=True)
        return [v for new, old, own in triples for v in new.type.convert(old.type, own)]

    def blanks(self) -> list[TensorType]:
        return [
            TensorType(dtype, (0, *(leaf.shape or ())))
            for leaf in self.leaves
            for dtype in leaf.type.dtypes
        ]

    def parts(self, trace: Trace, held: Any) -> list[Value]:
        if held is DEAD:
            return [ops.broadcast_to(ops.constant(0, t.dtype), t.shape) for t in self.blanks()]
        return self.convert(held.rows, held.values)

    def build(self, trace: Trace, parts: Iterator[Any]) -> Any:
        return Buffers(self, [next(parts) for _ in self.blanks()])


@attrs.frozen(eq=False)
class Buffers:
    rows: Rows
    values: Sequence[Value]

    def _form(self) -> Rows:
        return self.rows


def table_of(trace: Trace, numbers: Sequence[Any]) -> Buffers | None:
    """Plain numbers of one class as one constant, however many there are."""
    if len(kinds := {*map(type, numbers)}) != 1 or not kinds <= {bool, int, float}:
        return None
    bounds = (min(numbers), max(numbers)) if kinds == {int} else ()
    if (array := np.array(numbers)).dtype != DType.of(*kinds).numpy:
        return None
    return Buffers(
        Rows(None, (Leaf(NumberType(frozenset(kinds), *bounds), None),)), [trace.value(array)]
    )
