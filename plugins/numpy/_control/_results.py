"""Results whose type the data decides, as arrays that each call puts together again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle.plugins.numpy._control._lists import GrownList
from treadle.plugins.numpy._control._state._forms import Choice
from treadle.plugins.numpy._control._state._snapshot import DEAD, UNBOUND
from treadle.plugins.numpy._nesting import map_leaves, put_together
from treadle.plugins.numpy._tracer._array_items import PythonNumber
from treadle.plugins.numpy._tracer._mixed import MixedNumber, as_tagged


class _Recipe(tuple[Any, ...]):
    """It comes apart as a named tuple does, but `_make` gives the result that it stands for."""

    __slots__ = ()


class _Tagged(_Recipe):
    __slots__ = ()

    @staticmethod
    def _make(items: Sequence[Any]) -> Any:
        return as_tagged(*items)


class _Chosen(_Recipe):
    __slots__ = ()

    @staticmethod
    def _make(items: Sequence[Any]) -> Any:
        tag, options = items
        return options[tag]


def _listed(outline: Any, pythons: Sequence[Any]) -> type[_Recipe]:
    class Listed(_Recipe):
        __slots__ = ()

        @staticmethod
        def _make(items: Sequence[Any]) -> Any:
            pairs = zip(items, pythons, strict=True)
            columns = [array.tolist() if python else array for array, python in pairs]
            return [put_together(outline, iter(row)) for row in zip(*columns, strict=True)]

    return Listed


def as_outputs(result: Any) -> Any:
    return map_leaves(_as_outputs, result)


def _as_outputs(leaf: Any) -> Any:
    if type(leaf) is MixedNumber:
        parts = (leaf._value, leaf._tag)
        return _Tagged(PythonNumber(leaf._trace, part, scalar=True) for part in parts)
    if type(leaf) is Choice:
        leaf.require_bound()
        options = {k: as_outputs(x) for k, (_, x) in leaf.options.items() if x is not UNBOUND}
        return _Chosen((PythonNumber(leaf.trace, leaf.tag, scalar=True), options))
    if type(leaf) is not GrownList:
        return leaf
    if leaf._buffers is DEAD:
        return []
    rows = leaf._buffers.rows
    return _listed(rows.outline, [each.python for each in rows.leaves])(leaf._columns())
