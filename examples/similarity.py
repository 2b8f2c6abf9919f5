"""Embed sentences with all-MiniLM-L6-v2 and print how alike they are."""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation

import treadle

NAME = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # what the model was published to read
SENTENCES = [
    "The cat sleeps on the warm windowsill.",
    "A kitten is napping in the sun.",
    "The compiler fuses two loops into one.",
    "Merging loops makes the generated code faster.",
]


def similarities(states, mask):
    """Average each sentence's token states, and take the cosine of each pair."""
    weights = mask[:, :, None].astype(states.dtype)
    vectors = (states * weights).sum(1) / weights.sum(1)
    vectors = vectors / np.sqrt((vectors * vectors).sum(-1, keepdims=True))
    return vectors @ vectors.T


def locate(model: str) -> tuple[Path, Path]:
    """The ONNX file and the tokenizer, from a folder, a file, or a name on Hugging Face."""
    path = Path(model).expanduser()
    if path.exists():
        home = path if path.is_dir() else path.parent
        folders = [home, home.resolve().parent]  # the model is often in an onnx folder
        graphs = [path] if path.is_file() else [path / "onnx/model.onnx", path / "model.onnx"]
        graph = next((file for file in graphs if file.is_file()), graphs[-1])
        for folder in folders:
            if (folder / "tokenizer.json").is_file():
                return graph, folder / "tokenizer.json"
        sys.exit(f"error: there is no tokenizer.json in {folders[0]}")
    if model.count("/") != 1 or model.startswith((".", "/", "~")) or model.endswith(".onnx"):
        sys.exit(f"error: there is no file or folder {model}")
    try:
        graph, tokenizer = (
            hf_hub_download(model, f) for f in ("onnx/model.onnx", "tokenizer.json")
        )
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        sys.exit(f"error: cannot download {model} ({reason}). Give a local copy with --model PATH.")
    return Path(graph), Path(tokenizer)


def tokenise(file: Path, sentences: list[str]) -> dict[str, np.ndarray]:
    try:
        tokenizer = Tokenizer.from_file(str(file)).compile()
    except Exception as error:
        sys.exit(f"error: {file} is damaged or is not a tokenizer: {error}")
    for number, sentence in enumerate(sentences, 1):
        if len(tokenizer.encode(sentence, padding=None, truncation=None)) > MAX_TOKENS:
            print(f"note: sentence {number} was cut to {MAX_TOKENS} tokens", file=sys.stderr)
    encoded = tokenizer.encode_batch(
        sentences, padding=Padding(), truncation=Truncation(MAX_TOKENS)
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(e, f) for e in encoded], np.int64) for name, f in fields.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=NAME, help="a name on Hugging Face, or a path")
    parser.add_argument("--backend", help="cpu (the default), opencl, cuda or gpu")
    options = parser.parse_args()

    graph, tokenizer = locate(options.model)
    feeds = tokenise(tokenizer, options.sentences)
    model = treadle.load(graph, backend=options.backend)
    if others := [info.name for info in model.inputs if info.name not in feeds]:
        sys.exit(f"error: {graph} is not a sentence encoder: it takes {', '.join(others)}")
    states, *_ = model.run({info.name: feeds[info.name] for info in model.inputs}).values()
    scores = treadle.jit(similarities, backend=options.backend)(states, feeds["attention_mask"])

    print("   " + "".join(f"{number:>7}" for number in range(1, len(scores) + 1)))
    for number, (row, sentence) in enumerate(zip(scores, options.sentences, strict=True), 1):
        print(f"{number:>3}{''.join(f'{score:7.3f}' for score in row)}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except treadle.TreadleError as error:
        sys.exit(f"error: {error}")
