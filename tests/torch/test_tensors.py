"""torch tensors go into `jit` and models as they are, and tensors come out."""

import tracemalloc

import numpy as np
import pytest
import torch
from onnx import parser

import treadle
from treadle import InputError, UnsupportedError

add = treadle.jit(lambda x, y: x + y, backend="reference")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.backend("cuda"))])
def place(request):
    if request.param == "cuda" and not request.config.getoption("--gpu"):
        pytest.skip("it needs a GPU, and --gpu")
    return request.param


def assert_same(got, expected):
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_every_dtype_and_layout_comes_back_as_a_tensor(place):
    x = torch.arange(24, device=place).reshape(4, 6)
    dtypes = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int8, torch.bool
    y = x.float()
    given = [*map(x.to, dtypes), y.T, y[1:, 1::2], y[0].expand(3, 6), y[:0], y[2, 3]]
    results = treadle.jit(lambda tensors: [t + t for t in tensors])(given)
    for got, tensor in zip(results, given, strict=True):
        assert_same(got, tensor + tensor)


def test_torch_compile_runs_where_the_tensors_are(place, compiled):
    def function(x):
        return (x.T * 2).sum(0) + torch.arange(4, device=x.device)

    x = torch.arange(24.0, device=place).reshape(4, 6)
    assert_same(compiled(function)(x), function(x))


def test_a_model_takes_and_gives_tensors(place):
    text = """<ir_version: 8, opset_import: ["": 17]>
    g (float[3] a, float b) => (float[3] y, float[3] z) { y = Sub(a, b) z = Neg(a) }"""
    model = treadle.load(parser.parse_model(text))
    for start in range(3):
        a = torch.arange(start, start + 3.0, device=place)
        outputs = model.run({"b": torch.tensor(2.0), "a": a}, keep_on_device=["z"])
        assert_same(outputs["y"], a - 2)
        assert isinstance(outputs["z"], treadle.DeviceArray)
        assert_same(torch.from_dlpack(outputs["z"]), -a)


def test_a_write_reaches_the_tensor_and_autograd_knows(place):
    def double(x):
        x += x

    x = torch.ones(2, 4, dtype=torch.bfloat16, device=place)
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    treadle.jit(double)(x[:, 1::2])
    assert x.tolist() == [[1, 2, 1, 2]] * 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_is_neither_copied_nor_changed():
    compiled, x = treadle.jit(lambda x: x.max(0)), torch.randn(500, 400)
    compiled(x.T)
    tracemalloc.start()
    result, (_, peak) = compiled(x.T), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 8
    assert_same(result, x.amax(1))
    x.resize_(600, 400)  # which `Tensor.numpy` would have forbidden


def test_a_tensor_that_requires_grad_needs_grad_mode_off():
    weight = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(InputError, match="argument 'y' requires grad"):
        add(torch.ones(3), weight)
    with torch.no_grad():
        assert_same(add(np.ones(3, np.float32), weight), weight + 1)


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_what_has_no_plain_memory_is_refused():
    x = torch.ones(3)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    cases = [
        (x.to("meta"), UnsupportedError, "on meta, where no backend runs"),
        (x.to(torch.float8_e5m2), UnsupportedError, "dtype torch.float8_e5m2"),
        (x.to_sparse(), InputError, "cannot share its memory"),
        (torch._neg_view(x), UnsupportedError, "resolve_neg"),
        (fake, UnsupportedError, "is a FakeTensor"),
    ]
    for bad, error, message in cases:
        with pytest.raises(error, match=f"argument 'y' .*{message}"):
            add(x, bad)


@pytest.mark.backend("cuda")
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_work_follows_the_current_stream_and_stays_on_the_gpu(place):
    compiled, x = treadle.jit(lambda x, y: x + y), torch.zeros(1 << 20, device=place)
    compiled(x, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        assert_same(compiled(x, x), x * 2)
    with pytest.raises(InputError, match="on the host; pass arrays of one kind"):
        compiled(x, x.cpu())
    with pytest.raises(InputError, match="but backend chooses reference"):
        add(x, x)


def test_torch_code_is_refused_by_jit():
    weight, layer = torch.nn.Parameter(torch.ones(3)), torch.nn.Linear(3, 2)
    for function, message in (
        (lambda x: x * weight, "captured Parameter"),
        (lambda x: torch.relu(x), "torch.compile"),
        (lambda x: torch.as_tensor(x), "torch.compile"),
        (lambda x: layer(x), "torch.compile"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            treadle.jit(function, backend="reference")(torch.ones(2, 3))
