"""The suites: their workloads, who runs them, and for how long."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import graphs
import models
import zoo
from cases import (
    FAST,
    GENERAL,
    NUMPY,
    ORT,
    PEERS,
    PROGRAM_PEERS,
    TORCH_TREADLE,
    Case,
    is_backend,
    scale_and_shift,
)
from measure import Method
from scientific import PROGRAMS, program_feeds

MEMORY_BOUND = {
    "bias-gelu": (graphs.bias_gelu, 4096, 1024),
    "softmax": (graphs.softmax, 4096, 1024),
    "add-norm": (graphs.add_norm, 4096, 1024),
    "column-moments": (graphs.moments, 4096, 1024),
    "moments": (graphs.moments, 2**24),
}
PRODUCTS = {
    "linear-relu": (graphs.linear_relu, 1024, 1024, 1024),
    "attention": (graphs.attention, 12, 512, 64),
}
ODD = {
    "bias-gelu-1001x333": (graphs.bias_gelu, 1001, 333),
    "softmax-50001x37": (graphs.softmax, 50001, 37),
    "add-norm-7x100003": (graphs.add_norm, 7, 100003),
    "moments-300007x7": (graphs.moments, 300007, 7),
    "linear-77x1001x333": (graphs.linear_relu, 77, 1001, 333),
    "linear-1x2047x2049": (graphs.linear_relu, 1, 2047, 2049),
    "attention-5x197x40": (graphs.attention, 5, 197, 40),
}
CHAINS = {f"{ops}-ops": ops for ops in (1000, 3000, 10000)}


@dataclasses.dataclass(frozen=True)
class Suite:
    workloads: dict[str, Callable[[], Case]]
    others: Sequence[str]
    """The engines that it has beside Treadle's backends."""
    method: Method
    variants: Sequence[str] = ("",)
    backends: int | None = None
    """How many of the chosen backends it runs, if not all."""

    def engines(self, chosen: Sequence[str]) -> list[str]:
        backends = [engine for engine in chosen if is_backend(engine)][: self.backends]
        ours = [backend + variant for backend in backends for variant in self.variants]
        return ours + [engine for engine in self.others if engine in chosen]


def program_case(name: str, size: str) -> Case:
    program = PROGRAMS[name]
    feeds = functools.partial(program_feeds, name, size)
    return Case({}, NUMPY, None, function=program.function, writes=program.writes, make_feeds=feeds)


def _programs_suite(size: str, seconds: float) -> Suite:
    cases = {name: functools.partial(program_case, name, size) for name in PROGRAMS}
    method = Method(5, seconds, cold=True, limits=False, patience=90)
    return Suite(cases, [NUMPY, *PROGRAM_PEERS], method)


def zoo_suite(folder: Path, *, dynamic: bool) -> Suite:
    cases = {name: functools.partial(zoo.zoo_case, folder, name) for name in zoo.names_in(folder)}
    method = Method(7, 0.05, cold=True, limits=False)
    return Suite(cases, [ORT], method, variants=(GENERAL if dynamic else "",))


def all_suites(folder: Path, files: Sequence[str], sizes: tuple[int, int]) -> dict[str, Suite]:
    """Made-up ONNX files go to `folder`. The user's own `files` join the models."""
    make = functools.partial

    def kernel_cases(table: dict) -> dict:
        return {name: make(graphs.kernel_case, folder, *how) for name, how in table.items()}

    call = make(graphs.kernel_case, folder, graphs.scale_shift, 16)
    calls = {"call": call, "call-jit": make(call, function=scale_and_shift)}
    shapes = (1, 7), (1, 128), (8, 33), (1, 512)
    return {
        "models": Suite(
            {name: make(models.model_case, name, sizes) for name in (*models.MODELS, *files)},
            (*PEERS, TORCH_TREADLE),
            Method(9, 0.1, cold=True, warm_starts=3),
        ),
        "fast": Suite(
            {"resnet-50-fast": make(models.model_case, "resnet-50", sizes)},
            [ORT],
            Method(15, 0.1),
            variants=("", FAST),
        ),
        "kernels": Suite(kernel_cases(MEMORY_BOUND | PRODUCTS) | calls, PEERS, Method(15, 0.03)),
        "decoder": Suite({models.DECODER: models.decoder_case}, [ORT], Method(9, 0.1)),
        "scaling": Suite(
            {name: make(graphs.chain_case, folder, ops) for name, ops in CHAINS.items()},
            [],
            Method(0, 0, cold=True, limits=False),
            backends=1,
        ),
        "programs": _programs_suite("large", 0.05),
        "small-programs": _programs_suite("small", 0.01),
        "dynamic": Suite(
            {"minilm-{}x{}".format(*shape): make(models.dynamic_case, shape) for shape in shapes},
            [],
            Method(11, 0.03),
            variants=("", GENERAL),
        ),
        "odd": Suite(
            kernel_cases(ODD) | {"minilm-3x37": make(models.model_case, "minilm", (3, 37))},
            PEERS,
            Method(15, 0.03),
        ),
    }
