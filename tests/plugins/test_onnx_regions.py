"""ONNX's If, Loop and Scan as regions, and sequences and optionals, against ONNX Runtime."""

import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import helper, parser
from targets import normal

import treadle
from treadle import InputError, ModelError, UnsupportedError
from treadle.ir import Gather, nested_nodes
from treadle.plugins.onnx import backend as onnx_backend

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 last = {-1},
    int64[1] zeros = {0}, int64[1] ones = {1}, float nought = {0}, bool yes = {1},
    int64 endless = {9223372036854775807}>"""


def parse(signature, nodes):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return parser.parse_model(f"{header} test {signature} {CONSTANTS} {{ {nodes} }}")


def assert_same(got, want):
    if isinstance(want, np.ndarray):
        np.testing.assert_allclose(got, want, 1e-5, 1e-5, strict=True)
    elif want is None:
        assert got is None
    else:
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_same(*pair)


class Compared:
    """Each call is checked against ONNX Runtime."""

    def __init__(self, proto, backend, caplog):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        self.model, self.caplog = treadle.load(proto, backend=backend, dynamic=True), caplog

    def __call__(self, **feeds):
        assert_same([*self.model.run(feeds).values()], self.session.run(None, feeds))

    def fails(self, message, **feeds):
        with pytest.raises(InputError, match=message):
            self.model.run(feeds)

    @property
    def compiles(self):
        return sum("optimising" in record.message for record in self.caplog.records)


@pytest.fixture(params=["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def compared(request, caplog):
    caplog.set_level("INFO", "treadle")
    return lambda signature, nodes: Compared(parse(signature, nodes), request.param, caplog)


def test_branches_may_differ_in_shape_and_only_one_runs(compared):
    run = compared(
        "(float[n] x, int64[m] places) => (float[?] y)",
        """least = ReduceMin<keepdims = 0>(x)
        is_negative = Less(least, nought)
        chosen = If(is_negative) <
            then_branch = g () => (float[?] a) { a = Gather(x, places) },
            else_branch = g () => (float[?] b) { b = Neg(x) }>
        y = Add(chosen, least)""",
    )
    run(x=normal(2000), places=np.array([5, 1999]))
    run(x=abs(normal(30)), places=np.array([5, 1999, 0]))
    run.fails("out of range", x=normal(30), places=np.array([5, 1999]))
    assert run.compiles == 1


@pytest.mark.parametrize("sides", [("then", "else"), ("else", "then")])
def test_a_branch_that_does_not_fit_the_shapes_fails_only_if_it_is_taken(compared, sides):
    run = compared(
        "(float[?] x, float[?] w, bool flag) => (float[?] y)",
        f"""y = If(flag) <
            {sides[0]}_branch = g () => (float[?] a) {{ a = Add(x, w) }},
            {sides[1]}_branch = g () => (float[?] b) {{ b = Neg(x) }}>""",
    )
    for length in (3, 0):
        feeds = {"x": normal(length), "w": normal(4)}
        run(**feeds, flag=np.array(sides[0] == "else"))
        run.fails("cannot run: Add node.*broadcast", **feeds, flag=np.array(sides[0] == "then"))


def test_a_guard_decides_a_branch_whose_result_a_later_op_must_know(compared):
    run = compared(
        "(float[2, 3] x, bool flag) => (float[?] y)",
        """axes = If(flag) <
            then_branch = g () => (int64[1] a) { a = Identity(zeros) },
            else_branch = g () => (int64[1] b) { b = Identity(ones) }>
        y = ReduceSum<keepdims = 0>(x, axes)""",
    )
    for flag in (True, False, True):
        run(x=normal(2, 3), flag=np.array(flag))
    assert run.compiles == 2


def test_a_squeeze_that_only_the_data_can_decide_is_taken_to_apply(compared):
    run = compared(
        "(float[n] x) => (float[] y)",
        """is_positive = Less(nought, x)
        kept = Compress(x, is_positive)
        count = Shape(kept)
        is_one = Equal(count, ones)
        y = If(is_one) <
            then_branch = g () => (float[] a) { a = Squeeze(kept, zeros) },
            else_branch = g () => (float[] b) { b = Identity(kept) }>""",
    )
    run(x=np.float32([-1, 2, -3]))
    run.fails("needs it to be 1", x=np.float32([1, 2, -3]))


def test_the_counter_indexes_and_slices_with_no_gather(compared):
    run = compared(
        "(float[n, 5] x, int64 count) => (float[5] total, float[?, 1, 5] rows)",
        """first = Gather(x, zero)
        total, rows = Loop(count, yes, first) <
            body = g (int64 i, bool go, float[5] sum) => (bool on, float[5] next, float[1, 5] row) {
                on = Identity(go)
                picked = Gather(x, i)
                next = Add(sum, picked)
                start = Unsqueeze(i, zeros)
                stop = Add(start, ones)
                row = Slice(x, start, stop, zeros)
            }>""",
    )
    for length, count in ((4, 3), (1500, 1500), (7, 0), (7, -2), (1, 1)):
        run(x=normal(length, 5) / 50, count=np.array(count))
    assert run.compiles == 1
    feeds = {"x": normal(4, 5), "count": np.array(5)}
    run.fails("out of range", **feeds)
    assert not any(isinstance(n, Gather) for n in nested_nodes(run.model._request(feeds).graph))


def test_a_condition_ends_a_loop_whose_state_grows(compared):
    run = compared(
        "(float[1] x, float goal) => (float[?] all, float[?] sums)",
        """go = Less(nought, goal)
        all, sums = Loop(endless, go, x) <
            body = g (int64 i, bool c, float[?] old) => (bool on, float[?] new, float sum) {
                mean = ReduceMean(old)
                more = Add(mean, x)
                new = Concat<axis = 0>(old, more)
                sum = ReduceSum<keepdims = 0>(new)
                on = Less(sum, goal)
            }>""",
    )
    for goal in (10, 0, 400, 1):
        run(x=np.float32([1]), goal=np.array(goal, np.float32))
    assert run.compiles == 1


def test_loops_nest_and_hold_branches_on_their_counters(compared):
    run = compared(
        "(float[n] x) => (float[?] y)",
        """n = Size(x)
        y = Loop(n, "") <body = g (int64 i, bool c) => (bool c, float sum) {
            sum = Loop(i, "", nought) <
                body = g (int64 j, bool d, float old) => (bool d, float new) {
                odd = Mod(j, two)
                is_odd = Equal(odd, one)
                term = Gather(x, j)
                new = If(is_odd) <
                    then_branch = g () => (float a) { a = Sub(old, term) },
                    else_branch = g () => (float b) { b = Add(old, term) }>
            }>
        }>""",
    )
    for length in (5, 1, 12):
        run(x=normal(length))
    assert run.compiles == 1


def test_a_scan_takes_any_length(compared):
    run = compared(
        "(float[3] start, float[3, n] x, float[n] w) => (float[3] end, float[3, ?] rows)",
        """end, rows = Scan(start, x, w) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = g (float[3] old, float[3] a, float b) => (float[3] new, float[3] out) {
                scaled = Mul(old, b)
                new = Add(scaled, a)
                out = Neg(new)
            }>""",
    )
    for length in (4, 1, 1100):
        run(start=normal(3), x=normal(3, length), w=normal(length) / 4)
    assert run.compiles == 1


def test_a_first_trip_that_changes_a_rank_runs_ahead_of_the_loop(compared):
    proto = parse(
        "(float[n, 4] x) => (float[4] y, float[?] sums)",
        """shape = Shape(x)
        n = Gather(shape, zero)
        y, sums = Loop(n, yes, nought) <
            body = g (int64 i, bool c, old) => (bool c, new, float sum) {
            row = Gather(x, i)
            new = Add(old, row)
            sum = ReduceSum<keepdims = 0>(new)
        }>""",
    )
    model, x = treadle.load(proto, backend="reference", dynamic=True), normal(1100, 4) / 99
    assert_same([*model.run({"x": x}).values()], [x.sum(0), x.sum(1).cumsum()])


def test_a_loop_whose_counter_is_an_axis_is_unrolled(compared):
    run = compared(
        "(float[2, 3, 4] x, int64 count) => (float[2, 3, 4] y)",
        """y = Loop(count, yes, x) <
            body = g (int64 i, bool c, float[2, 3, 4] old) => (bool c, float[2, 3, 4] new) {
                new = CumSum(old, i)
            }>""",
    )
    for count in (3, 0):
        run(x=normal(2, 3, 4), count=np.array(count))


GATHERING = """empty = SequenceEmpty()
    items = Loop(count, yes, empty) <
        body = g (int64 i, bool c, seq(float[]) old) => (bool on, seq(float[]) new) {{
            at = Unsqueeze(i, zeros)
            stop = Add(at, ones)
            item = Slice(x, {start}, stop, zeros)
            new = SequenceInsert(old, item{place})
            peak = ReduceMax<keepdims = 0>(item)
            on = Less(peak, bound)
        }}>
    length = SequenceLength(items)
    newest = SequenceAt(items, last)
    joined = ConcatFromSequence<axis = 0>(items)"""


@pytest.mark.parametrize(("start", "place"), [("at", ""), ("zeros", ""), ("zeros", ", zero")])
def test_a_loop_adds_to_a_sequence_for_as_long_as_the_data_says(compared, start, place):
    run = compared(
        """(float[n, 3] x, int64 count, float bound)
        => (seq(float[]) items, int64 length, float[?, 3] newest, float[?, 3] joined)""",
        GATHERING.format(start=start, place=place),
    )
    x = np.arange(120, dtype=np.float32).reshape(40, 3)
    for count, bound in ((9, 1000), (40, 70), (5, 0)):
        run(x=x, count=np.array(count), bound=np.array(bound, np.float32))
    assert run.compiles == 1
    run.fails("sequence", x=x, count=np.array(0), bound=np.array(0, np.float32))


def test_lists_go_in_and_out_and_a_loop_may_index_them(compared):
    run = compared(
        """(seq(float[]) given, int64 at)
        => (seq(float[]) edited, seq(float[]) mapped, float[?] sums)""",
        """item = SequenceAt(given, at)
        longer = SequenceInsert(given, item, one)
        edited = SequenceErase(longer, zero)
        mapped = SequenceMap(edited, nought) <
            body = g (float[?, ?] a, float b) => (float[?, ?] c) { c = Max(a, b) }>
        length = SequenceLength(given)
        sums = Loop(length, "") <body = g (int64 i, bool c) => (bool c, float sum) {
            each = SequenceAt(given, i)
            sum = ReduceSum<keepdims = 0>(each)
        }>""",
    )
    given = [normal(2, 3), normal(0, 4), normal(5, 1)]
    run(given=given, at=np.array(-1))
    run(given=given[:1], at=np.array(0))
    run.fails("out of range", given=given, at=np.array(3))
    run.fails("give a list", given=given[0], at=np.array(0))
    run.fails(r"'given\[1\]' has dtype int64", given=[given[0], np.arange(2)], at=np.array(0))
    run.fails("missing input: 'given'", at=np.array(0))
    run.model = pickle.loads(pickle.dumps(run.model))
    run(given=given[:1], at=np.array(0))


@pytest.mark.parametrize(
    "split",
    ["<axis = 1, keepdims = 0>(x)", "<axis = 0, keepdims = 0>(x, one)", "<axis = -1>(x, two)"],
)
def test_a_split_of_any_length_is_mapped_and_joined(compared, split):
    run = compared(
        "(float[3, n] x) => (seq(float[]) fewer, float[?] y)",
        f"""pieces = SplitToSequence{split}
        mapped = SequenceMap(pieces) <body = g (float[] a) => (float[] b) {{ b = Neg(a) }}>
        fewer = SequenceErase(mapped, zero)
        y = ConcatFromSequence<axis = -1>(mapped)""",
    )
    for length in (5, 40, 1):
        run(x=normal(3, length))
    assert run.compiles == 1


@pytest.mark.parametrize("lengths", ["given", "units"])
def test_a_split_into_any_number_of_pieces_compiles_once(compared, lengths):
    run = compared(
        "(float[3, n] x, int64[k] given) => (seq(float[]) pieces)",
        f"""count = Shape<start = 1>(x)
        units = ConstantOfShape<value = int64[1] {{1}}>(count)
        pieces = SplitToSequence<axis = 1>(x, {lengths})""",
    )
    for given in ([2, 1, 4], [3], [1, 2] * 20, [2, 0, 1, 0]):
        run(x=normal(3, sum(given)), given=np.array(given))
    assert run.compiles == 1
    if lengths == "given":
        run.fails("add up", x=normal(3, 5), given=np.array([2, 2]))
        run.fails("split", x=normal(3, 5), given=np.array([-1, 3, 3]))


def test_the_most_that_a_mask_could_keep_makes_no_guard(compared):
    run = compared(
        "(float[n] x, bool[n] keep) => (float[?] first, float[2, 3] grid)",
        """kept = Compress(x, keep)
        stop = Constant<value_ints = [20]>()
        first = Slice(kept, zeros, stop)
        shape = Constant<value_ints = [2, 3]>()
        grid = Reshape(kept, shape)""",
    )
    for length in (50, 10, 6):
        run(x=normal(length), keep=np.arange(length) < 6)
    assert run.compiles == 1


def test_a_branch_that_extends_a_cache_compiles_once_from_an_empty_one(compared):
    run = compared(
        "(float[n] x, float[p] past, bool has_past) => (float[?] present)",
        """present = If(has_past) <
            then_branch = g () => (float[?] a) { a = Concat<axis = 0>(past, x) },
            else_branch = g () => (float[?] b) { b = Identity(x) }>""",
    )
    for new, old in ((4, 0), (1, 4), (1, 5), (3, 0)):
        run(x=normal(new), past=normal(old), has_past=np.array(old > 0))
    assert run.compiles == 1


def test_sequences_and_optionals_pass_through_a_branch(compared):
    run = compared(
        """(float[n] x, optional(float[?]) extra, bool flag)
        => (seq(float[]) items, optional(float[?]) maybe, bool has)""",
        """is_given = OptionalHasElement(extra)
        y = If(is_given) <
            then_branch = g () => (float[?] a) { a = OptionalGetElement(extra) },
            else_branch = g () => (float[?] b) { b = Neg(x) }>
        items, maybe = If(flag) <
            then_branch = g () => (seq(float[]) s, optional(float[?]) o) {
                s = SequenceConstruct(x, y)
                o = Optional<type: type_proto = float[?]>()
            },
            else_branch = g () => (seq(float[]) t, optional(float[?]) p) {
                t = SequenceConstruct(y)
                p = Optional(y)
            }>
        has = OptionalHasElement(maybe)""",
    )
    for flag in (True, False):
        run(x=normal(3), extra=normal(5, seed=1), flag=np.array(flag))
        run(x=normal(3), extra=None, flag=np.array(flag))
    assert run.compiles == 2


def test_what_cannot_be_read_or_joined_fails_the_call(compared):
    run = compared(
        "(float[?] x, float[?] w, bool flag, bool keep) => (float[?, ?] y)",
        """maybe = If(keep) <
            then_branch = g () => (optional(seq(float[])) o) {
                items = If(flag) <
                    then_branch = g () => (seq(float[]) s) { s = SequenceConstruct(x, w) },
                    else_branch = g () => (seq(float[]) t) { t = SequenceConstruct(w) }>
                o = Optional(items)
            },
            else_branch = g () => (optional(seq(float[])) p) {
                p = Optional<type: type_proto = seq(float[])>()
            }>
        found = OptionalGetElement(maybe)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(found)""",
    )
    feeds, yes, no = {"x": normal(3), "w": normal(4)}, np.array(True), np.array(False)
    run(**feeds, flag=no, keep=yes)
    run.fails("differ on axis 0", **feeds, flag=yes, keep=yes)
    run.fails("optional that is read is empty", **feeds, flag=no, keep=no)


@pytest.mark.parametrize("other", ["SequenceEmpty()", "SplitToSequence<axis = 7>(x)"])
def test_a_branch_may_give_nothing_but_an_empty_sequence(other):
    proto = parse(
        "(float[2] x, bool flag) => (seq(float[]) y)",
        f"""y = If(flag) <
            then_branch = g () => (seq(float[]) a) {{ a = SequenceEmpty() }},
            else_branch = g () => (seq(float[]) b) {{ b = {other} }}>""",
    )
    model = treadle.load(proto, backend="reference")
    assert model.run({"x": normal(2), "flag": np.array(True)}) == {"y": []}
    if "axis" in other:
        with pytest.raises(InputError, match="axis 7"):
            model.run({"x": normal(2), "flag": np.array(False)})


def test_a_recurrent_layer_takes_a_length_that_the_data_decides(compared):
    run = compared(
        """(float[n, 2, 3] x, bool[n] keep, float[2, 12, 3] w, float[2, 12, 4] r)
        => (float[?, 2, 2, 4] y, float[2, 2, 4] h)""",
        """kept = Compress<axis = 0>(x, keep)
        y, h = GRU<hidden_size = 4, direction = "bidirectional">(kept, w, r)""",
    )
    weights = {"w": normal(2, 12, 3), "r": normal(2, 12, 4) / 2}
    for length in (5, 40):
        run(x=normal(length, 2, 3), keep=np.arange(length) % 3 > 0, **weights)
    assert run.compiles == 1


def test_other_ops_and_undeclared_outputs_take_only_tensors():
    def run(signature, nodes):
        treadle.load(parse(signature, nodes), backend="reference").run({"x": normal(2)})

    with pytest.raises(ModelError, match=r"Neg node.*input 0 must be a tensor, not a sequence"):
        run("(float[2] x) => (float[2] y)", "s = SequenceConstruct(x) y = Neg(s)")
    with pytest.raises(UnsupportedError, match="must declare it"):
        run("(float[2] x) => (y)", "y = SequenceConstruct(x)")


def test_the_backend_runs_a_node_on_a_list():
    node, x = helper.make_node("SequenceInsert", ["s", "x"], ["y"]), normal(2)
    assert_same(onnx_backend.run_node(node, [[-x], x], backend="reference").y, [-x, x])
