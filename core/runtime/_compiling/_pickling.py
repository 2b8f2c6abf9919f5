"""A program's form in the cache: a pickle that holds no size and no code of a host call.

The cache reads only private, checksummed files, and what it holds is native code anyway. Sizes and
the code of host calls are taken from the graph that finds the entry, by their place in it.
"""

import io
import logging
import pickle
import sys
from typing import Any

import attrs

from treadle.ir import Graph, HostCall, HostFunction, Node, Size, Value, nested_nodes
from treadle.ir._graphs._host_function import FunctionCall
from treadle.runtime._compiling._program import Program

_log = logging.getLogger("treadle")


def encode(program: Program, graph: Graph) -> bytes | None:
    """None if a pass has added a host call whose code another compile could not find."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, graph).dump(program)
    except (pickle.PicklingError, AttributeError):  # the second is for a local class
        return None
    return stream.getvalue()


def decode(data: bytes, graph: Graph) -> Program | None:
    """The program, in terms of the graph that found it in the cache, or None if it cannot be read.

    An entry with a right checksum may still name a class or a function that is no longer there.
    """
    try:
        program: Program = _Unpickler(io.BytesIO(data), graph).load()
    except Exception as error:
        _log.info("ignoring a cached program that cannot be read: %r", error)
        return None
    return program


def _referents(graph: Graph) -> list[object]:
    calls = (node for node in nested_nodes(graph) if isinstance(node, HostCall))
    return [*graph.sizes, *(call._code() for call in calls)]


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, graph: Graph) -> None:
        super().__init__(stream)
        self._sizes = graph.sizes
        self._own_sizes: dict[Size, int] = {}  # those that the program binds itself
        self._places = {id(referent): k for k, referent in enumerate(_referents(graph))}

    def persistent_id(self, thing: Any) -> int | tuple[int, str] | None:
        if type(thing) is not Size:
            return self._places.get(id(thing))
        if thing in self._sizes:
            return self._sizes.index(thing)
        return self._own_sizes.setdefault(thing, len(self._own_sizes)), thing.label

    def reducer_override(self, thing: Any) -> Any:
        match thing:
            case Value():
                return Node.output, (thing.node, thing.index)
            case FunctionCall():
                return _function_call, (thing._code(), thing.operands, thing.options)
            case Node():
                fields = (field for field in attrs.fields(type(thing)) if field.init)
                return _node, (type(thing), {f.alias: getattr(thing, f.name) for f in fields})
            case HostFunction():
                return _global_function, _global_name(thing)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, graph: Graph) -> None:
        super().__init__(stream)
        self._referents = _referents(graph)
        self._own_sizes: dict[tuple[int, str], Size] = {}

    def persistent_load(self, place: int | tuple[int, str]) -> object:
        if isinstance(place, int):
            return self._referents[place]
        return self._own_sizes.setdefault(place, Size(place[1]))


def _node(cls: type[Node], fields: dict[str, Any]) -> Node:
    return cls(**fields)


def _function_call(function: HostFunction, operands: Any, options: Any) -> Node:
    return FunctionCall(operands, function._name, options)


def _global_name(function: HostFunction) -> tuple[str, str]:
    """The global that holds it, in the module of its `infer`, perhaps inside `treadle.op`."""
    module = sys.modules.get(getattr(function._infer, "__module__", ""))
    if module is not None and module.__name__ != "__main__":
        for name, value in list(vars(module).items()):
            if _unwrapped(value) is function:
                return module.__name__, name
    raise pickle.PicklingError(f"{function!r} is not a global of a module")


def _global_function(module: str, name: str) -> object:
    __import__(module)
    return _unwrapped(getattr(sys.modules[module], name))


def _unwrapped(value: object) -> object:
    is_ours = type(value).__module__.startswith("treadle.")  # others may compute their attributes
    return getattr(value, "__wrapped__", value) if is_ours else value
