"""Small versions of five `transformers` architectures compile whole, and match eager torch."""

import pytest
import torch
import transformers
from torch.testing import assert_close

LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 48, "initializer_range": 0.2}


def bert():
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **LAYERS))
    mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()
    return model, {"input_ids": torch.randint(50, (2, 9)), "attention_mask": mask}


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    for name, statistic in model.named_buffers():
        if "running" in name:
            statistic.uniform_(0.5, 1.5)
    return model, {"pixel_values": torch.randn(1, 3, 30, 26)}


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, **LAYERS)
    model = transformers.ViTForImageClassification(config)
    return model, {"pixel_values": torch.randn(2, 3, 16, 16)}


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2, initializer_range=0.2
    )
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(50, (1, 11))}


def whisper():
    config = transformers.WhisperConfig(
        num_mel_bins=8,
        max_source_positions=10,
        d_model=32,
        encoder_layers=1,
        encoder_attention_heads=2,
        encoder_ffn_dim=48,
        init_std=0.2,
    )
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    return model, {"input_features": torch.randn(1, 8, 20)}


@pytest.mark.parametrize("make", [bert, resnet, vit, gpt2, whisper])
@torch.no_grad()
def test_a_model_is_one_part_that_matches_eager(make, compiled, runs):
    model, inputs = make()
    model.eval()
    assert_close(compiled(model)(**inputs)[0], model(**inputs)[0])
    assert len(runs) == 1
