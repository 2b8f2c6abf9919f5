"""Call IR of your own from NumPy code: ops, reducers, kernels and intrinsics."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle import InputError, IRError, ops
from treadle.ir import (
    Buffer,
    Graph,
    Input,
    Kernel,
    KernelCall,
    Layout,
    Reducer,
    Space,
    Value,
    check_bounds,
)
from treadle.pipeline import digest
from treadle.plugins.numpy._capture._proxies import escape
from treadle.plugins.numpy._functions._operands import chosen_axes, whole
from treadle.plugins.numpy._handwritten._blocks import Run, run_checked
from treadle.plugins.numpy._handwritten._builder import CheckedBuilder
from treadle.plugins.numpy._handwritten._comparisons import (
    checking_comparisons,
    explaining_operators,
)
from treadle.plugins.numpy._jit import jit
from treadle.plugins.numpy._pickling import Decorated, named_like, revive
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Tracer
from treadle.plugins.numpy._tracer._floats import RuntimeFloat
from treadle.plugins.numpy._tracer._foreign import is_proxy
from treadle.plugins.numpy._tracer._sizes import SymbolicInt
from treadle.schedule import Intrinsic, fragment_types


class _ArrayFunction(Decorated):
    """Positional arguments are arrays, and keyword arguments are known while compiling.

    Given values of a graph, it gives values, so a converter, a pass or another op can call it.
    """

    def __init__(self, build: Callable[..., Any], written: Callable[..., Any]) -> None:
        functools.update_wrapper(self, written, updated=())
        self._build, self._traceable = build, written

    def __reduce__(self) -> Any:
        """As a `jit` function does, it goes by its name wherever the plain function would."""
        if named_like(self) is self:
            return revive, (_ArrayFunction, self._name_reference), (self._code_reference, None)
        return revive, (_ArrayFunction, None), (None, self._code())

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        if not vars(self):
            reference, functions = state
            _ArrayFunction.__init__(self, *(reference.code if reference else functions))

    def _code(self) -> Any:
        return self._build, self._traceable

    def __call__(self, /, *arrays: Any, **parameters: Any) -> Any:
        if any(isinstance(array, Value) for array in arrays):
            if not all(isinstance(array, Value) for array in arrays):
                raise InputError("pass either arrays or values of a graph, not some of each")
            return self._build(*arrays, **parameters)
        trace = next((array._trace for array in arrays if isinstance(array, Tracer)), None)
        if trace is None:
            return jit(lambda *traced: self(*traced, **parameters))(*map(np.asarray, arrays))
        known = {name: _parameter(value) for name, value in parameters.items()}
        operands = [trace.value(array) for array in arrays]
        with checking_comparisons():
            built = self._build(*operands, **known)
        values = built if isinstance(built, tuple | list) else [built]
        if not all(isinstance(value, Value) for value in values):
            raise IRError(f"an op must return a value or a tuple of values, not {built!r}")
        results = tuple(TracedArray(trace, value) for value in values)
        return results[0] if isinstance(built, Value) else results


def _parameter(value: Any) -> Any:
    if isinstance(value, TracedArray) and not value._is_known():
        raise InputError("pass arrays by position; a keyword must be known while compiling")
    if isinstance(value, RuntimeFloat | TracedArray):
        return value._concrete()
    if is_proxy(value):
        return escape(value)
    return value._index if isinstance(value, SymbolicInt) else value


def op(build: Callable[..., Value | Sequence[Value]]) -> Callable[..., Any]:
    """Turn a function that builds graph IR from values into a function of arrays."""
    return _ArrayFunction(build, build)


def _one_or_all(values: Sequence[Value]) -> Value | Sequence[Value]:
    return values[0] if len(values) == 1 else values


def reduce(
    reducer: Reducer,
    array: Any,
    /,
    *more: Any,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Any:
    """Reduce arrays that broadcast together. Gives the reducer's output, or a tuple of several."""

    def build(*values: Value) -> Value | Sequence[Value]:
        axes = chosen_axes(max(values, key=lambda value: len(value.shape)), axis)
        return _one_or_all(ops.reduce_many(reducer, values, axes, keepdims=keepdims))

    return op(build)(array, *more)


def scan(reducer: Reducer, array: Any, /, *more: Any, axis: int = -1) -> Any:
    """Reduce every prefix along an axis, in order. Results have the shape of the arrays."""

    def build(*values: Value) -> Value | Sequence[Value]:
        return _one_or_all(ops.scan_many(reducer, values, whole(axis)))

    return op(build)(array, *more)


def _listed(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _call(write: Callable[..., Any], /, *values: Value, **parameters: Any) -> Any:
    label = getattr(write, "__name__", "kernel")
    sources = tuple(Buffer(value.dtype, value.shape, label="x") for value in values)

    def build(run: Run) -> tuple[Kernel, Any]:
        builder = CheckedBuilder(label, run)
        with checking_comparisons(), explaining_operators():
            returned = write(builder, *sources, **parameters)
        builder.require_blocks_opened()
        results = _listed(returned)
        if not results or not all(
            isinstance(b, Buffer) and b.space is Space.GLOBAL for b in results
        ):
            raise IRError(
                f"kernel {label!r} must return a buffer from 'output', or a tuple of them"
            )
        return builder.finish(), returned

    def outline(built: tuple[Kernel, Any]) -> object:
        kernel, returned = built
        buffers = (*sources, *_listed(returned), *kernel.parameters)
        return digest(attrs.evolve(kernel, parameters=buffers))

    written, returned = run_checked(build, outline)
    built, results = check_bounds(written), _listed(returned)
    scratch = [buffer for buffer in built.parameters if buffer not in sources]
    made = tuple(dict.fromkeys((*results, *scratch)))
    node = KernelCall(built, sources, made, values)
    outputs = tuple(node.output(made.index(buffer)) for buffer in results)
    return outputs if isinstance(returned, tuple) else outputs[0]


def kernel(write: Callable[..., Buffer | tuple[Buffer, ...]]) -> Callable[..., Any]:
    """Turn `write(builder, *buffers, **parameters)`, which returns its outputs, into an op."""
    return _ArrayFunction(functools.partial(_call, write), write)


def intrinsic(
    definition: Callable[..., Any], *examples: Any, layouts: Sequence[Layout] = ()
) -> Callable[[Callable[..., Buffer]], Intrinsic]:
    """Declare that a kernel of one thread computes `definition` on arrays like `examples`.

    With `layouts` the kernel is one of a subgroup, and works on fragments; see `Intrinsic`.
    """

    def declare(write: Callable[..., Buffer]) -> Intrinsic:
        meaning = jit(definition).schedule(*map(np.asarray, examples)).group.graph
        types = [value.type for value in meaning.inputs[: len(examples)]]
        if layouts:
            types = fragment_types([*types, meaning.outputs[0].type])
        inputs = tuple(Input(type_).output() for type_ in types)
        outputs = _listed(_call(write, *inputs))
        return Intrinsic(write.__name__, meaning, Graph(inputs, outputs), layouts=layouts)

    return declare
