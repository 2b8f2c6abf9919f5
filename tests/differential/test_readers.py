"""Whatever the parser of IR text and the loader of pipelines get, they read it or refuse it."""

import contextlib
import functools
import re
from pathlib import Path

import pytest
from hypothesis import strategies as st

from differential.generate import below, numbered
from treadle import TreadleError
from treadle.ir import format_graph, format_kernel, parse_graph, parse_kernel
from treadle.pipeline import _config, digest
from treadle.testing import random_graph, random_kernel

STORED = Path(__file__).parents[1] / "ir" / "version1"
PIECE = re.compile(r'\s+|"[^"\n]*"|%?[\w-]+|.')
ODD = (
    *"0 1 -1 2 64 65 4294967296 18446744073709551616 1e400 0.5 nan true none".split(),
    *"null [] {} () é".split(),
    *(
        "9" * 79,
        "x" * 300,
        '""',
        '"\\0"',
        '"\\x00"',
        '"\\ud800"',
        "\0",
        "\t",
        "\n",
        "\ufeff",
        "[" * 120,
    ),
)
YAML = (
    *"&a *a <<: ? ! | > - : # --- ... ~ .inf 2001-02-30 0x 0o9 . .. ~nobody/x".split(),
    *("mine.yaml", "a/b"),
    *(f"!!{tag} " for tag in "set omap pairs binary int float bool timestamp str map seq".split()),
)
PIPELINES = (
    """version: 1
extends: default
backend: reference
schedulers: [naive, default, {scheduler: matmul, options: {}}]
insert:
  - {pass: simplify, after: fold-views, options: {max_folded: 4}}
  - &a {pass: treadle/fold-views, before: decompose}
remove: [plan-memory]
options:
  fuse: {max_inputs: 8}
""",
    """version: 1
passes:
  - decompose
  - pass: fuse
    options: &a {max_ops: 3}
  - barriers
device_class: gpu
compare: true
tuning: none
""",
)
TRIALS = pytest.mark.parametrize(
    "numbers",
    [
        range(20),
        pytest.param(range(20, 100), marks=pytest.mark.slow),
        pytest.param(range(5000), marks=pytest.mark.long),
    ],
    ids=["few", "more", "many"],
)


@functools.cache
def kind(piece):
    return re.sub(r"[a-z_][\w-]*", "a", re.sub(r"\d+", "0", piece))


@st.composite
def mutants(draw, texts, odd):
    """A valid text after a few edits. Swapping like for like gets furthest past the syntax."""

    def pick(choices):
        return choices[draw(below(len(choices)))]

    pieces = PIECE.findall(pick(texts))
    for _ in range(pick((1, 1, 1, 2, 3))):
        at = pick([k for k, piece in enumerate(pieces) if piece.strip()] or [0])
        span, start = pick((1, 1, 2, 5, 20)), pick(range(len(pieces) + 1))
        alike = {piece for piece in pieces if [kind(piece)] == [*map(kind, pieces[at : at + 1])]}
        match pick(range(10)):
            case 0:
                del pieces[at : at + span]
            case 1:
                pieces[at:at] = pieces[start : start + span]
            case 2:
                pieces[at:at] = [pick(odd) if pick((1, 1, 0)) else draw(st.text(max_size=4))]
            case 3 | 4 | 5:
                words = [k for k, piece in enumerate(pieces) if piece[-1:].isalnum()] or [0]
                pieces[(at := pick(words)) : at + 1] = [pick(odd)]
            case _:
                pieces[at : at + 1] = [pick(sorted(alike) or odd)]
    return "".join(pieces)


def survey(strategy, numbers, read):
    """Some must be read and some refused, or the edits are too wild or too tame."""
    outcomes, crashes = set(), {}
    for _, example in numbered(strategy, numbers):
        try:
            outcomes.add(read(example))
        except Exception as error:
            crashes.setdefault(f"{type(error).__name__}: {error}"[:100], example)
    assert not crashes
    assert outcomes == {True, False}


@TRIALS
@pytest.mark.parametrize("name", ["graph", "kernel"])
def test_damaged_ir_text_is_refused_or_survives_a_round_trip(name, numbers):
    parse, write, make = {
        "graph": (parse_graph, format_graph, lambda seed: random_graph(seed).graph),
        "kernel": (
            parse_kernel,
            format_kernel,
            lambda s: random_kernel(s).graph.outputs[0].node.kernel,
        ),
    }[name]
    made = [write(make(seed)) for seed in range(len(numbers) // 200 + 1)]

    def read(text):
        try:
            found = parse(text)
        except TreadleError:
            return False
        assert digest(parse(write(found))) == digest(found)
        return True

    survey(
        mutants(made + [(STORED / f"{name}.tir").read_text("utf-8")] * len(made), ODD),
        numbers,
        read,
    )


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Whether a pipeline loads, in an empty folder. Built-in ones are parsed once."""
    read, once = _config.read_document, functools.cache(_config.read_document)
    built_in = _config.BUILT_IN.values()
    monkeypatch.setattr(_config, "read_document", lambda p: (once if p in built_in else read)(p))
    monkeypatch.chdir(tmp_path)

    def load(source):
        with contextlib.suppress(TreadleError):
            return isinstance(_config.load_pipeline(source), _config.Pipeline)
        return False

    return load


@TRIALS
@pytest.mark.filterwarnings("ignore::ruamel.yaml.error.YAMLWarning")
def test_a_damaged_pipeline_file_is_loaded_or_refused(loads, numbers):
    def read(text):
        Path("mine.yaml").write_text(text, "utf-8")
        return loads("mine.yaml")

    survey(mutants(PIPELINES, ODD + YAML), numbers, read)


@pytest.mark.parametrize("name", ["~\0", "a\0.yaml", "\ud800.yaml", "x" * 300])
def test_a_name_that_no_file_can_have_is_refused(loads, name):
    assert not loads({"extends": name})
    assert loads({"tuning": name}) == name.isalpha()  # that file is read later


@TRIALS
def test_any_mapping_is_loaded_or_refused(loads, numbers):
    words = "default fuse simplify naive cpu pass scheduler options after before max_ops".split()
    odd = [
        None,
        True,
        1,
        -1,
        2**70,
        0.5,
        float("nan"),
        b"x",
        Path("x"),
        int,
        {1},
        "",
        "\0",
        "~\0",
        "x" * 300,
    ]
    leaves = st.sampled_from([*words, *odd])
    keys = st.sampled_from([*words, None, 1, ("fuse",)])
    values = st.recursive(
        leaves,
        lambda x: st.lists(x, max_size=3) | st.tuples(x) | st.dictionaries(keys, x, max_size=3),
        max_leaves=6,
    )
    survey(st.dictionaries(st.sampled_from(_config._KEYS), values, max_size=2), numbers, loads)
