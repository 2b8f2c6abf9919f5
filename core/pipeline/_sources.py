"""The digest of the source code that shaped a program."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

_SUFFIXES = {".py", ".c", ".h", ".cl", ".cu", ".yaml", ".json", ".so"}


def source_digests(modules: Iterable[str]) -> list[str] | None:
    """Digests that cover the packages of these modules, or None if one has no source file."""
    roots: dict[str, None] = {}
    for name in sorted(modules):
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            module = sys.modules.get(".".join(parts[:depth]))
            if file := getattr(module, "__file__", None):
                roots[str(Path(file).parent) if hasattr(module, "__path__") else file] = None
            elif depth == len(parts):
                return None
    outermost = [r for r in roots if not any(str(parent) in roots for parent in Path(r).parents)]
    try:
        return [_digest_tree(root) for root in outermost]
    except OSError:
        return None


@functools.cache
def _digest_tree(root: str) -> str:
    top, digest = Path(root), hashlib.sha256()
    for path in (
        sorted(p for p in top.rglob("*") if p.suffix in _SUFFIXES) if top.is_dir() else [top]
    ):
        digest.update(f"{path.relative_to(top)}\0".encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
