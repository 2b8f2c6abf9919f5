"""The programs and helpers that Numba refuses or gets wrong. What it lacks becomes a loop."""

# ruff: noqa: RET504  (a value leaves `objmode` only through a variable)
import numpy as np
from numba import objmode, prange


def numpy_fft(x):
    with objmode(y="complex128[::1]"):
        y = np.fft.fft(x)
    return y


def numpy_ifft(x):
    with objmode(y="complex128[::1]"):
        y = np.fft.ifft(x)
    return y


def numpy_rfft(x):
    with objmode(y="complex128[::1]"):
        y = np.fft.rfft(x)
    return y


def numpy_irfft(x, n):
    with objmode(y="float64[::1]"):
        y = np.fft.irfft(x, n)
    return y


def numpy_rfft_of_rows(x):
    with objmode(y="complex128[:, ::1]"):
        y = np.fft.rfft(x)
    return y


def diffuse(u, steps):
    """With `parallel`, Numba runs the original's update in place, and gets wrong values."""
    old, new = u.copy(), u.copy()
    for _ in range(steps):
        for i in prange(1, u.shape[0] - 1):
            above, row, below, out = old[i - 1], old[i], old[i + 1], new[i]
            for j in range(u.shape[1] - 2):
                around = below[j + 1] + above[j + 1] + row[j + 2] + row[j]
                out[j + 1] = row[j + 1] + 0.2 * (around - 4 * row[j + 1])
        old, new = new, old
    u[:] = old


def lax_friedrichs(q, flux_x, flux_y, ratio):
    ny, nx = q.shape
    out = np.empty_like(q)
    for row in prange(ny):
        i = np.int64(row)  # the counter of a `prange` is unsigned
        below = i + 1 if i + 1 < ny else 0
        for j in range(nx):
            right = j + 1 if j + 1 < nx else 0
            mean = (q[i - 1, j] + q[below, j] + q[i, j - 1] + q[i, right]) / 4
            across = flux_x[i, right] - flux_x[i, j - 1]
            along = flux_y[below, j] - flux_y[i - 1, j]
            out[i, j] = mean - ratio / 2 * (across + along)
    return out


def burgers_tendency(u_hat, k, keep, viscosity, n):
    return -0.5j * k * keep * numpy_rfft(numpy_irfft(u_hat, n) ** 2) - viscosity * k**2 * u_hat


def burgers_spectral(u, viscosity, dt, steps):
    n = len(u)
    k = np.arange(n // 2 + 1.0)
    keep = k < n / 3
    u_hat = numpy_rfft(u)
    for _ in range(steps):
        middle = u_hat + 0.5 * dt * burgers_tendency(u_hat, k, keep, viscosity, n)
        u_hat = u_hat + dt * burgers_tendency(middle, k, keep, viscosity, n)
    return numpy_irfft(u_hat, n)


def back_substitute(u, b):
    x = np.empty(b.shape, b.dtype)
    for i in range(len(b) - 1, -1, -1):
        x[i] = (b[i] - u[i, i + 1 :] @ x[i + 1 :]) / u[i, i]
    return x


def lu_pivoting(a):
    n = len(a)
    order = np.arange(n)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            for j in range(n):
                a[k, j], a[p, j] = a[p, j], a[k, j]
            order[k], order[p] = order[p], order[k]
        for i in prange(k + 1, n):
            a[i, k] /= a[k, k]
            factor, row, pivot_row = a[i, k], a[i, k + 1 :], a[k, k + 1 :]
            for j in range(len(row)):
                row[j] -= factor * pivot_row[j]
    return order


def pagerank(sources, targets, n, damping, tolerance):
    degree = np.bincount(sources, minlength=n)
    rank = np.full(n, 1 / n)
    for _ in range(200):
        share = rank / np.maximum(degree, 1)
        received = np.zeros(n)
        for link in range(len(sources)):
            received[targets[link]] += share[sources[link]]
        new_rank = (1 - damping) / n + damping * (received + rank[degree == 0].sum() / n)
        error = np.abs(new_rank - rank).sum()
        rank = new_rank
        if error < tolerance:
            break
    return rank


def knapsack(weights, values, capacity):
    n = len(weights)
    best = np.zeros((n + 1, capacity + 1), dtype=np.int64)
    for i in range(n):
        weight, value = weights[i], values[i]
        for w in range(capacity + 1):
            fits = w >= weight
            best[i + 1, w] = max(best[i, w], best[i, w - weight] + value) if fits else best[i, w]
    taken = np.zeros(n, dtype=np.bool_)
    room = capacity
    for i in range(n - 1, -1, -1):
        if best[i + 1, room] != best[i, room]:
            taken[i] = True
            room -= weights[i]
    return best[n, capacity], taken


def viterbi(observed, start, transition, emission):
    log_a, log_b = np.log(transition), np.log(emission)
    length, states = len(observed), len(start)
    came_from = np.zeros((length, states), dtype=np.int64)
    score = np.log(start) + log_b[:, observed[0]]
    for t in range(1, length):
        before = score.copy()
        for j in prange(states):
            best, where = -np.inf, 0
            for i in range(states):
                if before[i] + log_a[i, j] > best:
                    best, where = before[i] + log_a[i, j], i
            came_from[t, j] = where
            score[j] = best + log_b[j, observed[t]]
    path = np.zeros(length, dtype=np.int64)
    path[-1] = score.argmax()
    for t in range(length - 2, -1, -1):
        path[t] = came_from[t + 1, path[t + 1]]
    return path, score.max()


def dijkstra(lengths, source):
    n = len(lengths)
    distance = np.full(n, np.inf)
    distance[source] = 0
    previous = np.full(n, -1)
    visited = np.zeros(n, dtype=np.bool_)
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


def split_step(psi, potential, steps):
    n = psi.size
    k = 2 * np.pi * ((np.arange(n) + n // 2) % n - n // 2) / n
    for _ in range(steps):
        psi = numpy_ifft(np.exp(-0.05j * k**2) * numpy_fft(psi * np.exp(-0.1j * potential)))
    return np.abs(psi) ** 2


def kalman(observations, f, h):
    x, p, track = np.zeros(4), np.eye(4), np.empty((len(observations), 4))
    for t, z in enumerate(observations):
        x, p = f @ x, f @ p @ f.T + 0.01 * np.eye(4)
        gain = np.linalg.solve(h @ p @ h.T + np.eye(2), h @ p).T
        x, p = x + gain @ (z - h @ x), p - gain @ h @ p
        track[t] = x
    return track


def spectrogram(x, size, hop):
    window = np.hanning(size)
    frames = np.empty((1 + (len(x) - size) // hop, size))
    for i in prange(len(frames)):
        frame = x[i * hop : i * hop + size]
        frames[i] = (frame - frame.mean()) * window
    return 10 * np.log10(np.abs(numpy_rfft_of_rows(frames)) ** 2 + 1e-3)


def accelerations(position, mass, softening):
    a = np.empty_like(position)
    for i in prange(len(mass)):
        ax = ay = az = 0.0
        for j in range(len(mass)):
            dx = position[j, 0] - position[i, 0]
            dy = position[j, 1] - position[i, 1]
            dz = position[j, 2] - position[i, 2]
            square = dx**2 + dy**2 + dz**2 + softening**2
            pull = mass[j] / (square * np.sqrt(square))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        a[i, 0], a[i, 1], a[i, 2] = ax, ay, az
    return a


def gravity(position, velocity, mass, dt, steps):
    energy = np.empty(steps)
    a = accelerations(position, mass, 0.1)
    for step in range(steps):
        velocity += 0.5 * dt * a
        position += dt * velocity
        a = accelerations(position, mass, 0.1)
        velocity += 0.5 * dt * a
        energy[step] = 0.5 * np.sum(mass * (velocity**2).sum(axis=1))  # `parallel` cannot broadcast
    return energy


def lennard_jones(position, box, cutoff):
    force = np.zeros_like(position)
    energy = 0.0
    for i in range(len(position) - 1):
        for j in range(i + 1, len(position)):
            dx = position[i, 0] - position[j, 0]
            dy = position[i, 1] - position[j, 1]
            dz = position[i, 2] - position[j, 2]
            dx -= box * np.rint(dx / box)
            dy -= box * np.rint(dy / box)
            dz -= box * np.rint(dz / box)
            r2 = dx * dx + dy * dy + dz * dz
            if r2 < cutoff**2:
                inverse6 = 1 / r2**3
                scale = 24 * inverse6 * (2 * inverse6 - 1) / r2
                for axis, d in enumerate((dx, dy, dz)):
                    force[i, axis] += scale * d
                    force[j, axis] -= scale * d
                energy += 4 * inverse6 * (inverse6 - 1)
    return force, energy


def mandelbrot(x, y, limit):
    escape = np.empty((len(y), len(x)), dtype=np.int64)
    for i in prange(len(y)):
        for j in range(len(x)):
            z, c, count = 0j, complex(x[j], y[i]), 0
            while count < limit and z.real**2 + z.imag**2 <= 4:
                z, count = z * z + c, count + 1
            escape[i, j] = count
    return escape


def within_three_sigma(x):
    return x[np.abs(x - x.mean()) < 3 * x.std()]


def sigma_clip(x):
    """With `parallel`, Numba gets the original wrong unless the selection is in a helper."""
    while True:
        kept = within_three_sigma(x)
        if kept.size == x.size:
            return kept, np.histogram(kept, 32)[0]
        x = kept


def k_means(points, k, steps):
    centres = points[:k].copy()
    labels = np.empty(len(points), np.int64)
    for _ in range(steps):
        for p in prange(len(points)):
            least = np.inf
            for c in range(k):
                square = 0.0
                for d in range(points.shape[1]):
                    square += (points[p, d] - centres[c, d]) ** 2
                if np.sqrt(square) < least:
                    least, labels[p] = np.sqrt(square), c
        for c in range(k):
            members = points[labels == c]
            if len(members) > 0:
                centres[c] = members.sum(axis=0) / len(members)
    return centres, labels


def softmax(z):
    p = np.empty_like(z)
    for i in prange(len(z)):
        e = np.exp(z[i] - z[i].max())
        p[i] = e / e.sum()
    return p


def train_network(x, labels, w1, w2, rate, epochs):
    n = len(x)
    losses, step = np.zeros(epochs), np.float32(rate / n)
    for epoch in range(epochs):
        hidden = np.tanh(x @ w1)
        p = softmax(hidden @ w2)
        for i in range(n):
            losses[epoch] -= np.log(p[i, labels[i]]) / n
            p[i, labels[i]] -= 1
        back = (p @ w2.T) * (np.float32(1) - hidden * hidden)
        w2 -= step * (hidden.T @ p)
        w1 -= step * (x.T @ back)
    return losses
