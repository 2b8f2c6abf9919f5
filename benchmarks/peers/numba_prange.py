"""The programs whose trips are independent, with `prange` and whatever else Numba needs."""

import numpy as np
from numba import prange
from scientific.particles import escape_time


def cholesky(a):
    n = a.shape[0]
    lower = np.zeros((n, n))
    for j in range(n):
        pivot = a[j, j] - np.dot(lower[j, :j], lower[j, :j])
        if pivot <= 0:
            raise ValueError("the matrix is not positive definite")
        lower[j, j] = np.sqrt(pivot)
        for i in prange(j + 1, n):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


def sparse_power(data, indices, indptr, x, steps):
    for _ in range(steps):
        y = np.zeros_like(x)
        for row in prange(len(x)):
            start, end = indptr[row], indptr[row + 1]
            y[row] = np.sum(data[start:end] * x[indices[start:end]])
        eigenvalue = np.linalg.norm(y)
        x = y / eigenvalue
    return eigenvalue, x


def matrix_chain(dims):
    n = len(dims) - 1
    cost = np.zeros((n, n), dtype=np.int64)
    split = np.zeros((n, n), dtype=np.int64)
    for length in range(2, n + 1):
        for row in prange(n - length + 1):
            i = np.int64(row)  # the counter of a `prange` is unsigned
            j = i + length - 1
            cost[i, j] = np.iinfo(np.int64).max
            for k in range(i, j):
                q = cost[i, k] + cost[k + 1, j] + dims[i] * dims[k + 1] * dims[j + 1]
                if q < cost[i, j]:
                    cost[i, j] = q
                    split[i, j] = k
    return cost[0, n - 1], split


def julia(xs, ys, cx, cy, limit):
    image = np.zeros((len(ys), len(xs)), dtype=np.int32)
    for row in prange(len(ys)):
        for column, x in enumerate(xs):
            image[row, column] = escape_time(x, ys[row], cx, cy, limit)
    return image


def patch_energy(image, size):
    out = np.empty((image.shape[0] - size, image.shape[1] - size), image.dtype)
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = (image[i : i + size, j : j + size] ** 2).sum()
    return out


def convolution_layer(x, filters, bias, stride):
    batch, channels, height, width = x.shape
    count, _, k, _ = filters.shape
    edge = k // 2
    padded = np.zeros((batch, channels, height + 2 * edge, width + 2 * edge), x.dtype)
    padded[:, :, edge : edge + height, edge : edge + width] = x
    out = np.empty((batch, count, height // stride, width // stride), x.dtype)
    for f in prange(count):
        for i in range(out.shape[2]):
            for j in range(out.shape[3]):
                for n in range(batch):
                    total = bias[f]
                    for c in range(channels):
                        for dy in range(k):
                            for dx in range(k):
                                pixel = padded[n, c, i * stride + dy, j * stride + dx]
                                total += pixel * filters[f, c, dy, dx]
                    out[n, f, i, j] = max(total, 0)
    return out


def max_pool_gradient(x, upstream, size):
    pooled = np.full_like(upstream, -np.inf)
    gradient = np.empty_like(x)
    for n in prange(x.shape[0]):
        for i in range(x.shape[1] // size):
            for j in range(x.shape[2] // size):
                for row in range(i * size, (i + 1) * size):
                    for column in range(j * size, (j + 1) * size):
                        for c in range(x.shape[3]):
                            pooled[n, i, j, c] = max(pooled[n, i, j, c], x[n, row, column, c])
                for row in range(i * size, (i + 1) * size):
                    for column in range(j * size, (j + 1) * size):
                        for c in range(x.shape[3]):
                            is_top = x[n, row, column, c] == pooled[n, i, j, c]
                            gradient[n, row, column, c] = is_top * upstream[n, i, j, c]
    return pooled, gradient


def sobel(image):
    kernel = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
    height, width = image.shape
    edges = np.zeros((height, width))
    for y in prange(1, height - 1):
        for x in range(1, width - 1):
            gx = gy = 0.0
            for dy in range(3):
                for dx in range(3):
                    pixel = image[y + dy - 1, x + dx - 1]
                    gx += kernel[dy, dx] * pixel
                    gy += kernel[dx, dy] * pixel
            edges[y, x] = np.sqrt(gx**2 + gy**2)
    return edges


def collatz(starts):
    lengths = np.empty(len(starts), np.int64)
    for i in prange(len(starts)):
        n, steps = starts[i], 0
        while n != 1:
            if n % 2 == 0:
                n //= 2
            else:
                n = 3 * n + 1
            steps += 1
        lengths[i] = steps
    return starts[lengths.argmax()], lengths.max()


def nearest_codes(queries, codes):
    nearest, least = np.empty(len(queries), np.int64), np.empty(len(queries), np.int64)
    for q in prange(len(queries)):
        best, where = 32 * codes.shape[1] + 1, 0
        for c in range(len(codes)):
            distance = 0
            for word in range(codes.shape[1]):
                v = np.int64(queries[q, word] ^ codes[c, word])
                v = v - ((v >> 1) & 0x55555555)
                v = (v & 0x33333333) + ((v >> 2) & 0x33333333)
                distance += (((v + (v >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24 & 0xFF
            if distance < best:
                best, where = distance, c
        nearest[q], least[q] = where, best
    return nearest, least


def segment_means(values, offsets):
    means = np.empty(len(offsets) - 1)
    for k in prange(len(means)):
        means[k] = values[offsets[k] : offsets[k + 1]].mean()
    return means
