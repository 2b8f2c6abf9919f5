"""Hand-written kernels: barriers, atomics, shuffles, bounds and the device's own limits."""

from typing import Any

import numpy as np
import pytest

from treadle import InputError, kernel
from treadle.ir import Buffer, DType, KernelBuilder, Shuffle, below, ceil_div
from treadle.testing import random_kernel
from treadle.testing.conformance._target import Target, normal


@kernel
def row_sums(k: KernelBuilder, x: Buffer, threads: int = 128) -> Buffer:
    rows, length = x.shape
    y, total = k.output(x.dtype, [rows]), k.local(x.dtype, [1], "total")
    row, thread = k.group(rows), k.thread(threads)
    with k.when(below(thread, 1)):
        k.store(total[0], 0)
    with k.loop(ceil_div(length, threads)) as step, k.when(below(step * threads + thread, length)):
        k.atomic_add(total[0], k.load(x[row, step * threads + thread]))
    with k.when(below(thread, 1)):
        k.store(y[row], k.load(total[0]))
    return y


@kernel
def _mirrored(k: KernelBuilder, x: Buffer, threads: int) -> Buffer:
    """Each row passes through one local buffer, so the loop's back edge needs a barrier too."""
    rows, length = x.shape
    y, tile, t = k.output(x.dtype, x.shape), k.local(x.dtype, [length]), k.thread(threads)
    with k.loop(rows) as row:
        with k.loop(length // threads) as step:
            k.store(tile[step * threads + t], k.load(x[row, step * threads + t]))
        with k.loop(length // threads) as step:
            k.store(y[row, step * threads + t], k.load(tile[length - 1 - step * threads - t]))
    return y


@kernel
def _histogram(k: KernelBuilder, x: Buffer, bins: int) -> Buffer:
    counts = k.output(DType.INT32, [bins])
    i = k.group(ceil_div(x.shape[0], 64)) * 64 + k.thread(64)
    with k.when(below(i, x.shape[0])):
        k.atomic_add(counts[k.index(k.load(x[i]), bins)], 1)
    return counts


@kernel
def _shuffled(k: KernelBuilder, *arrays: Buffer) -> tuple[Buffer, ...]:
    """Each array goes twice as far as the one before."""
    t = k.thread(4) * 16 + k.thread(16)  # a subgroup spans both axes
    results = tuple(k.output(x.dtype, x.shape) for x in arrays)
    for bit, (x, y) in enumerate(zip(arrays, results, strict=True)):
        k.store(y[t], k.let(Shuffle(k.load(x[t]), 1 << bit)))
    return results


class KernelTests:
    def test_barriers_order_a_zero_and_atomic_adds(self, target: Target) -> None:
        compiled = target.jit(lambda x: row_sums(x + 1) * 2)
        x = np.zeros((4, 1000), np.float32)
        target.check(lambda x: (x + 1).sum(1) * 2, x, compiled=compiled, exact=True)

    def test_barriers_hold_in_a_loop_at_the_limits_of_the_traits(self, target: Target) -> None:
        traits = target.device.traits
        threads = min(traits.max_threads, 1024)
        length = min(traits.local_bytes, 48 << 10) // 4 // threads * threads
        compiled = target.jit(lambda x: _mirrored(x, threads=threads))
        target.check(lambda x: x[:, ::-1], normal(3, length), compiled=compiled, exact=True)

    def test_barriers_join_rows_that_span_several_warps(self, target: Target) -> None:
        def function(x: Any, a: Any) -> Any:
            b = 2 * a
            return x.sum(1), (a - a.sum(1, keepdims=True)) + (b - b.sum(1, keepdims=True))

        ones = (np.ones(shape, np.float32) for shape in ((64, 8192), (128, 1024)))
        target.check(function, *ones, exact=True)

    def test_random_kernels_agree_with_the_interpreter(self, target: Target) -> None:
        target.verify(map(random_kernel, range(4)))

    def test_a_shuffle_brings_the_partners_bits(self, target: Target) -> None:
        def function(*arrays: Any) -> Any:
            return tuple(x[np.arange(64) ^ 1 << bit] for bit, x in enumerate(arrays))

        x = (normal(64, dtype=np.float64) * 30).clip(0)
        dtypes = filter(target.has, ("float64", "float32", "float16", "int8", "bool"))
        target.check(function, *map(x.astype, dtypes), compiled=target.jit(_shuffled), exact=True)

    def test_operands_may_be_views_and_extents_symbolic(self, target: Target) -> None:
        compiled = target.jit(lambda x: row_sums(x.T[::-1], threads=64), dynamic=True)
        for shape in [(70, 3), (1, 1), (0, 2), (2, 0)]:
            target.check(lambda x: x.sum(0)[::-1], normal(*shape), compiled=compiled)

    def test_outputs_start_as_zeros_on_every_call(self, device: Target) -> None:
        compiled, x = device.jit(lambda x: _histogram(x, bins=9) + 1), np.arange(200) ** 2 % 7
        for _ in range(2):
            np.testing.assert_array_equal(compiled(x), np.bincount(x, minlength=9) + 1)
        with pytest.raises(InputError, match="out of range for an axis of length 9"):
            compiled(x + 5)

    def test_outputs_are_distinct_and_operands_need_not_be(self, device: Target) -> None:
        @kernel
        def both(k: KernelBuilder, a: Buffer, b: Buffer) -> tuple[Buffer, ...]:
            total, place = k.output(a.dtype, a.shape), k.output(DType.INT64, a.shape)
            i = k.group(a.shape[0])
            k.store(total[i], k.load(a[i]) + k.load(b[i]))
            k.store(place[i], i)
            return total, place

        x = normal(5)
        first, *rest = device.jit(lambda x: (*both(x, x), both(x, x)[0], both(x, -x)[1]))(x)
        first += 1
        np.testing.assert_array_equal([first, *rest], [x + x + 1, range(5), x + x, range(5)])

    def test_an_access_outside_a_buffer_fails_the_call(self, device: Target) -> None:
        @kernel
        def careless(k: KernelBuilder, x: Buffer, like: Buffer) -> Buffer:
            y, i = k.output(x.dtype, like.shape), k.thread(6)
            k.store(y[i], k.load(x[i]))
            return y

        compiled, x = device.jit(careless, dynamic=True), normal(6)
        for source, like, length in ((x[:5], x, 5), (x, x[:4], 4)):
            with pytest.raises(InputError, match=f"out of range for an axis of length {length}"):
                compiled(source, like)
        np.testing.assert_array_equal(compiled(x, x), x)

    def test_a_negative_extent_runs_nothing(self, device: Target) -> None:
        @kernel
        def windows(k: KernelBuilder, x: Buffer) -> Buffer:
            count = k.output(DType.INT32, [1])
            for extent in x.shape:
                k.group(extent - 2)
            k.atomic_add(count[0], 1)
            return count

        compiled = device.jit(windows, dynamic=True)
        assert [compiled(normal(*shape))[0] for shape in [(4, 5), (1, 0), (1, 5)]] == [6, 0, 0]
