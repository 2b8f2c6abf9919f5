"""ViT, GPT-2, Whisper's encoder and Llama, as `torch.onnx.export` writes them."""

import numpy as np
from targets import normal

from networks.layers import Layers

LAYERS, HEADS, DEPTH = 2, 4, 10
WIDTH = HEADS * DEPTH
VOCABULARY = 70
SWAP_HEADS = [0, 2, 1, 3]


def heads(b, x):
    return b.Transpose(b.reshape(x, 0, 0, -1, DEPTH), perm=SWAP_HEADS)


def attend(b, q, k, v, allowed=None, scale=DEPTH**-0.5):
    """What `scaled_dot_product_attention` becomes, and the merging of its heads."""
    batch, length = b.Shape(k, end=1), b.Shape(k, start=2, end=3)
    k = b.Reshape(k, b.Concat(np.array([-1]), length, np.array([DEPTH]), axis=0))
    k = b.Transpose(k, perm=[0, 2, 1])
    k = b.Reshape(k, b.Concat(batch, np.array([HEADS, DEPTH]), length, axis=0))
    if scale != 1:
        q, k = b.Mul(q, scale**0.5), b.Mul(k, scale**0.5)
    scores = b.MatMul(q, k)
    if allowed is None:
        weights = b.Softmax(scores, axis=-1)
    else:
        bias = b.Where(allowed, 0.0, float(np.finfo(np.float32).min))
        weights = b.Softmax(b.Add(scores, bias), axis=-1)
        weights = b.Where(b.IsNaN(weights), 0.0, weights)
    return b.reshape(b.Transpose(b.MatMul(weights, v), perm=SWAP_HEADS), 0, 0, WIDTH)


def feed_forward(b, x):
    hidden = b.Gelu(b.linear(b.layer_norm(x, WIDTH), WIDTH, 4 * WIDTH), approximate="none")
    return b.Add(b.linear(hidden, 4 * WIDTH, WIDTH), x)


def vit():
    b, image, tokens = Layers(20), normal(1, 3, 24, 24), 37
    patches = b.conv(b.input("image", image.shape), 3, WIDTH, 4, stride=4, pad=0)
    patches = b.Transpose(b.reshape(patches, 1, WIDTH, tokens - 1), perm=[0, 2, 1])
    x = b.Add(b.Concat(b.weight(1, 1, WIDTH), patches, axis=1), b.weight(1, tokens, WIDTH))
    everywhere = b.name(np.ones((1, 1, tokens, tokens), bool))
    for _ in range(LAYERS):
        normed = b.layer_norm(x, WIDTH, epsilon=1e-12)
        q, k, v = (heads(b, b.linear(normed, WIDTH, WIDTH)) for _ in range(3))
        x = feed_forward(b, b.Add(b.linear(attend(b, q, k, v, everywhere), WIDTH, WIDTH), x))
    first = b.Gather(b.layer_norm(x, WIDTH, epsilon=1e-12), np.int64(0), axis=1)
    return b.finish(b.classify(first, WIDTH)), {"image": image}


def whisper_encoder():
    b, sound = Layers(20), normal(1, 12, 134)
    x = b.Gelu(b.conv(b.input("sound", sound.shape), 12, WIDTH, 3, rank=1))
    x = b.Gelu(b.conv(x, WIDTH, WIDTH, 3, stride=2, rank=1))
    x = b.Add(b.Transpose(x, perm=[0, 2, 1]), b.Gather(b.weight(67, WIDTH), np.arange(67), axis=0))
    for _ in range(LAYERS):
        normed = b.layer_norm(x, WIDTH)
        q, k, v = (b.linear(normed, WIDTH, WIDTH, bias) for bias in (True, False, True))
        mixed = attend(b, *(heads(b, y) for y in (b.Mul(q, DEPTH**-0.5), k, v)), scale=1)
        x = feed_forward(b, b.Add(x, b.linear(mixed, WIDTH, WIDTH)))
    return b.finish(b.layer_norm(x, WIDTH)), {"sound": sound}


def gpt2():
    """A constant causal mask, one projection for q, k and v, and tied embeddings."""
    b, length = Layers(20), 35

    def project(x, inner, outer):
        weights, bias = b.weight(inner, outer, scale=inner**-0.5), b.weight(outer, scale=0.2)
        return b.reshape(b.Gemm(b.reshape(x, -1, inner), weights, bias), 1, length, outer)

    embeddings = b.name(b.weight(VOCABULARY, WIDTH))
    ids = b.reshape(b.input("input_ids", (1, length), np.int64), -1, length)
    x = b.Add(b.Gather(embeddings, ids), b.Gather(b.weight(64, WIDTH), np.arange(length)[None]))
    causal = np.tri(length, dtype=bool)[None, None]
    causal = b.And(b.And(np.True_, causal), np.ones_like(causal))
    for _ in range(LAYERS):
        parts = b.split(project(b.layer_norm(x, WIDTH), WIDTH, 3 * WIDTH), 3, axis=2)
        x = b.Add(project(attend(b, *(heads(b, y) for y in parts), causal), WIDTH, WIDTH), x)
        h = project(b.layer_norm(x, WIDTH), WIDTH, 4 * WIDTH)
        inner = b.Mul(b.Add(h, b.Mul(b.Pow(h, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
        x = b.Add(x, project(b.Mul(b.Mul(h, 0.5), b.Add(b.Tanh(inner), 1.0)), 4 * WIDTH, WIDTH))
    logits = b.MatMul(b.layer_norm(x, WIDTH), b.Transpose(embeddings, perm=[1, 0]))
    return b.finish(logits), {"input_ids": b.random.integers(VOCABULARY, size=(1, length))}


def llama():
    """RMS norm, rotary positions, two queries to a key, and SwiGLU, at any batch and length."""
    b, groups = Layers(20), HEADS // 2
    ids, mask = (b.input(n, ["batch", "length"], np.int64) for n in ("input_ids", "attention_mask"))
    batch, length = b.Shape(ids, end=1), b.Shape(ids, start=1)
    places = b.Range(np.int64(0), b.Squeeze(length), np.int64(1))
    causal = b.LessOrEqual(places, b.Unsqueeze(places, np.array([1])))
    allowed = b.And(causal, b.Unsqueeze(b.Cast(mask, to=9), np.array([1, 2])))
    frequencies = np.float32(10000) ** -np.linspace(0, 1, DEPTH // 2, False, dtype=np.float32)
    angles = b.MatMul(frequencies[None, :, None], b.Cast(b.reshape(places, 1, 1, -1), to=1))
    angles = b.Transpose(angles, perm=[0, 2, 1])
    angles = b.Concat(angles, angles, axis=-1)
    cos, sin = (b.Unsqueeze(wave(angles), np.array([1])) for wave in (b.Cos, b.Sin))

    def rms_norm(x):
        square = b.ReduceMean(b.Pow(x, 2.0), np.array([-1]), keepdims=1)
        return b.Mul(b.gain(WIDTH), b.Mul(x, b.Reciprocal(b.Sqrt(b.Add(square, 1e-6)))))

    def rotate(x):
        halves = [(0, DEPTH // 2), (DEPTH // 2, 2**63 - 1)]
        low, high = (b.Slice(x, *np.array([[*half, 3, 1]]).T) for half in halves)
        return b.Add(b.Mul(x, cos), b.Mul(b.Concat(b.Neg(high), low, axis=-1), sin))

    def repeat(x):
        def shape(*middle):
            return b.Concat(batch, np.array(middle), length, np.array([DEPTH]), axis=0)

        copies = b.Expand(b.Unsqueeze(x, np.array([2])), shape(groups, HEADS // groups))
        return b.Reshape(copies, shape(HEADS))

    x = b.Gather(b.weight(VOCABULARY, WIDTH), ids)
    for _ in range(LAYERS):
        normed = rms_norm(x)
        q, k, v = (
            heads(b, b.linear(normed, WIDTH, count * DEPTH, bias=False))
            for count in (HEADS, groups, groups)
        )
        mixed = attend(b, rotate(q), repeat(rotate(k)), repeat(v), allowed)
        x = b.Add(x, b.linear(mixed, WIDTH, WIDTH, bias=False))
        normed = rms_norm(x)
        gate, up = (b.linear(normed, WIDTH, 108, bias=False) for _ in range(2))
        x = b.Add(x, b.linear(b.Mul(b.silu(gate), up), 108, WIDTH, bias=False))
    return b.finish(b.linear(rms_norm(x), WIDTH, VOCABULARY, bias=False)), prompts(2, 35)


def prompts(batch, length):
    """Later rows are padded on the left, so that some of their queries may see no key."""
    ids = np.random.default_rng(length).integers(VOCABULARY, size=(batch, length))
    mask = np.arange(length) >= np.arange(batch)[:, None] * (length // 4)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
