"""float64 `tanh` and `erf`, within 4 ulp.

The polynomials are near-minimax fits for the error of the result.
"""

from treadle.ir import Expr, Op, apply
from treadle.plugins.elementary._arithmetic import Let, long_polynomial, select, with_sign_of
from treadle.plugins.elementary._exponential import moderate_exp

_TANH = (  # |x| < .625
    *(-0.3333333333333289, 0.13333333333265673, -0.05396825393267827, 0.021869487604316694),
    *(-0.00886322133401533, 0.0035919916152672275, -0.0014549704802985835, 0.0005863520513595928),
    *(-0.0002286317977457893, 7.721711909400286e-05, -1.6106404271252455e-05),
)
_ERF = (  # |x| < 1
    *(0.12837916709551256, -0.37612638903183543, 0.11283791670945191, -0.026866170643266563),
    *(0.005223977607346673, -0.0008548325986131215, 0.00012055295217229487),
    *(-1.4924742741745052e-05, 1.644749469865779e-06, -1.620900522378792e-07),
    *(1.3722259577855616e-08, -7.799889078195129e-10),
)
_LOG_ERFC = (  # log(erfc(1 + t)) for t from 0 to 5
    *(-1.8496055099332496, -2.6389675142344373, -0.8431072563759471, -0.041561097707208366),
    *(0.010033822052845509, -0.001977883123740272, 0.00023724943173818492, 2.646386409482472e-05),
    *(-2.7491903719925183e-05, 1.003765371968672e-05, -2.4636816837675003e-06),
    *(4.234013599379285e-07, -4.6330984523131e-08, 2.17140416487947e-09),
    *(1.1355282672279217e-10, -1.439574744117103e-11),
)


def tanh(let: Let, x: Expr) -> Expr:
    size, square = let(apply(Op.MIN, abs(x), 20.0)), let(x * x)
    near = apply(Op.FMA, size * square, long_polynomial(let, square, _TANH), size)
    far = 1.0 - 2.0 / (moderate_exp(let, let(size + size)) + 1.0)
    return with_sign_of(x, select(size < 0.625, near, far))


def erf(let: Let, x: Expr) -> Expr:
    size = let(apply(Op.MIN, abs(x), 6.0))
    near = apply(Op.FMA, size, long_polynomial(let, let(size * size), _ERF), size)
    far = 1.0 - moderate_exp(let, long_polynomial(let, let(size - 1.0), _LOG_ERFC))
    return with_sign_of(x, select(size < 1.0, near, far))
