"""The arguments of one call of a compiled function."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import DeviceArray, InputError, UnsupportedError
from treadle.ir import Array
from treadle.pipeline import near_match
from treadle.plugins.numpy._introspection._immutable import is_immutable
from treadle.plugins.numpy._nesting import take_apart
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._foreign import has_own_rules, is_series
from treadle.runtime import AdaptedArrays

Argument: TypeAlias = Array | DeviceArray
ARRAY, FLOAT, COMPLEX, COUNT, OPAQUE = "array", "float", "complex", "count", "opaque"
_MOST_COUNTED = 2**48


@attrs.frozen
class Arguments:
    """The arguments of one call, sorted by what they mean for compiling."""

    outlines: dict[str, object]  # each parameter's containers, without their leaves
    leaves: list[Any]
    kinds: list[object]  # for each leaf, what a program may rely on
    arrays: list[Argument]
    owners: list[str]  # the parameter that each array came in by
    device: str | None = None  # the device that the arrays live on, if that is not the host
    adapted: AdaptedArrays | None = None  # unless all the arrays are NumPy's
    ints: dict[str, int] = attrs.Factory(dict)  # the parameters that could be counts
    counts: dict[str, int] = attrs.Factory(dict)
    """For those that are, the place among the arrays of an empty one with that length."""

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape for array in self.arrays)


def as_length(count: int) -> Array:
    return np.empty((count, 0), np.bool_)


def sort_arguments(
    title: str,
    signature: inspect.Signature,
    static: Collection[str],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    counts: Collection[str] = (),
) -> Arguments | None:
    """None if the call is part of another function's trace."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        problem, names = str(error), signature.parameters
        if not any(p.kind is p.VAR_KEYWORD for p in names.values()):
            for name in kwargs.keys() - names.keys():
                problem = f"it has no argument {name!r}. {near_match(name, names)}"
        raise InputError(f"{title}: {problem}") from None
    found = Arguments({}, [], [], [], [])
    foreign: dict[int, int] = {}  # for each array that is not NumPy's, its place among the leaves
    for name, argument in bound.arguments.items():
        found.outlines[name] = take_apart(argument, found.leaves)
        if type(argument) is int and 0 <= argument < _MOST_COUNTED:
            found.ints[name] = argument
            if name in counts:
                found.counts[name] = len(found.arrays)
                found.arrays.append(as_length(argument))
                found.owners.append(name)
                found.kinds.append(COUNT)
        for leaf in found.leaves[len(found.kinds) :]:
            if isinstance(leaf, Tracer):
                return None
            if isinstance(leaf, np.ndarray) or (
                isinstance(leaf, np.generic) and name not in static
            ):
                if has_own_rules(leaf):
                    raise UnsupportedError(
                        f"argument {name!r} is a {type(leaf).__name__}; pass a plain array"
                    )
                found.arrays.append(np.asarray(leaf))
                found.owners.append(name)
                found.kinds.append((ARRAY, leaf.dtype, leaf.ndim, type(leaf)))
            elif is_series(leaf):
                found.arrays.append(leaf.to_numpy())
                found.owners.append(name)
                found.kinds.append((ARRAY, leaf.dtype, 1, type(leaf)))
            elif type(leaf) in (float, complex) and name not in static:
                found.kinds.append(FLOAT if type(leaf) is float else COMPLEX)
            elif is_immutable(leaf):
                found.kinds.append((type(leaf), repr(leaf)))  # equality would confuse 0.0 and -0.0
            elif isinstance(leaf, DeviceArray) or AdaptedArrays.is_foreign(type(leaf)):
                foreign[len(found.arrays)] = len(found.kinds)
                found.arrays.append(leaf)
                found.owners.append(name)
                found.kinds.append(None)
            elif hasattr(type(leaf), "__array__"):
                raise UnsupportedError(
                    f"argument {name!r} is a {type(leaf).__name__}; pass a NumPy array"
                )
            else:
                found.kinds.append(OPAQUE)
    if not foreign:
        return found
    owners = found.owners
    adapted = AdaptedArrays(found.arrays, lambda k: f"argument {owners[k]!r}")
    for position, place in foreign.items():
        array = adapted.arrays[position]
        found.kinds[place] = ARRAY, array.dtype, array.ndim, type(found.leaves[place])
    return attrs.evolve(found, arrays=adapted.arrays, device=adapted.device, adapted=adapted)
