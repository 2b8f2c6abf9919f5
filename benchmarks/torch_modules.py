"""The models and the kernels as torch modules. Each gives what its ONNX form gives."""

import torch
from torch.nn import functional


class Computing(torch.nn.Module):
    """Calls `function(inner, *inputs)`, where `inner` holds the weights."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs):
        return self.function(self.inner, *inputs)


def _first_output(model, x):
    return model(x)[0]


def _embed(model, ids, mask, kinds):
    return model(ids, attention_mask=mask, token_type_ids=kinds)[0]


def _predict(model, ids):
    return model(ids, use_cache=False)[0]


def _next_token(model, ids, *past):
    from transformers import DynamicCache

    cache = DynamicCache()
    for number in range(len(past) // 2):
        cache.update(*past[2 * number : 2 * number + 2], number)
    logits = model(ids, past_key_values=cache, use_cache=True)[0]
    return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


_MODELS = {
    "minilm": ("BertModel", _embed),
    "resnet-50": ("ResNetForImageClassification", _first_output),
    "vit-b16": ("ViTForImageClassification", _first_output),
    "distilgpt2": ("GPT2LMHeadModel", _predict),
    "distilgpt2-cached": ("GPT2LMHeadModel", _next_token),
    "whisper-tiny": ("WhisperModel", _first_output),
}


def import_classes(maker, name, *_):
    """transformers imports a model's code only when its class is named."""
    if maker == "pretrained":
        import transformers

        return getattr(transformers, _MODELS[name][0])
    return None


def pretrained(name, folder):
    model = import_classes("pretrained", name).from_pretrained(folder, dtype=torch.float32)
    return Computing(model.encoder if name == "whisper-tiny" else model, _MODELS[name][1])


def _norm(weights, x, y):
    return functional.layer_norm(x + y, x.shape[-1:], weights[0], weights[1], 1e-5)


_KERNELS = {
    "bias_gelu": lambda weights, x: functional.gelu(x + weights[0]),
    "softmax": lambda _, x: torch.softmax(x, -1),
    "add_norm": _norm,
    "moments": lambda _, x: torch.var_mean(x, 0, correction=0, keepdim=True),
    "linear_relu": lambda weights, x: torch.relu(functional.linear(x, weights[0], weights[1])),
    "attention": lambda _, q, k, v: functional.scaled_dot_product_attention(q, k, v),
    "scale_shift": lambda _, x: x * 2 + 1,
}


def kernel(name, weights):
    held = (torch.nn.Parameter(torch.from_numpy(w), requires_grad=False) for w in weights)
    return Computing(torch.nn.ParameterList(held), _KERNELS[name])
