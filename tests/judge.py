"""Turn what Oclgrind prints into a failure. By itself it reports a race and exits with 0."""

import contextlib
import os
import re
import tempfile

from targets import Target

OCLGRIND = Target("opencl:oclgrind", "gpu-schedules")
# Its compiler counts warnings on style, such as for `61 == 0 || ...`, even when told not to.
_WARNING_COUNT = re.compile(r"^\d+ warnings? generated\.$", re.M)


class OclgrindError(AssertionError):
    pass


@contextlib.contextmanager
def judged():
    """Raise if anything is written to the process's standard error in the block."""
    with tempfile.TemporaryFile() as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            if report := _WARNING_COUNT.sub("", log.read(4000).decode(errors="replace")).strip():
                raise OclgrindError(report)
