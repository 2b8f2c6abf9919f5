"""Export the benchmark's models from Hugging Face to ONNX. Needs the `export` extra.

usage: python benchmarks/export.py FOLDER
"""

import sys
from pathlib import Path

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return self.inner(x, **self.options)[0]


def modules():
    """The name, the module and an input of each model."""
    images = transformers.AutoModelForImageClassification
    image = torch.randn(1, 3, 224, 224)
    yield "resnet-50", FirstOutput(images.from_pretrained("microsoft/resnet-50")), image
    yield "vit-b16", FirstOutput(images.from_pretrained("google/vit-base-patch16-224")), image
    decoder = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    yield "distilgpt2", FirstOutput(decoder, use_cache=False), torch.randint(1000, (1, 128))
    whisper = transformers.WhisperModel.from_pretrained("openai/whisper-tiny")
    yield "whisper-tiny", FirstOutput(whisper.encoder), torch.randn(1, 80, 3000)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__.strip().splitlines()[-1])
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, module, example in modules():
        torch.onnx.export(module.eval(), (example,), folder / f"{name}.onnx", verbose=False)
