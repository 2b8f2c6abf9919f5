import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from encoder import Builder

EXAMPLE = Path(__file__).parent.parent / "examples" / "similarity.py"


@pytest.mark.parametrize("given", [".", "onnx", "onnx/model.onnx"])
@pytest.mark.slow
def test_the_example_finds_a_local_model_and_refuses_another_kind(minilm, tmp_path, given):
    b = Builder()
    (tmp_path / "onnx").mkdir()
    onnx.save(b.model(b.Relu(b.input("pixels", [3]))), tmp_path / "onnx" / "model.onnx")
    (tmp_path / "tokenizer.json").write_bytes((minilm / "tokenizer.json").read_bytes())
    command = [sys.executable, EXAMPLE, "--model", tmp_path / given]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("is not a sentence encoder: it takes pixels\n")
