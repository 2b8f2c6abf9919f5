"""What the conformance suite leaves out of the types: compilers, promotion and refusals."""

import platform
import shutil

import attrs
import numpy as np
import pytest
from targets import Target, layer_norm, normal, softmax

import treadle
from treadle import IRError, UnsupportedError, ops
from treadle.ir import DType, Input, Op, Reduce, Shuffle, TensorType
from treadle.runtime._selection import select_device
from treadle.testing.conformance._types import (
    BF16,
    EVERY,
    F16,
    assert_next_to,
    check_conversions,
    halves,
)

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flags", ["", "-mno-avx512f", "-mno-avx"])
def test_conversions_with_each_compiler_and_instruction_set(monkeypatch, compiler, flags):
    if not shutil.which(compiler) or (flags and platform.machine() != "x86_64"):
        pytest.skip(f"{compiler} {flags} is not available")
    monkeypatch.setenv("CC", f"{compiler} {flags}")
    for target in (Target("cpu"), Target("cpu", "minimal")):
        check_conversions(target, F16, 1)
    check_conversions(Target("cpu"), BF16, 1)


@treadle.op
def normalised(x):
    epsilon = ops.constant(2.0**-10, x.dtype)
    return ops.Softmax(x, (1,)).output(), ops.Standardise(x, epsilon, (1,)).output()


@slow
@halves
def test_statistics_scans_and_norms_round_only_their_results(target, half):
    def plain(x):
        return x.var(1), (x * 256).std(1), np.cumsum(x, 1), np.logaddexp.reduce(x, 1)

    def function(x):
        return *plain(x), treadle.reduce(ops.Welford(), x, axis=1)[0], *normalised(x)

    # Whole rows of two values: no result is a small difference that float32 would blur.
    x = np.where(normal(3, 2500) > 0.5, 9, 4).astype(half)
    wide = x.astype(np.float64)
    centred = wide - wide.mean(1, keepdims=True)
    standard = centred / np.sqrt(wide.var(1, keepdims=True) + 2.0**-10)
    expected = tuple(y.astype(half) for y in (*plain(wide), wide.mean(1), softmax(wide), standard))
    target.expect(function, x, expected=expected, compare=assert_next_to)


@halves
def test_widening_adds_no_kernel_to_a_norm(half):
    x = normal(8, 100).astype(half)
    for function, arguments in [
        (softmax, [x]),
        (layer_norm, [x, x[0], x[1]]),
        (lambda x: normalised(x)[0], [x]),
        (lambda x: normalised(x)[1], [x]),
        (lambda x: x.var(1), [x]),
    ]:
        assert len(treadle.jit(function).lower(*arguments).kernels) == 1


def test_a_node_that_would_sum_in_16_bits_is_refused():
    x = Input(TensorType(DType.FLOAT16, (5,))).output()
    with pytest.raises(IRError, match="cannot accumulate in float16"):
        Reduce(ops.Fold(Op.ADD), (x,), (0,))


@halves
def test_promotion_is_numpys(half):
    def function(x, scale, *others):
        mixed = (x + other for other in others)
        return *mixed, x * scale, x + 3, x @ x, np.dot(x, x), np.clip(x, 0, 1), x.mean(dtype=BF16)

    arguments = np.ones(4, half), 0.1, *(np.ones(4, dtype) for dtype in EVERY)
    Target("reference").expect(function, *arguments)


def test_the_two_types_share_no_program():
    add = treadle.jit(lambda x: x + x)
    keys = {add.lower(np.zeros(3, dtype)).key for dtype in (F16, BF16, np.uint16)}
    assert len(keys) == 3


@halves
def test_the_debug_pipeline_compares_halves(half):
    x = normal(4, 300).astype(half)
    plain = treadle.jit(softmax, backend="reference")(x)
    assert_next_to(treadle.jit(softmax, backend="reference", pipeline="debug")(x), plain)


@slow
def test_a_shuffle_keeps_the_bits_of_a_bfloat16(target):
    @treadle.kernel
    def swap(k, x):
        y, thread = k.output(x.dtype, x.shape), k.thread(32)
        k.store(y[thread], Shuffle(k.load(x[thread]), 1))
        return y

    x = normal(32).astype(BF16)
    target.expect(swap, x, expected=x[np.arange(32) ^ 1])


@pytest.mark.parametrize("dtype", [np.float64, BF16])
def test_a_type_that_the_device_lacks_is_named(target, monkeypatch, dtype):
    if target.backend == "reference":
        target = Target("reference:kernels")  # a graph is evaluated by NumPy, which lacks none
    device = select_device(target.backend)
    lacking = attrs.evolve(device.traits, lacks=(DType.of(dtype),))
    monkeypatch.setattr(type(device), "traits", property(lambda _: lacking))
    inside = target.jit(lambda x: (x.astype(dtype) / 3).astype(x.dtype))
    for function, x in ((target.jit(np.negative), np.ones(3, dtype)), (inside, normal(3))):
        with pytest.raises(UnsupportedError, match=f"needs {np.dtype(dtype)}, which the device"):
            function.lower(x)
    assert target.jit(np.negative).lower(normal(3)).kernels
