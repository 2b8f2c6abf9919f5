"""Functions and models pickle, so that they run in the workers of multiprocessing and Dask."""

import copy
import multiprocessing
import pickle
import sys
import types

import numpy as np
import onnx
import pytest
from encoder import Builder
from lasting import (
    EMULATOR,
    OPENCL,
    PATIENCE,
    SLOW_CPU,
    call,
    check,
    decorated,
    formula,
    make,
    proto,
    rows,
)

import treadle
from treadle.ir import Access, Load, Mma, Var
from treadle.schedule import Tensorize

SCRIPT = """
import treadle

SCALE = 3

@treadle.jit(backend="reference")
def power(x, n=2):
    return x * power(x, n - 1) if n else SCALE

@treadle.op
def negated(value, times=1):
    once = treadle.ops.elementwise(treadle.ir.Op.NEG, value)
    return negated(once, times=times - 1) if times > 1 else once

class Layer:
    @treadle.jit(backend="reference")
    def apply(self, x):
        return x + SCALE
"""


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture
def script(monkeypatch):
    """The main module, as that of a script or a notebook."""
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    exec(SCRIPT, vars(main))
    return main


def test_a_decorated_function_comes_back_as_itself(script):
    for function in (decorated, script.power, script.Layer.apply, script.negated):
        assert sent(function) is function
        assert copy.deepcopy(function) is function
    assert sent(script.Layer().apply)(np.float32(1)) == 4


def test_a_function_made_from_a_decorated_one_keeps_its_own_options(script):
    for inner in (script.power, script.power.__wrapped__):
        other = sent(treadle.jit(inner, backend="no-such-backend"))
        with pytest.raises(treadle.BackendError, match="no-such-backend"):
            other(np.float32(2))


def test_cloudpickle_sends_the_code_of_a_script_and_closures(script):
    import cloudpickle

    check(closure := make("function", "reference", shift=5), shift=5)
    data = cloudpickle.dumps([script.power, script.Layer(), closure, decorated, script.negated])
    vars(script).clear()  # the receiver has another main module
    power, layer, closure, named, negated = pickle.loads(data)
    assert power(np.float32(2)) == 12
    assert layer.apply(np.float32(2)) == 5
    check(closure, shift=5)
    assert named is decorated
    assert treadle.jit(lambda x: negated(x, times=3), backend="reference")(np.float32(2)) == -2


def test_a_schedule_goes_along_with_its_intrinsics():
    tiles = np.ones((16, 16), np.float16), np.ones((16, 8), np.float16)

    @treadle.intrinsic(lambda a, b: a.astype("f4") @ b.astype("f4"), *tiles, layouts=Mma.LAYOUTS)
    def mma(k, *operands):
        total, thread = k.output(operands[2].dtype, operands[2].shape), k.thread(32)
        lanes = [(buffer, Var(buffer.shape[1])) for buffer in (total, *operands)]
        result, *rows = (Access(buffer, (thread, lane), (), lane) for buffer, lane in lanes)
        k.store(result, Mma(*map(Load, rows)))
        return total

    steps = [Tensorize("reduce0", "i0", mma)]
    function = treadle.jit(np.matmul, backend="reference:kernels").with_schedule(steps)
    a, b = (rows(16)[:, :columns].astype(np.float16) % 5 for columns in (16, 8))
    np.testing.assert_array_equal(sent(function)(a, b), a @ b)
    assert sent(function).lower(a, b).key == function.lower(a, b).key


def test_a_function_takes_its_options_and_its_pipeline_file_along(tmp_path, monkeypatch, compiles):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "mine.yaml").write_text("version: 1\nbackend: reference\n")
    function = treadle.jit(formula, pipeline="mine.yaml", dynamic={"x": 0}, static="shift")
    data = pickle.dumps(function)
    file.unlink()
    function = pickle.loads(data)
    for count, shift in [(2, 1.0), (3, 1.0), (3, 2.0)]:
        np.testing.assert_array_equal(function(rows(count), shift), formula(rows(count), shift))
    assert compiles() == 2
    assert not function.lower(rows(1)).kernels


@pytest.mark.parametrize("source", ["path", "relative path", "external data", "proto"])
def test_a_model_needs_none_of_its_sources(source, tmp_path, monkeypatch, compiles):
    (folder := tmp_path / "folder").mkdir()
    monkeypatch.chdir(folder)
    (folder / "mine.yaml").write_text("version: 1\nbackend: reference\n")
    external = {"save_as_external_data": source == "external data", "size_threshold": 0}
    onnx.save(proto(), folder / "model.onnx", **external)
    given = {"path": folder / "model.onnx", "proto": proto()}.get(source, "model.onnx")
    model = treadle.load(given, pipeline="mine.yaml", dynamic=False)
    monkeypatch.chdir(tmp_path)
    for file in folder.iterdir():
        file.unlink()
    if source == "proto":
        given.Clear()
    unused = pickle.dumps(model)
    check(model)
    assert len(pickle.dumps(model)) < len(unused) + 100, "no program goes along"
    for received in (pickle.loads(unused), sent(model), copy.deepcopy(model)):
        before = compiles()
        assert (received.inputs, received.outputs) == (model.inputs, model.outputs)
        for count in (2, 3, 4):
            check(received, rows(count))
        assert compiles() == before + 3
        assert not received.lower({"x": rows(1)}).kernels


def test_a_model_keeps_its_subgraphs():
    b, branches = Builder(), {}
    for name, op in {"then_branch": "Neg", "else_branch": "Abs"}.items():
        inner = Builder()
        branches[name] = inner.model(getattr(inner, op)("x", output=name)).graph
    b.input("x", [1, 80])
    model = b.model(b.If(b.input("negate", [], bool), output="y", **branches))
    received = sent(treadle.load(model, backend="reference"))
    np.testing.assert_array_equal(received.run({"x": rows(1), "negate": True})["y"], -rows(1))


def test_a_missing_backend_fails_the_call_and_not_the_unpickling(monkeypatch):
    """A pool waits for ever for a task that its worker could not unpickle."""
    data = pickle.dumps([make("model", "cpu"), treadle.jit(formula, backend="cpu")])
    monkeypatch.setenv("CC", "no-such-compiler")
    for program in pickle.loads(data):
        with pytest.raises(treadle.BackendError, match="no-such-compiler") as caught:
            check(program)
        assert str(sent(caught.value)) == str(caught.value)


def programs_for(backend):
    function = treadle.jit(formula, backend=backend, dynamic=True, threads=2)
    model = make("model", backend, threads=2)
    unused = [copy.copy(function), copy.copy(model)]
    check(function)
    check(model)
    return [*unused, function, model]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("backend", [SLOW_CPU, OPENCL, EMULATOR])
def test_they_run_in_a_pool_of_processes(backend, method):
    programs = programs_for(backend) + [decorated] * (backend == "cpu")
    with multiprocessing.get_context(method).Pool(1) as pool:
        for program in programs:
            answer = pool.apply_async(call, (program, rows(5)))
            if (backend, method) == ("opencl", "fork"):
                with pytest.raises(treadle.BackendError, match="after a fork"):
                    answer.get(PATIENCE)
            else:
                np.testing.assert_array_equal(answer.get(PATIENCE), formula(rows(5)))


@pytest.mark.slow
def test_they_run_in_dask_workers(script):
    distributed = pytest.importorskip("distributed")
    programs = [*programs_for("cpu"), decorated, make("function", "cpu")]
    where = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    size = {"n_workers": 1, "threads_per_worker": 3, "processes": True}
    with (
        distributed.LocalCluster(
            **size, **where, worker_dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        programs.append(client.scatter(make("model", "cpu")))
        answers = [client.submit(call, program, rows(5), pure=False) for program in programs]
        for answer in answers:
            np.testing.assert_array_equal(answer.result(PATIENCE), formula(rows(5)))
        assert client.submit(script.power, np.float32(2)).result(PATIENCE) == 12
