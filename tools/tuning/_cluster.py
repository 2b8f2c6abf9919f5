"""Run trials on those workers of a Dask cluster that have the same device."""

import contextlib
import importlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from treadle import BackendError, TreadleError
from treadle.ir import DeviceClass
from treadle.pipeline._dependencies import Dependencies, EditedError
from treadle.pipeline._sources import source_digests
from treadle.pipeline._winners import Identity, device_title
from treadle.runtime._compiling._tuning_file import hardware
from treadle.runtime._selection import available_cores, select_backend
from treadle.tuning._jobs import Listing, Obstacle, Setup, Task, Trial, TrialRunner, WorkerLostError
from treadle.tuning._local import LocalRunner

_CONNECT_SECONDS = 10
_PATIENCE_SECONDS = 10  # past the budget, for an answer that is on its way
_runners: dict[str, LocalRunner] = {}  # on a worker


def _sources(setup: Setup) -> list[str] | None:
    """Digests of Treadle, of the pipeline's plugins, and of the modules that ship with those."""
    entries = setup.pipeline.passes + setup.pipeline.schedulers
    modules = {__name__, *(type(entry.item).__module__ for entry in entries)}
    plugins = {module.partition(".")[0] for module in modules} - {"treadle", "__main__"}
    try:
        packages = Dependencies.of(plugins).packages
    except (EditedError, OSError):
        return None
    if (digests := source_digests(modules)) is None:
        return None
    # Other libraries' files differ between machines. An editable install claims none of its own.
    own = {None, *(package.release for name, package in packages.items() if name in plugins)}
    beside = [p for name, p in packages.items() if name not in plugins and p.release in own]
    return digests + [package.digest for package in beside]


def _title(backend: str) -> str:
    device = select_backend(backend)[1]
    return device_title(hardware(device), device.traits)


def _cores(setup: Setup) -> int:
    """How many of this machine's a trial keeps busy. A driver of OpenCL takes them all."""
    device = select_backend(setup.backend)[1]
    if device.emulated or device.traits.device_class is not DeviceClass.CPU:
        return 1
    return min(setup.threads, available_cores()) if device.runs_on_arrays else available_cores()


def _open(name: str, setup: Setup, title: str, cores: int, sources: list[str] | None) -> str | None:
    """On a worker: set up a runner, or say why its trials would not hold for the tuner."""
    try:
        entry = select_backend(family := setup.backend.partition(":")[0])[0]
        names = [f"{family}:{number}" for number, _ in enumerate(entry.item.devices())]
        titles = {backend: _title(backend) for backend in names}
        if title not in titles.values():
            return f"it has {' and '.join(map(repr, titles.values()))}"
        if _sources(setup) != sources:
            return "it has another version of Treadle or of a plugin"
        backend = next(backend for backend in names if titles[backend] == title)
        if (own := _cores(setup := attrs.evolve(setup, backend=backend))) != cores:
            return f"a trial would run on {own} of its cores, and on {cores} here"
        _runners[name] = LocalRunner(setup)
    except TreadleError as error:
        return str(error)
    return None


def _work(name: str, method: str, *arguments: Any) -> Any:
    if name not in _runners:
        raise WorkerLostError("it has been restarted")
    return getattr(_runners[name], method)(*arguments)


def _close(name: str) -> None:
    if runner := _runners.pop(name, None):
        runner.close()


class _RemoteRunner:
    def __init__(self, client: Any, worker: str) -> None:
        self._client, self._worker, self._name = client, worker, uuid.uuid4().hex
        self._closed = False

    def open(self, setup: Setup) -> str | None:
        facts = self._name, setup, _title(setup.backend), _cores(setup), _sources(setup)
        try:
            (refusal,) = self._client.run(_open, *facts, workers=[self._worker]).values()
        except Exception as error:  # it may lack Treadle altogether
            return f"{type(error).__name__}: {error}"
        return None if refusal is None else str(refusal)

    def list_candidates(self, task: Task, seconds: float) -> Listing | Obstacle | None:
        listing: Listing | Obstacle | None = self._call(seconds, "list_candidates", task)
        return listing

    def trial(self, task: Task, candidate: Identity, seconds: float) -> Trial | Obstacle | None:
        found: Trial | Obstacle | None = self._call(seconds, "trial", task, candidate)
        return attrs.evolve(found, worker=self._worker) if isinstance(found, Trial) else found

    def close(self) -> None:
        was_open, self._closed = not self._closed, True
        with contextlib.suppress(Exception):  # the child of a worker that is out of reach times out
            if was_open and self._worker in self._client.nthreads():
                self._client.run(_close, self._name, workers=[self._worker])

    def _call(self, seconds: float, *arguments: Any) -> Any:
        deadline = time.monotonic() + seconds + _PATIENCE_SECONDS
        try:
            future = self._client.submit(
                _work, self._name, *arguments, seconds, workers=[self._worker], pure=False
            )
            while not self._closed and time.monotonic() < deadline:
                with contextlib.suppress(TimeoutError):
                    return future.result(timeout=0.5)
                if self._worker not in self._client.nthreads():  # Dask would wait for its return
                    raise WorkerLostError("it has left the cluster")
        except Exception as error:
            if not self._closed:
                raise WorkerLostError(f"lost the worker {self._worker}: {error}") from None
        return None


@contextlib.contextmanager
def cluster_runners(
    address: str, setup: Setup, tell: Callable[[str], None]
) -> Iterator[list[TrialRunner]]:
    try:
        distributed = importlib.import_module("distributed")
    except ImportError:
        raise BackendError(
            "--cluster needs Dask. In Treadle's folder, run: pip install '.[cluster]'"
        ) from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:
        raise BackendError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client, contextlib.ExitStack() as opened:
        runners: list[TrialRunner] = []
        for worker in sorted(client.nthreads()):
            if refusal := (runner := _RemoteRunner(client, worker)).open(setup):
                tell(f"leaving out the worker {worker}: {refusal}")
            else:
                runners.append(opened.enter_context(contextlib.closing(runner)))
        if not runners:
            raise BackendError(
                f"no worker at {address} can run trials for {_title(setup.backend)!r}"
            )
        yield runners
