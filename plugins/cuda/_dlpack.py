"""Ask a DLPack producer whether its array may be written. CuPy never looks."""

import ctypes
from typing import Any

_VERSIONED = b"dltensor_versioned"
_READ_ONLY, _IS_COPIED = 1, 2

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`, as dlpack.h declares it."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


def is_writeable(array: Any) -> bool:
    """Before DLPack 1.0 a producer could not say, so its arrays count as read-only, as in NumPy.

    JAX, whose arrays must never change, is such a producer.
    """
    try:
        capsule = array.__dlpack__(max_version=(1, 0))
    except TypeError:
        return False
    if not _is_capsule(capsule, _VERSIONED):
        return False
    return not _Header.from_address(_contents(capsule, _VERSIONED)).flags & (
        _READ_ONLY | _IS_COPIED
    )
