"""Ops that call a Python or C function on the host."""

import concurrent.futures
import ctypes
import gc
import logging
import pickle
import subprocess
import weakref

import attrs
import numpy as np
import pytest
from targets import normal

import treadle
from treadle import InputError, IRError, PipelineError, ops
from treadle.diagnosis._case import Case
from treadle.ir import (
    DType,
    Graph,
    HostCall,
    HostFunction,
    Input,
    Launch,
    Lifetime,
    Plan,
    TensorType,
    Value,
    format_graph,
    parse_graph,
)
from treadle.pipeline import PlanPass, digest
from treadle.runtime._compiling import _store
from treadle.testing import verify

C_SOURCE = """
#include <stdint.h>
int running_sum(void *const *arrays, const int64_t *extents) {
  const float *x = arrays[0];
  float *y = arrays[1], total = 0;
  for (int64_t k = 0; k < extents[0]; k++) {
    if (x[k] < 0) return 7;
    y[k] = total += x[k];
  }
  return 0;
}
"""


def same_type(x, **options):
    return x.type


def on_host(function, infer=same_type):
    return treadle.op(HostFunction(function, infer))


@attrs.frozen
class Largest(HostCall):
    name = "largest"

    source: Value
    count: int

    def infer(self):
        shape = (*self.source.shape[:-1], self.count)
        return TensorType(self.source.dtype, shape), TensorType(DType.INT64, shape)

    def compute(self, source):
        places = np.argsort(-source)[..., : self.count]
        return np.take_along_axis(source, places, -1), places


largest = treadle.op(lambda x, count: Largest(x, count).outputs)
sort = on_host(np.sort)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("host") / "library.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=C_SOURCE, text=True, check=True)
    return ctypes.CDLL(path)


@pytest.mark.slow
def test_an_op_with_options_and_two_results_serves_every_size(device):
    def function(x):
        values, places = largest(x.T * 2, count=3)
        return values + 1, places, largest(x.T * 2, count=2)[0]

    compiled = device.jit(function, dynamic=True)
    for columns in (5, 70, 1, 0):
        x = normal(9, columns)
        expected = -np.sort(-x.T * 2)
        values, places, fewer = compiled(x)
        np.testing.assert_array_equal(values, expected[:, :3] + 1, strict=True)
        np.testing.assert_array_equal(places, np.argsort(-x.T)[:, :3], strict=True)
        np.testing.assert_array_equal(fewer, expected[:, :2], strict=True)


def test_a_result_may_stay_on_the_device(device):
    x = normal(33)
    source = Input(TensorType(DType.FLOAT32, x.shape)).output()
    run = device.compiler().compile(Case(Graph((source,), (sort(source),)), (x,)).request())
    (first,) = run([x], (), [0])
    (second,) = run([first], (), [0])
    np.testing.assert_array_equal(treadle.to_numpy(second), np.sort(x))


def test_a_c_function_writes_its_results_and_can_fail(device, library):
    running_sum = on_host(library.running_sum)
    compiled = device.jit(lambda x: running_sum(x * 2) + 1, dynamic=True)
    assert compiled(np.float32([1, 2, 3])).tolist() == [3, 7, 13]
    with pytest.raises(RuntimeError, match=r"running_sum\S* failed with status 7"):
        compiled(np.float32([1, -2]))
    assert compiled(np.float32([4])).tolist() == [9]


def test_a_c_function_of_another_signature_is_refused():
    cosine = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(np.cos)
    with pytest.raises(InputError, match="must have the signature"):
        HostFunction(cosine, same_type)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.astype(float), r"as float32\(4,\), but returned float64\(4,\)"),
        (lambda x: x[:1], r"but returned float32\(1,\)"),
        (lambda x: None, r"but returned object\(\)"),
        (lambda x: (x, x), "declares 1 results, but returned 2"),
    ],
)
def test_a_result_of_another_type_is_refused(device, function, message):
    with pytest.raises(IRError, match=message):
        device.jit(on_host(function))(normal(4))


def test_a_function_cannot_write_to_its_operands(device):
    def spoil(x):
        x[0] = 99
        return x

    x, spoiled = np.zeros(4, np.float32), on_host(spoil)
    for function in (spoiled, lambda x: spoiled(x + 1)):
        with pytest.raises(ValueError, match="read-only"):
            device.jit(function)(x)
    assert not x.any()


def test_a_view_that_a_function_keeps_never_changes(device):
    seen = []
    log = on_host(lambda x: seen.append(x[1:]) or x * 2)
    compiled = device.jit(lambda x: log(log(x + 1) + 1) + 1, dynamic=True)
    inputs = [normal(length, seed=k) for k, length in enumerate((40, 30, 40, 30))]
    for x in inputs:
        np.testing.assert_array_equal(compiled(x), ((x + 1) * 2 + 1) * 2 + 1)
    expected = [y[1:] for x in inputs for y in (x + 1, (x + 1) * 2 + 1)]
    for kept, wanted in zip(seen, expected, strict=True):
        np.testing.assert_array_equal(kept, wanted)


def test_a_kept_operand_does_not_change_when_an_update_makes_it_the_result():
    seen, x = [], normal(4, 6)
    log = HostFunction(lambda y: seen.append(y) or y[:2] * 2, lambda y: TensorType(y.dtype, (2, 6)))

    def build(x):
        y = ops.add(x, 1)
        return [ops.update(y, log(y), lambda axes: axes)]

    (result,) = treadle.compile(graph_of(build), backend="cpu")(x)
    np.testing.assert_array_equal(result[:2], (x[:2] + 1) * 2)
    np.testing.assert_array_equal(seen[0], x + 1)


def test_cpu_passes_an_argument_in_place():
    x, shared = normal(8), []
    probe = on_host(lambda y: shared.append(np.shares_memory(x, y)) or y)
    lowered = treadle.jit(probe, backend="cpu").lower(x)
    treadle.jit(probe, backend="cpu")(x)
    assert (shared, lowered.kernels, len(lowered.plan.run)) == ([True], (), 1)


def test_an_exception_reaches_the_caller_and_the_next_call_works(device):
    inverse = on_host(np.linalg.inv)
    compiled = device.jit(lambda a: inverse(a * 2) * 2)
    with pytest.raises(np.linalg.LinAlgError):
        compiled(np.zeros((2, 2), np.float32))
    assert compiled(np.eye(2, dtype=np.float32)).tolist() == [[1, 0], [0, 1]]


def test_a_function_does_not_run_after_a_kernel_has_failed(device):
    calls = []
    count = on_host(lambda x: calls.append(1) or x)
    compiled, x = device.jit(lambda x, rows: count(x[rows])), normal(3)
    with pytest.raises(InputError, match="out of range"):
        compiled(x, np.array([0, 3]))
    assert not calls
    np.testing.assert_array_equal(compiled(x, np.array([0, 2])), x[[0, 2]])


def test_threads_call_at_once(device):
    compiled = device.jit(lambda x: sort(-x) * 2)
    inputs = [normal(3000, seed=seed) for seed in range(32)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs), strict=True):
            np.testing.assert_array_equal(result, np.sort(-x) * 2)


def test_functions_of_one_name_are_not_merged_and_equal_calls_are():
    calls = []
    first, second = (on_host(lambda x, k=k: calls.append(k) or x + k) for k in (1, 2))
    compiled = treadle.jit(lambda x: first(x) + first(x) + second(x))
    assert compiled(np.float32([0])).tolist() == [4]
    assert sorted(calls) == [1, 2]


@pytest.mark.parametrize("forget", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("kind", ["function", pytest.param("class", marks=pytest.mark.slow)])
def test_a_cached_program_runs_the_code_of_the_graph_at_hand(cache, caplog, kind, forget):
    def adding(number):
        @attrs.frozen
        class Add(HostCall):
            name = "add-on-host"
            source: Value

            def infer(self):
                return (self.source.type,)

            def compute(self, source):
                return source + number

        if kind == "class":
            return treadle.op(lambda x: Add(x).output())
        return on_host(lambda x: x + number)

    x = np.float32([1, 2, 3])
    _store._loaded.clear()
    assert treadle.jit(adding(1), dynamic=True)(x).tolist() == [2, 3, 4]
    gc.collect()
    if forget:
        _store._loaded.clear()
    with caplog.at_level(logging.INFO, "treadle"):
        assert treadle.jit(adding(10), dynamic=True)(x).tolist() == [11, 12, 13]
    assert not any("optimising" in message for message in caplog.messages)


@pytest.mark.parametrize("kind", ["function", "class"])
def test_a_trace_is_reused_until_what_declares_the_types_changes(kind, caplog):
    length, offsets = 2, [0]

    def types(source):
        if not source.shape:
            raise InputError("it needs an axis")
        return (TensorType(source.dtype, (length,)),)

    def head(source):
        return source[:length] + offsets[0]

    @attrs.frozen
    class Head(HostCall):
        name = "head"
        source: Value
        unused: bool = True

        def infer(self):
            return types(self.source)

        def compute(self, source):
            return head(source)

    op = treadle.op(HostFunction(head, types) if kind == "function" else lambda x: Head(x).output())
    compiled, x = treadle.jit(lambda x: op(x), backend="reference:kernels"), np.float32([1, 2, 3])
    for offsets[0] in range(20):
        assert compiled(x).tolist() == [1 + offsets[0], 2 + offsets[0]]
    assert "traced in every call" not in caplog.text
    length = 3
    assert compiled(x).tolist() == [20, 21, 22]


def test_a_function_follows_a_class_that_is_defined_again():
    compiled = treadle.jit(lambda x: op(x), backend="reference:kernels")
    for number in (1, 10):

        @attrs.frozen
        class Add(HostCall):
            name = "add-on-host"
            source: Value

            def infer(self):
                return (self.source.type,)

            def compute(self, source, number=number):
                return source + number

        op = treadle.op(lambda x, cls=Add: cls(x).output())
        assert compiled(np.float32([1])).tolist() == [1 + number]


def test_a_cached_program_does_not_serve_other_result_types(cache):
    for dtype in (DType.INT8, DType.INT64):
        convert = on_host(
            lambda x, t=dtype: x.astype(t.numpy), lambda x, t=dtype: TensorType(t, x.shape)
        )
        result = treadle.jit(convert)(np.float32([1, 2]))
        np.testing.assert_array_equal(result, np.array([1, 2], dtype.numpy), strict=True)
        del convert
        gc.collect()


def test_no_cache_keeps_a_function_alive():
    def function(x):
        return x + 1

    alive = weakref.ref(function)
    assert treadle.jit(on_host(function))(np.float32(1)) == 2
    del function
    gc.collect()
    assert alive() is None


def test_a_call_on_constants_is_not_folded():
    state = {"offset": 1}
    shift = HostFunction(lambda x: x + state["offset"], same_type)
    add = treadle.op(lambda x: ops.elementwise(treadle.ir.Op.ADD, x, shift(ops.constant(x0))))
    x0 = np.float32([1, 2])
    compiled = treadle.jit(add)
    assert compiled(x0).tolist() == [3, 5]
    state["offset"] = 10
    assert compiled(x0).tolist() == [12, 14]


def test_a_size_in_a_keyword_arrives_as_a_number():
    repeat = on_host(lambda x, times: x * np.float32(times))
    compiled = treadle.jit(lambda x: repeat(x, times=x.shape[0]), dynamic=True)
    assert [compiled(np.ones(n, np.float32))[0] for n in (2, 3)] == [2, 3]


def graph_of(build, *, fixed=False):
    x = Input(TensorType(DType.FLOAT32, (4, 6)), fixed).output()
    return Graph((x,), tuple(build(x)))


def test_text_reads_back_and_names_only_wrapped_functions():
    graph = graph_of(lambda x: largest(sort(x, axis=0), count=2))
    text = format_graph(graph)
    assert digest(parse_graph(text)) == digest(graph)
    verify(parse_graph(text), [normal(4, 6)])
    name = graph.nodes[0].title
    with pytest.raises(IRError, match=r"there is no host function 'os\.system'"):
        parse_graph(text.replace(name, "os.system"))


def test_a_wrapped_function_can_be_pickled():
    again = pickle.loads(pickle.dumps(HostFunction(np.sort, same_type)))
    assert treadle.op(again)(np.float32([2, 1])).tolist() == [1, 2]


@attrs.frozen
class Rebuild(PlanPass):
    """As a pass for release 0.1 might, it builds each record from the fields that it knows."""

    name = "rebuild"
    scratch: bool = False

    def run(self, plan, context):
        def again(launches):
            return tuple(Launch(c.kernel, c.slots, c.written, c.groups, c.sizes) for c in launches)

        slots = tuple(
            attrs.evolve(slot, lifetime=Lifetime.SCRATCH)
            if self.scratch and slot.lifetime is Lifetime.HOST
            else slot
            for slot in plan.slots
        )
        prepare, run = again(plan.prepare), again(plan.run)
        return Plan(plan.sizes, slots, plan.inputs, plan.outputs, prepare, run)


def test_a_plan_pass_that_knows_no_host_calls_works_or_is_refused(device):
    def compiled(backend, **options):
        pipeline = {"insert": [{"pass": Rebuild(**options), "before": "plan-memory"}]}
        return treadle.jit(lambda x: sort(-x) + 1, backend=backend, pipeline=pipeline)

    x = normal(9)
    np.testing.assert_array_equal(compiled(device.backend)(x), np.sort(-x) + 1)
    with pytest.raises(PipelineError, match="moved the memory of the host call"):
        compiled("reference:kernels", scratch=True)(x)


def test_infer_may_compare_sizes_as_python_does(device):
    def triangle_type(x):
        return TensorType(x.dtype, (min(x.shape), x.shape[1]))

    triangle = on_host(lambda x: np.linalg.qr(x, "r"), triangle_type)
    compiled = device.jit(lambda x: triangle(x * 2) + 1, dynamic=True)
    for shape in [(5, 3), (3, 5), (7, 2)]:
        x = normal(*shape)
        np.testing.assert_array_equal(compiled(x), np.linalg.qr(x * 2, "r") + 1, strict=True)


def test_a_host_call_on_operands_of_another_type_infers_again():
    short, long, other = (Input(TensorType(DType.FLOAT32, (n, 9))).output() for n in (2, 4, 4))
    node = Largest(short, 3).with_inputs([long])
    first = node.output()
    assert first.shape == (4, 3)
    moved = node.with_inputs([other])
    assert (moved.source, moved.inputs, moved.output().node) == (other, (other,), moved)
    assert (node.source, node.output()) == (long, first)


def test_infer_must_return_a_tuple():
    @attrs.frozen
    class Bare(Largest):
        def infer(self):
            return self.source.type

    with pytest.raises(IRError, match=r"Bare\.infer must return a tuple"):
        Bare(Input(TensorType(DType.FLOAT32, (2,))).output(), 1)
