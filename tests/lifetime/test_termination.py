"""A process that is killed in a compile leaves no compiler running and no file in TMPDIR."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from lasting import PATIENCE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# The compiler proper opens the named pipe that the source includes, and reads it for ever.
COMPILE = """
import os, signal, sys, threading
from treadle.plugins.cfamily import HostCompiler

def build():
    HostCompiler.find("c").build(f'#include "{sys.argv[1]}"\\nint x;')
"""
LOAD = """
import sys
from treadle.plugins.cfamily import HostCompiler, open_library

source = '#include <stdio.h>\\n__attribute__((constructor)) void f() { fgetc(fopen("%s", "r")); }'
open_library(HostCompiler.find("c").build(source % sys.argv[1]))
"""
FORK = """
threading.Thread(target=build).start()
input()
if not os.fork():
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
"""


def processes_with(text):
    """Those that have it in their environment."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if text.encode() in Path("/proc", name, "environ").read_bytes():
                found.append(int(name))
    return found


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def stuck(program, folder):
    """A process whose work has come to the named pipe, the pipe's other end, and its TMPDIR."""
    scratch, pipe = folder / "scratch", folder / "pipe"
    scratch.mkdir()
    os.mkfifo(pipe)
    with (
        subprocess.Popen(
            [sys.executable, "-c", program, pipe],
            env=os.environ | {"TMPDIR": str(scratch)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        ) as process,
        pipe.open("wb") as writer,
    ):
        assert list(scratch.iterdir())
        yield process, writer, scratch


@pytest.mark.parametrize(
    ("program", "kill", "number"),
    [
        (COMPILE + "build()", os.kill, signal.SIGTERM),
        (COMPILE + "build()", os.killpg, signal.SIGTERM),
        (COMPILE + "threading.Thread(target=build).start()", os.kill, signal.SIGKILL),
        (LOAD, os.kill, signal.SIGTERM),
    ],
    ids=["process", "group", "thread", "load"],
)
def test_a_killed_process_leaves_nothing_behind(program, kill, number, tmp_path):
    with stuck(program, tmp_path) as (process, _, scratch):
        kill(process.pid, number)
        assert process.wait(PATIENCE) == -number
        wait_until(lambda: not processes_with(str(scratch)) and not list(scratch.iterdir()))


def test_a_forked_child_that_lives_on_does_not_hold_up_the_cleaning(tmp_path):
    with stuck(COMPILE + FORK, tmp_path) as (process, _, scratch):
        os.write(process.stdin.fileno(), b"fork\n")
        process.stdout.readline()
        process.terminate()
        wait_until(lambda: not list(scratch.iterdir()))


def test_an_application_keeps_its_own_handler_and_its_build(tmp_path):
    handling = "signal.signal(signal.SIGTERM, lambda *_: print('handled', flush=True))\nbuild()"
    with stuck(COMPILE + handling, tmp_path) as (process, writer, scratch):
        process.terminate()
        assert process.stdout.readline() == b"handled\n"
        writer.close()
        assert process.wait(PATIENCE) == 0
        assert not list(scratch.iterdir())
