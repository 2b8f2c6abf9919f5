"""`treadle doctor`: prove each backend by a real build and launch."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from treadle._errors import BackendError, TreadleError
from treadle.array import jit
from treadle.cli._inventory import json_flag
from treadle.pipeline._registry import registry

_SECONDS = 120


@click.command()
@click.option("--backend", help="Check only this backend, and fail unless it works.")
@json_flag
def doctor(backend: str | None, as_json: bool) -> None:
    """Say which backends work, and how to fix those that do not.

    It fails if the backend that a program would get by default does not work.
    """
    needed = (backend or os.environ.get("TREADLE_BACKEND") or "cpu").partition(":")[0]
    chosen = (
        [registry().find("backend", needed, BackendError)]
        if backend
        else registry().entries["backend"]
    )
    rows = []
    for entry in chosen:
        for row in _examine_apart(entry.name, entry.qualified):
            rows.append(row)
            if not as_json:
                verdict = (
                    click.style("works", fg="green")
                    if row["works"]
                    else click.style("no   ", fg="red")
                )
                click.echo(f"{row['device']:<18} {verdict}  {row['detail']}")
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    if not any(row["works"] and needed in (row["backend"], "gpu") for row in rows):
        raise SystemExit(1)


def _examine_apart(name: str, qualified: str) -> list[dict[str, Any]]:
    """In a process of its own, which a bad driver may crash, and with an empty cache."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        command = [sys.executable, "-P", "-m", __name__, qualified]
        environment = {**os.environ, "TREADLE_CACHE_DIR": folder}
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            problem = f"it did not answer in {_SECONDS} s. Reinstall its driver."
        else:
            if done.returncode == 0:
                return list(json.loads(done.stdout.splitlines()[-1]))
            problem = f"it crashed with status {done.returncode}: {done.stderr.strip()[-300:]}"
    return [{"backend": name, "device": name, "works": False, "detail": problem}]


def _probe(x: Any) -> Any:
    return (x * x).sum(-1)


def _examine(qualified: str) -> Iterator[tuple[str, bool, str]]:
    backend = registry().find("backend", qualified).item
    x = np.arange(600, dtype=np.float32).reshape(2, 300) % 7
    try:
        devices = backend.devices()
    except TreadleError as error:
        try:
            built = bool(jit(_probe, backend=qualified).lower(x).kernels[0].binary)
        except TreadleError:
            built = False
        yield backend.name, False, f"{error}{' Building kernels works.' * built}"
        return
    for number, device in enumerate(devices):
        try:
            right = np.array_equal(jit(_probe, backend=f"{qualified}:{number}")(x), _probe(x))
            yield (
                device.name,
                right,
                device.description + ": a test kernel gave a wrong result" * (not right),
            )
        except TreadleError as error:
            yield device.name, False, str(error)


if __name__ == "__main__":
    name = sys.argv[1].rpartition("/")[2]
    keys = ("backend", "device", "works", "detail")
    print(json.dumps([dict(zip(keys, (name, *row), strict=True)) for row in _examine(sys.argv[1])]))
