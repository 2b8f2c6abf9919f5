"""Name the results of a program, and pair them with the outputs that another engine gave."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from treadle import InputError
from treadle._array_files import read_archive, read_array
from treadle.ir import Array, DType
from treadle.pipeline import near_match

Named: TypeAlias = dict[str, Array]


@attrs.frozen
class Expected:
    """Outputs by name, or as `arr_0`, `arr_1` and so on, as `np.savez` calls unnamed arrays."""

    title: str
    arrays: Named

    @classmethod
    def of(cls, source: Any) -> "Expected":
        """From a file, a mapping, a list of arrays, or one array."""
        title = "'expect'"
        if isinstance(source, str | os.PathLike):
            title = os.fspath(source)
            source = read_array(title) if title.lower().endswith(".npy") else read_archive(title)
        if not isinstance(source, Mapping):
            listed = source if isinstance(source, list | tuple) else [source]
            source = {f"arr_{k}": array for k, array in enumerate(listed)}
        return cls(title, {str(name): np.asarray(array) for name, array in source.items()})


def flatten(name: str, result: Any) -> Iterator[tuple[str, Array]]:
    """The arrays in what a function returns, each named by its keys and positions."""
    if isinstance(result, dict):
        for key, item in result.items():
            yield from flatten(f"{name}.{key}" if name else str(key), item)
    elif isinstance(result, tuple | list):
        for position, item in enumerate(result):
            yield from flatten(f"{name or 'output'}_{position}", item)
    elif result is not None:
        yield name or "output", np.asarray(result)


def named_results(result: Any) -> Named:
    pairs = list(flatten("", result))
    names = [name for name, _ in pairs]
    for name in names:
        if (count := names.count(name)) > 1:
            raise InputError(f"{count} results would be named {name!r}; change their keys")
    return dict(pairs)


def is_numeric(array: Array) -> bool:
    return any(array.dtype == dtype.numpy for dtype in DType)


def matched(expected: Expected, results: Named) -> Named:
    """The expected array for each result, in the order and with the dtypes of the results."""
    arrays = _by_name(expected, list(results))
    fitted = {}
    for name, result in results.items():
        array = arrays[name]
        if not is_numeric(result):
            raise InputError(f"the output {name!r} is not an array or a number")
        if array.shape != result.shape:
            raise InputError(
                f"{expected.title} has the shape {array.shape} for {name!r}, but the program gives"
                f" {result.shape}. If both come from the same inputs, one of them is wrong."
            )
        if not _converts(array, result.dtype):
            raise InputError(
                f"{expected.title} has {array.dtype} for {name!r}, but the program gives"
                f" {result.dtype}. Save the outputs with the program's dtypes."
            )
        with np.errstate(over="ignore"):
            fitted[name] = array.astype(result.dtype)
    return fitted


def _by_name(expected: Expected, names: Sequence[str]) -> Named:
    arrays, title = expected.arrays, expected.title
    positions = [f"arr_{k}" for k in range(len(arrays))]
    if arrays.keys() == set(positions) != set(names):
        if len(arrays) != len(names):
            raise InputError(
                f"{title} has {len(arrays)} unnamed arrays, but the program's outputs are"
                f" {', '.join(map(repr, names))}. Save one array for each, in that order."
            )
        return {name: arrays[key] for name, key in zip(names, positions, strict=True)}
    for key in arrays:
        if key not in names:
            raise InputError(
                f"{title} has {key!r}, but the program has no such output. {near_match(key, names)}"
            )
    if missing := [name for name in names if name not in arrays]:
        raise InputError(f"{title} lacks these outputs: {', '.join(map(repr, missing))}")
    return arrays


def _converts(array: Array, dtype: np.dtype[Any]) -> bool:
    """A wider float is rounded. A narrower one would be off by more than any tolerance."""
    if array.dtype == dtype:
        return True
    if dtype.kind == "c":
        return array.dtype.kind == "c" and array.dtype.itemsize >= dtype.itemsize
    if DType.of(dtype).kind == "f":
        return array.dtype.kind == "f" and array.dtype.itemsize >= max(dtype.itemsize, 4)
    return array.dtype.kind in "biu" and np.array_equal(array.astype(dtype), array)
