"""The one source of identifiers in generated code."""

import re

_STEM = re.compile("[a-z]{1,16}")


class NameSupply:
    """Hands out `stem_0`, `stem_1`, ... in constant time each.

    A stem has no digit or underscore, so two names are equal only if stem and number are, and
    no keyword or built-in of C, OpenCL C or CUDA C++ has this form.
    """

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """A new name. A stem of anything but 1 to 16 lower-case ASCII letters becomes `x`."""
        if not _STEM.fullmatch(stem):
            stem = "x"
        count = self._counts.get(stem, 0)
        self._counts[stem] = count + 1
        return f"{stem}_{count}"

    def scope(self) -> "NameSupply":
        """A supply for a nested scope. Its names hide none that were handed out before."""
        nested = NameSupply()
        nested._counts = dict(self._counts)
        return nested
