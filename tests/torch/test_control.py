"""Branches, loops and sizes that the data decides are compiled, and match eager torch."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import treadle

QUICK = {"backend": "reference"}


def assert_same(got, expected):
    assert_close(got, expected, equal_nan=True)
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if isinstance(a, torch.Tensor) and a.numel():
            long = [axis for axis in range(a.ndim) if a.shape[axis] > 1]
            assert [a.stride(axis) for axis in long] == [b.stride(axis) for axis in long]


def choose(condition, then, otherwise, operands):
    """In eager mode, `torch.cond` and `torch.while_loop` would themselves call `torch.compile`."""
    if torch.compiler.is_compiling():
        return torch.cond(condition, then, otherwise, operands)
    return (then if condition else otherwise)(*operands)


def repeat(test, body, carried):
    if torch.compiler.is_compiling():
        return torch.while_loop(test, body, carried)
    while test(*carried):
        carried = body(*carried)
    return carried


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_branches_may_differ_in_shape(compiled, runs, compiles, dynamic):
    def function(x, w):
        def positive(x):
            return choose(x.max() > 2, lambda y: y @ w, lambda y: y * x.shape[0], (x,))

        y = choose(x.sum() > 0, positive, lambda x: x[1:] + torch.tensor([1.0, 2, 3]), (x,))
        return y.softmax(0), y.shape[0]

    branching, w = compiled(function, dynamic), torch.randn(3, 3)
    for rows, shift in ((5, 0), (6, 3), (7, -2)):
        x = torch.rand(rows if dynamic else 5, 3) + shift
        assert_same(branching(x, w), function(x, w))
    assert (len(runs), compiles()) == (3, 1)


def test_a_branch_has_gradients_and_may_depend_on_a_size(compiled):
    def function(x, w):
        y = choose(x.shape[0] > 4, lambda x: (x @ w).sin(), lambda x: x.cos(), (x,))
        return choose(y.sum() > 0, lambda y: y * w[0], lambda y: y.exp(), (y,)).sum()

    branching, w = compiled(function, True, **QUICK), torch.randn(3, 3, requires_grad=True)
    for rows, shift in ((6, 0), (2, 0), (2, 3)):
        x = (torch.rand(rows, 3) + shift).requires_grad_()
        got, expected = (
            torch.autograd.grad(f(x, w), [x, w], materialize_grads=True)
            for f in (branching, function)
        )
        assert_close(got, expected)


def test_only_the_branch_that_is_taken_can_fail(compiled):
    def function(x, places):
        def checked():
            torch._check(places[0].item() != 1)
            return x[places]

        return choose(x[0] > 0, checked, lambda: x[:2] * 2, ())

    branching, x = compiled(function), torch.tensor([1.0, 2, 3])
    for arguments in ((x, torch.tensor([2, 0])), (-x, torch.tensor([1, 9]))):
        assert_same(branching(*arguments), function(*arguments))
    with pytest.raises(IndexError):
        branching(x, torch.tensor([0, 9]))
    with pytest.raises(RuntimeError, match="assertion failed"):
        branching(x, torch.tensor([1, 0]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_loops_carry_tensors_and_integers(compiled, runs, dynamic):
    def function(x, limit):
        def add_row(i, count, total):
            row = x[i.item() % x.shape[0]]
            _, halved = repeat(lambda n, y: n > -2, lambda n, y: (n - 1, y / 2 + n), (1, row * 1))
            return i + 1, count - 2, total + halved

        start = torch.tensor(0), 3, torch.zeros(x.shape[1])
        return repeat(lambda i, count, total: i < limit, add_row, start)

    looping = compiled(function, dynamic)
    for rows, limit in ((4, 3), (5, 0), (6, 40)):
        arguments = torch.randn(rows if dynamic else 4, 3), torch.tensor(limit)
        assert_same(looping(*arguments), function(*arguments))
    assert len(runs) == 3


def test_a_loop_has_gradients(compiled):
    def function(x, w):
        return repeat(lambda y: y.sum() < 20, lambda y: (y * w + 1,), (x,))[0].sin().sum()

    looping, w = compiled(function, **QUICK), (torch.rand(3) + 1).requires_grad_()
    for start in (0, 5):
        x = (torch.rand(3) + start).requires_grad_()
        assert_close(*(torch.autograd.grad(f(x, w), [x, w]) for f in (looping, function)))


def test_scan_and_map_are_loops(compiled):
    def function(x, w):
        last, every = scan(lambda h, row: ((h @ w + row).tanh(), h * row), torch.zeros(3), x)
        return map_rows(lambda row, y: row.cumsum(0) + y, every, last)

    def unrolled(x, w):
        h, every = torch.zeros(3), []
        for row in x:
            every.append(h * row)
            h = (h @ w + row).tanh()
        return torch.stack(every).cumsum(1) + h

    x, w = torch.randn(6, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    got, expected = compiled(function, **QUICK)(x, w), unrolled(x, w)
    assert_same(got, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), [x, w]) for y in (got, expected)))


def test_a_region_with_an_op_that_treadle_lacks_runs_in_torch(compiled):
    def function(x):
        return choose(x.sum() > 0, lambda x: torch.special.airy_ai(x), lambda x: x * 2, (x + 1,))

    x = torch.rand(3)
    with pytest.warns(UserWarning, match=r"cond \(it holds aten.special_airy_ai.default\)"):
        assert_same(compiled(function, strict=False, **QUICK)(x), function(x))


def assigned(x, key, values):
    x = x.clone()
    x[key] = values
    return x


def selections(x):
    mask, rows = x > 0, x[:, 0] > 0
    return [
        x.nonzero(),
        x[0, 0].nonzero(),
        torch.where(mask),
        x[mask] * x[mask].sum(),
        x[rows] @ x.T,
        x[rows][1:-1].softmax(0),
        x[:, x[0] > 0],
        x[rows, torch.tensor([1])],
        torch.cat([x[rows], x[~rows]]),
        x.masked_select(x[0] > 0),
        x.masked_scatter(mask, x.T * 2),
        assigned(x, mask, x[mask] + 1),
        assigned(x, rows, x[0]),
        assigned(x, (slice(None), x[0] > 0), x[:, :1]),
    ]


def counts(x):
    whole = x.round()
    count = (x[:, 0] > 0).sum().item()
    return [
        whole.unique(return_counts=True),
        whole.nan_to_num().unique(return_inverse=True),
        (x > 0).unique(sorted=False),
        (x > 0).long().unique(dim=0, return_inverse=True, return_counts=True),
        whole.unique_consecutive(return_inverse=True, return_counts=True),
        (x > 0).unique_consecutive(dim=0, return_counts=True),
        x.repeat_interleave((x[:, 1] > 0) * 2, 0),
        torch.arange(count) + torch.ones(count),
        x[:count].sum(0),
        x[count - 3 :] * count,
        count,
    ]


@pytest.mark.parametrize(
    ("function", "dynamic", "backend"),
    [(selections, False, "cpu"), (selections, True, "reference"), (counts, True, "reference")],
)
def test_the_data_may_decide_sizes(compiled, function, dynamic, backend):
    selecting, x = compiled(function, dynamic, backend=backend), torch.randn(9, 4)
    one, missing = assigned(-x.abs(), (0, 0), 1), assigned(x, (slice(2, 4), 3), torch.nan)
    for given in (x, x.abs(), -x.abs(), one, missing):
        assert_same(selecting(given), function(given))


def test_selections_have_gradients(compiled, runs):
    def function(x, y):
        mask = x > 0
        mixed = assigned(x, mask, y[mask].exp()) * x.masked_scatter(mask, y)
        return mixed.sum() + x.masked_select(y > 0).sin().sum() + x[x[:, 0] > 0].square().sum()

    selecting = compiled(function, **QUICK)
    for shift in (0, -9):
        x, y = ((torch.randn(5, 3) + shift).requires_grad_() for _ in range(2))
        assert_close(*(torch.autograd.grad(f(x, y), [x, y]) for f in (selecting, function)))
    assert len(runs) == 4


def only_checked(x):
    torch._check((x > 0).sum().item() == 2)
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].max(),
        lambda x: x[x > 0][1] * 2,
        lambda x: assigned(x, x > 0, x[:2]),
        lambda x: x.masked_scatter(x < 0, x[:2]),
        lambda x: x[x > 0] + x[:2],
        lambda x: torch.ones(x.sum().long().item()),
        lambda x: x.repeat_interleave(x.long() + 1),
        only_checked,
    ],
)
def test_a_size_that_eager_torch_refuses_is_refused(compiled, function):
    checking, good = compiled(function, **QUICK), torch.tensor([1.0, 2, -1])
    assert_same(checking(good), function(good))
    for run in (function, checking):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            run(-good.abs())
    assert isinstance(caught.value, treadle.InputError)
