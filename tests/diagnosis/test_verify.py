"""`treadle verify` names each faulty part of a plugin, shrinks the graph, and reproduces it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from encoder import feeds

import treadle
from treadle.cli import main
from treadle.ir import DType, Graph, Input, Map, Op, TensorType
from treadle.testing import MiscompileError, verify

slow = pytest.mark.slow

PROGRAMS = """
import numpy as np, treadle
from treadle.ir import below

def layer(x, y):
    h = np.exp(x @ y.T / 9)
    d = h - np.tanh(h @ h)
    return np.tanh(d @ y / 9) * 2, x.max(0)

def biased(x, y):
    return np.tanh(x * 2 + y[0, :, :1, :1]).sum(0)

@treadle.kernel
def row_sums(k, x):
    y, total = k.output(x.dtype, x.shape[:1]), k.local(x.dtype, [1], "total")
    row, thread = k.group(x.shape[0]), k.thread(x.shape[1])
    with k.when(below(x.shape[1] - 2, thread)):
        k.store(total[0], 0)
    k.atomic_add(total[0], k.load(x[row, thread]))
    with k.when(below(thread, 1)):
        k.store(y[row], k.load(total[0]))
    return y

def summed(x, y):
    return np.exp(row_sums(x * y) / 8)

def cancelling(x, y):
    return (x - x.mean(1, keepdims=True)).sum(1), np.log((y * y / (y * y).sum()).sum())

def masked(x, y):
    return np.tanh(x - y + (1 + (x < 99).astype(x.dtype) * -1) * 1e30 + (x * y != y * x))

def sinc(x): return np.sinc(x) + 1
def i0(x): return np.i0(x) + 1
def sin(x): return np.sin(x)
def cos(x): return np.cos(x)
"""
SHAPES = {
    "layer": "6,20",
    "biased": "4,4,4,4",
    "summed": "3,64",
    "cancelling": "4,300",
    "masked": "9",
}


@pytest.fixture
def command(site, tmp_path, monkeypatch):
    site("stranger", Path(__file__).with_name("faulty.py").read_text())
    monkeypatch.chdir(tmp_path)
    Path("programs.py").write_text(PROGRAMS)

    def run(program, *flags, pipeline=""):
        Path("mine.yaml").write_text(f"version: 1\n{pipeline}\n")
        if shape := SHAPES.get(program):
            program, flags = (
                f"programs.py:{program}",
                (*flags, "--shape", f"x={shape}", "--shape", f"y={shape}"),
            )
        return CliRunner().invoke(
            main, ["verify", program, "--pipeline", "mine.yaml", *flags], catch_exceptions=False
        )

    return run


def insert(name, after):
    return f"insert: [{{pass: {name}, after: {after}}}]"


@pytest.mark.parametrize("program", SHAPES)
def test_the_default_pipeline_passes(command, program):
    result = command(program)
    assert (result.exit_code, result.stdout[:18]) == (0, "ok: cpu agrees wit")
    assert not Path("reproducer.py").exists()


@pytest.mark.parametrize(
    ("program", "name", "after", "symptom", "most"),
    [
        ("layer", "swap", "simplify", "changes a value", 1),
        ("masked", "swap", "simplify", "changes a value", 1),
        ("biased", "my-channels-last", "decompose", "changes a value", 2),
        ("layer", "share-inputs", "decompose", "renamed", 2),
        ("layer", "tag", "decompose", "set cannot be hashed, in Tagged.tags", 1),
        ("layer", "in-place", "simplify", "changed its input", 1),
        ("summed", "fewer-barriers", "barriers", "race on local buffer 'total'", 1),
        ("layer", "peephole", "vectorize", "differs in", 1),
        pytest.param("layer", "far-loads", "unroll", "SIGSEGV", 1, marks=slow),
        pytest.param("layer", "early-launches", "plan-memory", "differs in", 3, marks=slow),
    ],
)
def test_a_faulty_pass_is_named_on_a_few_ops(command, program, name, after, symptom, most):
    result = command(program, "--json", pipeline=insert(name, after))
    found = json.loads(result.stdout)
    assert (result.exit_code, found["culprit"]) == (1, f"pass {name!r} from stranger")
    assert symptom in found["message"]
    assert found["shrunk_ops"] <= most < found["ops"]


@pytest.mark.parametrize(
    ("name", "symptom"), [("subtractions", "differs in"), ("touchy", "IndexError")]
)
@pytest.mark.slow
def test_a_faulty_scheduler_is_named(command, name, symptom):
    found = json.loads(
        command("layer", "--json", pipeline=f"schedulers: [{name}, default]\nremove: [fuse]").stdout
    )
    assert (found["culprit"], found["shrunk_ops"]) == (f"scheduler {name!r} from stranger", 1)
    assert symptom in found["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "name", "symptom"),
    [("layer", "labelled", "named 2 kernels"), ("summed", "unbarred", "differs in")],
)
def test_a_faulty_backend_is_named(command, program, name, symptom):
    found = json.loads(command(program, "--json", "--backend", name).stdout)
    assert found["culprit"] == f"backend {name!r} from stranger"
    assert symptom in found["message"]


@pytest.mark.slow
def test_a_kernel_that_does_not_end_is_stopped(command, monkeypatch):
    monkeypatch.setattr("treadle.diagnosis._trials._PATIENCE_SECONDS", 0.1)
    result = command("programs.py:sin", "--shape", "x=3", "--backend", "endless", "--seconds", "0")
    assert result.exit_code == 1
    assert result.stdout.startswith("a kernel does not end")
    assert Path("reproducer.py").exists()


def test_an_unhashable_field_is_named_in_an_ordinary_compile(command):
    function = treadle.jit(np.exp, pipeline={"insert": [{"pass": "tag", "before": "simplify"}]})
    with pytest.raises(treadle.PipelineError, match=r"pass 'tag' from stranger.*Tagged\.tags"):
        function(np.ones(3))


@pytest.mark.parametrize(
    ("function", "culprit", "symptom"),
    [
        ("sinc", "op 'sinc'", "'decompose' disagrees with 'evaluate'"),
        ("i0", "op 'tagged'", "Tagged.tags"),
        ("sin", "pass 'careless'", "SystemExit"),
        ("cos", "pass 'careless'", "give its output()"),
    ],
)
def test_a_faulty_op_or_a_slip_is_named(command, function, culprit, symptom):
    flags = f"programs.py:{function}", "--shape", "x=3", "--json"
    found = json.loads(command(*flags, pipeline=insert("careless", "simplify")).stdout)
    assert (found["culprit"], found["shrunk_ops"]) == (f"{culprit} from stranger", 1)
    assert (found["reproducer"] is None) == (function == "i0")  # a set has no text form
    assert symptom in found["message"]


def test_a_fault_on_symbolic_sizes_shows_with_dynamic(command):
    pipeline = insert("careless", "simplify")
    assert command("masked", pipeline=pipeline).exit_code == 0
    assert (
        "pass 'careless' from stranger" in command("masked", "--dynamic", pipeline=pipeline).output
    )


@pytest.mark.parametrize(
    ("function", "culprit"), [(np.sinc, "op 'sinc'"), (np.unwrap, "converter 'numpy:unwrap'")]
)
def test_an_exception_in_an_op_or_a_converter_gives_the_plugins_line(command, function, culprit):
    where = rf"{culprit} from stranger failed: .*\n  at .*stranger\.py:\d+"
    with pytest.raises(treadle.PipelineError, match=where):
        treadle.jit(lambda x: function(x))(np.ones(3))


@pytest.mark.slow
def test_the_reproducer_fails_until_the_plugin_is_fixed(command, site):
    Path("reproducer.py").write_text("mine")
    result = command(
        "layer", pipeline=insert("swap", "simplify") + "\noptions: {fuse: {max_ops: 9}}"
    )
    assert "python reproducer_2.py" in result.output
    assert Path("reproducer.py").read_text() == "mine"
    assert "'max_ops': 9" in Path("reproducer_2.py").read_text()
    for file in ("programs.py", "mine.yaml"):
        Path(file).unlink()

    def rerun():
        return subprocess.run([sys.executable, "reproducer_2.py"], capture_output=True, text=True)

    assert "pass 'swap' from stranger changes a value" in rerun().stderr
    site("stranger", Path("stranger.py").read_text().replace("operands[::-1]", "operands"))
    assert rerun().stdout == "ok\n"


@slow
@pytest.mark.download
def test_a_swap_in_minilm_shrinks_to_a_few_ops(command, minilm):
    flags = []
    for name, array in feeds(1, 128, 30522).items():
        np.save(name, array)
        flags += ["--input", f"{name}={name}.npy"]
    model = str(minilm / "onnx/model.onnx")
    found = json.loads(command(model, "--json", *flags, pipeline=insert("swap", "simplify")).stdout)
    assert found["culprit"] == "pass 'swap' from stranger"
    assert found["shrunk_ops"] <= 5 < 300 < found["ops"]


def test_a_graph_in_memory_is_verified_and_its_inputs_are_checked(command):
    x, y = (Input(TensorType(DType.INT32, (3,))).output() for _ in "xy")
    graph = Graph((x, y), Map(Op.NEG, Map(Op.SUB, (x, y)).outputs).outputs)
    arrays = [np.int32([1, 2, 3]), np.int32([1, 2, 4])]
    verify(graph, arrays)
    with pytest.raises(
        MiscompileError, match=r"1 of 3 elements: at \[2\] it is 1, not -1"
    ) as caught:
        verify(graph, arrays, pipeline={"insert": [{"pass": "swap", "after": "simplify"}]})
    assert [node.op for node in caught.value.graph.nodes] == [Op.SUB]
    with pytest.raises(treadle.InputError, match=r"input 1 must be int32\(3,\), not int64"):
        verify(graph, [arrays[0], [1, 2, 3]])
