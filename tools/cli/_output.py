"""The file that a command writes: checked before the work, and written whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from treadle import InputError


def check_output(
    path: Path | None, program: str, inputs: Sequence[str], pipeline: str | None
) -> None:
    """Refuse a path that cannot be a file, or that is one of the files which the command reads."""
    if path is None:
        return
    with _reporting(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no such folder")
    arrays = [*inputs, *(text.partition("=")[2] for text in inputs)]
    for source in filter(None, [program, program.rpartition(":")[0], *arrays, pipeline]):
        with contextlib.suppress(OSError):
            if path.samefile(source):
                raise InputError(f"cannot write {path}: this command reads it")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A link stays a link, and a pipe or a device is written to, not replaced."""
    with _reporting(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        real = Path(os.path.realpath(path))
        partial = real.with_name(f".treadle-{os.urandom(8).hex()}")
        # A rename would replace it all the same, and so would anything that root does.
        if real.exists() and not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222):
            raise InputError(f"cannot write {path}: it is read-only")
        try:
            with partial.open("xb") as stream:
                if real.exists():
                    shutil.copymode(real, partial)
                yield stream
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
