"""Under `default`, an output depends only on the inputs that it depends on in the program.

NumPy says which those are: a NaN in one input element reaches exactly the outputs that read it.
"""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from targets import Target, is_traced, normal, softmax
from windows import conv, max_pool

import treadle
from treadle import ops

repeatable = functools.partial(settings, derandomize=True, deadline=None, database=None)
POISONS = (np.nan, 1e20)


def mean_pool(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].mean((-2, -1))


_convolve_transposed = treadle.op(lambda x, w: ops.convolve_transposed(x, w, [ops.Window(3, 2)]))


def transposed_convolution(x, w):
    if is_traced(x):
        return _convolve_transposed(x, w)
    result = np.zeros((len(x), w.shape[1], 2 * x.shape[2] + 1), x.dtype)
    for tap in range(3):
        result[:, :, tap::2][:, :, : x.shape[2]] += np.einsum("nci,cf->nfi", x, w[:, :, tap])
    return result


def attention(q, k, v):
    return softmax(q @ k.swapaxes(-1, -2) / 4) @ v


def causal_attention(q, k, v):
    seen = np.arange(k.shape[-2]) <= np.arange(q.shape[-2])[:, None]
    return softmax(np.where(seen, q @ k.swapaxes(-1, -2), -np.inf)) @ v


def convolution(**options):
    return lambda x, w: conv(x, w, **options)


def assert_poison_stays_in_place(function, compiled, arguments, which, position):
    def poisoned(value):
        changed = [argument.copy() for argument in arguments]
        changed[which].flat[position] = value
        return changed

    clean = compiled(*arguments)
    with np.errstate(all="ignore"):
        reached = np.isnan(function(*poisoned(np.nan)))
    for poison in POISONS:
        got = compiled(*poisoned(poison))
        np.testing.assert_array_equal(got[~reached], clean[~reached])
        is_right = np.isnan if np.isnan(poison) else np.isfinite
        assert is_right(got[reached]).all()


def assert_zeros_stay_zero(function, compiled, arguments, which, region):
    """No term is negative, so NumPy gives zero just where all terms are zero."""
    arguments = [np.abs(argument) for argument in arguments]
    arguments[which][region] = 0
    got = compiled(*arguments)
    np.testing.assert_array_equal(got[function(*arguments) == 0], 0)
    assert (got >= 0).all()


def regions(shape):
    """Boxes that leave out little of most axes, so that whole sums fall inside them."""

    def span(extent):
        ends = st.tuples(st.integers(0, extent // 2), st.integers(extent // 2 + 1, extent))
        return st.just(slice(None)) | ends.map(lambda pair: slice(*pair))

    return st.tuples(*map(span, shape))


def check(target, function, shapes, examples):
    arguments = [normal(*shape, seed=k) for k, shape in enumerate(shapes)]
    compiled = target.jit(function)

    @repeatable(max_examples=examples)
    @given(st.data())
    def holds(data):
        for which, argument in enumerate(arguments):
            position = data.draw(st.integers(0, argument.size - 1))
            assert_poison_stays_in_place(function, compiled, arguments, which, position)
            region = data.draw(regions(argument.shape))
            assert_zeros_stay_zero(function, compiled, arguments, which, region)

    holds()


# No vector or tile divides these sizes, and the keys fill more than one block.
PROGRAMS = {
    "convolution": (convolution(pad=1), [(2, 5, 9, 7), (19, 5, 3, 3)]),
    "grouped": (convolution(pad=2, stride=2, dilation=2, groups=2), [(1, 6, 11, 8), (10, 3, 3, 2)]),
    "depthwise": (convolution(pad=1, groups=9), [(1, 9, 8, 7), (9, 1, 3, 3)]),
    "transposed": (transposed_convolution, [(2, 5, 11), (5, 7, 3)]),
    "product": (np.matmul, [(2, 19, 37), (37, 21)]),
    "max-pool": (lambda x: max_pool(x, 2), [(2, 9, 7, 10)]),
    "mean-pool": (mean_pool, [(2, 9, 7, 10)]),
    "attention": (attention, [(2, 19, 5), (2, 101, 5), (2, 101, 9)]),
    "one-query": (attention, [(2, 1, 5), (2, 261, 5), (2, 261, 9)]),
    "causal": (causal_attention, [(1, 101, 5), (1, 101, 5), (1, 101, 9)]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_output_depends_only_on_what_it_reads(name):
    check(Target("cpu"), *PROGRAMS[name], examples=12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convolution", "depthwise", "product", "max-pool", "causal"])
def test_that_holds_on_every_device(device, name):
    check(device, *PROGRAMS[name], examples=3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_that_holds_for_convolutions_of_any_shape(seed):
    pick = np.random.default_rng(seed).integers
    groups, size = pick(1, 3), pick(1, 6)
    options = {"pad": pick(3), "stride": pick(1, 3), "groups": groups}
    source = (pick(1, 3), groups * (depth := pick(1, 40)), pick(size, 40), pick(size, 40))
    weights = (groups * pick(1, 40), depth, size, size)
    function = convolution(**{name: int(value) for name, value in options.items()})
    check(Target("cpu"), function, [source, weights], examples=5)


WINOGRAD_SHAPES = [(1, 32, 66, 66), (32, 32, 3, 3)]


def test_that_holds_where_winograds_method_would_be_faster():
    check(Target("cpu"), conv, WINOGRAD_SHAPES, examples=3)


@pytest.mark.slow
def test_winograds_method_fails_both_checks():
    compiled = Target("cpu", "fast").jit(conv)
    arguments = [normal(*shape) for shape in WINOGRAD_SHAPES]
    with pytest.raises(AssertionError):
        assert_poison_stays_in_place(conv, compiled, arguments, 0, 66 * 30 + 30)
    with pytest.raises(AssertionError):
        assert_zeros_stay_zero(conv, compiled, arguments, 0, np.s_[:, :, 10:39, 10:39])
