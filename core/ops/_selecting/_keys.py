"""Turn elements into integers that compare as the elements sort."""

from treadle._errors import UnsupportedError
from treadle.ir import DType, Op, Value
from treadle.ops._arithmetic import bitwise_or, isnan, where
from treadle.ops._elementwise import bitcast, cast, elementwise, widen


def refuse_complex(source: Value) -> None:
    if source.dtype.kind == "c":
        raise UnsupportedError(
            "complex numbers cannot be ordered here. Use their magnitudes or their real parts."
        )


def sort_keys(source: Value) -> Value:
    """Unsigned integers in the order of the elements. The two zeros are equal, and NaN is last."""
    refuse_complex(source)
    source = widen(source)
    unsigned = DType(f"uint{8 * source.dtype.itemsize}")
    sign = 1 << (8 * unsigned.itemsize - 1)
    if source.dtype.kind in "bu":
        return cast(source, unsigned)
    bits = bitcast(source, unsigned)
    if source.dtype.kind == "i":
        return elementwise(Op.XOR, bits, sign)
    keys = where(elementwise(Op.LT, source, 0), elementwise(Op.NOT, bits), bitwise_or(bits, sign))
    return where(isnan(source), 2 * sign - 1, keys)
