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
    Gather,
    Graph,
    Index,
    IndexValue,
    Iota,
    Literal,
    Loop,
    Map,
    Node,
    Op,
    Reduce,
    Scan,
    Scatter,
    Size,
    Space,
    Stage,
    Store,
    Temp,
    TensorType,
    Update,
    Value,
    Var,
    View,
    maximum,
    nonnegative,
    sizes_in,
)
from treadle.ops import Fold
from treadle.pipeline import overwritten
from treadle.plugins.loops._sequential._branches import either
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._limits import UNBOUNDED, RefusalError
from treadle.plugins.loops._sequential._loops import write_loop
from treadle.plugins.loops._sequential._moves import move, read_scalar
from treadle.plugins.loops._sequential._nests import Nests
from treadle.plugins.loops._sequential._steps import INLINED, is_scalar, steps_of

_TABLE_ELEMENTS = 1024  # a constant array is written out, one statement for each element


def write_trips(
    code: Code, node: Loop, state: Sequence[Home], captured: Sequence[Home]
) -> set[int]:
    """`state` has a variable or a buffer of its own for each carried value, which stays there.

    It gives the positions of the variables that no trip changes, such as a token for checks.
    """
    owned = {home.buffer for home in state if isinstance(home, Place)}
    unchanged: set[int] = set()

    def trip() -> None:
        body = Body(code, node.body, [*state, *captured], owned, state)
        results = body.write()
        pairs = enumerate(zip(results, state, strict=True))
        unchanged.update(k for k, (new, old) in pairs if isinstance(old, Expr) and new is old)
        changes = []
        for size, (_, following) in node.changing.items():
            variable, extent = code.numbers[size]
            if not nonnegative(extent - 1 - code.highest(following)):
                raise RefusalError("a value that an inner loop carries may grow without limit")
            assert isinstance(variable, Temp)
            changes.append(Assign(variable, code.builder.let(IndexValue(code.index(following)))))
        before = code.usual_steps
        move(code, [value.type for value in node.body.outputs], results, state)
        if node is code.limits.region:
            code.limits.check_copies(code.usual_steps - before + body.copied, node)
        code.builder.emit(*changes)

    write_loop(code, node, state, trip)
    return unchanged


def _counts_flags(node: Node) -> bool:
    """Whether it is the sum of a mask, as the length of `x[mask]` is."""
    if not (isinstance(node, Reduce) and node.reducer == Fold(Op.ADD)):
        return False
    term = node.operands[0].node
    return isinstance(term, Map) and term.op is Op.CAST and term.operands[0].dtype is DType.BOOL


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
        self.copied = 0
        """The elements that go by way of a copy, which a plan would save by swapping buffers."""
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
            if _counts_flags(node) and isinstance(count := self._nests.homes[node.output()], Expr):
                self._code.ceilings[count] = self._code.highest(node.inputs[0].type.size)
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
            number = self._code.number(node.index) if isinstance(node, Iota) else None
            return [self._nests.scalar(value) if number is None else number]
        return [self._place_of(value) or self._store(value, self._wishes.get(value))]

    def _allocate(self, type_: TensorType) -> Place:
        place = self._code.allocate(type_.dtype, type_.shape)
        self.owned.add(place.buffer)
        return place

    def _table(self, node: Constant) -> Place:
        if node.array.size > _TABLE_ELEMENTS:
            raise RefusalError(f"it holds a constant of {node.array.size} elements")
        place = Place(Buffer(node.type.dtype, node.type.shape, Space.PRIVATE), node.type.shape)
        for at, element in np.ndenumerate(node.array):
            self._code.tables.append(Store(place.at(at), Literal(element.item(), node.type.dtype)))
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
            if node is None or not self._is_worth_saving(node):
                return False
            parts.append(node.output())
        for part in parts:
            if part.type.size == 0:
                self._nests.settle(part, Literal(0, part.dtype))
            else:
                home = self._nests.scalar(part) if is_scalar(part) else self._store(part)
                self._nests.settle(part, home)
        return True

    def _is_worth_saving(self, node: Node) -> bool:
        """Whether it is a part of its array, and can be computed now."""
        if isinstance(node, View):
            return not (node.is_reshape or node.broadcast_axes)
        if not isinstance(node, Gather):
            return False
        needed = self._nests.inlined([node.indices])
        return not any(other in self._steps for other in needed)

    def _overwrite(self, node: Update | Scatter) -> Place:
        nests, target = self._nests, self._place_of(node.base)
        if target is None or not self._free(target):
            target = self._store(node.base)
        if isinstance(node, Scatter):
            node = nests.as_update(node) or node
        if isinstance(node, Update):
            if not nests.is_safe_in_place(node.value, target, node):
                nests.settle(node.value, self._store(node.value))
                size, whole = node.value.type.size, node.base.type.size
                if isinstance(size, int) and nonnegative(2 * size - whole):
                    self.copied += size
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
                code.numbers[node.size] = count, code.ceilings.get(count, UNBOUNDED - 1) + 1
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
        code, count, state = self._code, len(node.types), list[Home]()
        for size, (first, _) in node.changing.items():
            length = code.variable(IndexValue(code.index(first)))
            code.numbers[size] = length, code.highest(first) + 1
        spare = spare - {home.buffer for home in homes[count:] if isinstance(home, Place)}
        for value, result, home in zip(node.operands, node.outputs, homes, strict=False):
            if isinstance(home, Place) and home.buffer in spare:
                spare.remove(home.buffer)
                state.append(home)
            elif is_scalar(result):
                assert isinstance(home, Expr)
                state.append(code.variable(home))
            else:
                state.append(self._store(value))
        unchanged = write_trips(code, node, state, homes[count:])
        return [homes[k] if k in unchanged else home for k, home in enumerate(state)]

    def _cond(
        self, node: Cond, homes: Sequence[Home], spare: set[Buffer], wishes: Sequence[Home | None]
    ) -> list[Home]:
        """An array stays where the first branch leaves it, and the second brings its own there."""
        code, merged, lengths = self._code, list[Home](), self._merged_lengths(node)
        for value in node.outputs:
            zero = Literal(0, value.dtype)
            merged.append(code.variable(zero) if is_scalar(value) else self._allocate(value.type))

        def finish(side: int, results: Sequence[Home]) -> None:
            move(code, [value.type for value in node.bodies[side].outputs], results, merged)
            for variable, pair in lengths.items():
                code.builder.emit(Assign(variable, IndexValue(code.index(pair[side]))))

        before = code.usual_steps
        with code.block() as then:
            body = Body(code, node.then, homes, spare, wishes)
            firsts = body.write()
            for k, (home, fresh) in enumerate(zip(firsts, merged, strict=True)):
                if not (isinstance(home, Place) and isinstance(fresh, Place)):
                    continue
                # A requirement of this branch alone may have given it less room.
                if home.shape == fresh.shape and home.buffer in body.owned:
                    body.owned.remove(home.buffer)
                    self.owned.add(home.buffer)
                    merged[k] = home
            finish(0, firsts)
        with code.block() as otherwise:
            spare = spare | {home.buffer for home in merged if isinstance(home, Place)}
            finish(1, seconds := Body(code, node.otherwise, homes, spare, merged).write())
        code.usual_steps = (before + code.usual_steps) // 2
        flag = self._nests.homes[node.condition]
        assert isinstance(flag, Expr)
        code.builder.emit(*either(flag, then, otherwise))
        ends = zip(firsts, seconds, merged, strict=True)
        return [a if isinstance(a, Temp) and a is b else both for a, b, both in ends]

    def _merged_lengths(self, node: Cond) -> dict[Temp, tuple[Index, Index]]:
        """A variable for each size in which the branches differ, with its value in each."""
        code, found = self._code, {}
        for outputs in zip(node.outputs, node.then.outputs, node.otherwise.outputs, strict=True):
            for size, a, b in zip(*(value.shape for value in outputs), strict=True):
                if isinstance(size, Size) and size in node.sizes and size not in code.numbers:
                    if not sizes_in(a) | sizes_in(b) <= node.needs:
                        raise RefusalError("a branch decides the length of one of its results")
                    found[variable := code.variable(Literal(0, DType.INT64))] = a, b
                    code.numbers[size] = variable, maximum(code.highest(a), code.highest(b)) + 1
        return found
