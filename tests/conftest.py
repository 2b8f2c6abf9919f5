"""Choose the backends to test, and keep the tests out of the user's caches."""

import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from exact_memory import exact_allocations
from judge import OCLGRIND, judged
from targets import Target

import treadle
from treadle.pipeline._registry import registry
from treadle.runtime._compiling._compiler import Compiler

BACKENDS = ("cpu", "opencl", "cuda", "oclgrind")
TARGETS = [
    ("cpu", Target("reference")),
    ("cpu", Target("reference:kernels", "gpu-schedules")),
    ("cpu", Target("cpu")),
    ("opencl", Target("opencl")),
    ("opencl", Target("opencl", "gpu-schedules")),
]
EMULATED = [("cuda", Target("cuda-emu")), ("cuda", Target("cuda-emu:reverse"))]
# The files in which the everyday run has time for these targets. Elsewhere they count as slow.
# Those with an underscore are parts of the conformance suite.
EVERYDAY = {
    "opencl": {"_device.py", "_kernels.py", "_memory.py", "test_barriers.py"},
    "cuda": {"_kernels.py", "_programs.py", "test_barriers.py"},
    "cuda-emu": {"_device.py", "_kernels.py", "test_barriers.py", "test_shuffles.py"},
}
# Neither the schedule nor the order of threads is the subject of these files.
ONE_SCHEDULE = {"_device.py", "_memory.py", "test_hash.py", "test_identity.py", "test_state.py"}
# GPU schedules are slow to build on PoCL, and slow to interpret. `cuda-emu` runs them for these
# files and tests, so these targets do that only with `--long`.
EMULATOR_SUFFICES = {
    "opencl+gpu-schedules": {
        *("test_attention.py", "test_checks.py", "test_convolution.py", "test_dependence.py"),
        *("test_dynamic.py", "test_half_layers.py", "test_host_calls.py", "test_indices.py"),
        *("test_minilm", "test_onnxml.py", "test_every_reducer_in_every_form"),
        *("test_regions.py", "test_run_time_ops.py", "test_scatter.py", "test_sequential.py"),
        *("test_siblings.py", "test_update_kernels.py", "test_vast_indices.py"),
        *("test_one_symbolic_program_serves_every_length", "test_agrees_with_onnx_runtime"),
        *("test_every_dtype_converts_moves_and_reduces", "test_a_million_values_do_not_drift"),
    },
    "reference:kernels+gpu-schedules": {
        *("test_a_decoder_generates_with_its_cache_on_the_device", "test_minilm"),
        *("test_every_reducer_in_every_form", "test_one_symbolic_program_serves_every_length"),
        *("test_a_million_values_do_not_drift", "test_that_holds_on_every_device"),
        "test_one_program_serves_an_encoder_at_every_batch_and_length",
        "test_one_program_serves_a_decoder_at_any_batch_and_length",
    },
}
# The suite cannot carry this project's marks. These tests of it are slow on every target.
SLOW = {
    "test_every_dtype_converts_moves_and_reduces",
    "test_the_rarer_operations_have_numpys_bits",
    "test_elementary_functions_are_within_one_step",
    "test_every_op_means_what_the_ir_says",
    "test_attention_and_scans_agree_with_numpy",
    "test_a_convolution_and_a_pool_agree_with_numpy",
    "test_random_graphs_agree_with_the_reference",
    "test_random_control_flow_agrees_with_numpy",
    "test_calls_of_a_loop_do_not_disturb_each_other",
    "test_random_kernels_agree_with_the_interpreter",
    "test_barriers_hold_in_a_loop_at_the_limits_of_the_traits",
}


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=BACKENDS, help="all tests of this one, which must be there"
    )
    parser.addoption("--gpu", action="store_true", help="run CUDA on a GPU, not on the emulator")
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption(
        "--skip-missing-modules",
        action="store_true",
        help="skip the tests that import a package of an extra, if that is not installed",
    )


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="treadle-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["TREADLE_CACHE_DIR"] = os.path.join(folder.name, "treadle")
    os.environ["POCL_CACHE_DIR"] = os.path.join(folder.name, "pocl")
    os.environ["TREADLE_TUNING"] = "none"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads would spin on the workers' cores
    for name in ("TREADLE_BACKEND", "TREADLE_THREADS"):
        os.environ.pop(name, None)
    if config.getoption("--skip-missing-modules"):
        config.pluginmanager.import_plugin("missing_modules")


def pytest_ignore_collect(collection_path):
    """The tests that need torch run only if the command line names them."""
    return collection_path == Path(__file__).with_name("torch") or None


def written_in(metafunc):
    return Path(metafunc.function.__code__.co_filename).name


def is_everyday(target, metafunc):
    """A file that the command line names gets every target in `EVERYDAY`."""
    named = {Path(argument.partition("::")[0]).name for argument in metafunc.config.args}
    files = EVERYDAY.get(str(target), ())
    return files and (written_in(metafunc) in files or metafunc.definition.path.name in named)


def adds_nothing(target, metafunc):
    """Whether a test cannot use a target, or would only repeat on it what it does on another."""
    if target.backend == "reference":
        return "machine" in metafunc.fixturenames
    is_variant = str(target) in ("opencl+gpu-schedules", "cuda-emu:reverse")
    return is_variant and (
        written_in(metafunc) in ONE_SCHEDULE
        or metafunc.function.__name__ == "test_every_op_means_what_the_ir_says"
    )


def pytest_generate_tests(metafunc):
    """`device` is each target that runs here. `target` adds those that can only be built for."""
    gpu, needs = metafunc.config.getoption("--gpu"), metafunc.fixturenames
    targets = [*TARGETS, ("cuda", Target("cuda", runs=gpu)), ("oclgrind", OCLGRIND)]
    if fixture := next((name for name in ("device", "target") if name in needs), None):
        cases = []
        for backend, target in targets + ([] if gpu else EMULATED):
            slow = backend != "cpu" and not is_everyday(target, metafunc)
            slow = slow or metafunc.function.__name__ in SLOW
            if (target.runs or fixture == "target") and not adds_nothing(target, metafunc):
                marks = [pytest.mark.backend(backend), *[pytest.mark.slow] * slow]
                names = {written_in(metafunc), metafunc.function.__name__}
                if names & EMULATOR_SUFFICES.get(str(target), set()):
                    marks.append(pytest.mark.long)
                cases.append(pytest.param(target, id=str(target), marks=marks))
        metafunc.parametrize(fixture, cases)


def backend_of(item):
    marker = item.get_closest_marker("backend")
    return marker.args[0] if marker else "cpu"


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("--backend")

    def is_wanted(item):
        if config.getoption("--gpu") and "emu" in item.nodeid:
            return False
        if item.get_closest_marker("long"):
            return config.getoption("--long") and chosen in (None, backend_of(item))
        return backend_of(item) == chosen if chosen else not item.get_closest_marker("slow")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@functools.cache
def absence(backend):
    try:
        _ = treadle.jit(lambda x: x + 1, backend=backend).lower(np.float32(1)).kernels[0].binary
    except treadle.BackendError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    backend = backend_of(item)
    emulated = backend == "cuda" and "emu" in item.nodeid
    device = OCLGRIND.backend if backend == "oclgrind" else backend
    if reason := absence(device) or (emulated and absence("cuda-emu")):
        if backend == "cpu" or os.environ.get("CI") or item.config.getoption("--backend"):
            pytest.fail(f"{backend} is required: {reason}", pytrace=False)
        pytest.skip(f"{backend} is not available: {reason}")


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item):
    if backend_of(item) != "oclgrind":
        return (yield)
    # Oclgrind crashes if two threads build at once.
    one_build = mock.patch("treadle.runtime._compiling._compiler._MODULES", 1)
    with one_build, exact_allocations(), judged():
        return (yield)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty disk cache."""
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Counts the programs that the test has asked for, whether or not a cache had them."""
    requests, real = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *a: requests.append(None) or real(*a))
    return requests.__len__


@pytest.fixture
def site(tmp_path, monkeypatch, cache):
    """Install a distribution as pip would, for this process and those that it starts."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, source):
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[treadle]\nplugin = {name}\n")
        (tmp_path / f"{name}.py").write_text(source)
        names.append(name)
        importlib.invalidate_caches()
        registry.cache_clear()

    yield install
    for name in names:
        sys.modules.pop(name, None)
    registry.cache_clear()


@pytest.fixture(scope="session")
def minilm():
    """The folder of the real all-MiniLM-L6-v2."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).parent
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the model cannot be downloaded: {error}")
