"""Compile with a fresh Dynamo, and watch what reaches Treadle."""

import pytest
import torch

import treadle


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def compiled():
    """`torch.compile`, where nothing may be left to torch unless the test says so."""

    def compile_(function, dynamic=None, **options):
        options = {"strict": True, **options}
        return torch.compile(
            function,
            backend="treadle",
            options=options,
            dynamic=dynamic,
            fullgraph=options["strict"],
        )

    return compile_


@pytest.fixture
def runs(monkeypatch):
    """The model and the feeds of each compiled part that has run."""
    seen, real = [], treadle.Model.run

    def run(model, feeds):
        seen.append((model, feeds))
        return real(model, feeds)

    monkeypatch.setattr(treadle.Model, "run", run)
    return seen
