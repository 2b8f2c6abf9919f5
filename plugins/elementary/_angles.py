"""`atan`, `atan2`, `asin` and `acos` of float32 and float64, within 4 ulp."""

import math

from treadle.ir import DType, Expr, Literal, Op, apply
from treadle.plugins.elementary._arithmetic import (
    Let,
    bits_of,
    long_polynomial,
    select,
    with_sign_of,
)

# Chebyshev fits of (f(x) / x - 1) / x**2, as polynomials in x**2.
_ARCTANGENT = {  # |x| <= 1
    DType.FLOAT32: (
        *(-0.3333333, 0.1999974, -0.14278568, 0.110337645, -0.0865688, 0.06250169, -0.03587154),
        *(0.013507771, -0.0023869972),
    ),
    DType.FLOAT64: (
        *(-0.3333333333333333, 0.19999999999999554, -0.14285714285648404, 0.11111111107234799),
        *(-0.09090908969557403, 0.07692305354678655, -0.06666636435777692, 0.05882074956371294),
        *(-0.05261265735709454, 0.04752086773576656, -0.04308119655330471, 0.03872640214042632),
        *(-0.033750132001619734, 0.027567942297344678, -0.020238706986393514),
        *(0.012756172907694298, -0.006575683344151699, 0.002622977891906089),
        *(-0.0007518472526973822, 0.0001368724853148122, -1.1832505417555692e-05),
    ),
}
_ARCSINE = {  # |x| <= 1/2
    DType.FLOAT32: (*(0.16666666, 0.07500094, 0.044599403, 0.031100662, 0.017149238, 0.033690847),),
    DType.FLOAT64: (
        *(0.16666666666666669, 0.07499999999998433, 0.04464285714635543, 0.030381944138531247),
        *(0.02237217294214989, 0.017352392720869973, 0.013971212973552933, 0.011479177415184906),
        *(0.01032281435018578, 0.005457506718640358, 0.01740087944269402, -0.014851887071247204),
        *(0.028757851367421566,),
    ),
}


def _odd(let: Let, x: Expr, square: Expr, fits: dict[DType, tuple[float, ...]]) -> Expr:
    return let(apply(Op.FMA, x * square, long_polynomial(let, square, fits[x.dtype]), x))


def _first_quadrant(let: Let, rise: Expr, run: Expr) -> Expr:
    """The angle of a point with no negative coordinate. Two zeros or infinities give NaN."""
    steep = let(run < rise)
    ratio = let(select(steep, run, rise) / select(steep, rise, run))
    angle = _odd(let, ratio, let(ratio * ratio), _ARCTANGENT)
    return let(select(steep, math.pi / 2 - angle, angle))


def atan(let: Let, x: Expr) -> Expr:
    return with_sign_of(x, _first_quadrant(let, let(abs(x)), Literal(1, x.dtype)))


def atan2(let: Let, y: Expr, x: Expr) -> Expr:
    rise, run = let(abs(y)), let(abs(x))
    diagonal = select(apply(Op.EQ, rise, 0.0), rise, math.pi / 4)
    angle = let(select(apply(Op.EQ, rise, run), diagonal, _first_quadrant(let, rise, run)))
    points_right = apply(Op.EQ, bits_of(x), bits_of(run))  # -0.0 does not
    return with_sign_of(y, select(points_right, angle, math.pi - angle))


def _arcsine(let: Let, x: Expr) -> tuple[Expr, Expr]:
    """Whether `|x|` is below 1/2, and then its arcsine, or else half of its arccosine."""
    size = let(abs(x))
    is_small = let(size < 0.5)
    square = let(select(is_small, x * x, 0.5 - 0.5 * size))
    sine = let(select(is_small, size, apply(Op.SQRT, square)))
    return is_small, _odd(let, sine, square, _ARCSINE)


def asin(let: Let, x: Expr) -> Expr:
    is_small, angle = _arcsine(let, x)
    return with_sign_of(x, select(is_small, angle, math.pi / 2 - (angle + angle)))


def acos(let: Let, x: Expr) -> Expr:
    is_small, angle = _arcsine(let, x)
    twice = let(angle + angle)
    near_an_end = select(x < 0.0, math.pi - twice, twice)
    return select(is_small, math.pi / 2 - with_sign_of(x, angle), near_an_end)
