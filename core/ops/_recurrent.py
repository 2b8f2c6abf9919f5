"""Recurrent layers as loops over time, whose programs do not depend on the length."""

import functools
from collections.abc import Callable, Sequence

import attrs

from treadle.ir import Index, Op, Value
from treadle.ops._arithmetic import add, less, multiply, subtract, where
from treadle.ops._control import loop
from treadle.ops._elementwise import elementwise, size_value
from treadle.ops._layers import sigmoid
from treadle.ops._products import matmul
from treadle.ops._views import expand_dims, flip, slice_axis, view

Activation = Callable[[Value], Value]

_tanh = functools.partial(elementwise, Op.TANH)


@attrs.frozen
class Cell:
    """The weights of a recurrent layer's hidden state, and one step of each kind of layer.

    A step takes the input's share of the gates, and the state. It gives the next state. The gates
    lie side by side along the last axis, each `width` long, in the order of the letters in `gates`.
    """

    width: int
    weights: Value
    bias: Value | None
    gates: str
    """`h` for a plain layer; `zrh` or `rzh` for a GRU; `i`, `o`, `f` and `c` for an LSTM."""
    activate_gate: Activation = sigmoid
    activate: Activation = _tanh
    """For the new contents."""

    def _part(self, joined: Value, gates: str) -> Value:
        first = self.gates.index(gates) * self.width
        return slice_axis(joined, -1, first, first + len(gates) * self.width)

    def _share(self, hidden: Value, gates: str) -> Value:
        result = matmul(hidden, self._part(self.weights, gates))
        return add(result, self._part(self.bias, gates)) if self.bias else result

    def plain(self, x: Value, hidden: Value) -> list[Value]:
        """A step of an Elman layer."""
        return [self.activate(add(x, self._share(hidden, "h")))]

    def gru(self, x: Value, hidden: Value, *, resets_product: bool = True) -> list[Value]:
        """A step of a GRU. Its reset gate scales the hidden state's product, or else that state."""
        shares = self._share(hidden, self.gates if resets_product else self.gates[:2])
        keep, reset = (
            self.activate_gate(add(self._part(x, gate), self._part(shares, gate))) for gate in "zr"
        )
        if resets_product:
            past = multiply(reset, self._part(shares, "h"))
        else:
            past = self._share(multiply(reset, hidden), "h")
        fresh = self.activate(add(self._part(x, "h"), past))
        return [add(multiply(subtract(1, keep), fresh), multiply(keep, hidden))]

    def lstm(
        self,
        x: Value,
        hidden: Value,
        memory: Value,
        *,
        activate_memory: Activation = _tanh,
        peepholes: Value | None = None,
        coupled: bool = False,
        projection: Value | None = None,
    ) -> list[Value]:
        """A step of an LSTM. If its gates are `coupled`, it forgets as much as it lets in."""
        sums = add(x, self._share(hidden, self.gates))

        def gate(name: str, seen: Value) -> Value:
            total = self._part(sums, name)
            if peepholes:
                total = add(total, multiply(self._part(peepholes, name), seen))
            return self.activate_gate(total)

        enter = gate("i", memory)
        keep = subtract(1, enter) if coupled else gate("f", memory)
        memory = add(multiply(keep, memory), multiply(enter, self.activate(self._part(sums, "c"))))
        hidden = multiply(gate("o", memory), activate_memory(memory))
        return [matmul(hidden, projection) if projection else hidden, memory]


def recur(
    step: Callable[..., Sequence[Value]],
    inputs: Value,
    state: Sequence[Value],
    *,
    lengths: Value | None = None,
    backward: bool = False,
) -> list[Value]:
    """Run `step(row, *state)` along the first axis. Gives all hidden states, then the last state.

    `lengths` has one for each sequence of the batch. Past its end it rests, and gives zeros.
    """
    count, ends = inputs.shape[0], lengths and expand_dims(lengths, [1])

    def trip(number: Index, *old: Value) -> list[Value]:
        time = count - 1 - number if backward else number
        new = step(view(inputs, inputs.shape[1:], lambda axes: (time, *axes)), *old)
        if ends is None:
            return [*new, new[0]]
        running = less(size_value(time), ends)
        kept = [where(running, *pair) for pair in zip(new, old, strict=True)]
        return [*kept, where(running, new[0], 0)]

    *last, every = loop(trip, state, trips=count)
    return [flip(every, [0]) if backward else every, *last]
