import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import encoder
import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from networks import resnet
from targets import normal

import treadle
from treadle.cli import main

DRIVER = Path(__file__).with_name("exported.c")
STRICT = ["-Wall", "-Wextra", "-Werror"]
NAMES = ['*/ "x" \\', "größe??/\n#error %s", "kernel_0"]
FUNCTIONS = """\
import numpy as np, treadle

OFFSETS = np.arange(3, dtype=np.float32)

@treadle.jit
def shift(x, k):
    if not 0 < x.shape[0] <= 6 or x.shape[0] == 4:
        return x
    return x * k + OFFSETS, {"odd": x[1::2] > 0}

def share(x):
    return x * (1 / x.shape[0])

def count(x):
    return x, len(x)

def nothing(x):
    pass
"""


def export(*words):
    return CliRunner().invoke(main, ["export", *map(str, words)], catch_exceptions=False)


def exported(*words):
    result = export(*words, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refusal(*words):
    result = export(*words)
    assert result.exit_code == 1
    return result.stderr


def shape_flags(feeds):
    return [f"--shape={name}={','.join(map(str, x.shape))}" for name, x in feeds.items()]


def build(folder, line, *flags):
    """By the line that the export printed, with the second model beside the first."""
    shutil.copy(DRIVER, folder / "main.c")
    command = [*shlex.split(os.environ.get("CC", "cc")), *shlex.split(line)[1:], "vision.c"]
    subprocess.run([*command, "-lm", *STRICT, *flags], cwd=folder, check=True)


def call(folder, model, inputs, sizes=(), threads=3, weights=None):
    """The outputs by name, or else the status and the message."""
    for k, array in enumerate(inputs):
        array.tofile(folder / f"in{k}")
    words = ["./a.out", model, weights or f"{model}.weights", threads, *sizes]
    done = subprocess.run(list(map(str, words)), cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode in (0, 1), done
    assert not done.stderr
    if done.returncode:
        return done.stdout.strip()
    found = re.findall(r"^(\w+)((?:,\d+)*),(.*)$", done.stdout, re.M)
    return {
        name: np.fromfile(folder / f"out{k}", dtype).reshape([*map(int, shape.split(",")[1:])])
        for k, (dtype, shape, name) in enumerate(found)
    }


def assert_agrees(found, model, feeds, **options):
    """With ONNX Runtime closely, and with the cpu backend to the bit."""
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    own = treadle.load(model, backend="cpu", **options).run(feeds)
    assert list(found) == list(own)
    for name, value in zip(own, expected, strict=True):
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-4, strict=True)
        assert found[name].tobytes() == own[name].tobytes()


def lookup(seed=0):
    b, random = encoder.Builder(), np.random.default_rng(seed)
    table, weights = (random.standard_normal(s, np.float32) for s in [(7, 5), (5, 3)])
    rows = b.Gather(table, b.input(NAMES[0], [4], np.int64))
    b.input(NAMES[1], [2])
    return b.model(b.MatMul(rows, weights, output=NAMES[2]))


LOOKUP = {NAMES[0]: np.int64([6, 0, -2, 3]), NAMES[1]: normal(2)}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder in which a model and a dynamic function are linked into one program."""
    folder = tmp_path_factory.mktemp("export")
    onnx.save(lookup(), folder / "Vision.onnx")
    (folder / "shifts.py").write_text(FUNCTIONS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        exported(folder / "Vision.onnx", "-o", folder)
        flags = "--name=text", "--dynamic", "--shape=x=5,3", "--input=k=2.5"
        report = exported(f"{folder}/shifts.py:shift", "-o", folder, *flags)
    (folder / "report.json").write_text(json.dumps(report))
    build(folder, report["build"])
    return folder


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    onnx.save(lookup(), "m.onnx")
    Path("shifts.py").write_text(FUNCTIONS)
    return tmp_path


def test_a_model_with_hostile_names_runs_in_c(small):
    for threads in (0, 1, 3):
        assert_agrees(call(small, "vision", LOOKUP.values(), threads=threads), lookup(), LOOKUP)


@pytest.mark.parametrize("rows", [1, 3, 6])
def test_a_function_takes_its_sizes_at_run_time(small, rows):
    x = normal(rows, 3)
    found = call(small, "text", [x], [rows])
    assert list(found) == ["output_0", "output_1.odd"]
    expected = x * 2.5 + np.arange(3, dtype=np.float32)
    np.testing.assert_allclose(found["output_0"], expected, rtol=1e-6, atol=1e-6, strict=True)
    np.testing.assert_array_equal(found["output_1.odd"], x[1::2] > 0, strict=True)


def test_the_report_says_what_a_call_takes(small):
    report = json.loads((small / "report.json").read_text())
    assert report["sizes"] == ["x.shape[0]"]
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["x.shape[0]", 3]}]
    assert "x.shape[0] != 4" in report["needs"]
    assert [Path(file).name for file in report["files"]] == ["text.h", "text.c", "text.weights"]


@pytest.mark.parametrize(
    ("size", "message"),
    [(-1, ">= 0"), (0, ">= 1"), (4, "x.shape[0] != 4"), (7, "x.shape[0] < 7"), (2**62, "large")],
)
def test_sizes_that_the_trace_is_not_right_for_are_refused(small, size, message):
    found = call(small, "text", [], [size])
    assert found.startswith("4: ")
    assert found.endswith(message)


def test_a_bad_index_and_a_bad_thread_count_are_reported(small):
    found = call(small, "vision", [np.int64([0, 1, 7, 2]), normal(2)])
    assert found == "5: an index is out of range for an axis of length 7"
    assert call(small, "vision", [], threads=-1) == "1: threads must be from 0 to 1024, not -1"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:20], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\0", "is too long"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "checksum is wrong"),
        (lambda data: data[:8] + b"\2" + data[9:], "another version"),
        (lambda data: b"PK" + data, "is not a Treadle weights file"),
    ],
)
def test_a_spoilt_weights_file_is_refused(small, spoil, message):
    (small / "spoilt").write_bytes(spoil((small / "vision.weights").read_bytes()))
    found = call(small, "vision", [], weights="spoilt")
    assert found.startswith("3: spoilt ")
    assert message in found


def test_files_of_another_export_are_refused(small, here):
    onnx.save(lookup(seed=1), "vision.onnx")
    exported("vision.onnx", "-o", ".")
    for weights in (here / "vision.weights", "text.weights"):
        assert "belongs to another export" in call(small, "vision", [], weights=weights)
    for weights in ("absent", "."):
        assert call(small, "vision", [], weights=weights).startswith(f"2: cannot read {weights}:")
    shutil.copy(small / "vision.h", here)
    done = subprocess.run(["cc", "-E", "vision.c"], capture_output=True, text=True)
    assert "vision.h belongs to another export" in done.stderr


def test_fast_math_does_not_build(small):
    done = subprocess.run(["cc", "-E", "-Ofast", small / "text.c"], capture_output=True, text=True)
    assert done.returncode
    assert "-fno-fast-math" in done.stderr


def test_nothing_in_the_folder_is_lost(here, monkeypatch):
    Path("m.c").write_text("mine")
    before = sorted(os.listdir())
    assert "m.c already exists. Add --force" in refusal("m.onnx", "-o", ".")
    real = Path.open

    def full(path, *args, **kwargs):
        if path.suffix == ".weights":
            raise OSError(28, "No space left on device")
        return real(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        assert "No space left" in refusal("m.onnx", "-o", ".", "--force")
    assert (Path("m.c").read_text(), sorted(os.listdir())) == ("mine", before)
    assert "Wrote m.h, m.c, m.weights" in export("m.onnx", "-o", ".", "--force").stdout
    for file in exported("m.onnx", "-o", "a/b")["files"]:
        assert Path(file).read_bytes() == Path(Path(file).name).read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx --backend reference", "reference cannot export a program"),
        ("m.onnx --name a;b", "cannot start a C name"),
        ("m.onnx --name timer", "would clash"),
        ("m.onnx --threads 2", "m_create"),
        ("sum.onnx --input axes=axes.npy", "the values of its inputs decide a shape"),
        ("shifts.py:share --shape x=3 --dynamic", "works out a float from a size"),
        ("m.onnx --dynamic", "every shape is fixed"),
        ("shifts.py:share", "missing input: 'x'"),
        ("shifts.py:count --shape x=3", "can return only arrays"),
        ("shifts.py:nothing --shape x=3", "returns no array"),
    ],
)
def test_what_cannot_be_exported_is_refused(here, words, message):
    b = encoder.Builder()
    summed = b.ReduceSum(b.input("x", [2, 3]), b.input("axes", [1], np.int64))
    onnx.save(b.model(summed), "sum.onnx")
    np.save("axes.npy", [1])
    assert message in refusal(*words.split(), "-o", "out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_resnet_and_a_dynamic_encoder_link_into_one_program(here):
    (vision, image), text = resnet(), encoder.encoder(layers=1)
    onnx.save(vision, "vision.onnx")
    onnx.save(text, "text.onnx")
    exported("vision.onnx", "-o", ".")
    report = exported("text.onnx", "-o", ".", "--dynamic", *shape_flags(encoder.feeds(2, 9)))
    assert report["sizes"] == ["batch", "length"]
    build(here, report["build"])
    assert_agrees(call(here, "vision", image.values()), vision, image)
    for sizes in [(1, 1), (3, 37)]:
        feeds = encoder.feeds(*sizes)
        assert_agrees(call(here, "text", feeds.values(), sizes), text, feeds, dynamic=True)
    assert call(here, "text", encoder.feeds(0, 5).values(), (0, 5))["states"].shape == (0, 5, 48)
    assert call(here, "text", [], (1, 81)).startswith("4: the program needs sizes with")


@pytest.mark.slow
@pytest.mark.parametrize("width", [16, 64])
def test_another_width_builds_with_plain_flags_for_a_cpp_program(here, width):
    b, x = encoder.Builder(), normal(9, 70)
    onnx.save(b.model(b.Softmax(b.MatMul(b.input("x", x.shape), normal(70, 45)))), "m.onnx")
    for name in ("vision", "text"):
        exported("m.onnx", "-o", ".", "--name", name, "--vector-bytes", width)
        subprocess.run(["cc", "-std=c11", *STRICT, "-Wno-psabi", "-c", f"{name}.c"], check=True)
        symbols = subprocess.check_output(["nm", "-gP", f"{name}.o"], text=True)
        defined = re.findall(r"^_?(\S+) [^U]", symbols, re.M)
        assert len(defined) == 7
        assert all(symbol.startswith(f"{name}_") for symbol in defined)
    assert max(map(int, re.findall(r"tr_fma_f32x(\d+)", Path("text.c").read_text()))) == width // 4
    shutil.copy(DRIVER, "main.cpp")
    linked = ["main.cpp", "text.o", "vision.o", "-pthread"]
    subprocess.run(["c++", *STRICT, "-pedantic", *linked], check=True)
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})
    (found,) = call(here, "text", [x]).values()
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_the_manuals_program_builds_and_runs(here):
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    Path("main.c").write_text(re.search(r"```c\n(.*?)```", page, re.S)[1])
    b, names = encoder.Builder(), ["input_ids", "attention_mask", "token_type_ids"]
    ids, *_ = [b.input(name, ["batch", "length"], np.int64) for name in names]
    onnx.save(b.model(b.Cast(ids, to=1, output="states")), "model.onnx")
    words = shlex.split(re.search(r"treadle export (.*?[^\\])$", page, re.S | re.M)[1])
    report = exported(*filter(str.strip, words))
    line = re.search(r"^cc .*?-lm$", page, re.S | re.M)[0].replace("\\\n", "").split()
    assert line == report["build"].replace("minilm.c", "minilm/minilm.c").split()
    subprocess.run([*line, *STRICT], check=True)
    assert subprocess.check_output(["./a.out"], text=True) == "states starts with 101\n"


@pytest.mark.slow
def test_a_join_of_very_many_slices_needs_no_numpy(here):
    source = "import numpy as np\ndef turn(x): return np.concatenate(np.split(x, 33)[::-1])"
    Path("turn.py").write_text(source)
    assert exported("turn.py:turn", "--shape", "x=66000", "-o", "turned")["files"]
