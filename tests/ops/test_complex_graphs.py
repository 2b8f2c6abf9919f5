"""Complex values in graphs: formulas against NumPy, and their way through regions and ports."""

import itertools

import numpy as np
import pytest
from control_graphs import graph_of

import treadle
from treadle import ops
from treadle.ir import (
    DType,
    Graph,
    HostFunction,
    Input,
    Map,
    Op,
    Scatter,
    TensorType,
    format_graph,
    parse_graph,
    staged,
)


def waves(*shape, dtype=np.complex128, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def run(build, *arrays, backend="reference", **options):
    return treadle.compile(graph_of(build, *arrays), backend=backend, **options)(*arrays)


def close(got, expected, ulps=16):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(got, expected, rtol=ulps * np.finfo(expected.dtype).eps)


UNARY = [
    Op[name]
    for name in "NEG ABS SQRT EXP EXP2 EXPM1 LOG LOG2 LOG10 SIN COS TAN SINH COSH TANH".split()
] + [Op.ASIN, Op.ACOS, Op.ATAN, Op.ASINH, Op.ACOSH, Op.ATANH, Op.RINT]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_functions_agree_with_numpy_on_both_sides_of_every_cut(dtype):
    axis = [-3, -0.5, -0.0, 0.0, 0.25, 2]
    z = np.array([*itertools.starmap(complex, itertools.product(axis, axis)), *waves(50)], dtype)
    results = run(lambda z: [ops.elementwise(op, z) for op in UNARY], z)
    for op, got in zip(UNARY, results, strict=True):
        with np.errstate(all="ignore"):
            close(got, op._function(z))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_magnitudes_and_quotients_neither_overflow_nor_vanish(dtype):
    limits = np.finfo(dtype)
    scales = np.array([limits.max / 16, limits.tiny * 64, np.sqrt(limits.max), 1], limits.dtype)
    z, w = (waves(4, 9, dtype=dtype, seed=seed) * scales[:, None] for seed in (1, 2))
    size, quotient = run(lambda z, w: [ops.elementwise(Op.ABS, z), ops.divide(z, w)], z, w)
    close(size, np.abs(z))
    close(quotient, (z.astype(np.clongdouble) / w).astype(dtype))


def regions(z, picks):
    def step(counter, total):
        row = ops.take_one(z, 0, counter)
        is_right = ops.less(0, ops.real(ops.take_one(row, 0, 0)))
        return ops.cond(is_right, lambda: [ops.multiply(total, row)], lambda: [ops.add(total, 1j)])

    (total,) = ops.loop(step, [ops.take_one(z, 0, 0)], trips=z.shape[0])
    flat = ops.reshape(z, [z.type.size])
    added = Scatter(total, picks, ops.slice_axis(flat, 0, 0, 3), 0, Op.ADD).output()
    return added, ops.compress(flat, ops.less(0, ops.imag(flat)))


def test_regions_scatters_and_run_time_sizes_take_complex_values(device):
    z, picks = waves(20, 5, dtype=np.complex64), np.array([1, 1, 4])
    added, upper = run(regions, z, picks, backend=device.backend, pipeline=device.pipeline)
    total = z[0]
    for row in z:
        total = total * row if row[0].real > 0 else total + 1j
    np.add.at(total, picks, z[0, :3])
    close(added, total, ulps=64)
    np.testing.assert_array_equal(upper, z[z.imag > 0], strict=True)


def test_a_complex_graph_survives_as_text():
    z, picks = waves(20, 5), np.array([1, 1, 4])
    graph = staged(graph_of(lambda *v: [*regions(*v), ops.constant([1j, -0.0])], z, picks))
    parsed = parse_graph(format_graph(graph))
    assert format_graph(parsed) == format_graph(graph)
    for got, expected in zip(
        treadle.compile(parsed, backend="reference")(z, picks),
        graph.evaluate([z, picks], {}),
        strict=True,
    ):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_weights_host_calls_writes_and_kept_outputs(backend):
    inverse = HostFunction(np.linalg.inv, lambda matrix: matrix.type)
    type_ = TensorType(DType.COMPLEX128, (3, 3))
    z, w = Input(type_).output(), Input(type_, fixed=True, label="w").output()
    written = ops.update(z, ops.take_one(w, 0, 0), lambda out: (1, out[0]))
    graph = Graph((z, w), (inverse(ops.matmul(z, w)), written))
    array, weight = waves(3, 3), waves(3, 3, seed=1)
    expected = np.linalg.inv(array @ weight)
    compiled = treadle.compile(graph, weights={"w": weight}, writes={1: 0}, backend=backend)
    kept, same = compiled(array, keep_on_device=[0])
    assert same is array
    assert np.array_equal(array, [waves(3, 3)[0], weight[0], waves(3, 3)[2]])
    np.testing.assert_allclose(treadle.to_numpy(kept), expected, rtol=1e-12)
    conjugate = treadle.compile(Graph((z,), (ops.conjugate(z),)), backend=backend)
    np.testing.assert_array_equal(conjugate(kept)[0], treadle.to_numpy(kept).conj(), strict=True)


def test_what_has_no_complex_meaning_is_refused():
    z = Input(TensorType(DType.COMPLEX64, (3,))).output()
    with pytest.raises(treadle.UnsupportedError, match="floor is not defined for complex64"):
        ops.elementwise(Op.FLOOR, z)
    with pytest.raises(treadle.UnsupportedError, match="not reduced by and"):
        ops.reduce(ops.Fold(Op.AND), z, [0])
    with pytest.raises(treadle.IRError, match="add cannot take complex64"):
        Map(Op.ADD, (z, z))
