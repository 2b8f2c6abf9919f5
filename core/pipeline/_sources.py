"""The digest of the source code that shaped a program."""

import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

_SUFFIXES = (".py", ".c", ".h", ".cl", ".cu", ".yaml", ".json", ".so")
_IMPORTED = time.time()
_IMPORTED_EARLIER = frozenset(sys.modules)


def is_newer_than_process(package: str, changed: float) -> bool:
    """Whether a file of the package changed after this process may have read it."""
    read = min(_process_start(), _IMPORTED) if package in _IMPORTED_EARLIER else _IMPORTED
    return read < changed <= time.time()


@functools.cache
def _process_start() -> float:
    """Where the system does not say, the time of Treadle's import stands in."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    except (OSError, AttributeError, IndexError, ValueError):
        return _IMPORTED
    return boot + (ticks + 1) / os.sysconf("SC_CLK_TCK") if ticks else _IMPORTED


def source_digests(modules: Iterable[str]) -> list[str] | None:
    """Digests that cover the packages of these modules.

    None if one has no source file, or has been edited since this process may have read it.
    """
    roots: dict[Path, None] = {}
    for name in sorted(modules):
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            module = sys.modules.get(".".join(parts[:depth]))
            if file := getattr(module, "__file__", None):
                root = Path(file).parent if hasattr(module, "__path__") else Path(file)
                roots[root] = None
            elif depth == len(parts):
                return None
    outermost = [root for root in roots if roots.keys().isdisjoint(root.parents)]
    try:
        digests = [_digest_tree(root) for root in outermost]
    except OSError:
        return None
    return digests if all(digests) else None


def _files(root: Path) -> list[str]:
    """As strings, since every start lists some hundreds, and `Path` is several times slower."""
    if not root.is_dir():
        return [str(root)]
    found = []
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        found += [os.path.join(folder, name) for name in names if name.endswith(_SUFFIXES)]
    return sorted(found)


@functools.cache
def _digest_tree(root: Path) -> str:
    digest = hashlib.sha256()
    for path in _files(root):
        with open(path, "rb", buffering=0) as file:
            content, changed = file.readall(), os.fstat(file.fileno()).st_mtime
        if _IMPORTED < changed <= time.time():
            return ""
        digest.update(os.fsencode(path.removeprefix(str(root))) + b"\0")
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()
