"""A folder of other people's models: each NAME.onnx with its feeds in NAME.npz.

If there is a NAME.other.npz with other shapes, the program for all shapes is compiled on that, and
must then serve NAME.npz with no compile.
"""

from pathlib import Path

import numpy as np
from cases import Arrays, Case


def names_in(folder: Path) -> list[str]:
    return [path.stem for path in sorted(folder.glob("*.onnx"))]


def _feeds(path: Path) -> Arrays:
    with np.load(path) as arrays:
        return dict(arrays)


def zoo_case(folder: Path, name: str) -> Case:
    feeds, other = _feeds(folder / f"{name}.npz"), folder / f"{name}.other.npz"
    first_feeds = _feeds(other) if other.exists() else feeds
    return Case(feeds, onnx=folder / f"{name}.onnx", first_feeds=first_feeds)
