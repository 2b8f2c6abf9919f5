"""Spell a kernel's parameters and statements."""

import collections
import contextlib
from collections.abc import Iterator

from treadle import IRError
from treadle.ir import (
    Apply,
    Assert,
    Assign,
    AtomicAdd,
    Barrier,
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
    Kernel,
    Let,
    Literal,
    Load,
    Mask,
    Mma,
    NameSupply,
    Op,
    Permute,
    Prefetch,
    Shuffle,
    Size,
    Space,
    Statement,
    Stop,
    StopIfFailed,
    Store,
    Temp,
    Var,
    While,
    evaluate_index,
    kernel_sizes,
    maximum,
    minimum,
    statements,
    stride,
    takes_error_word,
    unflatten,
    written_buffers,
)
from treadle.plugins.cfamily._dialect import Dialect
from treadle.plugins.cfamily._indices import Indices, index_dtype
from treadle.plugins.cfamily._memory import Memory, at_lane, mask_at_lane, stored_dtype
from treadle.plugins.cfamily._named import Named
from treadle.plugins.cfamily._polling import Steps
from treadle.plugins.cfamily._values import Values
from treadle.runtime import Source


def emit_kernel(
    kernel: Kernel, names: NameSupply, dialect: Dialect, *, sizes: tuple[Size, ...] | None = None
) -> Source:
    """The kernel in a dialect. Every identifier comes from `names`, and no label reaches it.

    A backend that has rewritten the kernel passes the `kernel_sizes` of the original.
    """
    name = names.fresh("kernel")
    emitter = _Emitter(kernel, names.scope(), dialect)
    parameters = emitter.parameters(kernel_sizes(kernel) if sizes is None else sizes)
    emitter.body()
    text = dialect.frame(kernel, name, parameters, "\n".join(emitter.values.lines))
    return Source(name, text, tuple(dialect._support))


def _tail_of(loop: For) -> tuple[Index, If] | None:
    """If the body is a branch whose second arm takes only the last trips: the first of those.

    The vectoriser leaves such a branch for the masked tail. Two loops need no test in each trip.
    """
    match loop.body:
        case (If(Holds((condition,)), _, _) as branch,):
            if isinstance(step := stride(condition, loop.var), int) and step < 0:
                first = (condition - loop.var * step) // -step + 1
                end = loop.var.extent if loop.stop is None else minimum(loop.var.extent, loop.stop)
                return maximum(minimum(first, end), 0), branch
    return None


def _shared_factors(kernel: Kernel) -> set[Expr]:
    """The vectors of floats that several multiply-adds use, and that should be loaded only once.

    From global memory, those are the ones with four uses: a second read of a few costs little, and
    for more GCC keeps them in registers by itself.
    """
    loaded: dict[Temp, Space] = {}
    uses = collections.Counter[Expr]()
    for statement in statements(kernel.body):
        match statement:
            case Let(temp, Load(access)) if access.lane:
                loaded[temp] = access.buffer.space
            case Assign(_, Apply(Op.FMA, arguments)):
                uses.update(factor for factor in arguments[:2] if isinstance(factor, Temp))
    floats = (DType.FLOAT32, DType.FLOAT64)
    return {
        temp
        for temp, space in loaded.items()
        if temp.dtype in floats and (uses[temp] > 1 if space is Space.PRIVATE else uses[temp] == 4)
    }


class _Emitter:
    def __init__(self, kernel: Kernel, names: NameSupply, dialect: Dialect) -> None:
        self.kernel, self.names, self.dialect = kernel, names, dialect
        self.values = Values(dialect, names)
        dtype = index_dtype(kernel) if dialect.narrow_indices else DType.INT64
        self.indices = Indices(dialect, dtype)
        self.written = written_buffers(kernel.body)
        self.buffers = {
            b: names.fresh("out" if b in self.written else "in") for b in kernel.parameters
        }
        self.buffers.update({b: names.fresh(b.space.value) for b in kernel.allocations})
        self.memory = Memory(self.values, self.indices, self.buffers)
        self.temps: dict[Temp, Named] = {}
        self.assigned = {s.temp for s in statements(kernel.body) if isinstance(s, Assign)}
        self.shared_factors = _shared_factors(kernel)
        self.error_word = names.fresh("error")
        self.steps = Steps()

    def parameters(self, sizes: tuple[Size, ...]) -> list[str]:
        dialect, long = self.dialect, self.dialect.scalar(DType.INT64)
        space = dialect.qualifier(Space.GLOBAL)
        result = []
        for buffer in self.kernel.parameters:
            const = "" if buffer in self.written else "const "
            pointer = f"{space}{const}{dialect.scalar(stored_dtype(buffer))}*"
            result.append(f"{pointer} {dialect.restrict} {self.buffers[buffer]}")
        if takes_error_word(self.kernel):
            result.append(f"{space}{long}* {self.error_word}")
        return result + [f"{long} {self.name(size, 'size')}" for size in sizes]

    def name(self, symbol: Index, stem: str) -> str:
        self.indices.names[symbol] = self.names.fresh(stem)
        return self.indices.names[symbol]

    def define(self, var: Index, stem: str, text: str) -> None:
        self.values.line(f"const {self.indices.type} {self.name(var, stem)} = {text};")

    def body(self) -> None:
        kernel, dialect = self.kernel, self.dialect
        for buffer in kernel.allocations:
            element, size = dialect.scalar(stored_dtype(buffer)), evaluate_index(buffer.size, {})
            name = self.buffers[buffer]
            self.values.line(dialect.array(buffer.space, element, name, max(size, 1)))
        for stem, axes, count in (
            ("group", kernel.groups, kernel.group_count),
            ("thread", kernel.threads, kernel.thread_count),
        ):
            if axes:
                flat = axes[0] if len(axes) == 1 else Var(count)
                self.define(flat, stem, dialect.group_id if stem == "group" else dialect.thread_id)
                for var, index in zip(axes, unflatten(flat, [v.extent for v in axes]), strict=True):
                    if var is not flat:
                        self.define(var, stem, self.indices.text(index))
        self.counted_block(kernel.body)

    @contextlib.contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.values.line(f"{header} {{")
        self.values.depth += 1
        yield
        self.values.depth -= 1
        self.values.line("}")

    def counted_block(self, block: Block) -> None:
        if self.dialect.polls:
            steps = self.steps.outside_long_loops(block)
            self.values.line(f"{self.dialect.count_steps(str(steps))};")
        self.block(block)

    def block(self, block: Block) -> None:
        outer = dict(self.indices.names)
        pending = collections.deque(block)
        while pending:
            statement = pending.popleft()
            if pending and self.stores_pairs(statement, pending[0]):
                pending.popleft()
                continue
            if isinstance(statement, For):
                for index in self.indices.invariants(statement):
                    self.define(index, "at", self.indices.text(index))
            self.statement(statement)
        self.indices.names = outer

    def stores_pairs(self, first: Statement, second: Statement) -> bool:
        """Spell two stores as one, if they fill adjacent pairs and the second loads nothing."""
        if not (isinstance(first, Store) and isinstance(second, Store)):
            return False
        if not isinstance(second.value, Temp | Literal):
            return False
        if call := self.memory.pair_store(first.access, second.access):
            lanes = first.access.lanes
            x, y = (self.values.widen(self.expr(s.value), lanes).text for s in (first, second))
            self.values.line(f"{call}({self.memory.pointer(first.access)}, {x}, {y});")
        return call is not None

    def statement(self, statement: Statement) -> None:
        values, indices, dialect = self.values, self.indices, self.dialect
        match statement:
            case Let(temp, value):
                named = self.expr(value)
                if temp in self.assigned or isinstance(value, Temp) or named.lanes != temp.lanes:
                    named = values.variable(named, temp.lanes)
                elif temp in self.shared_factors:
                    held = dialect.in_register(named.text, temp.dtype, temp.lanes)
                    named = named if held is None else values.bind(held, temp.dtype, temp.lanes)
                self.temps[temp] = named
            case Assign(temp, value):
                values.assign(self.temps[temp], self.expr(value))
            case Store(access, value):
                self.memory.store(access, self.expr(value))
            case AtomicAdd(access, value):
                pointer, added = self.memory.pointer(access), self.expr(value).text
                guard = f"if ({indices.condition(access.mask)}) " if access.mask else ""
                call = dialect.atomic_add(value.dtype, access.buffer.space, pointer, added)
                values.line(f"{guard}{call};")
            case Prefetch(access):
                if text := dialect.prefetch(self.memory.pointer(access)):
                    values.line(f"{text};")
            case CheckIndex():
                self.check_index(statement)
            case Assert(value, failure):
                holds = values.all_lanes(self.expr(value))
                test = f"!{holds.text}"
                if holds.implied_by:
                    test = f"{dialect.unlikely(f'!{holds.implied_by}')} && {test}"
                self.fail_if(test, values.literal(failure.code, DType.INT64).text)
            case BindIndex(var, value, failure):
                raw, extent = self.expr(value).text, indices.text(var.extent)
                with self.braces(f"if ({dialect.unlikely(f'{raw} < 0 || {raw} >= {extent}')})"):
                    self.fail_if("1", values.literal(failure.code, DType.INT64).text)
                    values.line(f"{dialect.stop};")
                self.define(var, "i", raw)
            case StopIfFailed():
                values.line(f"if ({dialect.unlikely(f'*{self.error_word}')}) {dialect.stop};")
            case Stop():
                values.line(f"{dialect.stop};")
            case While(flag, body):
                with self.braces("for (;;)"):
                    values.line(f"if (!{self.expr(flag).text}) break;")
                    self.counted_block(body)
            case For():
                self.loop(statement)
            case If(condition, body, otherwise):
                if isinstance(condition, Holds):
                    test = indices.condition(condition.mask)
                else:
                    test = self.expr(condition).text
                with self.braces(f"if ({test})"):
                    self.block(body)
                if otherwise:
                    with self.braces("else"):
                        self.block(otherwise)
            case Barrier(reasons):
                known = [(b, hazard) for b, hazard in reasons if b in self.buffers]
                why = "; ".join(f"{self.buffers[b]}: {hazard.value}" for b, hazard in known)
                values.line(f"{dialect.barrier};  // {why}" if why else f"{dialect.barrier};")
            case _:
                raise IRError(f"the emitter has no rule for {type(statement).__name__}")

    def loop(self, loop: For) -> None:
        indices, var, line = self.indices, loop.var, self.values.line
        end = indices.text(var.extent if loop.stop is None else minimum(var.extent, loop.stop))
        name = self.name(var, "i")
        start = f"for ({indices.type} {name} = 0; {name} < {end};"
        polls = self.dialect.polls and self.steps.is_long(loop)
        if polls and (strip := self.steps.strip_length(loop)):
            # It runs in strips with the counting between them, which leaves each trip as it was.
            edge, steps = self.names.fresh("edge"), self.steps.outside_long_loops(loop.body)
            with self.braces(f"{start})"):
                nearest = f"{end} - {name} > {strip} ? {name} + {strip} : {end}"
                line(f"const {indices.type} {edge} = {nearest};")
                line(f"{self.dialect.count_steps(f'({edge} - {name}) * {steps}')};")
                with self.braces(f"for (; {name} < {edge}; {name}++)"):
                    self.block(loop.body)
        elif self.dialect.polls and not polls and (found := _tail_of(loop)):
            first, branch = found
            edge = self.names.fresh("edge")
            line(f"const {indices.type} {edge} = {indices.text(first)};")
            with self.braces(f"for ({indices.type} {name} = 0; {name} < {edge}; {name}++)"):
                self.block(branch.body)
            if branch.otherwise:
                with self.braces(f"for ({indices.type} {name} = {edge}; {name} < {end}; {name}++)"):
                    self.block(branch.otherwise)
        else:
            with self.braces(f"{start} {name}++)"):
                (self.counted_block if polls else self.block)(loop.body)
        del indices.names[var]

    def fail_if(self, test: str, code: str) -> None:
        """The first failure stands, since later ones may only follow from it."""
        word = f"*{self.error_word}"
        self.values.line(f"if ({self.dialect.unlikely(test)} && !{word}) {word} = {code};")

    def check_index(self, check: CheckIndex) -> None:
        values, extent = self.values, f"({self.indices.text(check.var.extent)})"
        raw, unsigned = self.expr(check.value), self.dialect.scalar(DType.UINT64)
        place = values.bind(f"({unsigned}){raw.text}", DType.UINT64).text
        is_outside = f"{place} >= ({unsigned}){extent}"
        wanted = self.indices.condition(check.mask)
        code = f"{extent} + 1"
        if check.failure:
            code = values.literal(check.failure.code, DType.INT64).text
        # With a branch, the access need not wait for the test.
        with self.braces(f"if ({self.dialect.unlikely(is_outside)})"):
            if raw.dtype.kind == "i":
                values.line(f"if ({raw.text} < 0) {place} += {extent};")
            with self.braces(f"if ({is_outside})"):
                self.fail_if(wanted, code)
                values.line(f"{place} = 0;")
        self.define(check.var, "i", f"({self.indices.type}){place}")

    def expr(self, expr: Expr) -> Named:
        values, indices, numbers = self.values, self.indices, range(expr.lanes)
        match expr:
            case Literal(value, dtype):
                return values.literal(value, dtype)
            case Temp():
                return self.temps[expr]
            case Apply(Op.CAST, [IndexValue(index, Var() as lane)], DType.INT32) if (
                stride(index, lane) == 1
            ):
                return self.rising(at_lane(index, lane, 0), 1, DType.INT32, expr.lanes)
            case Apply(op, operands, dtype):
                return values.apply(op, [self.expr(operand) for operand in operands], dtype)
            case Load(access):
                return self.memory.load(access)
            case Permute(vector, choice):
                return values.permute(self.expr(vector), choice)
            case Shuffle(value, distance):
                return values.shuffle(self.expr(value), distance)
            case Mma(left, right, addend):
                return values.mma(self.expr(left), self.expr(right), self.expr(addend))
            case IndexValue(index, Var() as lane) if isinstance(step := stride(index, lane), int):
                return self.rising(at_lane(index, lane, 0), step, DType.INT64, expr.lanes)
            case IndexValue(index, lane):
                spell = indices.opaque if lane and stride(index, lane) is None else indices.text
                scalars = [spell(at_lane(index, lane, k)) for k in numbers]
                return values.assemble(scalars, DType.INT64)
            case Holds(mask, lane):
                if lane and mask and all(stride(condition, lane) in (-1, 1) for condition in mask):
                    return self.lane_range(mask, lane, expr.lanes)
                tests = [indices.condition(mask_at_lane(mask, lane, k)) for k in numbers]
                return values.assemble(tests, DType.BOOL)
        raise IRError(f"the emitter has no rule for {type(expr).__name__}")

    def rising(self, first: Index, step: int, dtype: DType, lanes: int) -> Named:
        start = self.values.bind(self.indices.text(first), dtype)
        steps = self.values.assemble([str(step * k) for k in range(lanes)], dtype)
        return self.values.apply(Op.ADD, [start, steps], dtype)

    def lane_range(self, mask: Mask, lane: Var, lanes: int) -> Named:
        """One vector comparison for each condition, in place of one scalar test for each lane."""
        values, result = self.values, None
        numbers = values.assemble([str(number) for number in range(lanes)], DType.INT32)
        for condition in mask:
            rising = stride(condition, lane) == 1
            edge = at_lane(condition, lane, 0) * (-1 if rising else 1)
            limit = values.bind(self.indices.text(maximum(-1, minimum(edge, lanes))), DType.INT32)
            test = values.apply(Op.LE, [limit, numbers] if rising else [numbers, limit], DType.BOOL)
            result = values.apply(Op.AND, [result, test], DType.BOOL) if result else test
        assert result is not None
        return result
