"""Where a call's time goes, kernel by kernel: the report of `treadle bench`."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from treadle import BackendError
from treadle.explain._explain import _groups, _host_calls, _kernels, _steps
from treadle.explain._record import record
from treadle.explain._report import HostCallReport, StepReport
from treadle.explain._terminal import (
    Line,
    _count,
    _duration,
    _host_call_table,
    _op_names,
    _table,
    plan_outline,
)
from treadle.explain._work import Work, count_work
from treadle.ir import Node
from treadle.pipeline._planning._planner import body_of
from treadle.runtime._compiling._compiler import Compiler, Request
from treadle.runtime._running._timing import LaunchTime, Timing


@attrs.frozen
class KernelProfile:
    """A distinct kernel. `seconds` is for all its `launches` in one call."""

    number: int
    label: str
    ops: list[str]
    scheduler: str
    launches: int
    seconds: float
    share: float
    gflops_per_second: float | None
    gigabytes_per_second: float | None
    works_with: list[int]
    """Other kernels of the same fusion group. The rates are then those of the whole group."""


@attrs.frozen
class Profile:
    """It is also the form of the JSON."""

    program: str
    device: str
    emulated: bool
    calls: int
    call_seconds: dict[str, float]
    kernel_seconds: float
    kernels: list[KernelProfile]
    """Those that run in a call, slowest first."""
    host_calls: list[HostCallReport]
    plan: list[StepReport]


def profile(
    name: str, compiler: Compiler, request: Request, repeats: int, seconds: float
) -> Profile:
    """Compile the request, and time `repeats` calls or as many as start within `seconds`."""
    device = compiler.device
    device.require_hardware()
    found = record(compiler, request, repeats, seconds)
    if not isinstance(found.timing, Timing):
        raise BackendError(f"there is nothing to time: {found.timing}. Use --backend cpu.")
    nodes = [*found.launched()]
    kernels = _kernels(found, nodes)
    groups = _groups(found, nodes, kernels)
    times, rows = found.times_by_node(), []
    total = sum(launch.seconds for launch in found.timing.launches)
    for kernel in (kernel for kernel in kernels if kernel.launches):
        own = [groups[number] for number in kernel.groups if not groups[number].on_load]
        works = [_work(node, times.get(node, [])) for node in (nodes[g.number] for g in own)]
        spent = sum(group.seconds or 0 for group in own)
        siblings = {k for group in own for k in group.kernels if kernels[k].launches}
        rows.append(
            KernelProfile(
                number=kernel.number,
                label=kernel.label,
                ops=[op.name for op in own[0].ops] if own else [],
                scheduler=kernel.scheduler,
                launches=kernel.launches,
                seconds=kernel.seconds or 0.0,
                share=(kernel.seconds or 0.0) / total if total else 0.0,
                gflops_per_second=_rate([w.products + w.others for w in works], spent),
                gigabytes_per_second=_rate([w.read + w.written for w in works], spent),
                works_with=sorted(siblings - {kernel.number}),
            )
        )
    places = ("min", "lower_quartile", "median", "upper_quartile", "max")
    quantiles = np.quantile(found.timing.calls, np.linspace(0, 1, len(places))).tolist()
    return Profile(
        program=name,
        device=f"{device.name} ({device.description})",
        emulated=device.emulated,
        calls=found.timing.repeats,
        call_seconds=dict(zip(places, quantiles, strict=True)),
        kernel_seconds=sum(row.seconds for row in rows),
        kernels=sorted(rows, key=lambda row: -row.seconds),
        host_calls=[call for call in _host_calls(found, nodes) if not call.on_load],
        plan=_steps(found),
    )


def _work(node: Node, launches: Sequence[LaunchTime]) -> Work:
    """For all of a group's runs in a call. If its sizes change, that is estimated from samples."""
    busiest = max(launches, key=lambda launch: launch.count, default=LaunchTime())
    body = body_of(node)
    samples = [attrs.astuple(count_work(body, sizes)) for sizes in busiest.sizes] or [(0, 0, 0, 0)]
    return Work(*(sum(part) * busiest.count // len(part) for part in zip(*samples, strict=True)))


def _rate(amounts: Sequence[int], seconds: float) -> float | None:
    return sum(amounts) / seconds / 1e9 if seconds and any(amounts) else None


def profile_lines(report: Profile) -> Iterator[Line]:
    def rate(value: float | None, kernel: KernelProfile) -> str:
        if value is None:
            return "-"
        return f"{value:.1f}*" if kernel.works_with else f"{value:.1f}"

    least, lower, median, upper, most = map(_duration, report.call_seconds.values())
    launches = _count(sum(kernel.launches for kernel in report.kernels), "launch")
    yield f"{report.program} on {report.device}", "bold"
    yield (
        f"  Call: {median}, the median of {report.calls}."
        f" Half took {lower} to {upper}, and all {least} to {most}."
    )
    yield f"  Kernels: {_duration(report.kernel_seconds)} in {launches}, with a wait after each."
    if report.emulated:
        yield "  These are the emulator's times, and say nothing of hardware."
    rows = [
        (
            *(k.number, k.launches, _duration(k.seconds), f"{k.share:.1%}"),
            *(rate(k.gflops_per_second, k), rate(k.gigabytes_per_second, k)),
            *(k.scheduler, _op_names(k.ops)),
        )
        for k in report.kernels
    ]
    columns = ">kernel >launches >time >share >GFLOP/s >GB/s scheduler ops"
    yield from _table("Kernels, slowest first", columns, rows, len(rows))
    if any(kernel.works_with for kernel in report.kernels):
        yield from ("", "* Several kernels share these ops, and the rate is for them together.")
    yield from _host_call_table(report.host_calls)
    yield from plan_outline(report.plan)
