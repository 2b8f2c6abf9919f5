"""Spell expressions, one operation to a line, on whole vectors where the dialect can."""

from collections.abc import Callable, Sequence

import attrs

from treadle.ir import Apply, DType, Expr, Literal, NameSupply, Op, Temp, apply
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
from treadle.plugins.cfamily._named import Named, Variables
from treadle.plugins.cfamily._scalars import OPERATORS, scalar_op

_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE)
_NOT_CONVERTED = (DType.INT8, DType.INT16, *UNSIGNED.values())  # directly from a float


class Values(Variables):
    """The operations on values.

    A line holds one operation, so no compiler contracts a multiply and an add on its own.
    """

    def __init__(self, dialect: Dialect, names: NameSupply) -> None:
        super().__init__(dialect, names)
        self._functions: dict[str, str] = {}

    def apply(self, op: Op, args: Sequence[Named], dtype: DType) -> Named:
        lanes, source = max(arg.lanes for arg in args), args[-1].dtype
        on_vectors = lanes > 1 and self.dialect.vector_arithmetic
        if on_vectors and source is DType.BOOL:
            return self._on_flags(op, args, dtype)
        if is_half(source) or is_half(dtype):
            return self._on_halves(op, args, dtype)
        if on_vectors and op is Op.CAST and source.kind in "iu" and dtype.kind in "iu":
            return self.resize(args[0], dtype)
        if op is Op.CAST and source.kind == "f" and dtype in _NOT_CONVERTED:
            return self._formula(lambda x: through_signed(x, dtype), *args)
        if on_vectors and op is Op.SELECT:
            args = [self.flags(self.widen(self.mask(args[0], dtype.itemsize), lanes)), *args[1:]]
        if self.is_too_wide(source, lanes) or self.is_too_wide(dtype, lanes):
            low, high = zip(*map(self.split, args), strict=True)
            return self.join(self.apply(op, low, dtype), self.apply(op, high, dtype))
        if op is Op.CAST and source.kind == "f" and dtype.kind == "i":
            args = [self._formula(lambda x: fitted(x, dtype), *args)]
        has_formula = op in FORMULAS and (op, dtype.kind) != (Op.ABS, "f")
        if op is Op.SCALE or (has_formula and on_vectors):
            own = self.dialect.instruction(op, dtype, lanes) if on_vectors else ""
            if not own:
                return self._formula(FORMULAS[op], *args)
            named = {name: self.widen(arg, lanes) for name, arg in zip("ab", args, strict=False)}
            name = f"{op.text}_{short_name(dtype, lanes)}"
            return self._call(name, own, FORMULAS[op], named, dtype)
        if on_vectors and (whole := self._on_vectors(op, args, dtype, lanes)):
            return whole
        each = ([self.lane(arg, number) for arg in args] for number in range(lanes))
        result = self.assemble([scalar_op(self.dialect, op, a, source, dtype) for a in each], dtype)
        is_either = op is Op.OR and dtype is DType.BOOL and lanes == 1
        return attrs.evolve(result, implied_by=args[0].text) if is_either else result

    def _on_flags(self, op: Op, args: Sequence[Named], dtype: DType) -> Named:
        """An operation on booleans, some of them vectors, in the narrowest of their masks."""
        if op is Op.CAST and dtype is not DType.BOOL:
            one, zero = self.literal(1, dtype), self.literal(0, dtype)
            return self.apply(Op.SELECT, [*args, one, zero], dtype)
        size = min(self.own_mask(arg).dtype.itemsize for arg in args if arg.lanes > 1)
        masks = [self.mask(arg, size) for arg in args]
        if op is Op.SELECT:
            return self.flags(self._formula(lambda m, a, b: (m & a) | (~m & b), *masks))
        result = self.apply(op, masks, DType.BOOL if op in _COMPARISONS else SIGNED[size])
        return result if op in _COMPARISONS else self.flags(result)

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
            return self.shuffle(value.declared_as(DType.UINT16), distance).declared_as(dtype)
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
        bits = DType.UINT16
        if op in (Op.BITCAST, Op.SELECT, Op.NEG, Op.ABS):  # these keep every bit of a NaN
            words = [a.declared_as(bits) if is_half(a.dtype) else a for a in args]
            if op in (Op.NEG, Op.ABS):
                op, mask = (Op.XOR, 0x8000) if op is Op.NEG else (Op.AND, 0x7FFF)
                words.append(self.literal(mask, bits))
            result = self.apply(Op.CAST if op is Op.BITCAST else op, words, held_dtype(dtype))
            return result.declared_as(dtype)
        wide = [self._single(arg) if is_half(arg.dtype) else arg for arg in args]
        if not is_half(dtype):
            return self.apply(op, wide, dtype)
        if op is Op.CAST:
            single = self._formula(rounded_to_odd, wide[0])
        else:
            single = self.apply(op, wide, DType.FLOAT32)
        result = self._converted(single, dtype, bits).declared_as(dtype)
        return attrs.evolve(result, single=single) if op in (Op.MIN, Op.MAX) else result

    def _single(self, half: Named) -> Named:
        if half.constant is not None:
            return self.literal(half.constant, DType.FLOAT32)
        bits = half.declared_as(DType.UINT16)
        return half.single or self._converted(bits, half.dtype, DType.FLOAT32)

    def _converted(self, value: Named, half: DType, dtype: DType) -> Named:
        """From the bits of a 16-bit float to float32 or back, by a support function."""
        lanes, widens = value.lanes, dtype is DType.FLOAT32
        direction, formula = ("from", widened) if widens else ("to", narrowed)
        if self.is_too_wide(DType.FLOAT32, lanes):
            if half is DType.BFLOAT16:  # in line, so that the halves are packed together
                return self._formula(lambda x: formula(x, half), value)
            return self.join(*(self._converted(part, half, dtype) for part in self.split(value)))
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

    def _on_vectors(self, op: Op, args: Sequence[Named], dtype: DType, lanes: int) -> Named | None:
        """The operation on whole vectors, or None if it has to go lane by lane."""
        source = args[-1].dtype
        if op is Op.CAST and dtype is DType.BOOL:
            return self.apply(Op.NE, [*args, self.literal(0, source)], dtype)
        if op is Op.CAST and source.itemsize < 4:
            return self._formula(lambda x: x.cast(DType.INT32).cast(dtype), *args)
        if op in (Op.SHL, Op.SHR):
            return self._shifted(op, args[0], args[1], lanes)
        text = self._vector_text(op, [self.widen(arg, lanes) for arg in args], dtype, lanes)
        if text and op in _COMPARISONS:
            mask = SIGNED[source.itemsize]
            return self.flags(self.bind(self.dialect.reinterpret(text, mask, lanes), mask, lanes))
        return self.bind(text, dtype, lanes) if text else None

    def _shifted(self, op: Op, value: Named, count: Named, lanes: int) -> Named:
        """C leaves a count out of range undefined. Here it shifts all the bits out."""
        dtype, dialect = value.dtype, self.dialect
        width, unsigned = 8 * dtype.itemsize, UNSIGNED[dtype.itemsize]
        if count.lanes > 1 and width < 32:  # few processors have a count for each narrow lane
            wide = [self.apply(Op.CAST, [arg], DType.INT32) for arg in (value, count)]
            return self.resize(self.apply(op, wide, DType.INT32), dtype)
        is_in_range = count.constant is not None and 0 <= count.constant < width
        places = str(count.constant)
        if not is_in_range:
            count = self.apply(Op.CAST, [count], unsigned)
            places = self.apply(Op.MIN, [count, self.literal(width - 1, unsigned)], unsigned).text
        text = self.widen(value, lanes).text
        if op is Op.SHL:
            text = f"({dialect.reinterpret(text, unsigned, lanes)} << {places})"
            shifted = self.bind(dialect.reinterpret(text, dtype, lanes), dtype, lanes)
        else:
            shifted = self.bind(f"{text} >> {places}", dtype, lanes)
        if is_in_range or (op is Op.SHR and dtype.kind == "i"):
            return shifted
        return self._formula(lambda x, n: apply(Op.SELECT, n < width, x, 0), shifted, count)

    def _vector_text(self, op: Op, args: list[Named], dtype: DType, lanes: int) -> str | None:
        dialect, source = self.dialect, args[-1].dtype
        a, b, unsigned = args[0], args[-1], UNSIGNED[source.itemsize]

        def bits(value: Named) -> str:
            return dialect.reinterpret(value.text, unsigned, lanes)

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
            case Op.TRUNC_DIV if (b.constant or 0) > 0:  # a compiler multiplies instead
                return f"{a.text} / {b.text}"
            case Op.NOT:
                return f"~{a.text}"
            case Op.ABS:
                keep = self.literal(2 ** (source.itemsize * 8 - 1) - 1, unsigned)
                return typed(f"{bits(a)} & {self.widen(keep, lanes).text}")
            case Op.SELECT:
                return dialect.select(self.own_mask(a).text, args[1].text, b.text, dtype, lanes)
            case Op.SQRT:
                return dialect.square_root(a.text, dtype, lanes)
            case Op.BITCAST:
                return typed(a.text)
            case Op.CAST:
                return dialect.resize(a.text, source, dtype, lanes)
        return None
