"""Build a kernel statement by statement."""

import contextlib
from collections.abc import Iterator, Sequence

from treadle._errors import IRError
from treadle.ir._failure import Failure, exception_name
from treadle.ir._indices._addressing import Mask, simplify_mask
from treadle.ir._indices._index import Index, Var, nonnegative
from treadle.ir._kernels._expr import (
    Access,
    Buffer,
    Expr,
    Holds,
    Literal,
    Load,
    Operand,
    Space,
    Temp,
    as_expr,
)
from treadle.ir._kernels._kernel import (
    Assert,
    AtomicAdd,
    CheckIndex,
    For,
    Kernel,
    Let,
    LoopKind,
    Statement,
    Store,
    While,
)
from treadle.ir._kernels._walk import accesses, branch, statements
from treadle.ir._types import DType


class KernelBuilder:
    """Collects statements; `with` blocks open loops and conditions.

    An axis of extent 1 is given as the integer 0, so it costs nothing.
    """

    def __init__(self, label: str = "kernel") -> None:
        self._label = label
        self._groups: list[Var] = []
        self._threads: list[Var] = []
        self._block: list[Statement] = []

    def group(self, extent: Index) -> Index:
        """Add an axis to the grid of groups."""
        return self._axis(self._groups, extent)

    def thread(self, extent: int) -> Index:
        """Add an axis to the threads of a group."""
        return self._axis(self._threads, extent)

    @staticmethod
    def _axis(axes: list[Var], extent: Index) -> Index:
        if extent == 1:
            return 0
        axes.append(Var(extent))
        return axes[-1]

    def output(self, dtype: DType, shape: Sequence[Index], label: str = "y") -> Buffer:
        """A new buffer that every thread can see."""
        return Buffer(dtype, tuple(shape), Space.GLOBAL, label)

    def local(self, dtype: DType, shape: Sequence[Index], label: str = "") -> Buffer:
        """A buffer that the threads of one group share."""
        return Buffer(dtype, tuple(shape), Space.LOCAL, label)

    def private(self, dtype: DType, shape: Sequence[Index], label: str = "") -> Buffer:
        """A buffer of one thread. It becomes registers if all its indices are constant."""
        return Buffer(dtype, tuple(shape), Space.PRIVATE, label)

    def emit(self, *added: Statement) -> None:
        """Add statements here."""
        self._block += added

    def let(self, value: Expr) -> Expr:
        """Compute a value here, once."""
        if isinstance(value, Literal | Temp):
            return value
        temp = Temp(value.dtype, value.lanes)
        self.emit(Let(temp, value))
        return temp

    def load(self, access: Access) -> Expr:
        """Read an element here."""
        return self.let(Load(access))

    def store(self, access: Access, value: Operand) -> None:
        """Write an element here. A number or an index takes the buffer's dtype."""
        self.emit(Store(access, as_expr(value, access.buffer.dtype)))

    def atomic_add(self, access: Access, value: Operand) -> None:
        """Add to an element in one step."""
        self.emit(AtomicAdd(access, as_expr(value, access.buffer.dtype)))

    def index(
        self, value: Expr, extent: Index, mask: Mask = (), *, failure: Failure | None = None
    ) -> Index:
        """An integer from the data as an index. If it is out of range, the call fails."""
        var = Var(extent)
        self.emit(CheckIndex(var, value, mask, failure=failure))
        return var + 0

    def check(
        self, condition: Expr | Mask, message: str, *, error: type[Exception] = ValueError
    ) -> None:
        """Fail the call with a `CheckError` unless the condition holds. The kernel goes on."""
        self.emit(Assert(_as_condition(condition), Failure(message, exception_name(error))))

    @contextlib.contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self._block = self._block, []
        try:
            yield self._block
        finally:
            self._block = outer

    @contextlib.contextmanager
    def loop(
        self, extent: Index, kind: LoopKind = LoopKind.SERIAL, stop: Index | None = None
    ) -> Iterator[Index]:
        """Open a loop over `range(min(extent, stop))`. Pass a `Var` as `extent` to use that one."""
        var = extent if isinstance(extent, Var) else Var(extent)
        extent = var.extent
        if stop is not None and nonnegative(stop - extent):
            stop = None
        if extent == 1 and stop is None:
            yield 0
            return
        with self._nested() as body:
            yield var + 0
        if body and extent != 0:
            self.emit(For(var, tuple(body), kind, stop))

    @contextlib.contextmanager
    def loop_while(self, flag: Temp) -> Iterator[None]:
        """Open a loop that runs while a bool variable is true. Its body must `Assign` that."""
        with self._nested() as body:
            yield
        self.emit(While(flag, tuple(body)))

    @contextlib.contextmanager
    def when(self, condition: Expr | Mask) -> Iterator[None]:
        """Open a block that runs only if the condition holds."""
        with self._nested() as body:
            yield
        self.emit(*branch(_as_condition(condition), tuple(body)))

    def finish(self) -> Kernel:
        """The kernel. Its parameters are the global buffers that it uses, in order of use."""
        used = {a.buffer: None for s in statements(self._block) for a, _ in accesses(s)}
        return Kernel(
            tuple(buffer for buffer in used if buffer.space is Space.GLOBAL),
            tuple(buffer for buffer in used if buffer.space is not Space.GLOBAL),
            tuple(self._groups),
            tuple(self._threads),
            tuple(self._block),
            self._label,
        )


def _as_condition(condition: Expr | Mask) -> Expr:
    if isinstance(condition, Expr):
        return condition
    if not isinstance(condition, tuple) or any(isinstance(part, Expr) for part in condition):
        raise IRError(f"a condition is a value or a mask such as below(i, n), not {condition!r}")
    return Holds(simplify_mask(condition))
