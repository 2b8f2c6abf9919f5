"""Let each pickler treat a decorated function as it would have treated the plain one.

The function's name leads to its compiled form, so `pickle` would refuse the original. To give just
the name would fail cloudpickle, which sends the code of a script's or a notebook's functions. So a
decorated function is pickled through references. A reference is an empty function with a name of
its own, such as `f._code_reference`. `pickle` finds it by that name, and cloudpickle sends it with
its attributes.
"""

import sys
from collections.abc import Iterable
from typing import Any


class Decorated:
    """What a decorator puts in place of a function."""

    __qualname__: str

    def _code(self) -> Any:
        """The plain functions that it is made from."""
        raise NotImplementedError

    @property
    def _name_reference(self) -> Any:
        """It holds nothing, so it can be unpickled first, and `revive` can tell how it came."""
        return self._reference("_name_reference", None)

    @property
    def _code_reference(self) -> Any:
        """Its attribute `code` holds the plain functions."""
        return self._reference("_code_reference", self._code())

    def _reference(self, attribute: str, code: Any) -> Any:
        def reference() -> None:
            pass

        reference.__module__ = self.__module__
        reference.__qualname__ = f"{self.__qualname__}.{attribute}"
        vars(reference)["code"] = code
        return vars(self).setdefault(attribute, reference)  # each access must give the same one


def _look_up(module: str, path: Iterable[str]) -> Any:
    found: object = sys.modules.get(module)
    for part in path:
        found = getattr(found, part, None)
    return found


def named_like(function: Any) -> Any:
    """What the function's module holds under the function's name, if anything."""
    return _look_up(function.__module__, getattr(function, "__qualname__", "").split("."))


def revive(kind: type[Decorated], name_reference: Any) -> Any:
    """The decorated function itself if it came by its name, and else one to be filled in."""
    if name_reference is not None:
        *path, attribute = name_reference.__qualname__.split(".")
        holder = _look_up(name_reference.__module__, path)
        if getattr(holder, attribute, None) is name_reference:
            return holder
    return kind.__new__(kind)
