"""Refuse a model that nests or expands beyond reason, before the time goes into building it."""

from collections.abc import Mapping

from treadle import ModelError, UnsupportedError
from treadle.plugins.onnx._reading._body import Body

MOST_NODES = 250_000
DEEPEST = 30  # protobuf's parser stops a little after this many subgraphs


def too_large() -> UnsupportedError:
    return UnsupportedError(
        f"the model has more than {MOST_NODES} nodes, once its functions and loops are expanded"
    )


def too_deep() -> UnsupportedError:
    return UnsupportedError(f"the model nests subgraphs and functions more than {DEEPEST} deep")


def check_expansion(main: Body, functions: Mapping[tuple[str, str], Body]) -> None:
    """Each subgraph counts once here. One that is built again or unrolled counts as it grows."""
    known: dict[Body, tuple[int, int]] = {}

    def measure(body: Body, callers: tuple[Body, ...]) -> tuple[int, int]:
        """The nodes that the body comes to, and the levels inside it."""
        if body not in known and len(callers) <= DEEPEST:
            nodes, levels, path = len(body.steps), 0, (*callers, body)
            for step in body.steps:
                called = functions.get((step.op, step.overload))
                if called in path:
                    raise ModelError(f"the function {step.op} calls itself")
                for inner in (called, *step.attributes.values()):
                    if isinstance(inner, Body):
                        count, depth = measure(inner, path)
                        nodes, levels = nodes + count, max(levels, depth + 1)
            known[body] = nodes, levels
        if body not in known or len(callers) + known[body][1] > DEEPEST:
            raise too_deep()
        if known[body][0] > MOST_NODES:
            raise too_large()
        return known[body]

    measure(main, ())
