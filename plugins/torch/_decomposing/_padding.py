"""Give `nn.TransformerEncoder` the zeros that eager mode has at padded positions.

In inference, eager torch drops the padding and runs the layers on a nested tensor. While compiling,
torch takes another branch, because the choice depends on the mask's values. Dynamo's graph still
records which module each op came from, so the choice can be made again, inside the graph.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node

from treadle.plugins.torch._decomposing._encoder import KEY_PADDING


def _layer_without_padding(x: Tensor, *rest: Any) -> Any:
    """Eager torch drops the padding only if, in every sequence, all of it is at the end."""
    padded = rest[-2].bool()
    has_gap = (padded[:, :-1] & ~padded[:, 1:]).any()
    dropped = (padded & ~has_gap).unsqueeze(-1)
    result = torch._transformer_encoder_layer_fwd(x.masked_fill(dropped, 0), *rest)
    return result.masked_fill(dropped, 0)


def _calling_encoder(layer: Node) -> nn.TransformerEncoder | None:
    """The encoder that holds this layer's weights, if the layer was called from it."""
    weight = layer.args[3]
    source = getattr(weight, "_dynamo_source", None)  # such as `self.layers[0].self_attn.weight`
    # Each key is a module's id, with a suffix from its second call on.
    callers = {key.partition("@")[0] for key in layer.meta.get("nn_module_stack", ())}
    while source := getattr(source, "base", None):
        owner = InstructionTranslator.current_tx().output.resolve_source_value(source)
        if isinstance(owner, nn.TransformerEncoder) and str(id(owner)) in callers:
            return owner
    return None


def _drops_padding(layer: Node) -> bool:
    if layer.target is not torch._transformer_encoder_layer_fwd or layer.args[-1] != KEY_PADDING:
        return False
    encoder = _calling_encoder(layer)
    if encoder is None or type(encoder).forward is not nn.TransformerEncoder.forward:
        return False
    return bool(getattr(encoder, "use_nested_tensor", False))


def drop_encoder_padding(module: GraphModule) -> None:
    """Rewrite the layers in a graph that Dynamo captured."""
    for layer in filter(_drops_padding, module.graph.nodes):
        layer.target = _layer_without_padding
    module.recompile()
