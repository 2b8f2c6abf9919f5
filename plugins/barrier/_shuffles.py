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
        for statement in filter(uniformity.diverges, statements(kernel.body)):
            _, *inside = statements([statement])
            if _has_shuffle(tuple(inside)):
                return kernel  # the checker refuses it, as it does on a device that has shuffles
        thread = flatten(kernel.threads, tuple(var.extent for var in kernel.threads))
        scratch: dict[DType, Buffer] = {}

        def emulate(statement: Statement) -> Block:
            before: list[Statement] = []

            def exchange(expr: Expr) -> Expr:
                if not isinstance(expr, Shuffle):
                    return expr
                fresh = Buffer(expr.dtype, (kernel.thread_count,), Space.LOCAL, "shuffle")
                slots, temp = scratch.setdefault(expr.dtype, fresh), Temp(expr.dtype)
                bit = thread // expr.distance % 2
                partner = thread + (1 - 2 * bit) * expr.distance  # the bit is flipped
                before.extend((Store(slots[thread], expr.value), Let(temp, Load(slots[partner]))))
                return temp

            rewritten = map_values(statement, exchange)
            return (*before, rewritten)

        body = map_statements(kernel.body, emulate)
        return attrs.evolve(kernel, body=body, allocations=(*kernel.allocations, *scratch.values()))


def _has_shuffle(block: Block) -> bool:
    return any(isinstance(expr, Shuffle) for s in statements(block) for expr in expressions(s))
