"""Write kernel IR as text, and name the sizes, variables and buffers of either IR."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from treadle.ir._failure import Failure
from treadle.ir._indices._addressing import Mask, Shape, format_index
from treadle.ir._indices._index import MAX_RANK, Index, Size, Var, subexpressions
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
    LoopKind,
    Prefetch,
    Stop,
    StopIfFailed,
    Store,
    While,
)
from treadle.ir._kernels._mma import Mma
from treadle.ir._scalar import Op
from treadle.ir._text._tokens import format_elements, quote
from treadle.ir._text._vocabulary import KEYWORDS, vector_type
from treadle.ir._types import Array, DType

_STEM = re.compile("[a-zA-Z][a-zA-Z0-9_]{0,31}")
_NUMBERED = re.compile(r"i[0-9]+|.*_[0-9]*")


def braced(head: str, lines: Iterable[str]) -> str:
    return "\n  ".join([f"{head} {{", *(line.replace("\n", "\n  ") for line in lines)]) + "\n}"


def _element(value: float, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        if dtype is DType.BFLOAT16:  # a conversion would drop the payload of a NaN
            return np.array(np.float32(value).view(np.uint32) >> 16, np.uint16).view(dtype.numpy)
        return np.array(dtype.numpy.type(value))


def _raised(failure: Failure) -> str:
    return f"{failure.error}({quote(failure.message)})"


class KernelPrinter:
    """One binder has one name in a whole text.

    The terms of a sum are sorted by the age of their variables, so the hash depends on it. The
    number that ends a variable's name is its place in `ranks`, and tells the parser that order.
    """

    def __init__(self, ranks: Mapping[Any, int]) -> None:
        self.ranks = ranks
        self.names: dict[Any, str] = {}
        self.bound: dict[str, Var] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        self._taken: set[str] = set()

    def name(self, binder: Any, stem: str) -> str:
        if binder not in self.names:
            self.names[binder] = self._fresh(binder, stem)
            self._taken.add(self.names[binder])
        return self.names[binder]

    def _fresh(self, binder: Any, stem: str) -> str:
        if isinstance(binder, Var) and binder._serial < MAX_RANK:
            return f"i{binder._serial}"
        if binder in self.ranks:
            return f"{'size' if isinstance(binder, Size) else stem}_{self.ranks[binder]}"
        name, joint = (stem, "") if isinstance(binder, Size) else ("", "_")
        while not name or name in self._taken or name in KEYWORDS:
            name = f"{stem}{joint}{self._counts[stem]}"
            self._counts[stem] += 1
        return name

    def _stem(self, label: str, otherwise: str) -> str:
        """No buffer or size takes the stem of a variable, whose number is not free to change."""
        taken = label in ("i", "lane", "group", "thread", "size") or _NUMBERED.fullmatch(label)
        return label if _STEM.fullmatch(label) and not taken else otherwise

    def index(self, index: Index) -> str:
        names: dict[Index, str] = {}
        for part in subexpressions(index):
            if isinstance(part, Size):
                names[part] = self.name(part, self._stem(part.label, "n"))
            elif isinstance(part, Var) and part not in names:
                name = self.name(part, "i")
                free = self.bound.get(name) != part
                names[part] = f"(for {self.bind(part, 'i')})" if free else name
        return format_index(index, names)

    def bind(self, var: Var, stem: str) -> str:
        self.bound[name := self.name(var, stem)] = var
        return f"{name} < {self.index(var.extent)}"

    def type(self, dtype: DType, shape: Shape) -> str:
        return f"{dtype}({', '.join(map(self.index, shape))})"

    def buffer(self, buffer: Buffer) -> str:
        stem = self._stem(buffer.label, "buffer")
        label = "" if buffer.label == ("" if stem == "buffer" else stem) else quote(buffer.label)
        type_ = self.type(buffer.dtype, buffer.shape)
        return f"{buffer.space.value} {self.name(buffer, stem)}: {type_} {label}".rstrip()

    def temp(self, temp: Temp) -> str:
        return f"{self.name(temp, 'v')}: {vector_type(temp.dtype, temp.lanes)}"

    def kernel(self, kernel: Kernel) -> str:
        lines = [self.buffer(buffer) for buffer in kernel.parameters + kernel.allocations]
        for stem, axes in (("group", kernel.groups), ("thread", kernel.threads)):
            lines += [f"{stem} {self.bind(var, stem)}" for var in axes]
        return braced(f"kernel {quote(kernel.label)}", [*lines, *self.block(kernel.body)])

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Let(temp, value):
                    yield f"{self.temp(temp)} = {self.expr(value, temp.dtype)}"
                case Assign(temp, value):
                    yield f"{self.name(temp, 'v')} = {self.expr(value, temp.dtype)}"
                case Store(access, value):
                    yield f"{self.access(access)} = {self.expr(value, access.buffer.dtype)}"
                case AtomicAdd(access, value):
                    yield f"atomic {self.access(access)} += {self.expr(value, access.buffer.dtype)}"
                case Prefetch(access):
                    yield f"prefetch {self.access(access)}"
                case CheckIndex(var, value, mask):
                    text = f"check {self.bind(var, 'i')} = {self.expr(value)}{self.where(mask)}"
                    yield f"{text} else {_raised(statement.failure)}" if statement.failure else text
                case Assert(value, failure):
                    yield f"assert {self.expr(value, DType.BOOL)} else {_raised(failure)}"
                case BindIndex(var, value, failure):
                    bound = f"{self.bind(var, 'i')} = {self.expr(value, DType.INT64)}"
                    yield f"bind {bound} else {_raised(failure)}"
                case Stop():
                    yield "stop"
                case StopIfFailed():
                    yield "stop_if_failed"
                case While(flag, body):
                    yield braced(f"while {self.expr(flag)}", self.block(body))
                case For(var, body, kind, stop):
                    until = "" if stop is None else f" until {self.index(stop)}"
                    word = "for" if kind is LoopKind.SERIAL else kind.value
                    yield braced(f"{word} {self.bind(var, 'i')}{until}", self.block(body))
                case If(condition, body, otherwise):
                    text = braced(f"if {self.expr(condition, DType.BOOL)}", self.block(body))
                    yield text + (braced(" else", self.block(otherwise)) if otherwise else "")
                case Barrier(reasons):
                    why = ", ".join(f"{self.name(b, 'buffer')}: {h.value}" for b, h in reasons)
                    yield f"barrier({why})" if why else "barrier"
                case _:
                    raise unknown_node(statement, "the printer")

    def mask(self, mask: Mask) -> str:
        return " and ".join(f"{self.index(condition)} >= 0" for condition in mask)

    def where(self, mask: Mask) -> str:
        return f" where {self.mask(mask)}" if mask else ""

    def lane(self, lane: Var | None) -> str:
        return "" if lane is None else f"for {self.bind(lane, 'lane')}: "

    def access(self, access: Access) -> str:
        inside = self.lane(access.lane) + ", ".join(map(self.index, access.indices))
        return f"{self.name(access.buffer, 'buffer')}[{(inside + self.where(access.mask)).strip()}]"

    def expr(self, expr: Expr, implied: DType | None = None) -> str:
        """A literal of the `implied` dtype is written bare."""
        match expr:
            case Literal(value, dtype):
                (text,) = format_elements(_element(value, dtype))
                return text if dtype is implied else f"{dtype}({text})"
            case Apply(op, operands, dtype):
                first = 1 if op is Op.SELECT else 0  # a condition says nothing of the others' type
                typed = (x.dtype for x in operands[first:] if not isinstance(x, Literal))
                beside = next(typed, None)
                texts = [self.expr(x) for x in operands[:first]]
                texts += [self.expr(x, beside) for x in operands[first:]]
                if op in (Op.CAST, Op.BITCAST):
                    texts.append(str(dtype))
                return f"{op.text}({', '.join(texts)})"
            case Load(access):
                return self.access(access)
            case IndexValue(index, lane):
                return f"index({self.lane(lane)}{self.index(index)})"
            case Holds(mask, lane):
                return f"holds({self.lane(lane)}{self.mask(mask)})"
            case Shuffle(value, distance):
                return f"shuffle({self.expr(value)}, {distance})"
            case Mma(left, right, addend):
                return f"mma({', '.join(map(self.expr, (left, right, addend)))})"
            case Permute(vector, choice):
                return f"permute({', '.join([self.expr(vector), *map(str, choice)])})"
            case Temp():
                return self.names.get(expr) or self.temp(expr)
        raise unknown_node(expr, "the printer")
