"""Test a pass, a scheduler, an op or a backend against the reference."""

from treadle.testing._verify import MiscompileError, verify

__all__ = ["MiscompileError", "verify"]
