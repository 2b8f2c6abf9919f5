"""The two things to assert of a pass or a scheduler."""

from collections.abc import Iterable
from typing import Any

from treadle import InputError
from treadle.diagnosis._diagnose import diagnose
from treadle.diagnosis._results import Fault
from treadle.diagnosis._shrink import shrink
from treadle.pipeline._compare import APPROXIMATION_LIMIT, TOLERANCE
from treadle.pipeline._config import PipelineSource
from treadle.testing._contracts import breach
from treadle.testing._subject import Program, Subject, Tested, Trial
from treadle.testing._verify import MiscompileError

_SHRINKING_SECONDS = 30


def assert_preserves_values(
    subject: Tested,
    program: Program = None,
    /,
    *arguments: Any,
    seeds: Iterable[int] = range(32),
    after: str | None = None,
    before: str | None = None,
    pipeline: PipelineSource | None = None,
    backend: str = "reference:kernels",
    tolerance: float = TOLERANCE,
    max_error: float = APPROXIMATION_LIMIT,
) -> None:
    """Fail unless programs that are compiled with a pass or a scheduler agree with the reference.

    `subject` is an instance or an installed name. `program` is a function for `arguments`, or a
    `Sample`; without one, each seed gives a random program. It also fails if the subject never
    does anything. With no `pipeline`, both `default` and `gpu-schedules` are used.

    A subject that is approximate may add a relative L2 error of up to `max_error`.
    """
    __tracebackhide__ = True
    if not 0 <= max_error <= APPROXIMATION_LIMIT:
        raise InputError(f"max_error must be from 0 to {APPROXIMATION_LIMIT}, not {max_error}")
    tested = Subject(subject, backend, pipeline, after, before)
    for trial in tested.trials(program, arguments, seeds):
        diagnosis = diagnose(trial.case, trial.compiler, tolerance, _SHRINKING_SECONDS)
        if finding := diagnosis.finding:
            raise trial.failure(finding.culprit, finding.message, finding.case)
        for measured in diagnosis.approximations:
            if measured.step == tested.title and measured.error > max_error:
                message = f"adds a relative error of {measured.error:.2g}, above {max_error:g}"
                raise trial.failure(tested.title, f"{tested.title} {message}", trial.case)


def assert_keeps_contracts(
    subject: Tested,
    program: Program = None,
    /,
    *arguments: Any,
    seeds: Iterable[int] = range(32),
    after: str | None = None,
    before: str | None = None,
    pipeline: PipelineSource | None = None,
    backend: str = "reference:kernels",
) -> None:
    """Fail unless a pass or a scheduler keeps the barrier contract and the hash contract.

    The arguments are those of `assert_preserves_values`. No kernel is run.
    """
    __tracebackhide__ = True
    tested = Subject(subject, backend, pipeline, after, before)
    for trial in tested.trials(program, arguments, seeds):
        if fault := breach(tested, trial.case, trial.compiler):
            raise _shrunk(tested, trial, fault)


def _shrunk(subject: Subject, trial: Trial, fault: Fault) -> MiscompileError:
    case, fault = shrink(
        trial.case, fault, lambda part: breach(subject, part, trial.compiler), _SHRINKING_SECONDS
    )
    return trial.failure(fault.culprit or subject.title, fault.message, case)
