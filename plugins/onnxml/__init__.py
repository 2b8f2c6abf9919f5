"""Classical machine learning: the ops of the domain `ai.onnx.ml` that work on numbers."""

from treadle.pipeline import Converter, hook
from treadle.plugins.onnxml import _ensembles, _features, _linear

TREADLE_API = 1


@hook
def treadle_converters() -> list[Converter]:
    table = {**_ensembles.CONVERTERS, **_features.CONVERTERS, **_linear.CONVERTERS}
    return [Converter("onnx", f"ai.onnx.ml.{op}", function) for op, function in table.items()]
