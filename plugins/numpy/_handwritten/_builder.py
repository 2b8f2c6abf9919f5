"""The builder that a hand-written kernel gets. It checks what schedulers are trusted with."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from treadle import IRError
from treadle.ir import (
    Access,
    Buffer,
    DType,
    Expr,
    Failure,
    Index,
    KernelBuilder,
    LoopKind,
    Mask,
    Operand,
    Symbolic,
    is_less,
    variables,
)
from treadle.plugins.numpy._handwritten._blocks import Run, current_line

T = TypeVar("T")


class CheckedBuilder(KernelBuilder):
    """Takes NumPy's dtypes and integers too. Like `range`, a negative extent runs nothing."""

    def __init__(self, label: str, run: Run) -> None:
        super().__init__(label)
        self._run = run
        self._unopened: list[_Unopened[Any]] = []

    def group(self, extent: Index) -> Index:
        return super().group(_count(extent))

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

    def index(
        self, value: Expr, extent: Index, mask: Mask = (), *, failure: Failure | None = None
    ) -> Index:
        return super().index(_value(value, "index"), _count(extent), mask, failure=failure)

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

    def _watched(self, kind: str, block: contextlib.AbstractContextManager[T]) -> "_Unopened[T]":
        @contextlib.contextmanager
        def watched() -> Iterator[T]:
            self._unopened.remove(opening)
            with block as given, self._run.block(kind):
                yield given

        opening = _Unopened(kind, watched())
        self._unopened.append(opening)
        return opening

    def require_blocks_opened(self) -> None:
        """After `if k.when(c):`, or a `k.when(c)` on its own, the body runs in every thread."""
        if self._unopened:
            raise self._unopened[0].misuse()


class _Unopened(contextlib.ContextDecorator, Generic[T]):
    """What `when` and `loop` give. Only `with` can use it."""

    def __init__(self, kind: str, block: contextlib.AbstractContextManager[T]) -> None:
        self._kind, self._block, self._line = kind, block, current_line()

    def __enter__(self) -> T:
        return self._block.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._block.__exit__(*exception)

    def __iter__(self) -> NoReturn:
        raise self.misuse()

    def misuse(self) -> IRError:
        usage = "with k.loop(n) as i:" if self._kind == "loop" else "with k.when(condition):"
        return IRError(f"the '{self._kind}' of line {self._line} is never opened. Write '{usage}'")


def _index(index: Any) -> Index:
    if not isinstance(index, int | np.integer | Symbolic):
        hint = "; the builder's 'index' makes one of a value" if isinstance(index, Expr) else ""
        raise IRError(f"{type(index).__name__} is not an index{hint}")
    return index if isinstance(index, Symbolic) else int(index)


def _extent(given: Any, hint: str = "") -> Index:
    if variables(extent := _index(given)):
        raise IRError(f"an extent cannot depend on a thread, a group, a loop or the data{hint}")
    return extent


def _count(given: Any) -> Index:
    extent = _extent(given)
    return 0 if is_less(extent, 0) else extent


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
        hint = "; load it first" if isinstance(value, Access) else ""
        raise IRError(f"'{method}' takes a value of a kernel, not {type(value).__name__}{hint}")
    return value


def _access(access: Any) -> Access:
    if not isinstance(access, Access):
        raise IRError(f"expected an element such as buffer[i], not {type(access).__name__}")
    return access
