"""Every CPU scheduler at sizes that fit no vector or tile, for `tox -e sanitizers`."""

import itertools
import os
import random

import attrs
import numpy as np
import pytest
from by_hand import Written
from children import in_children
from strays import check_empty_axis, check_indexing
from targets import Target, is_traced, layer_norm, normal, softmax
from windows import conv, max_pool

import treadle
from treadle.ir import LoopKind, below
from treadle.pipeline._config import load_pipeline
from treadle.pipeline._runner import Runner
from treadle.plugins.cpu._backend import CpuDevice
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._compiling._keys import Uncacheable
from treadle.testing import random_graph, random_kernel
from treadle.testing.conformance._kernels import row_sums

CPU = Target("cpu")


def attention(q, k, v, bias=0):
    return softmax(q @ k.swapaxes(-1, -2) + bias) @ v


def scattered(x, rows, new):
    y = x.copy()
    np.add.at(y, rows, new)
    return y


def heads(rows, keys):
    return normal(2, rows, 5), normal(2, keys, 5), normal(2, keys, 19)


def by_hand(x):
    return row_sums(x, threads=32) if is_traced(x) else x.sum(1)


@attrs.frozen
class Case:
    """Each further list of arguments goes through the same program, with symbolic sizes."""

    scheduler: str
    function: object
    calls: list
    dynamic: object = False


def case(scheduler, function, *arguments, then=(), dynamic=False):
    return Case(scheduler, function, [arguments, *then], dynamic)


CASES = {
    "attention": case("attention", attention, *heads(21, 101), normal(21, 101)),
    "winograd-4": case(
        "winograd", lambda x, w: conv(x, w / 12, pad=1), normal(1, 17, 7, 5), normal(19, 17, 3, 3)
    ),
    "product-of-any-size": case(
        "matmul",
        lambda a, b: a @ b,
        *(normal(13, 5), normal(5, 19)),
        then=[(normal(m, k), normal(k, 19)) for m, k in ((1, 1), (0, 3), (3, 0), (133, 301))],
        dynamic={"a": [0, 1], "b": [0]},
    ),
    "winograd-2": case(
        "winograd", lambda x, w: conv(x, w / 12), normal(2, 17, 5, 7), normal(17, 17, 3, 3)
    ),
    "convolution": case(
        "convolution",
        lambda x, w: conv(x.transpose(0, 3, 1, 2), w, pad=1, stride=2),
        *(normal(2, 9, 7, 3), normal(19, 3, 3, 3)),
    ),
    "product": case(
        "matmul", lambda a, b, c: a @ b.T + c, normal(13, 37), normal(35, 37), normal(35)
    ),
    "packed-product": case("matmul", lambda a, b: a @ b, normal(263, 7), normal(7, 21)),
    "one-query": case("attention", attention, *heads(1, 37)),
    "direct": case(
        "direct-convolution",
        lambda x, w: conv(x, w, pad=1, stride=2, groups=3),
        *(normal(2, 3, 9, 21), normal(9, 1, 3, 3)),
    ),
    "long-filter": case(
        "direct-convolution", lambda a, v: np.convolve(a, v), normal(1301), normal(600)
    ),
    "depthwise": case(
        "window",
        lambda x, w: conv(x.transpose(0, 3, 1, 2), w, pad=1, groups=19),
        normal(1, 5, 7, 19),
        normal(19, 1, 3, 3),
    ),
    "pool": case("window", lambda x: max_pool(x, 3), normal(1, 19, 7, 10)),
    "norm": case("row-norm", layer_norm, normal(5, 77), normal(77), normal(77)),
    "softmax-of-any-size": case(
        "row-norm",
        softmax,
        normal(3, 17),
        then=[(normal(*shape),) for shape in ((1, 1), (0, 5), (9, 131))],
        dynamic=True,
    ),
    "rows-and-columns": case("reduction", lambda x: (x.argmax(1), x.var(0)), normal(37, 45)),
    "long-sum": case("reduction", lambda x: x.mean(), normal(70_001)),
    "first-true": case("reduction", lambda x: (x > 2).argmax(1), normal(5, 1003)),
    "bytes": case(
        "reduction",
        lambda x, m: (x.max(0), x.min(1), x.argmax(1), m.any(0), m.all(1)),
        *((normal(19, 301) * 30).astype(np.int8), normal(19, 301) > 1.5),
    ),
    "bits": case("reduction", lambda m: np.packbits(m, 1), normal(2, 8 * 4133) > 0),
    "scans": case("scan", lambda x: (x.cumsum(0), x.cumsum(1)), normal(7, 133)),
    "long-scan": case("scan", np.cumsum, np.arange(33_001)),
    "scatter": case("scatter", scattered, normal(5, 37), np.array([4, -5, 4]), normal(3, 37)),
    "padding": case(
        "elementwise",
        lambda x, y: (np.pad(x, 3)[::-1], np.concatenate([y, y[:, ::2]], 1)),
        *(normal(5, 19), normal(3, 11, dtype=np.float64)),
    ),
    "transpose": case("elementwise", lambda x: x.T + 1, normal(37, 131)),
    "narrow-types": case(
        "elementwise",
        lambda x, m: (np.where(m, x, -x).astype(np.float32), x > 0),
        *(normal(37, dtype=np.float16), normal(37) > 0),
    ),
    "fourier": case("fourier", lambda x: abs(np.fft.fft(x)), normal(3, 90)),
    "real-fourier": case("fourier", lambda x: abs(np.fft.rfft2(x)), normal(21, 70)),
    "mask": case(
        "compress", lambda x: (x[x > 0], x[x[:, 0] > 0], x[:, x[0] > x[1]]), normal(37, 3)
    ),
    "sort": case("sorting-network", lambda x: (np.argsort(x), np.median(x, 0)), normal(19, 11)),
    "search": case("search", lambda x, t: np.searchsorted(np.sort(t), x), normal(37), normal(19)),
    "complex": case("interleave", lambda x, y: x + 1j * y, normal(3, 37), normal(37)),
    "by-hand": case("hand-written", by_hand, normal(3, 45)),
    "naive": case("naive", lambda x: softmax(x[:, ::-2]), normal(3, 7)),
}


def run(name, monkeypatch, choose=None):
    """`choose` picks among a scheduler's candidates, of which the first is the default."""
    chosen, used, lower = CASES[name], [], Runner._lower

    def lowered(runner, entry, group, take):
        used.append(entry.name)
        if choose:
            offered = choose(list(entry.item.candidates(group, runner.traits)))
        return lower(runner, entry, group, (lambda: offered) if choose else take)

    monkeypatch.setattr(Runner, "_lower", lowered)
    monkeypatch.setattr(Compiler, "key", lambda *_: Uncacheable("a test"))  # so schedulers run
    sizes = [int(name[-1])] if chosen.scheduler == "winograd" else []
    monkeypatch.setattr("treadle.plugins.matmul._winograd._worthwhile", lambda *_: sizes)
    pipeline = {"schedulers": ["naive"]} if name == "naive" else "fast"
    compiled = treadle.jit(chosen.function, dynamic=chosen.dynamic, pipeline=pipeline)
    for arguments in chosen.calls:
        CPU.check(chosen.function, *arguments, compiled=compiled, tolerance=1e-4)
    assert chosen.scheduler in used


def test_no_scheduler_is_left_out():
    schedulers = {entry.name for entry in load_pipeline("fast").schedulers}
    # mma needs a GPU, and sequential is in check_control_flow.py.
    assert {one.scheduler for one in CASES.values()} == schedulers - {"mma", "sequential"}


@pytest.mark.parametrize("name", CASES)
def test_a_scheduler_stays_in_its_buffers(name, monkeypatch):
    run(name, monkeypatch)


def test_stray_indices_touch_nothing():
    check_indexing(CPU)
    check_empty_axis(CPU)


def arithmetic(a, b):
    return a + b, a - b, a * b, -a, abs(a), a // b, a % b, a << b, a >> b


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_at_their_limits_have_no_undefined_behaviour(dtype):
    limits = np.iinfo(dtype)
    edges = {limits.min, limits.min + 1, -1, 0, 1, limits.bits - 1, limits.bits, limits.max}
    pairs = np.array([*itertools.product(sorted(n for n in edges if n >= limits.min), repeat=2)])
    compiled = CPU.jit(arithmetic, dynamic=False)
    for a, b in pairs.astype(dtype)[..., None]:  # as scalars
        CPU.check(arithmetic, a, b, compiled=compiled, exact=True)
    if limits.bits >= 32:  # narrower vectors go lane by lane, through the same code
        CPU.check(arithmetic, *pairs.astype(dtype).T, compiled=compiled, exact=True)


def truncated(x):
    return *(x.astype(f"{kind}{size}") for kind in "iu" for size in (1, 4, 8)), np.sin(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_out_of_range_have_no_undefined_behaviour(dtype):
    """As scalars, since UBSan does not look at the conversion of a vector."""
    compiled, reference = CPU.jit(truncated), Target("reference").jit(truncated)
    sizes = np.array([1, 300, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan], dtype)
    for x in (*sizes, *-sizes):
        assert compiled(x)[:-1] == reference(x)[:-1]


def reports(capfd, function):
    assert in_children(function) == [1]
    return capfd.readouterr().err


@pytest.mark.parametrize(
    ("where", "lanes", "shift"),
    [
        *(("input", lanes, 1) for lanes in (1, 8, 16)),
        *(("output", lanes, 1) for lanes in (1, 8, 16)),
        ("input", 1, -1),
        ("intermediate", 1, 1),
        ("private", 16, 1),
        ("nowhere", 16, 0),
    ],
)
def test_a_planted_overrun_of_one_element_is_caught(capfd, where, lanes, shift):
    x = normal(20_003)  # so that an output would come from the page pool

    def write(k, source, result):
        spare = k.private(source.dtype, x.shape)
        with (
            k.loop(-(-x.size // lanes)) as step,
            k.loop(lanes, LoopKind.VECTOR if lanes > 1 else LoopKind.SERIAL) as lane,
            k.when(below(i := step * lanes + lane, x.size)),
        ):
            at = {"input": i, "private": i, "output": i, where: i + shift}
            k.store(spare[at["private"]], k.load(source[at["input"]]))
            k.store(result[at.get("intermediate", at["output"])], k.load(spare[i]))

    # With no fusion each op is one such copy, and the first of two writes to the arena.
    function = (lambda x: abs(-x)) if where == "intermediate" else np.negative
    pipeline = {"passes": ["vectorize", "plan-memory"], "schedulers": [Written(write)]}
    compiled = treadle.jit(lambda x: function(x), pipeline=pipeline)
    if shift:
        assert "ERROR: AddressSanitizer" in reports(capfd, lambda: compiled(x))
    else:
        np.testing.assert_array_equal(compiled(x), x)


def test_a_planted_signed_overflow_is_caught(capfd, monkeypatch):
    build = CpuDevice.build
    monkeypatch.setattr(CpuDevice, "build", lambda d, s: build(d, s.replace("(unsigned int)", "")))
    compiled = treadle.jit(lambda x: x * 77)
    assert "signed integer overflow" in reports(capfd, lambda: compiled(np.int32(2**30)))


def test_a_planted_cast_out_of_range_is_caught(capfd, monkeypatch):
    monkeypatch.setattr("treadle.plugins.cfamily._values.fitted", lambda x, _: x)
    monkeypatch.setattr(Compiler, "key", lambda *_: Uncacheable("a test"))
    compiled = treadle.jit(lambda x: x.astype(np.int32))
    assert "outside the range" in reports(capfd, lambda: compiled(np.float32(1e10)))


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("flags", ["", "-mno-avx512f", "-mno-avx"])
def test_other_candidates_and_vector_widths(name, flags, monkeypatch):
    monkeypatch.setenv("CC", f"{os.environ['CC']} {flags}")
    run(name, monkeypatch, random.Random(name + flags).choice)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 120, 10))
def test_random_programs(first):
    seeds = range(first, first + 10)
    CPU.verify([*map(random_graph, seeds), random_kernel(first)])
