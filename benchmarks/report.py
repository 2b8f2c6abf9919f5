"""A run's results as Markdown tables, aligned so that they also read well in a terminal."""

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

import figures
import goals
from cases import (
    FAST,
    GENERAL,
    INDUCTOR,
    JAX,
    LIMIT,
    NUMBA,
    NUMBA_PARALLEL,
    NUMPY,
    ORT,
    TORCH_TREADLE,
    is_backend,
)
from figures import Records, Spread
from models import PAST, TOKENS
from scientific import PROGRAMS, STYLE_TITLES
from suites import CHAINS

Rows = dict[str, Records]
Column = tuple[str, Callable[[Records], str | None]]


def markdown(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[cell.replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return f"{caption}\n\n" + "".join(f"| {line} |\n" for line in lines)


def number(value: float | None, scale: float = 1) -> str | None:
    """Three digits, and never an exponent."""
    if value is None:
        return None
    rounded = f"{value * scale:.2e}"
    return f"{value * scale:.{max(0, 2 - int(rounded.partition('e')[2]))}f}"


def _spread(found: Spread | None, scale: float | None = None) -> str | None:
    if found is None:
        return None
    parts = [f"{part:.2f}" if scale is None else number(part, scale) for part in found]
    return "{} ({}-{})".format(*parts)


def _table(caption: str, rows: Rows, columns: Sequence[Column]) -> Iterator[str]:
    """Columns with no figure are left out, and so is a table with none."""
    cells = {title: [cell(records) for records in rows.values()] for title, cell in columns}
    if cells := {title: column for title, column in cells.items() if any(column)}:
        body = zip(rows, *cells.values(), strict=True)
        yield markdown(caption, ["Workload", *cells], [[c or "-" for c in row] for row in body])


def engines_of(rows: Rows) -> list[str]:
    return list(dict.fromkeys(e for records in rows.values() for e in records if e != LIMIT))


def _each(engines: Sequence[str], cell: Callable[[Records, str], str | None]) -> list[Column]:
    return [(engine, lambda records, e=engine: cell(records, e)) for engine in engines]


def _times(rows: Rows) -> Iterator[str]:
    def cell(records: Records, engine: str) -> str | None:
        failed = "failure" in records.get(engine, {})
        return "failed" if failed else _spread(figures.time(records, engine), 1e3)

    return _table("Milliseconds a call: median (quartiles).", rows, _each(engines_of(rows), cell))


def _shares(rows: Rows) -> Iterator[str]:
    def limit(records: Records) -> str | None:
        if not (found := figures.limit(records)):
            return None
        if found.bound == "FMA":
            return f"FMA, {found.flops_per_second / 1e9:.0f} GFLOP/s"
        return f"memory, {found.bytes_per_second / 1e9:.1f} GB/s"

    def share(records: Records, engine: str) -> str | None:
        return (found := figures.share(records, engine)) and f"{found:.0%}"

    columns = [("Limit", limit), *_each(engines_of(rows), share)]
    return _table("Share of the machine's limit.", rows, columns)


def _ratios(rows: Rows, engines: Sequence[str], peer: str) -> list[Column]:
    return [
        (f"{e} / {peer}", lambda records, e=e: _spread(figures.ratio(records, e, peer)))
        for e in engines
    ]


def _error(records: Records) -> str | None:
    ours = (e for e in records if is_backend(e) or e == TORCH_TREADLE)
    errors = [found for e in ours if (found := figures.measured(records, e, "error")) is not None]
    return f"{max(errors):.1e}" if errors else None


def _models(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    columns = _ratios(rows, backends, ORT if ORT in engines_of(rows) else INDUCTOR)
    columns += [*_ratios(rows, [TORCH_TREADLE], INDUCTOR), ("Treadle's error", _error)]
    yield from _table("Ratios of times: median (quartiles).", rows, columns)

    def pair(figure: Callable[[Records, str, str], float | None], scale: float) -> list[Column]:
        def cell(records: Records, engine: str) -> str | None:
            both = [number(figure(records, engine, kind), scale) for kind in ("cold", "warm")]
            return ", ".join(part or "-" for part in both) if any(both) else None

        return _each(engines_of(rows), cell)

    def peak(records: Records, engine: str, kind: str) -> int | None:
        peaks = (start["peak_bytes"] for start in figures.starts(records, engine, kind))
        return max(filter(None, peaks), default=None)

    def recompiled(records: Records) -> str:
        warm = {e: figures.starts(records, e, "warm") for e in records}
        return ", ".join(e for e in warm if any(start["compiles"] for start in warm[e]))

    columns = [*pair(figures.start_seconds, 1), ("Compiled though warm", recompiled)]
    yield from _table("Seconds from load to first result: cold, warm.", rows, columns)
    columns = pair(lambda *which: figures.start_seconds(*which, imported=True), 1)
    yield from _table("The same with the engine's import: cold, warm.", rows, columns)
    yield from _table("Peak MB up to the first result: cold, warm.", rows, pair(peak, 1e-6))


def _zoo(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    return _models(rows, [engine for engine in engines_of(rows) if is_backend(engine)])


def _fast(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    columns = _ratios(rows, [backend + FAST for backend in backends], ORT)
    for backend in backends:
        columns += _ratios(rows, [backend + FAST], backend)
    return _table("Times with the fast pipeline, as ratios: median (quartiles).", rows, columns)


def _kernels(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    def cell(records: Records, engine: str) -> str | None:
        return _spread(figures.ratio(records, engine, figures.fastest_peer(records)))

    columns = [("Peer", figures.fastest_peer), *_each(backends, cell), ("Treadle's error", _error)]
    return _table("Time over the fastest peer's: median (quartiles).", rows, columns)


def _decoder(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    def cell(records: Records, engine: str) -> str | None:
        rounds = figures.measured(records, engine, "rounds")
        return _spread(rounds and figures.spread([TOKENS / seconds for seconds in rounds]), 1)

    caption = f"Tokens a second, for {TOKENS} tokens after {PAST}, and ratios of times."
    return _table(caption, rows, _each(engines_of(rows), cell) + _ratios(rows, backends, ORT))


def _scaling(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    body = [
        [str(CHAINS[name]), engine, number(seconds), number(seconds / CHAINS[name], 1e3), megabytes]
        for name, records in rows.items()
        for engine in backends
        if (cold := figures.measured(records, engine, "cold"))
        for seconds, megabytes in [(cold["load_seconds"], number(goals.added_bytes(cold), 1e-6))]
    ]
    header = ["Ops", "Backend", "Seconds", "ms an op", "Peak MB above the import's"]
    if body:
        yield markdown("From load to first result, with every cache empty.", header, body)


def program_speed_ups(rows: Rows, backends: Sequence[str]) -> dict[str, goals.Values]:
    """Over NumPy, for each engine and program. The faster of Numba's two forms counts."""
    engines = {engine: [engine] for engine in (*backends, JAX)} | {NUMBA: [NUMBA, NUMBA_PARALLEL]}
    return {
        engine: {
            name: goals.speed_up(records, figures.fastest_peer(records, engines[engine]))
            for name, records in rows.items()
        }
        for engine in (*backends, NUMBA, JAX)
    }


def _programs(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    def each(figure: Callable, *arguments) -> goals.Values:
        return {name: figure(records, *arguments) for name, records in rows.items()}

    def numpy_ms(records: Records) -> float | None:
        return (found := figures.time(records, NUMPY)) and found.median * 1e3

    columns = {"NumPy, ms": each(numpy_ms), **program_speed_ups(rows, backends)}
    for e in backends:
        columns[f"{e} / peer"] = {n: goals.over_program_peers(n, rows[n], e) for n in rows}
        columns[f"{e}: first call, s"] = each(figures.start_seconds, e, "cold")
    columns = {title: values for title, values in columns.items() if any(values.values())}

    def means(title: str, names: Sequence[str]) -> list[str]:
        """A mean that lacks some of its programs says how many it has."""
        cells = [f"**{title}** ({len(names)})"]
        for values in columns.values():
            known = [values[name] for name in names if values[name]]
            mean = number(geometric_mean(known)) if known else "-"
            cells.append(f"{mean} (of {len(known)})" if 0 < len(known) < len(names) else mean)
        return cells

    body = [means("All", [*rows])]
    for style, title in STYLE_TITLES.items():
        if names := [name for name in rows if PROGRAMS[name].style == style]:
            body.append(means(title, names))
            body += [[n, *(number(values[n]) or "-" for values in columns.values())] for n in names]
    caption = (
        "Each engine's speed-up over NumPy, and Treadle's time over the faster peer's. "
        "Bold rows are geometric means."
    )
    if columns:
        yield markdown(caption, ["Program", *columns], body)


def _dynamic(rows: Rows, backends: Sequence[str]) -> Iterator[str]:
    columns = _each(backends, lambda records, e: _spread(figures.ratio(records, e + GENERAL, e)))
    return _table("Time of one program for all shapes, over that of one for each.", rows, columns)


_HEADLINES = {"models": _models, "kernels": _kernels, "decoder": _decoder, "scaling": _scaling}
_HEADLINES |= {"dynamic": _dynamic, "odd": _kernels, "fast": _fast}
_HEADLINES |= {"zoo": _zoo, "programs": _programs, "small-programs": _programs}


def suite_tables(name: str, rows: Rows, backends: Sequence[str]) -> str:
    parts = [*_HEADLINES[name](rows, backends), *_times(rows), *_shares(rows)]
    return "\n".join([f"## {name.capitalize()}\n", *parts])


def machine_line(results: dict) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['threads']} threads on {'; '.join(machine['devices'])}. {versions}.\n"


def failures(results: dict) -> list[str]:
    return [
        f"{suite}, {name}: {engine}: {record['failure']}"
        for suite, rows in results["suites"].items()
        for name, records in rows.items()
        for engine, record in records.items()
        if "failure" in record
    ]


def verdict_table(verdicts: Sequence[goals.Verdict]) -> str:
    rows = [[v.target, v.engine, f"{v.value:.2f}", v.bound, v.result, v.detail] for v in verdicts]
    header = ["Target", "Engine", "Figure", "Bound", "Result", "Detail"]
    caption = "## Targets\n\nWhere each workload must meet the bound, the figure is the worst."
    return markdown(caption, header, rows) if rows else ""
