"""The dependence analysis gives each carried value its role, and never claims too much."""

import itertools
import random

import pytest

from treadle import ops
from treadle.ir import DType, Graph, Input, Loop, Op, Size, TensorType, evaluate_index, minimum
from treadle.plugins.loops._dependence._carried import Role, classify, is_independent
from treadle.plugins.loops._dependence._solver import is_possible

N = Size("n")


def array(*shape, dtype=DType.FLOAT64):
    return Input(TensorType(dtype, shape)).output()


def at(a, *indices):
    return ops.view(a, [], lambda _: indices)


def put(a, value, *indices):
    return ops.update(a, value, lambda _: indices)


def analysed(step, first, trips=8):
    (result,) = ops.loop(lambda i, a: [step(i, a)], [first], trips=trips)
    assert isinstance(result.node, Loop)
    (carried,) = classify(result.node)
    assert is_independent(result.node, [carried]) == (carried.role is not Role.DEPENDENT)
    return carried


X, K = array(99), array(99, dtype=DType.INT64)


def inner(step, a, trips):
    return ops.loop(lambda j, b: [step(j, b)], [a], trips=trips)[0]


def when(flag, then, otherwise):
    return ops.cond(flag, lambda: [then()], lambda: [otherwise])[0]


def count(i, a):
    k = at(K, i)
    return ops.put_points(a, [k], ops.add(ops.take_points(a, [k]), at(X, i)))


ARRAYS = {
    "own element": (Role.DISJOINT, lambda i, a: put(a, ops.add(at(a, i), 1), i)),
    "backwards": (Role.DISJOINT, lambda i, a: put(a, at(a, 9 - i), 9 - i)),
    "odd to even": (Role.DISJOINT, lambda i, a: put(a, at(a, 2 * i + 3), 2 * i)),
    "unwritten part": (Role.DISJOINT, lambda i, a: put(a, at(a, i + 8), i)),
    "last written": (Role.DEPENDENT, lambda i, a: put(a, at(a, i + 7), i)),
    "recurrence": (Role.DEPENDENT, lambda i, a: put(a, at(a, i), i + 1)),
    "one place": (Role.DEPENDENT, lambda i, a: put(a, at(X, i), 3)),
    "wraps onto itself": (Role.DEPENDENT, lambda i, a: put(a, at(X, i), i % 7)),
    "whole": (Role.DEPENDENT, lambda i, a: put(a, ops.reduce(ops.Fold(Op.ADD), a, [0]), i)),
    "blocks": (Role.DISJOINT, lambda i, a: inner(lambda j, b: put(b, at(X, j), N * i + j), a, N)),
    "overlapping blocks": (
        Role.DEPENDENT,
        lambda i, a: inner(lambda j, b: put(b, at(X, j), N * i + j), a, N + 1),
    ),
    "overlapping sums": (
        Role.REDUCTION,
        lambda i, a: inner(lambda j, b: put(b, ops.add(at(b, i + j), at(X, j)), i + j), a, 3),
    ),
    "in a branch": (
        Role.DISJOINT,
        lambda i, a: when(ops.less(at(a, i), 0), lambda: put(a, at(X, i), i), a),
    ),
    "histogram": (Role.REDUCTION, count),
    "scatter": (Role.DEPENDENT, lambda i, a: ops.put_points(a, [at(K, i)], at(X, i))),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_gets_its_role(name):
    role, step = ARRAYS[name]
    assert analysed(step, array(99)).role is role


def plus(i, s):
    return ops.add(s, at(X, i))


SCALARS = {
    "sum": (Role.REDUCTION, Op.ADD, plus),
    "nested": (Role.REDUCTION, Op.ADD, lambda i, s: inner(plus, s, i)),
    "guarded": (
        Role.REDUCTION,
        Op.ADD,
        lambda i, s: when(ops.less(at(X, i), 0), lambda: plus(i, s), s),
    ),
    "greatest": (
        Role.REDUCTION,
        Op.MAX,
        lambda i, s: when(ops.less(s, at(X, i)), lambda: at(X, i), s),
    ),
    "takes a NaN": (
        Role.DEPENDENT,
        None,
        lambda i, s: ops.where(ops.less(at(X, i), s), s, at(X, i)),
    ),
    "sum that decides": (
        Role.DEPENDENT,
        None,
        lambda i, s: when(ops.less(s, 0), lambda: plus(i, s), s),
    ),
    "two ops": (Role.DEPENDENT, None, lambda i, s: plus(i, ops.multiply(s, 2))),
    "negated": (Role.DEPENDENT, None, lambda i, s: ops.subtract(at(X, i), s)),
    "token": (Role.TOKEN, None, lambda i, s: ops.check(s, ops.less(at(X, i), 0), "no")),
    "last": (Role.LAST, None, lambda i, s: at(X, i)),
    "unchanged": (Role.UNCHANGED, None, lambda i, s: s),
}


@pytest.mark.parametrize("name", SCALARS)
def test_a_scalar_gets_its_role(name):
    role, op, step = SCALARS[name]
    carried = analysed(step, array())
    assert (carried.role, carried.op) == (role, op)


def test_a_partial_sum_that_is_stored_is_no_reduction():
    def step(i, s, a):
        return plus(i, s), put(a, s, i)

    (loop,) = Graph((X,), tuple(ops.loop(step, [ops.constant(0.0), X], trips=8))).nodes[-1:]
    assert [one.role for one in classify(loop)] == [Role.DEPENDENT, Role.DISJOINT]


def test_the_solver_never_denies_what_a_search_finds():
    draw, (a, b), denied = random.Random(0), (Size("a"), Size("b")), 0

    def index():
        parts = [a, b, a * b, minimum(a, 3 - b), (a + b) // 2, a % 3, a % (b + 1), a % b]
        return sum(draw.randint(-3, 3) * p for p in draw.sample(parts, 2)) + draw.randint(-4, 4)

    for _ in range(100):
        facts = [4 - a, 4 - b, index(), index(), index()]
        if not is_possible(facts):
            denied += 1
            for x, y in itertools.product(range(5), repeat=2):
                assert any(evaluate_index(fact, {a: x, b: y}) < 0 for fact in facts)
    assert denied > 30
