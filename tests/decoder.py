"""A Llama-style decoder that takes past keys and values, spelled as exporters write one."""

import numpy as np
from encoder import Builder
from onnx import helper

HEADS, GROUPS, DEPTH, VOCABULARY, POSITIONS = 4, 2, 8, 50, 128
WIDTH = HEADS * DEPTH


def cache_names(layers, prefix):
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def decoder(layers=2, table_mask=False):
    """With `table_mask`, the causal mask is cut from a stored triangle, as GPT-2's is."""
    b, random = Builder(14), np.random.default_rng(0)
    ids = b.input("input_ids", ["batch", "length"], np.int64)
    mask = b.input("attention_mask", ["batch", "past + length"], np.int64)
    positions = b.input("position_ids", ["batch", "length"], np.int64)
    pasts = [
        b.input(name, ["batch", GROUPS, "past", DEPTH]) for name in cache_names(layers, "past")
    ]

    def weight(*shape):
        return (random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)

    def extent(x, axis):
        return b.Gather(b.Shape(x), np.int64(axis))

    def listed(*parts):
        rows = (b.Unsqueeze(p, [0]) if isinstance(p, str) else np.array([p]) for p in parts)
        return b.Concat(*rows, axis=0)

    def expand(x, *parts):
        shape = b.Reshape(listed(*parts), [-1])
        ones = b.ConstantOfShape(b.Shape(shape), value=helper.make_tensor("", 7, [1], [1]))
        return b.Expand(x, b.Where(b.Equal(shape, b.Mul(ones, -1)), ones, shape))

    def norm(x):
        mean = b.ReduceMean(b.Pow(x, 2.0), axes=[-1])
        return b.Mul(1 + weight(WIDTH), b.Mul(x, b.Div(1.0, b.Sqrt(b.Add(mean, 1e-6)))))

    def split_heads(x, count):
        projected = b.MatMul(x, weight(WIDTH, count * DEPTH))
        grid = b.Reshape(projected, listed(extent(x, 0), extent(x, 1), -1, DEPTH))
        return b.Transpose(grid, perm=[0, 2, 1, 3])

    def rotate(x):
        half = b.Unsqueeze(b.Div(extent(x, 3), 2), [0])
        low, high = b.Slice(x, [0], half, [3]), b.Slice(x, half, [2**63 - 1], [3])
        return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(high), low, axis=-1), sin))

    def share(x):
        n, seen = extent(x, 0), extent(x, 2)
        repeated = expand(b.Unsqueeze(x, [2]), n, GROUPS, HEADS // GROUPS, seen, DEPTH)
        return b.Reshape(repeated, listed(n, HEADS, seen, DEPTH))

    batch, length, past = extent(ids, 0), extent(ids, 1), extent(pasts[0], 2)
    total, lowest = b.Add(past, length), np.finfo(np.float32).min
    if table_mask:
        triangle = np.tri(POSITIONS, dtype=bool)
        later = b.Not(b.Slice(triangle, listed(past, 0), listed(total, total), [0, 1]))
    else:
        rows = b.Reshape(b.Range(past, total, 1), [-1, 1])
        later = b.Greater(b.Range(0, extent(mask, 1), 1), rows)
    causal = expand(b.Unsqueeze(b.Where(later, lowest, 0.0), [0, 1]), batch, 1, -1, -1)
    bias = b.Where(b.Equal(b.Unsqueeze(mask, [1, 2]), 0), lowest, causal)
    angles = np.arange(POSITIONS)[:, None] * np.tile(1e4 ** -np.linspace(0, 1, DEPTH // 2), 2)
    cos, sin = (
        b.Unsqueeze(b.Gather(b.Slice(np.float32(f(angles)), [0], listed(total)), positions), [1])
        for f in (np.cos, np.sin)
    )
    x, presents = b.Gather(weight(VOCABULARY, WIDTH) * 7, ids), cache_names(layers, "present")
    for layer in range(layers):
        h = norm(x)
        new = rotate(split_heads(h, GROUPS)), split_heads(h, GROUPS)
        k, v = (
            b.Concat(pasts[n], part, axis=-2, output=presents[n])
            for n, part in enumerate(new, 2 * layer)
        )
        scores = b.MatMul(rotate(split_heads(h, HEADS)), b.Transpose(share(k), perm=[0, 1, 3, 2]))
        visible = b.Slice(bias, [0], listed(extent(k, 2)), [3])
        attention = b.Softmax(b.Add(b.Div(scores, DEPTH**0.5), visible), axis=-1)
        mixed = b.Transpose(b.MatMul(attention, share(v)), perm=[0, 2, 1, 3])
        x = b.Add(x, b.MatMul(b.Reshape(mixed, listed(batch, length, -1)), weight(WIDTH, WIDTH)))
        gate, up = (b.MatMul(h, weight(WIDTH, 2 * WIDTH)) for h in [norm(x)] * 2)
        x = b.Add(x, b.MatMul(b.Mul(b.Mul(gate, b.Sigmoid(gate)), up), weight(2 * WIDTH, WIDTH)))
    return b.model(b.MatMul(norm(x), weight(WIDTH, VOCABULARY), output="logits"), *presents)


def generate(run, prompt, count, layers=2):
    """Greedy decoding from an empty cache. Yields the outputs of each call of `run`."""
    ids, past = np.array(prompt), 0
    cache = [np.zeros((len(ids), GROUPS, 0, DEPTH), np.float32)] * (2 * layers)
    for _ in range(count):
        total = past + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((len(ids), total), np.int64),
            "position_ids": np.tile(np.arange(past, total), (len(ids), 1)),
            **dict(zip(cache_names(layers, "past"), cache, strict=True)),
        }
        logits, *cache = run(feeds)
        yield logits, cache
        ids, past = logits[:, -1:].argmax(-1), total
