"""Refuse a hand-written kernel whose Python variables would have to follow its control flow.

Python runs the body of a `when` or a `loop` exactly once, however often the kernel will. So in

    v = k.load(x[i])
    with k.when(v > 2):
        v = v * 0
    k.store(y[i], v)

the last `v` is the second value in every thread. A first run of the function notes the variables
that each block changes. Most are only reused, and assigned again before they are read. To tell, the
function runs again with a trap in each: after its block, and for a loop at the start of its body.

Traps can show more changes. After `b = a; a = k.load(x[i])` with both at zero, `b` is as it was,
until `a` holds a trap. So the function runs again for as long as a run finds a new change.
"""

import contextlib
import enum
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import attrs

from treadle import IRError
from treadle.ir import Buffer, Var
from treadle.plugins.numpy._handwritten._early_exits import Exit, how_with_ends
from treadle.plugins.numpy._handwritten._traps import Trap, TrapState, missed, untrapped
from treadle.plugins.numpy._handwritten._variables import (
    ABSENT,
    Holder,
    Path,
    fingerprint,
    is_library,
    reachable,
)

T = TypeVar("T")

_CONSTANTS = (bool, int, float, str, Buffer, types.FunctionType)
_ADVICE = (
    "Python runs the body once, for all threads and iterations alike. Keep the value in a 'private'"
    " buffer, with 'store' and 'load', or choose it with apply(Op.SELECT, ...)."
)


@attrs.frozen
class _Change:
    """A variable that a block changed. `position` finds a key that each run makes anew."""

    path: Path
    key: Any
    position: int | None
    before: Any
    after: Any
    name: str

    @property
    def variable(self) -> object:
        """What names the variable in every run."""
        return self.path, self.position, self.key if type(self.key) is str else None

    @property
    def shows_in_identity(self) -> bool:
        """Whether `is` or `in` could tell the two values apart, which no trap would notice."""
        return _is_singleton(self.before) or _is_singleton(self.after)


def _is_singleton(value: object) -> bool:
    return value is None or value is ABSENT or issubclass(type(value), bool | enum.Enum)


@attrs.frozen(eq=False)
class _Block:
    """One `when` or `loop` of the first run."""

    kind: str
    line: int
    changes: list[_Change] = attrs.Factory(list)

    def refusal(self, change: _Change, *, carried: bool) -> IRError:
        use = "its next iteration reads it" if carried else "it is used afterwards"
        return IRError(
            f"{change.name!r} is changed in the '{self.kind}' of line {self.line}, and {use}."
            f" {_ADVICE}"
        )


def _callers() -> Iterator[types.FrameType]:
    """The running frames, from here up to the kernel's function."""
    frame = sys._getframe(1)
    while frame.f_code is not Run.call.__code__ and frame.f_back:
        yield frame
        frame = frame.f_back


def _is_library_frame(frame: types.FrameType) -> bool:
    return is_library(frame.f_globals.get("__name__"))


def _user_frames() -> list[types.FrameType]:
    return [frame for frame in _callers() if not _is_library_frame(frame)][::-1]


def current_line() -> int:
    """The line that the user's innermost function has reached."""
    frames = _user_frames()
    return frames[-1].f_lineno if frames else 0


class Run:
    """One run of a kernel's function. Its builder opens each `when` and `loop` through `block`.

    It sets traps for the changes that `blocks` list, and adds to them those that it sees itself.
    With `by_identity`, a variable that is None or a flag gets its other value in place of a trap.
    """

    def __init__(self, blocks: list[_Block] | None = None, *, by_identity: bool = False) -> None:
        self.blocks, self._is_first = blocks or [], blocks is None
        self._upcoming, self._by_identity = iter(tuple(self.blocks)), by_identity
        self._replaced: list[tuple[Holder, Any, Any, Any]] = []
        self.open: list[_Block] = []
        self.triggered: IRError | None = None

    def call(self, write: Callable[["Run"], T]) -> T:
        """`_callers` ends at this frame."""
        return write(self)

    @contextlib.contextmanager
    def block(self, kind: str) -> Iterator[None]:
        frames = _user_frames()
        block = next(self._upcoming, _Block(kind, current_line()))
        if self._is_first:
            self.blocks.append(block)
        entered = [frame.f_lasti for frame in frames]
        holders = reachable(frames, untrapped)
        variables = [
            (change, holder, _key(change, holder))
            for change in block.changes
            if (holder := holders.get(change.path))
        ]
        if kind == "loop":
            for change, holder, key in variables:
                self._replace(holder, key, change.after, block.refusal(change, carried=True))
        before = {path: _contents(holder) for path, holder in holders.items()}
        # A nest of any depth is opened by `indices.append(stack.enter_context(loop))`.
        may_gather_indices = kind == "loop" and _is_on_exit_stack()
        self.open.append(block)
        yield
        self.open.remove(block)
        for frame, offset in zip(frames, entered, strict=True):
            if frame.f_lasti != offset:
                self._require_ordinary_end(block, frame, offset)
        for path, holder in holders.items():
            for change in _changes(path, holder, before[path]):
                if not (may_gather_indices and _holds_only_counters(change)):
                    self._note(block, change, holder)
        for change, holder, key in variables:
            self._replace(holder, key, change.before, block.refusal(change, carried=False))

    def _require_ordinary_end(self, block: _Block, frame: types.FrameType, entered: int) -> None:
        end = how_with_ends(frame.f_code, entered, frame.f_lasti)
        if end is Exit.EARLY:
            raise _early_exit(block)
        if end is Exit.ENCLOSING and self.open and self.open[-1].kind == "loop":
            raise _early_exit(self.open[-1])

    def _note(self, block: _Block, change: _Change, holder: Holder) -> None:
        if self._is_first:
            if not self._is_harmless(change, holder):
                block.changes.append(change)
            return
        if type(change.after) is Trap:  # the block may have copied it into a global
            self._replaced.append((holder, change.key, change.after, untrapped(change.after)))
        if self._by_identity or change.before is ABSENT or change.after is ABSENT:
            return
        change = attrs.evolve(change, before=missed(change.before), after=missed(change.after))
        is_new = all(change.variable != known.variable for known in block.changes)
        if is_new and not self._is_harmless(change, holder):
            block.changes.append(change)

    def _is_harmless(self, change: _Change, holder: Holder) -> bool:
        if change.before is not ABSENT:
            return change.after is ABSENT and holder.holds_names
        # A new name has no other value that it could be mistaken for, but an earlier iteration's.
        in_loop = any(block.kind == "loop" for block in self.open)
        if holder.holds_names:
            return not in_loop or type(change.after) in _CONSTANTS
        return type(change.after) is Buffer

    def _replace(self, holder: Holder, key: Any, other: Any, refusal: IRError) -> None:
        """`other` is what the variable holds on the way through the kernel that Python missed."""

        def trigger() -> NoReturn:
            self.triggered = refusal
            raise refusal

        displaced = holder.read().get(key, ABSENT)
        can_hold = _is_singleton(other) and not (other is ABSENT and holder.holds_names)
        trap = Trap(TrapState(trigger, displaced, other))
        stand_in = other if self._by_identity and can_hold else trap
        holder.write(key, stand_in)
        self._replaced.append((holder, key, stand_in, displaced))

    def restore(self) -> None:
        """Take the traps out of what outlives the run, such as globals."""
        for holder, key, stand_in, displaced in reversed(self._replaced):
            is_gone = displaced is ABSENT and holder.holds_names
            if holder.read().get(key, ABSENT) is stand_in and not is_gone:
                holder.write(key, displaced)


def _is_on_exit_stack() -> bool:
    callers = itertools.takewhile(_is_library_frame, _callers())
    return any(frame.f_code is contextlib.ExitStack.enter_context.__code__ for frame in callers)


def _holds_only_counters(change: _Change) -> bool:
    """Whether it is a list of loops' indices, or an item that such a list has gained."""
    if change.before is ABSENT:
        items = [change.after]
    elif change.before is change.after and type(change.after) is list:
        items = change.after
    else:
        return False
    return all(type(item) is Var or (type(item) is int and item == 0) for item in items)


def _early_exit(block: _Block) -> IRError:
    return IRError(
        f"'return', 'break', 'continue' or an exception leaves the '{block.kind}' of line"
        f" {block.line}, which Python would do for all threads and iterations alike. Put what is to"
        " be skipped under a 'when', or give the loop a 'stop'."
    )


def _contents(holder: Holder) -> dict[Any, tuple[Any, object]]:
    return {key: (value, fingerprint(value)) for key, value in holder.read().items()}


def _changes(path: Path, holder: Holder, old: dict[Any, tuple[Any, object]]) -> Iterator[_Change]:
    new, missing = _contents(holder), (ABSENT, fingerprint(ABSENT))
    for position, key in enumerate({**old, **new}):
        (before, old_print), (after, new_print) = old.get(key, missing), new.get(key, missing)
        if old_print != new_print:
            place = position if key in old and type(key) is not str else None
            yield _Change(path, key, place, before, after, holder.name(key))


def _key(change: _Change, holder: Holder) -> Any:
    keys = list(holder.read())
    if change.position is not None and change.position < len(keys):
        return keys[change.position]
    return change.key


def run_checked(write: Callable[[Run], T], outline: Callable[[T], object]) -> T:
    """What `write` gives, unless its Python says something else. `outline` compares two results."""
    first = Run()
    result = first.call(write)
    if first.open:
        raise _early_exit(first.open[-1])

    def is_same(blocks: list[_Block], *, by_identity: bool) -> bool:
        rerun = Run(blocks, by_identity=by_identity)
        try:
            same = outline(rerun.call(write)) == outline(result)
        except Exception:  # the first run did not raise
            same = False
        finally:
            rerun.restore()
        if rerun.triggered:
            raise rerun.triggered
        return same

    changes: list[_Change] = []
    same = True
    while len(found := [c for block in first.blocks for c in block.changes]) > len(changes):
        changes = found
        same = is_same(first.blocks, by_identity=False) and same
    subtle = [change for change in changes if change.shows_in_identity]
    if same and (not subtle or is_same(first.blocks, by_identity=True)):
        return result
    if not subtle and not is_same([], by_identity=False):
        return result  # it differs from run to run anyway, as if it drew random numbers
    names = " or ".join(dict.fromkeys(repr(change.name) for change in subtle or changes))
    raise IRError(f"the kernel depends on {names}, which a 'when' or a 'loop' changes. {_ADVICE}")
