"""Time one program for all shapes of a text model, over programs for one shape each."""

import argparse
import logging
import statistics
import sys

import numpy as np
from turn import time_calls
from workloads import locate, make_feeds

import treadle

SHAPES = ((1, 7), (1, 128), (8, 33), (1, 512))


def ratios(path, backend: str, rounds: int) -> list[float]:
    general, special = (treadle.load(path, backend=backend, dynamic=d) for d in (True, False))
    cases = [make_feeds(path, shape) for shape in SHAPES]
    expected = [special.run(feeds) for feeds in cases]
    general.compile(make_feeds(path, (2, 19)))
    compiles: list[logging.LogRecord] = []
    logging.getLogger("treadle").addFilter(compiles.append)

    def seconds(model, feeds):
        return statistics.median(time_calls(lambda: model.run(feeds), 0.02))

    found = []
    for feeds, outputs in zip(cases, expected, strict=True):
        for name, got in general.run(feeds).items():
            if not np.linalg.norm(got - outputs[name]) <= 1e-4 * np.linalg.norm(outputs[name]):
                sys.exit(f"error: the two programs differ in {name}")
        pairs = (seconds(general, feeds) / seconds(special, feeds) for _ in range(rounds))
        found.append(statistics.median(pairs))
    logging.getLogger("treadle").removeFilter(compiles.append)
    return sys.exit("error: a new shape caused a compile") if compiles else found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--model", default="minilm", help="a name, or an ONNX file")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    logging.getLogger("treadle").setLevel(logging.INFO)
    print(f"{'':<10}", *(f"{batch}x{length}".rjust(7) for batch, length in SHAPES))
    for backend in options.backends:
        row = ratios(locate(options.model), backend, options.rounds)
        print(f"{backend:<10}", *(f"{ratio:7.2f}" for ratio in row))
