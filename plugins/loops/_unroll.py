"""Unroll the loops that are marked for it."""

from typing import ClassVar

import attrs

from treadle.ir import Block, For, Kernel, LoopKind, Statement, instantiate, map_statements
from treadle.pipeline import Context, KernelPass


@attrs.frozen
class UnrollLoops(KernelPass):
    """Replace each loop marked `unroll` by copies of its body."""

    name: ClassVar[str] = "unroll"

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        return attrs.evolve(kernel, body=unrolled(kernel.body))


def unrolled(block: Block) -> Block:
    return map_statements(block, _unroll)


def _unroll(statement: Statement) -> Block:
    match statement:
        case For(var, body, LoopKind.UNROLL, None) if isinstance(var.extent, int):
            return tuple(s for value in range(var.extent) for s in instantiate(body, {var: value}))
    return (statement,)
