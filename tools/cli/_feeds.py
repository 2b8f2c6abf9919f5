"""The inputs that `--input` and `--shape` give a program."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
import numpy as np

from treadle._array_files import read_archive, read_array
from treadle._errors import InputError, near_match
from treadle.cli._programs import Program
from treadle.ir import Array, DType
from treadle.pipeline import TensorInfo


def read_feeds(
    program: Program, inputs: Sequence[str], shapes: Sequence[str], *, fill_fixed: bool = False
) -> dict[str, Any]:
    """The inputs from `--input all.npz`, `--input name=x.npy` and `--shape name=1,128`.

    A `--shape` asks for made-up values, so then an input with no flag is made up too, if the other
    inputs tell its shape. With `fill_fixed` no `--shape` is needed for one whose shape is fixed.
    """
    infos = {info.name: info for info in program.inputs}
    random = np.random.default_rng(0)
    feeds: dict[str, Any] = {}
    origins: dict[str, str] = {}

    def give(name: str, value: Any, origin: str) -> None:
        if name in feeds:
            raise InputError(f"input {name!r} is given twice: by {origins[name]} and by {origin}")
        feeds[name], origins[name] = value, origin

    for text in inputs:
        for name, value in _read_flag(text, infos):
            give(name, value, f"--input {text}")
    for text in shapes:
        name, shape = _split("--shape", text, infos)
        give(name, _generate(infos[name], _parse_shape(name, shape), random), f"--shape {text}")
    lengths = _named_lengths(feeds, infos) if shapes else {}
    absent = [name for name in program.required if name not in feeds]
    known = {name: _known_shape(infos[name], lengths) for name in absent if shapes or fill_fixed}
    if missing := [name for name in absent if known.get(name) is None]:
        raise InputError(_missing_inputs(missing, infos[missing[0]], lengths))
    for name, known_shape in known.items():
        assert known_shape is not None
        feeds[name] = _generate(infos[name], known_shape, random)
        if shapes:
            click.echo(f"Made up the input {name!r} too, with shape {known_shape}.", err=True)
    return feeds


def _named_lengths(feeds: Mapping[str, Any], infos: Mapping[str, TensorInfo]) -> dict[str, int]:
    """The length of each named axis. A name that the inputs give two lengths is left out."""
    found: dict[str, set[int]] = {}
    for name, value in feeds.items():
        for axis, length in zip(infos[name].shape or (), np.shape(value), strict=False):
            if isinstance(axis, str):
                found.setdefault(axis, set()).add(length)
    return {axis: min(lengths) for axis, lengths in found.items() if len(lengths) == 1}


def _known_shape(info: TensorInfo, lengths: Mapping[str, int]) -> tuple[int, ...] | None:
    """The input's shape, or None if the length of some axis is still open."""
    if info.shape is None:
        return None
    shape = [lengths.get(axis) if isinstance(axis, str) else axis for axis in info.shape]
    known = tuple(length for length in shape if length is not None)
    return known if len(known) == len(shape) else None


def _missing_inputs(names: Sequence[str], first: TensorInfo, lengths: Mapping[str, int]) -> str:
    axes = [lengths.get(a, a) if isinstance(a, str) else a for a in first.shape or ()]
    example = ",".join("N" if axis is None else str(axis) for axis in axes)
    noun = "inputs" if len(names) > 1 else "input"
    message = (
        f"missing {noun}: {', '.join(map(repr, names))}."
        f" Give each as --input {first.name}=FILE.npy,"
        f" or as --shape {first.name}={'N,M' if first.shape is None else example}"
        " for made-up values."
    )
    if lengths and (open_axes := [axis for axis in axes if isinstance(axis, str)]):
        message += f" The other inputs do not settle the length of {open_axes[0]!r}."
    return message


def _read_flag(text: str, infos: Mapping[str, TensorInfo]) -> Iterator[tuple[str, Any]]:
    """What one `--input` gives. The path of an archive may itself hold an equals sign."""
    name, equals, _ = text.partition("=")
    if equals:
        is_archive = name not in infos and os.path.exists(text)
    else:
        is_archive = text.lower().endswith(".npz") or os.path.exists(text)
    if is_archive and not text.lower().endswith(".npy"):
        yield from _archived_inputs(text, list(infos)).items()
    else:
        name, value = _split("--input", text, infos)
        yield name, _number_or_array(value)


def _split(flag: str, text: str, infos: Mapping[str, TensorInfo]) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        forms = "NAME=VALUE or FILE.npz" if flag == "--input" else "NAME=VALUE"
        raise InputError(f"{flag} takes {forms}, not {text!r}")
    if name not in infos:
        raise InputError(f"the program has no input {name!r}. {near_match(name, infos)}")
    return name, value


def _archived_inputs(path: str, names: Sequence[str]) -> dict[str, Array]:
    """Arrays that were saved with no names go to the program's first inputs, in order."""
    arrays = read_archive(path)
    if not arrays:
        raise InputError(f"{path} holds no arrays")
    positions = {f"arr_{k}": name for k, name in enumerate(names)}
    inputs = {}
    for key, array in arrays.items():
        name = key if key in names else positions.get(key)
        if name is None:
            raise InputError(
                f"{path} holds {key!r}, but the program has no such input. {near_match(key, names)}"
            )
        if name in inputs:
            raise InputError(f"{path} gives input {name!r} twice: by position and by name")
        inputs[name] = array
    return inputs


def _number_or_array(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return read_array(text)


def _parse_shape(name: str, text: str) -> tuple[int, ...]:
    parts = [
        part.strip() for part in text.strip("()[] ").replace("x", ",").split(",") if part.strip()
    ]
    if not all(part.isdecimal() for part in parts):
        raise InputError(f"--shape {name}={text}: a shape is whole numbers, as in 1,128")
    return tuple(map(int, parts))


def _generate(info: TensorInfo, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """Normal floats, or ones: they are valid as indices and as masks."""
    dtype = np.dtype(np.float32) if info.dtype is None else info.dtype
    floats = DType.of(dtype).kind in "fc"
    try:
        return np.asarray(random.standard_normal(shape) if floats else np.ones(shape), dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"--shape {info.name}={','.join(map(str, shape))}: {error}") from None
