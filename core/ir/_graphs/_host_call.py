"""The base class of ops that run on the host, between a program's kernels."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import attrs
import numpy as np

from treadle._errors import IRError
from treadle.ir._graphs._graph import Node, Value
from treadle.ir._graphs._primitives import Fused, Opaque
from treadle.ir._indices._addressing import evaluate_index
from treadle.ir._indices._index import Size
from treadle.ir._types import Array


@attrs.frozen
class HostCall(Opaque):
    """An op that Python computes on host arrays. Override `infer` and `compute`.

    It is never fused or folded. If it depends on weights and on no argument or size, it runs once,
    when the weights are prepared. Otherwise it runs in every call.
    """

    _is_foldable: ClassVar[bool] = False
    _may_keep_arrays: ClassVar[bool] = True  # so that each call must look whether it has

    def compute(self, *operands: Array) -> Any:
        """The result, or a tuple of them, of exactly the types that `infer` gives.

        The operands are contiguous and read-only. Several threads may call this at once.
        """
        raise NotImplementedError(f"{type(self).__name__} must override compute or compute_into")

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        """Fill every element of `results`. Override it to save the copy of `compute`'s arrays."""
        returned = self.compute(*operands)
        if not isinstance(returned, tuple):
            returned = (returned,)
        if len(returned) != len(results):
            raise IRError(
                f"the host call {self.title} declares {len(results)} results, but returned"
                f" {len(returned)}. Return several results as a tuple."
            )
        for position, result in enumerate(results):
            array = np.asarray(returned[position])
            if array.dtype != result.dtype or array.shape != result.shape:
                raise IRError(
                    f"the host call {self.title} declares result {position} as"
                    f" {result.dtype}{result.shape}, but returned {array.dtype}{array.shape}"
                )
            result[...] = array

    def compute_on_threads(
        self, results: Sequence[Array], operands: Sequence[Array], threads: int
    ) -> None:
        """What a program calls. Override it too if the op can keep up to `threads` threads busy."""
        self.compute_into(results, operands)

    @property
    def title(self) -> str:
        """What reports and errors call it: by default, its `name`."""
        return self.name

    @property
    def symbol(self) -> str | None:
        """The C function that an exported program calls in its place, or None if it has none."""
        return None

    def _with_operands(self, fields: dict[str, Any], inputs: tuple[Value, ...]) -> Self:
        """Operands of the same types give the same results, so a pass does not run `infer` again.

        That matters because `infer` may compare sizes with `<` or `==`, which only a trace answers.
        """
        if [value.type for value in inputs] != [value.type for value in self.inputs]:
            return attrs.evolve(self, **fields)
        node = copy.copy(self)
        for name, field in {**fields, "inputs": inputs, "_values": {}}.items():
            object.__setattr__(node, name, field)
        return node

    def _code(self) -> object:
        """The object that holds the code which it runs. No cache stores that code."""
        return type(self)

    def evaluate(self, operands: Sequence[Array], sizes: Mapping[Size, int]) -> Sequence[Array]:
        results = [
            np.empty([evaluate_index(extent, sizes) for extent in type_.shape], type_.dtype.numpy)
            for type_ in self.types
        ]
        views = [np.require(operand, requirements=["C", "A"]).view() for operand in operands]
        for view in views:
            view.flags.writeable = False
        self.compute_into([result.view() for result in results], views)
        return results


def holds_host_call(node: Node) -> bool:
    """Whether the node is a host call, or a fusion group that contains one."""
    if isinstance(node, Fused):
        return any(map(holds_host_call, node.body.nodes))
    return isinstance(node, HostCall)
