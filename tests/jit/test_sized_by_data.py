"""Results whose length the data decides: masks, histograms, sorts, and functions on such arrays."""

import numpy as np
import pytest
from numpy_calls import CALLS, check, function_of

import treadle
from treadle import UnsupportedError, ops
from treadle.ir import (
    BindSize,
    CheckError,
    DType,
    Graph,
    Input,
    TensorType,
    format_graph,
    nested_nodes,
    parse_graph,
    staged,
)

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 5))


def run(function, *arguments):
    return treadle.jit(function, backend="reference")(*arguments)


def binds_a_size(function, *arguments):
    traced, _ = treadle.jit(function, backend="reference")._first_trace(arguments, {})
    return any(isinstance(node, BindSize) for node in nested_nodes(traced.graph))


def writes(x):
    x = x.copy()
    kept, rows = x[x > 0], x[:, 0] > 0
    x[x < 0] = np.sqrt(-x[x < 0]) + 1
    x[rows] *= x[0]
    x[x > 1] = np.cumsum(x[x > 1])
    x[rows, 2:] = x[rows][::-1, :3]
    kept[1:] += kept[0]
    np.place(x, x > 2, kept[:2])
    np.put(x, np.flatnonzero(x < 0.5), [7, 8, 9])
    x.put([-1, 30], 5, mode="clip")
    x.shape = (2, -1)
    x[0].partition(4)
    return x, kept, kept.sum(), kept.size


def test_a_selection_is_a_copy_and_takes_writes():
    check(writes, X)


def masked_in_place(x):
    x[x < 0] = -x[x < 0] * x[0][(x[x < 0] < -1).astype(int)]
    x[x[:, 0] > 1] += 1


@pytest.mark.parametrize(
    "function",
    [masked_in_place, lambda x: np.exp(x[x > 0]).max(), lambda x: x[x[:, 0] > 0].std(0)],
)
def test_assignments_and_reductions_pack_nothing(function):
    assert not binds_a_size(function, X.copy())
    assert binds_a_size(lambda x: x[x > 0][::2].sum(), X)


def test_masks_that_compare_with_one_float_argument_are_equal():
    def function(x, limit):
        x[x < limit] = -x[x < limit]

    assert not binds_a_size(function, X.copy(), 0.5)
    assert run(lambda x, limit: x[x < limit].size, X, 0.5) == np.sum(X < 0.5)


def test_python_can_see_a_selection(capsys):
    def function(x):
        kept = x[x > 0]
        print(kept[kept < 1][1:])
        return kept[0]

    expected, text = function(X), capsys.readouterr().out
    assert run(function, X) == expected
    assert capsys.readouterr().out == text


@pytest.mark.parametrize("reduce", [np.max, np.argmax])
def test_a_handler_gets_the_error_of_an_empty_selection(reduce):
    def function(x):
        try:
            return reduce(x[x > 9])
        except ValueError:
            return x[x > 0][0]

    assert run(function, X) == function(X)


def test_shifted_slices_of_a_selection_have_one_extent():
    def function(x):
        kept = x[x > 0]
        gap = np.diff(kept, 2).size - kept[1:-1].size
        return kept[2:] - kept[1:-1] * kept[:-2], np.zeros([3][gap])  # Python needs the gap

    for x in X, X[0, :1], -abs(X):
        check(function, x)


def test_a_length_that_python_needs_is_refused():
    with pytest.raises(UnsupportedError, match=r"test_sized_by_data.py:\d+: .*only"):
        run(lambda x: np.unstack(x[x[:, 0] > 0]), X)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_either_operand_of_a_convolution_may_turn_out_shorter(mode):
    def function(a, b):
        return [g(a[a > 0], b[b > 0], mode) for g in (np.convolve, np.correlate)]

    for a, b in (X[0] ** 2, X[1, :2] ** 2), (X[1, :2] ** 2, X[0] ** 2):
        check(function, a, b)


def test_an_empty_selection_gives_what_numpy_gives():
    def function(x):
        e = x[x > 9]
        results = np.median(e), e.mean(), np.roll(e, 2), np.unique(e), np.array_equal(e, x[0])
        return *results, np.searchsorted(e, x), np.bincount(e.astype(int)), np.isin(x, e), e @ e

    check(function, X)


def with_data_extents(array, masks):
    for axis, extent in enumerate(array.shape):
        array = array[(slice(None),) * axis + (masks[extent],)]
    return array


# Python, or the rank of the result, needs an extent of their operands.
NEED_EXTENTS = "polyval cov corrcoef squeeze concatenate(t) unstack histogramdd lexsort ravel_multi"


@pytest.mark.slow
@pytest.mark.parametrize("text", CALLS, ids=lambda text: text[:40])
def test_a_function_takes_extents_that_the_data_decides(text):
    function, arguments = function_of(text)
    masks = {extent: np.ones(extent, bool) for array in arguments for extent in array.shape}

    def on_selections(masks, *arrays):
        return function(*(with_data_extents(array, masks) for array in arrays))

    if any(f"np.{name}" in text for name in NEED_EXTENTS.split()):
        with pytest.raises(UnsupportedError, match="as the program runs"):
            check(on_selections, masks, *arguments)
    else:
        check(on_selections, masks, *arguments)


@pytest.mark.parametrize("dtype", ["f8", pytest.param("f4", marks=pytest.mark.slow)])
def test_a_histogram_agrees_with_numpy_at_every_edge(dtype):
    counts = treadle.jit(lambda x, low, high: np.histogram(x, 37, (low, high)), backend="cpu")
    for low, high in (0.0, 1.0), (-0.3, 7.1), (1000.1, 1000.7), (-1e30, 3e-5):
        edges = np.linspace(low, high, 38).astype(dtype)
        near = [edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf), [np.nan, np.inf]]
        x = RANDOM.choice(np.concatenate(near, dtype=dtype), 70_001)  # over two threads' parts
        for got, wanted in zip(counts(x, low, high), np.histogram(x, 37, (low, high)), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [64, 65])
def test_a_moving_median_takes_windows_of_any_length(length):
    def function(x, reach):
        out = np.zeros(len(x))
        for i in range(70, len(x)):
            window = x[i - reach : i]
            out[i] = np.median(window) + np.argsort(window)[1]
        return (out[70:],)

    check(function, RANDOM.normal(size=100), np.int64(length))


@pytest.mark.slow
def test_generated_code_selects_counts_and_searches(device):
    def function(x, k):
        kept = x[abs(x) < 1]
        return kept, x.T[x.T > 0], np.bincount(k, x[0]), np.searchsorted(x[1], kept)

    compiled = treadle.jit(function, backend=device.backend, pipeline=device.pipeline)
    for scale in 1, 1e-3, 1e9:  # some, all and none are kept
        x, k = np.sort(scale * RANDOM.normal(size=(2, 99))), RANDOM.integers(0, 40, 99)
        for got, wanted in zip(compiled(x, k), function(x, k), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_long_sort_on_a_cpu_is_one_host_call_for_all_lengths():
    compiled = treadle.jit(np.sort, backend="cpu", dynamic=True)
    short, long = RANDOM.normal(size=500), RANDOM.normal(size=777)
    np.testing.assert_array_equal(compiled(long), np.sort(long))
    assert not compiled.lower(short).kernels
    assert compiled.lower(short).key == compiled.lower(long).key


@pytest.mark.slow
def test_generated_code_takes_a_mask_of_rank_zero_or_with_no_elements():
    check(lambda z, e: (z[z > 0], e[e > 0]), np.array(2.5), np.zeros((0, 3)), backend="cpu")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_compress_in_text_fails_on_a_wrong_count(backend):
    x, mask = (Input(TensorType(dtype, (3,))).output() for dtype in (DType.INT64, DType.BOOL))
    text = format_graph(staged(Graph((x, mask), ops.Compress(x, mask, 0, 2).outputs)))
    compiled = treadle.compile(parse_graph(text), backend=backend)
    assert compiled(np.arange(3), np.array([True, False, True]))[0].tolist() == [0, 2]
    for wrong in [True, True, True], [False, True, False]:
        with pytest.raises(CheckError, match="another number"):
            compiled(np.arange(3), np.array(wrong))
