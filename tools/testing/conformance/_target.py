"""A backend with a pipeline, and the comparisons with NumPy that tests make on one."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt
import pytest

from treadle import compile, jit
from treadle.diagnosis._case import Case
from treadle.ir import Array, DType, Graph, Input, nested_nodes
from treadle.pipeline._config import PipelineSource
from treadle.plugins.numpy._jit import Function
from treadle.runtime import Device, Lowered
from treadle.runtime._compiling._compiler import Compiler
from treadle.runtime._selection import select_device
from treadle.testing import Sample, verify

Program: TypeAlias = Callable[..., Any]

_SHRINKING_SECONDS = 20


def normal(*shape: int, seed: int = 0, dtype: npt.DTypeLike = np.float32) -> Array:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def widen(value: Any) -> Any:
    return value.astype(np.float64) if getattr(value, "dtype", None) == np.float32 else value


def listed(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x: Any, w: Any, b: Any) -> Any:
    d = x - x.mean(-1, keepdims=True)
    return d / np.sqrt((d * d).mean(-1, keepdims=True) + 1e-5) * w + b


def gelu(x: Any) -> Any:
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def assert_same(got: Array, expected: Array) -> None:
    """The same type and bits, but for the payload and the sign of a NaN."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    got, expected = (np.atleast_1d(array) for array in (got, expected))
    with np.errstate(invalid="ignore"):
        number = expected == expected
        np.testing.assert_array_equal(got == got, number)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[number], expected.view(bits)[number])


@attrs.frozen
class Target:
    """On a target that cannot run, each check is that every kernel builds."""

    backend: str
    pipeline: PipelineSource | None = None
    runs: bool = True

    def __str__(self) -> str:
        return "+".join(map(str, filter(None, (self.backend, self.pipeline))))

    @property
    def device(self) -> Device:
        return select_device(self.backend)

    def has(self, dtype: npt.DTypeLike) -> bool:
        return self.device.traits.has(DType.of(dtype))

    def require(self, *dtypes: npt.DTypeLike) -> None:
        if lacking := [np.dtype(dtype).name for dtype in dtypes if not self.has(dtype)]:
            pytest.skip(f"the device's traits say that it lacks {' and '.join(lacking)}")

    def options(self, **pipeline: Any) -> dict[str, Any]:
        extended = {"extends": self.pipeline or "default", **pipeline}
        return {"backend": self.backend, "pipeline": extended if pipeline else self.pipeline}

    def compiler(self) -> Compiler:
        return Compiler(self.backend, self.pipeline, None)

    def jit(self, function: Program, **options: Any) -> Function:
        return jit(function, backend=self.backend, pipeline=self.pipeline, **options)

    def check(
        self,
        function: Program,
        *arguments: Any,
        exact: bool = False,
        compiled: Function | None = None,
        tolerance: float = 2e-5,
    ) -> None:
        """Compare with NumPy: bit for bit if `exact`, and else with its result in float64."""
        self.require(*(array.dtype for array in arguments if isinstance(array, np.ndarray)))
        compiled = compiled or self.jit(function)
        if not self.runs:
            return _build(compiled.lower(*arguments))
        with np.errstate(all="ignore"):
            narrow = listed(function(*arguments))
            wide = narrow if exact else listed(function(*map(widen, arguments)))
        for got, typed, expected in zip(listed(compiled(*arguments)), narrow, wide, strict=True):
            assert (got.dtype, got.shape) == (typed.dtype, typed.shape)
            if exact or got.dtype.kind != "f":
                np.testing.assert_array_equal(got, expected)
                zero = got == 0
                signs = (np.signbit(np.real(array))[zero] for array in (got, expected))
                np.testing.assert_array_equal(*signs)
            else:
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
        return None

    def expect(
        self,
        function: Program,
        *arguments: Any,
        expected: Any = None,
        compare: Callable[[Array, Array], None] = assert_same,
    ) -> None:
        """Compare with `expected`, or with what NumPy gives in the same types."""
        self.require(*(array.dtype for array in arguments if isinstance(array, np.ndarray)))
        if not self.runs:
            return _build(self.jit(function).lower(*arguments))
        with np.errstate(all="ignore"):
            expected = function(*arguments) if expected is None else expected
        results = listed(self.jit(function)(*arguments))
        for got, wanted in zip(results, listed(expected), strict=True):
            compare(got, np.asarray(wanted))
        return None

    def verify(self, samples: Iterable[Sample]) -> None:
        """Compare with the reference, in one compile, those whose types the device has."""
        usable = [sample for sample in samples if self._has_types_of(sample.graph)]
        if not usable:
            pytest.skip("each sample needs a type that the device lacks")

        graph = Graph(
            tuple(value for sample in usable for value in sample.graph.inputs),
            tuple(value for sample in usable for value in sample.graph.outputs),
            tuple(size for sample in usable for size in sample.graph.sizes),
        )
        inputs = tuple(array for sample in usable for array in sample.inputs)
        sizes = tuple(size for sample in usable for size in sample.sizes)
        if self.runs:
            verify(graph, inputs, sizes=sizes, seconds=_SHRINKING_SECONDS, **self.options())
        else:
            _build(self.compiler().lower(Case(graph, inputs, sizes).request()))

    def check_sample(self, sample: Sample) -> None:
        """Compare with the sample's `expected`, twice: a call may find what the last one left."""
        if not self._has_types_of(sample.graph):
            pytest.skip("the sample needs a type that the device lacks")
        weights, given = {}, []
        for value, array in zip(sample.graph.inputs, sample.inputs, strict=True):
            if isinstance(value.node, Input) and value.node.fixed:
                weights[value.node.label] = array.copy()
            else:
                given.append(array)
        compiled = compile(sample.graph, weights=weights, **self.options())
        if not self.runs:
            return _build(compiled.lower(*given))
        arguments = [array.copy() for array in given]
        results = [*compiled(*arguments), *compiled(*arguments), *arguments]
        assert sample.expected is not None
        for got, wanted in zip(results, [*sample.expected, *sample.expected, *given], strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
        return None

    def _has_types_of(self, graph: Graph) -> bool:
        values = (value for node in nested_nodes(graph) for value in (*node.inputs, *node.outputs))
        return all(map(self.device.traits.has, {value.dtype for value in values}))


def _build(lowered: Lowered) -> None:
    assert all(kernel.binary for kernel in lowered.kernels)
