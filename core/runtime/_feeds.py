"""Check what a caller gives a model against what the model declares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import InputError, UnsupportedError, near_match
from treadle.ir import Array
from treadle.pipeline import ImportedModel, TensorInfo
from treadle.runtime._memory._adapted import AdaptedArrays
from treadle.runtime._memory._arrays import Argument, DeviceArray


@attrs.frozen
class Signature:
    """All the inputs by name, the names of those that have no default, and of the outputs."""

    inputs: Mapping[str, TensorInfo]
    needed: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: ImportedModel) -> "Signature":
        return cls(
            {info.name: info for info in (*model.inputs, *model.optional_inputs)},
            tuple(info.name for info in model.inputs),
            tuple(info.name for info in model.outputs),
        )

    def adapt(self, feeds: Mapping[str, Any]) -> AdaptedArrays:
        if not isinstance(feeds, Mapping):
            raise InputError(f"give the inputs as a dict with the keys {list(self.needed)}")
        return AdaptedArrays([*feeds.values()], lambda k: f"input {[*feeds][k]!r}")

    def arguments(self, feeds: Mapping[str, Any]) -> dict[str, Argument]:
        """The feeds, which have been adapted, as arrays in the model's order."""
        for name in feeds:
            if name not in self.inputs:
                raise InputError(
                    f"the model has no input {name!r}. {near_match(name, self.inputs)}"
                )
        if missing := [name for name in self.needed if name not in feeds]:
            noun = "inputs" if len(missing) > 1 else "input"
            raise InputError(f"missing {noun}: {', '.join(map(repr, missing))}")
        arrays = {}
        for name, info in self.inputs.items():
            if name in feeds:
                arrays[name] = as_argument(f"input {name!r}", feeds[name], info.dtype, "the model")
                _check_shape(info, arrays[name].shape)
        return arrays

    def size_label(self, arrays: Mapping[str, Argument], name: str, axis: int) -> str | None:
        """What to call an axis that is symbolic, or None if the model fixes its length.

        Axes with one label share a size. Exporters often give one name to axes whose lengths
        differ, such as those of new and of past tokens, so a name is shared only by equal lengths.
        """
        shape, own = self.inputs[name].shape, f"{name}.shape[{axis}]"
        declared = shape[axis] if shape else None
        if isinstance(declared, int):
            return None
        if not declared:
            return own
        first = next(length for _, called, length in self._named_axes(arrays) if called == declared)
        return declared if arrays[name].shape[axis] == first else own

    def disagreement(self, arrays: Mapping[str, Argument]) -> str | None:
        """A likely cause of an error: two axes of one name that differ in length."""
        seen: dict[str, tuple[int, str]] = {}
        for name, called, length in self._named_axes(arrays):
            first, source = seen.setdefault(called, (length, name))
            if length != first:
                return (
                    f"Input {name!r} has shape {arrays[name].shape}, so its axis {called!r} is"
                    f" {length}, but that axis is {first} in input {source!r}."
                )
        return None

    def _named_axes(self, arrays: Mapping[str, Argument]) -> Iterator[tuple[str, str, int]]:
        """The input, the name and the length of each axis that the model names."""
        for name, array in arrays.items():
            for declared, length in zip(self.inputs[name].shape or (), array.shape, strict=False):
                if isinstance(declared, str):
                    yield name, declared, length

    def chosen(self, option: str, names: Iterable[str]) -> tuple[str, ...]:
        """The outputs that an argument of `run` names."""
        if isinstance(names, str):
            raise InputError(f"{option} must be a list of names: write [{names!r}]")
        if not isinstance(names, Iterable):
            raise InputError(f"{option} must be a list of names, not {names!r}")
        wanted = list(names)
        for name in wanted:
            if name not in self.outputs:
                raise InputError(
                    f"the model has no output {name!r}. {near_match(name, self.outputs)}"
                )
        return tuple(dict.fromkeys(wanted))


def as_argument(title: str, feed: Any, dtype: np.dtype[Any] | None, taker: str) -> Argument:
    """The feed as an array, which must have that dtype in either byte order."""
    is_array = type(feed) is np.ndarray or isinstance(feed, DeviceArray)
    array: Argument = feed if is_array else _on_host(title, feed, dtype)
    if dtype is not None and array.dtype != dtype and array.dtype.newbyteorder() != dtype:
        raise InputError(
            f"{title} has dtype {array.dtype}, but {taker} takes {dtype}."
            f" Convert it with .astype({_spelled(dtype)})."
        )
    return array


def _spelled(dtype: np.dtype[Any]) -> str:
    return f"{'np' if dtype.type.__module__ == 'numpy' else dtype.type.__module__}.{dtype}"


def _on_host(title: str, feed: Any, dtype: np.dtype[Any] | None) -> Array:
    if isinstance(feed, np.ndarray) and hasattr(feed, "mask"):
        raise UnsupportedError(f"{title} is a masked array; pass a plain array")
    # A Python number has no dtype of its own, so as in NumPy it takes one that can hold it.
    kinds = {int: "iufV", float: "fV"}.get(type(feed), "")
    adopted = dtype if dtype is not None and dtype.kind in kinds else None
    try:
        return np.asarray(feed, adopted)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{title} cannot become an array: {error}") from None


def _check_shape(info: TensorInfo, shape: Sequence[int]) -> None:
    if info.shape is None:
        return
    if len(info.shape) != len(shape):
        raise _wrong_shape(info, shape)
    for extent, length in zip(info.shape, shape, strict=True):
        if isinstance(extent, int) and extent != length:
            raise _wrong_shape(info, shape)


def _wrong_shape(info: TensorInfo, shape: Sequence[int]) -> InputError:
    declared = ", ".join("?" if extent is None else str(extent) for extent in info.shape or ())
    return InputError(f"input {info.name!r} has shape {shape}, but the model takes ({declared})")
