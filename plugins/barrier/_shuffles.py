"""Give shuffles to a device that has none, through local memory."""

from typing import ClassVar

import attrs

from treadle.ir import (
    Block,
    Buffer,
    DType,
    Expr,
    Kernel,
    Let,
    Load,
    Shuffle,
    Space,
    Statement,
    Store,
    Temp,
    expressions,
    flatten,
    map_statements,
    map_values,
    statements,
)
from treadle.pipeline import Context, KernelPass
from treadle.plugins.barrier._uniformity import Uniformity


@attrs.frozen
class EmulateShuffles(KernelPass):
    """On a device without subgroups, turn each shuffle into a store and a load."""

    name: ClassVar[str] = "emulate-shuffles"
    before: ClassVar[tuple[str, ...]] = ("treadle/barriers",)

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        if context.traits.shuffles or not _has_shuffle(kernel.body):
            return kernel
        uniformity = Uniformity(kernel)
        parted = (s for s in statements(kernel.body) if uniformity.parts(s))
        if any(_has_shuffle(tuple(statements([s]))[1:]) for s in parted):
            return kernel  # the checker refuses it, as it does on a device that has shuffles
        thread = flatten(kernel.threads, tuple(var.extent for var in kernel.threads))
        boards: dict[DType, Buffer] = {}

        def emulate(statement: Statement) -> Block:
            before: list[Statement] = []

            def exchange(expr: Expr) -> Expr:
                if not isinstance(expr, Shuffle):
                    return expr
                fresh = Buffer(expr.dtype, (kernel.thread_count,), Space.LOCAL, "shuffle")
                board, temp = boards.setdefault(expr.dtype, fresh), Temp(expr.dtype)
                partner = thread + (1 - thread // expr.distance % 2 * 2) * expr.distance
                before.extend((Store(board[thread], expr.value), Let(temp, Load(board[partner]))))
                return temp

            rewritten = map_values(statement, exchange)
            return (*before, rewritten)

        body = map_statements(kernel.body, emulate)
        return attrs.evolve(kernel, body=body, allocations=(*kernel.allocations, *boards.values()))


def _has_shuffle(block: Block) -> bool:
    return any(isinstance(expr, Shuffle) for s in statements(block) for expr in expressions(s))
