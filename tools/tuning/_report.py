"""The outcome of a search as plain data, and as lines for a terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from treadle.pipeline._winners import describe
from treadle.tuning._jobs import FAULTS
from treadle.tuning._search import own_record
from treadle.tuning._store import Store
from treadle.tuning._study import Study

_ROWS = 12  # of groups with no winner


def report(studies: Sequence[Study], store: Store, *, interrupted: bool) -> dict[str, Any]:
    winners, groups = store.winners(), []
    for study in studies:
        target = study.target
        stored = own_record(target.untuned, winners) or target.untuned
        groups.append(
            {
                "group": target.untuned.group,
                "ops": target.ops,
                "types": target.untuned.types,
                "count": target.count,
                "seconds": target.seconds,
                "winner": stored.candidate,
                "speedup": stored.speedup,
                "alternatives": None if study.offered is None else study.alternatives,
                "resumed": study.resumed,
                "trials": [attrs.asdict(trial) for trial in study.finished],
                "problems": [*study.problems, *filter(None, [study.obstacle])],
            }
        )
    complete = all(
        s.obstacle or (s.offered is not None and not s.next_candidate()) for s in studies
    )
    return {
        "file": str(store.path),
        "complete": complete and not interrupted,
        "interrupted": interrupted,
        "groups": groups,
    }


def lines(found: dict[str, Any], *, restarted: bool) -> Iterator[str]:
    groups = found["groups"]
    total = sum(group["seconds"] for group in groups)
    shown = [(k, g) for k, g in enumerate(groups, 1) if k <= _ROWS or g["winner"]]
    if shown:
        yield f"group  share  {'ops':<24}  {'result':<24}  {'trials':>8}  winner"
    for number, group in shown:
        trials = f"{len(group['trials'])}/{group['alternatives']}".replace("/None", "/?")
        winner = group["winner"] and f"{group['speedup']:.2f}x  {describe(group['winner'])}"
        yield (
            f"{number:>5}  {group['seconds'] / total:>5.0%}  {group['ops']:<24.24}"
            f"  {group['types'].partition('-> ')[2]:<24.24}  {trials:>8}  {winner or '-'}"
        )
    if len(shown) < len(groups):
        yield f"       and {len(groups) - len(shown)} more"
    for number, group in enumerate(groups, 1):
        yield from (f"group {number}: {problem}" for problem in group["problems"])
        for trial in (trial for trial in group["trials"] if trial["status"] in FAULTS):
            name = describe(trial["candidate"])
            yield f"group {number}: {name}: {trial['status']}: {trial['detail']}"
    count = sum(len(group["trials"]) for group in groups)
    resumed = sum(group["resumed"] for group in groups)
    wins = sum(bool(group["winner"]) for group in groups)
    earlier = f" ({resumed} from earlier searches)" if resumed else ""
    yield (
        f"\nTrials: {count}{earlier}."
        f" Groups with a winner: {wins} of {len(groups)}, in {found['file']}"
    )
    if wins:
        tuned = sum(group["seconds"] / group["speedup"] for group in groups)
        yield f"By those trials, the kernels take {tuned / total:.0%} of their untuned time."
    if noisy := sum(t["status"] == "undecided" for group in groups for t in group["trials"]):
        yield f"Gains lost in noise: {noisy}. On a quieter machine, --restart may confirm them."
    if not found["complete"]:
        cause = "Interrupted" if found["interrupted"] else "The budget ran out"
        command = "The same command without --restart" if restarted else "The same command"
        yield f"{cause}. {command} goes on from here."
