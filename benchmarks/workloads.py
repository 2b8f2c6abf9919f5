"""The benchmark's models as ONNX files, and inputs for any such file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import platformdirs

EXPORTED = ("resnet-50", "vit-b16", "distilgpt2", "whisper-tiny")
MODELS = ("minilm", *EXPORTED)
FOLDER = platformdirs.user_cache_path("treadle-benchmarks")


def locate(name: str) -> Path:
    """The file of one of `MODELS`, downloaded or exported on first use, or the file named."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    if name not in EXPORTED:
        if not Path(name).is_file():
            sys.exit(f"error: {name} is neither a file nor one of {', '.join(MODELS)}")
        return Path(name)
    path = FOLDER / name / "model.onnx"
    if not path.exists():
        subprocess.run([sys.executable, Path(__file__).with_name("export.py"), name, path.parent])
    return path if path.exists() else sys.exit(f"error: {name} could not be exported")


def make_feeds(path: Path, sizes: tuple[int, int] = (1, 128)) -> dict[str, np.ndarray]:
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


def weight_bytes(path: Path) -> int:
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    sizes = (onnx.helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in tensors)
    return sum(size * int(np.prod(t.dims)) for size, t in zip(sizes, tensors, strict=True))
