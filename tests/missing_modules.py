"""A pytest plugin that skips the tests whose optional packages are not installed."""

import contextlib

import pytest

OPTIONAL = {"distributed", "huggingface_hub", "matplotlib", "onnxruntime", "onnxscript", "pandas"}
OPTIONAL |= {"scipy", "tokenizers", "torch", "transformers"}


@contextlib.contextmanager
def skipping():
    try:
        yield
    except (ModuleNotFoundError, pytest.Collector.CollectError) as error:
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL:
            pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
        raise


class Module(pytest.Module):
    def collect(self):
        with skipping():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    with skipping():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skipping():
        return (yield)
