"""The report of operations.py: a table of the families, and the cases that miss a target."""

import statistics

MOST_RATIO, MEAN_RATIO = 1.5, 0.6
SHORT = 100e-6  # seconds; a shorter call is mostly overhead
SCRATCH_FACTOR = 4
# Ten times the size may cost this much more, since the larger arrays no longer fit a cache. The
# peer's growth is allowed too.
MOST_GROWTH = 40
_LOADING = 4 << 20  # bytes that tracing and loading a program may take, whatever its arrays are


def ratio(record: dict) -> float:
    return record["time"] / record["peer_time"]


def is_slow(record: dict) -> bool:
    return record["time"] > SHORT and ratio(record) > MOST_RATIO


def is_wasteful(record: dict) -> bool:
    allowed = max(SCRATCH_FACTOR * record["bytes"], record["peer_scratch"])
    return record["scratch"] > allowed + _LOADING


def stands_out(record: dict, least_ratio: float) -> bool:
    return "failure" in record or ratio(record) > least_ratio or is_wasteful(record)


def line(record: dict) -> str:
    name = f"{record['name']} {record['size']}"
    if "failure" in record:
        return f"FAILED {name}: {record['failure']}"
    times = f"{record['time'] * 1e3:8.2f} ms, peer {record['peer_time'] * 1e3:8.2f}"
    scratch = f"scratch {record['scratch'] / 1e6:4.0f} MB, peer {record['peer_scratch'] / 1e6:4.0f}"
    return f"{ratio(record):6.2f} {times} | {scratch}{'!' if is_wasteful(record) else ' '}| {name}"


def _steep(records: list[dict]) -> list[str]:
    usual = {record["name"]: record for record in records if record["size"] == "usual"}
    lines = []
    for large in records:
        if large["size"] == "large" and (small := usual.get(large["name"])):
            ours, theirs = (large[key] / small[key] for key in ("time", "peer_time"))
            if ours > max(MOST_GROWTH, theirs):
                lines.append(f"{ours:5.0f} times, peer {theirs:3.0f} | {large['name']}")
    return lines


def _row(title: str, records: list[dict]) -> str:
    ratios = [ratio(record) for record in records]
    counts = sum(map(is_slow, records)), sum(map(is_wasteful, records))
    worst = max((ratio(record) for record in records if record["time"] > SHORT), default=0)
    mean = statistics.geometric_mean(ratios)
    return f"| {title} | {len(records)} | {mean:.2f} | {worst:.2f} | {counts[0]} | {counts[1]} |"


def tables(records: list[dict]) -> str:
    timed = [record for record in records if "failure" not in record]
    groups: dict[str, list[dict]] = {}
    for record in timed:
        groups.setdefault(f"{record['peer']}: {record['family']}", []).append(record)
    lines = [
        "",
        f"| Family | Cases | Geometric mean | Worst | Over {MOST_RATIO} | Too much scratch |",
    ]
    lines += ["|---|---|---|---|---|---|", *(_row(*group) for group in groups.items())]
    if timed:
        lines += [_row("All", timed), f"\nThe target for the mean is at most {MEAN_RATIO}."]
    misses = {
        "Slow": map(line, sorted(filter(is_slow, timed), key=ratio, reverse=True)),
        "Too much scratch": map(line, filter(is_wasteful, timed)),
        "Steep growth with the size": _steep(timed),
        "Failed": (line(record) for record in records if "failure" in record),
    }
    for title, listed in misses.items():
        if listed := list(listed):
            lines += [f"\n{title}:", *listed]
    return "\n".join(lines)
