"""Indexing, views and writes mean what they mean in NumPy."""

import random

import numpy as np
import pytest
from targets import Target, listed, normal

import treadle
from treadle import InputError, UnsupportedError
from treadle.ir import Lifetime, Scatter


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float64).reshape(shape) - 5


def check(function, *arguments, compiled=None):
    """Compare the results, and what becomes of the arguments."""
    compiled = compiled or treadle.jit(function, backend="reference")
    ours, theirs = ([np.array(a) for a in arguments] for _ in range(2))
    got, expected = listed(compiled(*ours)), listed(function(*theirs))
    for a, b in zip((*got, *ours), (*expected, *theirs), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def random_key(draw, shape, arrays):
    parts, length = [], draw.randint(1, 3)
    for extent in shape:
        ends = [None, None, *range(-extent - 1, extent + 2)]
        kind = (
            draw.choice(["slice", "slice", "int"] + ["array"] * 2 * arrays) if extent else "slice"
        )
        if kind == "slice":
            parts.append(slice(*draw.choices(ends, k=2), draw.choice([1, 1, 1, 2, -1, -3])))
            parts[-1] = parts[-1] if draw.random() < 0.5 else slice(None, None, parts[-1].step)
        elif kind == "int":
            parts.append(draw.randrange(-extent, extent))
        else:
            places = [draw.randrange(-extent, extent) for _ in range(length)]
            parts.append(draw.choice([places, [[place] for place in places]]))
    if draw.random() < 0.3:
        start = draw.randint(0, len(parts))
        parts[start : start + draw.randint(0, 2)] = [...]
    if draw.random() < 0.2:
        parts.insert(draw.randint(0, len(parts)), None)
    return tuple(parts)


def random_line(draw, scope):
    name = draw.choice([name for name in scope if isinstance(scope[name], np.ndarray)])
    array, new = scope[name], f"v{len(scope)}"
    key, basic = (random_key(draw, array.shape, arrays) for arrays in (draw.random() < 0.5, False))
    like = f"np.arange({array[key].size}).reshape({array[key].shape}) * x.sum().clip(2, 2)"
    axes = draw.sample(range(array.ndim), array.ndim)
    return draw.choice(
        [
            f"{new} = {name}[{basic}]",
            f"{new} = {name}[{basic}]",
            f"{new} = {name}[{key}]",
            f"{new} = {name}.transpose({axes})",
            f"{new} = {name}.reshape({[array.shape[axis] for axis in axes]})",
            f"{new} = {name}.{draw.choice(['ravel', 'flatten', 'copy', 'squeeze'])}()",
            f"{new} = {name} * 2",
            f"{name}[{key}] = {like}",
            f"{name}[{key}] += {like}",
            f"{name}[{basic}] = {draw.randint(50, 99)}",
            f"np.add.at({name}, {key}, {like})"
            if array.ndim and ... not in key
            else f"{name} -= 1",
            f"{name}[{name} % 3 == 0] *= 2",
            f"{name} += np.flip({name})",
        ]
    )


def random_program(seed, x):
    draw, lines = random.Random(seed), ["y = x + 1", "z = np.zeros(x.shape)"]
    scope = {"x": x.copy()}
    exec("\n".join(lines), {"np": np}, scope)
    for _ in range(10):
        lines.append(random_line(draw, scope))
        exec(lines[-1], {"np": np}, scope)
    source = "\n    ".join(["def program(x):", *lines, f"return {', '.join(scope)}"])
    exec(source, namespace := {"np": np})
    return namespace["program"], source


def check_random_programs(seeds, **options):
    refused = 0
    for seed in seeds:
        x = numbers(*random.Random(seed).choice([(7,), (4, 6), (3, 4, 5), (2, 3, 2, 3)]))
        program, source = random_program(seed, x)
        try:
            check(program, x, compiled=treadle.jit(program, **options))
        except Exception as error:
            if "how NumPy happens to lay out" not in str(error):
                error.add_note(source)
                raise
            refused += 1
    assert refused <= len(seeds) / 4


def test_random_views_and_writes():
    check_random_programs(range(30), backend="reference")


@pytest.mark.slow
def test_random_views_and_writes_with_symbolic_sizes_and_compiled():
    check_random_programs(range(100, 125), backend="reference", dynamic=True)
    check_random_programs(range(200, 206), backend="cpu")


@pytest.fixture
def always_updates(monkeypatch):
    """Small arrays take the route of large ones."""
    tracer = "treadle.plugins.numpy._tracer"
    monkeypatch.setattr(f"{tracer}._writes._SMALL_ARRAY", 0)
    monkeypatch.setattr(f"{tracer}._writes._SMALL_PART", 1)
    monkeypatch.setattr(f"{tracer}._memory._MOST_SELECTS", 0)
    monkeypatch.setattr("treadle.runtime._writing._patches._PATCH_OVERHEAD", 0)


def test_random_views_and_writes_as_updates(always_updates):
    check_random_programs(range(300, 320), backend="reference")


@pytest.mark.slow
def test_random_updates_with_symbolic_sizes_and_compiled(always_updates):
    check_random_programs(range(400, 415), backend="reference", dynamic=True)
    check_random_programs(range(500, 506), backend="cpu")
    check_random_programs(range(600, 603), backend="cpu", dynamic=True)


def small_writes(x, row, places, k):
    x[3] = row
    x[-2, ::-1] += row
    first = x[0].copy()
    x[0] = x[k]
    x[k] = first
    x[places, 1:3] = row[:2]
    np.add.at(x, (places, places), 1)
    np.multiply(row[:9], 2, out=x.T[5, :9])
    return x[places]


def large_slots(compiled, x, *others):
    slots = compiled.lower(x, *others).plan.slots
    return [slot.lifetime for slot in slots if slot.nbytes >= x.nbytes]


def test_small_writes_to_an_argument_need_no_copy_of_it():
    compiled, x = treadle.jit(small_writes), numbers(400, 90)
    others = numbers(90), np.array([7, -1, 7, 0]), np.int64(-5)
    with np.errstate(all="ignore"):
        check(small_writes, x, *others, compiled=compiled)
        assert large_slots(compiled, x, *others) == [Lifetime.INPUT]
        with pytest.raises(InputError, match="out of range"):
            compiled(x, others[0], np.array([1, 2, 3, 90]), others[2])
    np.testing.assert_array_equal(x, numbers(400, 90))


def recurrence(x):
    table = x * 2
    for k in list(range(1, 12)):  # a list is unrolled
        table[k] = table[k - 1] + 1
    return table


def test_a_long_chain_of_writes_to_a_temporary_goes_over_it_a_few_times_only():
    compiled, x = treadle.jit(recurrence), numbers(100, 90)
    plan = compiled.lower(x).plan
    written = [launch.written[0] for launch in plan.launches]
    assert written[-2:] == [plan.outputs[0][0]] * 2  # the later writes are in place
    assert sum(plan.slots[slot].nbytes >= x.nbytes for slot in written) <= 6
    check(recurrence, x, compiled=treadle.jit(recurrence, backend="reference"))


def smooth(u):
    for _ in range(3):
        u[1:-1] = (u[2:] + u[:-2]) / 2


def test_a_stencil_is_not_computed_again_inside_the_write_of_the_next_step():
    assert len(treadle.jit(smooth).lower(numbers(9000)).plan.launches) == 3


def stencil(u):
    out = np.zeros(u.shape, u.dtype)
    out[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return out


def test_a_stencil_is_one_vectorised_kernel():
    compiled, u = treadle.jit(stencil, backend="cpu"), normal(37, 70)
    lowered = compiled.lower(u)
    assert len(lowered.plan.run) == 1
    assert not any(isinstance(node, Scatter) for node in compiled._request((u,), {}).graph.nodes)
    loads = [
        a
        for s in treadle.ir.statements(lowered.kernels[0].ir.body)
        for a, _ in treadle.ir.accesses(s)
    ]
    assert min(access.lanes for access in loads) > 1
    check(stencil, u, compiled=compiled)


def shifted(x):
    out = np.zeros(x.shape)
    out[1:] = x[:-1]
    out[::2, -1] += np.arange(x.shape[0])[::2] + len(x)
    x[0] = out[-1]
    return out, np.eye(x.shape[0], k=1), np.linspace(0, 1, x.shape[0])


def test_one_trace_serves_many_sizes():
    compiled = treadle.jit(shifted, backend="reference", dynamic=True)
    for shape in [(5, 4), (9, 3), (17, 7)]:
        check(shifted, numbers(*shape), compiled=compiled)
    assert compiled._graphs.cache_info().currsize == 1
    for shape in [(1, 1), (2, 1)]:
        check(shifted, numbers(*shape), compiled=compiled)


def with_masks(x, y):
    x[x < 0] = -x[x < 0]
    big = y > 2
    y[big] = np.sqrt(x[big]) + y[big]
    x[:, y[0] > -4] += 1
    y[x[:, 0] > 2, 1] = 7
    y[[True, False, True]] = x[:2]
    return x[np.array([False, True, True])], y[np.arange(3) > 0, [1, 2]]


def with_functions(x, y):
    np.multiply(x, 2, out=x[::-1])
    np.add(x, 1, out=y, where=x > 0)
    np.copyto(x[0], y[1], where=y[0] < 0)
    x.sum(0, out=y[2])
    y[:, 0].fill(x[1, 1])
    np.fill_diagonal(x, 9)
    np.putmask(y, y > 5, 0)
    np.put_along_axis(x, x.argmin(1)[:, None], -1, 1)
    np.maximum.at(x[1], [0, 0, 2], y[0, :3])
    left, right = np.split(x, 2, axis=1)
    left += right
    return x.clip(0, 3, out=y), np.cumsum(x, 1, out=x)


def with_traced_positions(x, y):
    row = x[y[:, 0].argmax()]
    row[1:] *= 2
    x[0, y[0].argmin()] = 100
    counts = np.zeros(5, np.int64)
    np.add.at(counts, (y % 5).astype(int), 1)
    return row, counts, np.arange(5.0)[counts % 5], x[counts[:2] % 3, counts[2:4] % 4]


def copy_then_change(src, dst):
    dst[...] = src
    src += 10
    first = src[0, 0]
    src[0], src[1] = src[1].copy(), src[0]
    return first, src, src.T[1:]


def with_conversions(x, y):
    same, other = np.asarray(x), np.array(x)
    same[0] = 1.5
    other[1] = 2
    whole = np.empty((2, 2), np.int32)
    whole[:] = [[x[0, 0], 1], y[2, :2] + 0.7]
    np.ascontiguousarray(y)[0] = 3
    np.ascontiguousarray(y.T)[0] = 4
    return other, whole, np.array([x, y]), np.array([x.sum(), 1]), np.float32(x[0, 0])


def with_masked_sums(x, y):
    low = y < 0
    return (
        x[x[:, 0] > 0].mean(axis=0),
        np.sum(x[low] ** 2),
        (x[low] > 0).all(),
        x[:, y[0] > 7].sum(1),
    )


def with_subscripts(x, y):
    x.flat[::5] += y[0, 0]
    rows, columns = np.mgrid[: len(x), :4]
    rows += y.astype(int)
    return rows * columns, np.c_[np.ones(len(x)), x], np.r_[0:2, x[0], 7], np.abs([x[0, 0], -1])


def without_copies(x, y):
    np.astype(x, np.result_type(x, 1.0), copy=False)[0] = 1
    np.linalg.matrix_power(y[:, :3], 1)[1] = 2
    out = np.empty_like(x)
    out[:] = x.astype(np.float32, order="C")
    return out


@pytest.mark.parametrize(
    "function",
    [
        with_masks,
        with_functions,
        with_traced_positions,
        copy_then_change,
        with_conversions,
        with_masked_sums,
        with_subscripts,
        without_copies,
    ],
)
def test_writes_reach_arguments_and_views(function):
    check(function, numbers(3, 4), numbers(3, 4)[::-1] * 2)


def test_masks_and_scatters_compile():
    def both(x, y):
        return *with_traced_positions(x, y), *with_masks(x, y)

    check(both, numbers(3, 4), numbers(3, 4)[::-1] * 2, compiled=Target("cpu").jit(both))


def test_a_returned_argument_belongs_to_the_caller():
    x = numbers(3)
    same, view = treadle.jit(lambda x: (x, x[1:]), backend="reference")(x)
    x += 1
    np.testing.assert_array_equal(same, numbers(3))
    np.testing.assert_array_equal(view, numbers(3)[1:])


def write_flat(x):
    x.reshape(-1)[0] = 1


def test_a_write_that_depends_on_strides_is_refused_and_changes_nothing():
    compiled, x = treadle.jit(write_flat, backend="reference"), numbers(3, 3)
    compiled(x)
    assert x[0, 0] == 1
    with pytest.raises(UnsupportedError, match="ascontiguousarray"):
        compiled((x := numbers(3, 3)).T)
    assert x[0, 0] == -5


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("np.broadcast_to(x, (2, 3, 4))[0] = 1", InputError, "read-only"),
        ("x.astype(int).__iadd__(0.5)", InputError, "dtype float64 to int64"),
        ("x[0] = x", InputError, "cannot broadcast"),
        ("x[x[0] > 0] = 1", InputError, r"boolean index of shape \(4,\)"),
        ("x[[0, 1], [0, 1, 2]] = 1", InputError, "do not fit together"),
        ("x[0.5] = 1", InputError, "must be an integer"),
        ("x[x > 0] = x[x > 3]", InputError, "cannot broadcast"),
        ("x[x > 0] = x[0]", InputError, "cannot broadcast"),
        ("x[x[0].argmax()] = 0", InputError, "out of range"),
        ("x[[3]] = 0", InputError, "out of range"),
    ],
)
def test_a_bad_write_is_an_error_and_changes_nothing(line, error, message):
    exec(f"def program(x):\n    x += 1\n    {line}", namespace := {"np": np})
    with pytest.raises(error, match=message):
        treadle.jit(namespace["program"], backend="reference")(x := numbers(3, 4))
    np.testing.assert_array_equal(x, numbers(3, 4))
