"""Dynamic programming and searches in graphs."""

import numpy as np

from .table import SCALARS, SLICES, inputs


def edit_distance(s, t):
    """Scalar loops with a branch and Python's own `min`."""
    d = np.zeros((len(s) + 1, len(t) + 1), np.int32)
    d[:, 0], d[0] = np.arange(len(s) + 1), np.arange(len(t) + 1)
    for i in range(1, len(s) + 1):
        for j in range(1, len(t) + 1):
            if s[i - 1] == t[j - 1]:
                d[i, j] = d[i - 1, j - 1]
            else:
                d[i, j] = 1 + min(d[i - 1, j], d[i, j - 1], d[i - 1, j - 1])
    return d[-1, -1]


@inputs(edit_distance, SCALARS, small=(40, 33), large=(400, 350))
def _(random, m, n):
    return random.integers(0, 4, m), random.integers(0, 4, n)


def time_warp(a, b, window):
    """The distance between two series by dynamic time warping, within a band."""
    n, m = len(a), len(b)
    cost = np.full((n + 1, m + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(max(1, i - window), min(m, i + window) + 1):
            best = min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
    return np.sqrt(cost[n, m])


@inputs(time_warp, SCALARS, small=(60, 12), large=(800, 70))
def _(random, n, window):
    return random.normal(size=n).cumsum(), random.normal(size=n - 5).cumsum(), window


def matrix_chain(dims):
    """The cheapest order in which to multiply matrices."""
    n = len(dims) - 1
    cost = np.zeros((n, n), dtype=np.int64)
    split = np.zeros((n, n), dtype=np.int64)
    for length in range(2, n + 1):
        for i in range(n - length + 1):
            j = i + length - 1
            cost[i, j] = np.iinfo(np.int64).max
            for k in range(i, j):
                q = cost[i, k] + cost[k + 1, j] + dims[i] * dims[k + 1] * dims[j + 1]
                if q < cost[i, j]:
                    cost[i, j] = q
                    split[i, j] = k
    return cost[0, n - 1], split


@inputs(matrix_chain, SCALARS, small=(24,), large=(90,))
def _(random, n):
    return (random.integers(5, 100, n + 1),)


def knapsack(weights, values, capacity):
    """The best load, and which items make it up."""
    n = len(weights)
    best = np.zeros((n + 1, capacity + 1), dtype=np.int64)
    for i, (weight, value) in enumerate(zip(weights, values)):  # noqa: B905
        best[i + 1] = best[i]
        best[i + 1, weight:] = np.maximum(best[i, weight:], best[i, :-weight] + value)
    taken = np.zeros(n, dtype=bool)
    room = capacity
    for i in reversed(range(n)):
        if best[i + 1, room] != best[i, room]:
            taken[i] = True
            room -= weights[i]
    return best[n, capacity], taken


@inputs(knapsack, SLICES, small=(30, 150), large=(1500, 6000))
def _(random, n, capacity):
    return random.integers(1, 60, n), random.integers(1, 100, n), capacity


def viterbi(observed, start, transition, emission):
    """The likeliest states of a hidden Markov model."""
    log_a, log_b = np.log(transition), np.log(emission)
    length = len(observed)
    came_from = np.zeros((length, len(start)), dtype=int)
    score = np.log(start) + log_b[:, observed[0]]
    for t in range(1, length):
        candidates = score[:, None] + log_a
        came_from[t] = candidates.argmax(axis=0)
        score = candidates.max(axis=0) + log_b[:, observed[t]]
    path = np.zeros(length, dtype=int)
    path[-1] = score.argmax()
    for t in range(length - 2, -1, -1):
        path[t] = came_from[t + 1, path[t + 1]]
    return path, score.max()


@inputs(viterbi, SLICES, small=(60, 7, 60), large=(5000, 48, 5000))
def _(random, length, states, symbols):
    # No symbol comes twice, or two paths could tie and rounding would choose between them.
    observed = random.permutation(symbols)[:length]
    start, transition = random.dirichlet(np.ones(states)), random.dirichlet(np.ones(states), states)
    return observed, start, transition, random.dirichlet(np.ones(symbols), states)


def dijkstra(lengths, source):
    """Shortest paths from one town, in a dense table of roads."""
    n = len(lengths)
    distance = np.full(n, np.inf)
    distance[source] = 0
    previous = np.full(n, -1)
    visited = np.zeros(n, dtype=bool)
    while not visited.all():
        u = np.argmin(np.where(visited, np.inf, distance))
        if np.isinf(distance[u]):
            break
        visited[u] = True
        through = distance[u] + lengths[u]
        shorter = ~visited & (through < distance)
        distance[shorter] = through[shorter]
        previous[shorter] = u
    return distance, previous


@inputs(dijkstra, SLICES, small=(45,), large=(2500,))
def _(random, n):
    return np.where(random.random((n, n)) < 0.3, 1 + 9 * random.random((n, n)), np.inf), 0


def find_root(parent, i):
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


def spanning_tree(edges, weights, n):
    """Kruskal's algorithm: the weight of the lightest forest, and how many trees it has."""
    parent = np.arange(n)
    total, trees = 0.0, n
    for e in np.argsort(weights):
        a, b = find_root(parent, edges[e, 0]), find_root(parent, edges[e, 1])
        if a == b:
            continue
        parent[a] = b
        total += weights[e]
        trees -= 1
        if trees == 1:
            break
    return total, trees


@inputs(spanning_tree, SCALARS, small=(100, 300), large=(12_000, 40_000))
def _(random, n, edges):
    return random.integers(0, n, (edges, 2)), random.random(edges), n
