"""Let a public package list its names once, as `from ._file import name as name`.

Type checkers read that form as an export. `help` and `import *` need an `__all__` as well.
"""

from collections.abc import Mapping
from types import ModuleType


def public_names(namespace: Mapping[str, object]) -> list[str]:
    """The `__all__` for a package's globals."""
    names = (name for name, value in namespace.items() if not isinstance(value, ModuleType))
    return sorted(name for name in names if not name.startswith("_"))
