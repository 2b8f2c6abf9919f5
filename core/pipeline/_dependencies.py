"""The packages that a plugin imports, and the environment variables that they may read.

Nothing is imported to find them, and what a process has imported does not count. So a module that
a pass imports only when it runs is in the key both of a compile and of a start from the cache.
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import attrs

from treadle.pipeline._scanning import Mentions
from treadle.pipeline._sources import is_newer_than_process

# An installed package with more Python than this is not read: its metadata says what it needs.
_MOST_SOURCE_BYTES = 2 << 20
_MOST_HASHED_BYTES = 1 << 20  # a longer file is known by its size and time
_CODE_SUFFIXES = (".py", ".so", ".pyd")
_NO_DEPENDENCIES = {"treadle", "__main__", "__pycache__", *sys.stdlib_module_names}
_FIRST_ENVIRONMENT = dict(os.environ)


class EditedError(Exception):
    """This process may hold older code of the named package than its files do."""


@attrs.frozen
class Package:
    """A top-level package or module. `release` names its distribution and version, if any."""

    digest: str
    release: str | None
    mentions: Mentions


@attrs.frozen
class Dependencies:
    """`packages` has the plugins' own packages, and all that those import, directly or not."""

    packages: dict[str, Package]

    @classmethod
    def of(cls, names: Iterable[str]) -> "Dependencies":
        own = set(names)
        packages: dict[str, Package] = {}
        pending, seen = list(own), own | _NO_DEPENDENCIES
        while pending:
            name = pending.pop()
            if roots := _locate(name):
                packages[name] = _read_once(name, roots, name in own)
                pending += packages[name].mentions.imports - seen
                seen |= packages[name].mentions.imports
        return cls(dict(sorted(packages.items())))

    def is_current(self) -> bool:
        """Whether no file has changed since it was read, as one may before a late import."""
        try:
            return all(
                not is_newer_than_process(name, status.st_mtime)
                for name in self.packages
                for _, _, status in _files(_locate(name))
            )
        except OSError:
            return False

    def variables(self) -> dict[str, str]:
        """Digests, since a value may be a secret. A module may have read the earlier value."""
        readers = [p.mentions for p in self.packages.values() if p.mentions.reads_environment]
        return {
            name: _digest(ascii((_FIRST_ENVIRONMENT.get(name), os.environ.get(name))).encode())
            for name in sorted({*_FIRST_ENVIRONMENT, *os.environ} - {"_"})  # the shell sets it
            if any(reader.may_read(name) for reader in readers)
        }

    def installed(self) -> str | None:
        """A digest of every installed release, if some import could be of any of them."""
        if not any(package.mentions.computes_imports for package in self.packages.values()):
            return None
        folders = (info for entry in sys.path for info in Path(entry).glob("*.dist-info"))
        return _digest(ascii(sorted({info.name for info in folders})).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _locate(name: str) -> tuple[Path, ...]:
    """The module's file, or the package's folders. There are none if it cannot be imported."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a module that was put in `sys.modules` by hand
        file = getattr(sys.modules.get(name), "__file__", None)
        return (Path(file),) if file else ()
    if spec and spec.submodule_search_locations:
        return tuple(map(Path, spec.submodule_search_locations))
    return (Path(spec.origin),) if spec and spec.has_location and spec.origin else ()


def _files(roots: Iterable[Path]) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each file's path, its path within its root, and its status. A package's data counts too."""
    for root in roots:
        if not root.is_dir():
            archive = next(path for path in (root, *root.parents) if path.exists())  # or itself
            yield str(archive), "", archive.stat()
            continue
        # Any folder can be imported as a namespace package, so only the code in one counts.
        is_regular = (root / "__init__.py").exists()
        for folder, inner, names in os.walk(root, followlinks=is_regular):
            inner[:] = sorted(n for n in inner if n != "__pycache__" and not n.startswith("."))
            for name in sorted(names):
                path = os.path.join(folder, name)
                counts = not name.startswith(".") if is_regular else name.endswith(_CODE_SUFFIXES)
                if counts and os.path.isfile(path):
                    yield path, path.removeprefix(str(root)), os.stat(path)


@functools.cache
def _read_once(name: str, roots: tuple[Path, ...], is_plugin: bool) -> Package:
    files, owners = list(_files(roots)), _owners(name, roots)
    if any(is_newer_than_process(name, status.st_mtime) for _, _, status in files):
        raise EditedError(name)
    source_bytes = sum(status.st_size for path, _, status in files if path.endswith(".py"))
    is_read = is_plugin or not owners or source_bytes <= _MOST_SOURCE_BYTES
    digest, mentions = hashlib.sha256(), Mentions()
    for path, inner, status in files:
        is_source = path.endswith(".py")
        if is_read and (is_source or status.st_size <= _MOST_HASHED_BYTES):
            content = Path(path).read_bytes()
            if is_source:
                mentions.add(content.decode("utf-8-sig", errors="replace"))
        else:
            content = f"{status.st_size} {status.st_mtime_ns}".encode()
        digest.update(os.fsencode(inner) + b"\0" + hashlib.sha256(content).digest())
    # An extension module has no text to search, so then the metadata has to say as well.
    if not is_read or any(path.endswith((".so", ".pyd")) for path, _, _ in files):
        mentions.imports.update(name for owner in owners for name in _required_packages(owner))
    release = ", ".join(sorted(map(_release, owners))) or None
    return Package(digest.hexdigest(), release, mentions)


def _release(distribution: importlib.metadata.Distribution) -> str:
    metadata = distribution.metadata
    return " ".join(metadata[field] for field in ("Name", "Version") if field in metadata)


def _owners(name: str, roots: Iterable[Path]) -> list[importlib.metadata.Distribution]:
    """The distribution of that name, or else those that list the package among their files."""
    if named := next(iter(importlib.metadata.distributions(name=name)), None):
        return [named]
    return [
        importlib.metadata.PathDistribution(info)
        for root in roots
        for info, record in _records(root.parent).items()
        if f"\n{root.name}/" in record or f"\n{root.name}," in record
    ]


@functools.lru_cache(4)
def _records(folder: Path) -> dict[Path, str]:
    """As text, since `importlib.metadata.packages_distributions` takes a second to parse them."""
    return {
        record.parent: "\n" + record.read_text("utf-8", "replace")
        for record in folder.glob("*.dist-info/RECORD")
    }


def _required_packages(distribution: importlib.metadata.Distribution) -> Iterator[str]:
    """The top-level packages of the installed distributions that it always needs."""
    for requirement in distribution.requires or ():
        name = re.match(r"[\w.-]+", requirement)
        if not name or re.search(r"\bextra\s*==", requirement):
            continue
        for required in importlib.metadata.distributions(name=name[0]):
            yield re.sub(r"[-.]", "_", name[0].lower())  # an editable install lists no files
            yield from (required.read_text("top_level.txt") or "").split()
            yield from re.findall(r"(?m)^(\w+)(?:/|\.py,)", required.read_text("RECORD") or "")
