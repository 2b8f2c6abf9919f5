"""Spell expressions, one operation to a line, on whole vectors where the dialect can."""

from collections.abc import Callable, Sequence

import attrs

from treadle.ir import Apply, DType, Expr, Literal, NameSupply, Op, Temp
from treadle.plugins.cfamily._dialect import (
    SIGNED,
    UNSIGNED,
    Dialect,
    held_dtype,
    is_half,
    short_name,
)
from treadle.plugins.cfamily._formulas import FORMULAS, fitted, through_signed
from treadle.plugins.cfamily._halves import narrowed, rounded_to_odd, widened
from treadle.plugins.cfamily._scalars import OPERATORS, literal, scalar_op

_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE)


@attrs.frozen
class Named:
    """A variable or a literal of the generated code."""

    text: str
    dtype: DType
    lanes: int = 1
    constant: float | None = None
    wide_mask: str | None = None
    """The same booleans in 64-bit lanes, as a comparison left them. It saves two conversions."""
    implied_by: str | None = None
    """For a bool scalar `a | b`, the text of `a`. If that holds, a check can skip `b`."""


def _as(dtype: DType, value: Named) -> Named:
    """The same variable as another type that is declared in the same way."""
    return Named(value.text, dtype, value.lanes)


def _has_wide_form(value: Named) -> bool:
    return value.wide_mask is not None or value.lanes == 1


def _as_lane(text: str, dtype: DType) -> str:
    """True is 1 in a scalar and -1 in a lane, so negation converts either way."""
    return f"-{text}" if dtype is DType.BOOL else text


class Values:
    """The lines of a function so far, and the operations that add to them.

    A line holds one operation, so no compiler contracts a multiply and an add on its own.
    """

    def __init__(self, dialect: Dialect, names: NameSupply) -> None:
        self.dialect, self.names = dialect, names
        self.lines: list[str] = []
        self.depth = 1
        self._functions: dict[str, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def bind(self, text: str, dtype: DType, lanes: int = 1) -> Named:
        name = self.names.fresh("v")
        self.line(f"{self.dialect.type(dtype, lanes)} {name} = {text};")
        return Named(name, dtype, lanes)

    def literal(self, value: float, dtype: DType) -> Named:
        return Named(literal(self.dialect, value, dtype), dtype, 1, value)

    def lane(self, value: Named, number: int) -> str:
        if value.lanes == 1:
            return value.text
        text = self.dialect.lane(value.text, number)
        return f"({text} != 0)" if value.dtype is DType.BOOL else text

    def assemble(self, scalars: Sequence[str], dtype: DType) -> Named:
        if len(scalars) == 1:
            return self.bind(scalars[0], dtype)
        held = held_dtype(dtype)
        lanes = [_as_lane(f"({self.dialect.scalar(held)})({text})", dtype) for text in scalars]
        return self.bind(self.dialect.assemble(held, lanes), dtype, len(lanes))

    def permute(self, value: Named, choice: Sequence[int]) -> Named:
        if value.wide_mask:
            chosen = self.permute(self._wide(value), choice)
            return self._from_wide(chosen) if len(choice) > 1 else self._cast(chosen, DType.BOOL)
        if value.dtype is DType.BOOL and min(value.lanes, len(choice)) > 1:
            return _as(DType.BOOL, self.permute(_as(DType.INT32, value), choice))
        return self.assemble([self.lane(value, number) for number in choice], value.dtype)

    def widen(self, value: Named, lanes: int) -> Named:
        if value.lanes == lanes:
            return value
        held, text = held_dtype(value.dtype), _as_lane(value.text, value.dtype)
        return Named(self.dialect.splat(held, lanes, text), value.dtype, lanes, value.constant)

    def apply(self, op: Op, args: Sequence[Named], dtype: DType) -> Named:
        lanes, source = max(arg.lanes for arg in args), args[-1].dtype
        if is_half(source) or is_half(dtype):
            return self._on_halves(op, args, dtype)
        if op is Op.CAST and source.kind == "f" and dtype.kind in "iu":
            if dtype not in SIGNED.values():
                return self._formula(lambda x: through_signed(x, dtype), *args)
            args = [self._formula(lambda x: fitted(x, dtype), *args)]
        on_vectors = lanes > 1 and self.dialect.vector_arithmetic
        if op is Op.SCALE or (op in FORMULAS and on_vectors and dtype.kind == "f"):
            own = self.dialect.instruction(op, dtype, lanes) if on_vectors else ""
            if not own:
                return self._formula(FORMULAS[op], *args)
            name = f"{op.text}_{short_name(dtype, lanes)}"
            a, b = (self.widen(arg, lanes) for arg in args)
            return self._call(name, own, FORMULAS[op], {"a": a, "b": b}, dtype)
        if op in (Op.AND, Op.OR, Op.NOT) and lanes > 1 and all(map(_has_wide_form, args)):
            return self._from_wide(self.apply(op, [self._wide(arg) for arg in args], DType.INT64))
        wide = all(d is DType.BOOL or d.itemsize >= 4 for d in (source, dtype))
        resizes = op is Op.CAST and source.kind in "biu" and dtype.kind in "iu"
        if on_vectors and (wide or resizes):
            text = self._on_vectors(op, [self.widen(arg, lanes) for arg in args], dtype, lanes)
            if text is not None and op in _COMPARISONS and source.itemsize == 8:
                return self._from_wide(self.bind(text, DType.INT64, lanes))
            if text is not None:
                return self.bind(text, dtype, lanes)
        each = ([self.lane(arg, number) for arg in args] for number in range(lanes))
        result = self.assemble([scalar_op(self.dialect, op, a, source, dtype) for a in each], dtype)
        is_either = op is Op.OR and dtype is DType.BOOL and lanes == 1
        return attrs.evolve(result, implied_by=args[0].text) if is_either else result

    def _wide(self, flags: Named) -> Named:
        return Named(flags.wide_mask or f"(-{flags.text})", DType.INT64, flags.lanes)

    def _from_wide(self, mask: Named) -> Named:
        """Booleans in both widths. A compiler drops the one that is not used."""
        narrow = self.dialect.resize(mask.text, DType.INT64, DType.INT32, mask.lanes)
        return attrs.evolve(self.bind(narrow, DType.BOOL, mask.lanes), wide_mask=mask.text)

    def all_lanes(self, value: Named) -> Named:
        """Whether every lane is true. Compilers turn each halving into one shuffle."""
        distance = value.lanes
        while (distance := distance // 2) > 0:
            others = self.permute(value, [k ^ distance for k in range(value.lanes)])
            value = self.apply(Op.AND, [value, others], DType.BOOL)
        return self.permute(value, [0]) if value.lanes > 1 else value

    def shuffle(self, value: Named, distance: int) -> Named:
        """Any scalar goes as one or two 32-bit words."""
        dtype, word = value.dtype, DType.UINT32
        if is_half(dtype):
            return _as(dtype, self.shuffle(_as(DType.UINT16, value), distance))
        through = Op.BITCAST if dtype.itemsize >= 4 else Op.CAST
        bits = self.apply(through, [value], UNSIGNED[max(4, dtype.itemsize)]).text
        cast = f"({self.dialect.scalar(word)})"
        text = self.bind(self.dialect.shuffle(f"{cast}{bits}", distance), word).text
        if dtype.itemsize == 8:
            high = self.bind(self.dialect.shuffle(f"{cast}({bits} >> 32)", distance), word).text
            text, word = f"({self.dialect.scalar(DType.UINT64)}){high} << 32 | {text}", DType.UINT64
        return self.apply(through, [self.bind(text, word)], dtype)

    def mma(self, left: Named, right: Named, addend: Named) -> Named:
        word = f"({self.dialect.scalar(DType.UINT32)})"

        def packed(value: Named, lanes: int) -> str:
            halves = [word + self.lane(value, number) for number in range(lanes)]
            words = [f"{halves[k]} | {halves[k + 1]} << 16" for k in range(0, lanes, 2)]
            return self.assemble(words, DType.UINT32).text

        total = self.bind(self.widen(addend, 4).text, DType.FLOAT32, 4)
        self.line(f"{self.dialect.mma(left.dtype, total.text, packed(left, 8), packed(right, 4))};")
        return total

    def _on_halves(self, op: Op, args: Sequence[Named], dtype: DType) -> Named:
        bits, word = DType.UINT16, DType.UINT32
        if op in (Op.BITCAST, Op.SELECT, Op.NEG, Op.ABS):  # these keep every bit of a NaN
            words = [
                a if a.dtype is DType.BOOL else self._cast(_as(held_dtype(a.dtype), a), word)
                for a in args
            ]
            if op in (Op.NEG, Op.ABS):
                op, mask = (Op.XOR, 0x8000) if op is Op.NEG else (Op.AND, 0x7FFF)
                words.append(self.literal(mask, word))
            return _as(dtype, self._cast(self.apply(op, words, word), held_dtype(dtype)))
        wide = [self._single(arg) if is_half(arg.dtype) else arg for arg in args]
        if not is_half(dtype):
            return self.apply(op, wide, dtype)
        if op is Op.CAST:
            single = self._formula(rounded_to_odd, wide[0])
        else:
            single = self.apply(op, wide, DType.FLOAT32)
        return _as(dtype, self._converted(single, dtype, bits))

    def _cast(self, value: Named, dtype: DType) -> Named:
        return self.apply(Op.CAST, [value], dtype)

    def _single(self, half: Named) -> Named:
        if half.constant is not None:
            return self.literal(half.constant, DType.FLOAT32)
        return self._converted(_as(DType.UINT16, half), half.dtype, DType.FLOAT32)

    def _converted(self, value: Named, half: DType, dtype: DType) -> Named:
        """From the bits of a 16-bit float to float32 or back, by a support function."""
        lanes, widens = value.lanes, dtype is DType.FLOAT32
        direction, formula = ("from", widened) if widens else ("to", narrowed)
        name = f"{direction}_{half}x{lanes}"
        own = self.dialect.convert_float16(lanes, widens=widens) if half is DType.FLOAT16 else ""
        return self._call(name, own, lambda x: formula(x, half), {"x": value}, dtype)

    def _call(
        self,
        name: str,
        own: str,
        formula: Callable[..., Expr],
        args: dict[str, Named],
        dtype: DType,
    ) -> Named:
        """Call a support function, in which the formula follows the dialect's own statements."""
        dialect, lanes = self.dialect, max(arg.lanes for arg in args.values())
        if name not in self._functions:
            inner = Values(dialect, NameSupply())
            given = [Named(text, arg.dtype, lanes) for text, arg in args.items()]
            result = inner._formula(formula, *given)
            body = "\n".join([own, *inner.lines, f"  return {result.text};"])
            parameters = ", ".join(f"{dialect.type(p.dtype, lanes)} {p.text}" for p in given)
            self._functions[name] = dialect.function(
                name, dialect.type(dtype, lanes), parameters, body
            )
        texts = ", ".join(arg.text for arg in args.values())
        return self.bind(f"{self._functions[name]}({texts})", dtype, lanes)

    def _formula(self, build: Callable[..., Expr], *args: Named) -> Named:
        """Spell what `build` makes of some values, each shared part once."""
        known: dict[Expr, Named] = {Temp(arg.dtype, arg.lanes): arg for arg in args}

        def spell(expr: Expr) -> Named:
            if isinstance(expr, Literal):
                return self.literal(expr.value, expr.dtype)
            if isinstance(expr, Apply) and expr not in known:
                known[expr] = self.apply(expr.op, list(map(spell, expr.operands)), expr.dtype)
            return known[expr]

        return spell(build(*known))

    def _on_vectors(self, op: Op, args: list[Named], dtype: DType, lanes: int) -> str | None:
        dialect, source = self.dialect, args[-1].dtype
        a, b, size = args[0], args[-1], max(4, source.itemsize)

        def bits(value: Named) -> str:
            return dialect.reinterpret(value.text, UNSIGNED[size], lanes)

        def typed(text: str) -> str:
            return dialect.reinterpret(f"({text})", dtype, lanes)

        match op:
            case _ if op in _COMPARISONS:
                return f"({a.text} {OPERATORS[op]} {b.text})"
            case Op.ADD | Op.SUB | Op.MUL if source.kind == "i":
                return typed(f"{bits(a)} {OPERATORS[op]} {bits(b)}")
            case _ if op in OPERATORS:
                return f"{a.text} {OPERATORS[op]} {b.text}"
            case Op.FMA if source.kind == "f":
                return dialect.multiply_add(a.text, args[1].text, b.text, dtype, lanes)
            case Op.FMA:
                return typed(f"{bits(a)} * {bits(args[1])} + {bits(b)}")
            case Op.NEG:
                return f"-{a.text}" if source.kind == "f" else typed(f"-{bits(a)}")
            case Op.NOT:
                return f"~{a.text}"
            case Op.ABS if source.kind == "f":
                keep = self.literal(2 ** (size * 8 - 1) - 1, UNSIGNED[size])
                return typed(f"{bits(a)} & {self.widen(keep, lanes).text}")
            case Op.SHL | Op.SHR if b.constant is not None and 0 <= b.constant < size * 8:
                if op is Op.SHL:
                    return typed(f"{bits(a)} << {b.constant}")
                return f"{a.text} >> {b.constant}"
            case Op.SELECT:
                mask = a.text
                if size == 8:
                    mask = a.wide_mask or dialect.resize(mask, DType.INT32, DType.INT64, lanes)
                return dialect.select(mask, args[1].text, b.text, held_dtype(dtype), lanes)
            case Op.MIN | Op.MAX:
                take = self.apply(Op.LT, [b, a] if op is Op.MIN else [a, b], DType.BOOL)
                return self._on_vectors(Op.SELECT, [take, b, a], dtype, lanes)
            case Op.SQRT:
                return dialect.square_root(a.text, dtype, lanes)
            case Op.BITCAST:
                return typed(a.text)
            case Op.CAST if dtype is DType.BOOL:
                return self.apply(Op.NE, [a, self.literal(0, source)], dtype).text
            case Op.CAST if a.wide_mask and dtype is DType.INT64:
                return f"-{a.wide_mask}"
            case Op.CAST if source.kind in "biu" and dtype.kind in "iu":
                return dialect.resize(_as_lane(a.text, source), held_dtype(source), dtype, lanes)
            case Op.CAST:
                return dialect.convert(_as_lane(a.text, source), dtype, lanes)
        return None
