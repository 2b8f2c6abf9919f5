"""The disk cache: private, checksummed files, written atomically, within a size limit.

Entries are code that will run, so a folder or a file that another user could have written is not
used. Names are opened relative to the folder that was checked, so it cannot be swapped meanwhile.
"""

import contextlib
import errno
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

LIMIT_BYTES = 1 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}\.treadle(\.\w+)?")  # the suffix marks a write under way


def cache_directory() -> Path:
    chosen = os.environ.get("TREADLE_CACHE_DIR")
    if not chosen:
        return platformdirs.user_cache_path("treadle")
    return Path(os.path.expanduser(chosen))  # unlike Path's, it leaves an unknown ~user as it is


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _distrust(status: os.stat_result) -> str | None:
    if status.st_uid != os.geteuid():
        return "another user owns it; set TREADLE_CACHE_DIR to a folder of your own"
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return "other users can write to it; run 'chmod 700' on it, or set TREADLE_CACHE_DIR"
    return None


@contextlib.contextmanager
def _opened(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    handle = os.open(path, flags, 0o600, dir_fd=folder)
    try:
        yield handle
    finally:
        os.close(handle)


@contextlib.contextmanager
def _trusted_folder() -> Iterator[int]:
    with _opened(cache_directory(), os.O_RDONLY | os.O_DIRECTORY) as folder:
        if reason := _distrust(os.fstat(folder)):
            raise PermissionError(errno.EACCES, reason)
        yield folder


def read_entry(key: str) -> bytes | None:
    """The entry, or None if it is missing, damaged or not to be trusted."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # opening a pipe would wait for ever
    try:
        with _trusted_folder() as folder, _opened(f"{key}.treadle", flags, folder) as handle:
            status = os.fstat(handle)
            if _distrust(status) or not stat.S_ISREG(status.st_mode):
                return None
            with open(handle, "rb", closefd=False) as file:
                checksum, payload = file.read(32), file.read(min(status.st_size, LIMIT_BYTES))
            if checksum != _checksum(key, payload):
                return None
            with contextlib.suppress(OSError):
                os.utime(handle)  # eviction goes by last use
            return payload
    except OSError:
        return None


def write_entry(key: str, payload: bytes) -> None:
    """Store an entry. If the folder cannot take it, warn: the result is only slower starts."""
    path, data = cache_directory(), _checksum(key, payload) + payload
    try:
        if len(data) > LIMIT_BYTES:  # it would push out all the others, and then go itself
            raise OSError(errno.EFBIG, "an entry is larger than the whole cache")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Another process may clear the cache in the middle of a write.
        with contextlib.suppress(FileNotFoundError), _trusted_folder() as folder:
            _replace(folder, f"{key}.treadle", data)
            _evict(folder, LIMIT_BYTES)
    except OSError as error:
        warnings.warn(f"Treadle cannot write its cache in {path}: {error.strerror}", stacklevel=1)


def _replace(folder: int, name: str, data: bytes) -> None:
    """Nothing is synced: what a power cut leaves of an entry fails its checksum."""
    temporary = f"{name}.{os.urandom(8).hex()}"
    try:
        with (
            _opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as handle,
            open(handle, "wb", closefd=False) as file,
        ):
            file.write(data)
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The disk cache's bytes for a `digest`. If it has none, `make` them and store them."""
    if (payload := read_entry(key)) is None:
        write_entry(key, payload := make())
    return payload


def entries() -> list[tuple[float, int, str]]:
    """The (last use, size, name) of each entry, oldest first. Other files are not the cache's."""
    with contextlib.suppress(FileNotFoundError), _trusted_folder() as folder:
        return _entries(folder)
    return []


def evict(limit: int) -> int:
    """Remove the least recently used entries until `limit` bytes hold the rest; count them."""
    with contextlib.suppress(FileNotFoundError), _trusted_folder() as folder:
        return _evict(folder, limit)
    return 0


def _entries(folder: int) -> list[tuple[float, int, str]]:
    found = []
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if not stat.S_ISDIR(status.st_mode):
                found.append((status.st_mtime, status.st_size, name))
    return sorted(found)


def _evict(folder: int, limit: int) -> int:
    present, removed = _entries(folder), 0
    excess = sum(size for _, size, _ in present) - limit
    for _, size, name in present:
        if excess <= 0 and limit:
            break
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        excess, removed = excess - size, removed + 1
    return removed
