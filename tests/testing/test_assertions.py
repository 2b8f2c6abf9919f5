"""The assertions catch faulty passes and schedulers, and pass the built-in ones."""

import collections

import attrs
import numpy as np
import pytest
from diagnosis import faulty
from targets import normal

import treadle
from treadle import InputError, PipelineError, ops
from treadle.diagnosis._case import Case
from treadle.ir import (
    UNHASHED,
    Barrier,
    Composite,
    DType,
    Graph,
    Input,
    Kernel,
    Op,
    TensorType,
    Value,
    format_graph,
)
from treadle.pipeline import GraphPass, KernelPass, Scheduler, digest
from treadle.pipeline._config import load_pipeline
from treadle.plugins.memory._prepared import LimitPrepared
from treadle.runtime._compiling._compiler import Compiler
from treadle.schedule import Schedule
from treadle.testing import (
    MiscompileError,
    Sample,
    assert_keeps_contracts,
    assert_preserves_values,
    random_control_flow,
    random_graph,
    random_kernel,
)

slow = pytest.mark.slow
both = pytest.mark.parametrize("check", [assert_preserves_values, assert_keeps_contracts])


@attrs.frozen
class Scaled(Composite):
    name = "scaled"

    source: Value
    factor: float = attrs.field(metadata=UNHASHED)

    def decompose(self):
        return [ops.elementwise(Op.MUL, self.source, self.factor)]


@attrs.frozen
class Named(Composite):
    name = "named"

    source: Value
    op: str = attrs.field(default="NEG", metadata=UNHASHED)

    def decompose(self):
        return [ops.elementwise(Op[self.op], self.source)]


@attrs.frozen
class Noted(Composite):
    name = "noted"

    source: Value
    note: str = attrs.field(default="a negation", metadata=UNHASHED)

    def decompose(self):
        return [ops.elementwise(Op.NEG, self.source)]


def raising(make):
    class Raise(GraphPass):
        name = "raise"

        def rewrite(self, node):
            return make(*node.operands).output() if getattr(node, "op", 0) is Op.NEG else None

    return Raise()


@attrs.frozen
class Restless(GraphPass):
    name = "restless"
    runs = iter(range(1, 10**6))

    def rewrite(self, node):
        return ops.elementwise(Op.MIN, node.output(), 1e6 * next(self.runs))


class Stateful(faulty.Swap):
    def __init__(self):
        self.__dict__["threshold"] = 3


@attrs.frozen
class ByLabel(KernelPass):
    name = "by-label"

    def run(self, kernel, context):
        return attrs.evolve(kernel, body=kernel.body + (Barrier(),) * (kernel.label == "random"))


@attrs.frozen
class Waits(faulty.Subtractions):
    name = "waits"

    def candidates(self, group, traits):
        yield [attrs.evolve(k, body=(Barrier(), *k.body)) for k in Schedule(group).lower(traits)]


@attrs.frozen
class SecondGuess(faulty.Subtractions):
    name = "second-guess"

    def candidates(self, group, traits):
        yield Schedule(group)
        yield from super().candidates(group, traits)


@pytest.mark.parametrize(
    ("subject", "symptom", "most"),
    [
        (faulty.Swap(), "changes a value", 1),
        (faulty.ChannelsLast(), "changes a value|was replaced by type", 2),
        (faulty.Peephole(), "differs in", 1),
        pytest.param(faulty.FarLoads(), "goes outside its buffer", 1, marks=slow),
        pytest.param(faulty.EarlyLaunches(), "differs in|out of range", 3, marks=slow),
        (faulty.Subtractions(), "differs in", 1),
        (faulty.Touchy(), "IndexError", 2),
        pytest.param(SecondGuess(), "(?s)differs in.*candidate 1", 1, marks=slow),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_random_programs_catch_a_change_of_values(subject, symptom, most):
    with pytest.raises(MiscompileError, match=symptom) as caught:
        assert_preserves_values(subject)
    assert repr(subject.name) in caught.value.culprit
    assert len(caught.value.graph.nodes) <= most


@pytest.mark.parametrize(
    ("subject", "after", "symptom"),
    [
        (faulty.FewerBarriers(), "barriers", "race on local buffer"),
        (Waits(), None, "writes a barrier"),
        (faulty.Tag(), None, "set cannot be hashed, in Tagged.tags"),
        (faulty.InPlace(), None, "changed its input"),
        (ByLabel(), None, "renamed"),
        (Stateful(), None, "Stateful.threshold outside its attrs fields"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
@pytest.mark.slow
def test_random_programs_catch_a_broken_contract(subject, after, symptom):
    with pytest.raises(MiscompileError, match=symptom) as caught:
        assert_keeps_contracts(subject, after=after)
    assert repr(subject.name) in caught.value.culprit
    assert len(caught.value.graph.nodes) == 1


@pytest.mark.parametrize(
    ("subject", "symptom"),
    [
        (raising(lambda x: Scaled(x, -1.0)), "leaves Scaled.factor out of the hash"),
        (raising(Named), "leaves Named.op out of the hash"),
        (Restless(), "not deterministic"),
    ],
)
def test_a_function_of_ones_own_catches_a_broken_hash(subject, symptom):
    assert_preserves_values(raising(Noted), np.negative, normal(3))
    with pytest.raises(MiscompileError, match=symptom) as caught:
        assert_keeps_contracts(subject, lambda x: np.exp(-x), normal(3))
    assert caught.value.seed is None


def test_a_label_may_stay_out_of_the_hash():
    assert_keeps_contracts(raising(Noted), np.negative, normal(3))


@both
def test_a_pass_that_acts_only_on_equal_names_is_caught(check):
    with pytest.raises(MiscompileError, match="renamed"):
        check(faulty.ShareInputs(), lambda x, y: x - y, normal(3), normal(3, seed=1))


@pytest.mark.slow
def test_the_seed_brings_a_failure_back():
    with pytest.raises(MiscompileError) as first:
        assert_preserves_values(faulty.Swap(), seeds=range(5, 50))
    seed, graph = first.value.seed, first.value.graph
    assert f"random_graph({seed})" in str(first.value)
    assert format_graph(graph) in str(first.value)
    assert len(graph.nodes) == 1 < len(random_graph(seed).graph.nodes)
    with pytest.raises(MiscompileError) as second:
        assert_preserves_values(faulty.Swap(), seeds=[seed])
    assert str(second.value) == str(first.value)
    with pytest.raises(MiscompileError, match="the given program"):
        assert_preserves_values(faulty.Swap(), random_graph(seed))


@both
def test_a_subject_that_never_acts_proves_nothing(check):
    with pytest.raises(AssertionError, match=r"'swap'.* changed nothing in the program"):
        check(faulty.Swap(), np.exp, normal(3))
    with pytest.raises(AssertionError, match="changed nothing in 2 random programs"):
        check(faulty.FewerBarriers(), seeds=[0])  # there are no barriers yet, where it stands
    with pytest.raises(AssertionError, match="took no group of the program"):
        check(faulty.Subtractions(), np.exp, normal(3))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([faulty.Swap], {}, InputError, "give an instance"),
        (["simplfy"], {}, PipelineError, "Did you mean 'simplify'"),
        ([faulty.Swap()], {"after": "unroll"}, PipelineError, "no GraphPass named 'unroll'"),
        ([faulty.Swap()], {"after": "fuse", "before": "fuse"}, InputError, "'after' or 'before'"),
        ([faulty.Swap(), 3], {}, InputError, "a function and its arguments"),
        (["unroll"], {"backend": "reference"}, InputError, "runs no kernels"),
    ],
)
def test_a_wrong_use_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        assert_preserves_values(*arguments, **options)


DEFAULT = load_pipeline("default")
# These act only on devices without shuffles, or on arrays far larger than a random graph's.
SPECIAL = ["emulate-shuffles", "limit-prepared", "prefetch-rows", "raise-variance"]
SPECIAL += ["compress", "fourier", "host-sorts", "raise-loops"]  # or on ops that those lack
SPECIAL += ["search", "sorting-network"]


@pytest.fixture(scope="module")
def quickest_seeds():
    """For each built-in, the seeds on which it acts, those with the fewest kernels first."""
    found = collections.defaultdict(dict)
    for seed in range(32):
        events = []
        compiler = Compiler("reference:kernels", ("default", "gpu-schedules")[seed % 2], None)
        regions = [random_control_flow(seed)] if seed % 5 == 4 else []  # as the assertions do
        for sample in (random_graph(seed), random_kernel(seed), *regions):
            case = Case(sample.graph, sample.inputs, sample.sizes)
            compiler.but(observe=events.append).lower(case.request())
        for event in events:
            if isinstance(event.entry.item, Scheduler) or digest(event.before) != digest(
                event.after
            ):
                found[event.entry.name][seed] = sum(isinstance(e.after, Kernel) for e in events)
    return {name: sorted(costs, key=costs.get) for name, costs in found.items()}


@slow
@pytest.mark.parametrize(
    "name", [e.name for e in DEFAULT.passes + DEFAULT.schedulers if e.name not in SPECIAL]
)
def test_the_built_ins_pass(name, quickest_seeds):
    # Nothing is left for naive where it stands, so it takes groups only when it goes first.
    seeds = range(4) if name == "naive" else quickest_seeds[name][:1]
    for check in (assert_preserves_values, assert_keeps_contracts):
        check(name, seeds=seeds)


def row_by_row(x):
    out = np.empty(len(x), x.dtype)
    for i in range(len(x)):
        out[i] = x[i].sum()
    return out


@slow
@both
def test_the_special_built_ins_pass(check):
    shuffles = (s for s in map(random_kernel, range(32)) if "shuffle" in format_graph(s.graph))
    check("emulate-shuffles", next(shuffles), backend="cpu", pipeline="default")
    x, w = Input(TensorType(DType.FLOAT32, (2, 9))), Input(TensorType(DType.INT8, (9, 9)), True)
    product = ops.matmul(x.output(), ops.cast(w.output(), DType.FLOAT32))
    graph = Graph((x.output(), w.output()), (product,))
    check(LimitPrepared(megabytes=0), Sample(graph, [normal(2, 9), np.int8(normal(9, 9) * 9)]))
    check("raise-variance", lambda x: ((x - x.mean(0)) ** 2).mean(0), normal(300, 300))
    check("prefetch-rows", lambda x: x / x.max(1, keepdims=True), normal(600, 512), backend="cpu")
    check("compress", lambda x: x[x > 0], normal(37), backend="cpu")
    check("fourier", lambda x: abs(np.fft.fft(x)), normal(3, 24), backend="cpu")
    check("host-sorts", np.sort, normal(2, 700), backend="cpu")
    check("sorting-network", np.argsort, normal(11, 5), backend="cpu")
    check("search", lambda x: np.digitize(x, np.arange(-3.0, 3)), normal(37), backend="cpu")
    check("raise-loops", row_by_row, normal(20, 5), backend="cpu")


@slow
@both
def test_the_steps_of_fast_pass(check):
    convolve = treadle.op(lambda x, w: ops.convolve(x, w, [ops.Window(3, 1, 1, 1, 1)] * 2))
    x, w = (
        Input(TensorType(DType.FLOAT32, (1, 2, 9))),
        Input(TensorType(DType.FLOAT32, (3, 2, 3)), True),
    )
    sums = ops.convolve(x.output(), w.output(), [ops.Window(3)])
    graph = Graph((x.output(), w.output()), (ops.elementwise(Op.MUL, sums, 0.3),))
    check("fold-scales", Sample(graph, [normal(1, 2, 9), normal(3, 2, 3)]), pipeline="fast")
    images, weights = normal(1, 64, 28, 28), normal(64, 64, 3, 3) / 24
    check(
        "winograd", lambda x, w: convolve(x, w), images, weights, backend="cpu", pipeline="default"
    )


def test_a_pass_stands_where_it_declares_that_it_must():
    class Early(faulty.Swap):
        before = ("decompose",)

    def softmax(x):
        return treadle.op(lambda x: ops.Softmax(x, (0,)).output())(x)

    with pytest.raises(MiscompileError, match="changes a value"):
        assert_preserves_values(faulty.Swap(), softmax, normal(3))
    with pytest.raises(AssertionError, match="changed nothing"):  # no subtraction is spelled yet
        assert_preserves_values(Early(), softmax, normal(3))
