"""Interpret kernel IR. All threads take each statement together, so barriers have no work to do.

Every array has one row for each thread of the launch and one column for each lane; either
axis may have length 1 and broadcast.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle._errors import IRError
from treadle.ir._indices._addressing import evaluate_index, evaluate_mask
from treadle.ir._indices._index import Var
from treadle.ir._kernels._children import unknown_node
from treadle.ir._kernels._expr import (
    Access,
    Apply,
    Buffer,
    Expr,
    Holds,
    IndexValue,
    Literal,
    Load,
    Permute,
    Shuffle,
    Space,
    Temp,
)
from treadle.ir._kernels._kernel import (
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
    BindIndex,
    Block,
    CheckIndex,
    For,
    If,
    Kernel,
    Let,
    Prefetch,
    Stop,
    StopIfFailed,
    Store,
    While,
)
from treadle.ir._kernels._mma import Mma, evaluate_mma
from treadle.ir._kernels._walk import kernel_sizes
from treadle.ir._types import Array


def interpret(kernel: Kernel, memory: Sequence[Array], sizes: Sequence[int]) -> None:
    """Run a launch on byte arrays: the parameters, then the error word if the kernel has one."""
    _Launch(kernel, memory, sizes).block(kernel.body, np.ones((1, 1), bool))


class _Launch:
    def __init__(self, kernel: Kernel, memory: Sequence[Array], sizes: Sequence[int]) -> None:
        self.label, self.error_word = kernel.label, memory[-1]
        self.known: dict[Any, Any] = dict(zip(kernel_sizes(kernel), sizes, strict=True))
        axes = kernel.groups + kernel.threads
        extents = [evaluate_index(var.extent, self.known) for var in axes]
        self.known.update(zip(axes, (g.reshape(-1, 1) for g in np.indices(extents)), strict=True))
        self.thread = np.arange(int(np.prod(extents))).reshape(-1, 1)
        self.running = np.ones((1, 1), bool)  # the threads that have not stopped
        owners = {Space.LOCAL: self.thread // kernel.thread_count, Space.PRIVATE: self.thread}
        self.buffers: dict[Buffer, tuple[Array, Array]] = {}
        for buffer, data in zip(kernel.parameters, memory, strict=False):
            whole = data[: data.size - data.size % buffer.dtype.itemsize]
            self.buffers[buffer] = whole.view(buffer.dtype.numpy)[None], np.zeros((1, 1), int)
        for buffer in kernel.allocations:
            owner = owners[buffer.space]
            nbytes = evaluate_index(buffer.size, {}) * buffer.dtype.itemsize
            poisoned = np.full((owner.max() + 1, nbytes), 0xFF, np.uint8)  # a NaN in any float
            self.buffers[buffer] = poisoned.view(buffer.dtype.numpy), owner

    def at(self, lane: Var | None) -> dict[Any, Any]:
        if lane is not None:
            self.known[lane] = np.arange(evaluate_index(lane.extent, {}))[None]
        return self.known

    def locate(self, access: Access, active: Array) -> tuple[Array, tuple[Array, Array], Array]:
        """The buffer, the elements of it that are touched, and by which threads and lanes."""
        data, owner = self.buffers[access.buffer]
        known, shape = self.at(access.lane), (len(self.thread), access.lanes)
        touched = np.broadcast_to(active & evaluate_mask(access.mask, known), shape)
        offsets = np.broadcast_to(evaluate_index(access.offset, known), shape)[touched]
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < data.shape[1]:
            raise IRError(f"kernel {self.label!r} goes outside its buffer {access.buffer.label!r}")
        return data, (np.broadcast_to(owner, shape)[touched], offsets), touched

    def expr(self, expr: Expr, active: Array) -> Array:
        match expr:
            case Temp():
                return np.asarray(self.known[expr])
            case Literal(value, dtype):
                return np.full((1, 1), value, dtype.numpy)
            case Apply(op, operands, dtype):
                return op.evaluate([self.expr(operand, active) for operand in operands], dtype)
            case Load(access):
                data, elements, touched = self.locate(access, active)
                loaded = np.zeros(touched.shape, data.dtype)
                loaded[touched] = data[elements]
                return loaded
            case IndexValue(index, lane):
                return np.zeros((1, 1), np.int64) + evaluate_index(index, self.at(lane))  # type: ignore[no-any-return]
            case Holds(mask, lane):
                return np.ones((1, 1), bool) & evaluate_mask(mask, self.at(lane))  # type: ignore[no-any-return]
            case Permute(vector, choice):
                whole = self.expr(vector, active)
                return np.broadcast_to(whole, (len(whole), vector.lanes))[:, list(choice)]
            case Shuffle(value, distance):
                each = np.broadcast_to(self.expr(value, active), self.thread.shape)
                return np.take(each, self.thread[:, 0] ^ distance, 0)
            case Mma(left, right, addend):
                a, b, c = (self.expr(operand, active) for operand in (left, right, addend))
                return evaluate_mma(a, b, c, len(self.thread))
        raise unknown_node(expr, "the interpreter")

    def fail(self, code: int) -> None:
        """The first failure stands, since later ones may only follow from it."""
        word = self.error_word.view(np.int64)
        word[0] = word[0] or code

    def block(self, block: Block, active: Array) -> None:
        running = None
        for statement in block:
            if running is not self.running:
                running, active = self.running, active & self.running
                if not active.any():
                    return
            match statement:
                case Let(temp, value):
                    self.known[temp] = self.expr(value, active)
                case Assign(temp, value):
                    self.known[temp] = np.where(active, self.expr(value, active), self.known[temp])
                case Store(access, value) | AtomicAdd(access, value):
                    result = self.expr(value, active)
                    data, elements, touched = self.locate(access, active)
                    if isinstance(statement, Store):
                        data[elements] = np.broadcast_to(result, touched.shape)[touched]
                    else:
                        np.add.at(data, elements, np.broadcast_to(result, touched.shape)[touched])
                case CheckIndex(var, value, mask):
                    raw, extent = self.expr(value, active), evaluate_index(var.extent, self.known)
                    valid = (raw >= -extent) & (raw < extent)
                    if (active & ~valid & evaluate_mask(mask, self.known)).any():
                        self.fail(statement.failure.code if statement.failure else extent + 1)
                    self.known[var] = np.where(valid, raw.astype(np.int64) % max(extent, 1), 0)
                case Assert(value, failure):
                    if (active & ~self.expr(value, active)).any():
                        self.fail(failure.code)
                case BindIndex(var, value, failure):
                    raw, extent = self.expr(value, active), evaluate_index(var.extent, self.known)
                    valid = (raw >= 0) & (raw < extent)
                    if (active & ~valid).any():
                        self.fail(failure.code)
                        self.running = self.running & (valid | ~active)
                    self.known[var] = np.where(valid, raw, 0)
                case StopIfFailed():
                    if self.error_word.view(np.int64)[0]:
                        self.running = self.running & ~active
                case Stop():
                    self.running = self.running & ~active
                case While(flag, body):
                    going = active
                    while (going := going & self.running & self.expr(flag, going)).any():
                        self.block(body, going)
                case For(var, body, _, stop):
                    extent = evaluate_index(var.extent, self.known)
                    end = np.asarray(extent if stop is None else evaluate_index(stop, self.known))
                    for trip in range(min(extent, end.max())):
                        self.known[var] = trip
                        self.block(body, active & (trip < end))
                        if self.running is not running and not (active & self.running).any():
                            break
                case If(condition, body, otherwise):
                    taken = self.expr(condition, active)
                    self.block(body, active & taken)
                    self.block(otherwise, active & ~taken)
                case Barrier() | Prefetch():
                    pass
                case _:
                    raise unknown_node(statement, "the interpreter")
