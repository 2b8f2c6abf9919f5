import numpy as np
import onnx
import pytest

import treadle
from treadle.ir import DType, Graph, Input, TensorType, format_graph, parse_graph
from treadle.testing import verify
from treadle_lapack import Solve


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def ridge(x, y):
    return np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y) * 2


@pytest.mark.parametrize("backend", ["cpu", "reference", "reference:kernels"])
def test_it_runs_between_kernels_at_every_size(backend):
    compiled = treadle.jit(ridge, backend=backend, dynamic=True)
    for rows, columns in [(50, 7), (9, 33), (3, 1)]:
        x, y = normal(rows, columns), normal(rows)
        np.testing.assert_allclose(compiled(x, y), ridge(x, y), atol=1e-10, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_it_gives_numpys_types(dtype):
    matrix, right = np.array([[2, 1], [1, 3]], dtype), np.array([[1, 0, 4], [2, 5, 1]], dtype)
    expected = np.linalg.solve(matrix, right)
    result = treadle.jit(np.linalg.solve)(matrix, right)
    np.testing.assert_allclose(result, expected, atol=1e-6, strict=True)


def test_a_singular_matrix_raises_and_the_next_call_works():
    compiled = treadle.jit(np.linalg.solve)
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        compiled(np.ones((2, 2)), np.ones(2))
    assert compiled(2 * np.eye(2), np.ones(2)).tolist() == [0.5, 0.5]


def test_an_onnx_model_can_use_it():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "com.example": 1]>
        system (double[9, 9] a, double[9, 2] b) => (double[9, 2] x) { x = com.example.Solve(a, b) }
    """)
    a, b = normal(9, 9), normal(9, 2)
    np.testing.assert_allclose(a @ treadle.load(model).run({"a": a, "b": b})["x"], b, atol=1e-10)


def test_its_text_reads_back_and_verifies():
    inputs = tuple(Input(TensorType(DType.FLOAT64, shape)).output() for shape in [(5, 5), (5, 2)])
    graph = parse_graph(format_graph(Graph(inputs, Solve(*inputs).outputs)))
    verify(graph, [normal(5, 5), normal(5, 2)])


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(treadle.InputError, match="cannot solve"):
        treadle.jit(np.linalg.solve)(normal(3, 4), normal(3))
