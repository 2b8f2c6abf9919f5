"""Where torch's own tracing departs from eager mode, the backend does not."""

import pytest
import torch
from torch import nn
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn import functional as f
from torch.testing import assert_close

QUICK = {"backend": "reference"}


def gradients(results, leaves):
    seeds = [torch.linspace(1, 2, y.numel(), dtype=y.dtype).view(y.shape) for y in results]
    return torch.autograd.grad(results, leaves, seeds)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_number_meets_a_16_bit_tensor_at_eagers_precision(compiled, dtype):
    ops = [
        lambda x: f.threshold(x, 0.3, 0.0),
        lambda x: f.hardtanh(x, -0.1, 0.3),
        lambda x: f.hardtanh(x, -0.3, 0.1),
        lambda x: x.clamp(-0.1, 0.3),
        lambda x: f.hardshrink(x, 0.3),
        lambda x: f.softshrink(x, 0.3),
        lambda x: f.leaky_relu(x, 0.3),
        lambda x: x - 0.3,
        lambda x: 0.3 - x,
    ]

    def function(tensors):
        return [op(x) for op, x in zip(ops, tensors, strict=True)]

    edges = torch.tensor([0.3, -0.3, 0.1, -0.1, 0, 1], dtype=dtype)
    tensors = [edges.clone().requires_grad_() for _ in ops]
    got, expected = compiled(function, **QUICK)(tensors), function(tensors)
    assert_close(got, expected, rtol=0, atol=0)
    assert_close(gradients(got, tensors), gradients(expected, tensors), rtol=0, atol=0)


def test_a_nan_reaches_the_gradient_of_a_smooth_loss(compiled):
    x, target = torch.tensor([0.5, torch.nan, -3], requires_grad=True), torch.zeros(3)
    losses = compiled(f.smooth_l1_loss, **QUICK)(x, target), f.smooth_l1_loss(x, target)
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses), equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_the_strides_of_eagers_kernels(compiled, dynamic):
    def function(x, mean):
        by_channel = f.batch_norm(x.flatten(2).mT.contiguous().mT, mean, mean.exp())
        results = f.logsigmoid(x), f.channel_shuffle(x, 2), by_channel, f.logsigmoid(x.mT) + 1
        return *results, f.logsigmoid(x).view(-1), by_channel.view(-1)

    arguments = channels_last(2, 4, 3, 5), torch.randn(4)
    got = compiled(function, dynamic, **QUICK)(*arguments)
    assert_close(got, function(*arguments), check_stride=True)


def test_an_op_too_large_to_try_has_eagers_strides_too(compiled):
    def function(x):
        return f.channel_shuffle(x, 2), x[..., ::2].contiguous(memory_format=torch.channels_last)

    x = channels_last(1, 2, 3, 10_000)
    assert_close(compiled(function, **QUICK)(x), function(x), check_stride=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_dropout_that_drops_nothing_gives_its_input_itself(compiled, mode):
    ops = [
        lambda x: f.dropout(x, 0.1, training=False),
        lambda x: f.dropout(x, 0.0),
        lambda x: torch.dropout(x, 0.5, False),
        lambda x: f.dropout1d(x, 0.5, training=False),
        lambda x: f.alpha_dropout(x, 0.5),
        lambda x: f.feature_alpha_dropout(x, 0.0, training=True),
    ]

    def function(tensors):
        results = [op(x).relu_() for op, x in zip(ops, tensors, strict=True)]
        return results, [x.sum() for x in tensors]

    with mode():
        tensors = [torch.tensor([[[-1.0, 2]]]) for _ in ops]
        results, sums = compiled(function, **QUICK)(tensors)
    assert sums == [2] * len(ops)
    assert [y.data_ptr() for y in results] == [x.data_ptr() for x in tensors]


def test_a_dropout_of_16_bit_floats_scales_as_eager_does(compiled):
    x, results = torch.randn(200).bfloat16(), []
    for dropout in (f.dropout, compiled(f.dropout, **QUICK)):
        torch.manual_seed(1)
        results.append(dropout(x, 0.3))
    assert torch.equal(*results)


def test_an_op_that_has_nothing_to_do_still_copies(compiled):
    def function(x, n):
        same = f.interpolate(x, scale_factor=1.0), f.pixel_shuffle(x, 1), f.channel_shuffle(x, 1)
        return *same, x.rot90(0), n.nan_to_num(), torch.view_copy(x, [-1])

    arguments = torch.randn(1, 2, 3, 3), torch.arange(3)
    tensors = [*arguments, *compiled(function, **QUICK)(*arguments)]
    assert len({x.untyped_storage().data_ptr() for x in tensors}) == len(tensors)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 4, 2), {"mode": "nearest", "scale_factor": (1.2, 2.0)}),
        ((1, 1, 4, 70), {"mode": "nearest", "scale_factor": (1.2, 2.0)}),  # another kernel
        ((1, 4, 2, 4, 3), {"mode": "nearest", "scale_factor": (2.1, 1.2, 0.7)}),
        ((1, 2, 4), {"mode": "nearest-exact", "scale_factor": 1.2}),
        ((1, 2, 4, 5), {"mode": "bilinear", "scale_factor": (1.2, 1.7)}),
        ((1, 2, 4, 5), {"mode": "bicubic", "scale_factor": 1.1}),
        ((1, 1, 2, 3, 4), {"mode": "trilinear", "size": (1, 5, 4), "align_corners": True}),
    ],
)
def test_a_resize_reads_eagers_pixels(compiled, shape, options):
    def function(x):
        return [f.interpolate(x, **options)]

    x = torch.randn(shape, requires_grad=True)
    got, expected = compiled(function, **QUICK)(x), function(x)
    assert_close(got, expected, check_stride=True)
    assert_close(gradients(got, x), gradients(expected, x))


def test_one_program_resizes_images_of_any_size(compiled, runs):
    def function(x):
        return f.interpolate(x, size=(7, 9), mode="bilinear"), f.interpolate(x, scale_factor=2.0)

    resize = compiled(function, dynamic=True, **QUICK)
    for x in (torch.randn(2, 3, 4, 5), torch.randn(2, 3, 11, 6)):
        assert_close(resize(x), function(x))
    assert len({id(model) for model, _ in runs}) == 1


def test_torch_blends_the_pixels_of_a_uint8_image(compiled):
    def function(x):
        return f.interpolate(x, size=(7, 9), mode="bilinear")

    x = torch.randint(256, (1, 3, 5, 5), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="upsample_bilinear2d"):
        assert torch.equal(compiled(function, strict=False, **QUICK)(x), function(x))


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        ({}, {}),
        ({"norm_first": True}, {"src_key_padding_mask": PADDING}),
        ({"activation": "gelu"}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING}),
    ],
)
@torch.no_grad()
def test_an_encoder_layer_is_one_part_in_inference(compiled, runs, settings, masks):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **settings).eval()
    for weight in layer.parameters():
        weight.normal_(0, 0.5)
    x = torch.randn(5, 2, 8).transpose(0, 1)
    assert_close(compiled(layer, **QUICK)(x, **masks), layer(x, **masks), check_stride=True)
    assert len(runs) == 1


@torch.inference_mode()
def test_the_fused_attention_of_a_layer_gives_its_weights(compiled):
    def function(x, weights):
        return torch._native_multi_head_attention(x, x, x, 8, 2, *weights, PADDING, mask_type=1)

    arguments = torch.randn(2, 5, 8), [*nn.MultiheadAttention(8, 2).parameters()]
    assert_close(compiled(function, **QUICK)(*arguments), function(*arguments))


@torch.no_grad()
def test_an_encoder_layer_has_eagers_dtype_under_autocast(compiled):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    with torch.autocast("cpu"):
        assert compiled(layer, **QUICK)(x).dtype == layer(x).dtype


def test_a_compiled_function_describes_its_results_for_fake_tensors(compiled):
    with FakeTensorMode():
        x = torch.empty(3, 4, requires_grad=True)
        y = compiled(lambda x: (x @ x.T).relu().T, **QUICK)(x)
        y.sum().backward()
    assert (type(y), y.shape, y.stride()) == (FakeTensor, (3, 3), (1, 3))
    assert (type(x.grad), x.grad.shape) == (FakeTensor, (3, 4))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("nested", [True, pytest.param(False, marks=pytest.mark.slow)])
@torch.no_grad()
def test_an_encoder_fills_padded_positions_as_eager_does(compiled, nested):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested).eval()

    def function(x, padding):
        return [m(x, src_key_padding_mask=padding) for m in (encoder, encoder.layers[0])]

    x, run = torch.randn(2, 3, 8), compiled(function, **QUICK)
    x[0, 2] = torch.nan
    at_the_end, with_a_gap = [[0, 0, 1], [0, 1, 1]], [[0, 1, 0], [0, 1, 1]]
    for padding in torch.tensor([at_the_end, with_a_gap]).bool():
        assert_close(run(x, padding), function(x, padding), equal_nan=True)


def test_other_backends_trace_with_torchs_own_strides(compiled):
    def function(x):
        y = f.logsigmoid(x)
        return y.view(-1) if y.is_contiguous() else y.reshape(-1)

    x = channels_last(2, 4, 3, 5)
    assert_close(compiled(function, **QUICK)(x), function(x))
    torch.compiler.reset()
    decomposing = {torch.ops.aten.log_sigmoid_forward}
    other = aot_autograd(fw_compiler=boxed_nop, decompositions=get_decompositions(decomposing))
    assert_close(torch.compile(function, backend=other)(x), function(x))


def test_a_program_transposes_the_row_major_gradient_of_a_permuted_result(compiled, runs):
    def function(x):
        return x.sum(), x * x

    x = channels_last(2, 65, 32, 32).requires_grad_()
    results, seed = compiled(function)(x), torch.randn(x.shape)
    for given, programs in (seed, 2), (torch.empty_like(x).copy_(seed), 1), (seed.mT, 1):
        runs.clear()
        seeds = torch.ones(()), given
        got = torch.autograd.grad(results, x, seeds, retain_graph=True)
        assert_close(got, torch.autograd.grad(function(x), x, seeds))
        assert len(runs) == programs


def test_a_retained_graph_gives_its_gradient_again(compiled):
    def function(x):
        return x.softmax(0)[0] * 2

    x = torch.randn(3, requires_grad=True)
    losses = compiled(function, dynamic=True, **QUICK)(x), function(x)
    for _ in range(2):
        assert_close(*(torch.autograd.grad(loss, x, retain_graph=True) for loss in losses))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_powers_wrap_and_only_units_have_inverses(compiled, dtype):
    base = torch.arange(-3, 4, dtype=dtype)[:, None]
    exponent = torch.tensor([-3, -2, -1, 0, 1, 2, 7, 63, 127], dtype=dtype)
    assert_close(compiled(lambda a, b: a**b, **QUICK)(base, exponent), base**exponent)
