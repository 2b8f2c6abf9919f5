"""Turn a plain Python or C function into a host call, with no class of its own.

A node refers to its function by a name that no other live function has. The hash and IR text use
that name, so a text can name only the functions that this process has wrapped.
"""

import ctypes
import itertools
import struct
import weakref
from _ctypes import CFuncPtr
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs

from treadle._errors import InputError, IRError
from treadle._forks import ProcessLock
from treadle.ir._fields import UNHASHED
from treadle.ir._graphs._graph import Value
from treadle.ir._graphs._host_call import HostCall
from treadle.ir._indices._index import Symbolic
from treadle.ir._indices._sizes import specialise
from treadle.ir._types import Array, TensorType

_C_SIGNATURE = "int f(void *const *arrays, const int64_t *extents)"
_CFunction = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)

_functions: weakref.WeakValueDictionary[str, "HostFunction"] = weakref.WeakValueDictionary()
_functions_lock = ProcessLock()


class HostFunction:
    """A Python or ctypes function as an op. Call it on values, or give it to `treadle.op`.

    `infer` takes the operands' values and the keywords, and gives the result's `TensorType`, or a
    tuple of them. A Python function takes the arrays and the same keywords.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        infer: Callable[..., TensorType | Sequence[TensorType]],
    ) -> None:
        if not (callable(function) and callable(infer)):
            raise InputError("HostFunction takes a function, and another that gives its types")
        self._function, self._infer = function, infer
        self._c_function = _as_c_function(function)
        self._name = _register(self, _name_of(function))

    @property
    def infer(self) -> Callable[..., TensorType | Sequence[TensorType]]:
        """The function that declares the results."""
        return self._infer

    def __call__(self, /, *operands: Value, **options: Any) -> Any:
        if not all(isinstance(operand, Value) for operand in operands):
            raise InputError(
                f"{self._name} takes values of a graph. For arrays, wrap it in treadle.op."
            )
        if options and self._c_function:
            raise InputError(f"the C function {self._name} takes no keywords; pass them as arrays")
        known = {name: _without_sizes(options[name]) for name in sorted(options)}
        outputs = FunctionCall(operands, self._name, known or None).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def __reduce__(self) -> Any:
        return HostFunction, (self._function, self._infer)

    def __repr__(self) -> str:
        return f"<host function {self._name}>"


def _without_sizes(option: Any) -> Any:
    """The function needs numbers, so a program is specialised to the sizes in its keywords."""
    if type(option) in (tuple, list):
        return type(option)(map(_without_sizes, option))
    return specialise(option) if isinstance(option, Symbolic) else option


def _as_c_function(function: Any) -> Any:
    """A ctypes function under the signature of host calls, or None for a Python function."""
    if not isinstance(function, CFuncPtr):
        return None
    declared = function.argtypes
    pointers = (ctypes._Pointer, ctypes.c_void_p, ctypes.c_char_p)
    if declared is not None and [issubclass(kind, pointers) for kind in declared] != [True, True]:
        raise InputError(
            f"a C function must have the signature {_C_SIGNATURE}. To call one with another"
            " signature, wrap a Python function that calls it."
        )
    if not (address := ctypes.cast(function, ctypes.c_void_p).value):
        raise InputError("the C function is a null pointer")
    return _CFunction(address)


def _name_of(function: object) -> str:
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
    if name is None:
        return type(function).__name__
    if isinstance(function, CFuncPtr) or not getattr(function, "__module__", None):
        return str(name)
    return f"{function.__module__}.{name}"


def _register(function: HostFunction, wanted: str) -> str:
    """The name that the function gets: the wanted one, or that with a number if it is taken."""
    names = itertools.chain([wanted], (f"{wanted}#{number}" for number in itertools.count(2)))
    with _functions_lock():
        name = next(name for name in names if name not in _functions)
        _functions[name] = function
    return name


@attrs.frozen
class FunctionCall(HostCall):
    """A call of the `HostFunction` that has the name `function`."""

    name: ClassVar[str] = "host-function"

    operands: tuple[Value, ...]
    function: str
    options: dict[str, Any] | None = None
    _target: HostFunction = attrs.field(init=False, repr=False, metadata=UNHASHED)

    @_target.default
    def _find_target(self) -> HostFunction:
        if (target := _functions.get(self.function)) is None:
            raise IRError(
                f"there is no host function {self.function!r}. Import the module that wraps it."
            )
        return target

    def infer(self) -> tuple[TensorType, ...]:
        declared = self._target._infer(*self.operands, **self.options or {})
        types = tuple(declared) if isinstance(declared, tuple | list) else (declared,)
        if not types or not all(isinstance(type_, TensorType) for type_ in types):
            raise IRError(
                f"the types of {self.function} must be a TensorType or a tuple of them, not"
                f" {declared!r}"
            )
        return types

    def compute(self, *operands: Array) -> Any:
        return self._target._function(*operands, **self.options or {})

    def compute_into(self, results: Sequence[Array], operands: Sequence[Array]) -> None:
        if (c_function := self._target._c_function) is None:
            HostCall.compute_into(self, results, operands)
            return
        arrays = [*operands, *results]
        addresses = [array.ctypes.data for array in arrays]
        extents = [extent for array in arrays for extent in array.shape]
        status = c_function(
            struct.pack(f"{len(addresses)}P", *addresses), struct.pack(f"{len(extents)}q", *extents)
        )
        if status:
            raise RuntimeError(f"the host call {self.function} failed with status {status}")

    @property
    def title(self) -> str:
        return self.function

    @property
    def symbol(self) -> str | None:
        target = self._target
        return getattr(target._function, "__name__", None) if target._c_function else None

    def _code(self) -> object:
        return self._target
