"""Find what defines each op: a converter, a function of the model, or one of the standard's."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from treadle import UnsupportedError
from treadle.ir import Value
from treadle.ops import checked_positions
from treadle.pipeline import converters
from treadle.plugins.onnx._flow import FLOW_CONVERTERS
from treadle.plugins.onnx._reading._body import Body, Step
from treadle.plugins.onnx._reading._schemas import definition, fixed_definition, needs_types

# The standard defines these by a Gather, though their positions do not count from the end.
# For each, the input with the positions and the one whose rows they pick.
_FROM_ZERO = {"RotaryEmbedding": (3, 1), "GroupedMatMul": (2, 1)}

# How to export a model without an op that works on maps or strings.
_NO_STRINGS = "encode categories as numbers before the model"
_WAYS_OUT = {
    "ai.onnx.ml.ZipMap": 'export with options={"zipmap": False} in skl2onnx, or zipmap=False for'
    " LightGBM, which gives the probabilities as one array",
    "ai.onnx.ml.CategoryMapper": _NO_STRINGS,
    "ai.onnx.ml.DictVectorizer": _NO_STRINGS,
}


@attrs.frozen
class Library:
    """`functions` are the model's own, by op and overload. They come before all else."""

    converters: Mapping[str, Callable[..., Any]]
    functions: Mapping[tuple[str, str], Body]

    def __reduce__(self) -> Any:
        """Many converters are closures, so the receiver takes those that it has installed."""
        return _with_installed_converters, (self.functions,)

    def find(
        self, step: Step, attributes: Mapping[str, Any], operands: Sequence[Value | None]
    ) -> Body | Callable[..., Any]:
        if found := self.functions.get((step.op, step.overload)) or self.converters.get(step.op):
            return found
        body = definition(step, attributes, operands)
        self.require(body, "its definition")
        return body

    def arguments(self, step: Step, operands: Sequence[Value | None]) -> list[Value | None]:
        """What the body that defines a step is called with."""
        given = list(operands)
        if step.op in _FROM_ZERO and (step.op, step.overload) not in self.functions:
            at, rows = _FROM_ZERO[step.op]
            if at < len(given) and (positions := given[at]) and (table := given[rows]):
                given[at] = checked_positions(positions, table.shape[0], f"an index of {step.op}")
        return given

    def require(self, body: Body, subject: str) -> None:
        """Refuse, all at once and by name, the ops that nothing defines."""
        missing = collections.Counter(self._missing(body, (), set()))
        by_case, listed = {op.lower(): op for op in self.converters}, []
        for (op, caller), count in sorted(missing.items()):
            place = f" in {caller}" if caller else ""
            hint = f"; did you mean {by_case[op.lower()]!r}?" if op.lower() in by_case else ""
            hint = f"; {_WAYS_OUT[op]}" if op in _WAYS_OUT else hint
            nodes = "1 node" if count == 1 else f"{count} nodes"
            listed.append(f"{op} ({nodes}{place}{hint})")
        if listed:
            raise UnsupportedError(
                f"{subject} uses ops that Treadle does not support: {', '.join(listed)}"
            )

    def _missing(
        self, body: Body, callers: tuple[tuple[str, Body], ...], seen: set[Body]
    ) -> Iterator[tuple[str, str]]:
        for step in body.walk():
            inner = self.functions.get((step.op, step.overload))
            if inner is None:
                if step.op == "Constant" or step.op in self.converters:
                    continue
                if needs_types(step):
                    continue  # checked when the types are known
                inner = fixed_definition(step.op, step.opset)
            if inner is None:
                yield step.op, callers[-1][0] if callers else ""
            elif inner not in seen:
                seen.add(inner)
                yield from self._missing(inner, (*callers, (step.op, inner)), seen)


def _with_installed_converters(functions: Mapping[tuple[str, str], Body]) -> Library:
    return Library({**FLOW_CONVERTERS, **converters("onnx")}, functions)
