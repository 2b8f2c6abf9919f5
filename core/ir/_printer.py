"""Graph IR and kernel IR as text for people to read."""

import enum
from collections.abc import Iterator
from typing import Any

from treadle.ir._addressing import Mask, format_index, format_shape
from treadle.ir._expr import Access, Apply, Expr, Holds, IndexValue, Literal, Load, Permute, Shuffle
from treadle.ir._graph import Graph, Node
from treadle.ir._index import Size, Symbolic, Var, subexpressions
from treadle.ir._kernel import (
    Assign,
    AtomicAdd,
    Barrier,
    Block,
    CheckIndex,
    For,
    If,
    Kernel,
    Let,
    LoopKind,
    Prefetch,
    Store,
)
from treadle.ir._mma import Mma
from treadle.ir._names import NameSupply
from treadle.ir._primitives import Constant, Fused, Map
from treadle.ir._walk import kernel_sizes
from treadle.ir._written import KernelCall


def format_graph(graph: Graph) -> str:
    """One line per node, with fusion groups indented."""
    return "\n".join(_graph_lines(graph))


def _graph_lines(graph: Graph) -> Iterator[str]:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    names = {value: f"%{number}" for number, value in enumerate(values)}
    yield f"graph({', '.join(f'{names[value]}: {value.type}' for value in graph.inputs)}):"
    for node in graph.nodes:
        results = ", ".join(f"{names[value]}: {value.type}" for value in node.outputs)
        arguments = [names[value] for value in node.inputs] + _attributes(node)
        name = node.op.text if isinstance(node, Map) else node.name
        yield f"  {results} = {name}({', '.join(arguments)})"
        if isinstance(node, Fused):
            yield from (f"    {line}" for line in _graph_lines(node.body))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}"


def _attributes(node: Node) -> list[str]:
    if isinstance(node, Constant):
        return [str(node.array.tolist()) if node.array.size <= 8 else "..."]
    if isinstance(node, Map | Fused):
        return []
    if isinstance(node, KernelCall):
        return [node.kernel.label]
    return [f"{name}={_attribute(field)}" for name, field in node.attributes.items() if field != ()]


def _attribute(field: object) -> str:
    if isinstance(field, tuple):
        return f"[{', '.join(map(_attribute, field))}]"
    if isinstance(field, Symbolic):
        return format_index(field)
    return field.name.lower() if isinstance(field, enum.Enum) else str(field)


def format_kernel(kernel: Kernel) -> str:
    """The kernel as indented loop nests."""
    return "\n".join(_KernelPrinter().lines(kernel))


class _KernelPrinter:
    def __init__(self) -> None:
        self.supply = NameSupply()
        self.names: dict[Any, str] = {}

    def name(self, binder: object, stem: str = "free") -> str:
        if binder not in self.names:
            self.names[binder] = self.supply.fresh(stem)
        return self.names[binder]

    def lines(self, kernel: Kernel) -> Iterator[str]:
        yield f"kernel {kernel.label}:"
        extents = [e for buffer in kernel.parameters for e in buffer.shape]
        for part in (*kernel_sizes(kernel), *(p for e in extents for p in subexpressions(e))):
            if isinstance(part, Size):
                self.name(part, "size")
        for buffer in kernel.parameters + kernel.allocations:
            name = self.name(buffer, buffer.label or "buffer")
            shape = format_shape(buffer.shape, self.names)
            yield f"  {buffer.space.value} {name}: {buffer.dtype}{shape}"
        for stem, axes in (("group", kernel.groups), ("thread", kernel.threads)):
            yield from (f"  {stem} {self.bind(var, stem)}" for var in axes)
        yield from self.block(kernel.body, "  ")

    def bind(self, var: Var, stem: str) -> str:
        return f"{self.name(var, stem)} < {format_index(var.extent, self.names)}"

    def block(self, block: Block, indent: str) -> Iterator[str]:
        for statement in block:
            match statement:
                case Let(temp, value):
                    type_ = f"{temp.dtype}x{temp.lanes}" if temp.lanes > 1 else temp.dtype
                    yield f"{indent}{self.name(temp, 'v')}: {type_} = {self.expr(value)}"
                case Assign(temp, value):
                    yield f"{indent}{self.name(temp)} = {self.expr(value)}"
                case Store(access, value):
                    yield f"{indent}{self.access(access)} = {self.expr(value)}"
                case AtomicAdd(access, value):
                    yield f"{indent}atomic {self.access(access)} += {self.expr(value)}"
                case Prefetch(access):
                    yield f"{indent}prefetch {self.access(access)}"
                case CheckIndex(var, value, mask):
                    checked = f"{self.expr(value)}{self.where(mask, None)}"
                    yield f"{indent}index {self.bind(var, 'i')} = {checked}"
                case For(var, body, kind, stop):
                    until = "" if stop is None else f" until {format_index(stop, self.names)}"
                    word = "for" if kind is LoopKind.SERIAL else kind.value
                    yield f"{indent}{word} {self.bind(var, 'i')}{until}:"
                    yield from self.block(body, indent + "  ")
                case If(condition, body, otherwise):
                    yield f"{indent}if {self.expr(condition)}:"
                    yield from self.block(body, indent + "  ")
                    if otherwise:
                        yield f"{indent}else:"
                        yield from self.block(otherwise, indent + "  ")
                case Barrier(reasons):
                    why = "; ".join(f"{self.name(b)}: {hazard.value}" for b, hazard in reasons)
                    yield f"{indent}barrier{f'  # {why}' if why else ''}"

    def where(self, mask: Mask, lane: Var | None) -> str:
        text = "" if lane is None else f" for {self.bind(lane, 'lane')}"
        conditions = " and ".join(f"{format_index(c, self.names)} >= 0" for c in mask)
        return f"{text} if {conditions}" if mask else text

    def access(self, access: Access) -> str:
        where = self.where(access.mask, access.lane)
        indices = ", ".join(format_index(index, self.names) for index in access.indices)
        return f"{self.name(access.buffer)}[{indices}{where}]"

    def expr(self, expr: Expr) -> str:
        match expr:
            case Literal(value):
                return str(value)
            case Apply(op, operands):
                return f"{op.text}({', '.join(map(self.expr, operands))})"
            case Load(access):
                return self.access(access)
            case IndexValue(index, lane):
                where = self.where((), lane)
                return f"({format_index(index, self.names)}{where})"
            case Holds(mask, lane):
                return f"({self.where(mask, lane).strip().removeprefix('if ') or True})"
            case Shuffle(value, distance):
                return f"shuffle({self.expr(value)}, {distance})"
            case Mma(left, right, addend):
                return f"mma({', '.join(map(self.expr, (left, right, addend)))})"
            case Permute(vector, choice):
                return f"{self.expr(vector)}{list(choice)}"
        return self.name(expr)
