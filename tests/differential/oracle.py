"""What a program must give: NumPy's value of each element, and how far from it a result may be.

That distance, the slack, is a running error bound, so no tolerance is tuned. It is zero wherever
Treadle promises NumPy's bits. A step that may round otherwise is worked in float64, and adds the
textbook bound for its kind. Later steps carry the slack on, and magnify it as the program would.
It is infinite where any result is right, as when a sum overflows in one order and not in another.
A step whose rule cannot bound it on these operands is `UnfitError`, and is not generated.
"""

import functools
import itertools
import math
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np

from differential.program import NAME, SCOPE, Input, is_float

EITHER_ZERO = math.ulp(0.0)  # the distance from 0.0 to -0.0
ULPS = 4  # of an elementary function
LARGEST = 60_000  # elements
finfo = functools.cache(ml_dtypes.finfo)


class UnfitError(Exception):
    pass


class Known(NamedTuple):
    value: np.ndarray
    slack: np.ndarray | None = None


def need(condition):
    if not condition:
        raise UnfitError


def wide(array):
    return np.asarray(array).astype(np.float64)


def accumulator(dtype):
    return np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def unit(dtype):
    """The relative error of one rounding. In float64 the oracle's own counts too."""
    return float(finfo(dtype).eps) / (1 if dtype == np.float64 else 2)


def narrow(array, dtype):
    return np.asarray(array).astype(accumulator(dtype)).astype(dtype)


def distance(a, b):
    """Zero for the same bits or two NaNs, and infinite unless both are finite floats."""
    if not is_float(a.dtype):
        return np.where(a == b, 0, np.inf)
    a, b = wide(a), wide(b)
    gap = np.where(a == b, EITHER_ZERO * (np.signbit(a) != np.signbit(b)), abs(a - b))
    return np.where(np.isnan(gap), np.where(np.isnan(a) & np.isnan(b), 0, np.inf), gap)


def spanning(centre, others):
    return Known(centre, functools.reduce(np.maximum, (distance(x, centre) for x in others)))


def ends(centre, error, dtype):
    moves = (error > 0) & np.isfinite(centre)
    return [narrow(np.where(moves, centre + sign * error, centre), dtype) for sign in (-1, 1)]


def rounded(centre, error, dtype, *, unknown=False):
    """A float64 result that is off by at most `error` before it is rounded to `dtype`."""
    value, slack = spanning(narrow(centre, dtype), ends(centre, error, dtype))
    slack = np.maximum(slack, EITHER_ZERO * (value == 0))
    return Known(value, np.where(unknown, np.inf, slack))


class Call:
    """A step with its operands, and NumPy's own result."""

    def __init__(self, step, values):
        self.text, _, self.note = step.text.partition("  # ")
        self.scope, self.data = dict(SCOPE), {}
        for letter, number in NAME.findall(self.text):
            known = values[int(number)]
            self.scope[letter + number] = known.value
            if letter == "v":
                self.data[letter + number] = known
            need(known.slack is None or (letter == "v" and np.isfinite(known.slack).all()))
        self.is_exact = all(known.slack is None for known in self.data.values())
        self.is_write = step.rule == "write"
        need(self.is_exact or not self.is_write)
        try:
            self.code = compile(self.text, "<step>", "exec" if self.is_write else "eval")
            self.own = eval(self.code, self.scope)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnfitError from error
        if not self.is_write:
            need(isinstance(self.own, np.ndarray | np.generic) and self.own.dtype.kind != "O")
            need(self.own.ndim <= 6 and math.prod(max(n, 1) for n in self.own.shape) <= LARGEST)
            self.dtype = self.own.dtype

    def on(self, operands):
        return np.asarray(eval(self.code, self.scope | dict(zip(self.data, operands, strict=True))))

    def operands(self):
        return [known.value for known in self.data.values()]

    def corners(self):
        """Every choice of an end of each operand's range, or of a zero that lies inside it."""
        choices = []
        for value, slack in self.data.values():
            points = [value]
            if slack is not None:
                points += ends(wide(value), slack, value.dtype)
                if (spans := (slack > 0) & (abs(wide(value)) <= slack)).any():
                    points += [np.where(spans, value.dtype.type(z), value) for z in (0.0, -0.0)]
            choices.append(points)
        return itertools.product(*choices)

    def is_tame(self):
        """Whether no formula can overflow or underflow on the way."""
        sizes = [abs(wide(operand)) for operand in self.operands()]
        return not any(((size > 1e6) | ((size < 1e-9) & (size > 0))).any() for size in sizes)


def exact(call):
    need(call.is_exact)
    return Known(call.own)


def signs(call):
    """The sign of a NaN is not specified."""
    need(not any(np.isnan(operand).any() for operand in call.operands()))
    return exact(call)


def move(call):
    """It copies elements, and their slack goes with them."""
    if call.is_exact:
        return Known(call.own)
    slacks = [np.zeros(v.shape) if s is None else s for v, s in call.data.values()]
    return Known(call.own, call.on(slacks))


def monotone(call):
    """It has NumPy's bits, and is monotone in each operand on each side of zero."""
    if call.is_exact:
        return Known(call.own)
    return spanning(call.own, map(call.on, call.corners()))


def cast(call):
    """C does not say what integer a float out of range becomes."""
    (source,) = call.operands()
    if call.dtype.kind in "iu" and is_float(source.dtype):
        info = np.iinfo(call.dtype)
        need(
            all(((wide(x) > info.min - 1) & (wide(x) < info.max)).all() for (x,) in call.corners())
        )
    return monotone(call)


def extreme(call):
    """Of 0.0 and -0.0, NumPy itself picks one or the other by the length of the array."""
    value, slack = monotone(call)
    negative = (np.signbit(wide(x)) & (x == 0) for x in call.operands())
    if is_float(call.dtype) and (
        slack is not None or "-0.0" in call.text or any(map(np.any, negative))
    ):
        slack = np.maximum(0 if slack is None else slack, EITHER_ZERO * (value == 0))
    return Known(value, slack)


def elementary(call):
    """Monotone as above, and within `ULPS`."""
    if not is_float(call.dtype):
        return exact(call)
    if call.dtype == ml_dtypes.bfloat16 and call.text.rstrip(")").endswith(" 0.5"):
        need(not np.isneginf(wide(call.operands()[0])).any())  # in float64 it would be a root
    info, found = finfo(accumulator(call.dtype)), []
    for corner in call.corners():
        centre = call.on([wide(np.asarray(x).astype(call.dtype)) for x in corner])
        ulp = np.ldexp(1.0, np.maximum(np.frexp(centre)[1] - 1, info.minexp) - info.nmant)
        error = (ULPS + (call.dtype == np.float64)) * ulp * (centre != 0)
        found += [narrow(centre, call.dtype), *ends(centre, error, call.dtype)]
    return spanning(found[0], found[1:])


def wavy(call):
    """Within `ULPS`, but not monotone."""
    need(call.is_exact)
    need(is_float(call.dtype) or call.own.size)  # or NumPy overlooks a negative exponent
    return elementary(call)


def total(call, *, divides=False):
    """A sum of `n` products is off by at most `n` roundings of the sum of their sizes."""
    if not is_float(call.dtype):
        return exact(call)
    inner = accumulator(call.dtype)
    operands = [wide(np.asarray(x).astype(call.dtype)) for x in call.operands()]
    if any(x.size == 1 and not x.any() for x in operands):
        need(all(np.isfinite(x).all() for x in operands))  # BLAS skips a product with one zero
    sizes = [np.where(np.isinf(x), 0, abs(x)) for x in operands]
    centre, size = call.on(operands), call.on(sizes)
    terms = operands[0].size / max(centre.size, 1) if divides else call.on(map(np.ones_like, sizes))
    slacks = [0 if slack is None else slack for _, slack in call.data.values()]
    most = size if call.is_exact else call.on(map(np.add, sizes, slacks))
    error = (
        most - size + (terms + 2) * (unit(inner) * most + float(finfo(inner).smallest_subnormal))
    )
    if call.is_exact and not divides and all((x == np.rint(x)).all() for x in operands):
        error = np.where(size * unit(inner) < 0.5, 0, error)  # whole numbers add up exactly
    unknown = most * (terms if divides else 1) > float(finfo(inner).max) / 2
    if not call.is_exact and len(NAME.findall(call.text)) > 1:
        unknown |= np.isinf(centre)  # a factor beside the infinity may be zero
    return rounded(centre, error, call.dtype, unknown=unknown)


def product(call):
    """Each factor rounds once, unless some order of them overflows or underflows."""
    need(call.is_exact)
    if not is_float(call.dtype):
        return Known(call.own)
    x, inner = wide(*call.operands()), accumulator(call.dtype)
    sizes, centre = np.where(np.isfinite(x) & (x != 0), abs(x), 1), call.on([x])
    factors = np.log(call.on([np.full_like(x, 1.001)])) / np.log(1.001)
    unknown = call.on([np.maximum(sizes, 1)]) > float(finfo(inner).max) / 2
    unknown |= call.on([np.minimum(sizes, 1)]) < float(finfo(inner).tiny) * 2
    return rounded(centre, (factors + 1) * unit(inner) * abs(centre), call.dtype, unknown=unknown)


def formula(call):
    """The step's comment gives its bound, from the size `r` of the result, the most elements `n`
    and the greatest size `m` of any operand, and one rounding: `u` in the accumulator, and `h` in
    the narrowest type."""
    need(call.is_exact and call.is_tame())
    if not is_float(call.dtype):
        return Known(call.own)
    given = call.operands()
    keeps_integers = "trapezoid" in call.text  # it adds them, and they wrap
    centre = call.on([x if keeps_integers and not is_float(x.dtype) else wide(x) for x in given])
    dtypes = [call.dtype, *(x.dtype for x in given if is_float(x.dtype))]
    names = {
        "r": abs(centre),
        "n": max(x.size for x in given) + 4,
        "m": max(np.nanmax(abs(wide(x)), initial=0) for x in given),
        "u": max(unit(accumulator(dtype)) for dtype in dtypes),
        "h": max(map(unit, dtypes)),
        "x": wide(given[0]),
    }
    error = eval(call.note, SCOPE | names) + 8 * max(
        float(finfo(d).smallest_subnormal) for d in dtypes
    )
    return rounded(centre, error, call.dtype, unknown=~np.isfinite(error) & ~np.isnan(centre))


RULES = {
    **{rule.__name__: rule for rule in (exact, signs, move, monotone, cast, extreme)},
    **{rule.__name__: rule for rule in (elementary, wavy, total, product, formula)},
    "mean": functools.partial(total, divides=True),
    "write": exact,
}


def evaluate(line, values):
    """The next value. It is a view wherever NumPy's is, so that later writes show through it."""
    if isinstance(line, Input):
        return Known(line.array())
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        call = Call(line, values)
        value, slack = RULES[line.rule](call)
    if value is not call.own:
        if isinstance(call.own, np.generic):
            value = value[()]
        elif not any(np.may_share_memory(call.own, x) for x in call.operands()):
            call.own[...], value = value, call.own  # it keeps NumPy's layout
        else:
            return move(call)
    # An exact view of an inexact array keeps its slack, which keeps writes away from it.
    is_exact = slack is None or (line.rule != "move" and not slack.any())
    return Known(value, None if is_exact else np.asarray(slack))


class Case(NamedTuple):
    program: object
    values: dict

    @classmethod
    def of(cls, program):
        values = {}
        for k, line in program.lines.items():
            values[k] = evaluate(line, values)
        return cls(program, values)

    @np.errstate(all="ignore")
    def fault(self, k, got):
        """How `got` is wrong as value `k`, if it is."""
        value, slack = self.values[k]
        if isinstance(got, np.generic) != isinstance(value, np.generic):
            return f"v{k} is of {type(got)}, not of {type(value)}"
        got, value = np.asarray(got), np.asarray(value)
        if (got.dtype, got.shape) != (value.dtype, value.shape):
            return f"v{k} is {got.dtype}{got.shape}, not {value.dtype}{value.shape}"
        if got.tobytes() == value.tobytes():
            return None
        slack = np.zeros(value.shape) if slack is None else slack
        if not (wrong := distance(got, value) > slack).any():
            return None
        at = tuple(map(int, np.argwhere(wrong)[0]))
        return (
            f"v{k} is wrong in {wrong.sum()} of {wrong.size} elements:"
            f" at {list(at)} it is {got[at]!s}, not {value[at]!s} ± {slack[at]:.2g}"
        )
