"""Element types and tensor types."""

import enum
import importlib
from typing import Any, TypeAlias

import attrs
import numpy as np
import numpy.typing as npt

from treadle._errors import IRError, UnsupportedError
from treadle._forks import unlocked_property
from treadle.ir._indices._addressing import Shape, format_shape
from treadle.ir._indices._index import MAX_RANK, Index, Symbolic, product, variables

Array: TypeAlias = npt.NDArray[Any]
"""A NumPy array of any dtype."""


class DType(enum.Enum):
    """The type of one element."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    def __init__(self, name: str) -> None:
        stand_in = np.dtype(name.replace("bfloat", "float"))  # NumPy gives bfloat16 the kind "V"
        self.kind: str = stand_in.kind
        self.itemsize: int = stand_in.itemsize

    @unlocked_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            importlib.import_module("ml_dtypes")  # it registers the name, in about a second
        return np.dtype(str(self))

    def __str__(self) -> str:
        return self.value

    @property
    def accumulator(self) -> "DType":
        """What sums of this type are kept in: float32 for the 16-bit floats, else itself."""
        return DType.FLOAT32 if self.kind == "f" and self.itemsize == 2 else self

    @property
    def real(self) -> "DType":
        """The type of each part of a complex number. Any other type is its own."""
        return DType(f"float{4 * self.itemsize}") if self.kind == "c" else self

    @property
    def complex(self) -> "DType":
        """The complex type that NumPy promotes this type to."""
        is_single = self.real.itemsize <= (4 if self.real.kind == "f" else 2)
        return DType.COMPLEX64 if is_single else DType.COMPLEX128

    @classmethod
    def of(cls, dtype: npt.DTypeLike) -> "DType":
        """The element type for a NumPy dtype of either byte order."""
        name = np.dtype(dtype).name
        try:
            return cls(name)
        except ValueError:
            known = ", ".join(member.value for member in cls)
            raise UnsupportedError(f"dtype {name} is not supported; these are: {known}") from None


def _checked_shape(extents: Shape) -> Shape:
    if len(extents) > MAX_RANK:
        raise UnsupportedError(f"rank {len(extents)} is above the limit of {MAX_RANK}")
    for extent in extents:
        is_number = type(extent) is int and extent >= 0
        if not (is_number or (isinstance(extent, Symbolic) and not variables(extent))):
            raise IRError(
                f"{extent!r} cannot be an extent. Give an int of zero or more, or a"
                " treadle.ir.Size for an axis of any length."
            )
    return tuple(extents)


@attrs.frozen
class TensorType:
    """A dtype and a shape. Each extent is an integer or an expression over sizes."""

    dtype: DType
    shape: Shape = attrs.field(converter=_checked_shape)

    def __attrs_post_init__(self) -> None:
        if type(self.dtype) is not DType:
            raise IRError(f"{self.dtype!r} is not a DType. treadle.ir.DType.of converts NumPy's.")

    @property
    def size(self) -> Index:
        return product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"
