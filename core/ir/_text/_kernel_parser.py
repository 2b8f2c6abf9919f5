"""Read kernel IR. Each statement is verified as it is read, so that a flaw has a line."""

import attrs

from treadle.ir._failure import Failure
from treadle.ir._indices._addressing import Mask
from treadle.ir._indices._index import Var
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
    Hazard,
    If,
    Kernel,
    Let,
    LoopKind,
    Prefetch,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    While,
)
from treadle.ir._kernels._mma import Mma
from treadle.ir._scalar import Op
from treadle.ir._text._index_parser import IndexParser, stem
from treadle.ir._text._tokens import Number, Token
from treadle.ir._text._vocabulary import DTYPES, OPS, vector_type
from treadle.ir._types import DType
from treadle.ir._verify import VECTOR_LENGTHS, verify_kernel, verify_statement

SPACES = {space.value: space for space in Space}
_LOOPS = {"for": LoopKind.SERIAL, "unroll": LoopKind.UNROLL, "vector": LoopKind.VECTOR}
_STATEMENTS = (
    *_LOOPS,
    *"while if atomic prefetch check bind assert stop stop_if_failed barrier".split(),
)
_FUNCTIONS = (*OPS, *DTYPES, "index", "holds", "shuffle", "permute", "mma")
_VECTORS = {
    vector_type(dtype, n): (dtype, n)
    for dtype in DType
    if dtype.kind != "c"
    for n in VECTOR_LENGTHS
}


class KernelParser(IndexParser):
    def kernel(self) -> Kernel:
        start, label = self.expect("kernel"), self.label("kernel")
        self.expect("{")
        buffers: list[Buffer] = []
        axes: dict[str, list[Var]] = {"group": [], "thread": []}
        while self.peek().text in (*SPACES, *axes) and self.peek(1).kind == "name":
            if self.peek().text in SPACES:
                buffers.append(self.buffer())
            else:
                axes[self.take().text].append(self.binding())
        kernel = Kernel(
            tuple(buffer for buffer in buffers if buffer.space is Space.GLOBAL),
            tuple(buffer for buffer in buffers if buffer.space is not Space.GLOBAL),
            tuple(axes["group"]),
            tuple(axes["thread"]),
            self._block({*buffers, *axes["group"], *axes["thread"]}),
            label,
        )
        with self.blaming(start):
            verify_kernel(kernel)
        return kernel

    def _declare(self, name: str, binder: Buffer | Temp) -> None:
        old = self.symbols.get(name)
        fields = (attrs.astuple(b, recurse=False) for b in (old, binder))  # type: ignore[arg-type]
        if type(old) is not type(binder) or next(fields) != next(fields):
            self.symbols[name] = binder

    def buffer(self) -> Buffer:
        space, name = SPACES[self.expect(*SPACES).text], self.take("name").text
        self.expect(":")
        type_, label = self.tensor_type(), self.label("" if stem(name) == "buffer" else stem(name))
        self._declare(name, Buffer(type_.dtype, type_.shape, space, label))
        return self.symbols[name]  # type: ignore[no-any-return]

    def _temp(self) -> Temp:
        """`name: type` declares it."""
        if self.peek(1).text != ":":
            return self.lookup(Temp, "temporary")
        name, _, token = self.take("name").text, self.take(), self.take("name")
        if token.text not in _VECTORS:
            raise self.unknown(token, "type", _VECTORS)
        self._declare(name, Temp(*_VECTORS[token.text]))
        return self.symbols[name]  # type: ignore[no-any-return]

    def _block(self, scope: set[object]) -> Block:
        """The statements up to a closing brace. They add what they declare to `scope`."""
        block = []
        with self.nested():
            while not self.accept("}"):
                token, statement = self.peek(), self._head()
                with self.blaming(token):
                    verify_statement(statement, scope)
                if isinstance(statement, For):
                    body = self._body({*scope, statement.var})
                    statement = attrs.evolve(statement, body=body)
                elif isinstance(statement, While):
                    statement = While(statement.flag, self._body({*scope}))
                elif isinstance(statement, If):
                    body = self._body({*scope})
                    otherwise = self._body({*scope}) if self.accept("else") else ()
                    statement = If(statement.condition, body, otherwise)
                block.append(statement)
        return tuple(block)

    def _body(self, scope: set[object]) -> Block:
        self.expect("{")
        return self._block(scope)

    def _head(self) -> Statement:
        """A statement without its blocks."""
        if self.peek().kind != "name":
            raise self.expected("a statement or '}'")
        if self.peek(1).text == "[":
            access, _ = self._access(), self.expect("=")
            return Store(access, self.expr(access.buffer.dtype))
        if self.peek(1).text in (":", "="):
            kind = Let if self.peek(1).text == ":" else Assign
            temp, _ = self._temp(), self.expect("=")
            return kind(temp, self.expr(temp.dtype))
        match (token := self.take()).text:
            case "if":
                return If(self.expr(DType.BOOL), ())
            case "atomic":
                access, _ = self._access(), self.expect("+=")
                return AtomicAdd(access, self.expr(access.buffer.dtype))
            case "prefetch":
                return Prefetch(self._access())
            case "check":
                var, _ = self.binding(), self.expect("=")
                value, mask = self.expr(), self._where()
                return CheckIndex(
                    var, value, mask, failure=self._failure() if self.accept("else") else None
                )
            case "assert":
                value, _ = self.expr(DType.BOOL), self.expect("else")
                return Assert(value, self._failure())
            case "bind":
                var, _ = self.binding(), self.expect("=")
                value, _ = self.expr(DType.INT64), self.expect("else")
                return BindIndex(var, value, self._failure())
            case "stop":
                return Stop()
            case "stop_if_failed":
                return StopIfFailed()
            case "while":
                return While(self.expr(DType.BOOL), ())
            case "barrier":
                return Barrier(tuple(self.listed(self._reason, ")")) if self.accept("(") else ())
            case word if word in _LOOPS:
                var = self.binding()
                return For(var, (), _LOOPS[word], self.index() if self.accept("until") else None)
        raise self.unknown(token, "statement", _STATEMENTS)

    def _failure(self) -> Failure:
        error = self.take("name")
        self.expect("(")
        message = self.string()
        self.expect(")")
        with self.blaming(error):
            return Failure(message, error.text)

    def _reason(self) -> tuple[Buffer, Hazard]:
        buffer, _, token = self.lookup(Buffer, "buffer"), self.expect(":"), self.peek()
        words = " ".join(self.take("name").text for _ in range(3))
        if words not in (known := [hazard.value for hazard in Hazard]):
            raise self.unknown(token._replace(text=words), "hazard", known)
        return buffer, Hazard(words)

    def _lane(self) -> Var | None:
        if not self.accept("for"):
            return None
        lane, _ = self.binding(), self.expect(":")
        return lane

    def _where(self) -> Mask:
        return self.mask() if self.accept("where") else ()

    def _access(self) -> Access:
        buffer, _, lane = self.lookup(Buffer, "buffer"), self.expect("["), self._lane()
        indices = [] if self.peek().text in ("where", "]") else [self.index()]
        while indices and self.accept(","):
            indices.append(self.index())
        mask, _ = self._where(), self.expect("]")
        return Access(buffer, tuple(indices), mask, lane)

    def expr(self, implied: DType | None = None) -> Expr:
        return self._typed(self._operand(), implied)

    def _typed(self, operand: Expr | Number, dtype: DType | None) -> Expr:
        if isinstance(operand, Expr):
            return operand
        if dtype is None:
            raise self.error(operand.token, "this number needs a type, as in float32(1.5)")
        return Literal(self.element(operand, dtype).flat[0], dtype)

    def _operand(self) -> Expr | Number:
        if self.at_number():
            return self.number()
        if self.peek().kind != "name":
            raise self.expected("an expression")
        if self.peek(1).text == "[":
            return Load(self._access())
        if self.peek(1).text != "(":
            return self._temp()
        token, _ = self.take(), self.take()
        with self.nested():
            result = self._apply(token) if token.text in OPS else self._special(token)
        self.expect(")")
        return result

    def _apply(self, token: Token) -> Expr:
        op, operands = OPS[token.text], [self._operand()]
        while len(operands) < op._arity:
            self.expect(",")
            operands.append(self._operand())
        target = None
        if op in (Op.CAST, Op.BITCAST):
            self.expect(",")
            target = self.dtype()
        first = 1 if op is Op.SELECT else 0  # a condition says nothing of the others' type
        beside = next((x.dtype for x in operands[first:] if isinstance(x, Expr)), None)
        typed = [self._typed(x, DType.BOOL) for x in operands[:first]]
        typed += [self._typed(x, beside) for x in operands[first:]]
        with self.blaming(token):
            return Apply(op, tuple(typed), op._result([x.dtype for x in typed], target))

    def _special(self, token: Token) -> Expr:
        match token.text:
            case "index":
                lane = self._lane()
                return IndexValue(self.index(), lane)
            case "holds":
                lane = self._lane()
                return Holds(() if self.peek().text == ")" else self.mask(), lane)
            case "shuffle":
                value, _ = self.expr(), self.expect(",")
                return Shuffle(value, self.integer())
            case "permute":
                vector, choice = self.expr(), []
                while self.accept(","):
                    choice.append(self.integer())
                return Permute(vector, tuple(choice))
            case "mma":
                left, _, right, _ = self.expr(), self.expect(","), self.expr(), self.expect(",")
                return Mma(left, right, self.expr(DType.FLOAT32))
            case name if name in DTYPES:
                return self._typed(self.number(), DTYPES[name])
        raise self.unknown(token, "function", _FUNCTIONS)
