"""Run a function while tracing, on concrete values, and go on tracing from its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy import _advice
from treadle.plugins.numpy._nesting import map_leaves
from treadle.plugins.numpy._tracer._aliases import watchable_copy
from treadle.plugins.numpy._tracer._array import TracedArray, lift
from treadle.plugins.numpy._tracer._base import Owner, Trace, Tracer, owner_of
from treadle.plugins.numpy._tracer._memory import Memory
from treadle.plugins.numpy._tracer._writes import READ_ONLY
from treadle.runtime import overlaps_itself


def call_eagerly(
    trace: Trace, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run a function now, on the contents of the tracers, and trace on from its results."""
    if function is np.shares_memory or function is np.may_share_memory:  # it would get copies
        raise UnsupportedError(_advice.no_converter(function.__name__))
    copies: list[tuple[TracedArray, Any, bytes]] = []
    by_layout = function is np.asfortranarray or function is np.require  # a view, or else a copy
    made: list[tuple[Memory, Owner, object]] = []

    def contents(leaf: Any) -> Any:
        if not isinstance(leaf, Tracer):
            return leaf
        if isinstance(now := leaf._concrete(), np.ndarray):
            copies.append((leaf, now := watchable_copy(now), now.tobytes()))  # type: ignore[arg-type]
        return now

    def traced(leaf: Any) -> Any:
        for operand, array, _ in copies:
            if leaf is array:
                return operand
        result = lift(trace, leaf)
        if result is not leaf:
            made.append((result._memory, owner_of(leaf), leaf.__array_interface__))
            if overlaps_itself(leaf) or not leaf.flags.writeable:
                result._memory.refusal = READ_ONLY
        for operand, array, _ in copies:
            if result is not leaf and (by_layout or np.may_share_memory(leaf, array)):
                result._memory.refusal = operand._memory.root.refusal = (
                    f"a write could not show through the view that {function.__name__} made."
                    " Call it on a copy, and copy its result."
                )
        return result

    args, kwargs = map_leaves(contents, (tuple(args), dict(kwargs)))
    result = function(*args, **kwargs)
    for operand, array, before in copies:
        if array.tobytes() != before:
            operand[...] = array
        trace._aliases.watch_given(array, operand._memory)
    result = map_leaves(traced, result)
    for memory, owner, layout in made:
        if owner() is not None:  # something else holds the array, and would miss a write
            trace._aliases.watch_taken(memory, layout, owner())
            memory.refusal = memory.refusal or (
                f"a write could not reach the array that {function.__name__} returned, which is"
                " also held elsewhere. Write to a copy of it."
            )
    return result
