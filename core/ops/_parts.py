"""Make complex values, and take them apart."""

from collections.abc import Callable

from treadle.ir import Complex, Op, Value
from treadle.ops._complex._planes import split
from treadle.ops._elementwise import cast, constant, elementwise
from treadle.ops._views import broadcast_shapes, broadcast_to


def complex(real: Value, imag: Value) -> Value:
    """`real + imag * 1j`, for floats of one dtype that broadcast. 16-bit ones give complex64."""
    shape = broadcast_shapes(real.shape, imag.shape)
    parts = (broadcast_to(cast(part, part.dtype.accumulator), shape) for part in (real, imag))
    return Complex(*parts).output()


def real(source: Value) -> Value:
    """The real part. It takes any dtype."""
    return split(source)[0] if source.dtype.kind == "c" else source


def imag(source: Value) -> Value:
    """The imaginary part, which is zero for a dtype that is not complex."""
    if source.dtype.kind == "c":
        return split(source)[1]
    return broadcast_to(constant(0, source.dtype), source.shape)


def conjugate(source: Value) -> Value:
    """The complex conjugate. It takes any dtype."""
    if source.dtype.kind != "c":
        return source
    return complex(real(source), elementwise(Op.NEG, imag(source)))


def on_parts(function: Callable[..., Value], *operands: Value) -> Value:
    """`function` of the operands' real parts, and again of any imaginary parts."""
    if operands[0].dtype.kind != "c":
        return function(*operands)
    return complex(function(*map(real, operands)), function(*map(imag, operands)))
