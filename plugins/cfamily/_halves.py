"""Conversions of the 16-bit floats, in operations that every device has.

Generated code holds a float16 or a bfloat16 as its bits. An operation widens them, works in
float32 and rounds once. With 24 bits against 11, that gives the correctly rounded result of
`+ - * /` and of a square root, and it is what NumPy does.
"""

from treadle.ir import DType, Expr, Op, apply

_SINGLE, _WORD, _BITS = DType.FLOAT32, DType.UINT32, DType.UINT16
_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL = 2.0**-14


def widened(bits: Expr, dtype: DType) -> Expr:
    """The float32 that the bits stand for."""
    word = bits.cast(_WORD)
    if dtype is DType.BFLOAT16:
        return apply(Op.SHL, word, 16).bitcast(_SINGLE)
    size = word & 0x7FFF
    moved = apply(Op.SHL, size, 13)
    normal = apply(Op.SELECT, size < 0x7C00, moved + _REBIAS, moved | _INFINITY)
    subnormal = (size.bitcast(DType.INT32).cast(_SINGLE) * 2.0**-24).bitcast(_WORD)
    sign = apply(Op.SHL, word & 0x8000, 16)
    return (apply(Op.SELECT, size < 0x400, subnormal, normal) | sign).bitcast(_SINGLE)


def narrowed(single: Expr, dtype: DType) -> Expr:
    """The bits of the value nearest to a float32, with ties to even."""
    word = single.bitcast(_WORD)
    size, top = word & 0x7FFFFFFF, apply(Op.SHR, word, 16)
    if dtype is DType.BFLOAT16:
        is_nan = apply(Op.NE, single, single)
        return apply(Op.SELECT, is_nan, top | 0x40, _shortened(word, 16)).cast(_BITS)
    magnitude = size.bitcast(_SINGLE)
    normal = apply(Op.MIN, _shortened(size - _REBIAS, 13), 0x7C00)
    # Beside 0.5, the last place of a float32 is that of a subnormal float16.
    subnormal = (magnitude + 0.5).bitcast(_WORD) & 0x7FF
    number = apply(Op.SELECT, magnitude < _LEAST_NORMAL, subnormal, normal)
    return (apply(Op.SELECT, size > _INFINITY, 0x7E00, number) | (top & 0x8000)).cast(_BITS)


def _shortened(word: Expr, places: int) -> Expr:
    odd = apply(Op.SHR, word, places) & 1
    return apply(Op.SHR, word + odd + (2 ** (places - 1) - 1), places)


def rounded_to_odd(value: Expr) -> Expr:
    """A float32 that narrows to what the value itself would.

    The nearest float32 may be a tie that the value was not. So where bits are dropped, the last
    one that is kept is set, and at least ten are kept.
    """
    single = value.cast(_SINGLE)
    if value.dtype is DType.FLOAT64:
        back, word = single.cast(DType.FLOAT64), single.bitcast(_WORD)
        truncated = word - (apply(Op.ABS, back) > apply(Op.ABS, value)).cast(_WORD)
        return (truncated | apply(Op.NE, back, value).cast(_WORD)).bitcast(_SINGLE)
    if value.dtype.kind == "f" or value.dtype.itemsize < 4:
        return single
    size, kept = apply(Op.ABS, single), value
    for places in range(14, value.dtype.itemsize * 8 - 10, 14):
        low = 2**places - 1
        odd = apply(Op.XOR, value | ((value & low) + low) | low, low)
        kept = apply(Op.SELECT, size < 2.0 ** (places + 10), kept, odd)
    return kept.cast(_SINGLE)
