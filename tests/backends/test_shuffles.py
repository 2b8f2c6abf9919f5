"""Where a shuffle is kept, where `emulate-shuffles` stands in, and where it is refused."""

import pytest
from by_hand import Written
from targets import Target, normal

import treadle
from treadle import RaceError, UnsupportedError
from treadle.ir import Load, Shuffle, expressions, statements


def jit(target, function, write, **pipeline):
    options = target.options(schedulers=[Written(write)], **pipeline)
    if target.backend == "reference":
        options["backend"] = "reference:kernels"
    return treadle.jit(function, **options)


def mirror_subgroups(x):
    return x.reshape(3, 2, 32)[..., ::-1].reshape(3, 64)


def by_shuffles(b, x, y):
    t = b.thread(4) * 16 + b.thread(16)  # a subgroup spans both axes
    with b.loop(3) as row:
        value = b.let(Shuffle(Shuffle(Load(x[row, t]), 16), 1))
        for distance in (2, 4, 8):
            value = b.let(Shuffle(value, distance))
        b.store(y[row, t], value)


def test_a_shuffle_is_kept_where_the_device_has_them(target):
    (kernel,) = jit(target, mirror_subgroups, by_shuffles).lower(normal(3, 64)).kernels
    kept = any(isinstance(e, Shuffle) for s in statements(kernel.ir.body) for e in expressions(s))
    assert kept == target.backend.startswith(("cuda", "reference"))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "split",
    [lambda b, t: b.when((-t,)), lambda b, t: b.when((31 - t,)), lambda b, t: b.loop(2, stop=t)],
    ids=["one thread", "one subgroup", "a loop"],
)
def test_a_shuffle_that_some_threads_may_miss_is_refused(backend, split):
    def write(b, x, y):
        t = b.thread(64)
        with split(b, t):
            b.store(y[0, t], Shuffle(Load(x[0, t]), 1))

    with pytest.raises(RaceError, match=r"(?s)race on a shuffle.*scheduler.*depends on the thread"):
        jit(Target(backend), mirror_subgroups, write)(normal(3, 64))


def test_a_device_without_shuffles_asks_for_the_pass():
    with pytest.raises(UnsupportedError, match="emulate-shuffles"):
        jit(Target("cpu"), mirror_subgroups, by_shuffles, remove=["emulate-shuffles"])(
            normal(3, 64)
        )
