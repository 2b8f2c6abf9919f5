"""The inputs that `--input` and `--shape` give a program."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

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

    With `fill_fixed`, an input that has no flag is made up if the model fixes its shape.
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
        give(name, _generate(infos[name], shape, random), f"--shape {text}")
    for name, info in infos.items():
        is_fixed = info.shape is not None and all(isinstance(n, int) for n in info.shape)
        if fill_fixed and is_fixed and name not in feeds:
            feeds[name] = _generate(info, ",".join(map(str, info.shape or ())), random)
    if missing := [name for name in program.required if name not in feeds]:
        raise InputError(
            f"missing input{'s' * (len(missing) > 1)}: {', '.join(map(repr, missing))}."
            f" Give each as --input {missing[0]}=FILE.npy,"
            f" or as --shape {missing[0]}=N,M for made-up values."
        )
    return feeds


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


def _generate(info: TensorInfo, text: str, random: np.random.Generator) -> Array:
    """Normal floats, or ones: they are valid as indices and as masks."""
    parts = [
        part.strip() for part in text.strip("()[] ").replace("x", ",").split(",") if part.strip()
    ]
    if not all(part.isdecimal() for part in parts):
        raise InputError(f"--shape {info.name}={text}: a shape is whole numbers, as in 1,128")
    shape, dtype = (
        tuple(map(int, parts)),
        np.dtype(np.float32) if info.dtype is None else info.dtype,
    )
    floats = DType.of(dtype).kind == "f"
    try:
        return np.asarray(random.standard_normal(shape) if floats else np.ones(shape), dtype)
    except (MemoryError, ValueError) as error:
        raise InputError(f"--shape {info.name}={text}: {error}") from None
