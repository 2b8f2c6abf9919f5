"""A NumPy program as plain data, whose `repr` can be pasted into a regression test."""

import functools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64")
LAYOUTS = ("C", "F", "stepped", "reversed", "broadcast")
# Value 3 is `v3` as data, and `k3` where it only steers a step: as an index or a mask.
NAME = re.compile(r"\b([vk])(\d+)\b")


def is_float(dtype):
    return dtype.kind not in "biu"  # bfloat16 has no kind of its own


def assigned(array, key, update):
    result = np.array(array)
    result[key] = update
    return result


SCOPE = {"np": np, "assigned": assigned, "inf": np.inf, "nan": np.nan}


class Input(NamedTuple):
    dtype: str
    shape: tuple
    fill: str | int = "normal"
    """A number stands for indices into an axis of that length."""
    layout: str = "C"
    seed: int = 0

    def array(self):
        """A new array each time, since a program may write to it."""
        data, rank = _contents(self), len(self.shape)
        if self.layout == "python":
            return float(data)
        if not rank:
            return data.copy() if self.layout == "C" else data[()]
        match self.layout:
            case "stepped":
                return np.repeat(data, 2, -1)[..., 1::2]
            case "reversed":
                return np.flip(np.flip(data).copy())
            case "broadcast":
                return np.broadcast_to(data[:1], self.shape)
        return data.copy(self.layout)


@functools.lru_cache(256)
@np.errstate(all="ignore")
def _contents(given):
    random, dtype, shape = np.random.default_rng(given.seed), np.dtype(given.dtype), given.shape
    if isinstance(given.fill, int):
        return np.array(
            random.integers(-given.fill * (dtype.kind == "i"), given.fill, shape), dtype
        )
    if dtype.kind == "b":
        return np.array(random.random(shape) < {"special": 0.05, "bits": 0.95}.get(given.fill, 0.5))
    if given.fill == "bits":
        data = random.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
        return np.where(data == data, data, np.array(np.nan).astype(dtype))  # no signalling NaN
    if given.fill == "whole":
        return np.array(random.integers(-4 * (dtype.kind != "u"), 5, shape)).astype(dtype)
    if is_float(dtype):
        info = ml_dtypes.finfo(dtype)
        data = np.array(random.normal(1000 * (given.fill == "offset"), 1, shape)).astype(dtype)
        special = [0, 1, 0.5, 2.5, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
        special = [sign * float(number) for number in special for sign in (1, -1)]
    else:
        info = np.iinfo(dtype)
        data = np.array(random.integers(max(info.min, -100), 100, shape), dtype)
        special = [
            0,
            1,
            info.max,
            info.max - 1,
            info.min,
            info.min + 1,
            info.bits,
            max(info.min, -1),
        ]
    if given.fill == "special" or (given.fill == "nan" and is_float(dtype)):
        chosen = random.choice(np.array(special if given.fill != "nan" else [np.nan], dtype), shape)
        return np.where(random.random(shape) < random.choice([0.03, 0.3, 0.9]), chosen, data)
    return data


class Step(NamedTuple):
    rule: str
    """How the oracle judges it."""
    text: str
    """An expression, or a statement if the rule is `write`."""

    def reads(self):
        return {int(number) for _, number in NAME.findall(self.text)}


class Program(NamedTuple):
    lines: dict
    """An input or a step for each value's number."""
    outputs: tuple
    dynamic: bool = False

    def inputs(self):
        return {k: line for k, line in self.lines.items() if isinstance(line, Input)}

    def body(self, prefix):
        """Its statements, with value 3 named `{prefix}3`."""
        for k, line in self.lines.items():
            if isinstance(line, Step):
                text = line.text if line.rule == "write" else f"v{k} = {line.text}"
                yield NAME.sub(rf"{prefix}\2", text)

    def cone(self, output):
        """The part of it that one value can depend on."""
        kept = {output}
        for k, line in reversed(self.lines.items()):
            if isinstance(line, Step) and (k in kept or line.rule == "write"):
                kept |= {k, *line.reads()}
        return Program({k: self.lines[k] for k in sorted(kept)}, (output,), self.dynamic)

    def resized(self):
        """The same steps on other extents, which they may not fit."""
        lines = dict(self.lines)
        for k, given in self.inputs().items():
            shape = tuple(n + (1 if n < 8 else -3) * (n > 1) for n in given.shape)
            # Beside an empty result, NumPy would overlook an index out of range.
            fill = given.fill if isinstance(given.fill, str) else max(given.fill - 3, 1)
            lines[k] = given._replace(shape=shape, fill=fill)
        return self._replace(lines=lines)
