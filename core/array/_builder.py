"""The builder that a hand-written kernel gets. It checks what schedulers are trusted with."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from treadle._errors import IRError
from treadle.array._blocks import Run
from treadle.ir import (
    Access,
    Buffer,
    DType,
    Expr,
    Index,
    KernelBuilder,
    LoopKind,
    Mask,
    is_less,
    variables,
)
from treadle.ir._expr import Operand
from treadle.ir._index import Symbolic

T = TypeVar("T")


class CheckedBuilder(KernelBuilder):
    """Takes NumPy's dtypes and integers too. Like `range`, a negative extent runs nothing."""

    def __init__(self, label: str, run: Run) -> None:
        super().__init__(label)
        self._run = run

    def group(self, extent: Index) -> Index:
        extent = _extent(extent)
        return super().group(0 if is_less(extent, 0) else extent)

    def thread(self, extent: int) -> Index:
        count = _extent(extent)
        if not isinstance(count, int) or count < 1:
            raise IRError("a thread extent must be a positive constant")
        return super().thread(count)

    def output(self, dtype: DType, shape: Sequence[Index], label: str = "y") -> Buffer:
        return super().output(_dtype(dtype), _shape(shape), label)

    def local(self, dtype: DType, shape: Sequence[Index], label: str = "") -> Buffer:
        return super().local(_dtype(dtype), _shape(shape), label)

    def private(self, dtype: DType, shape: Sequence[Index], label: str = "") -> Buffer:
        return super().private(_dtype(dtype), _shape(shape), label)

    def let(self, value: Expr) -> Expr:
        return super().let(_value(value, "let"))

    def load(self, access: Access) -> Expr:
        return super().load(_access(access))

    def store(self, access: Access, value: Operand) -> None:
        super().store(_access(access), value)

    def atomic_add(self, access: Access, value: Operand) -> None:
        super().atomic_add(_access(access), value)

    def index(self, value: Expr, extent: Index, mask: Mask = ()) -> Index:
        extent = _extent(extent)
        return super().index(_value(value, "index"), 0 if is_less(extent, 0) else extent, mask)

    def loop(  # type: ignore[override]
        self, extent: Index, kind: LoopKind = LoopKind.SERIAL, stop: Index | None = None
    ) -> contextlib.AbstractContextManager[Index]:
        extent = _extent(extent, "; a loop's 'stop' may")
        opened = super().loop(extent, kind, None if stop is None else _index(stop))
        return self._watched("loop", opened)

    def when(  # type: ignore[override]
        self, condition: Expr | Mask
    ) -> contextlib.AbstractContextManager[None]:
        return self._watched("when", super().when(condition))

    @contextlib.contextmanager
    def _watched(self, kind: str, block: contextlib.AbstractContextManager[T]) -> Iterator[T]:
        with block as given, self._run.block(kind):
            yield given


def _index(index: Any) -> Index:
    if not isinstance(index, int | np.integer | Symbolic):
        hint = "; the builder's 'index' makes one of a value" * isinstance(index, Expr)
        raise IRError(f"{type(index).__name__} is not an index{hint}")
    return index if isinstance(index, Symbolic) else int(index)


def _extent(given: Any, hint: str = "") -> Index:
    if variables(extent := _index(given)):
        raise IRError(f"an extent cannot depend on a thread, a group, a loop or the data{hint}")
    return extent


def _shape(shape: Any) -> list[Index]:
    extents = [_extent(e) for e in (shape if isinstance(shape, tuple | list) else [shape])]
    if any(is_less(extent, 0) for extent in extents):
        raise IRError("a buffer cannot have a negative extent")
    return extents


def _dtype(dtype: Any) -> DType:
    try:
        return dtype if isinstance(dtype, DType) else DType.of(dtype)
    except TypeError:
        raise IRError(f"{dtype!r} is not a dtype") from None


def _value(value: Any, method: str) -> Expr:
    if not isinstance(value, Expr):
        hint = "; load it first" * isinstance(value, Access)
        raise IRError(f"'{method}' takes a value of a kernel, not {type(value).__name__}{hint}")
    return value


def _access(access: Any) -> Access:
    if not isinstance(access, Access):
        raise IRError(f"expected an element such as buffer[i], not {type(access).__name__}")
    return access
