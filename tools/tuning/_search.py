"""Share a time budget among a program's groups, and its trials among the runners."""

import contextlib
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeAlias

import attrs

from treadle import BackendError
from treadle.pipeline._winners import Identity, Winner, describe
from treadle.tuning._groups import Target
from treadle.tuning._jobs import Listing, Obstacle, Trial, TrialRunner, WorkerLostError
from treadle.tuning._store import Store
from treadle.tuning._study import Study, name_of

_Answer: TypeAlias = Listing | Trial | Obstacle | None
_ROUND = 8  # trials that a group has in a row, since a runner builds its first guess anew each time
_LISTING = ""  # among the names of the candidates that are running


def _same_group(record: Winner, winners: Sequence[Winner]) -> list[Winner]:
    return [w for w in winners if w.is_for(record.device, record.group, record.types)]


def own_record(record: Winner, winners: Sequence[Winner]) -> Winner | None:
    return next((w for w in _same_group(record, winners) if w.replaces == record.replaces), None)


class Search:
    """`tell` hears of what a user should know at once. All that is found is stored at once too."""

    def __init__(
        self, targets: Sequence[Target], store: Store, tell: Callable[[str], None], *, resume: bool
    ) -> None:
        earlier, winners = store.trials() if resume else {}, store.winners()
        self.studies = [
            Study(
                target,
                target.task,
                own_record(target.untuned, winners),
                earlier.get(target.context, []),
            )
            for target in targets
        ]
        self._store, self._tell = store, tell

    def run(self, runners: Sequence[TrialRunner], seconds: float) -> Generator[Study, None, None]:
        """Gives each group as a job for it starts. It closes the runners."""
        deadline, idle = time.monotonic() + seconds, list(runners)
        jobs: dict[Future[_Answer], tuple[TrialRunner, Study, str]] = {}
        with ThreadPoolExecutor(len(runners)) as pool, contextlib.ExitStack() as open_runners:
            for runner in runners:
                open_runners.callback(runner.close)
            while True:
                while idle and (left := deadline - time.monotonic()) > 0 and (job := self._next()):
                    runner, (study, candidate) = idle.pop(0), job
                    study.running.add(name := name_of(candidate) if candidate else _LISTING)
                    jobs[pool.submit(self._work, runner, study, candidate, left)] = (
                        runner,
                        study,
                        name,
                    )
                    yield study
                if not jobs:
                    return
                for future in wait(jobs, return_when=FIRST_COMPLETED).done:
                    runner, study, name = jobs.pop(future)
                    study.running.remove(name)
                    try:
                        self._take_answer(study, future.result())
                        idle.append(runner)
                    except WorkerLostError as error:
                        if not (idle or jobs):
                            raise BackendError(f"{error}. No worker is left.") from None
                        self._tell(str(error))

    def _next(self) -> tuple[Study, Identity | None] | None:
        """The costliest group first. Its priority shrinks with each round that it has had."""

        def priority(study: Study) -> float:
            return study.target.seconds / (1 + (len(study.finished) + len(study.running)) // _ROUND)

        waiting = []
        for study in sorted(self.studies, key=priority, reverse=True):
            if study.offered is None and not (study.obstacle or study.running):
                return study, None
            if not study.obstacle and (found := study.next_candidate()):
                if found[0] == 0:
                    return study, found[1]
                waiting.append((found[0], study, found[1]))
        return min(waiting, key=lambda job: job[0])[1:] if waiting else None

    def _work(
        self, runner: TrialRunner, study: Study, candidate: Identity | None, left: float
    ) -> _Answer:
        """In a thread, where Ctrl-C cannot come between a trial and its record."""
        if candidate is None:
            return runner.list_candidates(study.task, left)
        if isinstance(answer := runner.trial(study.task, candidate, left), Trial):
            self._store.record(study.target.context, answer)
        return answer

    def _take_answer(self, study: Study, answer: _Answer) -> None:
        match answer:
            case Obstacle(needs_arrays=True):
                if study.task.arrays is None:
                    if (arrays := study.target.arrays()) is None:
                        study.obstacle = "the reference does not reach it with these sizes"
                    else:
                        study.task = attrs.evolve(study.task, arrays=tuple(arrays))
            case Obstacle(reason):
                study.obstacle = reason
            case Listing():
                study.learn(answer)
                self._store_best(study)
            case Trial():
                study.trials[name_of(answer.candidate)] = answer
                self._store_best(study)

    def _store_best(self, study: Study) -> None:
        if (record := study.best_record()) is None or record == study.stored:
            return
        seen = study.stored
        if seen and seen.candidate and name_of(seen.candidate) not in (study.offered or {}):
            self._tell(f"{describe(seen.candidate)} is no longer offered for {seen.types}")

        def merge(winners: list[Winner]) -> list[Winner]:
            present = own_record(record, winners)
            if present and present != seen and present.speedup >= record.speedup:
                return winners  # another tuner has done better meanwhile
            others = [winner for winner in winners if winner is not present]
            # That the first guess stands needs saying only beside another pipeline's winner.
            kept = record.candidate or _same_group(record, others)
            study.stored = record
            return [*others, record] if kept else others

        self._store.update(merge)
