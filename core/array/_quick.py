"""Generate the path of a repeated call with plain positional arguments, which sorts nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.array._arguments import FLOAT, OPAQUE, Arguments
from treadle.array._call import run_traced
from treadle.array._guard import MISSING
from treadle.array._tracing import Traced
from treadle.runtime._compiler import Runnable

Quick: TypeAlias = Callable[[tuple[Any, ...], tuple[int, ...]], Any]
"""From the arguments and the sizes to the result, or MISSING if the trace is out of date."""
_BY_VALUE = frozenset([int, bool, str, type(None)])


def quick_key(args: Sequence[Any]) -> tuple[object, ...]:
    """Equal for two calls that `is_plain_call` accepts only if they sort alike."""
    key: list[object] = []
    for arg in args:
        if (kind := type(arg)) is np.ndarray:
            key += arg.shape, arg.dtype
        elif kind in _BY_VALUE:
            key += kind, arg
        else:
            key.append(kind)
    return tuple(key)


def is_plain_call(args: Sequence[Any], arguments: Arguments) -> bool:
    """Whether each argument is a leaf that the key or the guard describes in full."""
    return len(args) == len(arguments.leaves) and all(
        arg is leaf
        and (type(arg) is np.ndarray or type(arg) in _BY_VALUE or kind in (FLOAT, OPAQUE))
        for arg, leaf, kind in zip(args, arguments.leaves, arguments.kinds, strict=True)
    )


def generate_quick(traced: Traced, runnable: Runnable, arguments: Arguments) -> Quick:
    scope: dict[str, Any] = {
        "MISSING": MISSING,
        "Arguments": Arguments,
        "check": traced.check,
        "owners": arguments.owners,
        "run_traced": run_traced,
        "runnable": runnable,
        "traced": traced,
        **{f"fetch{k}": fetch for k, fetch in enumerate(traced.hidden)},
    }
    leaves = arguments.leaves[: len(arguments.kinds)]
    arrays = [f"args[{k}]" for k, leaf in enumerate(leaves) if type(leaf) is np.ndarray]
    lines = ["captured = check(args)", "if captured is None: return MISSING"]
    if traced.written or traced.contiguous:
        given = f"Arguments({{}}, [*args, *captured], [], [{', '.join(arrays)}], owners)"
        lines.append(f"return run_traced(traced, runnable, {given}, sizes)")
    else:
        needs_known = traced.hidden or any(traced.results)
        lines.append(f"known = {'dict(enumerate([*args, *captured]))' if needs_known else None}")
        if needs_known and traced.graph.sizes:
            lines.append("known.update(zip(traced.graph.sizes, sizes))")
        inputs = ", ".join(arrays + [f"fetch{k}(known)" for k in range(len(traced.hidden))])
        outputs = f"runnable([{inputs}], sizes)"
        if traced.outline is None and traced.results == [None]:
            lines.append(f"return {outputs}[0]")
        else:
            lines.append(f"return traced.result({outputs}, known)")
    exec("def quick(args, sizes):\n" + "".join(f"    {line}\n" for line in lines), scope)
    quick: Quick = scope.pop("quick")
    return quick
