"""A stable sort that is one program for any length, and takes linear work."""

from treadle._errors import UnsupportedError
from treadle.ir import DType, Index, Op, Value
from treadle.ops._arithmetic import add, bitwise_and, bitwise_or, equal, isnan, subtract, where
from treadle.ops._control import loop
from treadle.ops._elementwise import arange, bitcast, cast, elementwise, widen
from treadle.ops._indexing import put_along_axis
from treadle.ops._reducing._reducers import Fold
from treadle.ops._reducing._reductions import reduce, scan
from treadle.ops._views import broadcast_to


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


def radix_order(keys: Value) -> Value:
    """A stable argsort of unsigned integers along the last axis.

    From the lowest bit up, each trip moves the keys that have the bit behind those that lack it.
    A bit that all keys share takes no trip.
    """
    positions = broadcast_to(arange(keys.shape[-1]), keys.shape)
    in_some, in_all = (reduce(Fold(op), keys, range(len(keys.shape))) for op in (Op.OR, Op.AND))
    varying = bitwise_and(in_some, elementwise(Op.NOT, in_all))

    def partition(_: Index, __: Value, bits: Value, keys: Value, order: Value) -> list[Value]:
        higher_bits = bitwise_and(bits, subtract(bits, 1))
        stays = equal(bitwise_and(keys, subtract(bits, higher_bits)), 0)
        ones = cast(stays, DType.INT64)
        so_far = scan(Fold(Op.ADD), ones, -1)
        behind = add(reduce(Fold(Op.ADD), ones, [-1], keepdims=True), subtract(positions, so_far))
        places = where(stays, subtract(so_far, 1), behind)
        moved = [put_along_axis(part, places, part, -1) for part in (keys, order)]
        return [elementwise(Op.NE, higher_bits, 0), higher_bits, *moved]

    initial = [elementwise(Op.NE, varying, 0), varying, keys, positions]
    return loop(partition, initial, tested=True)[-1]
