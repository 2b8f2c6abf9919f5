"""Write the statements of loops, branches and their bodies, and give each stored value a home.

A body may overwrite only the buffers that it owns: those that it has made, and those that the graph
around it reads no more. It does so once none of its own remaining steps reads them.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from treadle.ir import (
    Assign,
    BindSize,
    Buffer,
    Cond,
    Constant,
    Control,
    DType,
    Expr,
    For,
    Graph,
    If,
    IndexValue,
    Input,
    Literal,
    Loop,
    Node,
    Op,
    Reduce,
    Scan,
    Scatter,
    Size,
    Stage,
    Statement,
    StopIfFailed,
    Temp,
    TensorType,
    Update,
    Value,
    Var,
    View,
    While,
    apply,
    minimum,
    sizes_in,
    variables,
)
from treadle.pipeline import overwritten
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._limits import UNBOUNDED, RefusalError, is_loose
from treadle.plugins.loops._sequential._nests import Nests
from treadle.plugins.loops._sequential._steps import INLINED, is_scalar, steps_of

_TABLE_ELEMENTS = 64  # a constant array is written out, one statement for each element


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
    """Bring each value to its target. One whose home is another's target is first set aside."""

    def storage(home: Home) -> object:
        return home.buffer if isinstance(home, Place) else home

    triples = zip(types, sources, targets, strict=True)
    moves = [(type_, a, b) for type_, a, b in triples if storage(a) is not storage(b)]
    changed = {storage(target) for _, _, target in moves}
    ready = []
    for type_, source, target in moves:
        if isinstance(source, Expr) and source in changed:
            source = code.variable(source)
        elif storage(source) in changed:
            copy(code, type_, source, aside := code.allocate(type_.dtype, type_.shape))
            source = aside
        ready.append((type_, source, target))
    for type_, source, target in ready:
        if isinstance(target, Place):
            copy(code, type_, source, target)
        else:
            assert isinstance(target, Temp)
            assert isinstance(source, Expr)
            code.builder.emit(Assign(target, source))


def write_loop(code: Code, node: Loop, state: Sequence[Home], captured: Sequence[Home]) -> None:
    """`state` has a variable or a buffer of its own for each carried value, which stays there."""
    owned = {home.buffer for home in state if isinstance(home, Place)}
    extent = UNBOUNDED if node.trips is None else code.highest(node.trips)
    if node.tested and not sizes_in(extent) <= set(node.body.sizes):
        extent = UNBOUNDED  # a limit on trips that indexes nothing often stands for "no limit"
    extent = min(extent, UNBOUNDED) if isinstance(extent, int) else extent

    def trip() -> None:
        code.trips *= extent
        code.count("trip", ())
        results = Body(code, node.body, [*state, *captured], owned, state).write()
        move(code, node.types, results, state)

    def checked(body: list[Statement]) -> tuple[Statement, ...]:
        return (*body, StopIfFailed()) if code.goes_on_after_failing(body) else tuple(body)

    if node.tested or is_loose(extent):  # after a failure, its data may be such that it never ends
        code.builder.emit(StopIfFailed())
    if not node.tested:
        assert node.trips is not None
        counter, stop = Var(extent), code.index(node.trips)
        with code.block() as body:
            code.sizes[node.counter] = counter + 0
            trip()
        code.builder.emit(For(counter, checked(body), stop=stop if variables(stop) else None))
        return
    flag, limit, count = state[0], _trip_limit(code, node), code.variable(Literal(0, DType.INT64))
    assert isinstance(flag, Expr)
    test = flag if limit is None else flag & (count < limit)
    going = code.variable(test)
    with code.block() as body:
        code.numbers[node.counter] = count, extent
        trip()
        code.builder.emit(Assign(count, apply(Op.ADD, count, 1)), Assign(going, test))
    code.builder.emit(While(going, checked(body)))


def _trip_limit(code: Code, node: Loop) -> Expr | None:
    """The most trips of a tested loop. It may be as great as an int64 can be."""
    if node.trips is None:
        return None
    if isinstance(node.trips, Size) and node.trips in code.numbers:
        return code.numbers[node.trips][0]
    return code.builder.let(IndexValue(minimum(code.index(node.trips), UNBOUNDED)))


class Body:
    """One graph. `wishes` says where each output should end up, which may save a copy."""

    def __init__(
        self,
        code: Code,
        graph: Graph,
        inputs: Sequence[Home],
        owned: Iterable[Buffer],
        wishes: Sequence[Home | None],
    ) -> None:
        self._code, self._nests = code, Nests(code)
        self.owned = set(owned)
        steps, self._outputs = steps_of(graph)
        self._steps, self._remaining = set(steps), collections.deque(steps)
        self._wishes: Mapping[Value, Home | None] = dict(zip(self._outputs, wishes, strict=True))
        for value, home in zip(graph.inputs, inputs, strict=True):
            self._nests.settle(value, home)

    def write(self) -> list[Home]:
        """Write the graph's statements, and give the homes of its outputs."""
        while self._remaining:
            node = self._remaining.popleft()
            if node.output() in self._nests.homes:  # it was saved from an update
                continue
            for value, home in zip(node.outputs, self._step(node), strict=True):
                if isinstance(home, Place) and is_scalar(value):
                    home = read_scalar(self._code, home, value.type)
                self._nests.settle(value, home)
        return [self._nests.homes[value] for value in self._outputs]

    def _step(self, node: Node) -> Sequence[Home]:
        if isinstance(node, Control):
            return self._control(node)
        if isinstance(node, INLINED | Constant) and node.types[0].size == 0:
            return [Literal(0, node.types[0].dtype)]
        match node:
            case Constant() if is_scalar(node.output()):
                return [Literal(node.array.item(), node.type.dtype)]
            case Constant():
                return [self._table(node)]
            case Update() | Scatter():
                return [self._overwrite(node)]
            case Reduce():
                self._nests.reduce(node, places := [*map(self._allocate, node.types)])
                return places
            case Scan():
                self._nests.scan(node, places := [*map(self._allocate, node.types)])
                return places
        if not isinstance(node, INLINED):
            raise RefusalError(f"it holds a {node.name}")
        value = node.output()
        if is_scalar(value):
            return [self._nests.scalar(value)]
        return [self._place_of(value) or self._store(value, self._wishes.get(value))]

    def _allocate(self, type_: TensorType) -> Place:
        place = self._code.allocate(type_.dtype, type_.shape)
        self.owned.add(place.buffer)
        return place

    def _table(self, node: Constant) -> Place:
        if node.array.size > _TABLE_ELEMENTS:
            raise RefusalError(f"it holds a constant of {node.array.size} elements")
        place = self._allocate(node.type)
        for at in np.ndindex(node.array.shape):
            self._code.builder.store(place.at(at), Literal(node.array[at].item(), node.type.dtype))
        return place

    def _store(self, value: Value, wish: Home | None = None) -> Place:
        """A place with the value, which nothing else shares."""
        if not (
            isinstance(wish, Place)
            and wish.buffer in self.owned
            and wish.buffer not in self._readers()
            and self._nests.is_safe_in_place(value, wish)
        ):
            wish = self._allocate(value.type)
        self._nests.store(value, wish)
        return wish

    def _place_of(self, value: Value) -> Place | None:
        """The memory that already holds a value, perhaps under another shape."""
        if isinstance(home := self._nests.homes.get(value), Place):
            return home
        if isinstance(view := value.node, View) and home is None and view.is_reshape:
            source = self._place_of(view.source)
            if source and source.shape == view.source.shape:
                return Place(source.buffer, value.shape)
        return None

    def _readers(self) -> dict[Buffer, list[Node | None]]:
        """For each buffer that is still needed, the nodes that read it. None is the graph's end."""
        found = collections.defaultdict[Buffer, list[Node | None]](list)
        homes, seen = self._nests.homes, set[Node]()
        reads: list[tuple[Node | None, Value]] = [(None, value) for value in self._outputs]
        reads += [(n, v) for n in self._remaining if n.output() not in homes for v in n.inputs]
        while reads:
            reader, value = reads.pop()
            if isinstance(home := homes.get(value), Place):
                found[home.buffer].append(reader)
            elif home is None and value.node not in self._steps and value.node not in seen:
                seen.add(value.node)
                reads += [(value.node, operand) for operand in value.node.inputs]
        return found

    def _free(self, place: Place | None) -> bool:
        """Whether the current step may overwrite a place.

        If only parts of it are needed later, as when two rows trade places, those are saved first.
        """
        if place is None or place.buffer not in self.owned:
            return False
        parts = []
        for node in dict.fromkeys(self._readers().get(place.buffer, ())):
            if not isinstance(node, View) or node.is_reshape or node.broadcast_axes:
                return False
            parts.append(node.output())
        for part in parts:
            if part.type.size == 0:
                self._nests.settle(part, Literal(0, part.dtype))
            else:
                home = self._nests.scalar(part) if is_scalar(part) else self._store(part)
                self._nests.settle(part, home)
        return True

    def _overwrite(self, node: Update | Scatter) -> Place:
        nests, target = self._nests, self._place_of(node.base)
        if target is None or not self._free(target):
            target = self._store(node.base)
        if isinstance(node, Update):
            if not nests.is_safe_in_place(node.value, target, node):
                nests.settle(node.value, self._store(node.value))
            nests.store(node.value, target, node)
            return target
        for operand in (node.indices, node.updates):
            at = tuple(Var(extent) + 0 for extent in operand.shape)
            if any(read.buffer is target.buffer for read in nests.reads([operand], at)):
                nests.settle(operand, self._store(operand))
        nests.scatter(node, target)
        return target

    def _control(self, node: Control) -> Sequence[Home]:
        code, homes = self._code, [self._nests.homes[value] for value in node.arguments]
        for value in overwritten(node):
            self._free(self._place_of(value))
        spare = self.owned - self._readers().keys()
        wishes = [self._wishes.get(value) for value in node.outputs]
        match node:
            case BindSize():
                (count,) = homes
                assert isinstance(count, Expr)
                code.stop_unless(count >= 0, node.failure)
                code.numbers[node.size] = count, UNBOUNDED
                return [Literal(False, DType.BOOL)]
            case Stage():
                code.require(node.requirements)
                body = Body(code, node.body, homes, spare, wishes)
                results = body.write()
                self.owned |= body.owned
                return results
            case Cond():
                return self._cond(node, homes, spare, wishes)
            case Loop():
                return self._loop(node, homes, spare)
        raise RefusalError(f"it holds a {node.name}")

    def _loop(self, node: Loop, homes: Sequence[Home], spare: set[Buffer]) -> list[Home]:
        if node.binds:
            raise RefusalError("a value that an inner loop carries changes its shape")
        count, state = len(node.types), list[Home]()
        spare = spare - {home.buffer for home in homes[count:] if isinstance(home, Place)}
        for value, home in zip(node.operands[:count], homes, strict=False):
            if isinstance(home, Expr):
                state.append(self._code.variable(home))
            elif home.buffer in spare:
                spare.remove(home.buffer)
                state.append(home)
            else:
                state.append(self._store(value))
        write_loop(self._code, node, state, homes[count:])
        return state

    def _cond(
        self, node: Cond, homes: Sequence[Home], spare: set[Buffer], wishes: Sequence[Home | None]
    ) -> list[Home]:
        """An array stays where the first branch leaves it, and the second brings its own there."""
        if node.binds:
            raise RefusalError("the results of its branches differ in shape")
        code, merged = self._code, list[Home]()
        for value in node.outputs:
            zero = Literal(0, value.dtype)
            merged.append(code.variable(zero) if is_scalar(value) else self._allocate(value.type))
        with code.block() as then:
            body = Body(code, node.then, homes, spare, wishes)
            results = body.write()
            for k, (home, fresh) in enumerate(zip(results, merged, strict=True)):
                if not (isinstance(home, Place) and isinstance(fresh, Place)):
                    continue
                # A requirement of this branch alone may have given it less room.
                if home.shape == fresh.shape and home.buffer in body.owned:
                    body.owned.remove(home.buffer)
                    self.owned.add(home.buffer)
                    merged[k] = home
            move(code, node.types, results, merged)
        with code.block() as otherwise:
            spare = spare | {home.buffer for home in merged if isinstance(home, Place)}
            move(code, node.types, Body(code, node.otherwise, homes, spare, merged).write(), merged)
        flag = self._nests.homes[node.condition]
        assert isinstance(flag, Expr)
        code.builder.emit(If(flag, tuple(then), tuple(otherwise)))
        return merged
