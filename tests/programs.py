"""Seeded random NumPy programs, which mix views, maps, reductions, gathers and products."""

import numpy as np

EXTENTS = (1, 2, 3, 4, 5, 7, 8, 16, 17, 32, 33, 70)


def _view(rng, x):
    rank, axis = x.ndim, int(rng.integers(max(x.ndim, 1)))
    order = tuple(rng.permutation(rank).tolist())
    start, step = int(rng.integers(-2, 3)), int(rng.choice([1, 1, 2, -1]))
    choices = [lambda a: a.transpose(order), lambda a: a[..., None], lambda a: a.reshape(-1)]
    if rank:
        cut = (slice(None),) * axis + (slice(start or None, None, step),)
        choices += [
            lambda a: a[cut],
            lambda a: a.reshape(*a.shape[:-2], -1),
            lambda a: np.concatenate([a, a[cut] * 2], axis),
            lambda a: np.take(a, [0, -1, 0], axis),
        ]
        if x.shape[-1] % 2 == 0:
            choices += [lambda a: a.reshape(*a.shape[:-1], 2, -1)] * 2
    return choices


def _reduction(rng, x):
    axes = tuple(k for k in range(x.ndim) if rng.random() < 0.4) or ((-1,) if x.ndim else ())
    keep = bool(rng.integers(2))

    def softmax(a):
        weights = np.exp(a - a.max(axes, keepdims=True))
        return weights / weights.sum(axes, keepdims=True)

    return [
        lambda a: a.mean(axes, keepdims=keep),
        lambda a: a.max(axes, keepdims=keep),
        lambda a: a.var(axes, keepdims=keep),
        lambda a: a - a.mean(axes, keepdims=True),
        lambda a: (a - a.mean(axes, keepdims=True)) / np.sqrt(a.var(axes, keepdims=True) + 1),
        softmax,
    ]


_UNARY = [np.tanh, np.abs, lambda a: a * 0.5 + 1, lambda a: np.log(a * a + 1), np.negative]
_BINARY = [
    np.add,
    np.maximum,
    lambda a, b: np.tanh(a * b),
    lambda a, b: np.where(a > 0, a, 0) - b,
    lambda a, b: np.tanh(a @ b.swapaxes(-1, -2) / 8),
    lambda a, b: a.swapaxes(-1, -2) @ b / 8 + 1,
]


def random_program(seed):
    """A function of float32 arrays, and arguments for it."""
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice(EXTENTS)) for _ in range(rng.integers(0, 5))]
    while np.prod(shape) > 20_000:
        shape.pop(0)
    shapes = [shape, [n if rng.random() < 0.7 else 1 for n in shape], shape[-1:]]
    arguments = [np.asarray(rng.standard_normal(s), np.float32) for s in shapes]
    values, steps, length = list(arguments), [], rng.integers(2, 10)
    while len(steps) < length:
        picks = [len(values) - 1 if rng.random() < 0.7 else int(rng.integers(len(values)))]
        x, kind = values[picks[0]], int(rng.integers(4))
        choices = (_view(rng, x), _reduction(rng, x), _UNARY, _BINARY)[kind]
        picks += [int(rng.integers(len(values)))] * (kind == 3)
        function = choices[rng.integers(len(choices))]
        if (
            np.prod([values[k].size for k in picks]) > 1e7
            and len({values[k].shape for k in picks}) > 1
        ):
            continue
        try:
            result = np.asarray(function(*(values[k] for k in picks)))
        except (ValueError, IndexError):
            continue  # these shapes do not fit this step
        if 0 < result.size <= 50_000 and result.ndim <= 5:
            values.append(result)
            steps.append((function, picks))
    returned = [-1, *(int(k) for k in rng.integers(len(values), size=rng.integers(3)))]

    def program(*arrays):
        known = list(arrays)
        for function, picks in steps:
            known.append(function(*(known[k] for k in picks)))
        return tuple(known[k] for k in returned)

    return program, arguments
