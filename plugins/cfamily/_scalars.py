"""Spell literals and operations on scalars, with NumPy's results and no undefined behaviour."""

import math

import numpy as np

from treadle.ir import DType, Op
from treadle.plugins.cfamily._dialect import UNSIGNED, Dialect, is_half, short_name

OPERATORS = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"},
    **{Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^"},
}


def literal(dialect: Dialect, value: float, dtype: DType) -> str:
    if is_half(dtype):
        return literal(dialect, int(np.asarray(value, dtype.numpy).view(np.uint16)), DType.UINT16)
    if dtype.kind != "f":
        text = f"{int(value)}u" if dtype.kind == "u" else str(int(value))
        if value == -(2**63):  # C would negate a literal that is too large
            text = f"({int(value) + 1} - 1)"
        is_plain_int = dtype in (DType.BOOL, DType.INT32) and value >= 0
        return text if is_plain_int else f"({dialect.scalar(dtype)}){text}"
    number = dtype.numpy.type(value)
    if math.isfinite(value):
        if value == 0 or 1e-4 < abs(value) < 1e9:
            text = np.format_float_positional(number, trim="0")
        else:
            text = np.format_float_scientific(number)
        text += "f" if dtype is DType.FLOAT32 else ""
        return f"({text})" if text[0] == "-" else text
    bits = UNSIGNED[dtype.itemsize]
    return _bitcast(dialect, literal(dialect, int(number.view(bits.numpy)), bits), bits, dtype)


def _bitcast(dialect: Dialect, value: str, source: DType, target: DType) -> str:
    a, b = dialect.scalar(source), dialect.scalar(target)
    body = f"union {{ {a} a; {b} b; }} u; u.a = a; return u.b;"
    name = dialect.function(f"{short_name(source)}_as_{short_name(target)}", b, f"{a} a", body)
    return f"{name}({value})"


def scalar_op(dialect: Dialect, op: Op, args: list[str], source: DType, result: DType) -> str:
    """`args` are names or literals, and `source` is the dtype of the last one.

    A float that is cast to an integer must fit it.
    """
    a, b, type_ = args[0], args[-1], dialect.scalar(result)
    match op:
        case Op.SELECT:
            return f"{a} ? {args[1]} : {b}"
        case Op.CAST:
            return f"{a} != 0" if result is DType.BOOL else f"({type_}){a}"
        case Op.BITCAST:
            return _bitcast(dialect, a, source, result)
        case Op.MIN | Op.MAX:
            nan = f" || {a} != {a}" if source.kind == "f" else ""
            return f"{a} {'<=' if op is Op.MIN else '>='} {b}{nan} ? {a} : {b}"
        case Op.NOT:
            return f"!{a}" if result is DType.BOOL else f"({type_})~{a}"
        case _ if op in OPERATORS and (source.kind == "f" or op not in (Op.ADD, Op.SUB, Op.MUL)):
            return f"{a} {OPERATORS[op]} {b}"
    return (_float_op if source.kind == "f" else _integer_op)(dialect, op, args, result)


def _float_op(dialect: Dialect, op: Op, args: list[str], dtype: DType) -> str:
    if op is Op.NEG:
        return f"-{args[0]}"
    if op is Op.FMA:
        return dialect.multiply_add(args[0], args[1], args[2], dtype, 1)
    type_ = dialect.scalar(dtype)
    if op in (Op.FLOOR_DIV, Op.FLOOR_MOD):
        fmod, floor, sign = (dialect.math(name, dtype) for name in ("fmod", "floor", "copysign"))
        zero, half = literal(dialect, 0, dtype), literal(dialect, 0.5, dtype)
        body = f"{type_} m = {fmod}(a, b); int off = m != 0 && (b < 0) != (m < 0); " + (
            f"return b == 0 ? m : off ? m + b : m == 0 ? {sign}({zero}, b) : m;"
            if op is Op.FLOOR_MOD
            else f"{type_} d = (a - m) / b - off, f = {floor}(d); "
            f"return b == 0 ? a / b : d == 0 ? {sign}({zero}, a / b) : f + (d - f > {half});"
        )
        parameters = f"{type_} a, {type_} b"
        name = dialect.function(f"{op.text}_{short_name(dtype)}", type_, parameters, body)
    else:
        name = dialect.math("fabs" if op is Op.ABS else op.text, dtype)
    return f"{name}({', '.join(args)})"


def _integer_power(dialect: Dialect, dtype: DType) -> str:
    type_, wide = dialect.scalar(dtype), dialect.scalar(UNSIGNED[max(4, dtype.itemsize)])
    negative = "if (b < 0 && a != 1 && a != -1) return 0; " if dtype.kind == "i" else ""
    body = (
        f"{negative}{wide} power = 1, square = a;"
        f" for ({wide} n = b; n; n >>= 1, square *= square) power *= n & 1 ? square : 1;"
        " return power;"
    )
    return dialect.function(f"pow_{short_name(dtype)}", wide, f"{type_} a, {type_} b", body)


def _integer_op(dialect: Dialect, op: Op, args: list[str], dtype: DType) -> str:
    a, b, type_, signed = args[0], args[-1], dialect.scalar(dtype), dtype.kind == "i"
    wide = f"({dialect.scalar(UNSIGNED[max(4, dtype.itemsize)])})"  # unsigned arithmetic wraps
    negated, in_range = f"0 - {wide}{a}", f"{wide}{b} < {dtype.itemsize * 8}"
    inexact = f"({a} % {b} != 0 && ({a} < 0) != ({b} < 0))" if signed else "0"
    # Dividing the least integer by -1 would trap.
    by_minus_one = f"{b} == -1 ? ({type_})({negated}) : " if signed else ""
    match op:
        case Op.ADD | Op.SUB | Op.MUL:
            text = f"{wide}{a} {OPERATORS[op]} {wide}{b}"
        case Op.FMA:
            text = f"{wide}{a} * {wide}{args[1]} + {wide}{b}"
        case Op.NEG:
            text = negated
        case Op.ABS:
            text = f"{a} < 0 ? {negated} : {wide}{a}" if signed else a
        case Op.SHL:
            text = f"{in_range} ? {wide}{a} << {b} : 0"
        case Op.SHR:
            text = f"{in_range} ? {a} >> {b} : {f'-({a} < 0)' if signed else 0}"
        case Op.POW:
            text = f"{_integer_power(dialect, dtype)}({a}, {b})"
        case Op.TRUNC_DIV:
            text = f"{b} == 0 ? 0 : {by_minus_one}{a} / {b}"
        case Op.FLOOR_DIV:
            text = f"{b} == 0 ? 0 : {by_minus_one}{a} / {b} - {inexact}"
        case _:
            gives_zero = f"{b} == 0 || {b} == -1" if signed else f"{b} == 0"
            text = f"{gives_zero} ? 0 : {a} % {b} + ({inexact} ? {b} : 0)"
    return f"({type_})({text})"
