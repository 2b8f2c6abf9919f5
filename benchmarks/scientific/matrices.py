"""Factorisations, triangular solves and sparse products."""

import numpy as np

from .table import ARRAYS, SCALARS, SLICES, inputs


def random_rows(random, n, per_row):
    """A sparse matrix in compressed rows of uneven length."""
    indptr = np.concatenate([[0], np.cumsum(random.integers(1, 2 * per_row, n))])
    return random.random(indptr[-1]), random.integers(0, n, indptr[-1]), indptr


def conjugate_gradients(a, b, tolerance):
    """A loop that the data ends, with a count among its results."""
    x, r, p, count = np.zeros_like(b), b.copy(), b.copy(), 0
    norm = r @ r
    while norm > tolerance and count < 1000:
        q = a @ p
        step = norm / (p @ q)
        x += step * p
        r -= step * q
        norm, before = r @ r, norm
        p = r + norm / before * p
        count += 1
    return x, count


@inputs(conjugate_gradients, ARRAYS, small=(60, 240), large=(1300, 1800))
def _(random, n, samples):
    return np.cov(random.random((n, samples))), random.random(n), 1e-18


def back_substitute(u, b):
    """Slices whose length follows the counter, which runs backwards."""
    x = np.ndarray(b.shape, b.dtype)
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - u[i, i + 1 :] @ x[i + 1 :]) / u[i, i]
    return x


@inputs(back_substitute, SLICES, small=(70,), large=(5000,))
def _(random, n):
    u = np.triu(random.random((n, n)))
    np.fill_diagonal(u, n)
    return u, random.random(n)


def cholesky(a):
    """The lower factor, a column at a time."""
    n = a.shape[0]
    lower = np.zeros((n, n))
    for j in range(n):
        pivot = a[j, j] - np.dot(lower[j, :j], lower[j, :j])
        if pivot <= 0:
            raise ValueError("the matrix is not positive definite")
        lower[j, j] = np.sqrt(pivot)
        for i in range(j + 1, n):
            lower[i, j] = (a[i, j] - np.dot(lower[i, :j], lower[j, :j])) / lower[j, j]
    return lower


@inputs(cholesky, SLICES, small=(37,), large=(350,))
def _(random, n):
    return (np.cov(random.random((n, 2 * n))) + np.eye(n),)


def lu_pivoting(a):
    """Gaussian elimination in place. Returns the order of the rows."""
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            a[[k, p]] = a[[p, k]]
            order[k], order[p] = order[p], order[k]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return order


@inputs(lu_pivoting, SLICES, small=(37,), large=(500,), writes="a")
def _(random, n):
    return (random.permutation(random.normal(size=(n, n)) + n * np.eye(n)),)


def householder(a):
    """The triangle of a QR factorisation, by reflections."""
    r = a.copy()
    for k in range(r.shape[1]):
        v = r[k:, k].copy()
        v[0] += np.sign(v[0]) * np.linalg.norm(v)
        v /= np.linalg.norm(v)
        r[k:, k:] -= 2 * np.outer(v, v @ r[k:, k:])
    return np.triu(r[: r.shape[1]])


@inputs(householder, SLICES, small=(45, 26), large=(600, 300))
def _(random, m, n):
    return (random.normal(size=(m, n)),)


def sparse_power(data, indices, indptr, x, steps):
    """The largest eigenvalue of a matrix in compressed rows."""
    for _ in range(steps):
        y = np.zeros_like(x)
        for row in range(len(x)):
            start, end = indptr[row], indptr[row + 1]
            y[row] = np.sum(data[start:end] * x[indices[start:end]])
        eigenvalue = np.linalg.norm(y)
        x = y / eigenvalue
    return eigenvalue, x


@inputs(sparse_power, SLICES, small=(50, 5, 6), large=(3000, 30, 10))
def _(random, n, per_row, steps):
    return *random_rows(random, n, per_row), np.ones(n), steps


def sparse_forward_solve(data, indices, indptr, b):
    """Solves with the unit lower triangle of a matrix in compressed rows."""
    x = b.copy()
    for i in range(len(b)):
        total = 0.0
        for k in range(indptr[i], indptr[i + 1]):
            j = indices[k]
            if j < i:
                total += data[k] * x[j]
        x[i] -= total
    return x


@inputs(sparse_forward_solve, SCALARS, small=(150, 12), large=(20_000, 15))
def _(random, n, per_row):
    data, indices, indptr = random_rows(random, n, per_row)
    return data / (2 * per_row), indices, indptr, random.random(n)


def pagerank(sources, targets, n, damping, tolerance):
    """Power iteration over a list of links."""
    degree = np.bincount(sources, minlength=n)
    rank = np.full(n, 1 / n)
    for _ in range(200):
        share = rank / np.maximum(degree, 1)
        received = np.zeros(n)
        np.add.at(received, targets, share[sources])
        new_rank = (1 - damping) / n + damping * (received + rank[degree == 0].sum() / n)
        error = np.abs(new_rank - rank).sum()
        rank = new_rank
        if error < tolerance:
            break
    return rank


@inputs(pagerank, ARRAYS, small=(200, 500), large=(100_000, 400_000))
def _(random, n, links):
    return random.integers(0, n, links), random.integers(0, n, links), n, 0.85, 1e-11
