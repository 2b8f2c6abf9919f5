"""SHA-256 over a canonical encoding that is derived from attrs fields."""

import enum
import functools
import hashlib
import struct
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import attrs

from treadle import IRError
from treadle.ir import Binder, Graph, Node, Value, hashed_fields
from treadle.pipeline import Hasher


class StructuralHasher(Hasher):
    """Hashes IR by its structure, whatever its variables and labels are called."""

    name: ClassVar[str] = "structural"

    def digest(self, value: object) -> str:
        return hashlib.sha256(_Encoder().encode(value)).hexdigest()


def _framed(tag: bytes, payload: bytes) -> bytes:
    """No encoding is a prefix of another, so joining them loses nothing."""
    return b"%b%d:%b" % (tag, len(payload), payload)


class _Class(NamedTuple):
    header: bytes
    fields: tuple[str, ...]
    is_binder: bool
    is_node: bool


def _class_of(cls: type[Any]) -> _Class:
    if not (attrs.has(cls) or issubclass(cls, enum.Enum)):
        raise IRError(f"a value of type {cls.__module__}.{cls.__qualname__} cannot be hashed")
    fields = hashed_fields(cls) if attrs.has(cls) else ()
    header = _framed(b"c", " ".join([cls.__module__, cls.__qualname__, *fields]).encode())
    return _Class(header, fields, issubclass(cls, Binder), issubclass(cls, Node))


_describe: Callable[[type], _Class] = functools.lru_cache(1024)(_class_of)


class _Encoder:
    def __init__(self) -> None:
        self._binders: dict[object, bytes] = {}
        self._values: dict[Value, bytes] = {}
        # Each record is digested once, which keeps shared structure linear. Holding on to the
        # record keeps its id from being reused.
        self._known: dict[int, bytes] = {}
        self._held: list[object] = []

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int:
            return b"i%d;" % value
        if kind is tuple or kind is list:
            return b"(%b)" % b"".join(map(self.encode, value))
        if known := self._known.get(id(value)):
            return known
        if kind is Value:
            if value not in self._values:
                raise IRError("a value can only be hashed as part of its graph")
            return self._values[value]
        if value is None or kind is bool:
            return b"n" if value is None else b"t" if value else b"f"
        if kind is float:
            return b"d" + struct.pack("<d", value)
        if kind is str:
            return _framed(b"s", value.encode("utf-8", "surrogatepass"))
        if kind is bytes:
            return _framed(b"b", value)
        if kind is dict:
            return b"{%b}" % self.encode(list(value.items()))
        if kind is Graph:
            return self._graph(value)
        cls = _describe(kind)
        if cls.is_node:
            return self._fields(value, cls)
        if isinstance(value, enum.Enum):
            encoded = b"e" + cls.header + self.encode(value.name)
        elif not cls.is_binder:
            encoded = self._fields(value, cls)
        elif not (encoded := self._binders.get(value, b"")):
            type_ = self._fields(value, cls)
            encoded = self._binders[value] = b"v%d;%b" % (len(self._binders), type_)
        self._held.append(value)
        self._known[id(value)] = encoded
        return encoded

    def _fields(self, record: Any, cls: _Class) -> bytes:
        encoded = cls.header
        for name in cls.fields:
            try:
                encoded += self.encode(getattr(record, name))
            except IRError as error:
                raise IRError(f"{error}, in {type(record).__qualname__}.{name}") from None
        return b"r" + hashlib.sha256(encoded).digest()

    def _graph(self, graph: Graph) -> bytes:
        outer, self._values = self._values, {}
        digest = hashlib.sha256(self.encode(graph.sizes))
        for value in graph.inputs:
            # An input that was cut from a larger graph counts by its type alone.
            digest.update(self.encode(value.type if value.node.inputs else value.node))
            self._values[value] = b"%%%d;" % len(self._values)
        digest.update(b"|")
        for node in graph.nodes:
            digest.update(self.encode(node))
            for value in node.outputs:
                self._values.setdefault(value, b"%%%d;" % len(self._values))
        digest.update(self.encode(graph.outputs))
        self._values = outer
        return b"g" + digest.digest()
