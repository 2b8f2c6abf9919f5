"""`treadle.compile(..., writes=...)`: outputs that are stored in the caller's arrays."""

import tracemalloc

import numpy as np
import pytest
from targets import DRIVEN, normal

import treadle
from treadle import InputError, ops
from treadle.explain._explain import explain
from treadle.ir import DType, Graph, HostFunction, Input, Lifetime, Op, Size, TensorType

ROWS, COLUMNS = 300, 70


def inputs_like(*arrays):
    return tuple(Input(TensorType(DType.of(a.dtype), a.shape)).output() for a in arrays)


def cache_step(table, row, places, pick):
    """It writes in three ways, reads what it has written, and may fail at `places` or `pick`."""
    table = ops.update(table, row, lambda at: (2, COLUMNS - 1 - at[0]))
    table = ops.put_points(table, [places], row)
    table = ops.put_points(table, [places, places], ops.constant(1, DType.FLOAT32), Op.ADD)
    return table, ops.take_points(table, [pick])


def in_numpy(table, row, places, pick):
    table[2, ::-1] = row
    table[places] = row
    np.add.at(table, (places, places), 1)
    return table[pick]


def operands(places=(5, -1, 5, 2), pick=(2, 5)):
    return normal(COLUMNS), np.array(places), np.array(pick)


def compiled_step(**options):
    inputs = inputs_like(normal(ROWS, COLUMNS), *operands())
    return treadle.compile(Graph(inputs, cache_step(*inputs)), writes={0: 0}, **options)


LAYOUTS = {
    "plain": lambda x: x,
    "transposed": np.asfortranarray,
    "reversed": lambda x: np.repeat(x, 2, 1)[::-1, ::2],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


def test_a_call_writes_all_or_nothing(device):
    step = compiled_step(backend=device.backend, pipeline=device.pipeline)
    for layout in LAYOUTS.values():
        table = layout(normal(ROWS, COLUMNS))
        expected = table.copy()
        for bad in (operands(places=(5, 6, ROWS, 7)), operands(pick=(0, ROWS))):
            with pytest.raises(InputError, match="out of range"):
                step(table, *bad)
            np.testing.assert_array_equal(table, expected)
        given = operands()
        written, picked = step(table, *given)
        assert written is table
        np.testing.assert_array_equal(picked, in_numpy(expected, *given))
        np.testing.assert_array_equal(table, expected)


def test_writes_take_no_memory_of_the_arrays_size():
    step, table = compiled_step(), normal(ROWS, COLUMNS)
    plan = step.lower(table, *operands()).plan
    large = [slot.lifetime for slot in plan.slots if slot.nbytes >= table.nbytes]
    assert large == [Lifetime.INPUT]


def test_a_strided_array_gets_only_its_written_part():
    n = Size("n")
    table = Input(TensorType(DType.FLOAT32, (n, 500))).output()
    row = Input(TensorType(DType.FLOAT32, (250,))).output()
    new = ops.update(table, row, lambda at: (n - 1, 2 * at[0]))
    store = treadle.compile(Graph((table, row), (new,), (n,)), writes={0: 0})
    array, values = np.zeros((500, 400), np.float32).T, normal(250)
    store(array, values * 0)
    tracemalloc.start()
    store(array, values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 20
    np.testing.assert_array_equal(array[-1, ::2], values)
    assert np.count_nonzero(array) == 250


def test_arguments_are_read_before_any_is_written(device):
    x, y = inputs_like(*[normal(5000)] * 2)
    graph = Graph((x, y), (y, x, ops.elementwise(Op.ADD, x, y)))
    options = {"backend": device.backend, "pipeline": device.pipeline}
    a, b = normal(2, 5000)
    old_a, old_b = a.copy(), b.copy()
    total = treadle.compile(graph, writes={0: 0, 1: 1}, **options)(a, b)[2]
    np.testing.assert_array_equal([a, b, total], [old_b, old_a, old_a + old_b])
    line = normal(5001)
    expected = np.concatenate([line[:1], line[:-1] + line[1:]])
    treadle.compile(graph, writes={2: 0}, **options)(line[1:], line[:-1])
    np.testing.assert_array_equal(line, expected)


@pytest.mark.parametrize("pipeline", ["default", "minimal", "debug"])
def test_a_whole_array_is_put_back_after_a_failure(pipeline):
    array, places = np.arange(5000, dtype=np.float32), np.arange(5000)[::-1].copy()
    x, indices = inputs_like(array, places)
    graph = Graph((x, indices), (ops.add(x, ops.take_points(x, [indices])),))
    add_picked = treadle.compile(graph, writes={0: 0}, pipeline=pipeline)
    with pytest.raises(InputError, match="out of range"):
        add_picked(array, places + 1)
    np.testing.assert_array_equal(array, np.arange(5000))
    add_picked(array, places)
    assert (array == 4999).all()


def test_only_the_written_output_takes_the_arguments_memory():
    (x,) = inputs_like(array := np.zeros(9000, np.float32))
    one = ops.constant(1, DType.FLOAT32)
    first, second = (ops.update(x, one, lambda _, k=k: (k,)) for k in (0, 1))
    for output in (0, 1):  # and the two programs differ in nothing but `writes`
        array[:] = 0
        results = treadle.compile(Graph((x,), (first, second)), writes={output: 0})(array)
        assert [list(np.flatnonzero(result)) for result in results] == [[0], [1]]
        assert results[output] is array


def refuse_negative(x):
    if x.min() < 0:
        raise ValueError("negative")
    return x


def test_a_host_call_that_fails_after_a_write_leaves_the_array():
    table, row = inputs_like(array := np.ones((ROWS, COLUMNS), np.float32), normal(COLUMNS))
    new = ops.update(table, row, lambda at: (0, *at))
    checked = HostFunction(refuse_negative, lambda x: x.type)(new)
    store = treadle.compile(Graph((table, row), (new, checked)), writes={0: 0})
    with pytest.raises(ValueError, match="negative"):
        store(array, -array[0])
    assert (array == 1).all()
    np.testing.assert_array_equal(store(array, 2 * array[0])[1], array)
    assert array.sum() == array.size + COLUMNS


def count_in_a_loop(counts, places):
    def step(i, counts):
        place = ops.view(places, [], lambda _: [i])
        return [ops.put_points(counts, [place], ops.constant(1, counts.dtype), Op.ADD)]

    return ops.loop(step, [counts], trips=places.shape[0])


@pytest.mark.parametrize("pipeline", ["default", pytest.param(DRIVEN, marks=pytest.mark.slow)])
def test_a_loop_works_in_the_callers_array_and_a_failure_puts_it_back(pipeline):
    counts, places = np.zeros(20_000, np.float32), np.array([3, 5, 3])
    inputs = inputs_like(counts, places)
    graph = Graph(inputs, tuple(count_in_a_loop(*inputs)))
    run = treadle.compile(graph, writes={0: 0}, pipeline=pipeline)
    slots = run.lower(counts, places).plan.slots
    assert [slot.lifetime for slot in slots if slot.nbytes >= counts.nbytes] == [Lifetime.INPUT]
    run(counts, places)
    with pytest.raises(InputError, match="out of range"):
        run(counts, np.array([1, 2, 20_000]))
    np.testing.assert_array_equal(counts, np.bincount(places, minlength=20_000))


@pytest.mark.parametrize("trips", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_arguments_that_a_loop_swaps_end_in_their_own_arrays(trips):
    a, b = normal(2, 50)
    inputs = inputs_like(a, b)
    swapped = ops.loop(lambda _, x, y: [y, ops.add(x, y)], inputs, trips=trips)
    run = treadle.compile(Graph(inputs, tuple(swapped)), writes={0: 0, 1: 1}, pipeline=DRIVEN)
    earlier = []
    for _ in range(3):
        given = a.copy(), b.copy()
        run(*given)
        earlier.append(given)
    x, y = a, b
    for _ in range(trips):
        x, y = y, x + y
    np.testing.assert_array_equal(earlier, [(x, y)] * 3)


def test_a_host_function_may_keep_what_a_loop_shows_it_of_a_written_array():
    seen, x = [], np.zeros(4, np.float32)
    log = HostFunction(lambda x: seen.append(x) or x[0] + 1, lambda x: TensorType(x.dtype, ()))

    def step(i, x):
        return [ops.update(x, log(x), lambda _: [i])]

    inputs = inputs_like(x)
    treadle.compile(Graph(inputs, tuple(ops.loop(step, inputs, trips=2))), writes={0: 0})(x)
    assert [array.tolist() for array in (*seen, x)] == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 2, 0, 0]]


def test_explain_times_the_real_program_on_copies():
    step, table = compiled_step(), normal(ROWS, COLUMNS)
    before, given = table.copy(), operands()
    report = explain("step", step._session._on().compiler, step._request(table, *given), 2)
    np.testing.assert_array_equal(table, before)
    assert len(report.kernels) == len(step.lower(table, *given).kernels)


@pytest.mark.backend("opencl")
@pytest.mark.slow
def test_arrays_on_a_device_are_written_or_restored():
    cl = pytest.importorskip("pyopencl")
    to_device = pytest.importorskip("pyopencl.array").to_device
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    step = compiled_step()
    for layout in (np.ascontiguousarray, np.asfortranarray):
        expected = layout(normal(ROWS, COLUMNS))
        table, given = to_device(queue, expected), operands()
        with pytest.raises(InputError, match="out of range"):
            step(table, *operands(pick=(0, ROWS)))
        np.testing.assert_array_equal(table.get(), expected)
        written, picked = step(table, *given)
        assert written is table
        np.testing.assert_array_equal(picked.get(), in_numpy(expected, *given))
        np.testing.assert_array_equal(table.get(), expected)


def test_bad_writes_are_refused():
    x, y = inputs_like(array := normal(4), array)
    graph = Graph((x, y), (y, x, ops.cast(x, DType.INT32)))
    for writes, message in (
        ([0], "must be a dict"),
        ({3: 0}, "has 3 outputs"),
        ({0: 2}, "has 2 arguments"),
        ({2: 0}, "cannot be written to argument 0"),
        ({0: 0, 1: 0}, "two outputs"),
    ):
        with pytest.raises(InputError, match=message):
            treadle.compile(graph, writes=writes)
    swap = treadle.compile(graph, writes={0: 0, 1: 1})
    for first, message in (
        (np.broadcast_to(array, 4), "read-only"),
        (list(array), "read-only"),
        (np.lib.stride_tricks.as_strided(array.copy(), (4,), (0,)), "share memory"),
        (array[::-1], "overlaps"),
    ):
        with pytest.raises(InputError, match=message):
            swap(first, array)


def test_overlaps_are_found_among_many_written_arrays():
    tables = tuple(Input(TensorType(DType.FLOAT32, (4,))).output() for _ in range(11))
    changed = (ops.update(x, ops.take_one(tables[-1], 0, 0), lambda _: (0,)) for x in tables[:10])
    shift = [ops.add(x, 1) for x in changed]
    run = treadle.compile(Graph(tables, tuple(shift)), writes={k: k for k in range(10)})
    memory = np.zeros((10, 4), np.float32)
    run(*memory, memory[0])
    assert (memory == 1).all()
    with pytest.raises(InputError, match="argument 9, which overlaps argument 2"):
        run(*memory[:9], memory[2, ::-1], memory[0])


def test_new_contents_that_another_write_reads_need_no_array_of_their_own():
    def step(weights, momentum, gradient):
        momentum *= 0.9
        momentum += gradient
        weights -= momentum

    mine = [normal(50, 70) + k for k in range(3)]
    theirs, compiled = [x.copy() for x in mine], treadle.jit(step, backend="cpu")
    compiled(*mine), step(*theirs)
    np.testing.assert_allclose(mine, theirs, atol=1e-5)
    assert all(slot.lifetime is not Lifetime.SCRATCH for slot in compiled.lower(*mine).plan.slots)
