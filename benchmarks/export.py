"""Export one of the benchmark's models to FOLDER/model.onnx.

usage: python benchmarks/export.py NAME FOLDER
"""

import sys
import tempfile
from pathlib import Path

import torch
from models import DECODER, EXPORTED, download
from torch_modules import pretrained


def signature(name: str, module: torch.nn.Module) -> tuple[tuple, dict]:
    """Example inputs, and the exporter's options for them."""
    if name == DECODER:
        config, past = module.inner.config, {2: torch.export.Dim("past", max=1000)}
        shape = 1, config.n_head, 9, config.n_embd // config.n_head
        cache = [torch.randn(shape) for _ in range(2 * config.n_layer)]
        shapes = {"inputs": (None, *[past] * len(cache))}
        return (torch.randint(1000, (1, 1)), *cache), {"dynamic_shapes": shapes}
    if name == "distilgpt2":
        return (torch.randint(1000, (1, 128)),), {}
    return (torch.randn((1, 80, 3000) if name == "whisper-tiny" else (1, 3, 224, 224)),), {}


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in EXPORTED:
        sys.exit(f"{__doc__.strip().splitlines()[-1]}\nThe names are {', '.join(EXPORTED)}.")
    name, folder = sys.argv[1], Path(sys.argv[2])
    module = pretrained(name, download(name)).eval()
    examples, options = signature(name, module)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        torch.onnx.export(module, examples, Path(draft, "model.onnx"), verbose=False, **options)
        for file in sorted(Path(draft).iterdir(), reverse=True):  # model.onnx last: it means done
            file.replace(folder / file.name)
