"""Run programs on a target, many in one function, and say which are wrong."""

import contextlib
import functools
import re
from typing import NamedTuple

import treadle
from differential.oracle import Case, UnfitError
from differential.program import SCOPE
from treadle.pipeline._config import load_pipeline

TARGETS = (
    *("reference", "reference+default", "reference+debug"),
    *("reference:kernels", "reference:kernels+gpu-schedules"),
    *("cpu", "cpu+gpu-schedules", "cpu+debug", "cpu+minimal"),
    *("opencl", "opencl+gpu-schedules", "opencl+debug", "opencl+minimal"),
    *("cuda-emu", "cuda-emu+debug", "cuda-emu+minimal"),
)
# Refusals on purpose, which the generator does not foresee.
_REFUSAL = re.compile(
    r"shows through a reshape|is not contiguous and then"  # NumPy may or may not copy
    r"|\d does not fit in u?int"  # some of NumPy's functions wrap a Python int
    r"|raised to a negative power"  # NumPy lets an empty array pass
)
_pipeline = functools.cache(load_pipeline)


class Fault(NamedTuple):
    message: str
    programs: list
    """One, unless they fail only together."""
    is_refusal: bool = False


def compile_together(programs, target, pipeline=None):
    backend, _, name = target.partition("+")
    names = [[f"p{n}_{k}" for k in program.inputs()] for n, program in enumerate(programs)]
    body = [line for n, program in enumerate(programs) for line in program.body(f"p{n}_")]
    results = (f"p{n}_{k}" for n, program in enumerate(programs) for k in program.outputs)
    lines = [f"def function({', '.join(name for own in names for name in own)}):", *body]
    exec("\n    ".join([*lines, f"return [{', '.join(results)}]"]), scope := dict(SCOPE))
    dynamic = {
        name: range(len(given.shape))
        for program, own in zip(programs, names, strict=True)
        for name, given in zip(own, program.inputs().values(), strict=True)
        if program.dynamic and given.shape
    }
    return treadle.jit(
        scope["function"],
        backend=backend,
        pipeline=pipeline or _pipeline(name or ("minimal" if target == "reference" else "default")),
        dynamic={name: list(axes) for name, axes in dynamic.items()} or False,
    )


def _wrong(function, cases):
    """The first wrong value of each case that has one. Arguments count: some are written to."""
    arguments = [{k: x.array() for k, x in case.program.inputs().items()} for case in cases]
    results = iter(function(*(array for own in arguments for array in own.values())))
    wrong = {}
    for n, (case, own) in enumerate(zip(cases, arguments, strict=True)):
        for k, got in (own | {k: next(results) for k in case.program.outputs}).items():
            if message := case.fault(k, got):
                wrong.setdefault(n, (k, message))
    return wrong


def _resized(case):
    with contextlib.suppress(UnfitError):
        return Case.of(case.program.resized()) if case.program.dynamic else case
    return case


def faults(cases, target, pipeline=None):
    """Dynamic programs are called again on other extents."""
    programs = [case.program for case in cases]
    try:
        function = compile_together(programs, target, pipeline)
        wrong, again = _wrong(function, cases), ""
        if not wrong and any(program.dynamic for program in programs):
            wrong, again = _wrong(function, list(map(_resized, cases))), "when resized, "
    except Exception as error:
        refused = isinstance(error, treadle.TreadleError) and bool(_REFUSAL.search(str(error)))
        whole = [Fault(f"{type(error).__name__}: {error}", programs, refused)]
        parts = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    else:
        whole = [Fault(again + text, [programs[n].cone(k)]) for n, (k, text) in wrong.items()]
        whole = whole if len(cases) == 1 else [Fault(f.message, programs) for f in whole[:1]]
        parts = [[cases[n]] for n in wrong]
    if len(cases) == 1:
        return whole
    return [f for part in parts for f in faults(part, target, pipeline)] or whole
