"""Fold a model's shape arithmetic, so that a Reshape sees extents and not a tensor."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError, ops
from treadle.ir import (
    Array,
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
    Op.EQ: is_equal,
    Op.LT: is_less,
    Op.LE: lambda a, b: not is_less(b, a),
    Op.SELECT: lambda condition, a, b: a if condition else b,
}


class Folder:
    """Evaluates values while importing. An array of objects holds symbolic extents.

    Where no symbolic rule applies, the sizes involved are specialised and NumPy takes over.
    """

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self._arrays: dict[Value, Array] = {}

    def extents(self, value: Value) -> list[Index]:
        if value.dtype.kind not in "iu":
            raise UnsupportedError(f"a shape, axis or bound must be an integer, not {value.dtype}")
        pending = [value]
        while pending:
            node = pending[-1].node
            if pending[-1] in self._arrays:
                pending.pop()
            elif missing := [operand for operand in node.inputs if operand not in self._arrays]:
                pending += missing
            else:
                results = self._evaluate(node, [self._arrays[operand] for operand in node.inputs])
                self._arrays.update(zip(node.outputs, results, strict=True))
        return list(self._arrays[value].reshape(-1).tolist())

    def _evaluate(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        if isinstance(node, Input):
            if node.fixed:
                return [self._weights[node.label]]
            raise UnsupportedError(f"a shape depends on the values in {node.label!r}")
        shape = tuple(map(specialise, node.types[0].shape))
        if isinstance(node, Iota):
            places = (dict(zip(node.axes, place, strict=True)) for place in np.ndindex(shape))
            return [np.array([substitute(node.index, p) for p in places], object).reshape(shape)]
        if any(array.dtype == object for array in operands):
            if (
                result := _symbolic(node, [array.astype(object) for array in operands])
            ) is not None:
                array = np.asarray(result, object).reshape(shape)
                return [array if node.types[0].dtype.kind in "iu" else array.astype(bool)]
            operands = [_concrete(a, v) for a, v in zip(operands, node.inputs, strict=True)]
        return node.evaluate(operands, _Specialising())


class _Specialising(dict[Size, int]):
    def __missing__(self, size: Size) -> int:
        return specialise(size)


def _concrete(array: Array, value: Value) -> Array:
    if array.dtype != object:
        return array
    return np.array([*map(specialise, array.flat)]).reshape(array.shape).astype(value.dtype.numpy)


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
        case Map(Op.CAST, _, target) if target and target.kind == "i" and target.itemsize >= 4:
            return operands[0]
        case Map(op) if op in _SYMBOLIC and node.operands[-1].dtype.kind == "i":
            return np.frompyfunc(_SYMBOLIC[op], len(operands), 1)(*operands)
        case Reduce(ops.Fold(Op.MUL), _, (0,)) if operands[0].ndim == 1:
            return product(operands[0])
    return None
