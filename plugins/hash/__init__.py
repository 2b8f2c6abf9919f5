"""The structural hash that keys every cache."""

from treadle.pipeline import Hasher, hook
from treadle.plugins.hash import _structural

TREADLE_API = 1


@hook
def treadle_hashers() -> list[Hasher]:
    return [_structural.StructuralHasher()]
