"""The order of trials, the judgement of noise, and the candidates that there are to try."""

import attrs
import numpy as np
import pytest
from targets import layer_norm, normal, softmax
from windows import conv

import treadle
from treadle.ir import Graph, fixed_values, format_graph, parse_graph
from treadle.pipeline import Choice
from treadle.pipeline._winners import Winner, offers
from treadle.schedule import Group
from treadle.tuning._groups import Target
from treadle.tuning._inputs import made_up
from treadle.tuning._jobs import Listing, Task, Trial, WorkerLostError
from treadle.tuning._measurer import Measurer
from treadle.tuning._paired_timing import compare_times
from treadle.tuning._search import Search
from treadle.tuning._store import Store


def runs(seconds, noise, random):
    return lambda: seconds * random.lognormal(0, noise)


@pytest.mark.parametrize(
    ("ratio", "noise", "wins"), [(1, 0.3, 0), (0.99, 0, 0), (1.2, 0.3, 0), (0.8, 0.03, 50)]
)
def test_only_a_gain_beyond_noise_wins_a_race(ratio, noise, wins, monkeypatch):
    monkeypatch.setattr("treadle.tuning._paired_timing._SECONDS", 0)
    random = np.random.default_rng(0)
    results = [compare_times(runs(1, noise, random), runs(ratio, noise, random)) for _ in range(50)]
    assert sum(result.is_faster for result in results) == wins


def test_a_race_goes_on_while_noise_hides_a_gain(monkeypatch):
    monkeypatch.setattr("treadle.tuning._paired_timing._SECONDS", 0)
    random = np.random.default_rng(0)
    assert all(
        compare_times(runs(1, 0.3, random), runs(0.5, 0.3, random)).is_faster for _ in range(20)
    )


def test_a_machine_that_speeds_up_favours_neither_side():
    clock = iter(0.9 ** np.arange(1000)).__next__
    assert not compare_times(clock, clock).is_faster


@attrs.define
class Landscape:
    """A runner on which each parameter is best at 3."""

    tried: list = attrs.Factory(list)
    lasts: int = 1000

    def list_candidates(self, task, seconds):
        grid = Choice.grid(print, a=range(5), b=range(5), c=range(5))
        return Listing([{"scheduler": "s", "parameters": c.parameters} for c in grid], [])

    def trial(self, task, candidate, seconds):
        if len(self.tried) == self.lasts:
            raise WorkerLostError("gone")
        self.tried.append((task.graph, tuple(candidate["parameters"].values())))
        ratio = 0.1 + sum(abs(value - 3) for value in self.tried[-1][1]) / 10
        return Trial(candidate, "faster" if ratio < 0.95 else "no gain", "", ratio, ratio)

    def close(self):
        pass


def search(path, **costs):
    targets = [
        Target(n, 1, cost, Task(n, ()), Winner("d", n, n, "s", None, 1, ""), n, list)
        for n, cost in costs.items()
    ]
    return Search(targets, Store(path), print, resume=True)


def test_the_costliest_group_goes_first_and_each_is_climbed_before_the_rest(tmp_path):
    runner = Landscape(lasts=90)
    with pytest.raises(treadle.BackendError, match="No worker is left"):
        list(search(tmp_path / "t.json", cheap=1, costly=2.5).run([runner], 60))
    assert [name for name, _ in runner.tried[:17]] == ["costly"] * 16 + ["cheap"]
    best = [winner.candidate["parameters"] for winner in Store(tmp_path / "t.json").winners()]
    assert best == [{"a": 3, "b": 3, "c": 3}] * 2

    lost, left = Landscape(lasts=3), Landscape()
    list(search(tmp_path / "t.json", cheap=1, costly=2.5).run([lost, left], 60))
    everything = runner.tried + lost.tried + left.tried
    assert len(everything) == len(set(everything)) == 2 * 124


def test_of_two_tuners_the_better_winner_stays(tmp_path):
    late = search(tmp_path / "t.json", group=1)
    for tuner, count in ((search(tmp_path / "t.json", group=1), 40), (late, 3)):
        with pytest.raises(treadle.BackendError):
            list(tuner.run([Landscape(lasts=count)], 60))
    assert [winner.speedup for winner in Store(tmp_path / "t.json").winners()] == [10]


def group_of(function, *arguments):
    body = function.lower(*arguments).graph.outputs[0].node.body
    return parse_graph(format_graph(Graph(body.inputs, body.outputs)))


def test_made_up_indices_are_in_range_and_varied():
    graph = group_of(treadle.jit(lambda t, i: t[i] * 2), normal(7, 3), np.zeros(200, np.int8))
    (indices,) = (array for array in next(made_up(graph, {})) if array.dtype == np.int8)
    assert set(indices) == set(range(7))


@pytest.mark.slow
@pytest.mark.parametrize("pipeline", ["default", "gpu-schedules"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: x.T + y, [(37, 35), (35, 37)]),
        (lambda x: x.var(0), [(531, 19)]),
        (layer_norm, [(3, 517), (517,), (517,)]),
        (lambda a, b: np.tanh(a @ b), [(37, 71), (71, 21)]),
        (lambda x, w: conv(x, w, pad=1), [(1, 3, 7, 5), (5, 3, 3, 3)]),
        (lambda q, k: softmax(q @ k.T) @ k, [(21, 5), (53, 5)]),
    ],
)
def test_a_late_candidate_of_each_built_in_scheduler_is_right(function, shapes, pipeline):
    with_choices = {"extends": pipeline, "remove": ["direct-convolution"]}  # that one offers none
    compiled = treadle.jit(function, pipeline=with_choices)
    graph, compiler = group_of(compiled, *(normal(*s) for s in shapes)), compiled._compiler()
    group, runner = Group(graph, fixed_values(graph)), compiler.runner
    names = [name for name, _ in offers(runner.first_scheduler(group), group, runner.traits)]
    assert len(names) > 1
    assert len(set(map(str, names))) == len(names)
    subject = Measurer(compiler, graph, 0)
    subject.choose_inputs((), None)
    assert subject.consult_reference() is None
    choosing = subject._choosing(names[-1])
    assert subject._fault(choosing, subject._load(choosing)) is None
