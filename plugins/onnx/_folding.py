"""Fold a model's shape arithmetic, so that a Reshape sees extents and not a tensor."""

import enum
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    Array,
    Control,
    DType,
    Gather,
    Index,
    Input,
    Iota,
    Map,
    Node,
    Op,
    Reduce,
    Size,
    Value,
    View,
    evaluate_index,
    is_equal,
    is_less,
    maximum,
    minimum,
    product,
    specialise,
    subexpressions,
    substitute,
)
from treadle.pipeline import ModelInputs

_MOST_FOLDED = 1 << 20  # elements of an array that is computed while importing
_MOST_PARTS = 128  # of an extent's formula, which could double with every node


def _truncating_divide(a: Index, b: Index) -> Index:
    signs = [-1 if is_less(side, 0) else 1 for side in (a, b)]
    return (a * signs[0]) // (b * signs[1]) * (signs[0] * signs[1])


_SYMBOLIC: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.TRUNC_DIV: _truncating_divide,
    Op.MIN: minimum,
    Op.MAX: maximum,
    Op.ABS: lambda a: maximum(a, -a),
    Op.EQ: is_equal,
    Op.NE: lambda a, b: not is_equal(a, b),
    Op.LT: is_less,
    Op.LE: lambda a, b: not is_less(b, a),
    Op.SELECT: lambda condition, a, b: a if condition else b,
}


class _Origin(enum.Flag):
    """What a value comes from, beside constants."""

    NONE = 0
    DATA = enum.auto()
    EXTENTS = enum.auto()  # symbolic ones, by way of arrays of constant shape


class Folder:
    """Evaluates values while importing. An array of objects holds symbolic extents.

    Where no symbolic rule applies, the sizes involved are specialised and NumPy takes over.
    What comes from a call's data is specialised as late as it can be, to keep the guard weak.
    """

    def __init__(self, weights: Mapping[str, Array], inputs: ModelInputs) -> None:
        self._weights, self._inputs = weights, inputs
        self._arrays: dict[Value, Array] = {}
        self._origins: dict[Node, _Origin] = {}

    def extents(self, value: Value) -> list[Index]:
        if value.dtype.kind not in "iu":
            raise UnsupportedError(f"a shape, axis or bound must be an integer, not {value.dtype}")
        return list(self._array(value).reshape(-1).tolist())

    def is_data(self, value: Value) -> bool:
        """Whether it takes more than constants and shapes to tell what a value holds."""
        return _Origin.DATA in self._origin(value)

    def constant(self, value: Value) -> Array:
        if self.is_data(value):
            return self._inputs.specialise(value)
        return np.asarray(_concrete(self._array(value), value))

    def _origin(self, value: Value) -> _Origin:
        pending, origins = [value.node], self._origins
        while pending:
            if (node := pending[-1]) in origins:
                pending.pop()
            elif missing := [v.node for v in node.inputs if v.node not in origins]:
                pending += missing
            else:
                origins[node] = _own_origin(node, [origins[v.node] for v in node.inputs])
        return origins[value.node]

    def _array(self, value: Value) -> Array:
        pending = [value]
        while pending:
            node = pending[-1].node
            if pending[-1] in self._arrays:
                pending.pop()
            elif self._origin(pending[-1]) is _Origin.DATA:
                self._arrays[pending[-1]] = self._inputs.specialise(pending[-1])
            elif missing := [operand for operand in node.inputs if operand not in self._arrays]:
                pending += missing
            else:
                results = self._evaluate(node, [self._arrays[operand] for operand in node.inputs])
                self._arrays.update(zip(node.outputs, results, strict=True))
        return self._arrays[value]

    def _evaluate(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        if isinstance(node, Input):
            return [self._weights[node.label]]
        shape = tuple(map(specialise, node.types[0].shape))
        if (count := math.prod(shape)) > _MOST_FOLDED:
            raise UnsupportedError(
                f"a shape, bound or condition comes from an array of {count} elements, which is"
                f" above the limit of {_MOST_FOLDED}"
            )
        if isinstance(node, Iota):
            places = (dict(zip(node.axes, place, strict=True)) for place in np.ndindex(shape))
            return [np.array([substitute(node.index, p) for p in places], object).reshape(shape)]
        if any(array.dtype == object for array in operands):
            if (
                result := _symbolic(node, [array.astype(object) for array in operands])
            ) is not None:
                array = np.asarray(result, object).reshape(shape)
                if (dtype := node.types[0].dtype).kind not in "iu":
                    return [array.astype(bool)]
                wrapped = [_wrapped(element, dtype) for element in array.flat]
                return [np.array(wrapped, object).reshape(shape)]
            operands = [_concrete(a, v) for a, v in zip(operands, node.inputs, strict=True)]
        return node.evaluate(operands, _Specialising())


def _own_origin(node: Node, operands: Sequence[_Origin]) -> _Origin:
    if isinstance(node, Input):
        return _Origin.NONE if node.fixed else _Origin.DATA
    if isinstance(node, Control):
        return _Origin.DATA
    origin = functools.reduce(operator.or_, operands, _Origin.NONE)
    if not all(isinstance(type_.size, int) for type_ in node.types):
        return origin & _Origin.DATA
    if isinstance(node, Iota) and any(isinstance(p, Size) for p in subexpressions(node.index)):
        return _Origin.EXTENTS
    return origin


def _wrapped(element: Index, dtype: DType) -> Index:
    """What is left of a number in a dtype. An extent stays symbolic for as long as it fits."""
    limits = np.iinfo(dtype.numpy)
    if 0 < _parts(element) <= _MOST_PARTS and (
        dtype is DType.INT64 or not (is_less(element, limits.min) or is_less(limits.max, element))
    ):
        return element
    return (specialise(element) - limits.min) % (1 << limits.bits) + limits.min


def _parts(element: Index) -> int:
    return 0 if isinstance(element, int) else len([*subexpressions(element)])


class _Specialising(dict[Size, int]):
    def __missing__(self, size: Size) -> int:
        return specialise(size)


def _concrete(array: Array, value: Value) -> Array:
    if array.dtype != object:
        return array
    return np.array([*map(specialise, array.flat)], value.dtype.numpy).reshape(array.shape)


def _symbolic(node: Node, operands: list[Array]) -> Any:
    match node:
        case View(_, axes, indices, ()):
            if any(isinstance(part, Size) for i in indices for part in subexpressions(i)):
                return None
            places = np.ndindex(tuple(specialise(axis.extent) for axis in axes))
            points = (dict(zip(axes, place, strict=True)) for place in places)
            return [operands[0][tuple(evaluate_index(i, at) for i in indices)] for at in points]
        case ops.Concat(_, axis):
            return np.concatenate(operands, axis)
        case Gather(_, positions, axis):
            picks = _concrete(operands[1], positions)
            return np.take(operands[0], picks, axis)
        case Map(Op.CAST, _, target) if target and target.kind in "iu":
            return operands[0]
        case Map(Op.CAST, _, DType.BOOL):
            return np.frompyfunc(_SYMBOLIC[Op.NE], 2, 1)(operands[0], 0)
        case Map(op) if op in _SYMBOLIC and node.operands[-1].dtype.kind == "i":
            return np.frompyfunc(_SYMBOLIC[op], len(operands), 1)(*operands)
        case Reduce(ops.Fold(Op.MUL), _, (0,)) if operands[0].ndim == 1:
            return product(operands[0])
        case Reduce(ops.Fold(Op.ADD), _, (0,)) if operands[0].ndim == 1:
            return sum(operands[0])
    return None
