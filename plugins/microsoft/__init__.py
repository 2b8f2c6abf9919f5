"""The float ops of ONNX Runtime's own domain, `com.microsoft`."""

from treadle.pipeline import Converter, hook
from treadle.plugins.microsoft import _attention, _fused, _grouped, _norms, _rotary

TREADLE_API = 1


@hook
def treadle_converters() -> list[Converter]:
    modules = (_attention, _fused, _grouped, _norms, _rotary)
    table = {f"com.microsoft.{op}": f for module in modules for op, f in module.CONVERTERS.items()}
    # ONNX Runtime keeps this one in the default domain, though the standard has no such op.
    table["SimplifiedLayerNormalization"] = _norms.simplified_layer_norm
    return [Converter("onnx", op, function) for op, function in table.items()]
