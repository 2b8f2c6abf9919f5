"""Values that decide shapes and branches, loops, functions, and inputs with defaults."""

import logging

import numpy as np
import onnxruntime
import pytest
from encoder import Builder
from onnx import AttributeProto, helper, numpy_helper
from targets import normal

import treadle
from treadle import InputError, ModelError, UnsupportedError


def subgraph(nodes, inputs, outputs, **arrays):
    """Each node is (op, inputs, output), with the inputs in one string."""
    made = [helper.make_node(op, reads.split(), [name]) for op, reads, name in nodes]
    infos = ([*map(helper.make_empty_tensor_value_info, n.split())] for n in (inputs, outputs))
    tensors = [numpy_helper.from_array(np.asarray(a), name) for name, a in arrays.items()]
    return helper.make_graph(made, "body", *infos, tensors)


def untyped(model):
    for output in model.graph.output:
        output.ClearField("type")
    return model


@pytest.fixture
def compare(caplog):
    """Runs calls against ONNX Runtime, and gives the number of compiles."""

    def run(proto, *calls, backend="reference", **options):
        session = onnxruntime.InferenceSession(untyped(proto).SerializeToString())
        model = treadle.load(proto, backend=backend, **options)
        caplog.clear()
        with caplog.at_level(logging.INFO, "treadle"):
            for given in calls:
                pairs = zip(model.run(given).values(), session.run(None, given), strict=True)
                for got, want in pairs:
                    np.testing.assert_allclose(got, want, 1e-5, 1e-6, strict=True)
        return sum("optimising" in record.message for record in caplog.records)

    return run


def test_a_shape_and_an_axis_may_be_inputs(compare):
    b = Builder(18)
    grid = b.Reshape(b.input("x", [12]), b.input("to", [None], np.int64))
    model = b.model(b.ReduceSum(grid, b.input("axis", [1], np.int64)))
    settings = [([3, 4], 0), ([4, 3], 0), ([3, 4], 1), ([2, -1, 2], 1), ([3, 4], 0), ([4, 3], 0)]
    calls = [
        {"x": normal(12, seed=k), "to": np.array(to), "axis": np.array([axis])}
        for k, (to, axis) in enumerate(settings)
    ]
    assert compare(model, *calls) == 3  # the rank and the axis are part of a program


def test_a_guard_sees_an_input_that_was_changed_in_place():
    b = Builder(18)
    model = treadle.load(b.model(b.ReduceSum(b.input("x", [2, 3]), b.input("axis", [1], np.int64))))
    given = {"x": normal(2, 3), "axis": np.array([0])}
    assert model.run(given)["v0"].shape == (1, 3)
    given["axis"][:] = 1
    assert model.run(given)["v0"].shape == (2, 1)


def test_one_program_serves_every_bound_that_the_data_gives(compare):
    b = Builder(18)
    length = b.ReduceSum(b.input("mask", ["n"], np.int64))
    model = b.model(b.Slice(b.input("x", ["n"]), np.array([0]), length))
    masks = [[1, 1, 0], [0, 1, 1], [1, 0, 0, 1, 0], [1] * 5000]
    calls = [{"x": normal(len(mask)), "mask": np.array(mask)} for mask in masks]
    assert compare(model, *calls, dynamic=True) == 1


def test_a_shape_may_mix_extents_and_values(compare):
    b = Builder()
    x = b.input("x", ["n", 6])
    to = b.Concat(b.Gather(b.Shape(x), np.array([0])), b.input("tail", [2], np.int64), axis=0)
    calls = [{"x": normal(n, 6), "tail": np.array([2, 3])} for n in (4, 1, 0, 7)]
    assert compare(b.model(b.Reshape(x, to)), *calls, dynamic=True) == 1


def sliced_weights(b, count):
    """A convolution needs to know its weights' shape, and `count` decides that."""
    weights = b.Slice(normal(40, 1, 1), np.array([0]), count)
    return b.model(b.Conv(b.input("x", [1, 1, 2]), weights))


def test_programs_for_values_are_dropped_when_long_unused(compare):
    b = Builder()
    model = sliced_weights(b, b.input("n", [1], np.int64))
    kept = 32  # programs for one shape
    # 1 stays in use, so it is 2 that has gone by the end.
    counts = [n for other in range(2, kept + 2) for n in (1, other)] + [1, 2]
    calls = ({"n": np.array([n]), "x": normal(1, 1, 2)} for n in counts)
    assert compare(model, *calls) == kept + 2


def test_a_structure_from_bulk_data_is_refused():
    b = Builder(18)
    model = sliced_weights(b, b.ReduceMax(b.input("ids", ["n"], np.int64)))
    loaded, x = treadle.load(model, backend="reference", dynamic=True), normal(1, 1, 2)
    assert loaded.run({"ids": np.ones(5, int), "x": x})["v2"].shape == (1, 1, 2)
    with pytest.raises(UnsupportedError, match=r"Conv node 'n2'.*only as the program runs"):
        loaded.run({"ids": np.ones(5000, int), "x": x})


@pytest.mark.parametrize(("to", "lengths", "compiles"), [(6, (3, 0, 200), 1), (3, (3, 9, 258), 2)])
def test_a_shape_in_a_narrow_integer_stays_symbolic_while_it_fits(compare, to, lengths, compiles):
    b = Builder()
    shape = b.Cast(b.Cast(b.Shape(b.input("x", ["n"])), to=to), to=7)
    calls = [{"x": normal(n)} for n in lengths]
    assert compare(b.model(b.ConstantOfShape(shape)), *calls, dynamic=True) == compiles


def branching(b, condition, then, otherwise, **arrays):
    return b.If(
        condition,
        then_branch=subgraph([(*then, "out")], "", "out", **arrays),
        else_branch=subgraph(
            [(*otherwise, "out")], "", "out", **{k: -a for k, a in arrays.items()}
        ),
    )


def test_an_input_chooses_a_branch_with_its_own_weights(compare):
    b = Builder()
    b.Neg(b.input("x", [100]), output="outer")
    flag = b.input("flag", [1], bool)
    model = b.model(branching(b, flag, ("Add", "outer w"), ("Mul", "x w"), w=normal(100, seed=1)))
    calls = [{"x": normal(100, seed=k), "flag": np.array([k % 2 == 0])} for k in range(2, 6)]
    assert compare(model, *calls, backend="cpu") == 1


def test_a_shape_chooses_a_branch(compare):
    b = Builder()
    is_long = b.Greater(b.Shape(b.input("x", ["n"])), np.array([3]))
    model = b.model(branching(b, is_long, ("Neg", "x"), ("ReduceSum", "x")))
    assert compare(model, *({"x": normal(n)} for n in (4, 9, 3, 1, 5)), dynamic=True) == 2


def test_branches_of_different_ranks_are_guarded_on_the_outcome_alone(compare):
    b = Builder()
    b.input("x", [3, 1])
    model = b.model(branching(b, b.Less(b.input("t", []), 0.0), ("Neg", "x"), ("Squeeze", "x")))
    calls = [{"x": normal(3, 1), "t": np.array(t, np.float32)} for t in (1, 2, -1, np.nan, -5)]
    assert compare(model, *calls) == 2


def on_bulk_data(then, otherwise):
    b = Builder()
    b.input("places", [2000], np.int64)
    return b.model(branching(b, b.Less(b.ReduceMin(b.input("x", [2000])), 0.0), then, otherwise))


def test_a_condition_from_bulk_data_fails_only_in_the_branch_that_it_takes(compare):
    model, x, places = (
        on_bulk_data(("Gather", "x places"), ("Neg", "x")),
        normal(2000),
        np.arange(2000),
    )
    calls = {"x": x, "places": places[::-1].copy()}, {"x": abs(x), "places": places + 9}
    assert compare(model, *calls) == 1
    with pytest.raises(InputError, match="out of range"):
        treadle.load(model, backend="reference").run({"x": x, "places": places + 9})


def test_a_condition_from_bulk_data_needs_equal_ranks():
    model = treadle.load(on_bulk_data(("MatMul", "x x"), ("Neg", "x")))
    with pytest.raises(UnsupportedError, match=r"If node.*float32\(2000,\).*dtype or rank"):
        model.run({"x": normal(2000), "places": np.arange(2000)})


def test_a_loop_runs_until_its_count_or_its_condition(compare):
    b = Builder(16)
    nodes = [("Mul", "carried x", "next"), ("Less", "trip last", "again"), ("Neg", "next", "row")]
    body = subgraph(nodes, "trip going carried", "again next row", last=3)
    for info, kind, shape in zip(body.input, (7, 9, 1), ([], [], [2]), strict=True):
        info.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))
    b.Loop(b.input("count", [], np.int64), np.True_, b.input("x", [2]), body=body, output="end")
    b.nodes[-1].output.append("rows")
    compare(b.model("end", "rows"), *({"count": np.array(n), "x": normal(2)} for n in (2, 9, 0)))


@pytest.mark.slow
def test_an_endless_loop_that_must_be_unrolled_is_refused():
    b = Builder(16)
    nodes = [("Mod", "trip two", "axis"), ("CumSum", "a axis", "b")]
    body = subgraph(nodes, "trip going a", "going b", two=2)
    model = treadle.load(b.model(b.Loop("", np.True_, b.input("x", [1, 1]), body=body)))
    with pytest.raises(UnsupportedError, match="must be unrolled, and runs over 1024 times"):
        model.run({"x": normal(1, 1)})


def test_a_scan_follows_its_axes_and_directions(compare):
    b = Builder(16)
    body = subgraph([("Add", "sum row", "next"), ("Neg", "next", "out")], "sum row", "next out")
    for info in body.input:
        info.type.CopyFrom(helper.make_tensor_type_proto(1, [2]))
    layout = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    b.Scan(normal(2), b.input("x", [2, "n"]), body=body, num_scan_inputs=1, output="end", **layout)
    b.nodes[-1].output.append("rows")
    compare(b.model("end", "rows"), {"x": normal(2, 3)}, {"x": normal(2, 1)})


def with_functions(model, *functions):
    model.opset_import.append(helper.make_opsetid("my", 1))
    model.ir_version = 10
    model.functions.extend(functions)
    return model


def function(name, inputs, *nodes, opset=18, **defaults):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("my", 1)]
    given = [helper.make_attribute(key, value) for key, value in defaults.items()]
    return helper.make_function("my", name, inputs, ["y"], nodes, opsets, attribute_protos=given)


def referring(node, name, target):
    node.attribute.append(
        AttributeProto(name=name, ref_attr_name=target, type=AttributeProto.FLOAT)
    )
    return node


def test_functions_nest_and_pass_on_attributes_and_absent_inputs(compare):
    scale = function(
        "Scale",
        ["x", "floor"],
        referring(helper.make_node("Constant", [], ["k"]), "value_float", "by"),
        helper.make_node("Mul", ["x", "k"], ["t"]),
        helper.make_node("Clip", ["t", "floor"], ["y"]),
        by=3.0,
    )
    call = referring(helper.make_node("Scale", ["x"], ["y"], domain="my"), "by", "factor")
    b = Builder(18)
    x = b.input("x", [5])
    outputs = (
        b.Scale(x, 0.5, domain="my"),
        b.Outer(x, domain="my"),
        b.Outer(x, factor=7.0, domain="my"),
    )
    model = with_functions(b.model(*outputs), scale, function("Outer", ["x"], call, factor=-2.0))
    compare(model, {"x": normal(5)})


def test_an_op_that_a_function_lacks_is_named_and_so_is_recursion():
    b = Builder(18)
    model = b.model(b.Own(b.input("x", [2]), domain="my"))
    with_functions(model, function("Own", ["x"], helper.make_node("Frob", ["x"], ["y"])))
    with pytest.raises(UnsupportedError, match=r"Frob \(1 node in my.Own\)"):
        treadle.load(model)
    model.functions[0].node[0].op_type, model.functions[0].node[0].domain = "Own", "my"
    with pytest.raises(ModelError, match=r"my\.Own calls itself"):
        treadle.load(model)


def without_converters(monkeypatch, *ops):
    from treadle.plugins.onnx._importer import OnnxImporter

    read = OnnxImporter.read
    monkeypatch.setattr(
        OnnxImporter,
        "read",
        lambda self, source, table: read(self, source, {k: table[k] for k in table.keys() - ops}),
    )


@pytest.mark.parametrize(
    ("op", "opset", "attributes"),
    [
        ("Softmax", 13, {}),
        ("Softmax", 18, {"axis": 0}),
        ("LogSoftmax", 13, {"axis": 1}),
        ("MeanVarianceNormalization", 13, {}),
        ("MeanVarianceNormalization", 18, {"axes": [1]}),
    ],
)
def test_an_op_with_no_converter_gets_the_standards_definition(
    compare, monkeypatch, op, opset, attributes
):
    without_converters(monkeypatch, op)
    b = Builder(opset)
    model = b.model(getattr(b, op)(b.input("x", ["n", 3, 4, 5]), **attributes))
    compare(model, {"x": normal(2, 3, 4, 5)}, dynamic=True)


def test_an_op_that_a_definition_lacks_is_named(monkeypatch):
    without_converters(monkeypatch, "Softmax", "Exp")
    b = Builder(18)
    with pytest.raises(UnsupportedError, match=r"Softmax node 'n0': its definition.*Exp \(1 node"):
        treadle.load(b.model(b.Softmax(b.input("x", [2])))).run({"x": normal(2)})


def test_an_old_opset_is_read_only_where_it_means_the_same():
    b = Builder(6)
    model = treadle.load(b.model(b.Not(b.input("x", [1], bool))), backend="reference")
    assert model.run({"x": [True]})["v0"].tolist() == [False]
    with pytest.raises(UnsupportedError, match="has opset 6"):
        treadle.load(b.model(b.And("x", "x")))


@pytest.mark.parametrize(("opset", "mode"), [(7, "nearest"), (8, "linear")])
def test_an_image_model_of_opset_7_or_8(opset, mode):
    b = Builder(opset)
    statistics = [np.abs(normal(2, seed=seed)) for seed in range(4)]
    normed = b.BatchNormalization(b.input("x", [1, 2, 6, 5]), *statistics, spatial=1)
    pooled = b.MaxPool(b.PRelu(normed, normal(2, 1, 1)), kernel_shape=[2, 2])
    grown = b.Upsample(b.Dropout(pooled, ratio=0.3), scales=[1.0, 1.0, 2.0, 1.5], mode=mode)
    model, feeds = b.model(b.Softmax(b.Sum(grown, grown))), {"x": normal(1, 2, 6, 5)}
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    (got,) = treadle.load(model, backend="reference").run(feeds).values()
    np.testing.assert_allclose(got, want, 1e-5, 1e-7, strict=True)


def test_a_scan_of_opset_8_is_refused():
    b = Builder(8)
    body = subgraph([("Neg", "row", "negated")], "row", "negated")
    model = untyped(b.model(b.Scan("", b.input("x", [1, 3, 2]), body=body, num_scan_inputs=1)))
    with pytest.raises(UnsupportedError, match="batch axis"):
        treadle.load(model, backend="reference").run({"x": normal(1, 3, 2)})


def test_an_initializer_that_is_an_input_is_a_default(compare):
    b = Builder()
    total = b.Add(b.input("x", [100]), normal(100, seed=1))
    model = b.model(b.Reshape(total, np.array([4, 25])))
    b.input("w0", [100]), b.input("w1", [2], np.int64)
    model.graph.input.extend(b.inputs[1:])
    x = {"x": normal(100)}
    compare(model, x, x | {"w0": normal(100, seed=2)}, x | {"w1": np.array([10, 10])}, x)
    loaded = treadle.load(model)
    assert [[i.name for i in part] for part in (loaded.inputs, loaded.optional_inputs)] == [
        ["x"],
        ["w0", "w1"],
    ]
    loaded = treadle.load(model, backend="reference", dynamic={"w0": 0})
    assert loaded.run(x)["v1"].shape == (4, 25)
    with pytest.raises(InputError, match=r"'w0' has shape \(3,\)"):
        loaded.run(x | {"w0": normal(3)})
