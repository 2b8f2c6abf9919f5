"""How the tables write a call, and how that becomes a function and its arguments.

A call is a line of statements. If the last is an expression, that is its result. Its arrays are
written in two ways:

- `normal(100, 3)`, or another of `Arrays`' methods with a shape, is an array of the case's dtype.
- A letter of `LETTERS` stands for such an array of the case's shape.

The text may also use the numbers `n` (the case's count of elements), `times` (1 or 10), `side` (the
root of `n`), `rows`, `cols`, `axis` and `length` (the extent of that axis).
"""

import ast
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

LETTERS = {"x": "normal", "y": "normal", "z": "normal", "p": "positive", "q": "positive"}
LETTERS |= {"u": "unit", "m": "mask", "h": "holes", "d": "distinct"}
_SLACK = 16 * 64  # elements, so that each array of a case starts at a place of its own


@dataclasses.dataclass(frozen=True)
class Calls:
    family: str
    dtypes: str
    layouts: str
    lines: str
    """A call on each line. `np.{}(x) for sin cos` stands for two."""
    gradient: bool = False
    """Whether the time covers the gradients of all float arguments too."""

    def texts(self) -> list[str]:
        texts = []
        for line in map(str.strip, self.lines.strip().splitlines()):
            pattern, _, names = line.rpartition(" for ")
            texts += [pattern.replace("{}", n) for n in names.split()] if "{}" in line else [line]
        return texts


@functools.lru_cache(2)
def _noise(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(count + _SLACK, np.float32)


class Arrays:
    """Makes the arguments of one case."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._made = dtype, 0

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        count, self._made = math.prod(shape), self._made + 1
        start, noise = self._made * 64 % _SLACK, _noise(max(count, 12 * 10**6))
        return noise[start : start + count].reshape(shape)

    def _chance(self) -> np.random.Generator:
        self._made += 1
        return np.random.default_rng(self._made)

    def normal(self, *shape: int) -> np.ndarray:
        """Normal floats, integers of up to about 100 in magnitude, or as many True as False."""
        noise, kind = self._noise(shape), self._dtype.kind
        if kind == "b":
            return noise > 0
        if kind == "c":
            return (noise + 1j * self._noise(shape)).astype(self._dtype)
        if kind in "iu":
            noise = noise * 20 if kind == "i" else abs(noise) * 40
        return noise.astype(self._dtype)

    def positive(self, *shape: int) -> np.ndarray:
        """At least 1."""
        scale = 10 if self._dtype.kind in "iu" else 1
        return (abs(self._noise(shape)) * scale + 1).astype(self._dtype)

    def unit(self, *shape: int) -> np.ndarray:
        """Between 0 and 1."""
        return (abs(self._noise(shape)) / 7 + 0.01).astype(self._dtype)

    def mask(self, *shape: int) -> np.ndarray:
        return self._noise(shape) > 0

    def holes(self, *shape: int) -> np.ndarray:
        """About one element in 700 is NaN."""
        array = self.normal(*shape)
        array[self._noise(shape) > 3] = np.nan
        return array

    def distinct(self, *shape: int) -> np.ndarray:
        """No ties, so that every sort gives the same positions."""
        return self._chance().permutation(math.prod(shape)).reshape(shape).astype(self._dtype)

    def ascending(self, count: int) -> np.ndarray:
        return np.linspace(-4, 4, count).astype(self._dtype)

    def indices(self, below: int, *shape: int) -> np.ndarray:
        return self._chance().integers(0, below, shape)

    def definite(self, *shape: int) -> np.ndarray:
        """Symmetric matrices that are far from singular."""
        noise, order = self._noise(shape), shape[-1]
        diagonal = np.diag(4 * order**0.5 + 8 + np.arange(order))
        return (noise + noise.swapaxes(-1, -2) + diagonal).astype(self._dtype)


class _Hoister(ast.NodeTransformer):
    """Turns the arrays of a call into parameters."""

    def __init__(self, arrays: Arrays, shape: tuple[int, ...], numbers: dict) -> None:
        self._arrays, self._shape, self._numbers = arrays, shape, numbers
        self.arguments: dict[str, np.ndarray] = {}

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in LETTERS and node.id not in self.arguments:
            self.arguments[node.id] = getattr(self._arrays, LETTERS[node.id])(*self._shape)
        return ast.Constant(self._numbers[node.id]) if node.id in self._numbers else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or not hasattr(Arrays, node.func.id):
            return self.generic_visit(node)
        name, maker = (
            f"array_{len(self.arguments)}",
            {node.func.id: getattr(self._arrays, node.func.id)},
        )
        self.arguments[name] = eval(ast.unparse(node), self._numbers | maker)
        return ast.Name(name)


def build(
    text: str, dtype: np.dtype, shape: tuple[int, ...], axis: int, names: dict
) -> tuple[Callable, list[np.ndarray]]:
    """The call as a function that may use `names`, and its arguments."""
    n = 10 ** round(math.log10(math.prod(shape)))
    numbers = {"n": n, "times": max(n // 10**6, 1), "side": math.isqrt(n), "axis": axis}
    numbers |= {"rows": shape[0], "cols": shape[-1], "length": shape[axis]}
    hoister = _Hoister(Arrays(dtype), shape, numbers)
    statements = hoister.visit(ast.parse(text)).body
    if isinstance(last := statements[-1], ast.Expr):
        statements[-1] = ast.Return(last.value)
    body = "".join(f"    {ast.unparse(statement)}\n" for statement in statements)
    names = dict(names)
    exec(f"def call({', '.join(hoister.arguments)}):\n{body}", names)
    return names["call"], list(hoister.arguments.values())
