"""Install Treadle on a machine with no network, from wheels that were gathered on another."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

ROOT = Path(__file__).resolve().parent.parent
FOR_TESTS = ["cloudpickle", "hypothesis", "pytest", "pytest-xdist"]
# These are too large to carry, so the machine must have them, as it must have CuPy.
PRESUMED = ("numpy", "onnx")
# pip matches a platform exactly, so each version of glibc that a wheel may ask for is named.
MANYLINUX = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]


def requirements():
    """What it takes to build Treadle, to run it and to test it."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return [*settings["build-system"]["requires"], *settings["project"]["dependencies"], *FOR_TESTS]


def pip(*arguments):
    """What pip prints. Its errors go to the terminal."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def gather(wheels, python_version, machine):
    """Download the requirements for another Linux machine. Returns the wheels that it saved."""
    wanted = [line for line in requirements() if not line.startswith(PRESUMED)]
    target = ["--only-binary=:all:", "--python-version", python_version]
    target += [f"--platform={tag}_{machine}" for tag in MANYLINUX]
    wheels.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        pip("download", *target, "--dest", folder, *wanted)
        found = [path for path in Path(folder).iterdir() if path.name.split("-")[0] not in PRESUMED]
        return [Path(shutil.copy(path, wheels)) for path in found]


def install(wheels, site):
    """Put Treadle in the folder `site`, with whatever this Python lacks or has too old.

    Python's own packages stay as they are. `site` must already be on `PYTHONPATH`.
    """
    offline = ["--isolated", "install", "--no-index", "--no-cache-dir"]
    plan = pip(*offline, "--find-links", wheels, "--dry-run", "--report", "-", *requirements())
    urls = [entry["download_info"]["url"] for entry in json.loads(plan)["install"]]
    into_site = [*offline, "--no-deps", "--root-user-action=ignore", "--upgrade", "--target", site]
    if missing := [Path(url2pathname(urlparse(url).path)) for url in urls]:
        print("Installing", *(path.name.split("-")[0] for path in missing), flush=True)
        pip(*into_site, *missing)
    # A build in the checkout would also pack the files that earlier builds have left there.
    with tempfile.TemporaryDirectory() as source:
        for name in ("core", "plugins", "tools"):
            shutil.copytree(ROOT / name, Path(source, name))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        pip(*into_site, "--no-build-isolation", source)
