"""Write IR as text that parses back. An op or a record is written from its attrs fields."""

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle.ir._fields import hashed_fields
from treadle.ir._graphs._control import BindSize, Cond, Control, Loop, Stage
from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._primitives import Constant, Input, Map
from treadle.ir._graphs._staging import require_staged, used_sizes
from treadle.ir._indices._index import MAX_RANK, Size, Symbolic, Var, subexpressions
from treadle.ir._indices._run_time import Requirement
from treadle.ir._kernels._expr import Buffer, Expr
from treadle.ir._kernels._kernel import Kernel
from treadle.ir._scalar import Op
from treadle.ir._text._kernel_printer import KernelPrinter, braced
from treadle.ir._text._tokens import VERSION, format_elements, quote
from treadle.ir._text._vocabulary import Vocabulary, is_tuple, qualified, written_fields
from treadle.ir._types import DType, TensorType


def format_graph(graph: Graph) -> str:
    """The graph as text, which `parse_graph` turns into a graph of the same hash."""
    require_staged(graph)
    printer, text = _written(lambda printer: printer.graph(graph, outermost=True))
    return "\n".join([f"version {VERSION}", *printer.declarations(guards=True), text])


def format_kernel(kernel: Kernel) -> str:
    """The kernel as text, which `parse_kernel` turns into a kernel of the same hash."""
    printer, text = _written(lambda printer: printer.kernel(kernel))
    return "\n".join([f"version {VERSION}", *printer.declarations(guards=False), text])


def _written(write: Callable[["_Printer"], str]) -> tuple["_Printer", str]:
    """Write once to meet the variables, and again if there are any to number."""
    text = write(printer := _Printer({}))
    symbols = [s for s in printer.names if isinstance(s, Size | Var) and s._serial >= MAX_RANK]
    symbols.sort(key=lambda symbol: symbol._serial)
    first = next((k for k, symbol in enumerate(symbols) if isinstance(symbol, Var)), None)
    if first is not None:
        text = write(printer := _Printer({s: k for k, s in enumerate(symbols[first:])}))
    return printer, text


class _Printer(KernelPrinter):
    def __init__(self, ranks: Mapping[Any, int]) -> None:
        super().__init__(ranks)
        self._vocabulary = Vocabulary()
        self._values: dict[Value, str] = {}
        self._count = 0  # of the values so far. A region goes on with its graph's numbers.
        self._run_time: set[Size] = set()
        self._unwritten = 0

    def _sizes(self) -> list[Size]:
        return sorted((s for s in self.names if isinstance(s, Size)), key=lambda s: s._serial)

    def declarations(self, *, guards: bool) -> Iterator[str]:
        """The sizes. With `guards`, also what tracing learned of them, which ops may ask again."""
        sizes = self._sizes()
        scopes = {size._scope: None for size in sizes if size._scope and guards}
        for size in sizes:
            label = "" if size.label == self.names[size] else f" {quote(size.label)}"
            example = f" = {size._scope.examples[size]}" if size._scope and guards else ""
            if guards and not example and (size._origin or size in self._run_time):
                example = " at run time"
            yield f"size {self.names[size]}{label}{example}"
        for guard in (guard for scope in scopes for guard in scope.guards):
            if all(p in sizes for p in subexpressions(guard.index) if isinstance(p, Size)):
                if_true, if_false = ("==", "!=") if guard.equality else (">=", "<")
                relation = if_true if guard.outcome else if_false
                yield f"assume {self.index(guard.index)} {relation} 0"

    def graph(self, graph: Graph, *, outermost: bool = False) -> str:
        outer, self._values, self._count = (self._values, self._count), {}, 0
        sizes = ", ".join(map(self.index, graph.sizes))
        inputs = _listed([self._input(value) for value in graph.inputs])
        lines = self._lines(graph)
        self._values, self._count = outer
        declared = [s for s in self._sizes() if not (s._origin or s in self._run_time)]
        implied = graph.sizes == (tuple(declared) if outermost else ())
        return braced(f"graph{'' if implied else f'[{sizes}]'}({inputs})", lines)

    def _lines(self, graph: Graph) -> list[str]:
        lines = []
        for node in graph.nodes:
            results = ", ".join(map(self._result, node.outputs))
            lines.append(f"{results} = {self._region(node) or self._node(node)}")
        returned = ", ".join(self._values[value] for value in graph.outputs)
        return [*lines, f"return {returned}".strip()]

    def _result(self, value: Value) -> str:
        name, self._count = f"%{self._count}", self._count + 1
        self._values.setdefault(value, name)
        return f"{name}: {self.type(value.dtype, value.shape)}"

    def _input(self, value: Value) -> str:
        text, node = self._result(value), value.node
        if type(node) is Input:
            text += " fixed" if node.fixed else ""
            return f"{text} {quote(node.label)}" if node.label else text
        return f"{text} cut" if node.inputs else f"{text} = {self._node(node)}"

    def _region(self, node: Node) -> str | None:
        """The node in a form of its own, if it has one. Its bodies share one list of inputs."""
        if not isinstance(node, Control) or type(node) not in (BindSize, Cond, Loop, Stage):
            return None
        self._run_time.update([*node.binds, node.counter] if isinstance(node, Loop) else node.binds)
        if isinstance(node, BindSize):
            place = f" at {quote(node.place)}" if node.place else ""
            return f"bind {self.index(node.size)} to {self._values[node.count]}{place}"
        kinds = [[_plain_input(value) for value in body.inputs] for body in node.bodies]
        if None in kinds[0] or kinds[0] != kinds[-1]:
            return None
        operands, outer, self._values = [self._values[v] for v in node.inputs], self._values, {}
        inputs, first = node.bodies[0].inputs, len(node.inputs) - len(node.arguments)
        pairs = [f"{self._input(v)} = {o}" for v, o in zip(inputs, operands[first:], strict=True)]
        names = [self._values[value] for value in inputs]
        if isinstance(node, Loop):
            count = len(node.types)
            head = f"loop {self.index(node.counter)}"
            head += "" if node.trips is None else f" < {self.index(node.trips)}"
            head += f" while {names[0]}" if node.tested else ""
            head += _clause("carry", pairs[:count]) + _clause("with", pairs[count:])
            text = self._body(head, node.body, names)
        elif isinstance(node, Cond):
            merged = _clause("merging", [*map(self.index, node.sizes)])
            text = self._body(
                f"cond {operands[0]}{merged}{_clause('with', pairs)}", node.then, names
            )
            text += self._body(" else", node.otherwise, names)
        else:
            assert isinstance(node, Stage)
            text = self._body(f"stage{_clause('with', pairs)}", node.body, names, node.requirements)
        self._values = outer
        return text

    def _body(
        self, head: str, body: Graph, names: Sequence[str], tests: Sequence[Requirement] = ()
    ) -> str:
        self._values = dict(zip(body.inputs, names, strict=True))
        if body.sizes != used_sizes(body, tests):
            head += f" [{', '.join(map(self.index, body.sizes))}]"
        lines = [
            f"require {self.index(test.index)} >= 0"
            f" else {test.failure.error}({quote(test.failure.message)})"
            for test in tests
        ]
        return braced(head, lines + self._lines(body))

    def _node(self, node: Node) -> str:
        for name in (f"i{axis}" for axis in range(MAX_RANK) if self.bound):
            self.bound.pop(name, None)  # each view states its own axes
        if type(node) is Constant:
            return f"constant({', '.join(format_elements(node.array))})"
        if type(node) is Map:
            return f"{self._vocabulary.spell_map(node.op)}({self._arguments(node, 'op')})"
        return f"{self._class('op', type(node))}({self._arguments(node)})"

    def _class(self, kind: str, cls: type) -> str:
        return self._vocabulary.spell(kind, cls) or quote(qualified(cls))

    def _arguments(self, record: Any, without: str = "") -> str:
        """Operands go by position, unless an earlier field was left to its default."""
        fields = [field for field in written_fields(type(record)) if field.name != without]
        operands: list[tuple[Any, Any]] = []
        named, skipped = [], False
        for field in fields:
            value, unwritten = getattr(record, field.name), self._unwritten
            first = value[0] if type(value) is tuple and value else value
            if _is_default(value, field.default):
                skipped = True
            elif isinstance(first, Value) and not skipped:
                operands.append((field, value))
            else:
                text = self._attribute(value)
                if self._unwritten != unwritten and field.name not in hashed_fields(type(record)):
                    self._unwritten, text = unwritten, "none"  # it has no part in the meaning
                    if field.default is not attrs.NOTHING:
                        skipped = True
                        continue
                named.append(text if len(fields) == 1 else f"{field.alias}={text}")
        texts = [self._attribute(value) for _, value in operands]
        if len(operands) == 1 and is_tuple(operands[0][0]) and type(operands[0][1]) is tuple:
            texts = [texts[0][1:-1]]
        return ", ".join(texts + named)

    def _attribute(self, value: Any) -> str:
        match value:
            case Op():
                return value.text
            case DType():
                return value.value
            case enum.Enum():
                member = value.name if str(value.name).isidentifier() else quote(str(value.name))
                return f"{self._class('enum', type(value))}.{member}"
            case None | bool():
                return str(value).lower()
            case int() | np.integer():
                return str(value)
            case float():
                return format_elements(np.array(value))[0]
            case str():
                return quote(value)
            case bytes():
                return f'bytes("{value.hex()}")'
            case tuple():
                return f"[{', '.join(map(self._attribute, value))}]"
            case list():
                return f"list{self._attribute(tuple(value))}"
            case dict():
                return f"dict{self._attribute(tuple(value.items()))}"
            case Value() if value in self._values:
                return self._values[value]
            case Var() if self.bound.get(self.name(value, "i")) != value:
                return self.bind(value, "i")
            case Symbolic():
                return self.index(value)
            case TensorType(dtype, shape):
                return self.type(dtype, shape)
            case Graph():
                return self.graph(value)
            case Kernel():
                return self.kernel(value)
            case Buffer():
                return self.names.get(value) or self.buffer(value)
            case Expr():
                return f"{{{self.expr(value)}}}"
            case _ if attrs.has(type(value)) and not isinstance(value, Node | Value):
                return f"{self._class('record', type(value))}({self._arguments(value)})"
        self._unwritten += 1  # the hash refuses it too, but a report must still show the rest
        return f"<{type(value).__name__}>"


def _plain_input(value: Value) -> tuple[bool, str] | None:
    return (node.fixed, node.label) if type(node := value.node) is Input else None


def _listed(items: Sequence[str], width: int = 88) -> str:
    text = ", ".join(items)
    return text if len(text) <= width else "".join(f"\n  {item}," for item in items) + "\n"


def _clause(word: str, items: Sequence[str]) -> str:
    return f" {word} ({_listed(items, 40)})" if items else ""


def _is_default(value: object, default: object) -> bool:
    """Equality is not enough: 0.0 == -0.0, and (0,) == (False,)."""
    plain = type(value) is type(default) and type(value) in (int, str)
    return value is default or (plain and value == default)
