"""A write to part of an argument or a buffer happens in its own memory."""

import copy

import numpy as np
import pytest
import torch
from torch.special import airy_ai  # which Treadle lacks
from torch.testing import assert_close

from treadle import InputError
from treadle.ir import Lifetime, evaluate_index


def by_position(cache, rows, places, n):
    cache[:, :, places] = rows
    return cache[:, :, :8].sum(2)


def in_every_way(cache, rows, places, n):
    cache.index_copy_(2, places + 1, rows * 2)
    cache[:, :, n : n + 2] += rows
    cache[1, :, n] = rows[0, :, 0]
    cache[0][:, places] = rows[1]
    cache[places % 2, :, places] = rows[0].transpose(0, 1)
    return cache, cache[1], cache[:, :, 2] * 2


def arguments_for(length):
    return [torch.randn(2, 3, length, 4), torch.randn(2, 3, 2, 4), torch.tensor([5, 2]), 3]


@pytest.mark.parametrize(("function", "dynamic"), [(by_position, False), (in_every_way, True)])
def test_a_write_to_a_cache_allocates_nothing_of_its_size(compiled, runs, function, dynamic):
    writing, mine = compiled(function, dynamic), arguments_for(50_000)
    theirs, version = copy.deepcopy(mine), mine[0]._version
    got, expected = writing(*mine), function(*theirs)
    assert_close((got, mine), (expected, theirs))
    assert [y is mine[0] for y in got] == [y is theirs[0] for y in expected]
    assert mine[0]._version > version
    ((model, feeds),) = runs
    plan = model.lower(feeds).plan
    sizes = dict(zip(plan.sizes, model._request(feeds).sizes, strict=False))
    own = [slot.nbytes for slot in plan.slots if slot.lifetime is not Lifetime.INPUT]
    assert max(evaluate_index(nbytes, sizes) for nbytes in own) < mine[0].nbytes / 100


def test_a_failed_call_leaves_the_cache_as_it_was(compiled):
    writing, mine = compiled(by_position), arguments_for(50_000)
    before, mine[2] = mine[0].clone(), torch.tensor([1, 50_000])
    with pytest.raises(IndexError):
        writing(*mine)
    assert_close(mine[0], before)


def reads_the_old_later(cache, rows, places, n):
    old = cache.clone()
    cache[:, :, places] = rows
    return old * airy_ai(cache.abs()), cache.clone()


def reads_the_new_later(cache, rows, places, n):
    cache[:, :, places] = rows
    return cache * airy_ai(airy_ai(rows.abs()).sum().exp())


def writes_twice(cache, rows, places, n):
    cache[:, :, places] = rows
    cache[0, 0] = airy_ai(cache[1, 1].abs())
    return cache + 1


@pytest.mark.filterwarnings("ignore:Treadle cannot compile")
@pytest.mark.parametrize("function", [reads_the_old_later, reads_the_new_later, writes_twice])
def test_a_write_keeps_its_place_among_ops_that_torch_runs(compiled, function):
    writing, mine = compiled(function, strict=False, backend="reference"), arguments_for(9)
    theirs = copy.deepcopy(mine)
    assert_close((writing(*mine), mine), (function(*theirs), theirs))


def test_a_tensor_that_is_copied_to_an_argument_stays_apart(compiled):
    def function(table, places):
        changed = table.index_put((places,), torch.ones(3))
        table.copy_(changed)
        return changed

    table = torch.zeros(4, 3)
    changed = compiled(function, backend="reference")(table, torch.tensor([1]))
    assert_close(changed, table)
    assert changed.data_ptr() != table.data_ptr()


def test_a_gradient_is_never_taken_from_the_new_contents(compiled):
    def function(weight, table):
        product = (weight * table.clone()).sum()
        table[1] = 1
        return product

    # torch saves the table in place of its clone, and must then notice the write.
    loss = compiled(function, backend="reference")(
        torch.ones(3).requires_grad_(), torch.zeros(4, 3)
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_model_refuses_a_feed_that_it_cannot_write(compiled, runs):
    compiled(by_position, backend="reference")(*arguments_for(9))
    ((model, feeds),) = runs
    (name,) = model._imported.writes.values()
    feeds = {key: np.zeros(array.shape, array.dtype) for key, array in feeds.items()}
    for feed in (feeds[name].tolist(), np.broadcast_to(feeds[name], feeds[name].shape)):
        with pytest.raises(InputError, match="writes to"):
            model.run({**feeds, name: feed})
