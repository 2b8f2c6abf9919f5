"""Bring values from one home to another."""

from collections.abc import Sequence

from treadle.ir import Assign, Expr, Input, Literal, Temp, TensorType
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._nests import Nests


def read_scalar(code: Code, place: Place, type_: TensorType) -> Expr:
    if type_.size == 0:
        return Literal(0, type_.dtype)
    return code.builder.load(place.at([0] * len(place.shape)))


def copy(code: Code, type_: TensorType, source: Home, target: Place, *, once: bool = False) -> None:
    """`once` says that the copy is not part of a trip, so that a CPU takes it at any size."""
    nests, value = Nests(code), Input(type_).output()
    nests.settle(value, source)
    (nests.store_any_size if once and not code.limits.on_gpu else nests.store)(value, target)


def move(
    code: Code, types: Sequence[TensorType], sources: Sequence[Home], targets: Sequence[Home]
) -> None:
    """Bring each value to its target, once no other value needs what is there.

    Where the moves form a cycle, as when two arrays trade places, one value is first set aside.
    """

    def storage(home: Home) -> object:
        return home.buffer if isinstance(home, Place) else home

    triples = zip(types, sources, targets, strict=True)
    pending = [(type_, a, b) for type_, a, b in triples if storage(a) is not storage(b)]
    while pending:
        needed = {storage(source) for _, source, _ in pending}
        ready = (k for k, (_, _, target) in enumerate(pending) if storage(target) not in needed)
        if (position := next(ready, None)) is None:
            type_, source, target = pending.pop(0)
            pending.append((type_, _set_aside(code, type_, source), target))
            continue
        type_, source, target = pending.pop(position)
        if isinstance(target, Place):
            copy(code, type_, source, target)
        else:
            assert isinstance(target, Temp)
            assert isinstance(source, Expr)
            code.builder.emit(Assign(target, source))


def _set_aside(code: Code, type_: TensorType, source: Home) -> Home:
    if isinstance(source, Expr):
        return code.variable(source)
    copy(code, type_, source, aside := code.allocate(type_.dtype, type_.shape))
    return aside
