"""The tests that every backend must pass. Unlike `treadle.testing`, this needs pytest."""

from pytest import register_assert_rewrite as _rewrite  # noqa: PT013

_PARTS = ("_device", "_kernels", "_memory", "_numerics", "_programs", "_target", "_types")
_rewrite(*(f"{__name__}.{part}" for part in _PARTS))

from treadle.testing.conformance._suite import BackendSuite  # noqa: E402

__all__ = ["BackendSuite"]
