"""ATen ops as plain data, and how each becomes graph IR."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from treadle import IRError, UnsupportedError, ops
from treadle.ir import DType, Index, Value, expect_equal, format_shape
from treadle.plugins.torch._numbers import PYTHON, Truth, as_index, as_value, asserted

Converters: TypeAlias = Mapping[str, Callable[..., Any]]

ASSERTION = "aten._assert_scalar.default"
CONSTANT = "constant"
"""The op of a step that gives its argument: a `Body`, or an array that a body holds."""
# The other converters of ATen assume real numbers.
_FOR_COMPLEX = frozenset(
    "_conj _conj_physical _neg_view _to_copy _unsafe_view abs add alias angle bmm cat clone complex"
    " conj_physical constant_pad_nd copy cos cosh detach div dot exp expand flip full"
    " full_like index index_select log mean mm mul mv neg ones ones_like permute polar pow"
    " reciprocal repeat roll select select_scatter sin sinh slice slice_scatter split"
    " split_with_sizes sqrt squeeze stack sub sum sym_size t tanh transpose unbind"
    " unsqueeze view view_as_complex view_as_complex_copy view_as_real view_as_real_copy"
    " where zeros zeros_like".split()
)
_UNEQUAL = "two sizes that torch takes to be equal differ"


@attrs.frozen
class Ref:
    """An argument that is an input, or the result of an earlier step."""

    name: str


@attrs.frozen
class Tensor:
    """What torch knows of a tensor. Symbolic extents are names, and equal names are equal."""

    dtype: DType
    shape: tuple[int | str, ...]


@attrs.frozen
class Integer:
    """A Python integer, named like an extent. It is `signed` unless torch asserts otherwise."""

    extent: int | str
    signed: bool = True


@attrs.frozen
class Call:
    """The results that torch expects of an op. A converter gets it before the op's arguments."""

    dtypes: tuple[DType | None, ...]
    shapes: tuple[tuple[Index | None, ...], ...]
    """An extent is None if it is symbolic, and no earlier tensor has it."""
    on_cpu: bool = attrs.field(default=True, kw_only=True)
    """Whether eager torch would run its CPU kernel, which may round otherwise than CUDA's."""
    unused: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    """The positions of the results that nothing reads. A converter may give None for them."""
    symbolic_axes: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    """The axes of the first argument, counted from the end, whose extents may vary between calls.

    Whether a converter refuses is decided once, with numbers in their place.
    """

    @property
    def dtype(self) -> DType:
        """That of the first result."""
        return next(filter(None, self.dtypes))


@attrs.frozen
class Step:
    """One op. `results` is empty if it works out a size, and has None for an absent tensor."""

    op: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    results: tuple[Tensor | Integer | None, ...] = ()
    is_list: bool = False
    on_cpu: bool = attrs.field(default=True, kw_only=True)
    unused: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    symbolic_axes: tuple[int, ...] = attrs.field(default=(), kw_only=True)


@attrs.frozen
class Body:
    """A branch of `cond`, or the body or the condition of a loop."""

    inputs: Mapping[str, Tensor | Integer]
    steps: Mapping[str, Step]
    outputs: tuple[Any, ...]


def has_assertion(steps: Iterable[Step]) -> bool:
    """Whether any of the steps is an assertion, or has one in a body."""
    return any(
        step.op == ASSERTION
        or any(has_assertion(x.steps.values()) for x in step.arguments if isinstance(x, Body))
        for step in steps
    )


@attrs.define
class Builder:
    """Builds the steps of a part or of a body, one after the other."""

    converters: Converters
    values: dict[str, Any] = attrs.Factory(dict)
    extents: dict[str, Index] = attrs.Factory(dict)
    """The index for each of torch's names. The first result to have an extent defines it."""
    tests: list[Value] = attrs.Factory(list)
    """Bools that must be computed, although nothing reads them, or assertions would be dropped."""

    @property
    def verdict(self) -> Value:
        """One bool that depends on all of the `tests`."""
        return functools.reduce(ops.bitwise_and, self.tests, ops.constant(True))

    def resolve(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [*map(self.resolve, argument)]
        return self.values[argument.name] if isinstance(argument, Ref) else argument

    def build(self, step: Step) -> Any:
        """What the step gives, from the `values` of the earlier ones."""
        arguments = self.resolve(step.arguments)
        if step.op in PYTHON:
            return PYTHON[step.op](*arguments)
        if step.op == ASSERTION:
            self.tests += asserted(*arguments)
            return None
        if step.op == CONSTANT:
            (given,) = arguments
            return Closure(given, self) if isinstance(given, Body) else ops.constant(given)
        keywords = {name: _operand(self.resolve(given)) for name, given in step.keywords}
        if _has_complex([arguments, [*keywords.values()], step.results]) and not _takes_complex(
            step.op
        ):
            raise UnsupportedError("it cannot be compiled for complex numbers")
        made = self.converters[step.op](self._call(step), *_operand(arguments), **keywords)
        if not step.results:
            return made
        results = [
            expected and value and self._conform(step.op, value, expected)
            for value, expected in zip(made if step.is_list else [made], step.results, strict=True)
        ]
        return results if step.is_list else results[0]

    def _call(self, step: Step) -> Call:
        results = [Tensor(DType.INT64, ()) if isinstance(r, Integer) else r for r in step.results]
        shapes = (result.shape if result else () for result in results)
        return Call(
            tuple(result.dtype if result else None for result in results),
            tuple(
                tuple(self.extents.get(n) if isinstance(n, str) else n for n in s) for s in shapes
            ),
            on_cpu=step.on_cpu,
            unused=step.unused,
            symbolic_axes=step.symbolic_axes,
        )

    def _spelled(self, name: int | str, extent: Index) -> Index:
        return self.extents.setdefault(name, extent) if isinstance(name, str) else name

    def _conform(self, op: str, value: Value, expected: Tensor | Integer) -> Value | Index:
        """The value in torch's dtype. Fusion needs extents that are equal to be spelled alike."""
        if isinstance(expected, Integer):
            own = as_index(value, signed=expected.signed)
            spelled = self._spelled(expected.extent, own)
            self.tests += asserted(PYTHON["eq"](own, spelled), _UNEQUAL)
            return spelled
        shape = [*map(self._spelled, expected.shape, value.shape)]
        if len(expected.shape) != len(value.shape) or not all(
            expect_equal(*pair, _UNEQUAL) for pair in zip(shape, value.shape, strict=True)
        ):
            raise IRError(
                f"the converter of {op} gave the shape {format_shape(value.shape)}, where"
                f" torch has {expected.shape}"
            )
        if value.shape != tuple(shape):
            value = ops.view(value, shape, lambda axes: axes)
        return ops.cast(value, expected.dtype)


def _has_complex(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(map(_has_complex, given))
    return given.dtype.kind == "c" if isinstance(given, Value | Tensor) else type(given) is complex


def _takes_complex(op: str) -> bool:
    """The converters of other namespaces get complex operands, which `ops` may then refuse."""
    namespace, name, *_ = op.split(".")
    return namespace != "aten" or name in _FOR_COMPLEX or name.startswith("_fft_")


def _operand(argument: Any) -> Any:
    """A converter gets a symbolic bool as a tensor."""
    if isinstance(argument, list):
        return [*map(_operand, argument)]
    return as_value(argument) if isinstance(argument, Truth) else argument


@attrs.frozen
class Closure:
    """What the converter of a branch or a loop gets for a body."""

    body: Body
    outer: Builder

    def __call__(self, *arguments: Any) -> tuple[list[Value], Value]:
        """The results that are not None, with numbers as tensors, and the body's verdict."""
        builder = Builder(self.outer.converters, extents=dict(self.outer.extents))
        for (name, expected), given in zip(self.body.inputs.items(), arguments, strict=True):
            if isinstance(expected, Integer):
                index = as_index(given, signed=True) if isinstance(given, Value) else given
                builder.values[name], pairs = index, [(expected.extent, index)]
            else:
                builder.values[name] = value = as_value(given)
                pairs = [*zip(expected.shape, value.shape, strict=True)]
            builder.extents.update((n, extent) for n, extent in pairs if isinstance(n, str))
        for name, step in self.body.steps.items():
            try:
                builder.values[name] = builder.build(step)
            except UnsupportedError as error:
                raise UnsupportedError(f"it holds {step.op}: {error}") from None
        results = builder.resolve(self.body.outputs)
        return [as_value(result) for result in results if result is not None], builder.verdict
