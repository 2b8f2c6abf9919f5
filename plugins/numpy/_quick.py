"""Generate the path of a repeated call, which neither binds nor sorts its arguments."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle.plugins.numpy._arguments import (
    ARRAY,
    COMPLEX,
    COUNT,
    FLOAT,
    OPAQUE,
    Arguments,
    as_length,
)
from treadle.plugins.numpy._call import Runnable, run_traced
from treadle.plugins.numpy._introspection._immutable import key_spellings
from treadle.plugins.numpy._nesting import MAPPINGS, is_sequence, leaves_of, map_leaves
from treadle.plugins.numpy._tracer._guard import MISSING
from treadle.plugins.numpy._tracing import Traced

Quick: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Any]
"""From the leaves and the sizes to the result, or MISSING if the trace is out of date."""
_BY_VALUE = frozenset([int, bool, str, type(None), type, np.ufunc])


def describe(items: Iterable[Any], key: list[object], leaves: list[Any]) -> None:
    """Two calls that `is_described` accepts get equal keys only if they sort alike."""
    for item in items:
        if (kind := type(item)) is np.ndarray:
            key += item.shape, item.dtype
        elif kind in _BY_VALUE:
            key += kind, item
        elif kind is float or not (kind in MAPPINGS or is_sequence(item)):
            key.append(kind)
        else:
            key += kind, tuple(item) if kind in MAPPINGS else len(item)
            if kind in MAPPINGS:
                for name in item:
                    if type(name) is not str:
                        key += key_spellings(item)
                        break
            describe(item.values() if kind in MAPPINGS else item, key, leaves)
            continue
        leaves.append(item)


def is_described(arguments: Arguments) -> bool:
    """Whether the key and the guard together tell all that matters about each leaf."""
    return all(
        type(leaf) is np.ndarray
        or type(leaf) in _BY_VALUE
        or kind in (FLOAT, COMPLEX, OPAQUE)
        or (isinstance(leaf, np.generic) and _is_array(kind))
        for leaf, kind in zip(arguments.leaves, arguments.kinds, strict=True)
    )


def _is_array(kind: object) -> bool:
    return isinstance(kind, tuple) and kind[0] == ARRAY


def leaf_order(
    signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[int, ...]:
    """Where each leaf of the bound arguments is among those of the call as it was spelled."""
    numbers = itertools.count()
    args, kwargs = map_leaves(lambda _: next(numbers), (args, kwargs))
    return tuple(leaves_of(dict(signature.bind(*args, **kwargs).arguments)))


def generate_quick(
    traced: Traced, runnable: Runnable, arguments: Arguments, order: tuple[int, ...]
) -> Quick:
    """For `f(x, y)`, where `x` is an array and `y` a float, the function is:

    def quick(leaves, sizes):
        captured = check(leaves)
        if captured is None: return MISSING
        known = leaves + captured
        return runnable([leaves[0], fetch0(known)], sizes)[0]
    """
    scope: dict[str, Any] = {
        "MISSING": MISSING,
        "Arguments": Arguments,
        "as_length": as_length,
        "asarray": np.asarray,
        "check": traced.check,
        "owners": arguments.owners,
        "run_traced": run_traced,
        "runnable": runnable,
        "traced": traced,
        **{f"fetch{k}": fetch for k, fetch in enumerate(traced.hidden)},
    }
    converters: dict[type, str] = {np.ndarray: "", int: "as_length"}
    arrays = [
        f"{converters.get(type(arguments.leaves[k]), 'asarray')}(leaves[{k}])"
        for k, kind in enumerate(arguments.kinds)
        if _is_array(kind) or kind == COUNT
    ]
    lines = ["captured = check(leaves)", "if captured is None: return MISSING"]
    if list(order) != sorted(order):
        lines.insert(0, f"leaves = [{', '.join(f'leaves[{k}]' for k in order)}]")
    if traced.written or traced.contiguous:
        given = f"Arguments({{}}, leaves + captured, [], [{', '.join(arrays)}], owners)"
        lines.append(f"return run_traced(traced, runnable, {given}, sizes)")
    else:
        lines.append("known = leaves + captured")  # a list serves while every key is a position
        if traced.graph.sizes and (traced.hidden or any(traced.results)):
            lines.append("known = dict(enumerate(known))")
            lines.append("known.update(zip(traced.graph.sizes, sizes))")
        inputs = ", ".join(arrays + [f"fetch{k}(known)" for k in range(len(traced.hidden))])
        outputs = f"runnable([{inputs}], sizes)"
        if traced.outline is None and traced.results == [None] and not traced.scalars:
            lines.append(f"return {outputs}[0]")
        else:
            lines.append(f"return traced.result({outputs}, known)")
    exec("def quick(leaves, sizes):\n" + "".join(f"    {line}\n" for line in lines), scope)
    quick: Quick = scope.pop("quick")
    return quick
