"""The suite that plugins get. `conftest.py` gives it each of our targets."""

from treadle.testing.conformance import BackendSuite


class TestConformance(BackendSuite):
    pass
