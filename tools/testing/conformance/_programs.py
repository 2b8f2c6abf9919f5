"""Each kind of generated kernel, at sizes that cross a vector, a group and a tile."""

from typing import Any

import numpy as np
import pytest

from treadle import InputError, op, ops
from treadle.ir import CheckError, HostFunction, Op, Value
from treadle.testing import random_graph
from treadle.testing.conformance._target import Target, gelu, layer_norm, normal, softmax

CASES: dict[str, tuple[Any, ...]] = {
    "bias and gelu": (lambda x, b: gelu(x + b), (67, 133), (133,)),
    "a long vector": (lambda x: x * 2 + 1, (70_001,)),
    "rank 0": (lambda x: (x + 1, x.sum().max()), ()),
    "views": (lambda x: np.concatenate([x.T[::-1], np.exp(x[1:, 2:21].reshape(-1, 19))]), (19, 36)),
    "softmax": (softmax, (3, 11, 257)),
    "softmax down columns": (lambda x: softmax(x, 1), (2, 33, 70)),
    "layer norm": (layer_norm, (33, 384), (384,), (384,)),
    "norm of long rows": (layer_norm, (2, 9001), (9001,), (9001,)),
    "column statistics": (lambda x: (x.mean(0), x.var(0)), (1025, 70)),
    "several axes": (lambda x: x.mean((0, 2, 3)), (3, 5, 7, 9)),
    "two launches": (lambda x: x - x.mean(), (300_001,)),
    "two launches down columns": (lambda x: x.mean(0), (9000, 3)),
    "argmax": (lambda x: (x.argmax(1), x.argmin()), (5, 1025)),
    "matmul with epilogue": (
        lambda a, w, b, r: gelu(a @ w / 20 + b) + r,
        (131, 401),
        (401, 70),
        (70,),
        (131, 70),
    ),
    "batched matmul of views": (
        lambda q, k: q.transpose(1, 0, 2) @ k.transpose(1, 2, 0),
        (17, 3, 8),
        (33, 3, 8),
    ),
    "vector products": (lambda a, v: (a @ v, v @ v), (5, 37), (37,)),
    "empty axes": (lambda a, b: (a.sum(1), a @ b, a + 1), (3, 0), (0, 2)),
}


@op
def _convolved_and_pooled(x: Value, w: Value) -> Value:
    y = ops.convolve(x, w, [ops.Window(3, before=1, after=1)] * 2)
    return ops.reduce(ops.Fold(Op.MAX), ops.slide(y, [ops.Window(2, 2)] * 2, 2), (4, 5))


_MESSAGE = 'x is "0" */ %s\\\n'  # it would break the source, if it were put there


@op
def _checked_and_padded(x: Value) -> Value:
    checked = ops.check(x, ops.elementwise(Op.NE, x, 0), _MESSAGE, error=ZeroDivisionError)
    return ops.pad(checked, [(1, 1), (1, 1)], "constant")


class ProgramTests:
    @pytest.mark.parametrize("name", CASES)
    def test_programs_agree_with_numpy(self, target: Target, name: str) -> None:
        function, *shapes = CASES[name]
        target.check(function, *(normal(*shape, seed=k) for k, shape in enumerate(shapes)))

    def test_rows_may_be_symbolic(self, target: Target) -> None:
        def block(x: Any, w: Any, b: Any) -> Any:
            return softmax(layer_norm(x @ w + b, b, b))

        compiled = target.jit(block, dynamic={"x": 0})
        w, b = normal(40, 50) / 6, normal(50)
        for rows in (5, 0, 1, 33, 129):
            target.check(block, normal(rows, 40), w, b, compiled=compiled)
        assert len({compiled.lower(normal(rows, 40), w, b).key for rows in (0, 1, 129)}) == 1

    def test_every_axis_may_be_symbolic(self, target: Target) -> None:
        def block(x: Any, w: Any) -> Any:
            return softmax(x @ w), x.sum(0)

        compiled = target.jit(block, dynamic=True)
        for m, k, n in [(3, 5, 7), (1, 1, 1), (70, 200, 65), (2, 0, 3)]:
            target.check(block, normal(m, k), normal(k, n) / 8, compiled=compiled)

    def test_long_sums_do_not_drift(self, device: Target) -> None:
        x = np.full((2, 1 << 20), 0.1, np.float32)
        np.testing.assert_allclose(
            device.jit(lambda x: x.sum(1))(x), x.sum(1, dtype=float), rtol=1e-5
        )

    def test_attention_and_scans_agree_with_numpy(self, target: Target) -> None:
        def function(q: Any, k: Any) -> Any:
            return softmax(q @ k.T / 4) @ k, np.cumsum(k, 0) / 8

        target.check(function, normal(9, 17), normal(70, 17))

    def test_a_convolution_and_a_pool_agree_with_numpy(self, target: Target) -> None:
        def function(x: Any, w: Any) -> Any:
            padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
            patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
            y = np.einsum("nchwij,fcij->nfhw", patches, w)
            return y.reshape(2, 17, 3, 2, 5, 2).max((3, 5))

        compiled = target.jit(_convolved_and_pooled)
        target.check(function, normal(2, 3, 6, 10), normal(17, 3, 3, 3) / 5, compiled=compiled)

    def test_a_scatter_keeps_the_last_update_and_fails_on_a_bad_index(self, device: Target) -> None:
        compiled = device.jit(op(lambda x, rows, new: ops.put_points(x, [rows], new)))
        x, new = normal(3, 37), normal(3, 37, seed=1)
        got = compiled(x, np.array([2, 0, -1]), new)
        np.testing.assert_array_equal(got, [new[1], x[1], new[2]])
        with pytest.raises(InputError, match="out of range for an axis of length 3"):
            compiled(x, np.array([2, 3, 0]), new)

    def test_a_check_fails_with_its_message_and_never_for_padding(self, device: Target) -> None:
        compiled = device.jit(_checked_and_padded)
        x = np.arange(1, 112, dtype=np.float32).reshape(3, 37)
        for place in ((0, 0), (2, 36)):
            spoiled = x.copy()
            spoiled[place] = 0
            with pytest.raises(CheckError) as caught:
                compiled(spoiled)
            assert str(caught.value) == _MESSAGE
            assert isinstance(caught.value, ZeroDivisionError)
        np.testing.assert_array_equal(compiled(x), np.pad(x, 1))

    def test_host_calls_run_between_kernels(self, device: Target) -> None:
        sort = op(HostFunction(np.sort, lambda x: x.type))
        compiled = device.jit(lambda x: (sort(x), sort(sort(-x).T) * 2), dynamic=True)
        for rows in (3, 70, 0):
            x = normal(rows, 37)
            direct, computed = compiled(x)
            np.testing.assert_array_equal(direct, np.sort(x), strict=True)
            np.testing.assert_array_equal(computed, np.sort(np.sort(-x).T) * 2, strict=True)

    def test_random_graphs_agree_with_the_reference(self, target: Target) -> None:
        target.verify(map(random_graph, range(3)))
