"""Read IR text. An op or a record is built from its attrs fields."""

import types
import typing
from collections.abc import Mapping
from typing import Any

import attrs

from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._primitives import Constant, Input, Map, View
from treadle.ir._indices._addressing import axes_of
from treadle.ir._indices._index import Index, Size
from treadle.ir._kernels._expr import Buffer
from treadle.ir._kernels._kernel import Kernel
from treadle.ir._text._body_parser import BodyParser
from treadle.ir._text._kernel_parser import SPACES
from treadle.ir._text._tokens import VERSION, Token, quote
from treadle.ir._text._vocabulary import (
    DTYPES,
    WORDS,
    Vocabulary,
    is_built_in,
    is_tuple,
    qualified,
    word,
    written_fields,
)
from treadle.ir._types import DType, TensorType


def parse_graph(text: str) -> Graph:
    """The graph that `format_graph`, or a person, wrote. Raises `IRError` with line and column."""
    return Parser(text).graph_document()


def parse_kernel(text: str) -> Kernel:
    """The kernel that `format_kernel`, or a person, wrote. It is verified as it is read."""
    return typing.cast(Kernel, Parser(text).document("kernel"))


class Parser(BodyParser):
    """`origin` names the text in errors. `sizes` replace, by name, those that it declares."""

    def __init__(
        self, text: str, origin: str = "<text>", sizes: Mapping[str, Index] | None = None
    ) -> None:
        super().__init__(text, origin, sizes or {})
        self._vocabulary = Vocabulary()
        self._values = {}
        self.input_names: list[str] = []
        """Those of the graph that ended last, which is the outermost."""

    def graph_document(self) -> Graph:
        return typing.cast(Graph, self.document("graph"))

    def document(self, *kinds: str) -> Graph | Kernel:
        """The whole text, which must hold one of these kinds."""
        if self.accept("version"):
            token, version = self.peek(), self.integer()
            if version != VERSION:
                message = f"this release reads version {VERSION}, not {version}"
                hint = "; it needs a newer Treadle" if version > VERSION else ""
                raise self.error(token, message + hint)
        try:
            self.declarations()
            if self.peek().text not in kinds:
                self.expect(*kinds)
            sizes = tuple(s for s in self.sizes.values() if isinstance(s, Size) and not s._origin)
            result = self._graph(sizes) if self.peek().text == "graph" else self.kernel()
        except RecursionError:
            raise self.error(self.peek(), "this is nested too deeply") from None
        if self.peek().kind != "end":
            raise self.expected("the end of the text")
        return result

    def _graph(self, sizes: tuple[Size, ...] = ()) -> Graph:
        outer, self._values = self._values, {}
        self.expect("graph")
        listed = self._size_list()
        self.expect("(")
        inputs = self.listed(self._input, ")")
        self.expect("{")
        outputs = self._lines()
        self.input_names = [name[1:] for name in self._values][: len(inputs)]
        self._values = outer
        return Graph(tuple(inputs), outputs, sizes if listed is None else listed)

    def _input(self) -> Value:
        name, _, type_ = self.take("value"), self.expect(":"), self.tensor_type()
        if self.accept("="):
            node = self._node(type_)
        elif self.accept("cut"):  # any op with an operand will do: only the type counts
            node = View(Input(type_).output(), axes_of(type_.shape), axes_of(type_.shape))
        else:
            node = Input(type_, self.accept("fixed"), self.label(""))
        with self.blaming(name):
            value = node.output(node.types.index(type_) if type_ in node.types else 0)
        return self._define(name, type_, value)

    def _node(self, type_: TensorType | None) -> Node:
        token = self.peek()
        if op := self._vocabulary.maps.get(token.text):
            return self._record(self.take(), Map, op=op)  # type: ignore[no-any-return]
        if not self.accept("constant"):
            return self._record(token, self._class("op"))  # type: ignore[no-any-return]
        if type_ is None:
            raise self.error(token, "a constant needs a type, as in %c: float32() = constant(1)")
        self.expect("(")
        part = type_.dtype.real  # a complex element is written as its two parts
        elements = [self.element(n, part).tobytes() for n in self.listed(self.number, ")")]
        if len(elements) * part.itemsize != type_.size * type_.dtype.itemsize:
            raise self.error(token, f"{len(elements)} numbers cannot be a constant of type {type_}")
        return Constant(type_, b"".join(elements))

    def _class(self, kind: str) -> Any:
        token = self.peek()
        name = self.string() if token.kind == "string" else self.take("name").text
        if not (found := self._vocabulary.find(kind, name)):
            maps = (text.strip('"') for text in self._vocabulary.maps if kind == "op")
            known = [*self._vocabulary.words(kind), *maps]
            raise self.unknown(token._replace(text=name), kind, known)
        if len(found) > 1:
            choices = " or ".join(sorted(quote(qualified(cls)) for cls in found))
            raise self.error(token, f"more than one {kind} is named {token}. Write {choices}.")
        return found[0]

    def _record(self, token: Token, cls: Any, **values: Any) -> Any:
        """Arguments without a name fill, in order, the fields that no argument names."""
        fields = {field.alias: field for field in written_fields(cls)}
        unnamed: list[Any] = []

        def argument() -> None:
            if self.peek(1).text != "=":
                unnamed.append(self._attribute())
                return
            name, _ = self.take("name"), self.take()
            if name.text not in fields:
                raise self.unknown(name, f"field of {word(cls)}", fields)
            if name.text in values:
                raise self.error(name, f"{name} is given twice")
            values[name.text] = self._attribute()

        self.expect("(")
        self.listed(argument, ")")
        rest = [field for name, field in fields.items() if name not in values]
        if rest and is_tuple(rest[0]) and {type(value) for value in unnamed} == {Value}:
            unnamed = [tuple(unnamed)]
        if len(unnamed) > len(rest):
            raise self.error(token, f"{token} has too many arguments; it takes {', '.join(fields)}")
        values.update((field.alias, value) for field, value in zip(rest, unnamed, strict=False))
        for name, field in fields.items():
            if name not in values and field.default is attrs.NOTHING:
                raise self.error(token, f"{token} needs {name!r}")
            if name in values and is_built_in(cls) and not _fits(values[name], field.type):
                raise self.error(token, f"{name!r} of {token} is of the wrong kind")
        with self.blaming(token):
            return cls(**values)

    def _attribute(self) -> Any:
        with self.nested():
            return self._any()

    def _any(self) -> Any:
        token, after = self.peek(), self.peek(1).text
        if token.kind == "value":
            return self._value()
        if self.accept("["):
            return tuple(self.listed(self._attribute, "]"))
        if self.accept("{"):
            expr, _ = self.expr(), self.expect("}")
            return expr
        digits = self.peek(1 if token.text == "-" else 0).text
        if self.at_number() and not digits.isdigit():
            number = self.number()
            return self.element(number, DType.FLOAT64).item() if number.is_bits else number.value
        if token.kind not in ("name", "string"):
            return self.index()
        match token.text, after:
            case "graph", _:
                return self._graph()
            case "kernel", _:
                return self.kernel()
            case "list" | "dict", "[":
                items = self.take() and self._any()
                with self.blaming(token):
                    return list(items) if token.text == "list" else dict(items)
            case "bytes", "(":
                _, _, text, _ = self.take(), self.take(), self.string(), self.expect(")")
                with self.blaming(token):
                    return bytes.fromhex(text)
            case "min", "(":
                return self.index()
            case name, "(":
                is_type = name in DTYPES
                return self.tensor_type() if is_type else self._record(token, self._class("record"))
            case _, ".":
                members, _, name_token = self._class("enum").__members__, self.take(), self.peek()
                name = self.string() if name_token.kind == "string" else self.take("name").text
                if name not in members:
                    raise self.unknown(name_token, f"member of {token}", members)
                return members[name]
            case _, "<":
                return self.binding()
        return self.string() if token.kind == "string" else self._named(token)

    def _named(self, token: Token) -> Any:
        if token.text in SPACES:
            return self.buffer()
        if token.text in self.symbols:
            is_buffer = isinstance(self.symbols[token.text], Buffer)
            return self.lookup(Buffer, "buffer") if is_buffer else self.index()
        if token.text not in WORDS:
            raise self.unknown(token, "size, variable or word", [*self.symbols, *WORDS])
        return WORDS[self.take().text]


def _fits(value: object, annotation: Any) -> bool:
    """Whether a value is what a field is declared to hold, as far as that is plain to see."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is tuple:
        items = arguments[0] if arguments[1:] == (...,) else Any
        return type(value) is tuple and all(_fits(item, items) for item in value)
    if isinstance(annotation, types.UnionType):
        return any(_fits(value, choice) for choice in arguments)
    if annotation in (int, float):
        return type(value) in (int, annotation)
    return annotation is Any or not isinstance(annotation, type) or isinstance(value, annotation)
