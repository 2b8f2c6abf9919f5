"""The words that IR text has for classes. It finds those that are defined, and imports none."""

import enum
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from treadle.ir._graphs._graph import Node
from treadle.ir._graphs._reducer import Reducer
from treadle.ir._scalar import Op
from treadle.ir._types import DType

OPS = {op.text: op for op in Op}
DTYPES = {dtype.value: dtype for dtype in DType}
WORDS: dict[str, object] = {**OPS, **DTYPES, "none": None}
KEYWORDS = {
    *WORDS,
    *"true false inf nan bits bytes list dict graph kernel global local private".split(),
    *"for where version".split(),
}
"""What means something else where a size or a class may stand."""

# Never add to these: a stored text may use any other bare word for a class of a plugin.
_FIRST_WORDS = """
    abs acos acosh add and asin asinh atan atan2 atanh bitcast cast cbrt ceil cos cosh div eq erf
    erfc exp exp2 expm1 floor floor_div floor_mod fma fmod hypot le log log10 log1p log2 lt max min
    mul ne neg not or pow rint scale select shl shr sin sinh sqrt sub tan tanh trunc_div xor

    attention concat constant convolution fused gather input iota kernel map matmul reduce scan
    scatter scheduled softmax standardise view
    arg_extreme fold log_sum_exp recorded together welford

    Bind ComputeAt Formula Inline Intrinsic Merge Propagate RFactor Recorded Reorder Split
    StageValue Tensorize Unroll Vectorize Window
    DType DeviceClass Hazard Lifetime LoopKind Op Space
""".split()

LOADERS: list[Callable[[], object]] = []
"""What loads the installed plugins, so that their classes are defined. A higher layer adds it."""


def vector_type(dtype: DType, lanes: int) -> str:
    return str(dtype) if lanes == 1 else f"{dtype}x{lanes}"


def qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("treadle.")


def word(cls: type) -> str:
    """An op or a reducer goes by its `name`, and any other class by what Python calls it."""
    name = vars(cls).get("name") if issubclass(cls, Node | Reducer) else None
    return name.replace("-", "_") if isinstance(name, str) else cls.__name__.lstrip("_")


def _own(name: str) -> str:
    """What a built-in with this word is called in a text."""
    return name if name in _FIRST_WORDS else f"treadle/{name}"


def _token(name: str) -> str:
    return name if name.isidentifier() else f'"{name}"'


def written_fields(cls: type[Any]) -> list[Any]:
    return [field for field in attrs.fields(cls) if field.init]


def is_tuple(field: Any) -> bool:
    return str(field.type).startswith("tuple[")


def _descendants(root: type) -> list[type]:
    found, seen = [root], {id(root)}
    for cls in found:
        below: list[type] = type.__subclasses__(cls)
        fresh = [sub for sub in below if id(sub) not in seen]
        seen.update(map(id, fresh))
        found += fresh
    return found[1:]


def _table(classes: Iterable[type]) -> dict[str, list[type]]:
    # attrs makes each class twice, and the later one counts.
    latest = {qualified(cls): cls for cls in classes}
    table = {name: [cls] for name, cls in latest.items()}
    for cls in latest.values():
        table.setdefault(_own(word(cls)) if is_built_in(cls) else word(cls), []).append(cls)
    # No plugin can change what a stored text means by a built-in word.
    return {name: [*filter(is_built_in, found)] or found for name, found in table.items()}


def _records() -> list[type]:
    """The attrs classes that a text may build: those that lie beside an op or a reducer."""
    modules = {cls.__module__ for cls in _descendants(Node) + _descendants(Reducer)}
    homes = tuple(f"{name.rpartition('.')[0] or name}." for name in modules)
    loaded = (vars(sys.modules[name]) for name in modules if name in sys.modules)
    imported = {id(thing) for names in loaded for thing in [*names.values()]}
    return [
        cls
        for cls in _descendants(object)
        if (id(cls) in imported or f"{getattr(cls, '__module__', '')}.".startswith(homes))
        and hasattr(cls, "__attrs_attrs__")
        and not issubclass(cls, Node)
    ]


_KINDS: dict[str, Callable[[], list[type]]] = {
    "op": lambda: _descendants(Node),
    "reducer": lambda: _descendants(Reducer),
    "enum": lambda: _descendants(enum.Enum),
    "record": _records,
}


class Vocabulary:
    """The classes that are defined now, by word and by qualified name."""

    def __init__(self) -> None:
        self.table = functools.cache(lambda kind: _table(_KINDS[kind]()))
        self._loaded = False
        self.maps = {self.spell_map(op): op for op in Op}

    def _lookup(self, kind: str, name: str) -> list[type]:
        # Reducers are records, and common ones; finding the others means a walk over all classes.
        reducers = self.table("reducer").get(name) if kind == "record" else None
        return reducers or self.table(kind).get(name, [])

    def find(self, kind: str, name: str) -> list[type]:
        if not self._loaded and not any(map(is_built_in, self._lookup(kind, name))):
            self._loaded = True
            for load in LOADERS:
                load()
            self.table.cache_clear()
        return self._lookup(kind, name)

    def words(self, kind: str) -> list[str]:
        return [name for name in self.table(kind) if "." not in name]

    @staticmethod
    def spell_map(op: Op) -> str:
        return _token(_own(op.text))

    def spell(self, kind: str, cls: type) -> str | None:
        """The word for a class, unless that would mean something else."""
        name = word(cls)
        if is_built_in(cls):
            return _token(_own(name))
        alone = [*map(qualified, self._lookup(kind, name))] == [qualified(cls)]
        return name if alone and name.isidentifier() and name not in KEYWORDS else None
