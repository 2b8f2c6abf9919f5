"""Clean up after a build even if this process is killed, with no signal handler.

SIGTERM ends Python without running any `finally`, and handlers belong to the application. So a
small shell script waits on a pipe while the work goes on. The pipe closes however this process
ends, and if that comes before the word "done", the script ends the compiler or removes the folder.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_SCRIPT = """
trap '' HUP INT TERM  # a service manager sends these to every process at once

# GCC's driver leaves its children running, so they are ended first. It then removes its own files.
# Nothing is paused meanwhile: a paused process that is orphaned gets its whole group a SIGHUP.
end() {
  for child in $(cat /proc/"$1"/task/*/children || pgrep -P "$1"); do end "$child"; done
  kill -TERM "$1"
}

process=
while read -r line; do
  [ "$line" = done ] && exit
  process=$line
done
{
  [ -z "$process" ] || end "$process"
  # A linker that has not been ended yet may add its file during the first try.
  [ -z "$1" ] || rm -rf "$1" || rm -rf "$1"
} 2>/dev/null
"""
_pipes: set[BinaryIO] = set()


def _close_pipes() -> None:
    """A forked child would keep them open, and so hide the end of its parent."""
    while _pipes:
        _pipes.pop().close()


os.register_at_fork(after_in_child=_close_pipes)


@contextlib.contextmanager
def watchdog(folder: Path | str = "") -> Iterator[Callable[[int], object]]:
    """If this process dies in the block, the folder goes. Gives a function that takes the id of
    a child process, which is then ended too.
    """
    reading, writing = os.pipe()
    # With the reading end still open here, a write succeeds even if someone has killed the script.
    with open(reading, "rb"), open(writing, "wb", buffering=0) as pipe:
        script = os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _SCRIPT, "treadle-watchdog", str(folder)],
            {"PATH": os.pathsep.join([os.defpath, os.environ.get("PATH", os.defpath)])},
            file_actions=[(os.POSIX_SPAWN_DUP2, reading, 0)],
            setpgroup=0,  # out of reach of a signal to this process's group
        )
        try:
            _pipes.add(pipe)
            yield lambda process: pipe.write(b"%d\n" % process)
        finally:
            _pipes.discard(pipe)
            pipe.write(b"done\n")
            with contextlib.suppress(ChildProcessError):  # the application reaps its children
                os.waitpid(script, 0)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder. Unlike a `TemporaryDirectory`, it outlives the exit of a forked child."""
    # The name comes first, so that the folder is never there without its watchdog.
    folder = Path(tempfile.gettempdir(), f"treadle-{os.urandom(12).hex()}")
    with watchdog(folder):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
