"""A random graph while it grows. It takes only steps whose results rounding cannot upset.

Each value is computed twice: plainly, and with noise on the operands of every op that rounds.
No amount of noise shows reliably that a comparison is close to flipping, so ops that jump take
only `exact` values, which have the same bits however they are compiled.
"""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from treadle import ops
from treadle.ir import (
    Array,
    Constant,
    DType,
    Gather,
    Graph,
    Index,
    Input,
    Map,
    Node,
    Op,
    Size,
    TensorType,
    Value,
    View,
    evaluate_index,
    without_complex,
)
from treadle.pipeline._compare import TOLERANCE, difference
from treadle.testing._host_call import Negate
from treadle.testing._sample import Sample

_NOISE = 4e-7  # about four roundings of a float32
_MARGIN = 8  # times by which the noise must stay within the tolerance
_MOST_ELEMENTS, _LARGEST = 12_000, 200
_MOST_CHECKS = 3
_CLEAR_OF_ZERO = 1e-3  # so that no rounding makes a check fail
_EXTENTS = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 70)
_NEVER_ROUND = (Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.SELECT, Op.CAST, Op.FLOOR, Op.RINT)


class Draft:
    """In every third draft all extents are equal, so that a wrong axis changes no type.

    Every fourth has checks, every fifth a host call, and every seventh a complex output.
    """

    def __init__(self, seed: int) -> None:
        self.random = random.Random(f"graph {seed}")
        self._data = np.random.default_rng(self.random.getrandbits(64))
        self.is_square = seed % 3 == 0
        self._extents = (self.random.choice((3, 4, 5)),) if self.is_square else _EXTENTS
        self._has_checks = seed % 4 == 3
        self._has_host_call = seed % 5 == 2
        self._has_complex = seed % 7 == 1
        self.sizes = {Size(): self.random.choice(self._extents)} if self.chance(0.3) else {}
        self.exact: set[Value] = set()
        self._plain: dict[Value, Array] = {}
        self._noisy: dict[Value, Array] = {}

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def extent(self, most: int = max(_EXTENTS)) -> int:
        return self.random.choice([e for e in self._extents if e <= most] or self._extents)

    def count(self, shape: Sequence[Index]) -> int:
        return int(evaluate_index(math.prod(shape), self.sizes))

    def input(
        self, shape: Sequence[Index], dtype: DType, *, fixed: bool = False, scale: float = 1
    ) -> Value:
        """A new input. Floats are normal times `scale`, and integers lie in `[-scale, scale)`."""
        fixed = fixed and all(isinstance(extent, int) for extent in shape)
        value = Input(TensorType(dtype, tuple(shape)), fixed, f"x{len(self._plain)}").output()
        extents = [self.count([extent]) for extent in shape]
        if dtype.kind == "f":
            array = np.asarray(self._data.standard_normal(extents) * scale)
        else:
            array = np.asarray(self._data.integers(-int(scale), int(scale), extents))
        self._plain[value] = self._noisy[value] = array.astype(dtype.numpy)
        self.exact.add(value)
        return value

    def takes(self, results: Sequence[Value]) -> bool:
        """Whether these are small, tame and well conditioned."""
        nodes = Graph(tuple(self._plain), tuple(results)).nodes
        values = [value for node in nodes for value in (*node.inputs, *node.outputs)]
        if not nodes or not all(0 < self.count(v.shape) <= _MOST_ELEMENTS for v in values):
            return False
        for node in nodes:
            self._evaluate(node)
        plain, noisy = ([arrays[v] for v in results] for arrays in (self._plain, self._noisy))
        floats = [a for a, v in zip(plain, results, strict=True) if v.dtype.kind == "f"]
        tame = all(1 / _LARGEST < np.abs(a.astype(np.float64)).max() < _LARGEST for a in floats)
        return tame and not difference(plain, noisy, TOLERANCE / _MARGIN)

    def _evaluate(self, node: Node) -> None:
        rounds = not (
            isinstance(node, View | Gather | Constant | ops.Concat)
            or (isinstance(node, Map) and node.op in _NEVER_ROUND)
            or node.types[0].dtype.kind != "f"
        )
        if not rounds and self.exact.issuperset(node.inputs):
            self.exact.update(node.outputs)
        plain = [self._plain[value] for value in node.inputs]
        noisy = [self._shaken(v) if rounds else self._noisy[v] for v in node.inputs]
        for arrays, operands in ((self._plain, plain), (self._noisy, noisy)):
            results = map(np.asarray, node.evaluate(operands, self.sizes))
            arrays.update(zip(node.outputs, results, strict=True))

    def _shaken(self, value: Value) -> Array:
        array = self._noisy[value]
        if value.dtype.kind != "f":
            return array
        noise = self._data.choice([-_NOISE, _NOISE], array.shape)
        return np.asarray(array.astype(np.float64) * (1 + noise)).astype(array.dtype)

    def finish(self, outputs: Sequence[Value]) -> Sample:
        given = tuple(value for value in self._plain if isinstance(value.node, Input))
        read = {value for node in Graph(given, tuple(outputs)).nodes for value in node.inputs}
        inputs = tuple(value for value in given if value in read or value in outputs)
        graph = Graph(inputs, tuple(outputs), tuple(self.sizes))
        if self._has_checks:
            graph = self._checked(graph)
        if self._has_host_call:
            graph = self._with_host_call(graph)
        if self._has_complex:
            graph = _with_complex_output(graph)
        return Sample(graph, [self._plain[value] for value in inputs], (*self.sizes.values(),))

    def _checked(self, graph: Graph) -> Graph:
        """With checks that the data passes, and the zeros of padding or a masked lane would not."""
        candidates = [
            node
            for node in graph.nodes
            if len(node.types) == 1
            and np.abs(self._plain[node.output()].astype(np.float64)).min() > _CLEAR_OF_ZERO
        ]
        chosen = self.random.sample(candidates, min(len(candidates), _MOST_CHECKS))

        def check(value: Value) -> Value:
            nonzero = ops.elementwise(Op.NE, value, 0)
            return ops.check(value, nonzero, "a value of a random graph is zero")

        return _wrapped(graph, chosen, check)

    def _with_host_call(self, graph: Graph) -> Graph:
        """One value is negated on the host and then again by a kernel, which changes no bit."""
        candidates = [
            node
            for node in graph.nodes
            if [type_.dtype for type_ in node.types] in ([DType.FLOAT32], [DType.FLOAT64])
        ]
        chosen = [self.random.choice(candidates)] if candidates else []
        return _wrapped(graph, chosen, lambda x: ops.elementwise(Op.NEG, Negate(x).output()))


def _with_complex_output(graph: Graph) -> Graph:
    """One more output, which is complex. It has the form in which passes get one."""
    floats = [y for y in graph.outputs if y.dtype in (DType.FLOAT32, DType.FLOAT64)]
    turned = [ops.elementwise(Op.MUL, ops.complex(y, y), 0.6 + 0.8j) for y in floats[:1]]
    return without_complex(Graph(graph.inputs, (*graph.outputs, *turned), graph.sizes))


def _wrapped(graph: Graph, chosen: list[Node], wrap: Callable[[Value], Value]) -> Graph:
    """The graph in which `wrap` is applied to the result of each chosen node."""
    originals = iter(graph.nodes)  # `rewrite` gives copies of them, in this order
    return graph.rewrite(lambda node: wrap(node.output()) if next(originals) in chosen else None)
