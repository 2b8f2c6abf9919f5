"""The disk cache: checksummed files, written atomically, within a size limit."""

import contextlib
import hashlib
import os
import re
import tempfile
import warnings
from collections.abc import Callable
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


def read_entry(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    path = cache_directory() / f"{key}.treadle"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:32] != _checksum(key, data[32:]):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by last use
    return data[32:]


def write_entry(key: str, payload: bytes) -> None:
    """Store an entry. If the folder cannot take it, warn: the result is only slower starts."""
    folder, temporary = cache_directory(), None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(prefix=f"{key}.treadle.", dir=folder)
        with os.fdopen(handle, "wb") as file:
            file.write(_checksum(key, payload) + payload)
        os.replace(temporary, folder / f"{key}.treadle")
        evict(LIMIT_BYTES)
    except OSError as error:
        warnings.warn(f"Treadle cannot write its cache in {folder}: {error.strerror}", stacklevel=1)
    finally:
        if temporary:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The disk cache's bytes for a `digest`. If it has none, `make` them and store them."""
    if (payload := read_entry(key)) is None:
        write_entry(key, payload := make())
    return payload


def entries() -> list[tuple[float, int, str]]:
    """The (last use, size, path) of each entry, oldest first. Other files are not the cache's."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(cache_directory()) as files:
        for file in files:
            if _ENTRY.fullmatch(file.name):
                with contextlib.suppress(FileNotFoundError):
                    found.append((file.stat().st_mtime, file.stat().st_size, file.path))
    return sorted(found)


def evict(limit: int) -> int:
    """Remove the least recently used entries until `limit` bytes hold the rest; count them."""
    present, removed = entries(), 0
    excess = sum(size for _, size, _ in present) - limit
    for _, size, path in present:
        if excess <= 0 and limit:
            break
        Path(path).unlink(missing_ok=True)
        excess, removed = excess - size, removed + 1
    return removed
