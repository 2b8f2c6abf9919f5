"""Write the loops of one op in a sequential kernel, with the ops that feed it computed inside."""

import functools
from collections.abc import Iterator, Sequence

from treadle.ir import (
    Access,
    Assign,
    Expr,
    Gather,
    Holds,
    Index,
    IndexValue,
    Load,
    Map,
    Node,
    Op,
    Reduce,
    Scan,
    Scatter,
    Shape,
    Size,
    State,
    Update,
    Value,
    Var,
    View,
    apply,
    at_least,
    axes_of,
    interval,
    nonnegative,
    sizes_in,
    sizes_of,
    stride,
    substitute,
    variables,
)
from treadle.plugins.loops._sequential._broadcasts import without_broadcasts
from treadle.plugins.loops._sequential._code import Code, Home, Place
from treadle.plugins.loops._sequential._indexing import IndexingBuilder
from treadle.plugins.loops._sequential._reductions import Reduction
from treadle.plugins.loops._sequential._sweeps import Sweep, Vectors
from treadle.schedule import Elements, Provider

_COPIES = 4  # partial results. An addition takes up to four cycles, and one starts in each.
_COORDINATES = 3  # of a point. A reduction takes them singly: two lanes and a tail cost more.
_FEW_OPS = 8  # with more for each element, their own time hides that of the addition
# These take so long that vectors are worth filling one lane at a time.
_SLOW = (Op.DIV, Op.SQRT, Op.EXP, Op.LOG, Op.POW, Op.SIN, Op.COS, Op.TANH)
_COMPARING = (Op.LT, Op.LE, Op.EQ, Op.NE, Op.MIN, Op.MAX)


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
        self._rows: dict[tuple[Expr, Index], Size] = {}  # by the graph's extent, for `reads`

    def settle(self, value: Value, home: Home) -> None:
        self.homes[value], self._providers[value] = home, _provider(home)

    def inlined(self, values: Sequence[Value]) -> list[Node]:
        """The nodes that are computed in order to read these values."""
        found: dict[Node, None] = {}
        pending = [(value.node, False) for value in values if value not in self.homes]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                found[node] = None
            elif node not in found:
                pending.append((node, True))
                pending += [(v.node, False) for v in node.inputs[::-1] if v not in self.homes]
        return [*found]

    def _forms(self, values: Sequence[Value]) -> Iterator[tuple[Sequence[Value], bool]]:
        """Yields in a branch for each form of the values, and says if that is the usual one."""
        code = self._code
        self._prepare(values)
        plain, mask = without_broadcasts(values, self.inlined(values))
        if not mask or code.limits.on_gpu:
            yield values, True
            return
        is_plain = code.builder.let(Holds(tuple(map(code.index, mask))))
        with code.builder.when(is_plain):
            yield plain, True
        with code.builder.when(~is_plain):
            yield values, False

    def _prepare(self, values: Sequence[Value]) -> None:
        """Before any loop opens, bind the sizes and pick the rows that these values take."""
        inlined = self.inlined(values)
        extents = (extent for value in values for extent in value.shape)
        self._code.bind(set().union(*map(sizes_of, inlined), *map(sizes_in, extents)))
        for node in inlined:
            if isinstance(node, Gather) and node.indices.type.size == 1:
                self._row(node)

    def _row(self, node: Gather | Scatter) -> Size | None:
        """The position on an axis, if all the indices are one integer."""
        indices, extent = node.indices, node.inputs[0].shape[node.axis]
        while (
            indices not in self.homes and isinstance(indices.node, View) and not indices.node.mask
        ):
            indices = indices.node.source
        if not isinstance(number := self.homes.get(indices), Expr):
            return None
        self._rows[number, extent] = self._code.check_index(number, extent, node.failure)
        return self._rows[number, extent]

    def as_update(self, node: Scatter) -> Update | None:
        """The same write, if it goes to one row. `updates` then has the role of the value."""
        count, axis = node.indices.type.size, node.axis
        if node.op or node.updates.shape[axis] != 1 or not (isinstance(count, int) and count):
            return None
        if (row := self._row(node)) is None:
            return None
        axes = axes_of(node.updates.shape)
        indices = tuple(row if k == axis else var + 0 for k, var in enumerate(axes))
        return Update(node.base, node.updates, axes, indices)

    def _get(self, values: Sequence[Value], at: Sequence[Index]) -> State:
        elements = Elements(self._code.builder, self._providers, sizes=self._code.sizes)
        return tuple(elements.get(value, tuple(at)) for value in values)

    def reads(self, values: Sequence[Value], at: tuple[Index, ...]) -> list[Access]:
        """What computing one element of each value reads, in the sizes of the graph."""
        self._prepare(values)
        elements = Elements(IndexingBuilder({}, self._rows), self._providers)
        for value in values:
            elements.get(value, at)
        homes = ((self.homes.get(element.value), element.indices) for element in elements.known)
        return [home.at(indices) for home, indices in homes if isinstance(home, Place)]

    def is_safe_in_place(self, value: Value, target: Place, update: Update | None = None) -> bool:
        """Whether each iteration reads only its own element of the target, or unwritten ones."""
        if value.type.size == 1:
            return True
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

    def _sweep(
        self,
        values: Sequence[Value],
        target: Place | None = None,
        update: Update | None = None,
        reduced: Sequence[int] = (),
        *,
        is_usual: bool = True,
    ) -> Sweep:
        """Vectors run along the axis on which most accesses are contiguous, if there is one."""
        code, shape = self._code, values[0].shape
        self._prepare(values)
        at = _dimensions(shape)
        if code.limits.on_gpu or values[0].type.size in (0, 1) or not is_usual:
            return Sweep(code, shape, Vectors(), [*at])
        inlined = self.inlined(values)
        ops = [node.op for node in inlined if isinstance(node, Map)]
        is_slow = any(op in _SLOW for op in ops)
        accesses = self.reads(values, at) + ([target.at(_written(update, at))] if target else [])
        offsets = [access.offset for access in accesses]
        # A vector that is wider than a register is compared lane by lane.
        compared = [n.inputs[0] for n in inlined if isinstance(n, Map) and n.op in _COMPARING]
        widest = min(code.traits.lanes(value.dtype) for value in (*values, *compared))
        choices = []
        for axis, var in enumerate(at):
            if not isinstance(var, Var) or self._gathers_along(values, at, var, inlined):
                continue
            strides = [stride(offset, var) for offset in offsets]
            jumps = sum(step not in (-1, 0, 1) for step in strides)
            highest = min(interval(code.highest(shape[axis]))[1], widest)
            lanes = 1 << max(int(highest).bit_length() - 1, 0)
            if shape[axis] == _COORDINATES and len(reduced) == 1:
                continue
            if lanes > 1 and (is_slow or jumps <= strides.count(1) + strides.count(-1)):
                choices.append((is_slow and lanes, -jumps, lanes, axis))
        if choices:
            _, _, lanes, axis = max(choices)
        elif reduced and shape[-1] == _COORDINATES and len(shape) - 1 not in reduced:
            return Sweep(code, shape, Vectors(len(shape) - 1, 1, _COORDINATES), [*at])
        elif reduced and code.guess(shape[reduced[-1]]) > _COPIES:
            lanes, axis = 1, reduced[-1]
        else:
            return Sweep(code, shape, Vectors(), [*at])
        is_long = code.guess(shape[axis]) >= (_COPIES * lanes if lanes > 1 else 2 * _COPIES + 1)
        copies = _COPIES if reduced and is_long and len(ops) <= _FEW_OPS and not is_slow else 1
        return Sweep(code, shape, Vectors(axis, lanes, copies), [*at])

    def _gathers_along(
        self, values: Sequence[Value], at: tuple[Index, ...], var: Var, inlined: Sequence[Node]
    ) -> bool:
        """Whether the data gives each element of an axis an index, which no vector can hold."""
        if not any(isinstance(node, Gather) and node.indices.type.size != 1 for node in inlined):
            return False
        elements = Elements(IndexingBuilder({}, self._rows), self._providers)
        for value in values:
            elements.get(value, at)
        for value, indices, _ in elements.known:
            if value not in self.homes and isinstance(node := value.node, Gather):
                picking = indices[node.axis : node.axis + len(node.indices.shape)]
                if any(var in variables(index) for index in picking):
                    return True
        return False

    def scalar(self, value: Value) -> Expr:
        self._prepare([value])
        self._code.count(value.node.name, ())
        return self._get([value], [0] * len(value.shape))[0]

    def store(self, value: Value, target: Place, update: Update | None = None) -> None:
        """Write a value to the start of the target, or to the part that an update names."""
        self._code.count_stored(update.name if update else "elementwise op", value.shape)
        self.store_any_size(value, target, update)

    def store_any_size(self, value: Value, target: Place, update: Update | None = None) -> None:
        code = self._code
        code.bind(sizes_of(update) if update else ())
        for form, is_usual in self._forms([value]):
            sweep = self._sweep(form, target, update, is_usual=is_usual)
            for _ in sweep.elements(range(len(value.shape))):
                indices = [code.index(index) for index in _written(update, sweep.at)]
                code.builder.store(target.at(indices), self._get(form, sweep.at)[0])

    def scatter(self, node: Scatter, target: Place) -> None:
        code, builder, shape = self._code, self._code.builder, node.updates.shape
        code.count(node.name, shape)
        self._prepare([node.indices])
        rank, sweep = len(node.indices.shape), self._sweep([node.updates])
        if sweep.vectors.axis is not None and sweep.vectors.axis < rank:
            sweep = Sweep(code, shape, Vectors(), sweep.at)
        extent, at = code.index(node.base.shape[node.axis]), sweep.at
        with sweep.loops(range(rank)):
            (number,) = self._get([node.indices], at[:rank])
            place = code.index(builder.index(number, extent, failure=node.failure))
            # A bad index binds zero, which an empty base does not have either.
            with builder.when(at_least(extent, 1)):
                for _ in sweep.elements(range(rank, len(shape))):
                    access = target.at([*at[: node.axis], place, *at[node.axis + 1 :]])
                    (new,) = self._get([node.updates], at)
                    new = apply(node.op, builder.load(access), new) if node.op else new
                    builder.store(access, new)

    def reduce(self, node: Reduce, targets: Sequence[Place]) -> None:
        shape = node.operands[0].shape
        self._code.count("reduction", shape, is_product=self._is_product(node))
        for form, is_usual in self._forms(node.operands):
            sweep = self._sweep(form, reduced=node.axes, is_usual=is_usual)
            Reduction(node, sweep, functools.partial(self._get, form, sweep.at), targets).write()

    def _is_product(self, node: Reduce) -> bool:
        """Whether it multiplies two arrays and reads both again and again, as `a @ b` does."""
        last = node.operands[0].node
        is_multiplied = isinstance(last, Map) and last.op is Op.MUL
        if not is_multiplied or node.operands[0] in self.homes or len(last.types[0].shape) < 3:
            return False
        at = _dimensions(node.operands[0].shape)
        moving = {var for var in at if isinstance(var, Var)}
        return (
            all(not moving <= variables(read.offset) for read in self.reads(node.operands, at))
            and len(moving) > 2
        )

    def scan(self, node: Scan, targets: Sequence[Place]) -> None:
        code, builder, shape = self._code, self._code.builder, node.operands[0].shape
        code.count(node.name, shape)
        self._prepare(node.operands)
        sweep = Sweep(code, shape, Vectors(), at := list(_dimensions(shape)))
        with sweep.loops([k for k in range(len(shape)) if k != node.axis]):
            state = tuple(map(code.variable, node.identity))
            with sweep.loops([node.axis]):
                incoming = node.reducer.lift(
                    self._get(node.operands, at), IndexValue(at[node.axis])
                )
                following = [*map(code.variable, node.reducer.combine(state, incoming))]
                builder.emit(*map(Assign, state, following))
                for target, result in zip(targets, node.reducer.finish(state), strict=True):
                    builder.store(target.at(at), result)
