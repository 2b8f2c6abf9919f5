"""Statistics, histograms and learning from samples."""

import numpy as np

from .table import ARRAYS, SLICES, inputs


def segment_means(values, offsets):
    """Slice bounds that come from the data."""
    means = np.empty(len(offsets) - 1)
    for k in range(len(means)):
        means[k] = values[offsets[k] : offsets[k + 1]].mean()
    return means


@inputs(segment_means, SLICES, small=(2000,), large=(400_000,))
def _(random, n):
    return random.random(n), np.arange(0, n + 1, 20)


def sigma_clip(x):
    """Boolean masks whose results have a length that the data decides."""
    while True:
        kept = x[abs(x - x.mean()) < 3 * x.std()]
        if kept.size == x.size:
            return kept, np.histogram(kept, 32)[0]
        x = kept


@inputs(sigma_clip, ARRAYS, small=(3000,), large=(1_000_000,))
def _(random, n):
    return (random.standard_t(3, n),)


def k_means(points, k, steps):
    """Lloyd's algorithm, starting from the first points."""
    centres = points[:k].copy()
    for _ in range(steps):
        distances = np.linalg.norm(points[:, None] - centres, axis=2)
        labels = np.argmin(distances, axis=1)
        for c in range(k):
            members = points[labels == c]
            if len(members) > 0:
                centres[c] = members.mean(axis=0)
    return centres, labels


@inputs(k_means, ARRAYS, small=(90, 3, 21), large=(8000, 8, 25))
def _(random, n, k, steps):
    return random.normal(size=(n, 4)) + 3 * random.integers(0, 2, (n, 4)), k, steps


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def train_network(x, labels, w1, w2, rate, epochs):
    """Gradient descent on two layers, whose weights change in place."""
    n = len(x)
    losses = []
    for _ in range(epochs):
        hidden = np.tanh(x @ w1)
        p = softmax(hidden @ w2)
        losses.append(-np.log(p[np.arange(n), labels]).mean())
        p[np.arange(n), labels] -= 1
        back = (p @ w2.T) * (1 - hidden**2)
        w2 -= rate / n * hidden.T @ p
        w1 -= rate / n * x.T @ back
    return np.array(losses)


@inputs(train_network, ARRAYS, small=(40, 9, 12, 22), large=(2000, 64, 100, 40), writes="w1 w2")
def _(random, n, features, hidden, epochs):
    x = random.standard_normal((n, features), np.float32)
    w1 = 0.1 * random.standard_normal((features, hidden), np.float32)
    w2 = 0.1 * random.standard_normal((hidden, 8), np.float32)
    return x, x[:, :8].argmax(axis=1), w1, w2, 0.5, epochs


def binned_profile(x, y, energy, edges):
    """The count, mean and spread of the energy of hits, in rings."""
    ring = np.digitize(np.hypot(x, y), edges)
    bins = len(edges) + 1
    count = np.bincount(ring, minlength=bins)
    mean = np.bincount(ring, energy, bins) / np.maximum(count, 1)
    variance = np.bincount(ring, (energy - mean[ring]) ** 2, bins) / np.maximum(count, 1)
    return count, mean, np.sqrt(variance)


@inputs(binned_profile, ARRAYS, small=(3000, 25), large=(1_000_000, 100))
def _(random, n, rings):
    return *random.normal(size=(2, n)), random.exponential(size=n), np.geomspace(0.1, 4, rings)
