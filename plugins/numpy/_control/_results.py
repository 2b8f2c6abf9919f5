"""Results whose type the data decides, as arrays that each call puts together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError
from treadle.ir import DType
from treadle.plugins.numpy._control._lists import GrownList
from treadle.plugins.numpy._control._state._forms import Choice
from treadle.plugins.numpy._control._state._rows import Leaf, Rows
from treadle.plugins.numpy._control._state._snapshot import DEAD, UNBOUND
from treadle.plugins.numpy._nesting import map_leaves, put_together
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber
from treadle.plugins.numpy._tracer._scalars._number_types import KINDS


class _Recipe(tuple[Any, ...]):
    """It comes apart as a named tuple does, but `_make` gives the result that it stands for."""

    __slots__ = ()


class _Chosen(_Recipe):
    __slots__ = ()

    @staticmethod
    def _make(items: Sequence[Any]) -> Any:
        tag, options = items
        return options[tag]


def _listed(rows: Rows) -> type[_Recipe]:
    class Listed(_Recipe):
        __slots__ = ()

        @staticmethod
        def _make(items: Sequence[Any]) -> Any:
            columns = map(_column, rows.leaves, rows.by_leaf(items))
            return [put_together(rows.outline, iter(row)) for row in zip(*columns, strict=True)]

    return Listed


def _column(leaf: Leaf, arrays: Sequence[Any]) -> Any:
    def of_kind(kind: Any) -> Any:
        array: Any = leaf.type.holder(arrays, kind)
        dtype = leaf.type.only({kind}.__contains__).storage.numpy
        with np.errstate(all="ignore"):  # it has the other kinds' numbers too
            array = (array if dtype.kind == "c" else array.real).astype(dtype)
        return array if isinstance(kind, DType) else array.tolist()

    each = {KINDS.index(kind): of_kind(kind) for kind in leaf.type.kinds}
    if len(each) == 1:
        return each.popitem()[1]
    return [each[tag][k] for k, tag in enumerate(arrays[1].tolist())]


def as_outputs(result: Any) -> Any:
    return map_leaves(_as_outputs, result)


def _as_outputs(leaf: Any) -> Any:
    if type(leaf) is MixedNumber:
        return _Chosen((PythonNumber(leaf._trace, leaf._values[1], scalar=True), leaf._each_kind()))
    if type(leaf) is Choice:
        leaf.require_bound()
        options = {k: as_outputs(x) for k, (_, x) in leaf.options.items() if x is not UNBOUND}
        return _Chosen((PythonNumber(leaf.trace, leaf.tag, scalar=True), options))
    if type(leaf) is not GrownList:
        return leaf
    if leaf._buffers is DEAD:
        return []
    if any(each.is_list for each in leaf._buffers.rows.leaves):
        raise UnsupportedError("a list of lists that loops have made is returned; use np.array")
    return _listed(leaf._buffers.rows)(leaf._columns())
