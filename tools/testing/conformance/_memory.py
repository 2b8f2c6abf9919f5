"""What a call may assume of its arguments, what it promises of its results, and what it frees."""

import gc
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

from treadle import InputError, ops, to_numpy
from treadle.diagnosis._case import Case
from treadle.ir import DType, Graph, Input, TensorType
from treadle.runtime import BorrowedArray, Device
from treadle.testing.conformance._target import Target, normal, softmax


def _layer() -> Case:
    """A product with weights, whose result can be fed back."""
    x, w = (
        Input(TensorType(DType.FLOAT32, shape), fixed).output()
        for shape, fixed in (((2, 33), False), ((33, 33), True))
    )
    return Case(Graph((x, w), (ops.matmul(x, w),)), (normal(2, 33), normal(33, 33) / 6))


class MemoryTests:
    @pytest.fixture(name="live_buffers")
    def _live_buffers(
        self, machine: Device, monkeypatch: pytest.MonkeyPatch
    ) -> Iterator[Callable[[], int]]:
        """Counts the buffers that the device made in the test and that something still holds."""
        # Device memory takes no weak references. The first entry shows the count of an unused one.
        watched = [object()]

        def watching(make: Callable[..., Any]) -> Callable[..., Any]:
            def made(*arguments: Any, **keywords: Any) -> Any:
                memory = make(*arguments, **keywords)
                # A host array may be its own mirror, and a mirror may come from `allocate`.
                if memory is not arguments[-1] and memory is not watched[-1]:
                    watched.append(memory)
                return memory

            return made

        def count() -> int:
            unused, *references = map(sys.getrefcount, watched)
            return sum(number > unused for number in references)

        for method in ("allocate", "mirror"):
            monkeypatch.setattr(type(machine), method, watching(getattr(type(machine), method)))
        gc.disable()
        yield count
        gc.enable()

    def test_any_strides_byte_order_and_alignment(self, device: Target) -> None:
        compiled, x = device.jit(lambda x: x + 1), normal(6, 40)
        unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
        off_a_vector = normal(241)[1:].reshape(x.shape)
        strided = np.asfortranarray(x), x[::-1], np.broadcast_to(x[0], x.shape)
        for given in (*strided, x.astype(">f4"), unaligned, off_a_vector):
            np.testing.assert_array_equal(compiled(given), given + 1)

    def test_another_librarys_array_is_read_at_any_offset_and_strides(
        self, device: Target, machine: Device
    ) -> None:
        whole = np.arange(400, dtype=np.uint8)
        views = [
            np.ndarray((4, 8), np.int32, whole, 4),
            np.ndarray((3, 2, 5), np.int32, whole, 200, (-8, 0, 40)),
            np.ndarray((7,), ">i4", whole, 1, (5,)),
        ]
        memory = machine.mirror(whole, filled=True)
        borrowed = [
            BorrowedArray(
                machine,
                view.shape,
                view.dtype,
                memory,
                strides=view.strides,
                offset=view.ctypes.data - whole.ctypes.data,
                address=0,
            )
            for view in views
        ]
        results = device.jit(lambda arrays: [array ^ 1 for array in arrays])(borrowed)
        for got, view in zip(results, views, strict=True):
            np.testing.assert_array_equal(to_numpy(got), view ^ 1, strict=True)

    def test_an_argument_is_read_anew_in_every_call(self, device: Target) -> None:
        compiled, x = device.jit(lambda x: x + 1), normal(6, 40)
        for _ in range(2):
            x *= 2
            given = x.copy()
            np.testing.assert_array_equal(compiled(x), given + 1)
            np.testing.assert_array_equal(x, given)

    def test_results_belong_to_the_caller(self, device: Target) -> None:
        def twice(x: Any) -> Any:
            y = x * 2
            return y, y, y.reshape(-1), x

        compiled, x = device.jit(twice), normal(3, 5)
        results = compiled(x)
        compiled(x + 1)
        for k, (got, expected) in enumerate(zip(results, twice(x), strict=True)):
            np.testing.assert_array_equal(got, expected)
            assert not any(np.shares_memory(got, other) for other in (x, *results[:k]))

    def test_a_bad_index_is_an_error_and_the_next_call_works(self, device: Target) -> None:
        compiled, table = device.jit(lambda table, rows: table[rows] * 2), normal(7, 33)
        for bad in (7, -8, 2**40):
            with pytest.raises(InputError, match="out of range for an axis of length 7"):
                compiled(table, np.array([0, bad, 1]))
        rows = np.array([6, -7, -1])
        np.testing.assert_array_equal(compiled(table, rows), table[rows] * 2)

    def test_threads_may_call_at_once_and_get_the_same_bits(self, device: Target) -> None:
        compiled, w = device.jit(lambda x, w: softmax(x @ w)), normal(30, 200)
        inputs = [normal(70, 30, seed=seed) for seed in range(8)]
        with ThreadPoolExecutor(4) as pool:
            together = list(pool.map(lambda x: compiled(x, w), inputs * 2))
        np.testing.assert_array_equal(together, [compiled(x, w) for x in inputs * 2])

    def test_an_output_may_stay_on_the_device_and_be_fed_back(self, device: Target) -> None:
        case = _layer()
        (x, w), run = case.arrays, device.compiler().compile(case.request())
        (first,) = run([x], (), kept=[0])
        (second,) = run([first], (), kept=[0])
        np.testing.assert_allclose(to_numpy(second), x @ w @ w, atol=2e-5)
        np.testing.assert_allclose(to_numpy(first), x @ w, atol=2e-5)

    def test_what_is_dropped_frees_its_memory_without_the_cycle_collector(
        self, device: Target, live_buffers: Callable[[], int]
    ) -> None:
        compiled = device.jit(lambda x: softmax(x, 0).sum(1))
        np.testing.assert_allclose(compiled(normal(5, 7)).sum(), 7, rtol=1e-5)
        assert live_buffers() > 0
        del compiled
        assert live_buffers() == 0
        run = device.compiler().compile(_layer().request())
        kept = run([normal(2, 33)], (), kept=[0])
        del run
        assert live_buffers() == 1
        del kept
        assert live_buffers() == 0
