"""Programs whose kernels need barriers. Oclgrind runs each once for every barrier: keep them small.

An entry is a NumPy function and the shapes of its float32 arguments. A loop with a barrier in it
must run twice at those shapes, or the barrier on its back edge will look needless.
"""

import numpy as np
from targets import is_traced, layer_norm, normal, softmax

import treadle
from treadle import ops
from treadle.ir import AtomicAdd, DType, Load, Shuffle


def row_sums(x):
    return x.sum(1)


def column_maxima(x):
    return x.max(0)


def middle_means(x):
    return x.mean(1)


def outer_and_inner_sums(x):
    return x.sum((0, 2))


def total(x):
    return x.sum()


def row_argmax(x):
    return x.argmax(1)


def mean_and_variance(x):
    return x.mean(1), x.var(1)


def welford(x):
    if not is_traced(x):
        return x.mean(1), x.var(1)
    return treadle.reduce(ops.Welford(), x, axis=1)[:2]


def log_sum_exp(x):
    return np.logaddexp.reduce(x, 1)


def running_sums(x):
    return x.cumsum(1) / 32


def column_softmax(x):
    return softmax(x, 0)


def two_sums(a, b):
    return (a - a.sum(1, keepdims=True)) + (b - b.sum(1, keepdims=True))


def product(a, b):
    return a @ b


def product_of_transposes(a, b):
    return a.T @ b.T + 1


def attention(q, k, v):
    return softmax(q @ k.T / 4) @ v


def mirrored(x):
    return x[:, ::-1]


CORPUS = [
    (row_sums, (3, 1024)),
    (row_sums, (9, 130)),
    (column_maxima, (70, 33)),
    (middle_means, (2, 33, 5)),
    (outer_and_inner_sums, (5, 2, 40)),
    (total, (20_001,)),
    (row_argmax, (2, 257)),
    (mean_and_variance, (2, 200)),
    (welford, (2, 300)),
    (log_sum_exp, (2, 257)),
    (running_sums, (1, 1100)),
    (softmax, (3, 257)),
    (column_softmax, (20, 33)),
    (layer_norm, (2, 300), (300,), (300,)),
    (two_sums, (2, 1024), (2, 1024)),
    (product, (20, 33), (33, 9)),
    (product_of_transposes, (20, 9), (20, 20)),
    (attention, (9, 17), (70, 17), (70, 17)),
]


def zero_then_add(b, x, y):
    row, t, total = b.group(x.shape[0]), b.thread(128), b.local(DType.FLOAT32, (1,), "total")
    with b.when((-t,)):
        b.store(total[0], 0)
    with b.loop(x.shape[1] // 128) as step:
        b.emit(AtomicAdd(total[0], Load(x[row, step * 128 + t])))
    with b.when((-t,)):
        b.store(y[row], Load(total[0]))


def zero_then_add_in_global_memory(b, x, y):
    row, t = b.group(x.shape[0]), b.thread(x.shape[1])
    with b.when((-t,)):
        b.store(y[row], 0)
    b.emit(AtomicAdd(y[row], Load(x[row, t])))


def two_sums_in_one_scratch(b, first, second, y):
    row, t, total = b.group(y.shape[0]), b.thread(y.shape[1]), b.local(DType.FLOAT32, (1,), "total")
    centred = []
    for x in (first, second):
        with b.when((-t,)):
            b.store(total[0], 0)
        b.emit(AtomicAdd(total[0], Load(x[row, t])))
        centred.append(b.let(Load(x[row, t]) - Load(total[0])))
    b.store(y[row, t], centred[0] + centred[1])


def shuffle_then_add(b, x, y):
    row, t = b.group(x.shape[0]), b.thread(x.shape[1])
    partial = b.let(Load(x[row, t]))
    for distance in (1, 2):
        partial = b.let(partial + Shuffle(partial, distance))
    with b.when((-t,)):
        b.store(y[row], 0)
    with b.when((-(t % 4),)):
        b.emit(AtomicAdd(y[row], partial))


def reverse_each_row(b, x, y):
    t, tile = b.thread(64), b.local(DType.FLOAT32, (64,), "tile")
    with b.loop(x.shape[0]) as row:
        b.store(tile[t], Load(x[row, t]))
        b.store(y[row, t], Load(tile[63 - t]))


BY_HAND = [
    (zero_then_add, row_sums, (2, 256)),
    (zero_then_add_in_global_memory, row_sums, (2, 64)),
    (two_sums_in_one_scratch, two_sums, (2, 64), (2, 64)),
    (shuffle_then_add, row_sums, (2, 64)),
    (reverse_each_row, mirrored, (3, 64)),
]
"""The same, after a function that writes the kernel with no barriers."""


def programs():
    """A name, the function, its arguments, and what writes its kernel if no scheduler does."""
    for write, function, *shapes in [*((None, *entry) for entry in CORPUS), *BY_HAND]:
        name = f"{(write or function).__name__} {'x'.join(map(str, shapes[0]))}"
        yield name, function, [normal(*s, seed=k) for k, s in enumerate(shapes)], write
