"""What a rewritten function calls in place of its control flow. See `_rewriting/_functions.py`.

A function that was made in a trace may outlive it, and then all of this is plain Python.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import UnsupportedError
from treadle.plugins.numpy._control import _branches
from treadle.plugins.numpy._control._branches import RAISED, Block, flag, negated, truth
from treadle.plugins.numpy._control._builtins import extreme, is_data
from treadle.plugins.numpy._control._iterables import call_iterator, counted
from treadle.plugins.numpy._control._lists import GrownList
from treadle.plugins.numpy._control._loops import Loop
from treadle.plugins.numpy._control._plain_lists import Indexable
from treadle.plugins.numpy._control._state._forms import Choice
from treadle.plugins.numpy._control._state._variables import Jumps, Names, resolved
from treadle.plugins.numpy._introspection._frames import module_of
from treadle.plugins.numpy._tracer._array import TracedArray
from treadle.plugins.numpy._tracer._base import Tracer, tracers_in
from treadle.plugins.numpy._tracer._journal import is_in_region, only
from treadle.plugins.numpy._tracer._scalars._array_items import PythonNumber
from treadle.plugins.numpy._tracer._scalars._mixed import MixedNumber

if TYPE_CHECKING:
    from treadle.plugins.numpy._capture._wrapping import Capture

__all__ = ["Flow", "negated", "truth"]
_capture = contextvars.ContextVar["Capture | None"]("capture", default=None)
_NO_NAMES: Names = frozenset()
_MOST_MEMBERS = 64


@contextlib.contextmanager
def tracing(capture: Capture) -> Iterator[None]:
    token = _capture.set(capture)
    try:
        with only():
            yield
    finally:
        _capture.reset(token)


def _branch(test: Any, blocks: tuple[Block, Block], jumps: Jumps, **options: Any) -> Any:
    if type(test := truth(test)) is not PythonNumber:
        return blocks[0 if test else 1]()
    capture = _capture.get()
    assert capture, "only an open trace gives a traced truth"
    return _branches.branch(capture, test, blocks, jumps, **options)


class Flow(Jumps):
    def jump(self, kind: str) -> None:
        self.skips, self.stops = True, kind == "break"

    def give(self, result: Any) -> None:
        self.result = result
        self.skips = self.stops = self.has_returned = True

    def outcome(self) -> Any:
        """The compiled function itself may give None on one path and a number on another."""
        is_outermost = module_of(sys._getframe(2)) == "treadle.plugins.numpy._tracing"
        if is_outermost:
            return self.result
        return _loaded(result) if type(result := load(self.result)) is tuple else result

    def branch(self, test: Any, then: Block, otherwise: Block, dead: tuple[Names, ...]) -> None:
        _branch(test, (then, otherwise), self, dead=dead)

    def unless_jumped(self, rest: Block, dead: tuple[Names, ...]) -> None:
        def skip() -> None:
            self.skips = True

        def go_on() -> None:
            self.resume()
            rest()

        _branch(self.skips, (skip, go_on), self, dead=dead, users=[rest])

    def each(self, iterable: Any, body: Callable[[Any], Any], dead: Names, *more: Any) -> Any:
        """Run a `for`, and tell whether it came to its end. `more` is what else the body gets."""
        capture = _capture.get()
        found = capture and counted(capture.trace, iterable)
        if found:
            users = [body, *more, *found.sources]
            loop = Loop(capture, self, users, dead, lambda k: body(found.item(k), *more))
            grown = [(x, x._count) for x in found.sources if type(x) is GrownList]
            loop.counted(found.length)
            if any(items._count is not count for items, count in grown):
                raise UnsupportedError("this loop changes the length of its own list. Use while.")
        else:
            Loop(capture, self, [body, *more], dead, lambda item: body(item, *more)).over(iterable)
        return self._after_loop()

    def repeat(self, test: Block, body: Block, dead: Names) -> Any:
        """Run a `while`, and tell whether its test ended it."""
        loop = Loop(
            _capture.get(), self, [body, test], dead, lambda _: body(), lambda: truth(test())
        )
        loop.counted(None)
        return self._after_loop()

    def _after_loop(self) -> Any:
        if capture := _capture.get():
            capture.trace._stop_at_raise()
        has_ended = negated(self.stops)
        self.skips = self.stops = self.has_returned
        return has_ended


def load(held: Any) -> Any:
    return resolved(held) if type(held) is Choice else held


def _loaded(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(load, items)) if Choice in map(type, items) else items


def equals(held: Any, constant: str | None) -> Any:
    """`held == constant`, which a variable can tell whatever type the data has given it."""
    arrays = type(held) is Choice and any(np.ndim(x) for _, x in held.options.values())
    if type(held) is not Choice or arrays:
        return load(held) == constant
    held.require_bound()
    options = (option for _, option in held.options.values())
    same = (x for x in options if type(x) is type(constant) and x == constant)
    return flag(held.trace, held.is_chosen(next(same, constant)))


def is_flag(held: Any, constant: bool) -> Any:
    """`held is True`, or `held is False`."""
    if type(held := load(held)) is MixedNumber:
        return held._by_kind(is_flag, constant)
    if issubclass(type(held), Tracer) and held.__class__ is bool:
        return truth(held) if constant else negated(held)
    return held is constant


def is_none(held: Any) -> Any:
    if type(held) is not Choice:
        return held is None
    held.require_bound()
    return flag(held.trace, held.is_chosen(None))


def choose(test: Any, then: Block, otherwise: Block) -> Any:
    return load(choose_any(test, then, otherwise))


def choose_any(test: Any, then: Block, otherwise: Block) -> Any:
    """For a variable or a result, which may be `None` on one path."""
    return _branch(test, (then, otherwise), Jumps(_NO_NAMES))


def both(first: Any, second: Block) -> Any:
    return _short_circuit(first, second, stops_at=False)


def either(first: Any, second: Block) -> Any:
    return _short_circuit(first, second, stops_at=True)


def _short_circuit(first: Any, second: Block, *, stops_at: bool) -> Any:
    if type(test := truth(first)) is not PythonNumber:
        return first if test is stops_at else second()
    implied = [test._implies[not stops_at]]

    def go_on() -> Any:
        if type(result := second()) is PythonNumber:
            implied.append(result._implies[not stops_at])
        return result

    def stop() -> Any:
        return stops_at if first is test else first

    blocks = (stop, go_on) if stops_at else (go_on, stop)
    result = _branch(test, blocks, Jumps(_NO_NAMES), users=[second, first])
    if first is not test or type(result) is not PythonNumber or result.__class__ is not bool:
        return load(result)
    # A size that the second operand has bound is not known out here.
    known = (*implied[0], *(i for mask in implied[1:] for i in mask if test._trace._can_use(i)))
    return flag(test._trace, result._value, (known, ()) if stops_at else ((), known))


def is_in(item: Any, container: Any) -> Any:
    if type(container) is TracedArray and not container._is_known():
        return truth((container == item).any())
    if type(container) is GrownList:
        return fold(any, container, lambda each, out: out.add(_is_equal(each, item)))
    if not any(map(is_data, tracers_in(item) if isinstance(item, tuple) else [item])):
        return item in container
    if type(container) is range and container.step == 1 and item.__class__ is int:
        return truth((item >= container.start) & (item < container.stop))
    if type(container) in (tuple, list, set, frozenset, range) and len(container) <= _MOST_MEMBERS:
        return functools.reduce(operator.or_, [_is_equal(item, x) for x in container], False)
    return item in container


def _is_equal(first: Any, second: Any) -> Any:
    if not (isinstance(first, tuple) and isinstance(second, tuple)):
        return truth(first == second)
    return functools.reduce(operator.and_, map(_is_equal, first, second), len(first) == len(second))


def indexable(container: Any) -> Any:
    """Python's lists take no traced index by themselves."""
    return Indexable(container) if type(container) in (list, tuple) else container


def iterator(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if capture := _capture.get():
        return call_iterator(capture.trace, function, *args, **kwargs)
    return function(*args, **kwargs)


def assertion(*message: Any) -> AssertionError:
    return AssertionError(*message)


def exception(make: Block) -> Any:
    """What a `raise` raises. In a region its message may need values that are not known yet."""
    if not is_in_region():
        return make()
    try:
        error = make()
    except UnsupportedError:
        return Exception()  # if it comes to that, Python runs the function
    error = error() if isinstance(error, type) else error
    if isinstance(error, Exception):
        vars(error)[RAISED] = True
    return error


class Comprehension(Flow):
    """The loops and tests of a list comprehension, or of a generator in `sum` or the like."""

    def __init__(self, function: Any) -> None:
        super().__init__(_NO_NAMES)
        self.function = function
        self.total: Any = {list: [], sum: 0}.get(function)

    def each(self, iterable: Any, body: Callable[..., Any], *_: Any) -> Any:
        super().each(iterable, body, _NO_NAMES, self)

    def when(self, test: Any, then: Block) -> None:
        _branch(test, (then, lambda: None), self, users=[then])

    def add(self, item: Any) -> None:
        function = self.function
        if function is list:
            self.total.append(item)
        elif function is sum:
            self.total = self.total + item
        elif function in (any, all):
            ends = truth(item) if function is any else negated(item)
            self.when(ends, functools.partial(self.give, None))
        else:
            self.result = self._better(item)

    def _better(self, item: Any) -> Any:
        def compared() -> Any:
            return extreme(self.function, [load(self.result), item])

        return _branch(is_none(self.result), (lambda: item, compared), self, users=[item])


def collect(iterable: Any, body: Callable[..., Any]) -> Any:
    (out := Comprehension(list)).each(iterable, body)
    return out.total


def fold_list(function: Any, items: GrownList, **default: Any) -> Any:
    return fold(function, items, lambda item, out: out.add(item), **default)


def fold(callee: Any, iterable: Any, body: Callable[..., Any], **default: Any) -> Any:
    """`sum(... for ...)`, or the same with `min`, `max`, `any` or `all`."""
    function = getattr(callee, "_real", callee)
    if not any(function is vars(builtins)[name] for name in ("sum", "min", "max", "any", "all")):
        return callee(iter(collect(iterable, body)), **default)
    if default:
        function((), **default)  # Python's own error, if it takes none
    out = Comprehension(function)
    if function in (min, max):
        out.result = None
    out.each(iterable, body)
    if function in (any, all):
        return out.has_returned if function is any else negated(out.has_returned)
    if function is sum:
        return out.total
    blocks = (lambda: function((), **default)), lambda: load(out.result)
    return load(_branch(is_none(out.result), blocks, out, users=list(default.values())))
