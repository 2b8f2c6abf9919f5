"""Large graphs compile with work in step with their size, and absurd ones are refused."""

import gc
import sys

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from onnx import helper, numpy_helper
from targets import normal

import treadle
from treadle import IRError, ModelError, PipelineError, UnsupportedError, ops
from treadle.ir import Graph, Op, format_graph, parse_graph, subexpressions
from treadle.testing import run_passes


def unrolled(count):
    """A loop over a list makes a long graph, where one over a range would be a region."""
    return list(range(count))


def chain(x, count):
    for _ in unrolled(count // 2):
        x = x * 0.999 + 0.01
    return x


def diamonds(x, count):
    for _ in unrolled(count):
        x = np.abs(x) * 0.5 + x * -0.25
    return x


def shuffles(x, count):
    for k in unrolled(count):
        x = x.reshape([(24, 35), (20, 42), (15, 56)][k % 3]).T
    return x


def shuffled_maps(x, count):
    for k in unrolled(count):
        x = x.reshape([(24, 35), (20, 42), (15, 56)][k % 3]).T + 1
    return x


def mirrors(x, count):
    for _ in unrolled(count):
        x = np.pad(x, 1, "reflect")
    return x


def mirrored_maps(x, count):
    for _ in unrolled(count):
        x = np.pad(x * 2, 1, "symmetric")
    return x


def pieces(x, count):
    return np.concatenate([x[k % 7 : k % 7 + 1] for k in unrolled(count)])


def turns(x, count):
    for _ in unrolled(count):
        x = x.T
    return x


def trims(x, count):
    for _ in unrolled(count):
        x = x[1:] * 2
    return x


def differences(x, count):
    for _ in unrolled(count):
        x = x[1:] - x[:-1]
    return x


def deals(x, count):
    for _ in unrolled(count):
        x = np.concatenate([x[::2], x[1::2]])
    return x


def halves(x, count):
    n = x.shape[0]
    for _ in unrolled(count):
        n = n // 2 + (n + 1) // 2
    return x * n


def calls(action):
    """How many Python functions it calls, which unlike its time is the same in every run."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.slow
@pytest.mark.parametrize(("function", "count"), [(chain, 64), (diamonds, 16)])
def test_four_times_the_ops_take_about_four_times_the_work(function, count):
    compiled, x = treadle.jit(function, backend="cpu"), normal(30, 28)
    small, large = (calls(lambda n=n: compiled.lower(x, n)) for n in (count, 4 * count))
    assert large < 6 * small


def test_a_chain_of_views_is_not_replayed_at_every_link():
    compiled, x = treadle.jit(turns, backend="reference"), normal(3, 2)
    _, small, large = (calls(lambda n=n: compiled.lower(x, n)) for n in (1, 50, 200))
    assert large < 4.2 * small


@pytest.mark.parametrize(
    "function",
    [trims, halves, *(pytest.param(f, marks=pytest.mark.slow) for f in (differences, deals))],
)
def test_a_symbolic_extent_does_not_double_with_every_step(function):
    compiled = treadle.jit(function, backend="reference", dynamic=True)
    for length in (70, 71, 30, 29, 1, 0):
        np.testing.assert_array_equal(
            compiled(x := normal(length), 30), function(x, 30), strict=True
        )


@pytest.mark.slow
@pytest.mark.parametrize("function", [mirrors, mirrored_maps])
def test_an_index_does_not_double_with_every_pad(function):
    compiled, x = treadle.jit(function, backend="cpu"), normal(5)
    np.testing.assert_array_equal(compiled(x, 20), function(x, 20), strict=True)


def nest(x, depth):
    for _ in unrolled(depth):
        x = [x]
    return x


def test_containers_may_lie_100_deep():
    compiled = treadle.jit(lambda x: x, backend="reference")
    assert compiled(nest(np.float32(2), 100)) == nest(np.float32(2), 100)
    loop = []
    loop.append(loop)
    for argument in (nest(normal(2), 101), nest(normal(2), 5000), loop):
        with pytest.raises(treadle.InputError, match="more than 100 deep"):
            compiled(argument)
    with pytest.raises(treadle.InputError, match="more than 100 deep"):
        treadle.jit(nest, backend="reference")(normal(2), 101)


def test_a_long_chain_of_slices_still_serves_all_long_inputs(compiles):
    compiled = treadle.jit(trims, backend="cpu", dynamic=True)
    for length in (70, 71, 13, 500):
        np.testing.assert_array_equal(compiled(x := normal(length), 12), trims(x, 12), strict=True)
    assert compiles() == 1


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_automatic_padding_keeps_a_symbolic_extent_short(backend):
    b = Builder()
    y, same = b.input("x", [1, 2, "n"]), {"strides": [2], "auto_pad": "SAME_UPPER"}
    for size in (3, 1, 4):
        y = b.Conv(y, normal(2, 2, size), **same)
    proto = b.model(b.MaxPool(y, kernel_shape=[2], output="y", **same))
    model = treadle.load(proto, backend=backend, dynamic=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for length in (100, 64, 37, 1):
        feeds = {"x": normal(1, 2, length)}
        np.testing.assert_allclose(model.run(feeds)["y"], session.run(None, feeds)[0], atol=1e-4)
    assert len([*subexpressions(model.lower(feeds).graph.outputs[0].shape[2])]) < 10


def test_a_diamond_of_shape_arithmetic_is_folded():
    b = Builder()
    shape, two = b.Shape(b.input("x", ["n"])), np.int64(2)
    for _ in unrolled(60):
        shape = b.Add(b.Div(shape, two), b.Div(b.Add(shape, np.int64(1)), two))
    model = treadle.load(b.model(b.Reshape("x", shape, output="y")), backend="reference")
    for length in (3, 4, 5):
        np.testing.assert_array_equal(model.run({"x": normal(length)})["y"], normal(length))


@pytest.mark.parametrize(
    ("function", "count"),
    [(diamonds, 60), (pieces, 17), pytest.param(pieces, 273, marks=pytest.mark.long)],
)
def test_a_graph_that_is_cut_up_keeps_its_values(function, count):
    x = normal(30, 28)
    found = treadle.jit(function, backend="cpu")(x, count)
    np.testing.assert_array_equal(found, function(x, count), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("function", [shuffles, shuffled_maps])
def test_an_index_does_not_double_with_every_reshape(function):
    compiled, x = treadle.jit(function, backend="cpu"), normal(30, 28)
    assert max(len(kernel.source) for kernel in compiled.lower(x, 12).kernels) < 100_000
    np.testing.assert_array_equal(compiled(x, 12), function(x, 12), strict=True)


@pytest.mark.slow
def test_a_chain_of_ten_thousand_ops_runs():
    x = normal(40)
    np.testing.assert_array_equal(treadle.jit(chain, backend="cpu")(x, 10_000), chain(x, 10_000))


@pytest.mark.slow
@pytest.mark.backend("opencl")
def test_a_thousand_inputs_are_joined_though_a_kernel_cannot_take_so_many():
    b, feeds = Builder(), {f"x{k}": normal(2, 3, seed=k) for k in range(1000)}
    model = b.model(b.Concat(*(b.input(name, [2, 3]) for name in feeds), axis=1))
    (found,) = treadle.load(model, backend="opencl").run(feeds).values()
    np.testing.assert_array_equal(found, np.hstack([*feeds.values()]), strict=True)


def test_weights_that_meet_again_and_again_are_prepared_once_each():
    b, w = Builder(), normal(9, 9)
    folded, expected = b.name(w), w
    for _ in range(60):
        folded = b.Mul(b.Add(folded, b.Transpose(folded)), 0.5)
        expected = (expected + expected.T) * 0.5
    model = treadle.load(b.model(b.Add(b.input("x", [9, 9]), folded)), backend="cpu")
    np.testing.assert_array_equal(*model.run({"x": w}).values(), w + expected)


def test_rank_64_runs_and_65_is_refused():
    x = normal(2, *[1] * 62, 3)
    np.testing.assert_array_equal(treadle.jit(lambda x: x.T + 1, backend="cpu")(x), x.T + 1)
    with pytest.raises(UnsupportedError, match="rank 65 is above the limit of 64"):
        treadle.jit(lambda x: x[None], backend="reference")(x)


@pytest.mark.parametrize(("length", "is_folded"), [(1024, True), (1025, False)])
def test_a_large_constant_is_not_folded(length, is_folded):
    ramp = ops.constant(np.arange(length))
    text = run_passes(format_graph(Graph((), (ops.elementwise(Op.NEG, ramp),))), "simplify")
    assert ("neg(" not in text) == is_folded


def test_an_index_of_too_many_terms_is_refused():
    sizes = [f"n{k}" for k in range(11)]
    declared, index = "".join(f"size {n}\n" for n in sizes), "*".join(f"({n} + 1)" for n in sizes)
    with pytest.raises(IRError, match="product is too large"):
        parse_graph(f"{declared}graph(%x: float32({index})) {{ return %x }}")


@pytest.mark.slow
def test_a_pipeline_may_extend_through_64_files_and_no_more(tmp_path):
    for k in range(70):
        parent = f"extends: {k - 1}.yaml" if k else "passes: []"
        (tmp_path / f"{k}.yaml").write_text(f"version: 1\n{parent}")
    assert treadle.jit(np.negative, backend="reference", pipeline=tmp_path / "63.yaml")(1.0) == -1
    with pytest.raises(PipelineError, match="more than 64 files"):
        treadle.jit(np.negative, pipeline=tmp_path / "69.yaml")(1.0)


def test_a_graph_with_too_many_nodes_is_refused(monkeypatch):
    monkeypatch.setattr("treadle.ir._graphs._graph.MAX_NODES", 50)
    with pytest.raises(UnsupportedError, match="above the limit of 50"):
        treadle.jit(chain, backend="reference")(normal(3), 60)


def test_a_vast_loop_is_refused_before_it_ends(monkeypatch):
    monkeypatch.setattr("treadle.plugins.numpy._tracer._base._MOST_ARRAYS", 50)
    with pytest.raises(UnsupportedError, match="more arrays than the limit of 50"):
        treadle.jit(chain, backend="reference")(normal(3), 60)


def nested_functions(depth, width):
    """Each function calls the one before it `width` times."""
    b, opsets = Builder(), [helper.make_opsetid("", 11), helper.make_opsetid("my", 1)]
    b.nodes.append(helper.make_node(f"F{depth - 1}", [b.input("x", [3])], ["y"], domain="my"))
    model = b.model("y")
    model.opset_import.append(opsets[1])
    for level in range(depth):
        op, domain = (f"F{level - 1}", "my") if level else ("Neg", "")
        nodes = [
            helper.make_node(op, [f"v{k}"], [f"v{k + 1}"], domain=domain) for k in range(width)
        ]
        function = helper.make_function("my", f"F{level}", ["v0"], [f"v{width}"], nodes, opsets)
        model.functions.append(function)
    return model


def test_functions_may_nest_thirty_deep_and_no_more():
    x = normal(3)
    found = treadle.load(nested_functions(30, 1), backend="reference").run({"x": x})
    np.testing.assert_array_equal(found["y"], -x)
    for depth in (31, 2000):
        with pytest.raises(UnsupportedError, match="more than 30 deep"):
            treadle.load(nested_functions(depth, 1))
    with pytest.raises(UnsupportedError, match="more than 250000 nodes"):
        treadle.load(nested_functions(20, 10))


def nested_loops(depth, trips):
    node = helper.make_node("Neg", ["x0"], ["y0"])
    for level in range(depth):
        reads, makes = [f"i{level}", f"c{level}", f"x{level}"], [f"c{level}", f"y{level}"]
        infos = ([*map(helper.make_empty_tensor_value_info, names)] for names in (reads, makes))
        body = helper.make_graph([node], "body", *infos)
        node = helper.make_node("Loop", ["n", "", f"x{level + 1}"], [f"y{level + 1}"], body=body)
    b = Builder()
    b.input(f"x{depth}", [3])
    b.nodes.append(node)
    b.initializers.append(numpy_helper.from_array(np.int64(trips), "n"))
    return b.model(f"y{depth}")


def test_loops_nest_up_to_a_limit_whatever_their_trips():
    x = normal(3)
    found = treadle.load(nested_loops(30, 1), backend="reference").run({"x30": x})
    np.testing.assert_array_equal(found["y30"], -x)
    lowered = treadle.load(nested_loops(3, 600), backend="cpu").lower({"x3": x})
    assert len(lowered.kernels) < 5
    with pytest.raises(UnsupportedError, match="more than 30 deep"):
        treadle.load(nested_loops(31, 1))


def test_a_huge_constant_is_not_computed_to_find_a_shape():
    b = Builder()
    ramp = b.Range(np.int64(0), np.int64(10**12), np.int64(1))
    model = b.model(b.Reshape(b.input("x", [3]), b.ReduceMax(ramp)))
    with pytest.raises(UnsupportedError, match=f"{10**12} elements, which is above the limit"):
        treadle.load(model, backend="reference").run({"x": normal(3)})


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    from treadle.plugins.onnx._reading import _tensors

    b, path, fill = Builder(), tmp_path / "m.onnx", _tensors._fill
    path.write_bytes(b.model(b.Add(b.input("x", [1]), normal(1 << 17))).SerializeToString())
    monkeypatch.setattr(_tensors, "_fill", lambda *given: (path.write_bytes(b""), fill(*given)))
    with pytest.raises(ModelError, match="cut short while it was being read"):
        treadle.load(path)


@pytest.mark.parametrize("depth", [101, 600])
def test_a_pipeline_that_nests_too_deeply_is_refused(tmp_path, depth):
    (tmp_path / "p.yaml").write_text("version: 1\npasses:\n" + "- " * depth + "x")
    with pytest.raises(PipelineError, match="nested more than 100 deep"):
        treadle.load(nested_loops(1, 1), pipeline=tmp_path / "p.yaml")


@pytest.mark.parametrize("enabled", [False, True])
def test_the_cycle_collector_is_left_as_it_was_found(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        treadle.jit(chain, backend="cpu").lower(normal(3), 2)
        with pytest.raises(UnsupportedError):
            treadle.load(nested_functions(31, 1))
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
