"""NumPy's functions whose results have a length that the data may decide."""

from treadle.plugins.numpy._functions._sized_by_data import _histograms, _selecting, _sets

CONVERTERS = _selecting.CONVERTERS | _sets.CONVERTERS | _histograms.CONVERTERS
SIZED_BY_DATA = frozenset([*_selecting.CONVERTERS, *_sets.CONVERTERS, "bincount"])
"""If their operands are known while tracing, NumPy runs them."""
