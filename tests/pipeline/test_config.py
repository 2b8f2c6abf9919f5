from typing import Literal

import attrs
import numpy as np
import pytest

import treadle
from treadle import BackendError, PipelineError
from treadle.ir import DType
from treadle.pipeline import GraphPass
from treadle.pipeline._config import load_pipeline

X = np.ones(3, np.float32)


def names(pipeline):
    return [entry.name for entry in pipeline.passes]


@pytest.fixture
def write(tmp_path):
    def save(text, name="mine.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


EDITED = """\
version: 1
extends: base.yaml  # größer
backend: reference
schedulers: [naive, default]
insert:
  - {pass: simplify, after: fold-views, options: {max_folded: 4}}
  - {pass: fold-views, before: decompose}
remove: [plan-memory]
options:
  fuse: {max_inputs: 8}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_edits_the_pipeline_that_it_extends(write, encoding, newline):
    write("version: 1\npasses: [decompose, fold-views, simplify, fuse, plan-memory]", "base.yaml")
    pipeline = load_pipeline(write(EDITED.replace("\n", newline), encoding=encoding))
    assert names(pipeline) == "fold-views decompose fold-views simplify simplify fuse".split()
    assert [entry.item.max_folded for entry in pipeline.passes[3:5]] == [4, 1024]
    assert pipeline.passes[5].item.max_inputs == 8
    first, *others = pipeline.schedulers
    assert (first.name, tuple(others)) == ("naive", load_pipeline("default").schedulers)
    assert pipeline.backend == "reference"


def test_after_is_the_last_run_and_before_is_the_first():
    insertions = [
        {"pass": "fuse", "after": "simplify"},
        {"pass": "decompose", "before": "simplify"},
    ]
    pipeline = load_pipeline(
        {"passes": ["simplify", "fold-views", "simplify"], "insert": insertions}
    )
    assert names(pipeline) == ["decompose", "simplify", "fold-views", "simplify", "fuse"]


def test_a_scheduler_can_be_removed_so_that_tuning_cannot_choose_it():
    every, left = (load_pipeline(p) for p in ("fast", {"extends": "fast", "remove": ["winograd"]}))
    assert {e.name for e in every.schedulers} - {e.name for e in left.schedulers} == {"winograd"}
    assert names(left) == names(every)


def test_fast_is_default_with_the_approximate_steps():
    fast, default = load_pipeline("fast"), load_pipeline("default")
    assert set(fast.passes + fast.schedulers) > set(default.passes + default.schedulers)
    assert load_pipeline({"extends": "fast", "remove": ["winograd", "fold-scales"]}) == default


@pytest.mark.parametrize(
    "document",
    [
        {"remove": ["winograd", "treadle/fold-scales"]},
        {"schedulers": ["default"], "remove": ["winograd"]},
        {"options": {"winograd": {}}},
    ],
)
def test_a_step_that_default_removes_can_still_be_named(document):
    assert load_pipeline(document) == load_pipeline("default")


def test_a_removed_pass_keeps_its_place_for_an_insertion():
    pipeline = load_pipeline({"insert": [{"pass": "simplify", "after": "fold-scales"}]})
    place = names(pipeline).index("channels-last")
    assert names(pipeline)[place - 2 : place] == ["decompose", "simplify"]


def test_a_removed_scheduler_comes_back_where_a_pipeline_lists_it():
    pipeline = load_pipeline({"schedulers": ["winograd", "default"]})
    assert pipeline.schedulers == load_pipeline("fast").schedulers


def test_extends_is_relative_to_the_file(write):
    write("version: 1\npasses: [simplify]", "base.yaml")
    assert names(load_pipeline(write("version: 1\nextends: base.yaml"))) == ["simplify"]


BOMB = "".join(f"a{k}: &a{k} [{', '.join([f'*a{k - 1}' if k else 'x'] * 9)}]\n" for k in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "version: 1\npasses:\n  - simplify\n  - fuze\n",
            r"mine.yaml:4: no pass named 'fuze'. Did you mean 'fuse'\?",
        ),
        (
            "version: 1\nschedulers: [matmull]",
            r":2: no scheduler named 'matmull'. Did you mean 'matmul'",
        ),
        ("version: 1\nremove: [barrier]", r":2: no pass named 'barrier'.*'barriers'"),
        ("version: 1\npases: []", r":2: 'pases' is not a key.*'passes'"),
        (
            "version: 1\noptions:\n  fuse:\n    max_input: 3",
            r":4: 'max_input' is not a key.*'max_inputs'",
        ),
        (
            "version: 1\noptions:\n  fuse: {max_inputs: many}",
            r":3: option 'max_inputs' cannot be 'many'",
        ),
        ("version: 1\noptions:\n  fuse: {max_inputs: 0}", r":3: bad options for 'fuse'"),
        ("version: 1\npasses: [barriers, fuse]", "graph pass 'fuse' cannot follow the kernel pass"),
        ("version: 1\ninsert: [{pass: fuse}]", "either 'after' or 'before'"),
        ("version: 1\nremove: []\nremove: []", ":3: found duplicate key"),
        ("version: 1\nextends: mine.yaml", "circle"),
        ("version: 1\npasses: [fuse", r"mine.yaml:\d: "),
        ("version: 2", "reads version 1, not 2"),
        ("passes: []", "must say 'version: 1'"),
        ("- fuse", "must be a mapping"),
        ("version: 1\nbackend: !!python/object/apply:os.getcwd []", "must be a name"),
        ("version: 1\nextends:", r"^[^:]*mine.yaml:2: 'extends' must be a name"),
        ("version: 1\nextends: DEFAULT", "Did you mean 'default'"),
        ("version: 1\ncompare: !!bool x", "not valid YAML"),
        ("version: 1\n---\nremove: []", "expected a single document.*but found another"),
        ("version:\xa01\nremove: []", "Line 1 has a no-break space"),
        (BOMB, "expands to more than"),
    ],
)
def test_a_bad_file_is_one_clear_error(write, text, message):
    with pytest.raises(PipelineError, match=message):
        load_pipeline(write(text))


def test_unknown_names_suggest_the_near_match(tmp_path):
    with pytest.raises(PipelineError, match="Did you mean 'gpu-schedules'"):
        treadle.jit(np.exp, pipeline="gpu_schedules")(X)
    with pytest.raises(PipelineError, match="cannot read the pipeline"):
        treadle.jit(np.exp, pipeline=tmp_path / "absent.yaml")(X)
    with pytest.raises(BackendError, match=r"no backend named 'opnecl'. Did you mean 'opencl'"):
        treadle.jit(np.exp, backend="opnecl")(X)
    with pytest.raises(BackendError, match="has no device '7'"):
        treadle.jit(np.exp, backend="cpu:7")(X)


def test_a_wrong_backend_is_traced_to_its_line_unless_it_is_overridden(write):
    write("version: 1\nbackend: cpuu", "base.yaml")
    path = write("version: 1\nextends: base.yaml")
    with pytest.raises(BackendError, match=r"base.yaml:2: no backend named 'cpuu'. Did you mean"):
        treadle.jit(np.negative, pipeline=path)(X)
    assert treadle.jit(np.negative, pipeline=path, backend="reference")(X).tolist() == [-1] * 3


def test_an_argument_beats_the_environment_which_beats_yaml(monkeypatch):
    def generates_code(**options):
        return bool(
            treadle.jit(np.exp, pipeline={"backend": "reference"}, **options).lower(X).kernels
        )

    assert not generates_code()
    monkeypatch.setenv("TREADLE_BACKEND", "cpu")
    assert generates_code()
    assert not generates_code(backend="reference")


def test_a_mapping_may_hold_a_pass_instance(cache):
    @attrs.frozen
    class Skip(GraphPass):
        def rewrite(self, node):
            return node.inputs[0]

    compiled = treadle.jit(np.exp, pipeline={"insert": [{"pass": Skip(), "before": "fuse"}]})
    assert compiled(X).tolist() == [1, 1, 1]
    assert compiled.lower(X).key is None


def test_a_file_in_a_legacy_encoding_is_told_its_fix(write):
    with pytest.raises(PipelineError, match="Save the file as UTF-8"):
        load_pipeline(write(EDITED, encoding="cp1252"))


def test_a_quoted_version_and_an_anchored_boolean_are_read(write):
    assert load_pipeline(write('version: "1"\ncompare: &strict true')).compare is True


def test_a_mapping_may_extend_a_path(write):
    base = write("version: 1\npasses: [simplify]")
    assert names(load_pipeline({"extends": base})) == ["simplify"]


def test_a_class_in_place_of_an_instance_is_told_its_fix():
    with pytest.raises(PipelineError, match=r"give an instance, as in GraphPass\(\)"):
        load_pipeline({"passes": [GraphPass]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "passes:\n- barriers\n- emulate-shuffles",
            ":4: pass 'emulate-shuffles' must run before 'barriers'",
        ),
        (
            "insert:\n- {pass: simplify, after: fuse}\n- {pass: channels-last, after: fuse}",
            ":4: pass 'channels-last' must run before 'fuse'",
        ),
        (
            "passes:\n- promote-registers\n- unroll",
            ":4: pass 'promote-registers' must run after 'unroll'",
        ),
        (
            "insert:\n- {pass: simplify, after: fuse}\n- {pass: unroll, before: fuse}",
            ":4: the graph pass 'fuse' cannot follow the kernel pass 'unroll'",
        ),
    ],
)
def test_a_wrong_order_is_refused_at_the_line_that_made_it(write, text, message):
    with pytest.raises(PipelineError, match=f"mine.yaml{message}"):
        load_pipeline(write(f"version: 1\n{text}"))


def test_a_declared_neighbour_may_be_absent_but_not_misspelt():
    def following(name):
        return {"passes": [type("Mine", (GraphPass,), {"name": "mine", "after": name})()]}

    for absent in ("fuse", "elsewhere/other"):
        assert names(load_pipeline(following((absent,)))) == ["mine"]
    with pytest.raises(PipelineError, match=r"no pass has that name. Did you mean 'fuse'"):
        load_pipeline(following("fuze"))


def test_options_are_converted_to_their_types():
    @attrs.frozen
    class Typed(GraphPass):
        sizes: tuple[int, ...] = ()
        dtype: DType = DType.FLOAT32
        limit: int | None = None
        mode: Literal["all", "some"] = "all"

    def configured(**options):
        return load_pipeline({"passes": [{"pass": Typed(), "options": options}]}).passes[0].item

    assert configured(sizes=[1, 2], dtype="int8") == Typed((1, 2), DType.INT8)
    for wrong in ({"limit": True}, {"limit": 1.5}, {"mode": "any"}, {"sizes": 3}):
        with pytest.raises(PipelineError, match=f"option {next(iter(wrong))!r} cannot be"):
            configured(**wrong)
