"""`Mma` in kernel IR, intrinsics of a subgroup, and the scheduler that uses both."""

import ml_dtypes
import numpy as np
import pytest
from targets import Target, normal

import treadle
from treadle import IRError, RaceError, ScheduleError, UnsupportedError, ops
from treadle.ir import Access, DType, Load, Mma, Shuffle, Var, below, format_kernel
from treadle.plugins.matmul._mma_tile import _intrinsic
from treadle.schedule import Bind, ComputeAt, Reorder, Split, Tensorize

F16, BF16 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
INTERPRETER = Target("reference:kernels", "gpu-schedules")
MMA = _intrinsic(DType.FLOAT16)


def pytest_generate_tests(metafunc):
    """`machine` is each device that has `Mma`."""
    if "machine" in metafunc.fixturenames:
        names = ["cuda"] if metafunc.config.getoption("--gpu") else ["cuda-emu", "cuda-emu:reverse"]
        marks = [pytest.mark.backend("cuda"), pytest.mark.slow]
        cases = [INTERPRETER, *(pytest.param(Target(name), marks=marks) for name in names)]
        metafunc.parametrize("machine", cases, ids=str)


@treadle.op
def product(a, b):
    """Unlike NumPy's `@`, this keeps bfloat16."""
    return ops.matmul(a, b)


def uses_mma(compiled, *arguments):
    return ["mma(" in format_kernel(k.ir) for k in compiled.lower(*arguments).kernels]


def check_product(compiled, a, b):
    """Within one rounding of the result, and float32's error in each sum."""
    got, a64, b64 = compiled(a, b), a.astype(np.float64), b.astype(np.float64)
    info, expected = ml_dtypes.finfo(a.dtype), a64 @ b64
    assert (got.dtype, got.shape) == (a.dtype, expected.shape)
    rounding = np.maximum(np.abs(expected), float(info.tiny)) * float(info.eps) / 2
    assert (np.abs(got - expected) <= rounding + 1e-6 * (np.abs(a64) @ np.abs(b64))).all()


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((70, 45), (45, 67), F16),
        ((2, 3, 5, 72), (2, 3, 72, 40), BF16),
        pytest.param((3, 11, 7), (7, 1), F16, marks=pytest.mark.slow),
    ],
)
def test_a_product_of_any_shape_is_tensorized(machine, left, right, dtype):
    compiled, a, b = machine.jit(product), normal(*left, dtype=dtype), normal(*right, dtype=dtype)
    assert uses_mma(compiled, a, b) == [True]
    check_product(compiled, a, b)


@pytest.mark.slow
def test_the_tall_tile(machine):
    check_product(machine.jit(np.matmul), normal(1030, 8, dtype=F16), normal(8, 1024, dtype=F16))


def test_one_program_serves_every_size(machine):
    compiled = machine.jit(np.matmul, dynamic=True)
    assert uses_mma(compiled, normal(2, 65, 33, dtype=F16), normal(2, 33, 9, dtype=F16)) == [True]
    for batch, m, k, n in [(2, 65, 33, 9), (3, 1, 1, 70), (2, 4, 0, 3), (2, 0, 5, 3)]:
        check_product(compiled, normal(batch, m, k, dtype=F16), normal(batch, k, n, dtype=F16))


def whole_numbers(*shape):
    return np.rint(normal(*shape) * 2).astype(F16)


def test_views_and_the_epilogue_are_fused(machine):
    def layer(x, w, bias):
        return np.maximum((x.T @ w.T).reshape(9, 5, 8) + bias, 0)

    arguments = whole_numbers(40, 9), whole_numbers(40, 40), whole_numbers(8)
    assert uses_mma(machine.jit(layer), *arguments) == [True]
    machine.check(layer, *arguments, exact=True)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "k", "n"), [(70, 33, 1), (1, 1, 1), (1, 32, 70)])
def test_extents_of_one_meet_a_symbolic_one_in_a_flat_result(machine, m, k, n):
    def flat(a, b):
        return (a @ b).reshape(-1) + 1

    compiled = machine.jit(flat, dynamic={"a": [0]})
    a, b = whole_numbers(m, k), whole_numbers(2, k, n)
    assert uses_mma(compiled, a, b) == [True]
    machine.check(flat, a, b, exact=True, compiled=compiled)


@pytest.mark.slow
def test_padding_meets_no_infinity(machine):
    def function(x):
        return np.full_like(x, np.inf).T @ x

    machine.check(function, np.ones((5, 3), F16), exact=True)


@pytest.mark.slow
def test_sums_are_kept_in_float32(machine):
    ones = np.ones((2, 4096), F16)
    assert machine.jit(np.matmul)(ones, ones.T).tolist() == [[4096] * 2] * 2


def test_other_types_and_empty_products_take_the_ordinary_kernel():
    compiled = INTERPRETER.jit(np.matmul)
    assert uses_mma(compiled, normal(3, 4), normal(4, 5)) == [False]
    assert not any(uses_mma(compiled, np.ones((3, 0), F16), np.ones((0, 5), F16)))
    on_cpu = treadle.jit(np.matmul, backend="reference:kernels")
    assert uses_mma(on_cpu, np.ones((3, 4), F16), np.ones((4, 5), F16)) == [False]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_the_ordinary_kernels_sum_in_float32(target, dtype):
    ordinary = {"schedulers": ["matmul", "elementwise", "naive"]} if target.pipeline else {}
    compiled = treadle.jit(product, **target.options(**ordinary))
    a, b = np.abs(normal(9, 300, dtype=dtype)), np.abs(normal(300, 21, dtype=dtype))
    if target.runs:
        check_product(compiled, a, b)
    else:
        target.check(product, a, b, compiled=compiled)


@pytest.mark.backend("cuda")
@pytest.mark.parametrize(
    ("architecture", "dtype", "instruction"),
    [
        ("sm_80", F16, "m16n8k16.row.col.f32.f16.f16.f32"),
        pytest.param("sm_90", F16, "m16n8k16.row.col.f32.f16.f16.f32", marks=pytest.mark.slow),
        pytest.param("sm_90a", BF16, "m16n8k16.row.col.f32.bf16.bf16.f32", marks=pytest.mark.slow),
        pytest.param("sm_75", F16, None, marks=pytest.mark.slow),
    ],
)
def test_nvrtc_builds_mma_from_sm_80_on(architecture, dtype, instruction):
    a = np.ones((40, 40), dtype)
    (kernel,) = treadle.jit(product, backend=f"cuda:{architecture}").lower(a, a).kernels
    assert (
        f"mma.sync.aligned.{instruction}" in kernel.source
        if instruction
        else "mma" not in kernel.source
    )
    assert kernel.binary.startswith(b"\x7fELF")


def row(buffer, thread):
    lane = Var(buffer.shape[1])
    return Access(buffer, (thread, lane), (), lane)


@treadle.kernel
def by_hand(k, a, b, c, threads=64, active=64):
    """Each thread takes its neighbour's addend, through local memory."""
    y, thread = k.output(c.dtype, c.shape), k.thread(threads)
    board = k.local(c.dtype, c.shape)
    k.store(row(board, thread), Load(row(c, thread)))
    with k.when(below(thread, active)):
        operands = row(a, thread), row(b, thread), row(board, 63 - thread)
        k.store(row(y, thread), Mma(*map(Load, operands)))
    return y


FRAGMENTS = whole_numbers(64, 8), whole_numbers(64, 4), whole_numbers(64, 4).astype(np.float32)


def test_fragments_are_laid_out_as_in_the_ptx_manual(machine):
    left, right, addend = whole_numbers(2, 16, 16), whole_numbers(2, 16, 8), FRAGMENTS[2]
    group, member = np.divmod(np.arange(32)[:, None], 4)
    a = left[:, np.add(group, [0, 0, 8, 8] * 2), 2 * member + [0, 1, 0, 1, 8, 9, 8, 9]]
    b = right[:, 2 * member + [0, 1, 8, 9], group]
    c = (left @ right)[:, np.add(group, [0, 0, 8, 8]), 2 * member + [0, 1, 0, 1]]
    compiled, arguments = machine.jit(by_hand), (a.reshape(64, 8), b.reshape(64, 4), addend)
    assert "barrier(" in format_kernel(compiled.lower(*arguments).kernels[-1].ir)
    np.testing.assert_array_equal(compiled(*arguments), c.reshape(64, 4) + addend[::-1])


def test_the_checker_sees_the_loads_of_an_mma():
    with pytest.raises(RaceError, match="lacks the 'barriers' pass"):
        treadle.jit(by_hand, **INTERPRETER.options(remove=["barriers"])).lower(*FRAGMENTS)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (FRAGMENTS, {"active": 40}, RaceError, "an mma.*\n.*depends on the thread"),
        (FRAGMENTS, {"threads": 40}, IRError, "an mma needs a multiple of 32 threads"),
        (FRAGMENTS[2:] * 3, {}, IRError, "takes 16-bit floats, not float32"),
        (FRAGMENTS[1:2] + FRAGMENTS[1:], {}, IRError, "expected 8 x float16, found 4"),
    ],
)
def test_a_misused_mma_is_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        INTERPRETER.jit(by_hand).lower(*arguments, **options)


def test_a_device_without_mma_says_so():
    with pytest.raises(UnsupportedError, match="needs mma on float16, which the device lacks"):
        treadle.jit(by_hand).lower(*FRAGMENTS)


TILES = [
    Split("reduce0", "i0", 16, "rows", "m"),
    Split("reduce0", "i1", 8, "columns", "n"),
    Split("reduce0", "r0", 16, "depth", "k"),
    Reorder("reduce0", ["rows", "depth", "columns", "m", "n", "k"]),
]
TENSORIZE = Tensorize("reduce0", "m", MMA)


def test_a_users_schedule_tensorizes_and_partial_tiles_keep_their_loops(machine):
    steps = [*TILES, Bind("reduce0", "rows", "group"), TENSORIZE]
    compiled = machine.jit(np.matmul).with_schedule(steps)
    a, b = normal(21, 35, dtype=F16), normal(35, 18, dtype=F16)
    assert uses_mma(compiled, a, b) == [True, False]
    check_product(compiled, a, b)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (ComputeAt("reduce0", "out", None), "compute it in local memory"),
        (Bind("reduce0", "rows", "thread.x"), "takes thread.x, to which axis 'rows' is bound"),
        (Bind("reduce0", "depth", "thread.y"), "cannot share out axis 'depth'"),
    ],
)
def test_a_schedule_that_leaves_no_subgroup_is_refused(step, message):
    compiled = INTERPRETER.jit(np.matmul).with_schedule([*TILES, step, TENSORIZE])
    with pytest.raises(ScheduleError, match=message):
        compiled.lower(*[np.ones((32, 32), F16)] * 2)


def in_halves(thread, slot):
    return thread // 2, thread % 2


def pair_sums(k, x, earlier):
    """Two threads share two rows: each holds one column of both."""
    y, thread = k.output(x.dtype, earlier.shape), k.thread(32)
    first, second = (k.load(x[thread, slot]) for slot in (0, 1))
    sums = [k.let(own + Shuffle(own, 1)) for own in (first, second)]
    for slot in (0, 1):
        with k.when((-((thread + slot) % 2),)):
            k.store(y[thread, 0], sums[slot] + k.load(earlier[thread, 0]))
    return y


def declare(write, *layouts, definition=lambda x: x.sum(1)):
    return treadle.intrinsic(definition, normal(32, 2), layouts=layouts)(write)


PAIRS = (lambda thread, slot: (thread // 2 * 2 + slot, thread % 2)), (lambda thread, _: (thread,))


def test_an_intrinsic_of_shuffles_runs_on_any_device(target):
    steps = [
        Split("reduce0", "i0", 32, "rows", "i"),
        Split("reduce0", "r0", 2, "pairs", "k"),
        Reorder("reduce0", ["pairs", "i"]),
        Tensorize("reduce0", "i", declare(pair_sums, *PAIRS)),
    ]
    compiled = target.jit(lambda x: x.sum(1)).with_schedule(steps)
    target.check(lambda x: x.sum(1), normal(40, 7), compiled=compiled)


def forgetful(k, x, earlier):
    y, thread = k.output(x.dtype, earlier.shape), k.thread(32)
    k.store(y[thread, 0], k.load(x[thread, 0]) + k.load(x[thread, 1]))
    return y


def prying(k, x, earlier):
    y, thread = k.output(x.dtype, earlier.shape), k.thread(32)
    k.store(y[thread, 0], k.load(x[31 - thread, 0]))
    return y


def alone(k, x, earlier):
    y = k.output(x.dtype, earlier.shape)
    k.store(y[0, 0], 0)
    return y


OWN_ROW = (lambda thread, slot: (thread, slot)), PAIRS[1]


@pytest.mark.parametrize(
    ("write", "layouts", "message"),
    [
        (pair_sums, OWN_ROW, "disagrees with its definition"),
        (forgetful, OWN_ROW, "disagrees with its definition"),
        (pair_sums, (in_halves, PAIRS[1]), "number 0, that does not hold each element once"),
        (pair_sums, PAIRS[:1], "needs 2 layouts"),
        (prying, PAIRS, "its own thread's row"),
        (alone, PAIRS, "one axis of 32 threads"),
    ],
)
def test_a_wrong_intrinsic_of_a_subgroup_is_refused(write, layouts, message):
    with pytest.raises(IRError, match=message):
        declare(write, *layouts)


def test_an_intrinsic_of_a_subgroup_must_reduce():
    with pytest.raises(IRError, match="must end in a reduction"):
        declare(forgetful, *OWN_ROW, definition=np.negative)
