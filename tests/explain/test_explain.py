import base64
import hashlib
import html.parser
import json
import os
import sys
import time
from pathlib import Path

import attrs
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from encoder import Builder
from targets import normal

import treadle
from treadle.cli import main
from treadle.explain._explain import explain
from treadle.explain._misses import cache_state
from treadle.pipeline import GraphPass, _sources
from treadle.plugins.reference import _backend as reference
from treadle.runtime import _cache
from treadle.schedule import Bind

X = normal(8, 8)
PLUGIN = """
import attrs
from treadle.pipeline import GraphPass, hook
TREADLE_API = 1

@attrs.frozen
class Idle(GraphPass):
    name = "idle"
    def run(self, graph, context):
        return graph

@hook
def treadle_passes():
    return [Idle]
"""
NAME = '</script><img "x"><!-- \' \x1b[2J\u202e\n$script'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("program.py").write_text("def f(x):\n    return (x @ x).sum(0) + 1\n")


def report(function, *arguments, repeats=0, **options):
    compiled = treadle.jit(function, **options)
    return explain("f", compiled._compiler(), compiled._request(arguments, {}), repeats)


def state(function, *arguments, **options):
    compiled = treadle.jit(function, **options)
    return cache_state(compiled._compiler().key(compiled._request(arguments, {}).graph))


def command(*words):
    return CliRunner().invoke(main, ["explain", *words], catch_exceptions=False, color=True)


def run(flags):
    return command("program.py:f", "--shape", "x=4,4", "--repeats", "0", *flags.split())


def fuse(**options):
    return {"pipeline": {"options": {"fuse": options}}}


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (lambda x, y: np.abs(-x), fuse(max_ops=1), "max_ops, which is 1"),
        (lambda x, y: -x + y, fuse(max_inputs=1), "max_inputs, which is 1"),
        (lambda x, y: np.exp(x[0]) + y, {}, "each element of exp would be computed more"),
        (lambda x, y: np.cumsum(np.cumsum(x, 0), 1), {}, "no scheduler accepts"),
    ],
)
def test_an_edge_between_groups_has_the_reason_that_fuse_had(function, options, reason):
    found = report(function, X, X, backend="reference", **{"pipeline": "default", **options})
    (edge,) = found.boundaries
    assert (edge.producer, edge.consumer) == (0, 1)
    assert reason in edge.reason
    assert ("scan: it is not one scan with elementwise ops" in edge.details) == ("no " in reason)


def test_every_edge_is_explained_and_only_the_first_reader_was_tried():
    def function(x):
        y = np.cumsum(x, 0)
        return y @ (y @ x)

    found = report(function, X, backend="reference", pipeline="default")
    reasons = {(edge.producer, edge.consumer): edge.reason for edge in found.boundaries}
    assert reasons.keys() == {(k, group.number) for group in found.groups for k in group.reads}
    assert [edge for edge, reason in reasons.items() if "first reader" in reason] == [(0, 2)]


def test_any_pass_can_leave_notes_and_nobody_pays_for_them_otherwise():
    listened = []

    @attrs.frozen
    class Remark(GraphPass):
        name = "remark"

        def run(self, graph, context):
            listened.append(context.takes_notes)
            context.note("on the run", details=["more"])
            context.note("on a group", graph.nodes[-1])
            return graph

    options = {"pipeline": {"insert": [{"pass": Remark(), "after": "fuse"}]}}
    found = report(np.negative, X, **options)
    assert found.groups[0].notes == ["on a group"]
    assert [p.runs[0].notes for p in found.passes if p.name == "remark"] == [["on the run\n  more"]]
    assert (found.cache.status, "'remark'" in found.cache.reason) == ("uncacheable", True)
    treadle.jit(np.negative, **options).lower(X)
    assert listened == [True, False]


def test_kernels_have_their_source_schedule_and_barriers():
    def function(x):
        return x - x.max(-1, keepdims=True)

    x, options = normal(64, 2048), {"backend": "cuda-emu"}
    found = report(function, x, **options)
    (kernel,), (lowered,) = found.kernels, treadle.jit(function, **options).lower(x).kernels
    assert kernel.source in lowered.source
    assert len(kernel.barriers) == kernel.source.count("__syncthreads()") > 0
    assert "read after write" in kernel.barriers[0]
    assert any(step.startswith("bind(") for step in kernel.steps)
    assert [p.added for p in found.passes if p.name == "barriers"] == [len(kernel.barriers)]


def test_a_function_with_its_own_schedule_shows_its_steps():
    function = treadle.jit(lambda x: x.argmax(1))
    own = function.with_schedule(function.schedule(X).apply(Bind("out", "i0", "group")))
    found = explain("f", own._compiler(), own._request((X,), {}), 0)
    assert "bind('out', axis='i0', to='group')" in found.kernels[-1].steps
    assert "arg" in found.groups[0].ops[0].name


def test_time_goes_to_the_kernel_that_took_it(monkeypatch):
    clock, interpret = [0.0], reference.interpret

    def costly(kernel, *rest):
        clock[0] += 5 if "scan" in kernel.label else 1
        interpret(kernel, *rest)

    monkeypatch.setattr(reference, "interpret", costly)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    found = report(
        lambda x, empty: (-empty, np.cumsum(np.cumsum(x, 0), 0), np.abs(x[0])),
        *(normal(3, 4), normal(0, 2)),
        repeats=1,
        dynamic={"empty": 0},
        backend="reference:kernels",
    )
    assert [(k.launches, k.seconds) for k in found.kernels] == [(1, 0), (2, 10), (1, 1)]
    assert [group.seconds for group in found.groups] == [0, 5, 5, 1]
    assert found.call_seconds == 11


def test_a_miss_names_the_part_of_the_key_that_differs():
    def scale(x, k=2):
        return x * k

    def differences(*arguments, **options):
        return {d.part: d.detail for d in state(*arguments, **options).differences}

    assert "no earlier compile" in state(scale, X).reason
    treadle.jit(scale)(X)
    report(np.abs, X[0])  # the latest compile, but not the nearest
    assert state(scale, X).status == "hit"
    assert differences(scale, X[0]).keys() == {"shapes"}
    assert "(8, 8), now float32(8,)" in differences(scale, X[0])["shapes"]
    assert "a constant" in differences(scale, X, 3)["graph"]
    assert differences(np.exp, X) == {"graph": "no recent compile has these ops"}
    assert differences(scale, X, **fuse(max_ops=3)) == {"pipeline": "fuse.max_ops was 64, now 3"}
    removed = differences(scale, X, pipeline={"remove": ["unroll"]})
    assert removed == {"pipeline": "'unroll' was removed"}
    assert differences(scale, X, backend="cuda-emu") == {"device": "device was cpu, now cuda-emu"}
    assert state(scale, X, pipeline="debug").status == "uncacheable"
    key = treadle.jit(scale).lower(X).key
    (_cache.cache_directory() / f"{key}.treadle").unlink()
    assert "evicted" in state(scale, X).reason


def test_a_miss_names_the_plugin_that_was_edited(site, tmp_path):
    def install(source):
        site("idler", source)
        os.utime(tmp_path / "idler.py", (0, 0))  # as if it were edited before the process began
        _sources._digest_tree.cache_clear()

    install(PLUGIN)
    options = {"pipeline": {"insert": [{"pass": "idle", "after": "simplify"}]}}
    report(np.negative, X, **options)
    install(PLUGIN + "# edited\n")
    (found,) = state(np.negative, X, **options).differences
    assert (found.part, found.detail) == ("source", "the source of package 'idler' has changed")


def test_the_command_summarises_and_its_flags_give_detail():
    timed = json.loads(command("program.py:f", "--shape", "x=4,4", "--json").stdout)
    assert timed["cache"]["status"] == "miss"
    assert all(kernel["seconds"] > 0 for kernel in timed["kernels"])
    summary = run("").stdout
    assert "Cache: hit" in summary
    assert "no scheduler accepts them together" in summary
    detail = run("--group 0 --kernel 1 --pass fuse").stdout
    assert "elementwise: it holds a matmul" in detail
    assert timed["kernels"][1]["source"].splitlines()[-2] in detail
    assert "Pass fuse from treadle" in detail


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group 7", "there is no group 7"),
        ("--backend reference --kernel 0", "The program has none"),
        ("--pass fuze", "Did you mean 'fuse'?"),
        ("--html absent/page.html", "there is no such folder"),
        ("--json --group 0", "--json prints everything"),
    ],
)
def test_a_wrong_flag_gets_a_clear_error(flags, message):
    result = run(flags)
    assert (result.exit_code, message in result.stderr) == (1, True)


def test_the_summary_stays_short_for_a_long_program():
    Path("long.py").write_text("def f(x):\n for _ in [0] * 60: x = x.cumsum()\n return x\n")
    words = "long.py:f --shape x=4 --repeats 0".split()
    assert (
        len(command(*words).stdout.splitlines())
        < 60
        < len(command(*words, "--all").stdout.splitlines())
    )


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.scripts = [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)


def test_names_stay_text_on_the_terminal_and_on_a_page_that_loads_nothing():
    b = Builder()
    onnx.save(b.model(b.Relu(b.input(NAME, [3]), output="y")), "m.onnx")
    words = ("m.onnx", "--shape", f"{NAME}=3")
    shown = command(*words, "--repeats", "0", "--group", "0", "--html", "m.html").stdout
    assert "\x1b[2J" not in shown
    assert ascii(NAME).replace("\\'", "'")[1:-1] in shown
    page = Page("m.html")
    data, script = page.scripts
    assert json.loads(data)["groups"][0]["arguments"] == [f"{NAME}: float32(3,)"]
    assert not any(tag == "img" or {"src", "href"} & found.keys() for tag, found in page.tags)
    (policy,) = (found["content"] for _, found in page.tags if "http-equiv" in found)
    assert policy.startswith("default-src 'none'")
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in policy
