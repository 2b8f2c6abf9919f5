"""Write the loops of one op in a sequential kernel, with the ops that feed it computed inside."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs

from treadle.ir import (
    Access,
    Assign,
    Buffer,
    Expr,
    Graph,
    Index,
    IndexValue,
    KernelBuilder,
    Load,
    LoopKind,
    Permute,
    Reduce,
    Scan,
    Scatter,
    Shape,
    State,
    Update,
    Value,
    Var,
    apply,
    at_least,
    below,
    ceil_div,
    flatten,
    nonnegative,
    product,
    sizes_in,
    sizes_of,
    stride,
    substitute,
    tile_size,
    variables,
)
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.schedule import Elements, Provider

_UNROLLED = 9  # elements, as in a 3 x 3 matrix. They then stay in registers.


@attrs.frozen
class _Vectors:
    """The axis along which a nest runs in vectors."""

    axis: int | None = None
    lanes: int = 1


def _dimensions(shape: Shape) -> tuple[Index, ...]:
    return tuple(Var(extent) + 0 for extent in shape)


def _provider(home: Home) -> Provider:
    if isinstance(home, Expr):
        return lambda _: home
    if home.shape == home.buffer.shape:
        return home.buffer
    return lambda element: Load(home.at(element.indices, element.mask))


def _written(update: Update | None, at: Sequence[Index]) -> tuple[Index, ...]:
    """Where an element of the new value goes. With no update, it keeps its indices."""
    if update is None:
        return tuple(at)
    values = dict(zip(update.axes, at, strict=True))
    return tuple(substitute(index, values) for index in update.indices)


class Nests:
    """The loops for the ops of one graph. A value that has no home is computed where it is read."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self.homes: dict[Value, Home] = {}
        self._providers: dict[Value, Provider] = {}

    def settle(self, value: Value, home: Home) -> None:
        self.homes[value], self._providers[value] = home, _provider(home)

    def _bind_sizes(self, values: Sequence[Value]) -> None:
        """Bind, before any loop opens, the sizes that computing these values takes."""
        inlined = Graph(tuple(self.homes), tuple(values)).nodes
        extents = (extent for value in values for extent in value.shape)
        self._code.bind(set().union(*map(sizes_of, inlined), *map(sizes_in, extents)))

    def _get(self, values: Sequence[Value], at: Sequence[Index]) -> State:
        elements = Elements(self._code.builder, self._providers, sizes=self._code.sizes)
        return tuple(elements.get(value, tuple(at)) for value in values)

    def reads(self, values: Sequence[Value], at: tuple[Index, ...]) -> list[Access]:
        """What computing one element of each value reads, in the sizes of the graph."""
        elements = Elements(KernelBuilder(), self._providers)
        for value in values:
            elements.get(value, at)
        homes = ((self.homes.get(element.value), element.indices) for element in elements.known)
        return [home.at(indices) for home, indices in homes if isinstance(home, Place)]

    def is_safe_in_place(self, value: Value, target: Place, update: Update | None = None) -> bool:
        """Whether each iteration reads only its own element of the target, or unwritten ones."""
        at = _dimensions(value.shape)
        own, other = (target.at(_written(update, i)) for i in (at, _dimensions(value.shape)))
        for read in self.reads([value], at):
            if read.buffer is not target.buffer:
                continue
            # Indices that no iteration moves are equal or apart. Either is safe: `a[i] -= a[k]`.
            pairs = zip(read.indices, own.indices, strict=True)
            is_aligned = all(a == b or not (variables(a) or variables(b)) for a, b in pairs)
            gaps = (a - b for a, b in zip(read.indices, other.indices, strict=True))
            if not (is_aligned or any(nonnegative(g - 1) or nonnegative(-g - 1) for g in gaps)):
                return False
        return True

    def _vectors(
        self, values: Sequence[Value], at: tuple[Index, ...], writes: Sequence[Access] = ()
    ) -> _Vectors:
        """The axis on which most accesses are contiguous, if there is one."""
        code, size = self._code, values[0].type.size
        if code.limits.on_gpu or (isinstance(size, int) and size <= _UNROLLED):
            return _Vectors()
        offsets = [access.offset for access in (*self.reads(values, at), *writes)]
        scores = []
        for axis, var in enumerate(at):
            if isinstance(var, Var):
                strides = [stride(offset, var) for offset in offsets]
                jumps = sum(step not in (0, 1) for step in strides)
                if 1 in strides or not jumps:
                    scores.append((-jumps, axis))
        if not scores:
            return _Vectors()
        _, axis = max(scores)
        lanes = min(code.traits.lanes(value.dtype) for value in values)
        return _Vectors(axis, tile_size(code.highest(values[0].shape[axis]), lanes))

    @contextlib.contextmanager
    def _loops(
        self, shape: Shape, axes: Sequence[int], vectors: _Vectors, at: list[Index]
    ) -> Iterator[Index]:
        """Open loops over these axes, the vectors' last, and put their indices in `at`.

        It gives the lane, which is 0 if none of the axes runs in vectors.
        """
        code, builder, size = self._code, self._code.builder, product(shape)
        kind = LoopKind.UNROLL if isinstance(size, int) and size <= _UNROLLED else LoopKind.SERIAL
        lane: Index = 0
        with contextlib.ExitStack() as stack:
            for axis in axes:
                if axis != vectors.axis:
                    at[axis] = stack.enter_context(code.loop(shape[axis], kind))
            if vectors.axis is not None and vectors.axis in axes:
                extent, lanes = shape[vectors.axis], vectors.lanes
                vector = stack.enter_context(code.loop(ceil_div(extent, lanes)))
                lane = stack.enter_context(builder.loop(lanes, LoopKind.VECTOR))
                at[vectors.axis] = vector * lanes + lane
                stack.enter_context(builder.when(below(at[vectors.axis], code.index(extent))))
            yield lane

    def scalar(self, value: Value) -> Expr:
        self._bind_sizes([value])
        self._code.count(value.node.name, ())
        return self._get([value], [0] * len(value.shape))[0]

    def store(self, value: Value, target: Place, update: Update | None = None) -> None:
        """Write a value to the start of the target, or to the part that an update names."""
        self._code.count(update.name if update else "elementwise op", value.shape)
        self.store_any_size(value, target, update)

    def store_any_size(self, value: Value, target: Place, update: Update | None = None) -> None:
        code, shape, probe = self._code, value.shape, _dimensions(value.shape)
        self._bind_sizes([value])
        code.bind(sizes_of(update) if update else ())
        vectors = self._vectors([value], probe, [target.at(_written(update, probe))])
        at = list(probe)
        with self._loops(shape, range(len(shape)), vectors, at):
            indices = [code.index(index) for index in _written(update, at)]
            code.builder.store(target.at(indices), self._get([value], at)[0])

    def scatter(self, node: Scatter, target: Place) -> None:
        code, builder, shape = self._code, self._code.builder, node.updates.shape
        code.count(node.name, shape)
        self._bind_sizes([node.indices, node.updates])
        rank, at = len(node.indices.shape), list(_dimensions(shape))
        vectors = self._vectors([node.updates], tuple(at))
        if vectors.axis is not None and vectors.axis < rank:
            vectors = _Vectors()
        extent = code.index(node.base.shape[node.axis])
        with self._loops(shape, range(rank), vectors, at):
            place = builder.index(self._get([node.indices], at[:rank])[0], extent, (), node.failure)
            # A bad index binds zero, which an empty base does not have either.
            with (
                builder.when(at_least(extent, 1)),
                self._loops(shape, range(rank, len(shape)), vectors, at),
            ):
                access = target.at([*at[: node.axis], place, *at[node.axis + 1 :]])
                (new,) = self._get([node.updates], at)
                builder.store(access, apply(node.op, builder.load(access), new) if node.op else new)

    def reduce(self, node: Reduce, targets: Sequence[Place]) -> None:
        """Each lane has a state: of a result of its own, or of its share of one result."""
        code, builder, shape = self._code, self._code.builder, node.operands[0].shape
        code.count("reduction", shape, is_product=node.types[0].size != 1)
        self._bind_sizes(node.operands)
        at = list(_dimensions(shape))
        vectors = self._vectors(node.operands, tuple(at))
        kept = [axis for axis in range(len(shape)) if axis not in node.axes]
        states = [builder.private(part.dtype, [vectors.lanes], "state") for part in node.identity]
        shares = vectors.lanes if vectors.axis in node.axes else 1
        with self._loops(shape, kept, vectors, at) as result_lane:
            with builder.loop(shares, LoopKind.VECTOR) as share:
                self._save(states, result_lane + share, node.identity)
            with self._loops(shape, node.axes, vectors, at) as share:
                reduced = tuple(code.index(shape[axis]) for axis in node.axes)
                position = IndexValue(flatten(tuple(at[axis] for axis in node.axes), reduced))
                incoming = node.reducer.lift(self._get(node.operands, at), position)
                state = tuple(builder.load(buffer[result_lane + share]) for buffer in states)
                self._save(states, result_lane + share, node.reducer.combine(state, incoming))
            if shares > 1:
                state = self._combine_lanes(node, states, shares)
            else:
                state = tuple(builder.load(buffer[result_lane]) for buffer in states)
            for target, result in zip(targets, node.reducer.finish(state), strict=True):
                builder.store(target.at([at[axis] for axis in kept]), result)

    def _save(self, states: Sequence[Buffer], lane: Index, state: State) -> None:
        for buffer, part in zip(states, state, strict=True):
            self._code.builder.store(buffer[lane], part)

    def _combine_lanes(self, node: Reduce, states: Sequence[Buffer], lanes: int) -> State:
        builder, lane = self._code.builder, Var(lanes)
        state = tuple(builder.load(Access(buffer, (lane,), (), lane)) for buffer in states)
        while (lanes := lanes // 2) > 0:
            low, high = (
                tuple(builder.let(Permute(part, tuple(range(k, k + lanes)))) for part in state)
                for k in (0, lanes)
            )
            state = tuple(map(builder.let, node.reducer.combine(low, high)))
        return state

    def scan(self, node: Scan, targets: Sequence[Place]) -> None:
        code, builder, shape = self._code, self._code.builder, node.operands[0].shape
        code.count(node.name, shape)
        self._bind_sizes(node.operands)
        at = list(_dimensions(shape))
        with self._loops(shape, [k for k in range(len(shape)) if k != node.axis], _Vectors(), at):
            state = tuple(map(code.variable, node.identity))
            with self._loops(shape, [node.axis], _Vectors(), at):
                incoming = node.reducer.lift(
                    self._get(node.operands, at), IndexValue(at[node.axis])
                )
                following = [*map(code.variable, node.reducer.combine(state, incoming))]
                builder.emit(*map(Assign, state, following))
                for target, result in zip(targets, node.reducer.finish(state), strict=True):
                    builder.store(target.at(at), result)
