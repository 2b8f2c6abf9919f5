"""Recurrent layers are loops in inference, and match eager torch in training too."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from treadle.ir import Loop, nested_nodes

QUICK = {"backend": "reference"}


@pytest.fixture(autouse=True)
def _allowed():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def loops_in(runs):
    model, feeds = runs[-1]
    return sum(isinstance(node, Loop) for node in nested_nodes(model.lower(feeds).graph))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
        (nn.RNN, {"bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"num_layers": 2, "batch_first": True}),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}),
    ],
)
@torch.no_grad()
def test_one_program_runs_a_layer_at_any_length(compiled, runs, kind, options):
    layer = kind(3, 6, **options)
    looping = compiled(lambda x, state: layer(x, state), dynamic=True, **QUICK)
    for length in (5, 40):
        x = torch.randn((4, length, 3) if layer.batch_first else (length, 4, 3))
        state = layer(x)[1]
        got, expected = looping(x, state), layer(x, state)
        assert_close(got, expected)
        assert [y.stride() for y in tree_leaves(got)] == [y.stride() for y in tree_leaves(expected)]
    assert runs[0][0] is runs[1][0]
    assert loops_in(runs) == layer.num_layers * (1 + layer.bidirectional)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_an_exported_lstm_is_a_loop(compiled, runs):
    layer, x = nn.LSTM(3, 20, bidirectional=True), torch.randn(30, 2, 3)
    assert_close(compiled(torch.export.export(layer, (x,)).module())(x), layer(x))
    assert loops_in(runs) == 2


@torch.no_grad()
def test_onednns_layer_is_a_loop(compiled, runs):
    def function(x, weights, state):
        options = True, [], 2, 4, 1, True, False, False, False
        return torch.ops.aten.mkldnn_rnn_layer(x, *weights, *state, *options)[:3]

    weights = [weight.detach() for weight in nn.LSTM(3, 4).parameters()]
    arguments = torch.randn(9, 2, 3), weights, [torch.randn(1, 2, 4) for _ in range(2)]
    assert_close(compiled(function, **QUICK)(*arguments), function(*arguments))
    assert loops_in(runs) == 1


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_training_has_eagers_dropout_and_gradients(compiled, kind):
    layer, x, results = kind(3, 4, num_layers=2, dropout=0.5), torch.randn(2, 2, 3), []
    for run in (layer, compiled(lambda x: layer(x), **QUICK)):
        torch.manual_seed(1)
        y = run(x)[0]
        results.append([y, torch.autograd.grad(y.sum(), [*layer.parameters()])])
    assert_close(*results)


@torch.no_grad()
def test_cells_and_other_backends_get_torchs_own_steps(compiled):
    cells, x = [nn.RNNCell(3, 4), nn.GRUCell(3, 4), nn.LSTMCell(3, 4)], torch.randn(2, 3)
    assert_close(compiled(lambda x: [c(x) for c in cells], **QUICK)(x), [c(x) for c in cells])
    layer, seen = nn.GRU(3, 4), []

    def watch(module, _):
        seen.append(module.code)
        return make_boxed_func(module)

    torch.compile(lambda x: layer(x), backend=aot_autograd(fw_compiler=watch))(x)
    assert "tanh" in seen[0]
