"""Loops, branches and stages as text: how it reads, and that loaded text stays in its arrays."""

import numpy as np
import pytest
from control_graphs import graph_of, recurrence
from targets import normal

import treadle
from treadle import InputError, IRError, ModelError, ops
from treadle.ir import DType, Gather, Stage, format_graph, nested_nodes, parse_graph, staged
from treadle.pipeline import digest

X = np.arange(4, dtype=np.float32)

EVERY_FORM = """\
version 1
size n
size trip at run time
size count at run time
size merged at run time
graph(%0: float32(n), %1: int64(), %2: bool()) {
  %3: bool(), %4: float32(n) = loop trip < n while %5 carry (%5: bool() = %2, %6: float32(n) = %0) {
    %7: float32(n) = neg(%6)
    return %5, %7
  }
  %8: bool(count, 0) = bind count to %1
  %9: float32(merged) = stage with (
    %10: bool(count, 0) = %8,
    %11: bool() = %3,
    %12: float32(n) = %4,
  ) {
    require n - count >= 0 else IndexError("too many")
    %13: float32(merged) = cond %11 merging (merged) with (%14: float32(n) = %12) {
      %15: float32(count) = view(%14, axes=[i0 < count], indices=[i0])
      return %15
    } else {
      return %14
    }
    return %13
  }
  return %4, %9
}"""


@pytest.fixture
def load(tmp_path):
    def from_text(text, backend="reference", **options):
        (path := tmp_path / "graph.tir").write_text(text)
        model = treadle.load(path, backend=backend, **options)

        def run(*arrays):
            feeds = {info.name: array for info, array in zip(model.inputs, arrays, strict=True)}
            return [*model.run(feeds).values()]

        run.model = model
        return run

    return from_text


def test_every_form_reads_back_as_it_was_written_and_runs(load):
    assert format_graph(parse_graph(EVERY_FORM)) == EVERY_FORM
    run = load(EVERY_FORM, dynamic=True)
    assert run(X[:3], np.array(2), np.array(True))[1].tolist() == [0, -1]
    assert run(X, np.array(2), np.array(False))[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(IndexError, match="too many"):
        run(X, np.array(5), np.array(True))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("while %5", "while %6", "7:52: '%6' must be the first value"),
        ("return %5, %7", "return %5", "carries 2 values, but returns 1"),
        ("neg(%6)", "neg(%0)", "no value named '%0'"),
        (" merging (merged)", "", "need a size for each"),
        ("bind count", "bind cuont", "no size named 'cuont'"),
    ],
)
def test_a_mistake_in_a_region_is_named(old, new, message):
    with pytest.raises(IRError, match=message):
        parse_graph(EVERY_FORM.replace(old, new))


def test_a_size_that_the_graph_binds_must_be_declared_so(load):
    with pytest.raises(ModelError, match="size trip at run time"):
        load(EVERY_FORM.replace("trip at run time", "trip"))


def in_a_loop(lines, trips="n"):
    return f"""size n size t at run time graph(%x: float32(n)) {{
      %y = loop t < {trips} carry (%a = %x) with (%b = %x) {{ {lines} return %c }} return %y }}"""


def in_a_stage(lines):
    return f"""size n size k at run time graph(%x: float32(n), %k: int64()) {{
      %w = bind k to %k  %y = stage with (%v = %w, %a = %x) {{ {lines} return %c }} return %y }}"""


def copying(source, target):
    return f"""%e = view(%b, axes=[], indices=[{source}])
      %c = "treadle/update"(%a, %e, axes=[], indices=[{target}])"""


def test_what_the_trips_prove_costs_no_test(load):
    run = load(in_a_loop(copying("t", "n - 1 - t")), dynamic=True)
    assert run(X)[0].tolist() == [3, 2, 1, 0]
    graph = run.model.lower({"x": X}).graph
    assert not any(isinstance(node, Stage) for node in nested_nodes(graph))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("places", "message"),
    [(("t + 1", "t"), "a view reads outside"), (("t", "t - 1"), "an update writes outside")],
)
def test_a_counter_that_strays_fails_the_call(load, backend, places, message):
    with pytest.raises(IndexError, match=message):
        load(in_a_loop(copying(*places)), backend)(X)


@pytest.mark.parametrize(
    ("fields", "good", "expected", "bad"),
    [
        ("axes=[i0 < k], indices=[i0]", 4, [0, 1, 2, 3], 5),
        ("axes=[i0 < k], indices=[i0 + 7]", 0, [], 1),
        ("axes=[i0 < 2], indices=[k - i0]", 1, [1, 0], 0),
        ("axes=[i0 < k - 2], indices=[0]", 3, [0], 1),
        ("axes=[i0 < k], indices=[i0 % 5]", 4, [0, 1, 2, 3], 5),
        ("axes=[i0 < 6], indices=[2*i0], mask=[k - i0]", 1, [0, 2, 0, 0, 0, 0], 2),
    ],
)
def test_a_view_under_a_run_time_size_fails_just_when_it_strays(load, fields, good, expected, bad):
    run = load(in_a_stage(f"%c = view(%a, {fields})"))
    assert run(X, np.array(good))[0].tolist() == expected
    with pytest.raises(InputError, match=r"reads outside|extent is negative"):
        run(X, np.array(bad))


def test_a_remainder_does_not_fit_an_empty_axis(load):
    text = (
        "size n graph(%x: float32(n)) { %y = view(%x, axes=[i0 < 3], indices=[i0 % n]) return %y }"
    )
    run = load(text, dynamic=True)
    assert run(X[:2])[0].tolist() == [0, 1, 0]
    with pytest.raises(InputError, match="reads outside"):
        run(X[:0])


def writing(axes, index):
    return f"""%e = view(%b, axes=[{axes}], indices=[0])
      %c = "treadle/update"(%a, %e, axes=[{axes}], indices=[{index}])"""


@pytest.mark.parametrize(
    ("axes", "index"),
    [
        ("i0 < 2", "0"),
        ("i0 < 2", "t*i0"),
        ("i0 < t", "i0 // 2"),
        ("i0 < 2, i1 < 2", "i0 + i1 + t"),
        ("i0 < 2, i1 < t", "i0 + i1"),
    ],
)
def test_an_update_whose_indices_collide_is_refused(load, axes, index):
    with pytest.raises(InputError, match="two elements to one place"):
        load(in_a_loop(writing(axes, index), trips=3))(np.ones(9, np.float32))


@pytest.mark.parametrize(
    ("axes", "index", "written"),
    [
        ("i0 < 2, i1 < t", "t*i0 + i1", [0, 1, 2, 3]),
        ("i0 < 2*t", "i0 // 2 + 4*(i0 % 2)", [0, 1, 4, 5]),
        ("i0 < 3, i1 < 2", "2*i0 + 3*i1", [0, 2, 3, 4, 5, 7]),
    ],
)
def test_an_update_whose_indices_differ_is_accepted(load, axes, index, written):
    x = np.arange(9, dtype=np.float32) + 1
    (y,) = load(in_a_loop(writing(axes, index), trips=3))(x)
    assert np.flatnonzero(y == 1).tolist() == written


def test_a_size_cannot_outlive_the_branch_that_binds_it(load):
    arm = "{ %w = bind k to %a return %w }"
    text = f"""size k at run time graph(%f: bool(), %n: int64()) {{
      %y = cond %f with (%a = %n) {arm} else {arm} return %y }}"""
    with pytest.raises(InputError, match="leaves the branch"):
        load(text)(np.array(True), np.array(1))


def kept_rows(x, w):
    def step(_, going, place):
        return ops.less(place, 3), ops.add(place, 1), Gather(x, place, 0).output()

    *_, rows = ops.loop(step, [ops.constant(True), ops.constant(0, DType.INT64)], tested=True)
    return [ops.matmul(ops.concatenate([rows, rows], 1), w)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("build", [recurrence, kept_rows])
def test_the_text_of_a_sound_graph_loads_again(load, build, dynamic):
    arrays = normal(5, 3, 4), normal(4, 4)
    graph = staged(graph_of(build, *arrays, open_rows=True))
    expected = treadle.compile(graph, backend="reference")(*arrays)
    for got, wanted in zip(
        load(format_graph(graph), dynamic=dynamic)(*arrays), expected, strict=True
    ):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("use", [format_graph, digest, lambda g: g.evaluate([np.array(2)], {})])
def test_a_graph_that_is_not_staged_says_what_to_do(use):
    graph = graph_of(lambda n: [ops.arange(ops.run_time_size(n))], np.array(2))
    with pytest.raises(IRError, match=r"treadle\.ir\.staged"):
        use(graph)
    use(staged(graph))
