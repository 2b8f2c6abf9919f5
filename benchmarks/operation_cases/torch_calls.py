"""Calls of the common ATen ops, as torch's functions. calls.py explains the notation."""

# ruff: noqa: E501
from operation_cases.calls import Calls

FLOATS = "float32 bfloat16 float64 float16"
MODEL_FLOATS = "float32 bfloat16"
NUMBERS = "float32 bfloat16 int64 uint8"
SHAPES = "long wide tall tiny"
MATRICES = "square wide tall tiny"

TABLE = [
    Calls("elementwise", FLOATS, "long", """
        F.{}(x) for relu gelu silu softplus mish elu hardswish leaky_relu logsigmoid
        torch.{}(x) for sigmoid tanh exp sin erf erfc
        torch.{}(p) for log rsqrt lgamma
        torch.erfinv(u)
        torch.pow(p, u)
        torch.lerp(x, y, u)
    """),
    Calls("elementwise", NUMBERS, "tiny", """
        x * y + z
        x.masked_fill(m, 0)
        x.clamp(0, 1)
        x // 7
        x.float() * 2
    """),
    Calls("elementwise", "float32", "long", "F.{}(x) for gelu silu relu softplus mish elu", gradient=True),
    Calls("reductions", "float32 bfloat16 float64", SHAPES, """
        x.{}(axis) for sum amax var softmax log_softmax logsumexp
    """),
    Calls("reductions", "float32 int64 uint8", SHAPES, """
        x.argmax(axis)
        (*x.max(axis),)
        m.any(axis)
    """),
    Calls("reductions", MODEL_FLOATS, "", """
        normal(n // {}, {}).softmax(-1) for 10 77 1024
        F.layer_norm(normal(n // {}, {}), ({},), normal({}), normal({})) for 32 768
        F.rms_norm(normal(n // 576, 576), (576,), normal(576))
        F.group_norm(normal(4 * times, 64, 64, 64), 8, normal(64), normal(64))
        F.batch_norm(normal(4 * times, 64, 64, 64), normal(64), positive(64), normal(64), normal(64))
        F.normalize(normal(n // 128, 128))
        torch.cdist(normal(1000 * times, {}).float(), normal(1000, {}).float()) for 3 64
    """),
    Calls("reductions", "float32", "", """
        normal(n // 128, 128).softmax(-1)
        F.layer_norm(normal(n // 768, 768), (768,), normal(768), normal(768))
        F.batch_norm(normal(4 * times, 64, 64, 64), None, None, normal(64), normal(64), True)
        F.group_norm(normal(4 * times, 64, 64, 64), 8, normal(64), normal(64))
        F.cross_entropy(normal(n // {}, {}), indices({}, n // {})) for 10 1000
        F.mse_loss(normal(n), normal(n))
        F.binary_cross_entropy_with_logits(normal(n), unit(n))
    """, gradient=True),
    Calls("scans", "float32 float64", SHAPES, """
        x.cumsum(axis)
        (*x.cummax(axis),)
    """),
    Calls("order", "float32 int64", SHAPES, """
        (*d.sort(axis),)
        (*d.topk(min(100, length - 1), axis),)
        (*d.median(axis),)
    """),
    Calls("order", "float32", "", """
        (*distinct(n).topk(1000),)
        (*distinct(n // 1000, 1000).topk(5),)
        (*distinct(n // 50000, 50000).topk(50),)
        (*distinct(n // 1000, 1000).kthvalue(10),)
        torch.bucketize(normal(n), ascending(100))
        torch.searchsorted(ascending(10**5), normal(n))
    """),
    Calls("joins", NUMBERS, "wide tiny", """
        torch.cat([x, y], axis)
        torch.cat(x.chunk(100, axis)[::-1], axis)
        torch.stack([x, y], -1)
        x.roll(2, axis)
        x.flip(axis)
        x.t().contiguous()
        x.repeat(2, 1)
        x.repeat_interleave(2, axis)
        x.triu()
        x += 1
    """),
    Calls("joins", "float32", "", """
        F.pad(normal(4 * times, 64, 64, 64), (1, 1, 1, 1), "{}") for constant reflect replicate
        normal(4 * times, 64, 64, 64).permute(0, 2, 3, 1).contiguous()
        normal(4 * times, 12, 320, 64).transpose(1, 2).contiguous()
        F.pixel_shuffle(normal(4 * times, 64, 64, 64), 2)
    """),
    Calls("indexing", "float32", MATRICES, """
        x.index_select(axis, indices(length, length))
        x.gather(axis, indices(length, rows, cols))
        x.scatter_add(axis, indices(length, rows, cols), y)
        x.index_add(axis, indices(length, length), y)
    """),
    Calls("indexing", "float32", "", """
        normal(n).masked_scatter(mask(n), normal(n))
        F.embedding(indices(10**4, n // 256), normal(10**4, 256))
        F.embedding_bag(indices(10**4, n // 1280, 20), normal(10**4, 64))
        F.one_hot(indices(100, n // 100), 100)
    """),
    Calls("indexing", "float32", "", """
        F.embedding(indices(10**4, n // 256), normal(10**4, 256))
        F.embedding_bag(indices(10**4, n // 1280, 20), normal(10**4, 64))
        F.grid_sample(normal(times, 16, 128, 128), unit(times, 128, 128, 2), align_corners=False)
        F.pad(normal(4 * times, 64, 64, 64), (1, 1, 1, 1), "replicate")
    """, gradient=True),
    Calls("products", MODEL_FLOATS, "", """
        F.linear(normal({}, 576), normal(4915 * times, 576)) for 1 4
        F.linear(normal(32 * times, 768), normal(768, 768), normal(768))
        normal(n // 1000, 1000) @ normal(1000)
        normal(1000) @ normal(1000, n // 1000)
        torch.bmm(normal(12 * times, 64, 64), normal(12 * times, 64, 64))
        torch.bmm(normal(n // 90, 3, 3), normal(n // 90, 3, 3))
    """),
    Calls("products", "float32", "", """
        F.linear(normal(64 * times, 512), normal(512, 512), normal(512))
        F.linear(normal(n // 64, 64), normal(3, 64))
    """, gradient=True),
    *(Calls("windows", "float32", "", """
        F.conv2d(normal(times, 96, 56, 56), normal(96, 1, {}, {}), None, 1, {} // 2, 1, 96) for 3 7
        F.conv2d(normal(times, 240, 28, 28), normal(240, 1, 5, 5), None, 2, 2, 1, 240)
        F.conv1d(normal(times, 256, 1000), normal(256, 1, 31), None, 1, 15, 1, 256)
        F.conv2d(normal(times, 64, 28, 28), normal(64, 64, {}, {}), normal(64), 1, {} // 2) for 1 3
        F.conv2d(normal(times, 3, 112, 112), normal(32, 3, 7, 7), None, 2, 3)
        F.conv2d(normal(times, 128, 28, 28), normal(128, 4, 3, 3), None, 1, 1, 1, 32)
        F.conv2d(normal(times, 1, 500, 500), normal(1, 1, 5, 5))
        F.conv_transpose2d(normal(times, 64, 16, 16), normal(64, 32, 4, 4), None, 2, 1)
        F.conv3d(normal(times, 8, 16, 16, 16), normal(16, 8, 3, 3, 3), None, 1, 1)
        F.{}(normal(times, 64, 112, 112), 3, 2, 1) for max_pool2d avg_pool2d
        F.max_pool2d(normal(times, 64, 112, 112), 2)
        F.{}(normal(times, 256, 60, 60), 7) for adaptive_avg_pool2d adaptive_max_pool2d
        F.interpolate(normal(times, 64, 64, 64), scale_factor=2, mode="{}") for nearest bilinear
        F.interpolate(normal(times, 3, 500, 500), (224, 224), mode="bilinear", antialias=True)
        F.unfold(normal(times, 32, 56, 56), 3)
        F.fold(normal(times, 32 * 9, 56 * 56), 56, 3, padding=1)
        F.conv2d(normal(times, 56, 56, 96).permute(0, 3, 1, 2), normal(96, 1, 3, 3), None, {}, 1, 1, 96) for 1 2
        F.{}(normal(times, 112, 112, 64).permute(0, 3, 1, 2), 3, 2, 1) for max_pool2d avg_pool2d
        F.interpolate(normal(times, 64, 64, 64).permute(0, 3, 1, 2), scale_factor=2, mode="{}") for nearest bilinear
    """, gradient) for gradient in (False, True)),
    Calls("attention", "float32", "", """
        F.scaled_dot_product_attention(normal(times, 12, {}, 64), normal(times, 12, {}, 64), normal(times, 12, {}, 64)) for 16 256
        F.scaled_dot_product_attention(normal(times, 2, {}, 64), normal(times, 2, {}, 64), normal(times, 2, {}, 64), is_causal=True) for 256 4096
        F.scaled_dot_product_attention(normal(times, 4, 512, 64), normal(times, 4, 512, 64), normal(times, 4, 512, 64), mask(512, 512))
        F.scaled_dot_product_attention(normal(1, 12, 1, 64), normal(1, 12, 1000 * times, 64), normal(1, 12, 1000 * times, 64))
    """),
    Calls("attention", "float32", "", """
        F.scaled_dot_product_attention(normal(times, 4, 512, 64), normal(times, 4, 512, 64), normal(times, 4, 512, 64), is_causal=True)
    """, gradient=True),
]  # fmt: skip
