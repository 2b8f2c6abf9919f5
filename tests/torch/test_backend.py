"""`torch.compile(backend="treadle")` behaves as eager torch does."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import treadle
from treadle.ir import Fused
from treadle.pipeline import GraphPass

QUICK = {"backend": "reference"}  # for what happens outside the kernels, which then need no build


def double(x):
    return x * 2


def op_names(model, feeds):
    nodes = model.lower(feeds).graph.nodes
    return [inner.name for n in nodes for inner in (n.body.nodes if isinstance(n, Fused) else [n])]


def cause(function, *arguments):
    """The error of a first call, which Dynamo wraps in one of its own."""
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        function(*arguments)
    return caught.value.inner_exception


def test_only_torch_itself_loads_torch():
    code = """
import sys, treadle.cli
sys.argv[1:] = ["plugins"]
try:
    treadle.cli.main()
finally:
    print("loaded" if "torch" in sys.modules else "not loaded")
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "torch" in output
    assert output.endswith("not loaded\n")
    assert "treadle" in torch.compiler.list_backends()


def test_an_mlp_with_layer_norm_trains_with_eagers_losses(compiled):
    eager = nn.Sequential(nn.Linear(12, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 5))
    twin, x, labels = copy.deepcopy(eager), torch.randn(33, 12), torch.randint(5, (33,))

    def losses(model, wrap):
        loss_of = wrap(lambda: functional.cross_entropy(model(x), labels))
        optimiser, seen = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9), []
        for _ in range(20):
            optimiser.zero_grad()
            (loss := loss_of()).backward()
            optimiser.step()
            seen.append(loss.item())
        return seen

    expected = losses(eager, lambda function: function)
    assert expected[-1] < expected[0] / 4
    assert losses(twin, compiled) == pytest.approx(expected, abs=1e-5)
    assert_close(twin.state_dict(), eager.state_dict())


def test_the_options_choose_the_backend_and_the_pipeline(compiled, runs):
    seen = []

    class Watch(GraphPass):
        name = "watch"

        def run(self, graph, context):
            seen.append(graph)
            return graph

    pipeline = {"insert": [{"pass": Watch(), "after": "simplify"}]}
    x = torch.randn(3)
    assert_close(compiled(double, backend="reference", pipeline=pipeline)(x), x * 2)
    assert len(seen) == 1
    ((model, feeds),) = runs
    assert model.lower(feeds).plan is None  # only the reference has none


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strct": True}, "no option 'strct'"),
        ({"strict": "yes"}, "must be True or False"),
        ({"backend": "cpuu"}, "no backend named 'cpuu'"),
        ({"pipeline": "missing.yaml"}, "missing.yaml"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    error = cause(torch.compile(double, backend="treadle", options=options), torch.ones(2))
    assert isinstance(error, treadle.TreadleError)
    assert message in str(error)


def test_a_mode_is_refused():
    function = torch.compile(double, backend="treadle", mode="max-autotune")
    assert "no mode 'max-autotune'" in str(cause(function, torch.ones(2)))


def test_threads_follow_torch_unless_they_are_chosen(compiled, runs, monkeypatch):
    def threads(count, **options):
        monkeypatch.setattr(torch, "get_num_threads", lambda: count)
        compiled(double, **QUICK, **options)(torch.ones(2))
        return runs[-1][0]._compiler.threads

    assert [threads(3), threads(5), threads(5, threads=2)] == [3, 5, 2]
    torch.compiler.reset()
    monkeypatch.setenv("TREADLE_THREADS", "4")
    assert threads(3) == 4


@torch.no_grad()
def test_products_convolutions_and_attention_stay_whole(compiled, runs):
    def block(x, kernel, weight):
        pixels = functional.conv2d(x, kernel).flatten(2).mT
        heads = functional.linear(pixels, weight).unflatten(-1, (2, 8)).transpose(1, 2)
        return functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    arguments = torch.randn(2, 3, 7, 7), torch.randn(4, 3, 3, 3) / 4, torch.randn(16, 4) / 2
    assert_close(compiled(block)(*arguments), block(*arguments))
    (run,) = runs
    whole = [name for name in op_names(*run) if name in ("convolution", "matmul", "attention")]
    assert whole == ["convolution", "matmul", "attention"]


def test_one_program_serves_all_sizes(compiled, compiles):
    def function(x, weight, n):
        rows = torch.cat([x, x[1:] * n]) @ weight
        return rows.softmax(0) / x.shape[0] + torch.arange(rows.shape[0])[:, None]

    dynamic, weight = compiled(function, dynamic=True), torch.randn(4, 3)
    for rows, n in ((5, 2), (37, 3), (6, 7)):
        x = torch.randn(rows, 4)
        assert_close(dynamic(x, weight, n), function(x, weight, n))
    assert compiles() == 1


def test_numbers_may_change_between_calls(compiled):
    def function(x, scale, shift):
        return x * scale + shift

    x, changing = torch.randn(4), compiled(function, **QUICK)
    for scale, shift in ((0.5, 1), (1.5, 4), (-2.25, -7), (3.5, 0)):
        assert_close(changing(x, scale, shift), function(x, scale, shift))


def test_gradients_have_dynamic_shapes(compiled):
    layer = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4))
    dynamic = compiled(layer, dynamic=True, **QUICK)
    for shape in ((5, 2, 3), (6, 7, 3)):
        x = torch.randn(shape, requires_grad=True)
        got, expected = (
            torch.autograd.grad(f(x).sin().mean(), [x, *layer.parameters()])
            for f in (dynamic, layer)
        )
        assert_close(got, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_come_and_go_with_any_strides(compiled, dynamic):
    def function(tensors):
        return [x + 1 for x in tensors]

    x, large = torch.randn(2, 3, 4, 5), torch.randn(300, 200)
    tensors = [x.permute(2, 0, 3, 1), x.to(memory_format=torch.channels_last), x[:, 1:, ::2]]
    tensors += [x[0, 0, :1].expand(3, 5), x[:1, :1].mT, x[:0], x[1, 2, 3, 4], large[1:, ::2].T]
    tensors = [tensor.detach() for tensor in tensors]
    for got, expected in zip(compiled(function, dynamic)(tensors), function(tensors), strict=True):
        assert_close(got, expected)
        long = [axis for axis in range(got.ndim) if got.numel() and got.shape[axis] > 1]
        assert [got.stride(axis) for axis in long] == [expected.stride(axis) for axis in long]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_may_be_written_to_while_it_has_a_gradient(compiled, dynamic):
    x = torch.randn(3, 4).T.requires_grad_()
    compiled(double, dynamic, **QUICK)(x).mul_(3).sum().backward()
    assert_close(x.grad, torch.full_like(x, 6))


def test_results_alias_just_what_they_do_in_eager_mode(compiled):
    def function(x):
        y = x + 1
        return x.T, x.clone(), y, y[0], x + 1

    x = torch.zeros(2, 3)
    aliasing = compiled(function)
    view, clone, y, row, same = aliasing(x)
    x += 5
    y += 1
    aliasing(x)
    assert [t.unique().tolist() for t in (view, clone, y, row, same)] == [[5], [0], [2], [2], [1]]
    assert x.resize_(100).numel() == 100


def test_writes_to_arguments_and_buffers_reach_the_caller(compiled):
    def step(norm, x, cache, place):
        cache[place] = norm(x).sum(0)
        x[1:] += x[:-1].clone()
        return cache * 2

    mine = nn.BatchNorm1d(3), torch.randn(5, 3), torch.zeros(4, 3), torch.tensor([2])
    theirs, writing = copy.deepcopy(mine), compiled(step, **QUICK)
    with torch.no_grad():
        for _ in range(3):
            assert_close(writing(*mine), step(*theirs))
    assert_close(mine[1:], theirs[1:])
    assert_close(mine[0].state_dict(), theirs[0].state_dict())
    assert mine[0].num_batches_tracked == 3


def test_arguments_that_overlap_may_be_written_to(compiled):
    def function(p, q):
        p *= 3
        return p + q

    z = torch.ones(3)
    assert compiled(function, **QUICK)(z[:2], z[1:]).tolist() == [6, 4]
    assert z.tolist() == [3, 3, 1]


@torch.no_grad()
def test_weights_may_change_in_any_way_between_calls(compiled):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 20)).eval()
    changing, x, last = compiled(model), torch.randn(2, 3, 8), model[2]
    for change in (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[1].running_var.add_(1),
        lambda: last.weight.detach().numpy().fill(0.25),  # torch cannot see this one
        lambda: setattr(last.weight, "data", torch.randn(20, 6)),
        lambda: setattr(last, "bias", nn.Parameter(torch.randn(20))),
    ):
        change()
        assert_close(changing(x), model(x))


def test_as_strided_sees_the_storage_around_a_tensor(compiled):
    def function(x):
        x[1:] += 1
        return x.as_strided((2, 2), (1, 2), 3) * 2

    mine, theirs = (torch.arange(20.0).view(4, 5)[1:] for _ in range(2))
    with pytest.warns(UserWarning, match="as_strided sees how"):
        assert_close(compiled(function, strict=False, **QUICK)(mine), function(theirs))


def test_a_call_keeps_no_argument_alive(compiled):
    doubling, x = compiled(double, **QUICK), torch.ones(3, dtype=torch.bfloat16)
    doubling(x.clone())
    storage = StorageWeakRef(x.untyped_storage())
    assert_close(doubling(x), x + x)
    del x
    assert storage.expired()


def with_rare_ops(x):
    slopes = torch.igamma(x.exp(), x.abs()).abs()
    return torch.special.airy_ai(torch.special.airy_ai(slopes + 1) + 3).sum()


def test_an_op_with_an_effect_is_named_and_not_its_wrapper(compiled):
    def check_that_it_is_invertible(x):
        torch.linalg.inv(x)
        return x + 1

    error = cause(compiled(check_that_it_is_invertible, **QUICK), torch.eye(2))
    assert "aten._linalg_check_errors" in str(error)


def test_missing_ops_run_in_torch_with_one_warning(compiled, runs):
    x, mixed = torch.randn(3, 8), compiled(with_rare_ops, strict=False, **QUICK)
    with pytest.warns(UserWarning, match=r"aten\.igamma.*aten\.special_airy_ai") as caught:
        got = [mixed(x), mixed(x)]
    assert len(caught) == 1
    assert_close(got, [with_rare_ops(x)] * 2)
    assert len(runs) == 2 * 4


def test_strict_makes_missing_ops_an_error(compiled):
    error = cause(compiled(with_rare_ops), torch.randn(3, 8))
    assert isinstance(error, treadle.UnsupportedError)
    assert "aten.special_airy_ai" in str(error)


def test_a_number_from_the_data_passes_through_torch(compiled):
    def function(x):
        return (x[x > 0] * 2).sum() + x.max().item() + x.min().long().item()

    mixed = compiled(function, **QUICK)
    for x in (torch.randn(9), torch.randn(9) * 9, -torch.ones(9)):
        assert_close(mixed(x), function(x))


def test_random_numbers_come_from_torchs_generator(compiled):
    def function(x):
        permuted = functional.dropout(x.view(2, 3, 5).permute(2, 0, 1))
        return permuted, functional.dropout(x + torch.rand_like(x), 0.25) * torch.randn(5)

    x, results = torch.randn(6, 5), []
    for run in (function, compiled(function, **QUICK)):
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    assert_close(*results)


def test_a_checkpoint_draws_the_same_numbers_again(compiled):
    def function(x):
        return checkpoint(lambda x: functional.dropout(x.exp()), x, use_reentrant=False)

    x = torch.randn(40, requires_grad=True)
    (y := compiled(function, **QUICK)(x)).sum().backward()
    assert 0 < y.count_nonzero() < 40
    assert_close(x.grad, y)


def test_a_part_needs_no_inputs(compiled):
    assert compiled(lambda: torch.arange(4) * 2, **QUICK)().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("stray", [4, -1])
def test_an_index_out_of_range_is_an_index_error(compiled, stray):
    lookup, table = compiled(functional.embedding), torch.randn(4, 3)
    with pytest.raises(IndexError, match="out of range for an axis of length 4"):
        lookup(torch.tensor([1, stray]), table)
    assert_close(lookup(torch.tensor([1, 3]), table), table[[1, 3]])


def test_the_manuals_converter_adds_an_op(compiled, site):
    manual = Path(__file__).parents[2] / "docs" / "torch.md"
    example = manual.read_text().rpartition("```python")[2].partition("```")[0]
    site("integer_product", example)
    a, b = torch.randint(-128, 128, (2, 5, 5), dtype=torch.int8)
    assert_close(compiled(lambda a, b: torch._int_mm(a, b), **QUICK)(a, b), a.int() @ b.int())
