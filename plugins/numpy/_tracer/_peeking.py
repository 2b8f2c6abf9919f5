"""Work out what a tracer holds in the call that is being traced.

This is how Python gets its own answer where no graph can give it, as for `print(x)`. The answer
holds for this call alone, so the trace is left with no guard and the next call traces again.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle._errors import InputError, UnsupportedError
from treadle.ir import Array, Graph, Input, Value
from treadle.plugins.numpy._introspection._frames import is_ours
from treadle.plugins.numpy._tracer._base import ConcreteValues, Trace, Tracer
from treadle.runtime._memory._arrays import to_numpy

_REMEMBERED = 16  # values. A loop that prints in each trip then starts from the last trip's.


def peek(trace: Trace, value: Value, why: str) -> Array:
    """The contents of a value, by the interpreter. `why` tells the user what the cause was."""
    trace._forbid_reuse(why)
    try:
        return np.array(interpret(trace, value))
    except InputError as error:  # it belongs to an earlier line, so no handler here may take it
        raise UnsupportedError(str(error))._by("the user's code") from None


def interpret(trace: Trace, value: Value) -> Array:
    now, remembered = ConcreteValues(trace, guarded=False), trace._peeked
    arrays = dict(remembered)
    for node in Graph(tuple(remembered), (value,)).nodes:
        if isinstance(node, Input):
            leaf = node.output()
            given = trace._inputs[leaf][1] if leaf in trace._inputs else trace._hidden[leaf](now)
            arrays[leaf] = np.asarray(to_numpy(given), leaf.dtype.numpy)
    with np.errstate(all="ignore"):
        (result,) = Graph(tuple(arrays), (value,)).evaluate(list(arrays.values()), now)
    remembered[value] = result
    if len(remembered) > _REMEMBERED:
        del remembered[next(iter(remembered))]
    return result


def contents(operand: Any, why: str) -> Any:
    """What Python would have in place of an operand. An array comes as a copy."""
    from treadle.plugins.numpy._tracer._selection import Selection

    if type(operand) is Selection:  # it keeps the elements that its mask leaves out, too
        picked = operand._picked
        key = (*[slice(None)] * picked.before, peek(operand._trace, picked.mask, why))
        return contents(operand._whole, why)[key]
    return operand._peek(why) if isinstance(operand, Tracer) else operand


def text_of(tracer: Tracer, convert: Callable[[Any], str], asker: types.FrameType) -> str:
    """Treadle's own messages only describe a tracer, so they need no contents."""
    if tracer._trace._is_open and not is_ours(asker):
        return convert(tracer._for_text())
    return tracer._describe()
