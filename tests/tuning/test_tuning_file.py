"""Stored winners: where they are found, what they mean, and how they are written."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
import pytest
from targets import normal
from windows import conv

import treadle
from treadle.pipeline import Scheduler
from treadle.runtime._compiling._tuning_file import read_winners
from treadle.schedule import Schedule, Split
from treadle.tuning._store import Store

SAMPLE = Path(__file__).with_name("version1") / "tuning.json"  # it must never be edited
A, B, X = normal(17, 40), normal(40, 9), normal(40)


@attrs.frozen
class Splits(Scheduler):
    name = "splits"

    def refusal(self, group, traits):
        return "it holds a product" if group.opaque else None

    def candidates(self, group, traits):
        for factor in (2, 4, 8):
            yield Schedule(group).apply(Split("out", "i0", factor, "outer", "inner"))


def product(a, b):
    return np.maximum(0, a @ b)


def compiled(function=product, dynamic=False, **pipeline):
    return treadle.jit(function, backend="reference:kernels", dynamic=dynamic, pipeline=pipeline)


def winner(function):
    return function.lower(A, B).kernels[-1].tuned


@pytest.fixture(autouse=True)
def edited(tmp_path, monkeypatch):
    """Writes the sample with a replacement, as the default file."""
    monkeypatch.delenv("TREADLE_TUNING")
    monkeypatch.setattr("platformdirs.user_data_path", lambda _: tmp_path)

    def write(old="", new=""):
        assert old in SAMPLE.read_text()
        (tmp_path / "tuning.json").write_text(SAMPLE.read_text().replace(old, new))
        return tmp_path / "tuning.json"

    return write


def test_the_version_1_sample_keeps_its_meaning():
    multiply = compiled(tuning=SAMPLE)
    kernels = multiply.lower(A, B).kernels
    assert {kernel.tuned for kernel in kernels} == {"matmul packing=first slab=40 band=17 tile=5x8"}
    assert [kernel.ir.label for kernel in kernels] == ["pack", "matmul"]
    assert kernels[1].ir.allocations[0].shape == (1, 20, 8)  # the totals of four tiles
    np.testing.assert_allclose(multiply(A, B), product(A, B), atol=1e-5)

    negate = compiled(np.negative, dynamic=True, tuning=SAMPLE, schedulers=[Splits()])
    (kernel,) = negate.lower(X).kernels
    assert kernel.tuned.startswith("<instance>/splits, schedule")
    np.testing.assert_array_equal(negate(X), -X)


@pytest.mark.parametrize(
    ("pipeline", "side", "scheduler"),
    [
        ("fast", 66, "winograd"),
        ("default", 66, None),
        ("fast", 70, "convolution"),
        ("default", 70, "convolution"),
    ],
)
def test_winners_that_name_winograd_apply_where_the_pipeline_has_their_scheduler(
    pipeline, side, scheduler
):
    """At 66 pixels the sample's winner is Winograd's method, and at 70 it beat that method."""
    winners = SAMPLE.with_name("winograd.json")  # for a layer with its channels last
    layer = compiled(conv, extends=pipeline, remove=["direct-convolution"], tuning=winners)
    with warnings.catch_warnings(action="error"):
        kernels = layer.lower(normal(1, 32, side, side), normal(32, 32, 3, 3)).kernels
    assert {kernel.tuned.split()[0] for kernel in kernels if kernel.tuned} == {scheduler} - {None}
    assert ("winograd" in [kernel.ir.label for kernel in kernels]) == (scheduler == "winograd")


def test_a_winner_outlives_a_change_of_the_hash(edited):
    edited('"group": "', '"group": "another release ')
    assert winner(compiled())


def test_a_winner_is_only_for_its_group_and_device(edited):
    edited()
    assert not winner(compiled(lambda a, b: np.minimum(a @ b, 0)))
    assert not winner(compiled(device_class="gpu"))
    assert not winner(treadle.jit(product))


def test_a_named_file_that_serves_only_other_devices_is_said_so(edited):
    path = edited('"reference: ', '"another: ')
    with pytest.warns(UserWarning, match="has no winner for 'reference: .*, only for 'another: "):
        compiled(np.negative, tuning=path)(X[:2])
    with warnings.catch_warnings(action="error"):
        compiled(np.negative)(X[:2])
        compiled(np.negative, tuning=SAMPLE)(X[:2])


def test_the_key_covers_the_winners_of_the_device_and_nothing_else(edited):
    def key(*replacement):
        return compiled(tuning=edited(*replacement)).lower(A, B).key

    untuned = compiled().lower(A, B).key
    assert len({untuned, key(), key('"first"', '"inline"')}) == 3
    assert key('"speedup": 1.25', '"speedup": 2') == key()
    assert key('"reference: ', '"another: ') == untuned


def test_the_environment_beats_the_pipeline_which_beats_the_default(edited, tmp_path, monkeypatch):
    (tmp_path / "beside.json").write_text(SAMPLE.read_text())
    (tmp_path / "p.yaml").write_text("version: 1\ntuning: beside.json")
    edited('"first"', '"inline"')
    assert "inline" in winner(compiled())
    assert "first" in winner(compiled(extends=tmp_path / "p.yaml"))
    assert not winner(compiled(tuning="none"))
    monkeypatch.setenv("TREADLE_TUNING", "none")
    assert not winner(compiled(tuning=SAMPLE))
    monkeypatch.setenv("TREADLE_TUNING", "absent.json")
    with pytest.raises(treadle.ScheduleError, match=r"cannot read the tuning file absent\.json"):
        winner(compiled())


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"first"', '"sideways"', "'treadle/matmul' does not offer it"),
        ('"scheduler": "treadle/matmul"', '"scheduler": "a/b"', "the pipeline lacks 'a/b'"),
        ('"replaces": "treadle/matmul"', '"replaces": "a/b"', "it beat 'a/b', and"),
    ],
)
def test_a_winner_that_no_longer_applies_is_said_so(edited, old, new, reason):
    path = edited(old, new)
    with pytest.warns(UserWarning, match=f"{path}: .*no longer applies: {reason}"):
        assert not winner(compiled())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this release reads version 1"),
        ('"version": 1', '"version": true', "has no version"),
        ("]\n}", "", "is not valid JSON"),
        ('"winners"', '"losers"', "must hold just"),
        ('"types"', '"kinds"', "is damaged: winner 1 must have just the keys"),
        ('"speedup": 1.25', '"speedup": "much"', "is damaged: .* 'speedup' of the wrong type"),
        ('"speedup": 1.25', '"speedup": 0', "is damaged: .* 'speedup' that is not a positive"),
        ('"parameters"', '"options"', "is damaged: .* needs a 'candidate'"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_never_written_over(edited, old, new, message):
    text = (path := edited(old, new)).read_text()
    for use in (lambda: winner(compiled()), lambda: Store(path)):
        with pytest.raises(treadle.ScheduleError, match=f"the tuning file {path} {message}"):
            use()
    assert path.read_text() == text


def test_a_read_only_file_serves_compiles_and_is_refused_to_a_tuner(edited):
    (path := edited()).chmod(0o444)
    assert winner(compiled())
    with pytest.raises(treadle.ScheduleError, match=f"{path} is read-only"):
        Store(path)


def test_tuners_that_write_at_once_lose_nothing(edited, tmp_path):
    sample = read_winners(path := edited())
    (link := tmp_path / "link.json").symlink_to(path)

    def add(number):
        new = attrs.evolve(sample[0], device=f"device {number}")
        Store([path, link][number % 2]).update(lambda winners: [*winners, new])
        assert json.loads(path.read_text())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert len(read_winners(path)) == len(sample) + 12
    assert link.is_symlink()
