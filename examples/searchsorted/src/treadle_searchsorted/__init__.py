"""`numpy.searchsorted` and the ONNX op `com.example.SearchSorted`, by a binary search."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import treadle
from treadle import ops
from treadle.array import Trace
from treadle.ir import (
    Array,
    Buffer,
    Composite,
    DType,
    Expr,
    IndexValue,
    KernelBuilder,
    Op,
    Size,
    TensorType,
    Value,
    apply,
    below,
    ceil_div,
)
from treadle.pipeline import Converter, hook

TREADLE_API = 1

_THREADS = 64


def _less(a: Expr, b: Expr) -> Expr:
    """NumPy's sorting order, in which NaN comes last."""
    return (a < b) | (apply(Op.EQ, a, a) & apply(Op.NE, b, b))


@treadle.kernel
def binary_search(k: KernelBuilder, table: Buffer, keys: Buffer, right: bool) -> Buffer:
    (length,), (count,) = table.shape, keys.shape
    places, bounds = k.output(DType.INT64, [count]), k.private(DType.INT64, [2])
    item = k.group(ceil_div(count, _THREADS)) * _THREADS + k.thread(_THREADS)
    with k.when(below(item, count)):
        key = k.load(keys[item])
        k.store(bounds[0], 0)
        k.store(bounds[1], IndexValue(length))
        with k.loop(length.bit_length() if isinstance(length, int) else 63):
            low, high = k.load(bounds[0]), k.load(bounds[1])
            with k.when(low < high):
                middle = k.let(apply(Op.SHR, low + high, 1))
                entry = k.load(table[k.index(middle, length)])
                after = k.let(~_less(key, entry) if right else _less(entry, key))
                k.store(bounds[0], apply(Op.SELECT, after, middle + 1, low))
                k.store(bounds[1], apply(Op.SELECT, after, high, middle))
        k.store(places[item], k.load(bounds[0]))
    return places


@attrs.frozen
class SearchSorted(Composite):
    """Where each key would go in a sorted table: before its equals, or to their `right`."""

    name = "searchsorted"

    table: Value
    keys: Value
    right: bool

    def infer(self) -> tuple[TensorType, ...]:
        if len(self.table.shape) != 1 or self.table.dtype != self.keys.dtype:
            raise treadle.InputError(f"cannot search {self.table.type} for {self.keys.type}")
        return (TensorType(DType.INT64, self.keys.shape),)

    def decompose(self) -> Sequence[Value]:
        flat = ops.reshape(self.keys, [self.keys.type.size])
        return [ops.reshape(binary_search(self.table, flat, right=self.right), self.keys.shape)]

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        return [np.asarray(np.searchsorted(*operands, "right" if self.right else "left"))]


def from_numpy(trace: Trace, a: Any, v: Any, side: str = "left") -> Value:
    if side not in ("left", "right"):
        raise treadle.InputError(f"side must be 'left' or 'right', not {side!r}")
    dtype = np.result_type(trace.dtype(a), trace.dtype(v))  # Python numbers count as 64 bits
    return SearchSorted(trace.value(a, dtype), trace.value(v, dtype), side == "right").output()


def from_onnx(node: Any) -> Value:
    return SearchSorted(node[0], node[1], bool(node.attribute("right", 0))).output()


@hook
def treadle_ops() -> list[type[Composite]]:
    return [SearchSorted]


@hook
def treadle_converters() -> list[Converter]:
    return [
        Converter("numpy", "searchsorted", from_numpy),
        Converter("onnx", "com.example.SearchSorted", from_onnx),
    ]
