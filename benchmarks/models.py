"""The real models, downloaded or exported on first use, and cases for them or for any ONNX file."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import platformdirs
from cases import Arrays, Case

DECODER = "distilgpt2-cached"
SOURCES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet-50": "microsoft/resnet-50",
    "vit-b16": "google/vit-base-patch16-224",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper-tiny": "openai/whisper-tiny",
    DECODER: "distilbert/distilgpt2",
}
MODELS = tuple(name for name in SOURCES if name != DECODER)
EXPORTED = tuple(name for name in SOURCES if name != "minilm")
FOLDER = platformdirs.user_cache_path("treadle-benchmarks")
PAST, TOKENS = 120, 16  # so that the decoder's cache has about as many places as the others' inputs


def _fetch(source: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    with contextlib.suppress(FileNotFoundError):
        return Path(hf_hub_download(source, file, local_files_only=True))
    return Path(hf_hub_download(source, file))


def download(name: str) -> Path:
    """The folder that transformers loads a model from."""
    _fetch(SOURCES[name], "config.json")
    return _fetch(SOURCES[name], "model.safetensors").parent


def locate(name: str) -> Path:
    """The ONNX file of one of `SOURCES`, or the file named."""
    if name == "minilm":
        return _fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if name not in EXPORTED:
        return Path(name)
    path = FOLDER / name / "model.onnx"
    if not path.exists():
        command = [sys.executable, Path(__file__).with_name("export.py"), name, path.parent]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return path


def make_feeds(path: Path, sizes: tuple[int, int]) -> Arrays:
    """Seeded inputs. Where the model leaves the batch and the length open, they are `sizes`."""
    graph = onnx.load(path, load_external_data=False).graph
    random, feeds = np.random.default_rng(0), {}
    defaults = {tensor.name for tensor in graph.initializer}
    for info in (info for info in graph.input if info.name not in defaults):
        kind = info.type.tensor_type
        shape = [dim.dim_value or sizes[min(k, 1)] for k, dim in enumerate(kind.shape.dim)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if dtype.kind == "f":
            feeds[info.name] = random.standard_normal(shape).astype(dtype)
        elif "mask" in info.name or "type" in info.name:
            feeds[info.name] = np.full(shape, "mask" in info.name, dtype)
        else:
            feeds[info.name] = random.integers(1000, 30000, shape).astype(dtype)
    return feeds


def model_case(name: str, sizes: tuple[int, int]) -> Case:
    path, module = locate(name), None
    if name in SOURCES:
        module = "pretrained", name, download(name)
        # No engine's start should wait for the disk. The oracle's run reads the ONNX file.
        (module[-1] / "model.safetensors").read_bytes()
    return Case(make_feeds(path, sizes), onnx=path, module=module)


def decoder_case() -> Case:
    path = locate(DECODER)
    return Case(make_feeds(path, (1, PAST)), onnx=path, tokens=TOKENS)


def dynamic_case(sizes: tuple[int, int]) -> Case:
    path = locate("minilm")
    return Case(make_feeds(path, sizes), onnx=path, first_feeds=make_feeds(path, (2, 19)))
