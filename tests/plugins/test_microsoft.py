"""The ops of `com.microsoft`, against ONNX Runtime."""

import functools

import numpy as np
import pytest
from onnx_nodes import OneNode

from treadle import InputError, UnsupportedError

node = functools.partial(OneNode, "com.microsoft")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def flags(*shape):
    return RANDOM.integers(0, 2, shape, np.int32)


def ints(*numbers):
    return np.int32(numbers)


X, ROW, IMAGE = normal(2, 5, 16), normal(16), normal(2, 4, 6, 7)
COS, SIN = normal(20, 8), normal(20, 8)
TABLES = normal(9, 16), normal(7, 16), normal(2, 16), ROW, -ROW
IDS = RANDOM.integers(0, 7, (2, 5), np.int32)
SUM_TOO = [True, False, False, True]
PLAIN = [
    node("Gelu", X),
    node("BiasGelu", X, ROW),
    node("FastGelu", X),
    node("FastGelu", X, ROW),
    node("QuickGelu", X),
    node("QuickGelu", X, alpha=1.0),
    node("CDist", X[0], X[1, :3], metric="euclidean"),
    node("CDist", X[0], X[1, :3], metric="sqeuclidean"),
    node("FusedMatMul", X, normal(3, 16), transB=1, alpha=0.5),
    node("FusedMatMul", ROW, normal(16, 3), transA=1),
    node(
        "FusedMatMul",
        normal(4, 2, 3, 5),
        normal(4, 2, 3, 6),
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    node("TransposeMatMul", X, X, transA=1),
    node("FusedGemm", X[0], X[1], ROW[:5], transB=1, alpha=0.5, beta=2.0, activation="Relu"),
    node("FusedGemm", X[0], X[1], transA=1, activation="LeakyRelu", activation_alpha=0.3),
    node(
        "FusedGemm",
        X[0],
        X[1].T,
        activation="HardSigmoid",
        activation_alpha=0.1,
        activation_beta=0.3,
    ),
    node(
        "FusedConv", IMAGE, normal(6, 2, 3, 3), ROW[:6], group=2, strides=[2, 1], activation="Tanh"
    ),
    node("FusedConv", IMAGE, normal(4, 4, 3, 3), ROW[:4], IMAGE, pads=[1] * 4, activation="Relu"),
    node("FusedConv", IMAGE, normal(4, 4, 1, 2), activation="Clip", activation_params=[0.0, 2.0]),
    node(
        "FusedConv",
        IMAGE,
        normal(4, 4, 2, 2),
        auto_pad="SAME_UPPER",
        activation="HardSigmoid",
        activation_params=[0.1, 0.3],
    ),
    node("SkipLayerNormalization", X, normal(2, 5, 16), ROW),
    node("SkipLayerNormalization", X, X[0], ROW, -ROW, ROW * 2, epsilon=0.1, outputs=SUM_TOO),
    node("SkipLayerNormalization", X, X[:1], ROW, outputs=4),
    node("SkipSimplifiedLayerNormalization", X, X[:1], ROW, -ROW, epsilon=0.1, outputs=4),
    OneNode("", "SimplifiedLayerNormalization", X, X[0], axis=1, epsilon=0.1, outputs=2),
    OneNode("", "LayerNormalization", X, ROW, -ROW, epsilon=0.1),
    node("EmbedLayerNormalization", IDS, flags(2, 5), *TABLES, flags(2, 5), outputs=3),
    node("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, ROW, ROW, outputs=2),
    node(
        "EmbedLayerNormalization", IDS, flags(2, 5), *TABLES, None, IDS[1:], epsilon=0.1, outputs=2
    ),
    node("RotaryEmbedding", normal(2, 5, 32), np.int64(IDS), COS, SIN),
    node("RotaryEmbedding", normal(2, 3, 5, 16), np.int64([4]), COS, SIN, interleaved=1),
    node(
        "RotaryEmbedding",
        normal(2, 5, 48),
        np.int64(IDS),
        COS,
        SIN,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
]


def name(case):
    return case.model.graph.node[0].op_type


@pytest.mark.parametrize("case", PLAIN, ids=name)
def test_an_op_matches(case):
    case.check()


def test_ops_that_have_no_cpu_kernel_match_their_parts():
    (gelu,) = node("BiasGelu", X, ROW).expected()
    node("BiasSplitGelu", X, ROW).check([(X + ROW)[..., :8] * gelu[..., 8:]])
    node("BiasAdd", X, ROW, X * 2).check([X * 3 + ROW])
    matrix = normal(16, 16)
    node("GemmFastGelu", X, matrix, ROW).check(node("FastGelu", X @ matrix, ROW).expected())
    for inner, bias in ((1, X[:, :1]), (0, X[:1])):
        expected = OneNode("", "Softmax", X + bias).expected()
        node("BiasSoftmax", X, bias, axis=2, is_inner_broadcast=inner).check(expected)
    weights, options = normal(6, 2, 3, 2), {"group": 2, "pads": [1, 0, 2, 1], "dilations": [1, 2]}
    (image,) = OneNode("", "Conv", IMAGE, weights, ROW[:6], **options).expected()
    image, *operands = (np.moveaxis(x, 1, -1) for x in (image, IMAGE, weights))
    node("NhwcConv", *operands, ROW[:6], **options).check([image])


@pytest.mark.parametrize("skip", [None, normal(2, 4), normal(2, 4, 1, 1), normal(*IMAGE.shape)])
@pytest.mark.parametrize("last", [0, 1])
def test_group_norms(skip, last):
    gamma, beta, bias = normal(3, 4, 1, 1)
    total = (
        IMAGE
        if skip is None
        else IMAGE + bias + (skip if skip.ndim == 4 else skip[..., None, None])
    )
    groups = total.reshape(2, 2, -1)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)
    result = unit.reshape(IMAGE.shape) * gamma + beta
    result = result / (1 + np.exp(-result)) if last else result

    def laid(x):
        return np.moveaxis(x, 1, -1) if last else x

    operands = laid(IMAGE), gamma.ravel(), beta.ravel()
    options = {"groups": 2, "activation": last, "channels_last": last, "epsilon": 0.1}
    if skip is None:
        node("GroupNorm", *operands, **options).check([laid(result)])
    else:
        case = node("SkipGroupNorm", *operands, laid(skip), bias.ravel(), outputs=2, **options)
        case.check([laid(result), laid(total)])


PROJECTION = X, normal(16, 48) / 4, normal(48)
MASKS = [
    None,
    ints(5, 2),
    ints(5, 4, 0, 2),
    ints(5, 3, 0, 5, 8, 0, 5, 8),
    flags(2, 5),
    flags(2, 5, 5),
]


@pytest.mark.parametrize("mask", MASKS, ids=lambda mask: str(np.shape(mask)))
@pytest.mark.parametrize("causal", [0, 1])
def test_attention_with_each_mask(mask, causal):
    options = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -5.0}
    node("Attention", *PROJECTION, mask, **options).check()
    if np.shape(mask) != (4,):  # only the older op has starts
        node("MultiHeadAttention", X, X * 2, -X, None, mask, **options).check()


def test_attention_with_its_other_inputs():
    past, bias = normal(2, 2, 2, 3, 8), normal(1, 2, 5, 8)
    case = node(
        "Attention", *PROJECTION, ints(8, 6), past, num_heads=2, unidirectional=1, outputs=2
    )
    case.check(dynamic=True)
    node("Attention", *PROJECTION, None, None, bias[..., :5], num_heads=2, scale=0.3).check()
    node("Attention", *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]).check()
    node("Attention", *PROJECTION, ints(0, 3), num_heads=2, mask_filter_value=-3.4e38).check()
    table = flags(2, 1, 9, 9)
    cut = node("Attention", *PROJECTION, table[:, 0, 3:8, :8], past, num_heads=2, outputs=2)
    node("Attention", *PROJECTION, table, past, num_heads=2, outputs=2).check(cut.expected())


def test_attention_with_a_rotary_embedding():
    angles = np.float32(np.arange(5)[:, None] * 10000 ** -np.arange(0, 1, 1 / 4))
    queries, keys, values = np.split(X @ PROJECTION[1] + PROJECTION[2], 3, -1)
    tables = np.int64([0]), np.cos(angles), np.sin(angles)
    turned = (node("RotaryEmbedding", x, *tables).expected()[0] for x in (queries, keys))
    expected = node("MultiHeadAttention", *turned, values, num_heads=2).expected()
    node("Attention", *PROJECTION, num_heads=2, do_rotary=1).check(expected)


def test_multi_head_attention_in_each_layout():
    attention = functools.partial(node, "MultiHeadAttention", num_heads=2)
    keys, values, bias, past = normal(2, 3, 16), normal(2, 3, 16), normal(48), normal(2, 2, 2, 4, 8)
    attention(X, keys, normal(2, 3, 6), bias[:38], flags(2, 3), normal(2, 1, 5, 3)).check()
    attention(X, X, -X, bias, None, None, *past, unidirectional=1, outputs=4).check()
    attention(X, *past, bias).check()
    for queries in (X, X[:, :1]):
        attention(queries, keys, values, unidirectional=1).check()

    def packed(*parts):
        return np.stack([part.reshape(2, -1, 2, 8) for part in parts], 3)

    attention(packed(X, X * 2, -X), None, None, bias).check(
        attention(X, X * 2, -X, bias).expected()
    )
    attention(X, packed(keys, values)).check(attention(X, keys, values).expected())


def grouped(count, cached, lengths, *others, packed=False, **options):
    batch = len(lengths)
    operands = [normal(batch, count, width) for width in (64, 32, 32)]
    if packed:
        operands = [np.concatenate(operands, 2), None, None]
    past = (None, None) if cached is None else normal(2, batch, 2, cached, 16)
    sizes = ints(*lengths) - 1, np.int32(max(lengths))
    options |= {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    return node("GroupQueryAttention", *operands, *past, *sizes, *others, **options)


STEPS = {
    "padded prompt": (5, 0, [5, 2]),
    "prompt with no past": (3, None, [3]),
    "prompt into a long cache": (3, 8, [3, 3]),
    "padded step": (1, 6, [7, 3]),
    "step in a long cache": (1, 9, [4, 2]),
    "later prompt": (3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention(step):
    count, _, lengths = shapes = STEPS[step]
    grouped(*shapes, scale=0.4).check()
    grouped(*shapes, COS, SIN, packed=True, do_rotary=1, local_window_size=2, softcap=1.5).check()
    bias = normal(1, 4, count, max(lengths))
    grouped(*shapes, None, None, None, bias, normal(4), softcap=2.0).check()


def test_group_query_attention_with_its_rarer_options():
    grouped(4, 0, [4, 2], causal=0).check()
    grouped(4, 0, [4, 1], smooth_softmax=1, local_window_size=2).check()
    grouped(1, 6, [7, 3], COS, SIN, np.int64([[9], [1]]), do_rotary=1, rotary_interleaved=1).check()
    grouped(3, 0, [3, 3], COS, SIN, np.int64([[4, 9, 6], [1, 2, 0]]), do_rotary=1).check()


def test_group_query_attention_normalises_each_head():
    weights = normal(2, 16)
    case, plain = grouped(2, 3, [5], *[None] * 7, *weights, k_norm_epsilon=0.5), grouped(2, 3, [5])
    plain.feeds = {key: case.feeds[key] for key in plain.feeds}
    for key, weight, epsilon in zip(("x0", "x1"), weights, (1e-6, 0.5), strict=True):
        heads = case.feeds[key].reshape(1, 2, -1, 16)
        unit = heads / np.sqrt((heads**2).mean(3, keepdims=True) + epsilon)
        plain.feeds[key] = (unit * weight).reshape(1, 2, -1)
    case.check(plain.expected())


FUSED = [
    node(
        "Attention",
        *PROJECTION,
        ints(5, 4, 0, 2),
        None,
        normal(1, 2, 5, 5),
        num_heads=2,
        unidirectional=1,
    ),
    node(
        "MultiHeadAttention",
        X,
        X,
        X,
        normal(48),
        flags(2, 5),
        None,
        *normal(2, 2, 2, 0, 8),
        num_heads=2,
    ),
    grouped(1, 6, [7, 3], COS, SIN, packed=True, do_rotary=1),
    grouped(20, 0, [20, 2], None, None, None, None, normal(4), local_window_size=3, softcap=2.0),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", FUSED, ids=name)
def test_attention_is_one_kernel(case):
    assert case.kernels().count("attention") == 1
    case.check(backend="cpu")


@pytest.mark.slow
def test_a_decoder_step_matches_on_each_device(device):
    FUSED[2].check(backend=device.backend, pipeline=device.pipeline)


def test_one_program_serves_a_prompt_and_the_steps_after_it(compiles):
    cases = [
        grouped(*STEPS[step], COS, SIN, do_rotary=1) for step in STEPS if "no past" not in step
    ]
    model = cases[0].load(dynamic=True)
    for case in cases:
        for got, want in zip(model.run(case.feeds).values(), case.expected(), strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)
    assert compiles() == 1


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (grouped(1, 2, [7]), InputError, "seqlens_k does not fit"),
        (grouped(2, 0, [2, 0]), InputError, "seqlens_k is out of range"),
        (grouped(1, 20, [21], COS, SIN, do_rotary=1), InputError, "position of a rotary"),
        (grouped(1, 2, [3], *[None] * 5, normal(1)), UnsupportedError, "k_scale"),
        (grouped(1, 2, [3], sliding_window_cache=1), UnsupportedError, "sliding_window_cache"),
        (node("Attention", *PROJECTION, ints(1, 2, 3), num_heads=2), InputError, "mask of rank 1"),
        (node("Attention", *PROJECTION, past_present_share_buffer=1), UnsupportedError, "share"),
        (node("FusedGemm", X[0], X[0].T, activation="ScaledTanh"), UnsupportedError, "ScaledTanh"),
        (node("EmbedLayerNormalization", -IDS, flags(2, 5), *TABLES), InputError, "a token id"),
    ],
)
def test_what_cannot_run_is_named(case, error, message):
    with pytest.raises(error, match=message):
        case.run()
