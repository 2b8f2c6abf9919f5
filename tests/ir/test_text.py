"""IR text: stored samples, exact constants and labels, a plugin's classes, and bad input."""

import enum
import random
import re
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

from treadle import IRError, ir, ops
from treadle.ir import (
    UNHASHED,
    Buffer,
    Composite,
    Constant,
    DType,
    Graph,
    Input,
    Kernel,
    Literal,
    Op,
    Reduce,
    Size,
    Store,
    TensorType,
    Value,
    Var,
    format_graph,
    format_kernel,
    parse_graph,
    parse_kernel,
)
from treadle.ir._text import _vocabulary
from treadle.pipeline import digest

GRAPH, KERNEL = (
    (Path(__file__).parent / "version1" / name).read_text("utf-8").strip()
    for name in ("graph.tir", "kernel.tir")
)
X = Input(TensorType(DType.FLOAT32, (4,))).output()


def again(graph):
    back = parse_graph(format_graph(graph))
    assert digest(back) == digest(graph)
    return back


def test_stored_text_of_version_1_keeps_its_meaning():
    graph, kernel = parse_graph(GRAPH), parse_kernel(KERNEL)
    assert (format_graph(graph), format_kernel(kernel)) == (GRAPH, KERNEL)
    assert digest(parse_graph("\ufeff" + GRAPH.replace("\n", " # ✓\r\n"))) == digest(graph)
    newer = {ir.Assert, ir.BindIndex, ir.Stop, ir.StopIfFailed, ir.While}
    assert {type(s) for s in ir.statements(kernel.body)} == {*ir.Statement.__args__} - newer
    x, places = np.arange(16, dtype=np.float32).reshape(2, 8), np.int32([1])
    others = [np.ones(value.shape, np.float32) for value in (graph.inputs[k] for k in (1, 3, 4))]
    sizes = dict(zip(graph.sizes, (2, 1), strict=True))
    results = graph.evaluate([x, others[0], places, *others[1:]], sizes)
    np.testing.assert_array_equal(results[4], np.stack([0 * x[0], *x, x[0], 2 * x[1]]))
    np.testing.assert_allclose(results[7], x.cumprod(1), rtol=1e-6)
    assert results[10].view(np.uint32).tolist() == [0x7FA00001, 0x7FC00000, 0x7F800000, 1 << 31]


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_constants_and_literals_keep_their_bits(dtype):
    width = dtype.itemsize
    ones = [b"\xff" * (width - 1) + top for top in (b"\xff", b"\x7f")]
    zeros = [bytes(width - 1) + top for top in (b"\0", b"\x80")]
    data = b"".join(ones + zeros) + np.random.default_rng(0).bytes(300 * width)
    constant = Constant(TensorType(dtype, (304,)), data)
    assert again(Graph((), constant.outputs)).nodes[0].data == data
    if dtype.kind == "c":  # kernels have only its real parts
        return
    y = Buffer(dtype, ())
    with np.errstate(all="ignore"):
        stores = tuple(Store(y[()], Literal(element, dtype)) for element in constant.array)
    kernel = Kernel((y,), (), (), (), stores)
    assert digest(parse_kernel(format_kernel(kernel))) == digest(kernel)


LABELS = [
    "",
    "a b",
    '"""\\',
    "\n\r\0#}",
    "名前😀",
    "\ud83d\ude00",
    "add",
    "i0",
    "x_",
    "x_1",
    "where",
]


@pytest.mark.parametrize("label", [*LABELS, "version", "buffer", "group", "v", "n"])
def test_any_label_survives(label):
    old, (m, n), i = Var(2), (Size(label), Size(label)), Var(2)
    x = Input(TensorType(DType.INT8, (m + 2 * n,)), True, label).output()
    graph = again(Graph((x,), (x,), (n, m)))
    assert [graph.inputs[0].node.label, *(size.label for size in graph.sizes)] == [label] * 3
    y = Buffer(DType.INT8, (n,), label=label)
    store = Store(y[m + 2 * i + 3 * old], Literal(1, DType.INT8))
    kernel = Kernel((y,), (), (i, old), (), (store,), label)
    back = parse_kernel(format_kernel(kernel))
    assert (digest(back), back.label, back.parameters[0].label) == (digest(kernel), label, label)


def test_the_inputs_of_a_subgraph_need_not_be_arguments():
    two = Constant(X.type, np.float32([2] * 4).tobytes()).output()
    mean, variance, _ = Reduce(ops.Welford(), (ops.elementwise(Op.MUL, X, two),), (0,)).outputs
    again(Graph((two, mean, variance), (two, ops.elementwise(Op.ADD, mean, variance))))


class Edge(enum.Enum):
    WRAP = 1


@attrs.frozen
class Taps:
    weights: tuple
    edge: Edge


@attrs.frozen
class Blur(Composite):
    name = "text-blur"

    scale: float = 0.0
    source: Value = X
    _taps: object = None
    note: object = attrs.field(default=None, metadata=UNHASHED)

    def decompose(self):
        return [self.source]


@attrs.frozen
class OtherSoftmax(Blur):
    name = "softmax"


@attrs.frozen
class Largest(ops.Fold):
    spare: int = 0


def test_the_classes_of_a_plugin_need_no_help():
    i, y = Var(3), ops.elementwise(Op.EXP, X)
    taps = Taps((-0.0, float("nan"), -3, True, b"\0", [1], {"k": (2 * i, i)}, X.type), Edge.WRAP)
    blurred = OtherSoftmax(source=Blur(-0.0, y, taps, note=print).output()).output()
    graph = Graph((X,), Reduce(Largest(Op.MAX, 1), (blurred,), (0,)).outputs)
    back = again(graph)
    assert [type(node) for node in back.nodes] == [type(node) for node in graph.nodes]
    assert " = text_blur(" in format_graph(graph)
    softmax = parse_graph("graph(%x: float32(4)) { %y = softmax(%x, [0]) return %y }")
    assert type(softmax.nodes[0]) is ops.Softmax


@attrs.frozen
class OtherExp(Blur):
    name = "exp"


def test_a_built_in_of_a_later_release_leaves_a_plugin_its_word(monkeypatch):
    later = {"softmax", "exp", "fold"}
    monkeypatch.setattr(_vocabulary, "_FIRST_WORDS", {*_vocabulary._FIRST_WORDS} - later)
    stored = "graph(%x: float32(4)) { %y = softmax(source=%x) %z = exp(source=%y) return %z }"
    assert [type(node) for node in parse_graph(stored).nodes] == [OtherSoftmax, OtherExp]
    with pytest.raises(IRError, match="no record named 'fold'"):
        parse_graph(node("%y = reduce(%x, reducer=fold(add), axes=[0])"))

    weights = ops.Softmax(ops.elementwise(Op.EXP, X), (0,)).output()
    graph = Graph((X,), (ops.reduce(ops.Fold(Op.ADD), weights, [0]),))
    assert all(f'"treadle/{name}"(' in format_graph(again(graph)) for name in later)


def test_a_field_that_cannot_be_hashed_is_shown_and_not_read():
    text = format_graph(Graph((X,), Blur(taps={1}).outputs))
    assert "taps=<set>" in text
    with pytest.raises(IRError):
        parse_graph(text)


def test_the_op_of_an_installed_plugin_is_found_by_a_fresh_process(tmp_path):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[treadle]\nmine = mine\n")
    (tmp_path / "mine.py").write_text(
        "import attrs\nfrom treadle.ir import Composite\nTREADLE_API = 1\n@attrs.frozen\n"
        "class Same(Composite):\n x: object\n name = 'same'\n def decompose(self): return [self.x]"
    )
    text = "graph(%x: int8()) { %y = same(%x) return %y }"
    code = f"import treadle; assert treadle.ir.parse_graph({text!r}).nodes[0].name == 'same'"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def node(text):
    return f"size n size m\ngraph(%x: float32(4)) {{\n{text}\nreturn %x }}"


def statement(text):
    return f"kernel {{\nglobal data: float32(4)\n{text}\n}}"


BAD = [
    ("version 2\n$ new syntax", "1:9: this release reads version 1, not 2; it needs a newer"),
    ("", "1:1: expected 'graph', found the end of the text"),
    ("size n = 1 assume n == 0", "1:19: this assumption does not hold"),
    (node("%y = sofmax(%x)"), "3:6: no op named 'sofmax'. Did you mean 'softmax'?"),
    (node("%y = softmax(%x, axis=[0])"), "3:18: no field of softmax named 'axis'. Did you mean"),
    (node("%y = softmax(%x)"), "3:6: 'softmax' needs 'axes'"),
    (node('%y = softmax(%x, "0")'), "3:6: 'axes' of 'softmax' is of the wrong kind"),
    (node("%y = exp(%xx)"), "3:10: no value named '%xx'. Did you mean '%x'?"),
    (node("%x = exp(%x)"), "3:1: '%x' is defined twice"),
    (node("%y: int8(4) = exp(%x)"), "3:1: '%y' is of type float32(4,), not int8(4,)"),
    (node("%y = add(%x)"), "3:6: add takes 2 operands, not 1"),
    (node("%y: flot32() = constant(1)"), "3:5: no dtype named 'flot32'. Did you mean 'float32'?"),
    (node("%y: int8() = constant(300)"), "3:23: 300 is not of type int8"),
    (node(f"%y: int8({10**18}) = constant(1)"), "1 numbers cannot be a constant"),
    (node('%y = text_blur(taps="this.Zen"())'), "3:21: no record named 'this.Zen'"),
    (node('%y = text_blur(taps="subprocess.Popen"("true"))'), "3:21: no record named"),
    (node('%y = text_blur(taps="treadle.pipeline._document.Part"(1, ""))'), "no record named"),
    (node(f"%y = iota([], {'9' * 10**5})"), "3:15: a number may have at most 80 digits"),
    (node(f"%y = iota([], {'(' * 10**4}"), "nested more than 100 deep"),
    (node(f"%y = iota({'[' * 10**4}"), "nested more than 100 deep"),
    (node(f"%y = iota([], n{' // m' * 10**3})"), "nested more than 100 deep"),
    (node(f"%y = iota([], 1{'*(n + m + n // 2 + m // 2 + 1)' * 60})"), "product is too large"),
    (statement("dta[0] = 1"), "3:1: no buffer named 'dta'. Did you mean 'data'?"),
    (statement("barier"), "3:1: no statement named 'barier'. Did you mean 'barrier'?"),
    (statement("data[0] = int32(1)"), "3:1: expected 1 x float32, found 1 x int32"),
    (statement("data[0] = exp(1)"), "3:15: this number needs a type"),
    (statement("for i < 4 {} data[i] = 1"), "3:14: the index"),
    (statement("if true {" * 10**3), "nested more than 100 deep"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_mistake_is_placed_and_explained(text, message):
    with pytest.raises(IRError, match=re.escape(message)):
        (parse_kernel if text.startswith("kernel") else parse_graph)(text)
    assert "this" not in sys.modules


@pytest.mark.parametrize("trials", [25, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["graph", "kernel"])
def test_damaged_text_gives_ir_or_an_error_with_a_place(kind, trials):
    text, parse, write = {
        "graph": (GRAPH, parse_graph, format_graph),
        "kernel": (KERNEL, parse_kernel, format_kernel),
    }[kind]
    words, chance, messages = re.findall(r"%?\w+\s*|.\s*", text), random.Random(0), []
    for _ in range(trials):
        at, other = chance.randrange(len(words)), chance.choices(words, k=chance.randrange(2))
        try:
            found = parse("".join(words[:at] + other + words[at + chance.randrange(2) :]))
        except IRError as error:
            messages.append(str(error))
        else:
            assert digest(parse(write(found))) == digest(found)
    assert messages
    assert all(re.match(r"<text>:\d+:\d+: ", message) for message in messages)
