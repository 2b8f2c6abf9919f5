"""The script that runs OpInfo's samples, and ops whose hard cases those samples lack."""

import math
import os
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as f

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "torch_cases.py"))
pytestmark = pytest.mark.slow


def outcome(function, *arguments):
    op = SimpleNamespace(op=function, decorators=(), has_nondeterministic_output=False)
    return SCRIPT["sample_outcome"](op, (arguments, {}), "reference")


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: x + 0.001 * torch.compiler.is_compiling(), "wrong"),
        (lambda x: torch.linalg.eigvals(x), "refused"),
        (lambda x: torch.equal(x, x + 1), "untraced"),
    ],
)
def test_the_script_tells_failures_apart(function, kind):
    assert outcome(function, torch.eye(2))[0] == kind


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_script_outlives_a_worker_that_dies_or_hangs():
    def run(name):
        return {"dies": lambda: os._exit(1), "hangs": signal.pause}.get(
            name, lambda: ("passed", "")
        )()

    found = dict(SCRIPT["in_workers"](run, ["dies", "works"], 1, 60))
    found |= SCRIPT["in_workers"](run, ["hangs"], 1, 0.1)
    kinds = {name: kind for name, (kind, _) in found.items()}
    assert kinds == {"dies": "crashed", "works": "passed", "hangs": "crashed"}


def digits(x, n):
    return x.frexp(), x[:, None].nextafter(x), torch.ldexp(x[:, None], n * 50), n[:, None] ** n


def counts(x, n):
    labels = torch.stack([n.abs(), n.clamp(min=-1).flip(0)])
    return (
        (x.histc(5, -1, 2), x.histogram(n.float()), n.abs().bincount(x), n.nonzero_static(size=9)),
        (n.index_reduce(0, n.abs(), n * 3, "mean"), f.multilabel_margin_loss(labels / 3, labels)),
        labels.unique_consecutive(dim=-1),
    )


def conjugates(x, n):
    z = torch.complex(n * 0.5, n - 1.0)
    return z.conj() * z.flip(0), z.conj().imag + 1, torch.fft.hfft(z), (z * 2).conj()


@pytest.mark.parametrize("function", [digits, counts, conjugates])
def test_rare_ops_match_eager_at_their_edges(function):
    x, n = torch.tensor([-0.0, 1e-42, 2, -3e38, math.inf, math.nan]), torch.arange(-3, 3)
    assert outcome(function, x, n) == ("passed", "")


def test_draws_from_tensors_of_parameters_follow_the_seed():
    def draws(p):
        return p.bernoulli(), torch.normal(p, p), p.multinomial(1), p.multinomial(3)

    assert outcome(draws, torch.rand(5, 37).mT) == ("passed", "")
