"""Read the arguments of NumPy's functions: axes, extents, options and arrays."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from treadle import InputError, UnsupportedError, ops
from treadle.ir import (
    DType,
    Graph,
    Index,
    Shape,
    Value,
    expect_at_most,
    expect_equal,
    is_equal,
    is_run_time,
    minimum,
    product,
)
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Trace, Tracer, holds_tracer
from treadle.plugins.numpy._tracer._sizes import SymbolicInt, as_index

Converters: TypeAlias = dict[str, Callable[..., Any]]


def array_of(trace: Trace, operand: Any, dtype: Any = None) -> Any:
    """A traced copy of an operand or a value. Formulas on it promote as NumPy's own source does."""
    value = operand if isinstance(operand, Value) else trace.value(operand, dtype)
    return TracedArray(trace, value)


def without_imaginary(operand: Any, dtype: Any) -> Any:
    """A cast or an assignment of a complex array to a real dtype keeps the real part, and warns."""
    if (
        type(operand) is not TracedArray
        or operand.dtype.kind != "c"
        or np.dtype(dtype).kind in "bc"
    ):
        return operand
    np.zeros(1, operand.dtype).astype(dtype)  # NumPy's own warning
    return operand.real


def cast_to(trace: Trace, operand: Any, dtype: Any) -> Value:
    """The operand as `astype` converts it, so that a number that does not fit wraps around.

    A ufunc refuses -1 beside uint8. Functions that first make it an array, as `where` does, do not.
    """
    if np.dtype(dtype).kind not in "iu":
        return trace.value(operand, dtype)
    if isinstance(operand, Tracer) or holds_tracer(operand):
        return ops.cast(trace.value(operand), DType.of(dtype))
    if type(operand) in (int, float, list, tuple) and np.asarray(operand).dtype != object:
        operand = np.asarray(operand)
    return trace.value(operand, dtype)


def repeated(values: Value, shape: Sequence[Index]) -> Value:
    """The elements in row-major order, repeated or cut short to fill a shape. There must be one."""
    count, size = values.type.size, product(shape)
    if count != size:
        need_at_most(minimum(size, 1), count, "there are no values to repeat")
        values = ops.view(flat(values), [size], lambda at: [at[0] % count])
    return ops.reshape(values, shape)


def fill_value_of(trace: Trace, fill: Any, dtype: Any) -> Value:
    """What `full` fills with. A Python int must fit the dtype, and anything else is cast."""
    return trace.value(fill, dtype) if trace.dtype(fill) is int else cast_to(trace, fill, dtype)


def is_known(operand: Any) -> bool:
    """Whether the contents are there while tracing. A size is, at the cost of a guard."""
    if isinstance(operand, tuple | list):
        return all(map(is_known, operand))
    return operand._is_known() if type(operand) is SymbolicInt else not isinstance(operand, Tracer)


def known(operand: Any, name: str) -> Any:
    """An argument that decides the shape of the result or of the program."""
    if isinstance(operand, TracedArray):
        raise UnsupportedError(f"{name} must be known while tracing; pass Python numbers")
    return np.asarray(operand)


def is_sequence(given: Any) -> bool:
    return isinstance(given, tuple | list | range | np.ndarray) and getattr(given, "ndim", 1) > 0


def listed(given: Any) -> list[Any]:
    return list(given) if is_sequence(given) else [given]


def whole(number: Any, name: str = "an axis") -> int:
    try:
        return operator.index(known(number, name) if isinstance(number, TracedArray) else number)
    except TypeError:
        raise InputError(f"{name} must be an integer, not {number!r}") from None


def without_point(given: Any) -> Any:
    """Floats such as 2.0 as ints, for the few functions that take them as counts."""
    if is_sequence(given):
        return [without_point(number) for number in given]
    if isinstance(given, float | np.floating) and float(given).is_integer():
        return int(given)
    return given


def whole_numbers(given: Any, name: str = "an axis") -> list[int]:
    return [whole(number, name) for number in listed(given)]


def extent(number: Any, name: str = "an extent") -> Index:
    """An integer from the data gives a run-time size."""
    is_data = isinstance(number, TracedArray) and not number.ndim and number.dtype.kind in "iu"
    if is_data and number._trace._is_in_few_trips and _reads_no_array(number):
        # Kernels would divide by it, so they are far better for knowing it.
        raise UnsupportedError("it computes a shape from its counter, and so is unrolled")
    return as_index(number) if is_data or type(number) is SymbolicInt else whole(number, name)


def _reads_no_array(number: TracedArray) -> bool:
    nodes = Graph((), (number._value,)).nodes
    return not number._is_known() and not any(t.shape for node in nodes for t in node.types)


def extents(shape: Any) -> list[Index]:
    return [extent(number) for number in listed(shape)]


def counts(given: Any, name: str) -> list[Index]:
    result = [extent(number, name) for number in listed(given)]
    for count in result:
        need_at_most(0, count, f"{name} cannot be negative")
    return result


def one_axis(value: Value, axis: Any) -> int:
    return ops.normalise_axis(whole(axis), len(value.shape))


def chosen_axes(value: Value, axis: Any) -> tuple[int, ...]:
    rank = len(value.shape)
    return ops.normalise_axes(range(rank) if axis is None else whole_numbers(axis), rank)


def along(value: Value, axis: Any) -> tuple[Value, int]:
    """The array and its axis, where `None` means the only axis of the flattened array."""
    return (flat(value), 0) if axis is None else (value, one_axis(value, axis))


def flat(value: Value) -> Value:
    return ops.reshape(value, [value.type.size])


def with_rank(value: Value, rank: int) -> Value:
    """Leading axes of extent 1, up to this rank."""
    return ops.expand_dims(value, range(rank - len(value.shape)))


def at_most_rank(value: Value, rank: int) -> Value:
    """An assignment drops spare leading axes of extent 1 from its values."""
    extra = len(value.shape) - rank
    if extra > 0 and all(is_run_time(n) or is_equal(n, 1) for n in value.shape[:extra]):
        return ops.squeeze(value, range(extra))
    return value


def fitted(value: Value, shape: Sequence[Index]) -> Value:
    """Broadcast as an assignment does."""
    return ops.broadcast_to(at_most_rank(value, len(shape)), shape)


def need_rank(value: Value, name: str, least: int, most: int | None = None) -> Value:
    rank = len(value.shape)
    if rank < least or (most is not None and rank > most):
        raise InputError(f"{name} cannot take an array of rank {rank}")
    return value


def need_at_most(low: Index, high: Index, problem: str) -> None:
    """Refuse the call now, or when it runs if only then are the two known."""
    if not expect_at_most(low, high, problem):
        raise InputError(problem)


def need_equal(left: Index, right: Index, problem: str) -> None:
    if not expect_equal(left, right, problem):
        raise InputError(problem)


def need_shape(value: Value, shape: Shape, name: str) -> Value:
    """The value, with its extents spelled as in `shape`."""
    problem = f"{name} have the wrong shape"
    pairs = zip(value.shape, shape, strict=False)
    if len(value.shape) != len(shape) or not all(expect_equal(*pair, problem) for pair in pairs):
        raise InputError(
            f"{problem}: {ops.describe_shape(value.shape)}, and not {ops.describe_shape(shape)}"
        )
    return ops.view(value, shape, lambda at: at)


def checked(array: Any, condition: Any, problem: str, error: type[Exception] = ValueError) -> Any:
    """A copy of a traced array. A call that uses it fails unless the condition holds."""
    trace = array._trace
    value = ops.check(trace.value(array), trace.value(condition), problem, error=error)
    return array_of(trace, value)


def need_option(name: str, given: Any, *honoured: Any) -> None:
    if given not in honoured:
        choices = " or ".join(map(repr, honoured))
        raise UnsupportedError(f"{name}={given!r} cannot be compiled; only {choices} can")


def common_dtype(trace: Trace, *operands: Any) -> np.dtype[Any]:
    """The promoted dtype, to which Python numbers adapt."""
    dtypes = map(trace.dtype, operands)
    return np.result_type(*(dtype() if isinstance(dtype, type) else dtype for dtype in dtypes))


def promoted(
    trace: Trace, operands: Any, dtype: Any = None, casting: Any = "same_kind"
) -> list[Value]:
    """The operands in one dtype. Python numbers count as arrays of 64 bits."""
    given = [np.dtype(trace.dtype(operand)) for operand in operands]
    if not given:
        raise InputError("at least one array is needed")
    target = np.result_type(*given) if dtype is None else np.dtype(dtype)
    for source in given:
        if not np.can_cast(source, target, casting):
            raise InputError(f"cannot cast {source} to {target} by the rule {casting!r}")
    return [cast_to(trace, without_imaginary(operand, target), target) for operand in operands]


def inexact(trace: Trace, operand: Any) -> Any:
    """A traced copy, in float64 unless it holds floats or complex numbers."""
    result = array_of(trace, operand)
    return result if is_float(result) else array_of(trace, result, np.float64)


def is_float(array: Any) -> bool:
    return array.dtype.kind not in "biu"  # bfloat16 has no kind of its own
