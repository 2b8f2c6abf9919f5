"""Read the values and lines of a graph's body, and the loops, branches and stages among them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from treadle.ir._graphs._control import BindSize, Cond, Loop, Stage
from treadle.ir._graphs._graph import Graph, Node, Value
from treadle.ir._graphs._primitives import Input
from treadle.ir._graphs._staging import used_sizes
from treadle.ir._indices._index import Index, Size
from treadle.ir._indices._run_time import Requirement
from treadle.ir._text._kernel_parser import KernelParser
from treadle.ir._text._tokens import Token
from treadle.ir._types import TensorType

_REGION_WORDS = ("bind", "cond", "loop", "stage")


class _Argument(NamedTuple):
    """`%name: type fixed "label" = %operand`."""

    name: Token
    inner: Input
    operand: Value


class BodyParser(KernelParser):
    _values: dict[str, Value]
    """Those of the graph or the body that is being read."""

    def _node(self, type_: TensorType | None) -> Node:
        raise NotImplementedError

    def _result(self) -> tuple[Token, TensorType | None]:
        return self.take("value"), self.tensor_type() if self.accept(":") else None

    def _define(self, name: Token, type_: TensorType | None, value: Value) -> Value:
        if name.text in self._values:
            raise self.error(name, f"{name} is defined twice")
        if type_ not in (None, value.type):
            raise self.error(name, f"{name} is of type {value.type}, not {type_}")
        self._values[name.text] = value
        return value

    def _value(self) -> Value:
        if (token := self.take("value")).text not in self._values:
            raise self.unknown(token, "value", self._values)
        return self._values[token.text]

    def _lines(self) -> tuple[Value, ...]:
        """The lines up to the closing brace. Gives what they return."""
        while not self.accept("return"):
            if self.peek().kind != "value":
                raise self.expected("a result such as %x, or 'return'")
            results = self.listed(self._result, "=")
            token = self.peek()
            # Before a bracket, such a word is the name of a plugin's op.
            if token.text in _REGION_WORDS and self.peek(1).text != "(":
                with self.nested():
                    node = self._region()
            else:
                node = self._node(results[0][1] if results else None)
            if len(results) != len(node.types):
                raise self.error(
                    token, f"{token} has {len(node.types)} results, not {len(results)}"
                )
            for (name, type_), value in zip(results, node.outputs, strict=True):
                self._define(name, type_, value)
        return tuple(self.listed(self._value, "}"))

    def _size_list(self) -> tuple[Size, ...] | None:
        """`[m, n]`, if that comes next. A size that was given as a number drops out."""
        if not self.accept("["):
            return None
        listed: list[Index] = self.listed(lambda: self.lookup(Index, "size"), "]")  # type: ignore[arg-type]
        return tuple(dict.fromkeys(size for size in listed if isinstance(size, Size)))

    def _region(self) -> Node:
        token = self.take()
        match token.text:
            case "bind":
                size, _, count = self._bound_size(), self.expect("to"), self._value()
                place = self.string() if self.accept("at") else ""
                with self.blaming(token):
                    return BindSize(count, size, place=place)
            case "cond":
                return self._cond(token)
            case "loop":
                return self._loop(token)
        arguments = self._arguments("with")
        body, requirements = self._region_body(arguments, is_stage=True)
        with self.blaming(token):
            return Stage(body, _operands(arguments), requirements)

    def _bound_size(self) -> Size:
        token = self.peek()
        size: Index = self.lookup(Index, "size")  # type: ignore[arg-type]
        if not isinstance(size, Size):
            raise self.error(token, f"{token} is not a size that the program can give a value")
        return size

    def _cond(self, token: Token) -> Cond:
        condition, sizes = self._value(), []
        if self.accept("merging"):
            self.expect("(")
            sizes = self.listed(self._bound_size, ")")
        arguments = self._arguments("with")
        (then, _), _, (otherwise, _) = (
            self._region_body(arguments),
            self.expect("else"),
            self._region_body(arguments),
        )
        with self.blaming(token):
            return Cond(condition, _operands(arguments), then, otherwise, tuple(sizes))

    def _loop(self, token: Token) -> Loop:
        counter = self._bound_size()
        trips = self.index() if self.accept("<") else None
        flag = self.take("value") if self.accept("while") else None
        carried = self._arguments("carry")
        arguments = carried + self._arguments("with")
        if flag and flag.text not in [argument.name.text for argument in carried[:1]]:
            raise self.error(flag, f"{flag} must be the first value that the loop carries")
        body, _ = self._region_body(arguments)
        if len(body.outputs) != len(carried):
            raise self.error(
                token, f"the loop carries {len(carried)} values, but returns {len(body.outputs)}"
            )
        with self.blaming(token):
            return Loop(body, _operands(arguments), counter, trips, flag is not None)

    def _arguments(self, word: str) -> list[_Argument]:
        def argument() -> _Argument:
            (name, type_), fixed, label = self._result(), self.accept("fixed"), self.label("")
            _, operand = self.expect("="), self._value()
            return _Argument(name, Input(type_ or operand.type, fixed, label), operand)

        if not self.accept(word):
            return []
        self.expect("(")
        return self.listed(argument, ")")

    def _region_body(
        self, arguments: Iterable[_Argument], *, is_stage: bool = False
    ) -> tuple[Graph, tuple[Requirement, ...]]:
        outer, self._values = self._values, {}
        inputs = tuple(
            self._define(name, None, Input(inner.type, inner.fixed, inner.label).output())
            for name, inner, _ in arguments
        )
        sizes, _, requirements = self._size_list(), self.expect("{"), list[Requirement]()
        while is_stage and self.accept("require"):
            mask, _, failure = self.mask(), self.expect("else"), self._failure()
            requirements += [Requirement(index, failure) for index in mask]
        body = Graph(inputs, self._lines())
        self._values = outer
        if sizes is None:
            sizes = used_sizes(body, requirements)
        return Graph(body.inputs, body.outputs, sizes), tuple(requirements)


def _operands(arguments: Sequence[_Argument]) -> tuple[Value, ...]:
    return tuple(argument.operand for argument in arguments)
