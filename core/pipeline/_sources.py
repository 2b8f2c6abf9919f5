"""The digest of the source code that shaped a program."""

import ast
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle.pipeline._registry import registry

_SUFFIXES = (".py", ".c", ".h", ".cl", ".cu", ".yaml", ".json", ".so")
_IMPORTED = time.time()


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
                others = _companions(root, parts[0]) if parts[0] != "treadle" and depth == 1 else []
                roots.update(dict.fromkeys([root, *others]))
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


@functools.cache
def _companions(root: Path, name: str) -> list[Path]:
    """The modules and packages beside a plugin's that it imports, and that ship with it."""
    distribution = registry().distributions.get(name)
    shipped = {file.parts[0] for file in (distribution and distribution.files) or ()}
    if root.name not in shipped and root.parent.name in ("site-packages", "dist-packages"):
        return []
    found = [root]
    for known in found:
        for imported in sorted({each for path in _files(known) for each in _imports(Path(path))}):
            for path in (root.with_name(imported), root.with_name(f"{imported}.py")):
                # An editable install lists none of its source.
                ours = path.name in shipped or root.name not in shipped
                if ours and imported != "treadle" and path.exists() and path not in found:
                    found.append(path)
    return found[1:]


def _imports(path: Path) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
    except (OSError, SyntaxError, ValueError):  # a template, say, which nothing imports
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]
