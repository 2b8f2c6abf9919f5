"""The tokens of IR text, and how strings and numbers are written and read."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from treadle._errors import IRError, TreadleError, near_match
from treadle.ir._types import Array, DType

VERSION = 1
MAX_DEPTH = 100
MAX_DIGITS = 80
_T = TypeVar("_T")
_TOKEN = re.compile(
    r"""\s+ | \#[^\n\r]*
    | (?P<number> 0x[0-9a-fA-F]+ | [0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)? )
    | (?P<name> [^\W\d]\w* )
    | (?P<value> (?<![\w)])%\w+ )
    | (?P<string> "(?:[^"\\\n]++|\\.)*+" )
    | (?P<mark> // | [-+<>=!]= | "[^\n]* | . )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"'}


def quote(text: str) -> str:
    """A string on one line, with Python's escapes."""
    return '"' + "".join('\\"' if c == '"' else repr(c)[1:-1] for c in text) + '"'


def format_elements(array: Array) -> list[str]:
    """Each element in few digits that give its bits back, or else as those bits."""
    dtype, flat = DType.of(array.dtype), array.reshape(-1)
    if dtype.kind == "c":
        return format_elements(flat.view(dtype.real.numpy))
    if dtype.kind in "iu":
        return list(map(str, flat.tolist()))
    bits = flat.view(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        texts = [str(element).lower() for element in flat]
        back = np.array([t == "true" if dtype.kind == "b" else float(t) for t in texts])
        for k in np.flatnonzero(back.astype(dtype.numpy).view(bits.dtype) != bits):
            texts[k] = f"bits({bits[k]:#x})"
    return texts


class Token(NamedTuple):
    kind: str
    text: str
    offset: int

    def __str__(self) -> str:
        short = self.text if len(self.text) <= 40 else f"{self.text[:40]}..."
        return repr(short) if self.text else "the end of the text"


class Number(NamedTuple):
    """A number that waits for its dtype."""

    token: Token
    value: bool | int | float
    is_bits: bool = False


class Cursor:
    """A place in a text. Every error names the line and the column of a token."""

    def __init__(self, text: str, origin: str) -> None:
        if not isinstance(text, str):
            raise IRError(f"IR text must be a str, not {type(text).__name__}")
        self._text, self._origin = text.removeprefix("\ufeff"), origin
        self._position = self._depth = 0
        found = _TOKEN.finditer(self._text)
        self.tokens = [Token(m.lastgroup, m[0], m.start()) for m in found if m.lastgroup]
        self.tokens += [Token("end", "", len(self._text.rstrip()))] * 3

    def error(self, token: Token, message: str) -> IRError:
        line = self._text.count("\n", 0, token.offset) + 1
        column = token.offset - self._text.rfind("\n", 0, token.offset)
        return IRError(f"{self._origin}:{line}:{column}: {message}")

    def unknown(self, token: Token, what: str, known: Iterable[str]) -> IRError:
        return self.error(token, f"no {what} named {token}. {near_match(token.text[:80], known)}")

    def expected(self, what: str) -> IRError:
        return self.error(self.peek(), f"expected {what}, found {self.peek()}")

    @contextlib.contextmanager
    def blaming(self, token: Token) -> Iterator[None]:
        """Give a place to what building IR raises. That may run a plugin's code."""
        try:
            yield
        except Exception as error:
            kind = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
            raise self.error(token, f"{kind}{error}") from error

    @contextlib.contextmanager
    def nested(self, levels: int = 1) -> Iterator[None]:
        self._depth += levels
        if self._depth > MAX_DEPTH:
            raise self.error(self.peek(), f"this is nested more than {MAX_DEPTH} deep")
        yield
        self._depth -= levels

    def peek(self, ahead: int = 0) -> Token:
        return self.tokens[self._position + ahead]

    def take(self, kind: str = "") -> Token:
        token = self.peek()
        if token.kind == "end" or (kind and token.kind != kind):
            raise self.expected(f"a {kind}" if kind else "more")
        self._position += 1
        return token

    def accept(self, text: str) -> bool:
        if found := self.peek().text == text:
            self._position += 1
        return found

    def expect(self, *choices: str) -> Token:
        if (token := self.peek()).text in choices:
            return self.take()
        raise self.error(token, f"expected {' or '.join(map(repr, choices))}, found {token}")

    def listed(self, item: Callable[[], _T], close: str) -> list[_T]:
        """Items with commas between them, and the bracket that closes them."""
        items = []
        while not self.accept(close):
            items.append(item())
            if self.expect(",", close).text == close:
                break
        return items

    def string(self) -> str:
        def unescape(match: re.Match[str]) -> str:
            if len(code := match[1]) > 1 and int(code[1:], 16) <= 0x10FFFF:
                return chr(int(code[1:], 16))
            if code not in _ESCAPED:
                raise self.error(token, f"a string cannot hold the escape {match[0]}")
            return _ESCAPED[code]

        token = self.take("string")
        return _ESCAPE.sub(unescape, token.text[1:-1])

    def label(self, default: str) -> str:
        return self.string() if self.peek().kind == "string" else default

    def _digits(self) -> int | float:
        token = self.take("number")
        if len(token.text) > MAX_DIGITS:
            raise self.error(token, f"a number may have at most {MAX_DIGITS} digits")
        if token.text.startswith("0x"):
            return int(token.text, 16)
        if math.isinf(float(token.text)):
            raise self.error(token, f"{token} is too large; infinity is written inf")
        return int(token.text) if token.text.isdigit() else float(token.text)

    def integer(self) -> int:
        token = self.peek()
        if not isinstance(value := self._digits(), int):
            raise self.error(token, f"expected an integer, found {token}")
        return value

    def at_number(self) -> bool:
        token = self.peek(1 if self.peek().text == "-" else 0)
        return token.kind == "number" or token.text in ("true", "false", "inf", "nan", "bits")

    def number(self) -> Number:
        token = self.peek()
        if token.text in ("true", "false"):
            return Number(self.take(), token.text == "true")
        if self.accept("bits"):
            self.expect("(")
            bits = self.integer()
            self.expect(")")
            return Number(token, bits, True)
        negative = self.accept("-")
        value = float(self.take().text) if self.peek().text in ("inf", "nan") else self._digits()
        return Number(token, (-value or -0.0) if negative else value)

    def element(self, number: Number, dtype: DType) -> Array:
        """The number as an array of rank 0."""
        value = number.value
        with contextlib.suppress(OverflowError, FloatingPointError), np.errstate(over="raise"):
            if number.is_bits:
                return np.array(value, f"u{dtype.itemsize}").view(dtype.numpy)
            if dtype.kind == "f" and type(value) is not bool:
                return np.array(float(value)).astype(dtype.numpy)
            if type(value) is (bool if dtype.kind == "b" else int):
                return np.array(value, dtype.numpy)
        raise self.error(number.token, f"{str(value).lower()} is not of type {dtype}")
