"""Set up a virtual environment, then run the example, the tests or the benchmark.

usage: python3 scripts/start.py {example,test,bench} [arguments for it]
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The benchmark has its own, since transformers and the example need different tokenizers.
VENV = ROOT / (".venv-bench" if sys.argv[1:2] == ["bench"] else ".venv")
PYTHON = str(VENV / "bin" / "python")
COMMANDS = {
    "example": ("examples", [str(ROOT / "examples" / "similarity.py")]),
    "test": ("test", ["-m", "pytest", "-n", "auto", "--dist", "worksteal"]),
    "bench": ("bench", [str(ROOT / "benchmarks" / "run.py")]),
}
POCL = {
    "apt-get": [["update", "-qq"], ["install", "-y", "-qq", "pocl-opencl-icd"]],
    "dnf": [["install", "-y", "pocl"]],
    "pacman": [["-S", "--noconfirm", "--needed", "pocl"]],
}


def say(message):
    print(f"treadle: {message}", file=sys.stderr, flush=True)


def succeeds(*command, quiet=False):
    output = subprocess.DEVNULL if quiet else sys.stderr
    return subprocess.run(command, stdout=output, stderr=output).returncode == 0


def make_environment():
    if Path(PYTHON).exists() and succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        return
    say(f"making {VENV}")
    for stamp in VENV.glob("installed-*"):
        stamp.unlink()
    if not succeeds(sys.executable, "-m", "venv", str(VENV)):
        sys.exit(
            "error: this Python cannot make a virtual environment (apt-get install python3-venv)"
        )


def install(extra):
    """Install Treadle in place with an extra, unless that was done for this pyproject.toml."""
    version = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = VENV / f"installed-{extra}"
    if stamp.exists() and stamp.read_text() == version:
        return True
    say(f"installing Treadle with its '{extra}' extra")
    if not succeeds(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}[{extra}]"):
        return False
    stamp.write_text(version)
    return True


def has_opencl():
    return succeeds(PYTHON, "-m", "treadle", "doctor", "--backend", "opencl", quiet=True)


def install_pocl():
    """From the system's packages, where that needs no password."""
    prefix = [] if os.geteuid() == 0 else ["sudo", "-n"]
    manager = next(filter(shutil.which, POCL), None)
    if manager is None or (
        prefix and not (shutil.which("sudo") and succeeds(*prefix, "true", quiet=True))
    ):
        return False
    say(f"installing PoCL with {manager}")
    return [succeeds(*prefix, manager, *words) for words in POCL[manager]][-1]


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("error: Treadle needs Python 3.11 or later")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__.strip().splitlines()[-1])
    name, arguments = sys.argv[1], sys.argv[2:]
    extra, command = COMMANDS[name]
    make_environment()
    if not install(extra):
        sys.exit("error: pip could not install Treadle; its message is above")
    if name != "example" and not (has_opencl() or (install_pocl() and has_opencl())):
        say("skipping OpenCL: no device works, and PoCL could not be installed.")
        arguments = ["--without", "opencl", *arguments] if name == "bench" else arguments
    if name == "bench" and shutil.which("nvidia-smi") and not install("cuda"):
        say("skipping CUDA: CuPy and NVRTC could not be installed here")
    if name == "test":
        if sys.platform != "linux" or not install("cuda"):
            say("skipping CUDA: CuPy and NVRTC could not be installed here")
        os.chdir(ROOT)
        # Without bytecode, each process that a test starts would compile all of Treadle.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execv(PYTHON, [PYTHON, *command, *arguments])


if __name__ == "__main__":
    main()
