"""Export one of the benchmark's models from Hugging Face to FOLDER/model.onnx.

usage: python benchmarks/export.py NAME FOLDER
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers


class FirstOutput(torch.nn.Module):
    def __init__(self, inner, **options):
        super().__init__()
        self.inner, self.options = inner, options

    def forward(self, x):
        return self.inner(x, **self.options)[0]


def classifier(name):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return FirstOutput(model), torch.randn(1, 3, 224, 224)


def decoder(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return FirstOutput(model, use_cache=False), torch.randint(1000, (1, 128))


def listener(name):
    model = transformers.WhisperModel.from_pretrained(name)
    return FirstOutput(model.encoder), torch.randn(1, 80, 3000)


MODULES = {
    "resnet-50": (classifier, "microsoft/resnet-50"),
    "vit-b16": (classifier, "google/vit-base-patch16-224"),
    "distilgpt2": (decoder, "distilbert/distilgpt2"),
    "whisper-tiny": (listener, "openai/whisper-tiny"),
}

if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in MODULES:
        sys.exit(f"{__doc__.strip().splitlines()[-1]}\nThe names are {', '.join(MODULES)}.")
    (make, source), folder = MODULES[sys.argv[1]], Path(sys.argv[2])
    module, example = make(source)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        torch.onnx.export(module.eval(), (example,), Path(draft, "model.onnx"), verbose=False)
        for file in sorted(Path(draft).iterdir(), reverse=True):  # model.onnx last: it means done
            file.replace(folder / file.name)
