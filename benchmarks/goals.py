"""The targets, and whether a run meets them. `suites` maps a suite to its workloads' records."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean, median
from typing import NamedTuple

import figures
from cases import GENERAL, INDUCTOR, NUMPY, ORT, PEERS, TORCH_TREADLE, peers_of
from figures import Records
from models import MODELS
from scientific import PROGRAMS
from suites import CHAINS, MEMORY_BOUND, PRODUCTS

Suites = dict[str, dict[str, Records]]
Values = dict[str, float | None]

_LINEAR = 1.2  # the exponent up to which growth counts as about linear
_NAMED = 10  # more workloads than this are only counted, where a run lacks them


class Verdict(NamedTuple):
    target: str
    engine: str
    value: float
    bound: str
    result: str
    """`met`, `missed`, `reported` if there is no bound, or `incomplete` if a figure is lacking."""
    detail: str


def judge(
    target: str,
    engine: str,
    values: Values,
    most: float | None = None,
    *,
    least: float | None = None,
    average: Callable[[Iterable[float]], float] | None = None,
) -> Iterator[Verdict]:
    """Holds each of the values, or their average, to a bound. With none it says nothing."""
    known = {name: value for name, value in values.items() if value is not None}
    if not known:
        return

    def passes(value: float) -> bool:
        return (most is None or value <= most) and (least is None or value >= least)

    if average:
        value, notes = average(known.values()), []
    else:
        value = (max if least is None else min)(known.values())
        notes = [f"{name} {v:.2f}" for name, v in known.items() if not passes(v)]
    lacking = [name for name in values if name not in known]
    bound = f"at most {most}" if most is not None else f"at least {least}" if least else ""
    if not bound:
        result = "reported"
    elif lacking and not notes:  # one value can miss a target, but only all can meet it
        result = "incomplete"
    else:
        result = "met" if passes(value) else "missed"
    if lacking:
        notes.append(f"lacks {', '.join(lacking) if len(lacking) <= _NAMED else len(lacking)}")
    yield Verdict(target, engine, value, bound, result, "; ".join(notes))


def _quotient(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def growth(rows: dict[str, Records], engine: str, cost: Callable[[dict], float]) -> Values:
    """The exponent of the cost in the number of ops, between each size and the next."""
    costs = {name: figures.measured(rows.get(name, {}), engine, "cold") for name in CHAINS}
    return {
        f"{CHAINS[a]} to {CHAINS[b]}": (
            math.log(cost(costs[b]) / cost(costs[a]), CHAINS[b] / CHAINS[a])
            if costs[a] and costs[b]
            else None
        )
        for a, b in itertools.pairwise(CHAINS)
    }


def added_bytes(start: dict) -> int:
    return start["peak_bytes"] - start["import_bytes"]


def speed_up(records: Records, engine: str | None) -> float | None:
    found = figures.ratio(records, NUMPY, engine)
    return found and found.median


def over_program_peers(name: str, records: Records, engine: str) -> float | None:
    """The time over that of the fastest of Numba and JAX, if each of them has run the program."""
    peers = peers_of(name)
    if not all(figures.time(records, peer) for peer in peers):
        return None
    found = figures.ratio(records, engine, figures.fastest_peer(records, peers))
    return found and found.median


def _programs(rows: dict[str, Records], backend: str) -> Iterator[Verdict]:
    def row(target: str, values: Values, average=None, **bound) -> Iterator[Verdict]:
        return judge(target, backend, values, average=average, **bound if backend == "cpu" else {})

    rows = {name: rows.get(name, {}) for name in PROGRAMS}
    values = {name: speed_up(records, backend) for name, records in rows.items()}
    yield from row("Programs' speed-up over NumPy, geometric mean", values, geometric_mean, least=6)
    least = 0.8 if backend == "cpu" else 0  # with no bound the worst is still the least
    yield from judge("Each program's speed-up over NumPy", backend, values, least=least)
    values = {name: over_program_peers(name, records, backend) for name, records in rows.items()}
    target = "Programs over the faster of Numba and JAX, geometric mean"
    yield from row(target, values, geometric_mean, most=0.9)
    values = {name: figures.start_seconds(rows[name], backend, "cold") for name in rows}
    yield from row("Seconds of a program's first call, median", values, median, most=1.5)
    yield from row("Seconds of each program's first call", values, most=10)


def verdicts(suites: Suites, backends: Iterable[str]) -> list[Verdict]:
    def each(suite: str, names: Iterable[str], figure: Callable, *arguments) -> Values:
        return {name: figure(suites.get(suite, {}).get(name, {}), *arguments) for name in names}

    def over(records: Records, engine: str, peer: str | None) -> float | None:
        found = figures.ratio(records, engine, peer)
        return found and found.median

    def over_fastest(records: Records, engine: str) -> float | None:
        peers = [peer for peer in PEERS if peer != ORT or engine != "cuda"]
        complete = all(figures.time(records, peer) for peer in peers)
        return over(records, engine, figures.fastest_peer(records)) if complete else None

    def start(records: Records, engine: str, peer: str, kind: str) -> float | None:
        return _quotient(*(figures.start_seconds(records, name, kind) for name in (engine, peer)))

    def rows(backend: str) -> Iterator[Verdict]:
        def row(target: str, values: Values, cpu, opencl=None, **how) -> Iterator[Verdict]:
            most = {"cpu": cpu, "opencl": opencl}.get(backend)
            return judge(target, backend, values, most, **how)

        models = each("models", MODELS, over, backend, ORT)
        yield from row(
            "Models over ONNX Runtime, geometric mean", models, 0.92, 1.1, average=geometric_mean
        )
        yield from row("Each model over ONNX Runtime", models, 1.0)
        zoo = suites.get("zoo", {})
        for engine, kind in ((backend, "Zoo"), (backend + GENERAL, "Dynamic zoo")):
            values = each("zoo", zoo, over, engine, ORT)
            yield from row(
                f"{kind} over ONNX Runtime, geometric mean", values, 0.85, average=geometric_mean
            )
            yield from row(f"{kind} over ONNX Runtime, each", values, 1.2)
        values = each("kernels", MEMORY_BOUND, over_fastest, backend)
        yield from row("Each memory-bound kernel over the fastest peer", values, 1.0, 1.2)
        values = each("kernels", PRODUCTS, over_fastest, backend)
        yield from row("Matmul and attention over the fastest peer", values, 1.05, 1.2)
        values = each("models", MODELS, start, backend, INDUCTOR, "cold")
        yield from row("Each cold start over Inductor's", values, 0.5, 1.5)
        values = each("models", MODELS, start, backend, ORT, "warm")
        yield from row("Each warm start over ONNX Runtime's", values, 2, 3)
        values = each("kernels", ("call", "call-jit"), over, backend, ORT)
        yield from row("A call on 16 values over ONNX Runtime's", values, 2)
        for what, cost in (("time", lambda cold: cold["load_seconds"]), ("memory", added_bytes)):
            values = growth(suites.get("scaling", {}), backend, cost)
            yield from row(f"Exponent of compile {what} in ops", values, _LINEAR, _LINEAR)
        yield from _programs(suites.get("programs", {}), backend)

    values = each("models", MODELS, over, TORCH_TREADLE, INDUCTOR)
    compiled = judge("Each model under torch.compile over Inductor", TORCH_TREADLE, values, 1.0)
    return [*(verdict for backend in backends for verdict in rows(backend)), *compiled]
