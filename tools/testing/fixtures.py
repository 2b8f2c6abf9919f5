"""pytest fixtures. To get them, put `pytest_plugins = ["treadle.testing.fixtures"]` in conftest.py.

There is no entry point for them, so a pytest run that does not ask never imports Treadle.
"""

from pathlib import Path

import pytest

from treadle.testing import Sample, random_graph, random_kernel

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--treadle-seeds", type=int, default=8, metavar="N", help="how many random programs to try"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that needs `treadle_seed` runs once for each seed."""
    if "treadle_seed" in metafunc.fixturenames:
        if (count := metafunc.config.getoption("--treadle-seeds")) < 1:
            raise pytest.UsageError(f"--treadle-seeds must be at least 1, not {count}")
        metafunc.parametrize("treadle_seed", range(count), ids="seed{}".format)


@pytest.fixture
def graph_sample(treadle_seed: int) -> Sample:
    """A random graph with its inputs, for each seed."""
    return random_graph(treadle_seed)


@pytest.fixture
def kernel_sample(treadle_seed: int) -> Sample:
    """A graph that calls a random kernel, with its inputs, for each seed."""
    return random_kernel(treadle_seed)


@pytest.fixture
def treadle_cache(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """An empty disk cache in place of the user's."""
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(folder := tmp_path / "treadle-cache"))
    return folder
