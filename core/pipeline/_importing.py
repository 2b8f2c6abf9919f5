"""What a plugin can add to the front ends: model formats, and ops of a front end."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
import numpy.typing as npt

from treadle.ir import Array, DType, Input, TensorType, Value


def _as_numpy(dtype: npt.DTypeLike | DType | None) -> np.dtype[Any] | None:
    if isinstance(dtype, DType):
        return dtype.numpy
    return None if dtype is None else np.dtype(dtype)


@attrs.frozen
class TensorInfo:
    """An input or output as a model declares it. An axis is a length, a name, or None if open."""

    name: str
    dtype: np.dtype[Any] | None = attrs.field(converter=_as_numpy)
    shape: tuple[int | str | None, ...] | None

    @property
    def is_narrow(self) -> bool:
        """Whether the dtype is one such as float8 or int4, which a graph sees as uint8."""
        return self.dtype is not None and is_narrow(self.dtype)


def is_narrow(dtype: np.dtype[Any] | type) -> bool:
    """Whether a dtype keeps each element in one byte, but is not bool, int8 or uint8."""
    return np.dtype(dtype).itemsize == 1 and np.dtype(dtype).kind not in "biuS"


@attrs.frozen
class ContainerInfo(TensorInfo):
    """A sequence of tensors, an optional tensor or an optional sequence, as an ONNX model has them.

    The caller sees a list or None. `dtype` and `shape` are those of the tensors in it.
    """

    is_sequence: bool
    is_optional: bool

    def item(self, position: int) -> TensorInfo:
        """The input that stands for one tensor. As in ONNX Runtime, a list may hold any shapes."""
        if self.is_sequence:
            return TensorInfo(f"{self.name}[{position}]", self.dtype, None)
        return TensorInfo(self.name, self.dtype, self.shape)

    @property
    def parts(self) -> tuple[TensorInfo, TensorInfo]:
        """The two vectors that a graph gives for this output.

        The first has the elements of all its tensors. The second starts with 0 for None and else
        with 1, and then has the rank and the extents of each tensor.
        """
        layout = TensorInfo(f"{self.name}.layout", np.int64, (None,))
        return TensorInfo(f"{self.name}.elements", self.dtype, (None,)), layout


class ModelInputs(dict[str, Value]):
    """The inputs of the call that a graph is built for, by name."""

    def __init__(self, values: Mapping[str, Value], observe: Callable[[Value], Array]) -> None:
        super().__init__(values)
        self._observe = observe
        self.random_state = Input(TensorType(DType.UINT64, (2,)), label="random state").output()
        """The seed that `load` was given, and a number that is new in each call."""
        self._lengths: Mapping[str, int] = {}

    def __missing__(self, name: str) -> Value:
        raise KeyError(f"there is no input {name!r}; this call has {list(self)}")

    def items_of(self, info: ContainerInfo) -> list[Value] | None:
        """The tensors in an input that is a sequence or an optional, or None if it is None."""
        if (length := self._lengths.get(info.name)) is None:
            return None
        return [self[info.item(position).name] for position in range(length)]

    def specialise(self, value: Value) -> Array:
        """What a value holds in this call. The graph then serves only calls that agree.

        Raises `UnsupportedError` if the value is computed from large arrays.
        """
        return self._observe(value)


class ImportedModel:
    """A model that has been read and checked, and can give a graph for any fitting inputs.

    A loaded model can be pickled if this can.
    """

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    weights: Mapping[str, Array]
    """`build` may add to these the arrays that it derives, but never changes one."""
    optional_inputs: tuple[TensorInfo, ...] = ()
    """Inputs with a default. `build` gets those that the call gives."""
    writes: Mapping[str, str] = {}
    """The input that each of these outputs is stored in, as with `writes` of `treadle.compile`.

    The feed for such an input must be a NumPy array.
    """

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        """The outputs by name, and by name the fixed input that stands for each weight used."""
        raise NotImplementedError(f"{type(self).__name__} must define build(self, inputs)")


def weight_input(name: str, array: Array) -> Value:
    """A fixed input of the array's type, labelled `name`. The array stays out of the graph."""
    return Input(TensorType(DType.of(array.dtype), array.shape), fixed=True, label=name).output()


@attrs.frozen
class Converter:
    """Builds graph IR for one op of one front end, such as `Relu` of `onnx`."""

    front_end: str
    op: str
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"{self.front_end}:{self.op}"


class Importer:
    """Reads one model format."""

    name: ClassVar[str]

    def accepts(self, source: object) -> bool:
        """Whether the source, a `Path` or an object in memory, is in this format."""
        raise NotImplementedError(f"{type(self).__name__} must define accepts(self, source)")

    def read(self, source: Any, converters: Mapping[str, Callable[..., Any]]) -> ImportedModel:
        """Read the model. `converters` are those of the front end that has this importer's name."""
        name = type(self).__name__
        raise NotImplementedError(f"{name} must define read(self, source, converters)")
