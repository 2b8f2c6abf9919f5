"""What a function reaches beside its arguments is followed, and is never stale."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import math
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from targets import normal

import treadle
from treadle import InputError, UnsupportedError

X = normal(3, 4, dtype=np.float64)


class Counted:
    """Compiles a function, compares each call with NumPy, and counts the traces."""

    def __init__(self, function, **options):
        self.function, self.traces = function, 0
        self.compiled = treadle.jit(function, backend="reference", **options)
        trace = self.compiled._trace

        def counting(*args):
            self.traces += 1
            return trace(*args)

        self.compiled._trace = counting

    def check(self, *arguments, traces):
        for _ in range(2):
            got, expected = self.compiled(*arguments), self.function(*arguments)
            np.testing.assert_allclose(got, expected, rtol=1e-12, strict=True)
        assert self.traces == traces


def notebook(source):
    """A module with no source file."""
    exec("import numpy as np\n" + source, vars(module := types.ModuleType("cell")))
    return module


def test_helpers_in_other_modules_make_arrays():
    other = notebook(
        "from numpy import zeros, asarray\n"
        "TABLE = np.arange(10.0)\n"
        "def shift(x):\n"
        "    import numpy\n"
        "    out = zeros(x.shape) + numpy.ones(x.shape[1])\n"
        "    out[1:] = asarray(x)[:-1]\n"
        "    return out\n"
        "look_up = lambda x: np.array([TABLE[(row > 0).astype(int)] for row in x])"
    )
    counted = Counted(lambda x: other.shift(x) + other.look_up(x))
    counted.check(X, traces=1)
    other.TABLE *= 2
    counted.check(X, traces=1)
    other.TABLE = np.ones(10)
    counted.check(X, traces=1)
    other.TABLE = np.ones(3)
    counted.check(X, traces=2)
    exec("def shift(x): return -x", vars(other))
    counted.check(X, traces=3)


def test_numpy_is_untouched_in_other_threads():
    tracing, done, seen = threading.Event(), threading.Event(), []

    def function(x):
        out = np.zeros(x.shape)
        tracing.set()
        done.wait(10)
        return out + x

    def bystander():
        tracing.wait(10)
        seen.extend([np.zeros, type(np.zeros(3))])
        done.set()

    expected, thread = [np.zeros, np.ndarray], threading.Thread(target=bystander)
    thread.start()
    treadle.jit(function, backend="reference")(X)
    thread.join()
    assert seen == expected


def test_work_on_captured_arrays_alone_follows_them():
    w, table = normal(5, 4, dtype=np.float64), np.ones(3)
    counted = Counted(lambda x: x @ w.T / table.sum() + np.exp(w)[0, 0])
    for _ in range(2):
        counted.check(X, traces=1)
        w[0] += 1
        table = table + 1


def test_contents_that_python_needs_are_guarded():
    w, flags = np.eye(4) * 2, np.array([True, False, True])
    counted = Counted(lambda x: x[flags] @ np.linalg.inv(w) * (1 if w[0, 0] > 2 else -1))
    counted.check(X, traces=1)
    w[0, 0] = 3
    counted.check(X, traces=2)
    flags[1] = True
    counted.check(X, traces=3)


class Mode(enum.Enum):
    ADD = 1
    SUBTRACT = 2


@dataclasses.dataclass(frozen=True)
class Config:
    mode: Mode
    sizes: tuple = (1, 2)


class Base:
    GAIN = 2

    def __init__(self, bias):
        self.bias = bias

    def __call__(self, x):
        out = np.zeros(x.shape)
        out[1:] = x[1:] * self.GAIN
        return out + self.bias


class Layer(Base):
    def __init__(self, bias, config):
        super().__init__(bias)
        self.config, self.options = config, {"terms": [np.ones(4)], "power": 1}

    @property
    def sign(self):
        return 1 if self.config.mode is Mode.ADD else -1

    @classmethod
    def gain(cls):
        return cls.GAIN

    def __call__(self, x):
        assert isinstance(self, Base)
        assert type(self) is Layer
        extra = sum(self.options["terms"]) * getattr(self, "weight", 1) + Base(self.gain())(x)
        return super().__call__(x) ** self.options["power"] * self.sign + extra


def test_attributes_of_objects_classes_and_containers(monkeypatch):
    layer = Layer(np.ones(4), Config(Mode.ADD))
    counted = Counted(layer)
    counted.check(X, traces=1)
    layer.bias = np.arange(4.0)
    layer.options["terms"][0][:] = 5
    layer.config = Config(Mode.ADD, (3,))
    counted.check(X, traces=1)
    changes = [
        lambda: setattr(layer, "config", Config(Mode.SUBTRACT)),
        lambda: layer.options.update(power=2),
        lambda: layer.options["terms"].append(np.ones(4)),
        lambda: setattr(layer, "weight", 3),
        lambda: monkeypatch.setattr(Base, "GAIN", 3),
        lambda: setattr(layer, "GAIN", 4),
        lambda: monkeypatch.setattr(Layer, "sign", property(lambda self: 7)),
        lambda: monkeypatch.setattr(Base, "__call__", lambda self, x: x),
    ]
    for traces, change in enumerate(changes, 2):
        change()
        counted.check(X, traces=traces)


def test_objects_and_functions_as_arguments_share_a_trace():
    counted = Counted(lambda x, layer, after: after(layer(x)))
    for seed in range(3):
        scale = normal(4, seed=seed, dtype=np.float64)
        after = functools.partial(lambda y, by: y * by, by=scale)
        counted.check(X, Base(scale + 1), after, traces=1)
    counted.check(X, Base(1), np.abs, traces=2)


def test_identity_is_guarded():
    first, second = Base(0), Base(0)
    state = types.SimpleNamespace(chosen=second)
    counted = Counted(lambda x: x if state.chosen is first else -x)
    counted.check(X, traces=1)
    state.chosen = first
    counted.check(X, traces=2)


def test_a_float_that_keeps_changing_becomes_a_run_time_value():
    state = types.SimpleNamespace(time=0.0, rate=np.float64(0), limit=0.0)
    counted = Counted(lambda x: x * math.cos(state.time) + state.rate + (state.limit > 1))
    for step in range(4):
        state.time, state.rate = step / 3, np.float64(step)
        counted.check(X, traces=min(step + 1, 2))
    for traces, state.limit in enumerate([0.5, 2.0], 3):
        counted.check(X, traces=traces)


class Particles:
    def __init__(self):
        self.position, self.speed, self.steps = np.zeros(3), np.ones(3), 0

    def move(self, dt):
        self.speed[1:] *= 2
        self.position += self.speed * dt

    def count(self):
        self.steps += 1
        if not hasattr(self, "last"):
            self.last = np.zeros(3)
        self.last[:] = self.position

    def rebind(self, dt):
        self.position = self.position + dt


def test_writes_reach_captured_arrays_and_attributes():
    ours, theirs = Particles(), Particles()
    move, count, held = Counted(ours.move), Counted(ours.count), ours.position
    for dt in (0.5, 0.25, 2.0):
        move.compiled(dt), count.compiled(), theirs.move(dt), theirs.count()
        np.testing.assert_equal(vars(ours), vars(theirs))
    assert (move.traces, ours.position is held) == (1, True)
    with pytest.raises(UnsupportedError, match=r"state.x\[...\] = value"):
        treadle.jit(ours.rebind)(1.0)
    ours.speed = ours.position[::-1]
    with pytest.raises(InputError, match="overlaps"):
        move.compiled(1.0)


def test_side_effects_happen_in_every_call():
    cell, log, calls = notebook("N = 0\ndef bump():\n    global N\n    N += 1\n    return N"), [], 0

    @treadle.jit(backend="reference")
    def function(x):
        nonlocal calls
        calls += 1
        log.append(x.shape)
        return x * cell.bump() + calls

    for n in (1, 2, 3):
        np.testing.assert_array_equal(function(X), X * n + n)
    assert (calls, log, cell.N) == (3, [(3, 4)] * 3, 3)


GENERATOR, COUNTER = np.random.default_rng(0), itertools.count()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.rand(*x.shape),
        lambda x: x + np.random.default_rng().normal(size=9)[x.argmax(0)],
        lambda x: x + GENERATOR.normal(size=x.shape),
        lambda x: x + random.random(),
        lambda x: x + time.perf_counter_ns(),
        lambda x: x + next(COUNTER),
    ],
)
def test_randomness_and_clocks_are_not_frozen(function):
    compiled = treadle.jit(function, backend="reference")
    assert len({compiled(X).tobytes() for _ in range(3)}) == 3


def test_constants_are_still_numpys():
    def function(x):
        order, window = np.arange(12).reshape(4, 3), np.hanning(4)
        np.random.default_rng(1).shuffle(order)
        for k in range(4):
            window[k] += k if window[k] > 0.5 else np.fft.fft(window).real[k]
        window[0] = x[0, 0]
        return x * window + order.T

    Counted(function).check(X, traces=2)


def test_python_arithmetic_on_floats_waits_for_the_call():
    counted = Counted(
        lambda x, k: (
            x * math.sqrt(float(k))
            + max(k, 2.0)
            + np.float32(k)
            + np.sqrt(k)
            + np.full(4, k) * (type(k) is float)
            + np.linspace(0, k, 4) / math.log(len(x))
        )
    )
    for k in (1.5, 3.0):
        counted.check(X, k, traces=1)


def test_a_long_loop_over_floats_takes_linear_time():
    def function(x, k):
        for _ in range(1500):
            k = k - k * k / 100
        return x * k

    Counted(function).check(X, 0.5, traces=1)


class Pair(NamedTuple):
    low: np.ndarray
    high: np.ndarray


@dataclasses.dataclass
class Summary:
    mean: np.ndarray
    ends: Pair
    label: str = "summary"


def test_dataclasses_and_named_tuples_go_in_and_come_out():
    counted = Counted(lambda s: Summary(s.mean.mean(0), Pair(s.ends.high, s.mean + 1)))
    for x in (X, X * 2):
        result = counted.compiled(Summary(x, Pair(x[0], x[1])))
        assert (type(result), type(result.ends), result.label) == (Summary, Pair, "summary")
        np.testing.assert_allclose(result.mean, x.mean(0))
        np.testing.assert_array_equal(result.ends.low, x[1])
    assert counted.traces == 1
    replaced = treadle.jit(lambda s: dataclasses.replace(s, label="new"), backend="reference")
    assert replaced(Summary(X, None)).label == "new"


def test_a_change_to_a_list_or_dict_argument_is_not_lost_silently():
    with pytest.raises(UnsupportedError, match="its argument 'state'"):
        treadle.jit(lambda state: state.update(x=state["x"] + 1))({"x": X})


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("return x + np.ma.masked_less([1.0, 2, 3, 4], 2)", "use a plain array"),
        ("np.random.default_rng(0).shuffle(x)", "rng.permutation"),
        ("return np.i0(x)", "outside the function"),
        ("return np.add(x, x, signature='dd->d')", "signature"),
        ("import math; return math.lgamma(x[0, 0])", "in place of those in math"),
    ],
)
def test_an_error_points_at_the_users_line(tmp_path, line, advice):
    (path := tmp_path / "mine.py").write_text(f"import numpy as np\ndef helper(x):\n    {line}\n")
    exec(compile(path.read_text(), path, "exec"), scope := {})
    with pytest.raises(UnsupportedError, match=advice) as caught:
        treadle.jit(lambda x: scope["helper"](x + 1))(X)
    assert str(caught.value).startswith(f"{path}:3: ")


def test_repeated_calls_tell_their_arguments_apart():
    def function(x, k=1, /, mode=None):
        return x * k if mode is None else x - k

    compiled, small = treadle.jit(function, backend="reference"), np.int8([1, 2])
    calls = [(X,), (X, 2), (X, 2.5), (X, 0.5), (small, 1), (small, 1.0), (small > 1, True)]
    calls += [
        (small > 1, 1),
        (X.T, 2),
        (X, 2, "minus"),
        (X, X),
        (X, np.float32(2)),
        (X, np.float32(3)),
    ]
    for arguments in calls * 2:
        np.testing.assert_array_equal(compiled(*arguments), function(*arguments), strict=True)
    compiled._sort = None
    np.testing.assert_array_equal(compiled(X, 7.0), X * 7)


def test_repeated_calls_with_keywords_and_nesting_are_not_sorted_again():
    def function(a, b, *, rest):
        return a - b * rest["k"] + rest["more"][0]

    compiled, y = treadle.jit(function, backend="reference"), X + 1
    rest = collections.OrderedDict(k=2.0, more=[np.float32(1)])
    compiled(b=X, rest=rest, a=X), compiled(X, X, rest=rest)
    compiled._sort, rest["k"], rest["more"][0] = None, 3.0, np.float32(5)
    for got in (compiled(b=y, rest=rest, a=X), compiled(X, y, rest=rest)):
        np.testing.assert_array_equal(got, function(X, y, rest=rest))


@pytest.mark.parametrize(
    "source",
    [
        "@np.errstate(divide='ignore')\ndef f(x): return np.asarray(x) * K",
        "import functools\nf = functools.singledispatch(lambda x: x * K)",
        "class D(dict): __getattr__ = dict.__getitem__\nd = D(f=lambda: K)\nf = lambda x: x*d.f()",
        "import enum\nK = [2]\nE = enum.Enum('E', {'A': K})\nf = lambda x: x * E.A.value[0]",
        "K = lambda: 0\nf = lambda x: x * getattr(K, 'gain', 2)",
    ],
)
def test_state_behind_wrappers_is_not_stale(source):
    cell = notebook("K = 2\n" + source)
    compiled = treadle.jit(lambda x: cell.f(x), backend="reference")
    np.testing.assert_array_equal(compiled(X), X * 2)
    if callable(cell.K):
        cell.K.gain = 3
    elif isinstance(cell.K, list):
        cell.K[0] = 3
    else:
        cell.K = 3
    np.testing.assert_array_equal(compiled(X), X * 3)


def test_the_methods_of_a_named_tuple_are_not_stale():
    cell = notebook(
        "import typing\nclass V(typing.NamedTuple):\n x: int\n def f(s): return s.x * K"
    )
    compiled = treadle.jit(lambda v: v.f(), backend="reference")
    for cell.K in (2, 3):
        np.testing.assert_array_equal(compiled(cell.V(X)), X * cell.K)


class Noisy:
    def __init__(self):
        self.time, self.random = 0.0, np.random.default_rng(0)

    def step(self, x, y, dt):
        self.time += dt
        return x + y * self.time + self.random.normal(0, dt)


def test_effects_happen_once_a_call_and_the_user_is_told_what_they_cost(caplog):
    ours, theirs = Noisy(), Noisy()
    compiled = treadle.jit(ours.step, backend="reference", dynamic=True)
    for dt in (0.5, 0.25, 2.0, 1.5, 3.0):
        np.testing.assert_array_equal(compiled(X, X, dt), theirs.step(X, X, dt))
    assert compiled._graphs.cache_info().currsize == 2
    (warning,) = (record.getMessage() for record in caplog.records)
    line = Noisy.step.__code__.co_firstlineno + 1
    assert f"{__file__}:{line}: it assigns to the attribute 'time'" in warning


def test_a_write_to_an_array_that_a_library_keeps_is_refused():
    table = functools.cache(np.zeros)
    with pytest.raises(UnsupportedError, match="also held elsewhere"):
        treadle.jit(lambda x: np.add(x, 1, out=table((3, 4))))(X)


def test_a_refusal_cannot_be_caught_inside_the_function():
    def function(x):
        try:
            return np.i0(x) if x.sum() > 0 else -x
        except Exception:
            return x * 0

    with pytest.raises(UnsupportedError, match="'i0' cannot be compiled"):
        treadle.jit(function)(X)


def test_code_that_needs_plain_sizes_works_at_every_shape():
    counted = Counted(lambda x: x * int.__add__(x.shape[0], 1) + x.reshape(np.prod(x.shape))[0])
    for rows in (1, 2, 3):
        counted.check(X[:rows], traces=rows)


def test_scalars_have_numpys_and_pythons_types():
    def function(x, k):
        total, top = float(x.sum()), int(x.argmax())
        total += 1
        scaled = np.where(k > 1, x * (total / k), x.flat[top]) + k * (k < 2)
        return scaled, total, top // 2, x.max().item(), x.min(), np.asarray(x.min()), k > 1

    compiled, x = treadle.jit(function, backend="reference"), np.float32([1, 4, 2, 8])
    for k in (0.5, 4.0):
        for got, expected in zip(compiled(x, k), function(x, k), strict=True):
            assert type(got) is type(expected)
            np.testing.assert_array_equal(got, expected, strict=True)


def test_threads_share_a_function_and_its_captured_state():
    table = np.arange(8.0)

    def function(x, k):
        out = np.zeros(x.shape)
        out[1:] = table[x[:-1]] * k
        x += 1
        return out

    compiled = treadle.jit(function, backend="reference")

    def work(seed):
        ours = np.random.default_rng(seed).integers(0, 7, 2 + seed % 5)
        theirs = ours.copy()
        np.testing.assert_array_equal(compiled(ours, seed / 2), function(theirs, seed / 2))
        np.testing.assert_array_equal(ours, theirs)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(100)))


def test_comparing_python_numbers_gives_pythons_bools():
    def function(x):
        a, b = float(x[0]), int(x[1])
        sign, both = (a > 0) - (a < 0), (a != 0) & (b > 0)
        scaled = x * (both * 2.5), x * divmod(a, 2)[1], x * both
        return sign, both, both + both, round(a), *divmod(7, b), *scaled

    compiled = treadle.jit(function, backend="reference")
    for x in np.float32([[2.5, 3], [-3.5, -2]]):
        for got, expected in zip(compiled(x), function(x), strict=True):
            assert type(got) is type(expected)
            np.testing.assert_array_equal(got, expected, strict=True)
    with pytest.raises(UnsupportedError, match=r"Use np\.round"):
        treadle.jit(lambda x: round(float(x), 1), backend="reference")(np.array(0.15))


def test_python_sees_stand_ins_as_what_they_stand_for():
    table = np.arange(2)

    def function(x, k):
        values = (x, x.sum(), float(x.sum()), k)
        found = [hasattr(v, name) for v in values for name in ("__len__", "shape", "flags")]
        return found, copy.deepcopy({"k": k}), str(table)

    assert treadle.jit(function, backend="reference")(X, 0.5) == function(X, 0.5)


def test_a_function_that_outlives_its_trace_sees_the_real_globals():
    module = notebook(
        "scale, kept = 2, []\ndef f(x):\n    kept.append(lambda: scale)\n    return x * scale"
    )
    treadle.jit(module.f, backend="reference")(X)
    module.scale = 3
    assert module.kept[0]() == 3
