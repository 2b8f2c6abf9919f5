import pickle

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import ir, kernel, op, ops
from treadle.ir import CheckError, Op, below


def unless_zero(x, message="x is zero", **options):
    return ops.check(x, ops.elementwise(Op.NE, x, 0), message, **options)


nonzero = op(unless_zero)


def raised(function, *arrays):
    with pytest.raises(CheckError) as caught:
        function(*arrays)
    return caught.value


USES = {
    "map": lambda check, x: check(x) * 2,
    "sum": lambda check, x: check(x).sum(1),
    "statistic": lambda check, x: x / check(x.min(1, keepdims=True)),
    "operand": lambda check, x: check(x) @ x.T,
    "epilogue": lambda check, x: check(x @ np.eye(37, dtype=np.float32)),
    "scan": lambda check, x: np.cumsum(check(x), 1),
    "joined": lambda check, x: np.concatenate([x * 0, check(x)], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_check_sees_the_last_element_and_no_remainder_of_a_tile(device, use, dynamic):
    compiled, x = device.jit(lambda x: use(nonzero, x), dynamic=dynamic), abs(normal(7, 37)) + 1
    np.testing.assert_allclose(compiled(x), use(np.asarray, x), rtol=1e-5)
    x[-1, -1] = 0
    assert str(raised(compiled, x)) == "x is zero"


def test_the_first_of_two_failures_is_reported(device):
    def function(x, table):
        return table[nonzero(nonzero(x, message="first"), message="second") + 5]

    compiled, table = device.jit(function), np.arange(4)
    assert raised(compiled, np.array([0]), table).failure == ir.Failure("first")
    with pytest.raises(treadle.InputError, match="out of range"):
        compiled(np.array([1]), table)
    assert compiled(np.array([-2]), table) == [3]


def test_a_check_fuses_and_keeps_its_loop_in_vectors():
    lowered = treadle.jit(lambda x, w: nonzero(x @ w) + 1, backend="cpu").lower(
        *[normal(64, 64)] * 2
    )
    plain = treadle.jit(lambda x, w: x @ w + 1, backend="cpu").lower(*[normal(64, 64)] * 2)
    assert len(lowered.kernels) == len(plain.kernels)
    statements = [s for k in lowered.kernels for s in ir.statements(k.ir.body)]
    assert min(s.value.lanes for s in statements if isinstance(s, ir.Assert)) > 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.elementwise(Op.POW, unless_zero(x), 0),
        lambda x: ops.elementwise(Op.SELECT, ops.constant(True), x, unless_zero(x)),
        lambda x: ops.elementwise(Op.ADD, x, unless_zero(ops.constant(0, x.dtype))),
        lambda x: ops.check(ops.constant(1.0), ops.elementwise(Op.NE, x, 0), "x is zero"),
    ],
)
def test_no_simplification_drops_a_check(function):
    compiled = treadle.jit(op(function), backend="reference:kernels")
    assert str(raised(compiled, np.array([1.0, 0.0]))) == "x is zero"


def test_the_error_has_the_chosen_type_and_survives_pickling():
    compiled = treadle.jit(lambda x: nonzero(x, error=OverflowError), backend="reference")
    error = pickle.loads(pickle.dumps(raised(compiled, np.zeros(2))))
    assert isinstance(error, OverflowError)
    assert isinstance(error, treadle.InputError)
    assert error.failure == ir.Failure("x is zero", "OverflowError")
    with pytest.raises(treadle.IRError, match="a check cannot raise"):
        unless_zero(ops.constant(1), error=type("ValueError", (Exception,), {}))


@kernel
def roots(k, x):
    y, i = k.output(x.dtype, x.shape), k.thread(32)
    with k.when(below(i, x.shape[0])):
        value = k.load(x[i])
        k.check(value > 0, 'a "root" of\nnothing', error=FloatingPointError)
        k.store(y[i], ir.apply(Op.SQRT, value))
    return y


def test_a_written_kernel_fails_only_in_threads_that_reach_its_check(device):
    compiled = device.jit(roots)
    np.testing.assert_array_equal(compiled(np.float32([1, 4, 9])), [1, 2, 3])
    assert isinstance(raised(compiled, np.float32([1, 4, -9])), FloatingPointError)


def test_checks_have_a_text_form():
    x = ir.Input(ir.TensorType(ir.DType.FLOAT32, (2,))).output()
    graph = ir.Graph((x,), (unless_zero(roots(x), error=ZeroDivisionError),))
    parsed = ir.parse_graph(ir.format_graph(graph))
    assert treadle.pipeline.digest(parsed) == treadle.pipeline.digest(graph)
    assert str(raised(parsed.evaluate, [np.float32([1, 0])], {})) == 'a "root" of\nnothing'
