"""`np.linalg` in `jit`: generated code for small matrices, and LAPACK for all others."""

import logging

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import treadle
from treadle import InputError, ops
from treadle.ir import DType, Graph, Input, TensorType, format_graph, parse_graph
from treadle.pipeline import digest
from treadle.runtime._compiling import _store

la = np.linalg


def matrices(*shape, dtype=float):
    rng = np.random.default_rng(shape)
    real, imaginary = 4 * rng.normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    tolerance = 1e-5 if np.asarray(expected).dtype.char in "fF" else 1e-11
    np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)


def check(function, *arguments, backend="reference", **options):
    assert_same(treadle.jit(function, backend=backend, **options)(*arguments), function(*arguments))


def solvers(a, b):
    spread = a + 100 * np.eye(a.shape[-1], dtype=a.dtype)
    return (
        (la.solve(a, b), la.solve(a, b[..., 0].reshape(-1)[: a.shape[-1]]), la.inv(a)),
        (la.det(a), la.slogdet(a)),
        (la.cholesky(np.tril(spread)), la.cholesky(np.triu(spread), upper=True)),
    )


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((1, 1), (1, 2), "f8"),
        ((3, 3), (3, 20), "f4"),
        ((2, 2), (5, 2, 1), "i4"),
        ((2, 1, 4, 4), (3, 4, 2), "f8"),
        ((6, 6), (6, 2), "f8"),
        ((3, 6, 6), (6, 2), "f4"),
        ((9, 9), (9, 2), "i8"),
        ((0, 2, 2), (2, 2), "f8"),
        ((0, 0), (0, 2), "f8"),
    ],
)
def test_solvers_match_numpy(left, right, dtype):
    check(solvers, matrices(*left, dtype=dtype), matrices(*right, dtype=dtype))


def factorisations(a, b, cutoff):
    square, first = a[..., :3, :3], a.reshape(-1, *a.shape[-2:])[0]
    return [
        (la.eigh(square), la.eigvalsh(square, "u"), la.svd(square, hermitian=True)),
        (la.svd(a), la.svd(a, False), la.svd(a, compute_uv=False), la.svdvals(a)),
        [la.qr(a, mode) for mode in ("reduced", "complete", "r", "raw")],
        (
            la.pinv(a),
            la.pinv(a, cutoff),
            la.pinv(a / 2, rtol=None),
            la.pinv(square, hermitian=True),
        ),
        (la.matrix_rank(a), la.matrix_rank(a, 9.0), la.matrix_rank(a, rtol=cutoff)),
        (la.matrix_rank(b), la.cond(a), la.cond(a, -2), la.cond(square, "fro")),
        [la.norm(a, order, (-1, -2), keepdims=order == 2) for order in (2, -2, "nuc")],
        (la.lstsq(first, b), la.lstsq(first, first, cutoff), la.matrix_power(square, -2)),
    ]


@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((5, 3), "f8", True), ((2, 3, 4), "f4", None), ((4, 4), "i8", None)],
)
def test_factorisations_match_numpy(shape, dtype, dynamic):
    a, b = matrices(*shape, dtype=dtype), matrices(shape[-2], dtype=dtype)
    check(factorisations, a, b, 0.5, dynamic=dynamic)


def test_products_and_tensor_systems_match_numpy():
    def function(a, v, t):
        chains = [a, a.T], [v, a, a.T, v], [a.T, a, a.T, v], [v, a, a.T]
        solved = la.tensorsolve(t, a[:2, :3]), la.tensorsolve(t.T, a[:2, :3].T, axes=(0,))
        return [la.multi_dot(chain) for chain in chains], solved, la.tensorinv(t)

    check(function, matrices(4, 7), matrices(4), matrices(2, 3, 6))


SINGULAR = [[[1.0, 2], [3, 6]], np.zeros((3, 3)), np.ones((5, 5)), np.ones((9, 9))]


@pytest.mark.parametrize("singular", [*map(np.array, SINGULAR)], ids=len)
def test_a_singular_matrix_raises_numpys_error_also_to_a_handler(singular):
    def guarded(a):
        try:
            la.cholesky(a)  # its result is not used
        except LinAlgError:
            try:
                return la.inv(a)
            except LinAlgError:
                return la.pinv(a), la.det(a), la.slogdet(a)
        return a

    inverse, compiled = (treadle.jit(f, backend="reference") for f in (la.inv, guarded))
    with pytest.raises(LinAlgError, match="Singular matrix"):
        inverse(singular)
    identity = np.eye(len(singular))
    for a in (identity, singular, -identity):
        assert_same(compiled(a), guarded(a))


@pytest.mark.parametrize("function", [la.inv, la.cholesky])
@pytest.mark.parametrize("order", [2, 5])
def test_lapack_decides_on_a_nearly_singular_matrix(function, order, caplog):
    a = np.eye(order)
    a[:2, :2] = [[1, 1], [1, 1 + 2**-50]]
    np.testing.assert_array_equal(treadle.jit(function, backend="reference")(a), function(a))
    assert "or nearly so" in caplog.text


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (la.inv, LinAlgError, "must be square"),
        (lambda a: la.qr(a[0]), LinAlgError, "1-dimensional"),
        (lambda a: la.solve(a[:, :2], a[0]), InputError, "does not fit"),
        (lambda a: la.lstsq(a, a[0]), LinAlgError, "Incompatible"),
        (lambda a: la.svd(a.astype("f2")), InputError, "float16 is unsupported"),
        (lambda a: la.eigh(a[:, :2], "X"), InputError, "UPLO"),
        (lambda a: la.norm(a, 3), InputError, "no norm of order 3"),
        (lambda a: la.svd(a * np.nan), LinAlgError, "did not converge"),
    ],
)
def test_bad_operands_are_refused(function, error, message):
    with pytest.raises(error, match=message):
        treadle.jit(function, backend="reference")(matrices(2, 3))


def fit_and_solve(a, b):
    x, residuals, rank, _ = la.lstsq(a, b)
    return x, residuals * 2, rank, la.solve(a.T @ a + np.eye(a.shape[1]), x)


@pytest.mark.slow
def test_one_program_serves_every_size_and_rank_and_is_cached(cache, caplog):
    compiled = treadle.jit(fit_and_solve, backend="cpu", dynamic=True)
    cases = [(a, matrices(len(a))) for a in (matrices(7, 3), matrices(12, 9), np.ones((5, 2)))]
    assert_same(compiled(*cases[0]), fit_and_solve(*cases[0]))
    _store._loaded.clear()
    compiled = treadle.jit(fit_and_solve, backend="cpu", dynamic=True)
    with caplog.at_level(logging.INFO, "treadle"):
        for case in cases:
            assert_same(compiled(*case), fit_and_solve(*case))
    assert "optimising" not in caplog.text


@pytest.mark.slow
def test_generated_code_pivots_and_finds_a_singular_matrix(device):
    def function(stack, one):
        return la.inv(stack), la.solve(one, la.svdvals(one))

    compiled, stack, one = device.jit(function), matrices(70, 2, 2), matrices(5, 5)
    stack[0, 0, 0] = one[0, 0] = 0
    assert_same(compiled(stack, one), function(stack, one))
    stack[69] = SINGULAR[0]
    with pytest.raises(LinAlgError, match="Singular matrix"):
        compiled(stack, one)


def iterated(order, extent=lambda trip, order: order):
    """The sum of solutions for the leading parts of one matrix, shifted anew in each trip."""
    a = Input(TensorType(DType.FLOAT64, (order, order))).output()

    def step(trip, total):
        part = ops.view(ops.add(a, total), [extent(trip, order)] * 2, lambda at: at)
        return [ops.add(total, ops.reduce(ops.Fold(treadle.ir.Op.ADD), ops.inverse(part), [0, 1]))]

    return Graph((a,), tuple(ops.loop(step, [ops.constant(0.0)], trips=order)))


@pytest.mark.slow
def test_lapack_takes_a_run_time_size_in_a_loop():
    a, total = matrices(4, 4), 0.0
    for trip in range(4):
        total += la.inv((a + total)[: trip + 1, : trip + 1]).sum()
    graph = iterated(4, lambda trip, _: trip + 1)
    assert digest(parse_graph(format_graph(graph))) == digest(graph)
    np.testing.assert_allclose(treadle.compile(graph, backend="cpu")(a)[0], total, 1e-9)


@pytest.mark.parametrize("order", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_a_loop_of_small_systems_is_one_launch(order):
    plan = treadle.compile(iterated(order), backend="cpu").lower(matrices(order, order)).plan
    assert plan.is_straight
    assert not plan.host_calls


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_operands_match_numpy(dtype):
    a, b = matrices(3, 3, dtype=dtype), matrices(3, 2, dtype="f4")
    check(solvers, a, b)
    check(factorisations, a, b, 0.5)
    check(lambda a: (la.eig(a), la.eigvals(a), la.multi_dot([a, a, a[0]])), a)


def test_the_data_decides_whether_eigenvalues_are_real():
    def function(a, scale):
        return la.eig(a * scale), abs(la.eigvals(a)).max()

    rotation, symmetric = np.float32([[0, -1], [1, 0]]), np.float32([[2, 1], [1, 3]])
    for first, second in [(rotation, symmetric), (symmetric, rotation)]:
        compiled = treadle.jit(function, backend="reference")
        for a in (first, second, first):
            assert_same(compiled(a, 2.0), function(a, 2.0))


@pytest.mark.parametrize(
    ("order", "backend"), [(2, "reference"), pytest.param(9, "cpu", marks=pytest.mark.slow)]
)
def test_a_handler_in_a_loop_sees_an_error_of_an_unused_result(order, backend):
    def count_definite(stack):
        count = 0
        for a in stack:
            try:
                la.cholesky(a)
                count += 1
            except LinAlgError:
                pass
        return count

    compiled = treadle.jit(count_definite, backend=backend)
    stack = np.tile(np.eye(order), (40, 1, 1))
    assert compiled(stack) == 40
    stack[7] = -1
    assert compiled(stack) == 39


@pytest.mark.parametrize("a", [[[2.0, 1], [1, 3]], [[0.0, -1], [1, 0]]])
def test_a_loop_finds_the_dtype_of_its_eigenvalues(a, caplog):
    def function(a):
        total = 0.0
        for k in range(50):
            total += abs(la.eigvals(a * (k + 1))).max()
        return total

    check(function, np.array(a))
    assert "slow" not in caplog.text


@pytest.mark.slow
def test_lapack_follows_the_arrays_that_a_loop_exchanges():
    def function(a, u):
        for _ in range(41):
            q, r = la.qr(a)
            a, u = r @ q, la.solve(a, u)
        return a, u / abs(u).max()

    compiled = treadle.jit(function, backend="cpu")
    for shift in (40, 50):
        a, u = np.diag(np.arange(10.0) + shift) + 0.1, matrices(10)
        assert_same(compiled(a, u), function(a, u))
