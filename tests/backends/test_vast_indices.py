"""Index arithmetic that could pass 64 bits is clamped or refused."""

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from hypothesis import given, settings
from hypothesis import strategies as st
from targets import normal

import treadle
from treadle import UnsupportedError, ir, ops
from treadle.ir._indices._overflow import index_bound

VAST, MOST = 2**61, 2**63 - 1
BACKENDS = ["reference:kernels", pytest.param("cpu", marks=pytest.mark.slow)]


def test_a_vast_step_takes_the_first_element_at_every_length(device):
    compiled = device.jit(lambda x: x[::VAST] * 1)
    for length in (5, 2, 0):
        x = np.arange(1.0, 1 + length)
        np.testing.assert_array_equal(compiled(x), x[:1])


CLAMPED = {
    "backwards": lambda x: x[::-VAST, ::-MOST],
    "beyond 64 bits": lambda x: x[-(10**30) : 10**30 : 10**400],
    "chained": lambda x: x[:: 2**31][:: 2**31][:: 2**31],
    "start": lambda x: np.concatenate([x[VAST:], x[-VAST:], x[MOST::-1], x[-MOST - 1 :: -1]]),
    "stop": lambda x: np.concatenate([x[:VAST], x[:-VAST], x[: -MOST - 1 : -2]]),
    "roll": lambda x: np.roll(x, VAST + 1, 0),
    "triangle": lambda x: np.tril(x, VAST) + np.triu(x, -VAST),
    "arange": lambda x: np.arange(-MOST, MOST, 2**62 + 1) + len(x),
    "arange to a size": lambda x: np.arange(0, len(x), VAST),
    "arange from a size": lambda x: np.arange(len(x), 2, -MOST),
    "arange far past a size": lambda x: np.arange(-2 * VAST, len(x), VAST),
    "size": lambda x: x + len(x) * 6364136223846793005 % 1009,
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", CLAMPED.values(), ids=CLAMPED)
def test_vast_numbers_give_numpys_answer(function, backend):
    compiled = treadle.jit(lambda x: function(x) * 1, backend=backend, dynamic=True)
    for x in (normal(5, 9), normal(2, 9)):
        np.testing.assert_array_equal(compiled(x), function(x))


def test_a_clamped_step_is_taken_again_once_the_array_is_long_enough():
    compiled = treadle.jit(lambda x: x[::40000] * 1, backend="reference", dynamic=True)
    for length in (5, 40000, 40001, 7):
        x = np.arange(length)
        np.testing.assert_array_equal(compiled(x), x[::40000])


def test_a_write_through_a_vast_step_changes_one_row():
    def function(x):
        x = x.copy()
        x[1::VAST] = 7
        return x

    compiled = treadle.jit(function, backend="reference:kernels", dynamic=True)
    for x in (normal(5, 9), normal(2, 9), normal(1, 9)):
        np.testing.assert_array_equal(compiled(x), function(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_onnx_slices_with_vast_numbers_agree_with_onnx_runtime(backend):
    b, cases = Builder(18), [(0, MOST, VAST), (1, VAST, MOST), (VAST, -VAST, -VAST), (-VAST, 4, 2)]
    x = b.input("x", ["n", 9])
    sliced = [b.Slice(x, *(np.int64([n]) for n in (*case[:2], 0, case[2]))) for case in cases]
    model = b.model(*map(b.Neg, sliced))
    ours = treadle.load(model, backend=backend)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    for feeds in ({"x": normal(5, 9)}, {"x": normal(2, 9)}):
        np.testing.assert_equal(list(ours.run(feeds).values()), theirs.run(None, feeds))


@pytest.mark.parametrize("backend", BACKENDS)
def test_vast_strides_dilations_and_paddings_are_clamped(backend):
    @treadle.op
    def function(x, w):
        windows = [ops.Window(2, VAST), ops.Window(1, 1, VAST)]
        moved = ops.pad(x, [(0, 0), (0, 0), (-VAST, VAST), (0, 0)], fill=ops.constant(7, x.dtype))
        return ops.convolve(x, w, windows), moved

    w = np.ones((1, 1, 2, 1), np.float32)
    compiled = treadle.jit(lambda x: function(x, w), backend=backend, dynamic=True)
    for x in (normal(1, 1, 5, 9), normal(1, 1, 3, 9)):
        convolved, moved = compiled(x)
        np.testing.assert_array_equal(convolved, x[:, :, :1] + x[:, :, 1:2])
        np.testing.assert_array_equal(moved, np.full_like(x, 7))


@treadle.kernel
def scrambled(k, x, *, factor):
    (n,), y = x.shape, k.output(x.dtype, x.shape)
    i = k.group(n)
    k.store(y[i], k.load(x[i * factor % n]))
    return y


@pytest.mark.parametrize("backend", ["reference", *BACKENDS])
def test_what_cannot_be_clamped_is_refused_for_the_sizes_that_overflow(backend):
    factor = 2**60 + 1
    compiled = treadle.jit(lambda x: scrambled(x, factor=factor), backend=backend, dynamic=True)
    assert compiled(np.arange(5)).tolist() == [i * factor % 5 for i in range(5)]
    with pytest.raises(UnsupportedError, match="could pass 64 bits"):
        compiled(np.arange(11))
    with pytest.raises(UnsupportedError, match="could pass 64 bits"):
        treadle.jit(lambda x: scrambled(x, factor=2**70 + 3), backend=backend)(np.arange(5))


def test_an_index_of_over_32_bits_is_not_narrowed(device):
    factor = 2**30 + 1
    got = device.jit(lambda x: scrambled(x, factor=factor))(np.arange(11))
    assert got.tolist() == [i * factor % 11 for i in range(11)]


N, M = ir.Size("n"), ir.Size("m")
VARIABLES = ir.Var(N), ir.Var(N * M + 2), ir.Var(7)
LEAVES = st.sampled_from([N, M, *VARIABLES]) | st.integers(-1000, 1000)
DIVISORS = st.sampled_from([3, 64, N, M + 1, VARIABLES[2] + 1])
INDICES = st.recursive(
    LEAVES,
    lambda inner: (
        st.builds(lambda a, b, c: a * b - c, inner, inner, inner)
        | st.builds(lambda a, b: a // b, inner, DIVISORS)
        | st.builds(lambda a, b: a % b, inner, DIVISORS)
        | st.builds(ir.minimum, inner, inner)
    ),
    max_leaves=8,
)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(INDICES, st.integers(1, 50), st.integers(0, 50), st.data())
def test_the_bound_is_above_every_part_of_an_index(index, n, m, data):
    values = {N: n, M: m}
    bound = ir.evaluate_index(index_bound([index]), values)
    for var in VARIABLES:
        values[var] = data.draw(st.integers(0, ir.evaluate_index(var.extent, values) - 1))
    for part in ir.subexpressions(index):
        each = (ir.product([c, *atoms]) for atoms, c in ir.terms(part))
        assert sum(abs(ir.evaluate_index(term, values)) for term in each) < bound
