"""Convolutions, pooling and other work on pictures."""

import numpy as np

from .table import ARRAYS, SCALARS, SLICES, inputs


def patch_energy(image, size):
    """Independent trips, which should become a parallel axis."""
    out = np.empty((image.shape[0] - size, image.shape[1] - size), image.dtype)
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = (image[i : i + size, j : j + size] ** 2).sum(axis=(0, 1))
    return out


@inputs(patch_energy, SLICES, small=(28,), large=(170,))
def _(random, n):
    return random.random((n, n, 3)).astype(np.float32)[..., 0], 5


def convolution_layer(x, filters, bias, stride):
    """A network's layer, channels first, as a course would write it."""
    batch, _, height, width = x.shape
    count, _, k, _ = filters.shape
    padded = np.pad(x, ((0, 0), (0, 0), (k // 2, k // 2), (k // 2, k // 2)))
    out = np.zeros((batch, count, height // stride, width // stride), dtype=x.dtype)
    for f in range(count):
        for i in range(out.shape[2]):
            for j in range(out.shape[3]):
                patch = padded[:, :, i * stride : i * stride + k, j * stride : j * stride + k]
                out[:, f, i, j] = np.sum(patch * filters[f], axis=(1, 2, 3)) + bias[f]
    return np.maximum(out, 0)


@inputs(convolution_layer, SLICES, small=(2, 3, 6, 44, 4), large=(8, 16, 48, 48, 16))
def _(random, batch, channels, height, width, count):
    shapes = (batch, channels, height, width), (count, channels, 3, 3), count
    return *(random.standard_normal(shape, np.float32) for shape in shapes), 2


def max_pool_gradient(x, upstream, size):
    """Pooling forwards, and its gradient back to the largest of each window."""
    pooled = np.empty_like(upstream)
    gradient = np.zeros_like(x)
    for i in range(x.shape[1] // size):
        for j in range(x.shape[2] // size):
            rows, columns = slice(i * size, (i + 1) * size), slice(j * size, (j + 1) * size)
            window = x[:, rows, columns, :]
            top = window.max(axis=(1, 2), keepdims=True)
            pooled[:, i, j, :] = top[:, 0, 0, :]
            gradient[:, rows, columns, :] = (window == top) * upstream[:, i, j, None, None, :]
    return pooled, gradient


@inputs(max_pool_gradient, SLICES, small=(2, 8, 44, 3), large=(8, 112, 112, 32))
def _(random, batch, height, width, channels):
    x = random.random((batch, height, width, channels), np.float32)
    return x, random.random((batch, height // 2, width // 2, channels), np.float32), 2


def sobel(image):
    """The strength of edges, with the convolution written out."""
    kernel = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
    height, width = image.shape
    edges = np.zeros((height, width))
    for y in range(1, height - 1):
        for x in range(1, width - 1):
            gx = gy = 0.0
            for dy in range(3):
                for dx in range(3):
                    pixel = image[y + dy - 1, x + dx - 1]
                    gx += kernel[dy, dx] * pixel
                    gy += kernel[dx, dy] * pixel
            edges[y, x] = np.sqrt(gx**2 + gy**2)
    return edges


@inputs(sobel, SCALARS, small=(23, 25), large=(120, 160))
def _(random, height, width):
    return (random.random((height, width)),)


def equalise(image):
    """Spreads the grey levels evenly, through a histogram counted by hand."""
    counts = np.zeros(256, dtype=np.int64)
    for row in image:
        for level in row:
            counts[level] += 1
    table = np.zeros(256, dtype=np.uint8)
    seen = 0
    for level in range(256):
        seen += counts[level]
        table[level] = 255 * seen // image.size
    return table[image]


@inputs(equalise, SCALARS, small=(45, 70), large=(600, 800))
def _(random, height, width):
    return ((255 * random.beta(2, 5, (height, width))).astype(np.uint8),)


def game_of_life(board, generations):
    """Conway's rules, inside a dead border."""
    for _ in range(generations):
        neighbours = (
            board[:-2, :-2]
            + board[:-2, 1:-1]
            + board[:-2, 2:]
            + board[1:-1, :-2]
            + board[1:-1, 2:]
            + board[2:, :-2]
            + board[2:, 1:-1]
            + board[2:, 2:]
        )
        alive = board[1:-1, 1:-1] == 1
        board[1:-1, 1:-1] = (neighbours == 3) | (alive & (neighbours == 2))
    return board.sum()


@inputs(game_of_life, ARRAYS, small=(35, 30), large=(600, 300), writes="board")
def _(random, n, generations):
    return np.pad(random.integers(0, 2, (n, n), np.uint8), 1), generations
