"""Read the arrays of `.npy` and `.npz` files. Nothing is ever unpickled."""

import contextlib
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from treadle._errors import InputError
from treadle.ir import Array, DType

_ARCHIVE_MAGIC = b"PK"


def read_array(path: str) -> Array:
    """The array that `np.save` wrote."""
    with _reporting(path, ".npy"), open(path, "rb") as file:
        if file.peek(2).startswith(_ARCHIVE_MAGIC):
            raise InputError(f"{path} is an archive; give it with no name, as in --input {path}")
        return _read(file, path)


def read_archive(path: str) -> dict[str, Array]:
    """The arrays that `np.savez` or `treadle run --output` wrote, by name."""
    arrays = {}
    with _reporting(path, ".npz"), open(path, "rb") as file:
        if file.peek(8).startswith(np.lib.format.MAGIC_PREFIX):
            raise InputError(f"{path} holds one array with no name; save it with np.savez")
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                if not member.endswith(".npy"):
                    raise InputError(f"{path} holds {member!r}, which is not a NumPy array")
                name = member.removesuffix(".npy")
                if name in arrays:
                    raise InputError(f"{path} holds two arrays named {name!r}")
                with archive.open(member) as stream:
                    arrays[name] = _read(stream, f"{name!r} in {path}")
    return arrays


def _read(stream: IO[bytes], title: str) -> Array:
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{title} holds pickled Python objects, which Treadle does not load. Save arrays of"
            " numbers; for a dict of them, write np.savez(file, **arrays)."
        ) from None
    # The format has no name for bfloat16, and np.save writes it as two raw bytes.
    return array.view(DType.BFLOAT16.numpy) if array.dtype == np.dtype("V2") else array


@contextlib.contextmanager
def _reporting(path: str, suffix: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # NumPy and zipfile let through whatever the damage causes
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        raise InputError(f"{path} is damaged or is not a {suffix} file: {error}") from None
