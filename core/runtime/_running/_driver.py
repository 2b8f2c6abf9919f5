"""Carry out a plan that has control flow from Python, on any device.

The host waits for the device only where it needs a condition or a size, and now and then in a loop.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from treadle.ir import (
    Allocate,
    Branch,
    Index,
    Launch,
    PlanStep,
    ReadSize,
    Repeat,
    Requirement,
    SetSizes,
    Size,
    Swap,
    evaluate_index,
    sizes_in,
)
from treadle.runtime._device import Call
from treadle.runtime._running._arena import Arena

T = TypeVar("T")
_Sizes: TypeAlias = dict[Size, int]
_Action: TypeAlias = Callable[[_Sizes], object]
_Wrap: TypeAlias = Callable[[Launch, _Action], _Action]

_VALUES_KEPT = 4  # for each step. Most see the same sizes in every trip and every call.
# Waiting this often keeps the queue short, so that an error or Ctrl-C ends the loop soon.
_TRIPS_QUEUED = 32


def _remembered(used: Sequence[Size], compute: Callable[[_Sizes], T]) -> Callable[[_Sizes], T]:
    """`compute`, which depends on these sizes alone, with its latest results kept."""
    cached = functools.lru_cache(_VALUES_KEPT)(
        lambda *values: compute(dict(zip(used, values, strict=True)))
    )
    return lambda sizes: cached(*[sizes[size] for size in used])


def _evaluator(index: Index) -> Callable[[_Sizes], int]:
    if isinstance(index, int):
        return lambda _: index
    return _remembered([*sizes_in(index)], functools.partial(evaluate_index, index))


def python_driver(arena: Arena, wrap: _Wrap = lambda _, action: action) -> _Action:
    """Each step becomes a function of the sizes, which it may also change.

    `wrap` takes a launch and its function, and gives what to run in its place, as a timer does.
    """
    return _block(arena, arena.plan.run, wrap)


def _block(arena: Arena, steps: Sequence[PlanStep], wrap: _Wrap) -> _Action:
    actions = [_action(arena, step, wrap) for step in steps]

    def run(sizes: _Sizes) -> None:
        for action in actions:
            action(sizes)

    return run


def _action(arena: Arena, step: PlanStep, wrap: _Wrap) -> _Action:
    match step:
        case Launch() if arena.plan.host_call(step):
            return wrap(step, functools.partial(arena.call_host, step))
        case Launch():
            return wrap(step, _launch(arena, step))
        case Allocate():
            return functools.partial(_allocate, arena, step.slot, _evaluator(step.nbytes))
        case Swap():
            return functools.partial(_swap, arena, step)
        case ReadSize():
            return functools.partial(_read_size, arena, step)
        case SetSizes():
            return functools.partial(_set_sizes, arena, step)
        case Requirement():
            return functools.partial(_require, arena, step, _evaluator(step.index))
        case Branch():
            then, otherwise = _block(arena, step.then, wrap), _block(arena, step.otherwise, wrap)
            return lambda sizes: (then if _read(arena, step.flag, np.bool_) else otherwise)(sizes)
        case Repeat():
            first, body = _block(arena, step.first, wrap), _block(arena, step.body, wrap)
            return functools.partial(_repeat, arena, step, first, body)


def _launch(arena: Arena, launch: Launch) -> _Action:
    function, slots, threads = arena.function(launch)
    memory = arena.memory

    def launcher(sizes: _Sizes) -> Callable[[Sequence[Any]], None]:
        if (groups := evaluate_index(launch.groups, sizes)) <= 0:
            return lambda _: None
        # With slots of its own, a launch costs the same however many the plan has.
        call = Call(function, tuple(range(len(slots))), tuple(sizes.values()), groups, threads)
        return arena._device.launcher([call], arena.threads)

    launcher_for = _remembered(launch.sizes, launcher)

    def run(sizes: _Sizes) -> None:
        launcher_for(sizes)([memory[slot] for slot in slots])
        if arena._device.runs_on_arrays and arena.word[0]:
            arena.wait()  # later kernels might write to the caller's arrays

    return run


def _allocate(arena: Arena, slot: int, nbytes: Callable[[_Sizes], int], sizes: _Sizes) -> None:
    if (needed := nbytes(sizes)) > arena.capacities[slot]:
        arena.allocate(slot, needed)


def _swap(arena: Arena, step: Swap, sizes: _Sizes) -> None:
    for table in (arena.memory, arena.capacities):
        table[step.first], table[step.second] = table[step.second], table[step.first]


def _read(arena: Arena, slot: int, dtype: type[np.generic]) -> int:
    (block,) = arena.wait(slot)
    return int(np.ndarray((), dtype, block))


def _read_size(arena: Arena, step: ReadSize, sizes: _Sizes) -> None:
    sizes[step.size] = _read(arena, step.slot, np.int64)
    if sizes[step.size] < 0:
        raise arena.error(step.failure)


def _set_sizes(arena: Arena, step: SetSizes, sizes: _Sizes) -> None:
    values = [evaluate_index(value, sizes) for value in step.values]
    if max(values) >= 2**63:
        raise arena.error(None)
    sizes.update(zip(step.sizes, values, strict=True))


def _require(
    arena: Arena, step: Requirement, index: Callable[[_Sizes], int], sizes: _Sizes
) -> None:
    if index(sizes) < 0:
        raise arena.error(step.failure)


def _repeat(arena: Arena, step: Repeat, first: _Action, body: _Action, sizes: _Sizes) -> None:
    trips = itertools.count() if step.trips is None else range(evaluate_index(step.trips, sizes))
    for trip in trips:
        if trip == 0:
            first(sizes)
        sizes[step.counter] = trip
        body(sizes)
        if step.flag is not None:
            if not _read(arena, step.flag, np.bool_):
                return
        elif trip % _TRIPS_QUEUED == _TRIPS_QUEUED - 1:
            arena.wait()
