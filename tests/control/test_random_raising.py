"""`raise-loops` keeps the results and the failures of random nests, and stays inside each array."""

import numpy as np
import pytest
import random_loops

from treadle import InputError
from treadle.ir import DeviceClass, Traits, Update, View, evaluate_index
from treadle.ir._graphs._primitives import index_grid
from treadle.ir._indices._addressing import evaluate_mask
from treadle.pipeline import Context
from treadle.plugins.loops._raising import _pass, _products


@pytest.fixture
def strict(monkeypatch):
    """Small loops count as worth raising, and NumPy may neither wrap an index nor write twice."""
    monkeypatch.setattr(_pass, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(_pass, "_check_batch", lambda *_: None)
    monkeypatch.setattr(_products, "_LEAST_DEPTH", 2)
    for kind in (View, Update):

        def evaluate(node, operands, sizes, unchecked=kind.evaluate):
            mask = getattr(node, "mask", ())
            shape, grid = index_grid(node.axes, node.indices + mask, sizes)
            used = np.broadcast_to(evaluate_mask(mask, grid), shape)
            places = [np.broadcast_to(evaluate_index(i, grid), shape)[used] for i in node.indices]
            for place, extent in zip(places, np.shape(operands[0]), strict=True):
                assert ((place >= 0) & (place < extent)).all()
            if isinstance(node, Update) and places:
                assert len(set(zip(*places, strict=True))) == used.sum()
            return unchecked(node, operands, sizes)

        monkeypatch.setattr(kind, "evaluate", evaluate)


def outcome(graph, seed, trips):
    try:
        results = graph.evaluate(random_loops.arguments(seed, trips), {graph.sizes[0]: trips})
    except InputError:
        return None
    return np.concatenate([np.ravel(result) for result in results])


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 70), marks=pytest.mark.slow)])
def test_random_nests_keep_their_meaning(strict, seeds):
    changed = 0
    for seed in seeds:
        try:
            graph = random_loops.program(seed)
        except InputError:  # a constant index is out of range
            continue
        kind = DeviceClass.GPU if seed % 3 else DeviceClass.CPU  # on a GPU, more is worth raising
        raised = _pass.RaiseLoops().run(graph, Context(Traits(device_class=kind), ()))
        changed += raised is not graph
        for trips in () if raised is graph else (0, 1, 5):
            before, after = outcome(graph, seed, trips), outcome(raised, seed, trips)
            assert (before is None) == (after is None), seed
            if before is not None:
                np.testing.assert_allclose(after, before, rtol=1e-9, err_msg=str(seed))
    assert changed > len(seeds) // 4
