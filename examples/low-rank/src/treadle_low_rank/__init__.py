"""Turn `x @ w` into `(x @ left) @ right` where the singular values of `w` show a low rank."""

import attrs
import numpy as np

from treadle import ops
from treadle.ir import Array, DType, Graph, HostCall, Node, TensorType, Value
from treadle.pipeline import Context, GraphPass, hook

TREADLE_API = 1


@attrs.frozen
class Factorise(HostCall):
    """The two factors whose product is the nearest matrix of that rank.

    On a weight it runs once, when the model is prepared, and its results are weights too.
    """

    name = "factorise"

    matrix: Value
    rank: int

    def infer(self) -> tuple[TensorType, ...]:
        (rows, columns), dtype = self.matrix.shape, self.matrix.dtype
        return TensorType(dtype, (rows, self.rank)), TensorType(dtype, (self.rank, columns))

    def compute(self, matrix: Array) -> tuple[Array, Array]:
        left, singular, right = np.linalg.svd(matrix, full_matrices=False)
        return left[:, : self.rank] * singular[: self.rank], right[: self.rank]


@attrs.frozen
class LowRank(GraphPass):
    """Factor the weight of a matrix product, if the two thin products are less work."""

    name = "low-rank"
    before = ("treadle/fuse",)
    approximate = True

    tolerance: float = attrs.field(default=1e-3, validator=attrs.validators.ge(0))
    """Singular values of at most this fraction of the largest are dropped."""

    def run(self, graph: Graph, context: Context) -> Graph:
        factors: dict[Value, tuple[Value, ...] | None] = {}  # products may share a weight

        def rewrite(node: Node) -> Value | None:
            if not isinstance(node, ops.MatMul):
                return None
            if node.right not in factors:
                factors[node.right] = self._factors(node.right, context)
            if (found := factors[node.right]) is None:
                return None
            return ops.matmul(ops.matmul(node.left, found[0]), found[1])

        return graph.rewrite(rewrite)

    def _factors(self, weight: Value, context: Context) -> tuple[Value, ...] | None:
        if len(weight.shape) != 2 or weight.dtype not in (DType.FLOAT32, DType.FLOAT64):
            return None
        matrix = context.values(weight)
        if matrix is None or not matrix.size or not np.isfinite(matrix).all():
            return None
        singular = np.linalg.svd(matrix, compute_uv=False)
        rank = max(1, int((singular > self.tolerance * singular[0]).sum()))
        if rank * sum(matrix.shape) >= matrix.size:
            return None
        context.note(f"a weight of type {weight.type} has rank {rank}")
        return Factorise(weight, rank).outputs


@hook
def treadle_passes() -> list[type[GraphPass]]:
    return [LowRank]


@hook
def treadle_ops() -> list[type[HostCall]]:
    return [Factorise]
