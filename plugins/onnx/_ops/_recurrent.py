"""ONNX's RNN, GRU and LSTM, as loops over time. The input's share of all steps is one product."""

import functools
from collections.abc import Callable, Sequence

import attrs

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Op, Value, specialise
from treadle.ops import add, elementwise, less, multiply, where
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
class _Kind:
    gates: str
    states: int
    activations: Sequence[str]
    variant: str = ""
    """The attribute that chooses the other form of its step."""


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


def _step(
    kind: _Kind,
    variant: bool,
    limit: float | None,
    cell: ops.Cell,
    functions: Sequence[Function],
    peepholes: Value | None,
) -> Callable[..., list[Value]]:
    """`limit` bounds what goes into every activation but that of an LSTM's memory."""

    def clipped(function: Function) -> Function:
        return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))

    if kind is _KINDS["RNN"]:
        return attrs.evolve(cell, activate=clipped(functions[0])).plain
    cell = attrs.evolve(cell, activate_gate=clipped(functions[0]), activate=clipped(functions[1]))
    if kind is _KINDS["GRU"]:
        return functools.partial(cell.gru, resets_product=variant)
    return functools.partial(
        cell.lstm, activate_memory=functions[2], peepholes=peepholes, coupled=variant
    )


def _recurrent(kind: _Kind, node: OnnxNode) -> list[Value]:
    direction = choice(node, "direction", "forward", "reverse", "bidirectional")
    sides = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions, each = _functions(node, [*kind.activations] * len(sides)), len(kind.activations)
    width = node.attribute("hidden_size", specialise(node[2].shape[-1]))
    batch_first, joined = node.attribute("layout", 0), len(kind.gates) * width
    variant, limit = bool(node.attribute(kind.variant, 0)), node.attribute("clip", None)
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
        bias = biases and ops.slice_axis(own(biases), 0, joined, None)
        cell = ops.Cell(width, ops.swap_axes(own(node[2])), bias, kind.gates)
        step = _step(
            kind, variant, limit, cell, functions[side * each :], peepholes and own(peepholes)
        )
        zero = ops.constant(0, source.dtype)
        state = [
            ops.broadcast_to(own(time_first(given)) if given else zero, [batch, width])
            for given in map(node.optional, range(5, 5 + kind.states))
        ]
        every, *last = ops.recur(step, inputs, state, lengths=lengths, backward=backward)
        if lengths:  # as in ONNX Runtime, an empty sequence loses its initial state
            last = [where(less(0, ops.expand_dims(lengths, [1])), value, 0) for value in last]
        return [every, *last]

    every, *last = zip(*(run(*side) for side in enumerate(sides)), strict=True)
    sequence = ops.stack(every, 1)
    results = [ops.transpose(sequence, [2, 0, 1, 3]) if batch_first else sequence]
    results += [time_first(ops.stack(states, 0)) for states in last]
    return [ops.cast(result, node[0].dtype) for result in results]


_KINDS = {
    "RNN": _Kind("h", 1, ["Tanh"]),
    "GRU": _Kind("zrh", 1, ["Sigmoid", "Tanh"], "linear_before_reset"),
    "LSTM": _Kind("iofc", 2, ["Sigmoid", "Tanh", "Tanh"], "input_forget"),
}
CONVERTERS: Converters = {
    name: functools.partial(_recurrent, kind) for name, kind in _KINDS.items()
}
