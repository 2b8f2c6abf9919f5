"""Run independent trips in the lanes of vectors, although each has loops and branches of its own.

A loop whose flag differs between lanes goes on while any lane wants to, and both arms of such a
branch run. A variable that is read afterwards keeps its old value in the lanes that take no part:

    while (going) { n = n + 1; ... }    becomes    while (any(on)) { n = on ? n + 1 : n; ... }

One trip of such a loop waits for the one before it, so two vectors run side by side.
"""

from collections.abc import Sequence

import attrs

from treadle.ir import (
    Access,
    Apply,
    Assert,
    Assign,
    BindIndex,
    Block,
    CheckIndex,
    DType,
    Expr,
    For,
    Holds,
    If,
    Index,
    IndexValue,
    Let,
    Literal,
    Load,
    LoopKind,
    Mask,
    Op,
    Statement,
    StopIfFailed,
    Store,
    Temp,
    Var,
    While,
    accesses,
    apply,
    below,
    ceil_div,
    expressions,
    map_statements,
    simplify_mask,
    statements,
    stride,
    substitute,
)
from treadle.plugins.loops._sequential._code import Code
from treadle.plugins.loops._sequential._divergence import Divergence
from treadle.plugins.loops._sequential._failures import any_lane, kinds_of_failure
from treadle.plugins.loops._sequential._limits import APART

_COPIES = 2
_MOST_STATEMENTS = 200
# The others would be computed one lane at a time, also in the lanes that take no part.
_VECTOR_OPS = (
    *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.NEG, Op.ABS, Op.SQRT, Op.MIN, Op.MAX),
    *(Op.EQ, Op.NE, Op.LT, Op.LE, Op.AND, Op.OR, Op.XOR, Op.NOT, Op.SHL, Op.SHR),
    *(Op.SELECT, Op.CAST, Op.BITCAST, Op.EXP, Op.LOG, Op.SIN, Op.COS, Op.TANH),
)

_Each = tuple[Expr, ...]
"""A vector for each copy."""


def in_lanes(code: Code, block: Block) -> Block:
    """The block with each loop in vectors that has inner loops and can be."""

    def replace(loop: Statement) -> Block:
        if isinstance(loop, For) and loop.var in code.counted and (found := _plan(code, loop)):
            return (found.loop(),)
        return (loop,)

    return block if code.limits.on_gpu else map_statements(block, replace)


def _plan(code: Code, loop: For) -> "_Widener | None":
    inner, counted = list(statements(loop.body)), code.counted[loop.var]
    if len(inner) > _MOST_STATEMENTS or not any(isinstance(s, For | While) for s in inner):
        return None
    declared = {s.temp for s in inner if isinstance(s, Let)}
    if any(isinstance(s, Assign) and s.temp not in declared for s in inner):
        return None
    divergence = Divergence(loop)
    # The lanes reach their checks out of order, so they must all give the same error.
    if len(kinds_of_failure(loop.body)) > 1 or not all(_can_widen(s, divergence) for s in inner):
        return None
    if not all(_is_cheap_in_a_loop(loop, s) for s in inner if isinstance(s, For | While)):
        return None
    lanes = min((code.traits.lanes(temp.dtype) for temp in divergence.temps), default=1)
    if lanes == 1 or counted.trips < lanes * _COPIES:
        return None
    if any(one.role not in APART for one in code.limits.roles(counted.node)):
        return None
    return _Widener(
        loop, divergence, Var(lanes), any(temp.dtype.itemsize == 8 for temp in divergence.temps)
    )


def _is_cheap_in_a_loop(outer: For, inner: For | While) -> bool:
    """Whether each vector that an inner loop moves is one instruction, even with a mask."""
    for access, writes in (pair for one in statements(inner.body) for pair in accesses(one)):
        step = stride(access.offset, outer.var)
        if step != 0 and (writes or step != 1 or access.buffer.dtype.kind != "f"):
            return False
    return True


def _can_widen(statement: Statement, divergence: Divergence) -> bool:
    for expr in expressions(statement):
        if expr.lanes > 1:
            return False
        if isinstance(expr, Apply) and expr.op not in _VECTOR_OPS and divergence.varies(expr):
            return False
    match statement:
        case Store(access):
            return divergence.moves(*access.indices)
        case For(_, _, kind, stop):
            return kind is LoopKind.SERIAL and not divergence.moves(stop or 0)
        case BindIndex(_, value):
            return not divergence.varies(value)
        case CheckIndex(_, value, mask):
            return not divergence.varies(value) and not divergence.moves(*mask)
    return isinstance(statement, Let | Assign | If | While | Assert | StopIfFailed)


@attrs.define
class _Widener:
    original: For
    divergence: Divergence
    lane: Var
    is_wide: bool
    """Whether some of the vectors have lanes of 64 bits."""
    _trips: list[Index] = attrs.Factory(list)
    """The original counter in each copy."""
    _present: list[Mask] = attrs.Factory(list)
    """Which lanes of each copy have a trip."""
    _temps: dict[Expr, _Each] = attrs.Factory(dict)
    _conditions: dict[Statement, _Each] = attrs.Factory(dict)
    """For each diverging loop or branch around the current statement, the lanes that it lets in."""

    def loop(self) -> For:
        old, lanes = self.original, self.lane.extent
        step = Var(ceil_div(old.var.extent, lanes * _COPIES))
        end = old.var.extent if old.stop is None else old.stop
        self._trips = [(step * _COPIES + copy) * lanes + self.lane for copy in range(_COPIES)]
        self._present = [
            simplify_mask(below(trip, end) + below(trip, old.var.extent)) for trip in self._trips
        ]
        stop = None if old.stop is None else ceil_div(old.stop, lanes * _COPIES)
        return For(step, self._block(old.body), stop=stop)

    def _block(self, block: Block) -> Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _access(self, access: Access, copy: int) -> Access:
        """A lane that takes no part may be out of range, as `a[j - 1]` is under `if j > 0`."""
        if not self.divergence.moves(*access.indices, *access.mask):
            return access
        trip = {self.original.var: self._trips[copy]}
        inside = [*access.mask]
        if self._conditions:
            for index, extent in zip(access.indices, access.buffer.shape, strict=True):
                inside += simplify_mask((index, extent - 1 - index))
        indices = tuple(substitute(index, trip) for index in access.indices)
        mask = simplify_mask((*simplify_mask(inside, trip), *self._present[copy]))
        return Access(access.buffer, indices, mask, self.lane)

    def _values(self, value: Expr) -> _Each:
        return tuple(self._widened(value, copy) for copy in range(_COPIES))

    def _widened(self, expr: Expr, copy: int) -> Expr:
        trip = {self.original.var: self._trips[copy]}
        match expr:
            case Temp() if expr in self._temps:
                return self._temps[expr][copy]
            case Apply(Op.EQ, (flag, Literal(False, DType.BOOL))):
                return ~self._widened(flag, copy)
            case Apply(op, operands, dtype):
                return Apply(op, tuple(self._widened(one, copy) for one in operands), dtype)
            case Load(access):
                return Load(self._access(access, copy))
            case IndexValue(index) if self.divergence.moves(index):
                return IndexValue(substitute(index, trip), self.lane)
            case Holds(mask) if self.divergence.moves(*mask):
                return Holds(simplify_mask(mask, trip), self.lane)
        return expr

    def _taking_part(self, constructs: Sequence[Statement], copy: int) -> Expr:
        masks = [self._conditions[one][copy] for one in constructs]
        result = masks[0]
        for mask in masks[1:]:
            result = result & mask
        return result

    def _active(self) -> _Each:
        """The lanes that would really be here."""
        present = [Holds(mask, self.lane) for mask in self._present]
        if not self._conditions:
            return tuple(present)
        around = [*self._conditions]
        return tuple(self._taking_part(around, k) & present[k] for k in range(_COPIES))

    def _declare(self, values: _Each, *, changes: bool = False) -> tuple[_Each, Block]:
        """A flag that changes is as wide as the data, which saves converting it in each trip."""
        lanes = self.lane.extent
        assert isinstance(lanes, int)
        if changes and self.is_wide and values[0].dtype is DType.BOOL:
            masks, lets = self._declare(tuple(map(_as_wide, values)))
            return tuple(mask < 0 for mask in masks), lets
        temps = tuple(Temp(value.dtype, lanes) for value in values)
        return temps, tuple(map(Let, temps, values))

    def _any(self, flags: _Each) -> tuple[Expr, Block]:
        lets: list[Statement] = []

        def let(value: Expr) -> Expr:
            lets.append(Let(temp := Temp(value.dtype, value.lanes), value))
            return temp

        return any_lane(let(apply(Op.OR, *flags)), let), tuple(lets)

    def _statement(self, statement: Statement) -> Block:
        varies = self.divergence.varies
        match statement:
            case Let(temp, value) if varies(temp):
                self._temps[temp], lets = self._declare(
                    self._values(value), changes=temp in self.divergence.assigned
                )
                return lets
            case Assign(temp, value) if varies(temp):
                blending, news = self.divergence.blending(statement), self._values(value)
                return tuple(
                    _assign(old, self._blended(blending, k, news[k], old))
                    for k, old in enumerate(self._temps[temp])
                )
            case Store(access, value):
                targets, news = (
                    [self._access(access, k) for k in range(_COPIES)],
                    self._values(value),
                )
                return tuple(
                    Store(target, self._blended([*self._conditions], k, news[k], Load(target)))
                    for k, target in enumerate(targets)
                )
            case Assert(value, failure) if varies(value):
                pairs = zip(self._values(value), self._active(), strict=True)
                return (Assert(apply(Op.AND, *(holds | ~on for holds, on in pairs)), failure),)
            case For(var, body, kind, stop):
                return (For(var, self._block(body), kind, stop),)
            case While(flag, body):
                return self._while(statement) if varies(flag) else (While(flag, self._block(body)),)
            case If(condition, body, otherwise):
                if varies(condition):
                    return self._if(statement)
                return (If(condition, self._block(body), self._block(otherwise)),)
        return (statement,)

    def _blended(self, constructs: Sequence[Statement], copy: int, new: Expr, old: Expr) -> Expr:
        if not constructs:
            return new
        on = self._taking_part(constructs, copy)
        return (
            (on & new) | (~on & old) if new.dtype is DType.BOOL else apply(Op.SELECT, on, new, old)
        )

    def _while(self, loop: While) -> Block:
        flags = self._values(loop.flag)
        on, lets = self._declare(
            tuple(a & b for a, b in zip(flags, self._active(), strict=True)), changes=True
        )
        first, before = self._any(on)
        going = Temp(DType.BOOL)
        self._conditions[loop] = on
        body = self._block(loop.body)
        del self._conditions[loop]
        narrowed = (_assign(lanes, lanes & flag) for lanes, flag in zip(on, flags, strict=True))
        again, after = self._any(on)
        trip = (*body, *narrowed, *after, Assign(going, again))
        return (*lets, *before, Let(going, first), While(going, trip))

    def _if(self, branch: If) -> Block:
        taken, result = self._declare(self._values(branch.condition))
        for arm, lanes in ((branch.body, taken), (branch.otherwise, tuple(~on for on in taken))):
            self._conditions[branch] = lanes
            block = self._block(arm)
            if not all(map(_is_harmless, arm)):  # what all lanes share must really be wanted
                is_wanted, lets = self._any(self._active())
                block = (*lets, If(is_wanted, block))
            del self._conditions[branch]
            result += block
        return result


def _as_wide(flags: Expr) -> Expr:
    return apply(Op.SELECT, flags, Literal(-1, DType.INT64), 0)


def _assign(variable: Expr, value: Expr) -> Assign:
    """`variable` is as `_declare` gives it."""
    if isinstance(variable, Apply):
        variable, value = variable.operands[0], _as_wide(value)
    assert isinstance(variable, Temp)
    return Assign(variable, value)


def _is_harmless(statement: Statement) -> bool:
    reads = any(isinstance(expr, Load) for expr in expressions(statement))
    return isinstance(statement, Let | Assign) and not reads
