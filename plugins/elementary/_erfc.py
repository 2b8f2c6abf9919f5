"""`erfc` of float32 and float64, within 4 ulp."""

from treadle.ir import DType, Expr, Op, apply
from treadle.plugins.elementary._arithmetic import Let, leading_bits, long_polynomial, select
from treadle.plugins.elementary._exponential import exp_of_sum

# Where `t` is zero, where the result has underflowed, and half of the bits of a significand.
_SHAPES = {DType.FLOAT32: (2.0, 10.1, 12), DType.FLOAT64: (4.0, 27.3, 26)}
_FITS = {  # Chebyshev fits of (1 + 2 * a) * exp(a**2) * erfc(a) - 1, as polynomials in t
    DType.FLOAT32: (
        *(0.2769784, -0.092763916, -0.1660313, 0.16405365, -0.054205723, -0.008047966),
        *(0.008639491, 0.0012824425, -0.0012513748, -0.00037305907, 2.1667789e-05),
    ),
    DType.FLOAT64: (
        *(0.2329951186255525, -0.13962111684056286, 0.015379652102621091),
        *(0.0680970542547336, -0.10103906603637362, 0.09373283499690535),
        *(-0.0663303658110103, 0.03716751556105671, -0.016197734065502876),
        *(0.005031969765051122, -0.0007577732963739462, -0.00019925553476007838),
        *(0.0001506220523230599, -2.4403160497192634e-05, -1.1224293594679385e-05),
        *(5.718067004785881e-06, 3.006053020270926e-07, -8.356886054802244e-07),
        *(6.326381936013845e-08, 1.1597564919712835e-07, -7.796210935750394e-09),
        *(-1.3952812123042382e-08, -1.907388627007971e-09),
    ),
}


def erfc(let: Let, x: Expr) -> Expr:
    """After Shepherd and Laframboise (1981), with `a = |x|` and `t = (a - k) / (a + k)`."""
    k, end, bits = _SHAPES[x.dtype]
    a = let(apply(Op.MIN, abs(x), end))
    t = let(apply(Op.FMA, a / (a + k), 2.0, -1.0))  # this rounds least where the fit is steepest
    fit = long_polynomial(let, t, _FITS[x.dtype])
    # (1 + fit) / (1 + 2 * a), and then what the two sums and the quotient rounded away.
    inverse = let(0.5 / (a + 0.5))
    rough, high = let(leading_bits((fit + 1.0) * inverse, bits)), let(leading_bits(a, bits))
    twice = let(rough + rough)
    residue = apply(Op.FMA, twice, high - a, apply(Op.FMA, -twice, high, 1.0 - rough) + fit)
    factor = apply(Op.FMA, residue, inverse, rough)
    tail = let(exp_of_sum(let, let(-(high * high)), let((high - a) * (high + a)), let(factor)))
    return select(x < 0.0, 2.0 - tail, select(a < 2.0**-60, 1.0, tail))
