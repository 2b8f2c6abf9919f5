"""Tell a wrong result from rounding that the program magnifies, as a sum that cancels does."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from treadle import InputError, ops
from treadle.diagnosis._budget import Budget, OutOfTimeError
from treadle.diagnosis._case import Case
from treadle.diagnosis._regions import Sizes, bodies_of
from treadle.ir import (
    Array,
    Check,
    Constant,
    DType,
    Gather,
    Map,
    Node,
    Op,
    Reduce,
    Update,
    View,
    is_run_time,
)
from treadle.pipeline._compare import difference

_NEVER_ROUND = {Op.MIN, Op.MAX, Op.NEG, Op.ABS, Op.SELECT, Op.FLOOR, Op.CEIL, Op.RINT}
_EXTREMES = ops.Fold(Op.MIN), ops.Fold(Op.MAX)
# How far each run moves its floats, relative to `_STEPS`. Where a result jumps, as after `rint`, no
# margin on a small change explains it. So later runs go further, in pairs of opposite signs.
_REACHES = (*[1] * 8, *[3, -3] * 4)
_STEPS = 8  # of a float, by which an operand or a result is moved at most
_MARGIN = 4  # times the largest change in any run, by which an element may be off
_PLENTY = 64  # elements that moved, with which one run tells how far they can
_SLOWDOWN = 100  # times the reference's time, at which a run with loops counts as endless
_HOPELESS = 100  # times the largest change so far, at which more runs will not explain an error
_BY_ROUNDING = ". Rounding alone changes this output too, so the program may be the cause"


def mismatch(
    case: Case,
    actual: list[Array],
    tolerance: float,
    results: Callable[[list[Array]], list[Array]] = list,
    *,
    baseline: list[Array] | None = None,
    integers: bool = False,
) -> str | None:
    """How `actual` differs from the reference, leaving out the floats that rounding explains.

    `results` turns the graph's outputs into the arrays that `actual` stands for. A `baseline` is
    compared in place of the reference, which then only shows how far rounding can move a result.
    With `integers`, rounding may explain a changed integer or bool too.
    """
    expected = results(case.expected) if baseline is None else baseline
    how = difference(expected, actual, tolerance)
    if not how:
        return None
    if _types(actual) != _types(expected):
        may_vary = any(is_run_time(e) for value in case.graph.outputs for e in value.shape)
        runs = (results(run) for _, run in _shaken_runs(case, tolerance)) if may_vary else ()
        return how + _BY_ROUNDING if any(_types(run) != _types(expected) for run in runs) else how
    if any(map(_differ_in_finiteness, expected, actual)):
        return how  # no spread below is infinite, so the runs could not excuse it
    with np.errstate(all="ignore"):
        errors, reference = list(map(_distance, expected, actual)), results(case.expected)
        spreads, rest = [np.zeros(array.shape) for array in expected], actual
        shaken_runs = ((reach, results(run)) for reach, run in _shaken_runs(case, tolerance))
        alike = (pair for pair in shaken_runs if _types(pair[1]) == _types(reference))
        for run, (reach, shaken) in enumerate(alike, 1):
            distances = map(_distance, reference, shaken)
            changes = (np.nan_to_num(distance, posinf=0) / abs(reach) for distance in distances)
            spreads = list(map(np.maximum, spreads, changes))
            rest = [
                np.where(error <= _MARGIN * spread, want, got)
                if integers or _is_float(want)
                else got
                for want, got, error, spread in zip(expected, actual, errors, spreads, strict=True)
            ]
            if not difference(expected, rest, tolerance):
                return None
            sampled = run > 1 or sum(map(np.count_nonzero, spreads)) >= _PLENTY
            if sampled and _largest(errors) > _HOPELESS * _largest(spreads):
                break
    for want, got, spread in zip(expected, rest, spreads, strict=True):
        if difference([want], [got], tolerance):
            if spread.any() and not _is_float(want):
                how += _BY_ROUNDING
            break
    return how


def _types(arrays: Sequence[Array]) -> list[object]:
    return [(array.dtype, array.shape) for array in arrays]


def _is_float(array: Array) -> bool:
    return DType.of(array.dtype).kind == "f"


def _differ_in_finiteness(a: Array, b: Array) -> bool:
    return _is_float(a) and not np.array_equal(np.isfinite(a), np.isfinite(b))


def _distance(a: Array, b: Array) -> Array:
    return np.asarray(np.abs(a.astype(np.float64) - b.astype(np.float64)))


def _largest(arrays: list[Array]) -> float:
    return max(float(np.nanmax(array, initial=0)) for array in arrays)


def _rounds(node: Node) -> bool:
    match node:
        case View() | Gather() | Check() | Constant() | Update() | ops.Concat():
            return False
        case Map(op):
            return op not in _NEVER_ROUND
        case Reduce(reducer):
            return reducer not in _EXTREMES
    return any(type_.dtype.kind == "f" for type_ in node.types)


def _shaken_runs(case: Case, tolerance: float) -> Iterator[tuple[int, list[Array]]]:
    """The reference with its last bits moved, and how far. That fails no tame program."""
    random, has_regions = np.random.default_rng(0), any(map(bodies_of, case.graph.nodes))

    def step(node: Node, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        if has_regions:
            patience.check()
        rounds = _rounds(node)
        if rounds and not isinstance(node, Map):  # it may add its operands up in any order
            operands = [_shaken(array, salt, tolerance, reach) for array in operands]
        results = map(np.asarray, node.evaluate(operands, sizes))
        return [_shaken(array, salt, tolerance, reach) if rounds else array for array in results]

    for reach in _REACHES:
        if reach > 0:
            salt = random.integers(2**63, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        patience = Budget().at_most(1 + _SLOWDOWN * case.reference_seconds)
        try:
            yield reach, case.walk(step)
        except InputError:  # a moved float may give an index out of range
            continue
        except OutOfTimeError:  # it may also keep a loop from converging
            return


def _shaken(array: Array, salt: np.uint64, tolerance: float, reach: int) -> Array:
    """Equal numbers move alike, and short ones stay: they come of exact arithmetic. Otherwise a
    mask such as `(1 - ones) * -1e30` would seem to excuse anything."""
    if not _is_float(array):
        return array
    wide = array.astype(DType.of(array.dtype).accumulator.numpy)
    bits, info = wide.view(f"u{wide.itemsize}").astype(np.uint64), np.finfo(wide.dtype)
    noise = (bits * salt).view(np.int64) * (min(_STEPS * float(info.eps), tolerance / 100) / 2**63)
    short = bits % np.uint64(2 ** (info.nmant // 2)) == 0
    return np.where(short, array, np.asarray(wide + wide * noise * reach).astype(array.dtype))
