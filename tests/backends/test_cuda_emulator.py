"""The emulator shows the faults that a GPU may hide. The race checker never sees these kernels."""

import re
from pathlib import Path

import numpy as np
import pytest
from targets import layer_norm, normal, softmax

import treadle
from treadle import BackendError
from treadle.ir import DeviceClass
from treadle.plugins.cfamily import HostCompiler
from treadle.plugins.cuda import _nvrtc, _prelude
from treadle.runtime import Call
from treadle.runtime._selection import select_device

pytestmark = pytest.mark.backend("cuda")

ORDERS = ("cuda-emu", "cuda-emu:reverse")
BODIES = {
    "peek": "__shared__ float s[64]; x[blockIdx.x * 64 + t] = s[t]; s[t] = 1;",
    "arrive": "int place = atomicAdd((int*)x, 1); x[1 + place] = blockIdx.x * 64 + t;",
    "zero_then_add": """
        __shared__ float s[1];
        if (t == n % 64) s[0] = 0;
        if (n >= 64) __syncthreads();
        atomicAdd(s, 1.0f);
        __syncthreads();
        x[t] = s[0];""",
    "past_a_shuffle": """
        __shared__ float s[64];
        s[t] = t;
        tr_shuffle(0, 1);
        x[t] = s[t ^ n];""",
    "early_exit": "if (t >= 40) return;\n__syncthreads();",
    "two_barriers": "if (t < 32) __syncthreads();\nelse __syncthreads();",
    "half_a_shuffle": "if (t % 32 < 16) tr_shuffle(t, 1);",
    "two_shuffles": "if (t % 2) tr_shuffle(t, 1);\nelse tr_shuffle(t, 1);",
    "shuffle_or_barrier": "if (t == 3) tr_shuffle(t, 1);\n__syncthreads();",
    "exchange": "x[t] = tr_shuffle(tr_shuffle(t, n) * 3, 1);",
    "misaligned": "x[0] = tr_aligned<quad>(x + n)->e[0];",
    "product": "float* own = x + t * 10; tr_mma(own, (unsigned*)own + 4, (unsigned*)own + 8);",
}
SOURCE = "\n".join(
    [
        *_prelude.REPLACED,
        "struct __align__(16) quad { float e[4]; };",
        *(
            f'extern "C" __global__ void __launch_bounds__(64) {name}(float* x, long long n) {{\n'
            f"int t = threadIdx.x; {body} }}"
            for name, body in BODIES.items()
        ),
    ]
)


@pytest.fixture(scope="module")
def run():
    binary = select_device(ORDERS[0]).build(SOURCE)

    def launch(order, name, x=None, n=0, *, blocks=1, threads=64):
        device, x = select_device(order), np.zeros(129, np.float32) if x is None else x.copy()
        (function,), memory = device.load(binary, [name]), device.mirror(x, filled=True)
        device.launcher([Call(function, (0,), (n,), blocks, threads)], 1)([memory])
        device.finish([(memory, x)])
        return x

    return launch


def test_nvrtc_accepts_the_kernels_of_these_tests():
    assert _nvrtc.compile_cubin(SOURCE, "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize("order", ORDERS)
def test_shared_memory_starts_poisoned_in_every_block(run, order):
    assert np.isnan(run(order, "peek", blocks=2)[:128]).all()


def test_the_two_orders_are_opposite_and_atomics_lose_nothing(run):
    forward, reverse = (run(order, "arrive", blocks=2) for order in ORDERS)
    assert forward.view(np.int32)[0] == reverse.view(np.int32)[0] == 128
    assert forward[1:].tolist() == reverse[:0:-1].tolist() == list(range(128))


@pytest.mark.parametrize(("zeroer", "hides", "shows"), [(0, *ORDERS), (63, *ORDERS[::-1])])
def test_a_missing_barrier_gives_a_wrong_answer_in_one_order(run, zeroer, hides, shows):
    def totals(order, barrier):
        return set(run(order, "zero_then_add", n=zeroer + 64 * barrier)[:64].tolist())

    assert totals(hides, True) == totals(shows, True) == totals(hides, False) == {64}
    assert totals(shows, False) == {1}


@pytest.mark.parametrize("order", ORDERS)
def test_a_warp_runs_ahead_of_the_others_past_a_shuffle(run, order):
    assert not np.isnan(run(order, "past_a_shuffle", n=16)).any()
    assert np.isnan(run(order, "past_a_shuffle", n=32)).sum() == 32


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("early_exit", "barrier.*0 reached the barrier on line 3.*40 reached the end"),
        ("two_barriers", "barrier.*0 reached the barrier on line 2.*32 reached .* on line 3"),
        ("half_a_shuffle", "warp.*reached the shuffle on line 2.*reached the end"),
        ("two_shuffles", "warp.*reached the shuffle.*reached the shuffle"),
        ("shuffle_or_barrier", "warp.*3 reached the shuffle.*reached the barrier"),
    ],
)
def test_divergence_is_an_error_that_spoils_no_later_launch(run, order, name, message):
    with pytest.raises(BackendError, match=f"stopped {name}: divergent {message}"):
        run(order, name)
    assert run(order, "zero_then_add", n=64)[0] == 64


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("distance", [1, 2, 4, 8, 16])
def test_a_shuffle_exchanges_within_each_warp(run, order, distance):
    assert run(order, "exchange", n=distance)[:64].tolist() == [
        (t ^ 1 ^ distance) * 3 for t in range(64)
    ]


@pytest.mark.parametrize("order", ORDERS)
def test_mma_follows_the_lane_layout_of_the_ptx_manual(run, order):
    a, b = normal(16, 16, dtype=np.float16), normal(16, 8, dtype=np.float16)
    a[3, 5], a[9], c = np.inf, np.arange(16) * 2.0**-24, normal(16, 8)
    c[9] = 0
    # "Matrix Fragments for mma.m16n8k16 with floating point type"; i numbers a lane's elements.
    group, member = np.divmod(np.arange(32)[:, None], 4)
    i = np.arange(8)
    in_a = group + 8 * np.isin(i, (2, 3, 6, 7)), 2 * member + i % 2 + 8 * (i >= 4)
    i = np.arange(4)
    in_b = 2 * member + i % 2 + 8 * (i >= 2), group
    in_c = group + 8 * (i >= 2), 2 * member + i % 2
    fragments = np.hstack([c[in_c], a[in_a].view(np.float32), b[in_b].view(np.float32)])
    expected = a.astype(np.float64) @ b.astype(np.float64) + c
    got = run(order, "product", fragments, threads=32)[:, :4]
    np.testing.assert_allclose(got, expected[in_c], rtol=1e-7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("misaligned", {"n": 1}, "thread 0 of block 0 made a misaligned vector access"),
        ("exchange", {"n": 1, "threads": 40}, "needs a whole warp, but the last has 8 threads"),
        ("peek", {"threads": 65}, "from 1 to 64 threads, not 65"),
        ("peek", {"blocks": 2**31}, "a CUDA grid holds at most 2147483647"),
    ],
)
def test_what_a_gpu_would_refuse_is_an_error(run, name, options, message):
    with pytest.raises(BackendError, match=message):
        run(ORDERS[0], name, **options)


def test_gpu_never_means_the_emulator(monkeypatch):
    emulators = [device for device in treadle.devices() if device.name in ORDERS]
    assert [device.traits.device_class for device in emulators] == [DeviceClass.GPU] * 2
    monkeypatch.setattr("treadle.runtime._selection.devices", lambda: emulators)
    with pytest.raises(BackendError, match="no GPU is available"):
        select_device("gpu")


def test_ptx_lives_only_in_the_prelude():
    files = Path(_prelude.__file__).parents[1].rglob("*.py")
    inline = re.compile(r"\b(asm|__asm__)\s*(volatile|\((?!\"\" ))")  # an empty one holds no PTX
    assert [file.name for file in files if inline.search(file.read_text())] == ["_prelude.py"]
    with pytest.raises(BackendError, match="runs no PTX"):
        select_device(ORDERS[0]).build('__device__ void f() { asm volatile("trap;"); }')


def test_the_host_compiler_gets_the_kernel_bodies_that_nvrtc_gets(cache, monkeypatch):
    def block(x, w, b):
        return layer_norm(softmax(x @ w), b, b)

    given, build = [], HostCompiler.build
    monkeypatch.setattr(HostCompiler, "build", lambda *a: given.append(a[1]) or build(*a))
    arguments = normal(5, 40), normal(40, 1024), normal(1024)
    treadle.jit(block, backend="cuda-emu")(*arguments)
    kernels = treadle.jit(block, backend="cuda:sm_80").lower(*arguments).kernels
    bodies = [kernel.source[kernel.source.index('extern "C"') :].strip() for kernel in kernels]
    assert any("tr_shuffle" in body and "__syncthreads" in body for body in bodies)
    assert all(any(body in module for module in given) for body in bodies)
