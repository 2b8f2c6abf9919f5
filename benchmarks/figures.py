"""The statistics of one workload, from the records of its engines."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cases import LIMIT, PEERS, TORCH

Records = dict[str, dict]

_LEAST_BYTES = 2**14  # fewer are moved in less time than the clock and the threads take


class Spread(NamedTuple):
    """A median, between its quartiles."""

    median: float
    low: float
    high: float


class Limit(NamedTuple):
    """The least time for a workload's arithmetic or for its bytes, whichever is longer."""

    seconds: float
    bound: str
    flops_per_second: float
    bytes_per_second: float


def spread(values: Sequence[float]) -> Spread:
    return Spread(*np.quantile(values, [0.5, 0.25, 0.75]).tolist())


def relative_error(got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The largest relative L2 distance of any output. A NaN or a wrong shape is infinitely far."""
    if [x.shape for x in got] != [x.shape for x in expected]:
        return math.inf
    errors = [0.0]
    for x, y in zip(got, expected, strict=True):
        wide = y.astype(np.float64)
        # Not `linalg.norm`: the threads of BLAS would spin on into the next engine's turn.
        distance, size = (math.sqrt(np.square(z).sum()) for z in (x - wide, wide))
        errors.append(distance / size if size else math.inf if distance else 0.0)
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def measured(records: Records, engine: str | None, part: str):
    """That part of an engine's record. One that failed has no figures."""
    record = records.get(engine, {})
    return None if "failure" in record else record.get(part)


def time(records: Records, engine: str | None) -> Spread | None:
    rounds = measured(records, engine, "rounds")
    return spread(rounds) if rounds else None


def ratio(records: Records, engine: str, peer: str | None) -> Spread | None:
    """Each round gives one ratio, so a drift that slows both engines cancels."""
    own, theirs = (measured(records, name, "rounds") for name in (engine, peer))
    return spread(np.divide(own, theirs)) if own and theirs else None


def fastest_peer(records: Records, peers: Sequence[str] = PEERS) -> str | None:
    times = {peer: found for peer in peers if (found := time(records, peer))}
    return min(times, key=times.get, default=None)


def limit(records: Records) -> Limit | None:
    """From the best of all rounds: a limit is what the machine can do, not what it mostly does."""
    rounds, work = (measured(records, LIMIT, part) for part in ("rounds", "work"))
    if not rounds or work["bytes"] < _LEAST_BYTES:
        return None
    peak = max(turn["flops_per_second"] for turn in rounds)
    moving = min(turn["seconds_to_move"] for turn in rounds)
    longer = max((work["flops"] / peak, "FMA"), (moving, "memory"))
    return Limit(*longer, peak, work["bytes"] / moving)


def share(records: Records, engine: str) -> float | None:
    least, own = limit(records), time(records, engine)
    return least.seconds / own.median if least and own else None


def starts(records: Records, engine: str, kind: str) -> list[dict]:
    """The `cold` or the `warm` starts. Eager torch has no cache, so its one start is both."""
    if kind == "warm" and engine != TORCH:
        return measured(records, engine, "warm") or []
    return [cold] if (cold := measured(records, engine, "cold")) else []


def start_seconds(records: Records, engine: str, kind: str, imported: bool = False) -> float | None:
    """From load, or from the import before it, to the first result."""
    found = starts(records, engine, kind)
    times = [start["load_seconds"] + imported * start["import_seconds"] for start in found]
    return statistics.median(times) if times else None


def summary(records: Records) -> dict:
    """The derived figures that the JSON holds beside the records."""
    engines = {
        engine: {"seconds": found._asdict(), "share_of_limit": share(records, engine)}
        for engine in records
        if engine != LIMIT and (found := time(records, engine))
    }
    least = limit(records)
    return {"limit": least and least._asdict(), "engines": engines}
