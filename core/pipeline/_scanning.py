"""Find what Python source may import, and which environment variables it may read.

Parsing a plugin's libraries would add seconds to every start, so the text is searched. That also
finds the imports in a docstring, which only makes a key cover more than it must.
"""

import re

import attrs

_IMPORT = re.compile(r"[\n;:][ \t]*import[ \t]+([\w., \t]+)")
_FROM = re.compile(r"from[ \t]+(\w+)[\w.]*[ \t]+import\b")
_IMPORT_CALL = re.compile(r"""(?:import_module|__import__)\(\s*(?:["'](\w+)[\w.]*["']\s*[,)])?""")
_QUOTED_WORD = re.compile(r"""["'](\w+)["'{%]""")


@attrs.define
class Mentions:
    """What the files of one package mention."""

    imports: set[str] = attrs.Factory(set)
    """Top-level names, wherever the statement stands."""
    computes_imports: bool = False
    """Whether it imports a module whose name is known only when it runs."""
    reads_environment: bool = False
    words: set[str] = attrs.Factory(set)
    """The strings that could be the name of a variable, or its first part."""

    def add(self, source: str) -> None:
        source = "\n" + re.sub(r"\\\r?\n", " ", source)
        self.imports.update(_FROM.findall(source))
        for listed in _IMPORT.findall(source):
            self.imports.update(re.findall(r"(?:^|,)\s*(\w+)", listed))
        for name in _IMPORT_CALL.findall(source):
            if name:
                self.imports.add(name)
            else:
                self.computes_imports = True
        self.reads_environment |= bool(re.search(r"environb?\b|getenv", source))
        self.words.update(_QUOTED_WORD.findall(source))

    def may_read(self, variable: str) -> bool:
        """`"MY_" + name` may stand for any variable that starts with `MY_`."""
        prefixes = (variable[: k + 1] for k, letter in enumerate(variable) if k and letter == "_")
        return self.reads_environment and not self.words.isdisjoint([variable, *prefixes])
