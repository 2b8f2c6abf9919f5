"""What is known of one group's candidates, which to try next, and which to store."""

import collections
import json

import attrs

from treadle.pipeline._winners import Identity, Winner
from treadle.tuning._groups import Target
from treadle.tuning._jobs import Listing, Task, Trial
from treadle.tuning._paired_timing import MARGIN

_HOPELESS = 1.5  # times the best, at which a change of one parameter will not make a winner
_NEAR, _FAR, _CUT_SHORT = range(3)


def name_of(candidate: Identity) -> str:
    return json.dumps(candidate, sort_keys=True)


def _changes(a: Identity, b: Identity) -> frozenset[str]:
    """The parameters in which they differ. A candidate without any is as near as can be."""
    ours, theirs = a.get("parameters"), b.get("parameters")
    if ours is None or theirs is None:
        return frozenset()
    return frozenset(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))


@attrs.define(eq=False)
class Study:
    """The trials of one group. As in Optuna, a study is a series of trials with one aim."""

    target: Target
    task: Task
    stored: Winner | None
    """Its record in the file, as this search last saw it."""
    earlier: list[Trial]
    """The trials of earlier searches."""
    offered: dict[str, Identity] | None = None
    first_guess: str | None = None
    trials: dict[str, Trial] = attrs.Factory(dict)
    running: set[str] = attrs.Factory(set)
    problems: list[str] = attrs.Factory(list)
    obstacle: str | None = None
    resumed: int = 0

    def learn(self, listing: Listing) -> None:
        self.offered = {name_of(candidate): candidate for candidate in listing.candidates}
        self.problems, first = listing.problems, self.target.untuned.replaces
        own = (name for name, candidate in self.offered.items() if candidate["scheduler"] == first)
        self.first_guess = next(own, None)
        self.trials = {n: t for t in self.earlier if (n := name_of(t.candidate)) in self.offered}
        self.resumed = len(self.finished)

    @property
    def finished(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.status != "unfinished"]

    @property
    def alternatives(self) -> int:
        return len((self.offered or {}).keys() - {self.first_guess})

    def next_candidate(self) -> tuple[int, Identity] | None:
        """The one nearest to its scheduler's best so far, with a rank: 0 is the most promising.

        So a grid is climbed one parameter at a time, and the rest of it waits for spare time.
        """
        offered, best = self.offered or {}, dict[str, tuple[float, Identity]]()
        if self.first_guess:
            best[self.target.untuned.replaces] = MARGIN, offered[self.first_guess]
        for trial in self.finished:
            scheduler, bound = trial.candidate["scheduler"], trial.bound or float("inf")
            if scheduler not in best or bound < best[scheduler][0]:
                best[scheduler] = bound, trial.candidate
        enough = _HOPELESS * min((bound for bound, _ in best.values()), default=1)

        tried = (trial.candidate for trial in self.finished)
        varied = collections.Counter(_changes(c, best[c["scheduler"]][1]) for c in tried)

        def order(name: str) -> tuple[int, ...]:
            candidate = offered[name]
            if name in self.trials:  # if it hangs, it must not use up every budget
                return _CUT_SHORT, 0
            if self.stored and candidate == self.stored.candidate:
                return _NEAR, -1
            if candidate["scheduler"] not in best:
                return _NEAR, 0
            bound, leader = best[candidate["scheduler"]]
            changes = _changes(candidate, leader)
            rank = _NEAR if len(changes) <= 1 and bound <= enough else _FAR
            return rank, len(changes), varied[changes]  # the parameters take turns

        done = {self.first_guess, *self.running, *(name_of(t.candidate) for t in self.finished)}
        name = min((name for name in offered if name not in done), key=order, default=None)
        return None if name is None else (order(name)[0], offered[name])

    def best_record(self) -> Winner | None:
        """What the file should hold for the group."""
        faster = [trial for trial in self.finished if trial.status == "faster"]
        held = name_of(self.stored.candidate) if self.stored and self.stored.candidate else None
        if held and held != self.first_guess:
            trial = next((t for t in self.finished if name_of(t.candidate) == held), None)
            if held in (self.offered or {}) and not trial:
                return self.stored  # it has still to be measured
            # Neither one noisy run nor a list that was cut short undoes a win.
            if not faster and ((trial.ratio or 1) < 1 if trial else self.problems):
                return self.stored
        if best := min(faster, key=lambda trial: trial.bound or 1, default=None):
            speedup = round(1 / (best.ratio or 1), 3)
            return attrs.evolve(self.target.untuned, candidate=best.candidate, speedup=speedup)
        return self.target.untuned
