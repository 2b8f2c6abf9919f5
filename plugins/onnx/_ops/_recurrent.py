"""ONNX's RNN, GRU and LSTM, as loops over time. The input's share of all steps is one product."""

import functools
from collections.abc import Callable, Sequence

import attrs

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Index, Op, Value, specialise
from treadle.ops import add, elementwise, less, multiply, subtract, where
from treadle.plugins.onnx._node import OnnxNode
from treadle.plugins.onnx._ops._activations import ACTIVATIONS, Activation
from treadle.plugins.onnx._ops._formulas import Converters, choice
from treadle.plugins.onnx._ops._positions import checked_lengths

_ACTIVATIONS = {
    **{name.lower(): activation for name, activation in ACTIVATIONS.items()},
    "tanh": Activation(functools.partial(elementwise, Op.TANH)),
    "affine": Activation(lambda x, a, b: add(multiply(x, a), b), {"alpha": 1, "beta": 0}),
    "scaledtanh": Activation(
        lambda x, a, b: multiply(elementwise(Op.TANH, multiply(x, b)), a), {"alpha": 1, "beta": 1}
    ),
}

Function = Callable[[Value], Value]


@attrs.frozen
class _Layer:
    """One direction. Weights and biases have the gates side by side in their last axis."""

    width: int
    weights: Value
    bias: Value | None
    peepholes: Value | None
    functions: Sequence[Function]
    limit: float | None
    variant: bool
    """A GRU's `linear_before_reset`, or an LSTM's `input_forget`."""

    def gates(self, joined: Value, first: int, count: int = 1) -> Value:
        return ops.slice_axis(joined, -1, first * self.width, (first + count) * self.width)

    def recur(self, hidden: Value, first: int, count: int) -> Value:
        result = ops.matmul(hidden, self.gates(self.weights, first, count))
        return add(result, self.gates(self.bias, first, count)) if self.bias else result

    def activate(self, which: int, x: Value) -> Value:
        return self.functions[which](
            x if self.limit is None else ops.clip(x, -self.limit, self.limit)
        )

    def rnn(self, x: Value, hidden: Value) -> list[Value]:
        return [self.activate(0, add(x, self.recur(hidden, 0, 1)))]

    def gru(self, x: Value, hidden: Value) -> list[Value]:
        # If the reset gate applies after the product, one product serves all three gates.
        shares = self.recur(hidden, 0, 3 if self.variant else 2)
        keep, reset = (
            self.activate(0, add(self.gates(x, gate), self.gates(shares, gate))) for gate in (0, 1)
        )
        if self.variant:
            past = multiply(reset, self.gates(shares, 2))
        else:
            past = self.recur(multiply(reset, hidden), 2, 1)
        fresh = self.activate(1, add(self.gates(x, 2), past))
        return [add(multiply(subtract(1, keep), fresh), multiply(keep, hidden))]

    def lstm(self, x: Value, hidden: Value, cell: Value) -> list[Value]:
        sums = add(x, self.recur(hidden, 0, 4))

        def gate(number: int, seen: Value) -> Value:
            total = self.gates(sums, number)
            if self.peepholes:
                total = add(total, multiply(self.gates(self.peepholes, number), seen))
            return self.activate(0, total)

        enter = gate(0, cell)
        keep = subtract(1, enter) if self.variant else gate(2, cell)
        cell = add(multiply(keep, cell), multiply(enter, self.activate(1, self.gates(sums, 3))))
        return [multiply(gate(1, cell), self.functions[2](cell)), cell]


@attrs.frozen
class _Kind:
    step: Callable[..., list[Value]]
    gates: int
    states: int
    activations: Sequence[str]
    variant: str = ""


def _functions(node: OnnxNode, defaults: Sequence[str]) -> list[Function]:
    """Each activation that has an alpha or a beta takes the next of those that are given."""
    names = [name.decode() for name in node.attribute("activations", [])] or defaults
    if len(names) < len(defaults):
        raise ModelError(f"it needs {len(defaults)} activations, not {len(names)}")
    given = {key: iter(node.attribute(f"activation_{key}", [])) for key in ("alpha", "beta")}

    def bound(name: str) -> Function:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        formula, parameters = _ACTIVATIONS[name.lower()]
        values = [next(given.get(key, iter(())), default) for key, default in parameters.items()]
        return lambda x: formula(x, *values)

    return list(map(bound, names))


def _run(
    step: Callable[..., list[Value]],
    inputs: Value,
    state: list[Value],
    lengths: Value | None,
    backward: bool,
) -> list[Value]:
    """Every hidden state, then the last states. Past its end a sequence rests, and gives zeros."""
    count, ends = inputs.shape[0], lengths and ops.expand_dims(lengths, [1])

    def trip(number: Index, *old: Value) -> list[Value]:
        time = count - 1 - number if backward else number
        new = step(ops.view(inputs, inputs.shape[1:], lambda axes: (time, *axes)), *old)
        if ends is None:
            return [*new, new[0]]
        running = less(ops.size_value(time), ends)
        kept = [where(running, *pair) for pair in zip(new, old, strict=True)]
        return [*kept, where(running, new[0], 0)]

    *last, every = ops.loop(trip, state, trips=count)
    if ends is not None:  # as in ONNX Runtime, an empty sequence loses its initial state
        last = [where(less(0, ends), value, 0) for value in last]
    return [ops.flip(every, [0]) if backward else every, *last]


def _recurrent(kind: _Kind, node: OnnxNode) -> list[Value]:
    direction = choice(node, "direction", "forward", "reverse", "bidirectional")
    sides = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions, each = _functions(node, [*kind.activations] * len(sides)), len(kind.activations)
    width = node.attribute("hidden_size", specialise(node[2].shape[-1]))
    batch_first, limit = node.attribute("layout", 0), node.attribute("clip", None)
    variant, joined = bool(node.attribute(kind.variant, 0)), kind.gates * width
    if len(node[0].shape) != 3 or [*map(specialise, node[2].shape)] != [len(sides), joined, width]:
        raise InputError(f"X must have rank 3, and R the shape {(len(sides), joined, width)}")

    def time_first(value: Value) -> Value:
        return ops.transpose(value, [1, 0, 2]) if batch_first else value

    source, biases, peepholes = ops.widen(time_first(node[0])), node.optional(3), node.optional(7)
    count, batch, _ = source.shape
    subject = "a sequence length of a recurrent layer"
    lengths = node.optional(4) and ops.broadcast_to(
        checked_lengths(node[4], count, subject), [batch]
    )

    def run(side: int, backward: bool) -> list[Value]:
        def own(value: Value) -> Value:
            return ops.widen(ops.take_one(value, 0, side))

        inputs = ops.matmul(source, ops.swap_axes(own(node[1])))
        if biases:
            inputs = add(inputs, ops.slice_axis(own(biases), 0, 0, joined))
        layer = _Layer(
            width,
            ops.swap_axes(own(node[2])),
            biases and ops.slice_axis(own(biases), 0, joined, None),
            peepholes and own(peepholes),
            functions[side * each :],
            limit,
            variant,
        )
        zero = ops.constant(0, source.dtype)
        state = [
            ops.broadcast_to(own(time_first(given)) if given else zero, [batch, width])
            for given in map(node.optional, range(5, 5 + kind.states))
        ]
        return _run(functools.partial(kind.step, layer), inputs, state, lengths, backward)

    every, *last = zip(*(run(*side) for side in enumerate(sides)), strict=True)
    sequence = ops.stack(every, 1)
    results = [ops.transpose(sequence, [2, 0, 1, 3]) if batch_first else sequence]
    results += [time_first(ops.stack(states, 0)) for states in last]
    return [ops.cast(result, node[0].dtype) for result in results]


_KINDS = {
    "RNN": _Kind(_Layer.rnn, 1, 1, ["Tanh"]),
    "GRU": _Kind(_Layer.gru, 3, 1, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": _Kind(_Layer.lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
}
CONVERTERS: Converters = {
    name: functools.partial(_recurrent, kind) for name, kind in _KINDS.items()
}
