"""Convolutions by their definition in NumPy, and as an op that `jit` can trace."""

import numpy as np
from targets import is_traced

import treadle
from treadle import ops
from treadle.ir import Op

_convolve = treadle.op(ops.convolve)
_pool = treadle.op(
    lambda x, size: ops.reduce(
        ops.Fold(Op.MAX), ops.slide(x, [ops.Window(size, size)] * 2, 2), [-2, -1]
    )
)


def conv(x, w, stride=1, dilation=1, pad=0, groups=1):
    sizes = w.shape[2:]
    if is_traced(x):
        windows = [ops.Window(int(size), stride, dilation, pad, pad) for size in sizes]
        return _convolve(x, w, windows=windows, groups=groups)
    x = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * len(sizes))
    spans, space = [(size - 1) * dilation + 1 for size in sizes], range(2, x.ndim)
    patches = np.lib.stride_tricks.sliding_window_view(x, spans, space)
    patches = patches[:, :, *[np.s_[::stride]] * len(sizes), *[np.s_[::dilation]] * len(sizes)]
    summed = [1, *range(x.ndim, patches.ndim)], range(1, w.ndim)
    pairs = zip(np.split(patches, groups, 1), np.split(w, groups), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(p, k, summed) for p, k in pairs], -1), -1, 1)


def max_pool(x, size):
    if is_traced(x):
        return _pool(x, size=size)
    patches = np.lib.stride_tricks.sliding_window_view(x, (size, size), (2, 3))
    return patches[:, :, ::size, ::size].max((-2, -1))
