"""SHA-256 over a canonical encoding that is derived from attrs fields."""

import enum
import functools
import hashlib
import struct
from collections.abc import Callable
from typing import Any, ClassVar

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


def _class_header(cls: type[Any]) -> tuple[bytes, tuple[str, ...]]:
    fields = hashed_fields(cls) if attrs.has(cls) else ()
    return _framed(b"c", " ".join([cls.__module__, cls.__qualname__, *fields]).encode()), fields


_describe: Callable[[type], tuple[bytes, tuple[str, ...]]] = functools.lru_cache(1024)(
    _class_header
)


class _Encoder:
    def __init__(self) -> None:
        self._binders: dict[object, bytes] = {}
        self._values: dict[Value, bytes] = {}
        # Each record is digested once, which keeps shared structure linear. Holding on to the
        # record keeps its id from being reused.
        self._records: dict[int, tuple[object, bytes]] = {}

    def encode(self, value: Any) -> bytes:
        kind = type(value)
        if kind is int:
            return b"i%d;" % value
        if kind is tuple or kind is list:
            return b"(%b)" % b"".join(map(self.encode, value))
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
        if kind is Value:
            if value not in self._values:
                raise IRError("a value can only be hashed as part of its graph")
            return self._values[value]
        if isinstance(value, enum.Enum):
            return b"e" + _describe(kind)[0] + self.encode(value.name)
        if kind is Graph:
            return self._graph(value)
        if not attrs.has(kind):
            raise IRError(f"a value of type {kind.__module__}.{kind.__qualname__} cannot be hashed")
        if isinstance(value, Binder):
            if value in self._binders:
                return self._binders[value]
            type_ = self._fields(value)
            self._binders[value] = b"v%d;%b" % (len(self._binders), type_)
            return self._binders[value]
        if isinstance(value, Node):
            return self._fields(value)
        if id(value) not in self._records:
            self._records[id(value)] = value, self._fields(value)
        return self._records[id(value)][1]

    def _fields(self, record: Any) -> bytes:
        header, names = _describe(type(record))
        digest = hashlib.sha256(header)
        for name in names:
            try:
                digest.update(self.encode(getattr(record, name)))
            except IRError as error:
                raise IRError(f"{error}, in {type(record).__qualname__}.{name}") from None
        return b"r" + digest.digest()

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
