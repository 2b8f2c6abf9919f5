"""`treadle.compile` runs graph IR on arrays, and tells each misuse what to do instead."""

import pickle

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import InputError, IRError, ops
from treadle.ir import (
    DType,
    Graph,
    Input,
    Op,
    Size,
    TensorType,
    View,
    axes_of,
    is_less,
    parse_graph,
)
from treadle.pipeline import weight_input
from treadle.runtime import Session, Variants, trace_shapes

W, N, M = normal(40, 33), Size("n"), Size("m")


def argument(label, *shape):
    return Input(TensorType(DType.FLOAT32, shape), label=label).output()


def layer(rows=N):
    x, y, w = argument("x", rows, 40), argument("y", rows, 1), weight_input("w", W)
    result = ops.elementwise(Op.ADD, ops.matmul(x, w), y)
    return Graph((x, w, y), (result, x), () if isinstance(rows, int) else (rows,))


def reference(graph, **options):
    return treadle.compile(graph, backend="reference", **options)


def test_one_program_serves_every_size(compiles):
    compiled = treadle.compile(layer(), weights={"w": W})
    assert compiled.lower(normal(2, 40), normal(2, 1)).kernels
    assert compiles() == 0
    for rows in (70, 0, 1):
        x, y = normal(rows, 40), normal(rows, 1)
        result, same = compiled(x, y)
        np.testing.assert_allclose(result, x.astype(float) @ W + y, atol=1e-4)
        np.testing.assert_array_equal(same, x)
    kept, _ = compiled(x, y, keep_on_device=[0])
    assert isinstance(kept, treadle.DeviceArray)
    np.testing.assert_array_equal(treadle.to_numpy(kept), result)
    np.testing.assert_array_equal(compiled.unchecked(x, y)([x, y], (1,))[0], result)
    assert compiles() == 1


def test_text_python_numbers_and_derived_extents():
    graph = parse_graph("graph(%x: float32(2)) { return %x }")
    assert reference(graph)(np.float32([1, 2]))[0].tolist() == [1, 2]
    x, longer, scale = argument("x", N), argument("longer", 2 * N + 1), argument("scale")
    compiled = reference(Graph((longer, x, scale), (ops.elementwise(Op.MUL, x, scale),), (N,)))
    assert compiled(normal(5), np.float32([1, 2]), 3.0)[0].tolist() == [3, 6]
    with pytest.raises(InputError, match=r"'longer' has shape \(4,\), .* with n = 2"):
        compiled(normal(4), normal(2), 3.0)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([normal(2, 40)], {}, r"\('x', 'y'\), so it takes 2, but the call gives 1"),
        ([normal(2, 40), W, normal(2, 1)], {}, "takes 2, but the call gives 3"),
        ([np.ones((2, 40)), normal(2, 1)], {}, r"'x' has dtype float64.*astype\(np.float32\)"),
        ([normal(2, 41), normal(2, 1)], {}, r"'x' has shape \(2, 41\), .* takes \(n, 40\)"),
        ([normal(40), normal(2, 1)], {}, r"'x' has shape \(40,\)"),
        ([normal(2, 40), normal(3, 1)], {}, r"'y' has shape \(3, 1\), .*, with n = 2"),
        ([None, normal(2, 1)], {}, "'x' has dtype object"),
        ([[[1], [1, 2]], normal(2, 1)], {}, "'x' cannot become an array"),
        ([normal(2, 40), normal(2, 1)], {"keep_on_device": [2]}, "among the 2 outputs"),
        ([normal(2, 40), normal(2, 1)], {"keep_on_device": True}, "among the 2 outputs"),
    ],
)
def test_a_wrong_call_is_refused(arrays, options, message):
    with pytest.raises(InputError, match=message):
        reference(layer(), weights={"w": W})(*arrays, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a weight named 'w'. Pass weights="),
        ({"weights": {"W": W}}, "Did you mean 'W'"),
        ({"weights": [W]}, "must be a dict by label"),
        ({"weights": {"w": W.tolist()}}, "must be a NumPy array"),
        ({"weights": {"w": W.T}}, r"has shape \(33, 40\), but the graph takes \(40, 33\)"),
        ({"weights": {"w": W.astype(float)}}, "weight 'w' has dtype float64"),
        ({"weights": {"w": W, "y": W}}, "that input is an argument.*fixed=True"),
        ({"session": "cpu"}, "must be a treadle.runtime.Session"),
        ({"session": Session(), "threads": 1}, "to the session, and not beside it"),
        ({"threads": 0}, "threads must be"),
        ({"backend": "cpuu"}, "Did you mean 'cpu'"),
        ({"pipeline": "fats"}, "Did you mean 'fast'"),
    ],
)
def test_wrong_weights_and_options_are_refused_at_once(options, message):
    with pytest.raises(treadle.TreadleError, match=message):
        treadle.compile(layer(), **options)


X, Y = argument("x", N), argument("y", 2 * M)
NEGATED = ops.elementwise(Op.NEG, X)
SHIFTED = View(X, axes := axes_of((N,)), (axes[0] + M,), (N - 1 - axes[0] - M,)).output()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (np.negative, "treadle.jit for a function"),
        (NEGATED, r"not a Value. Use Graph\(inputs, outputs\)"),
        (Graph((X,), NEGATED, (N,)), "outputs must be a tuple"),
        (Graph((X,), (NEGATED.node,), (N,)), r"give its output\(\)"),
        (Graph((X,), (NEGATED,), N), "sizes must be a tuple"),
        (Graph((X,), (X,), ("n",)), "each a Size, not 'n'"),
        (Graph((), (NEGATED,), (N,)), "uses an input that it does not list: 'x' of type"),
        (Graph((X, X), (NEGATED,), (N,)), "lists an input twice"),
        (Graph((NEGATED,), (NEGATED,), (N,)), "each must be an Input's"),
        (Graph((X,), (NEGATED,)), "size 'n'"),
        (Graph((X,), (X,)), "size 'n'"),
        (Graph((Y,), (Y,), (M,)), "'m' is not an axis of any argument"),
        (Graph((w := weight_input("", W),), (w,)), "needs a label"),
    ],
)
def test_what_is_no_valid_graph_is_refused(graph, message):
    with pytest.raises((InputError, IRError), match=message):
        reference(graph)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_size_that_only_an_index_uses_must_be_listed_too(backend):
    compiled = treadle.compile(Graph((X,), (SHIFTED,), (N,)), backend=backend)
    with pytest.raises(IRError, match="size 'm', which is not listed"):
        compiled(np.ones(3, np.float32))


def test_a_misfit_is_reported_with_the_label_of_a_size_that_has_no_value():
    with pytest.raises(InputError, match=r"cannot multiply matrices \(n, 3\) and \(4, 2\)"):
        ops.matmul(argument("x", N, 3), argument("y", 4, 2))


def test_a_type_says_what_to_write_for_a_numpy_dtype_or_a_named_axis():
    with pytest.raises(IRError, match=r"DType\.of"):
        ops.cast(X, np.float64)
    with pytest.raises(IRError, match=r"treadle\.ir\.Size"):
        argument("x", "batch")


def branching(shapes, sizes):
    x = argument("x", *shapes[0])
    return Graph((x,), (ops.elementwise(Op.NEG, x) if is_less(3, x.shape[0]) else x,), sizes)


def test_a_traced_graph_refuses_sizes_that_fail_its_guards():
    graph, pattern = trace_shapes(((5,),), {(0, 0): "n"}, branching)
    assert [pattern.match(shapes) for shapes in (((4,),), ((3,),), ((4, 1),))] == [(4,), None, None]
    np.testing.assert_array_equal(reference(graph)(normal(4))[0], -normal(4))
    with pytest.raises(InputError, match="traced for sizes where n >= 4, but n = 3"):
        reference(graph)(normal(3))


def test_symbols_must_fit_the_shapes():
    with pytest.raises(InputError, match="no axis of"):
        trace_shapes(((5,),), {(0, 1): "n"}, branching)
    with pytest.raises(InputError, match="lengths 5 and 6"):
        trace_shapes(((5, 6),), {(0, 0): "n", (0, 1): "n"}, branching)


def test_variants_make_an_axis_symbolic_once_it_varies():
    variants, made = Variants(["x"]), []

    def program(*shape):
        def make(symbols):
            made.append(dict(symbols))
            return len(made), trace_shapes((shape,), symbols, branching)[1]

        return variants.get("key", ["x"], (shape,), make)

    found = [program(length, 2) for length in (5, 6, 5, 9, 2, 1)]
    assert found == [(1, ()), (2, (6,)), (1, ()), (2, (9,)), (3, (2,)), (3, (1,))]
    assert made == [{}, {(0, 0): "n0_0"}, {(0, 0): "n0_0"}]


def test_a_session_shares_weights_and_refuses_another_of_the_same_name():
    session, prepared = Session(backend="cpu"), []
    for weight in (W, W.copy()):
        compiled = treadle.compile(layer(), weights={"w": weight}, session=session)
        compiled(normal(70, 40), normal(70, 1))
        prepared.append({key: id(memory) for key, memory in session._on().prepared.items()})
    assert prepared[0] == prepared[1] != {}
    with pytest.raises(InputError, match="already has another weight named 'w'"):
        treadle.compile(layer(), weights={"w": -W}, session=session)
    received = pickle.loads(pickle.dumps(session))
    assert received.backend == "cpu"
    treadle.compile(layer(), weights={"w": -W}, session=received)
