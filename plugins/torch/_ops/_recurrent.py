"""One layer of torch's RNN, GRU or LSTM, as a loop over time."""

import functools
from collections.abc import Callable, Sequence

import attrs

from treadle import ops
from treadle.ir import Op, Value, specialise
from treadle.plugins.torch._ops._formulas import Table
from treadle.plugins.torch._steps import Call

converts = Table()
_GATES = {"rnn_tanh": "h", "rnn_relu": "h", "gru": "rzh", "lstm": "ifco"}


def _step(kind: str, cell: ops.Cell, projection: Value | None) -> Callable[..., list[Value]]:
    if kind == "lstm":
        return functools.partial(cell.lstm, projection=projection)
    if kind == "rnn_relu":
        return attrs.evolve(cell, activate=lambda x: ops.elementwise(Op.MAX, x, 0)).plain
    return cell.gru if kind == "gru" else cell.plain


@converts("recurrent_layer", "treadle")
def _layer(
    call: Call,
    kind: str,
    x: Value,
    state: Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    bidirectional: bool,
) -> list[Value]:
    """Each direction has two matrices, then its two biases, and then its projection, if any."""
    sides, gates = range(2 if bidirectional else 1), _GATES[kind]
    each = len(weights) // len(sides)

    def run(side: int) -> list[Value]:
        own = [ops.widen(weight) for weight in weights[side * each : (side + 1) * each]]
        inputs = ops.matmul(ops.widen(x), ops.swap_axes(own[0]))
        if has_biases:
            inputs = ops.add(inputs, own[2])
        width = specialise(own[1].shape[0]) // len(gates)
        cell = ops.Cell(width, ops.swap_axes(own[1]), own[3] if has_biases else None, gates)
        step = _step(kind, cell, ops.swap_axes(own[-1]) if each % 2 else None)
        initial = [ops.widen(ops.take_one(value, 0, side)) for value in state]
        return ops.recur(step, inputs, initial, backward=side == 1)

    every, *last = zip(*map(run, sides), strict=True)
    return [ops.concatenate(every, 2), *(ops.stack(states, 0) for states in last)]
