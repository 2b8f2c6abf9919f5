"""Turn loops that are marked `vector` into vector statements.

A guard that depends on the lane gives two copies of its body: one for when every lane passes,
and a masked one for the tail.
"""

from typing import ClassVar

import attrs

from treadle.ir import (
    Access,
    Apply,
    Assert,
    Block,
    CheckIndex,
    DeviceClass,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Kernel,
    Let,
    Literal,
    Load,
    LoopKind,
    Mask,
    Permute,
    Prefetch,
    Statement,
    Store,
    Temp,
    Var,
    accesses,
    branch,
    expressions,
    map_statements,
    map_values,
    nonnegative,
    simplify_mask,
    statements,
    stride,
    variables,
)
from treadle.pipeline import Context, KernelPass
from treadle.plugins.loops._gathers import Gathers, repays_vectors


@attrs.frozen
class VectorizeLoops(KernelPass):
    """Run the iterations of each loop marked `vector` in the lanes of vectors.

    A loop stays a loop if its lanes would need different branches. If they would need different
    indices from the data, it stays unless it runs on a CPU and has enough arithmetic.
    """

    name: ClassVar[str] = "vectorize"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        on_cpu = context.traits.device_class is DeviceClass.CPU
        return attrs.evolve(kernel, body=vectorized(kernel.body, gathers=on_cpu))


def vectorized(block: Block, *, gathers: bool = False) -> Block:
    return map_statements(block, lambda statement: _vectorize(statement, gathers))


class _NoVectorFormError(Exception):
    """The loop holds a statement or an expression that has no vector form."""


def _vectorize(loop: Statement, gathers: bool) -> Block:
    if not isinstance(loop, For) or loop.kind is not LoopKind.VECTOR:
        return (loop,)
    inner = list(statements(loop.body))
    widths = [e.lanes for s in inner for e in expressions(s)]
    widths += [access.lanes for s in inner for access, _ in accesses(s)]
    try:
        if loop.var.extent in (2, 4, 8, 16, 32) and set(widths) <= {1}:
            return _Widener(loop.var, Gathers(loop.var), gathers and repays_vectors(inner)).block(
                loop.body, ()
            )
    except _NoVectorFormError:
        pass
    return (attrs.evolve(loop, kind=LoopKind.SERIAL),)


@attrs.define
class _Widener:
    lane: Var
    gathers: Gathers
    may_gather: bool
    temps: dict[Expr, Temp] = attrs.Factory(dict)

    def varies(self, *indices: Index) -> bool:
        if self.gathers.reach(*indices):  # only a load can use such an index
            raise _NoVectorFormError
        return any(self.lane in variables(index) for index in indices)

    def access(self, access: Access, active: Mask) -> Access:
        if not self.varies(*access.indices, *access.mask):
            return access
        return Access(access.buffer, access.indices, simplify_mask(access.mask + active), self.lane)

    def block(self, block: Block, active: Mask) -> Block:
        return tuple(new for statement in block for new in self.statement(statement, active))

    def statement(self, original: Statement, active: Mask) -> Block:
        def widen(expr: Expr) -> Expr:
            match expr:
                case Load(access) if self.gathers.reach(*access.indices, *access.mask):
                    return self.gathers.load(access, active)
                case Load(access):
                    return Load(self.access(access, active))
                case Temp():
                    return self.temps.get(expr, expr)
                case IndexValue(index) if self.varies(index):
                    return IndexValue(index, self.lane)
                case Holds(mask) if self.varies(*mask):
                    return Holds(mask, self.lane)
                case Apply() | Literal() | IndexValue() | Holds() | Permute():
                    return expr
            raise _NoVectorFormError

        match statement := map_values(original, widen):
            case Let(temp, value):
                self.temps[temp] = Temp(temp.dtype, value.lanes)
                return (Let(self.temps[temp], value),)
            case Store(access, value) if self.varies(*access.indices):
                return (Store(self.access(access, active), value),)
            case CheckIndex(_, value, mask) if value.lanes == 1 and not self.varies(*mask):
                return (statement,)
            case CheckIndex(var) if self.may_gather and not self.varies(var.extent):
                return self.gathers.check(statement, active)
            case Assert(value, failure):
                masked = value | ~Holds(active, self.lane) if active else value
                return (Assert(masked, failure),)
            case Prefetch(access) if not self.varies(*access.indices):
                return (statement,)
            case For(var, body, kind, stop) if not self.varies(stop or 0):
                return (For(var, self.block(body, active), kind, stop),)
            case If(condition, body, otherwise) if condition.lanes == 1:
                return (If(condition, self.block(body, active), self.block(otherwise, active)),)
            case If(Holds(mask), body, ()):
                return self.guarded(mask, body, active)
        raise _NoVectorFormError

    def guarded(self, mask: Mask, body: Block, active: Mask) -> Block:
        # With guards that only fail more as the lane grows, lane 0 is active whenever any is,
        # so the scalar statements of the body stay safe to run.
        if any((step := stride(c, self.lane)) is None or not nonnegative(-step) for c in mask):
            raise _NoVectorFormError
        some, every = (simplify_mask(mask, {self.lane: k}) for k in (0, self.lane.extent - 1))
        tail = self.block(body, active + tuple(c for c in mask if self.varies(c)))
        return branch(Holds(every), self.block(body, active), branch(Holds(some), tail))
