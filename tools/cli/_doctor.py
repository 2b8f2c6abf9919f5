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

from treadle import BackendError, TreadleError, jit
from treadle.cli._inventory import json_flag
from treadle.pipeline._registry import registry
from treadle.runtime._selection import select_device

_SECONDS = 120


@click.command()
@click.option("--backend", help="Check only this backend or device, and fail unless it works.")
@json_flag
def doctor(backend: str | None, as_json: bool) -> None:
    """Say which backends work, and how to fix those that do not.

    It fails if the backend that a program would get by default does not work.
    """
    needed = backend or os.environ.get("TREADLE_BACKEND") or "cpu"
    name, _, selector = needed.partition(":")
    if needed != "gpu":
        entry = registry().find("backend", name, BackendError)
        needed = needed if selector else entry.qualified
    everything = [] if backend else [entry.qualified for entry in registry().entries["backend"]]
    rows, works = [], False
    for choice in dict.fromkeys([*everything, needed]):
        for row in _examine_apart(choice):
            works |= row["works"] and choice == needed
            if row in rows:
                continue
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
    if not works:
        raise SystemExit(1)


def _backend_name(choice: str) -> str:
    return choice.partition(":")[0].rpartition("/")[2]


def _examine_apart(choice: str) -> list[dict[str, Any]]:
    """In a process of its own, which a bad driver may crash, and with an empty cache."""
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder:
        command = [sys.executable, "-P", "-m", __name__, choice]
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
    name = _backend_name(choice)
    return [{"backend": name, "device": name, "works": False, "detail": problem}]


def _probe(x: Any) -> Any:
    return (x * x).sum(-1)


def _examine(choice: str) -> Iterator[tuple[str, bool, str]]:
    """A verdict on each device of a backend, or on the one that `gpu` or `name:device` picks."""
    x = np.arange(600, dtype=np.float32).reshape(2, 300) % 7
    try:
        if choice == "gpu" or ":" in choice:
            devices = {choice: select_device(choice)}
            devices[choice].require_hardware()
        else:
            found = registry().find("backend", choice).item.devices()
            devices = {}
            for position, device in enumerate(found):
                # A backend that passes a GPU over keeps the driver's numbers for the others.
                number = device.name.partition(":")[2]
                devices[f"{choice}:{number if number.isdecimal() else position}"] = device
    except TreadleError as error:
        try:
            built = bool(jit(_probe, backend=choice).lower(x).kernels[0].binary)
        except TreadleError:
            built = False
        name = choice if ":" in choice else _backend_name(choice)
        yield name, False, f"{error} Building kernels works." if built else str(error)
        return
    for backend, device in devices.items():
        try:
            right = np.array_equal(jit(_probe, backend=backend)(x), _probe(x))
            problem = "" if right else ": a test kernel gave a wrong result"
            yield device.name, right, device.description + problem
        except TreadleError as error:
            yield device.name, False, str(error)


if __name__ == "__main__":
    name = _backend_name(sys.argv[1])
    keys = ("backend", "device", "works", "detail")
    print(json.dumps([dict(zip(keys, (name, *row), strict=True)) for row in _examine(sys.argv[1])]))
