"""Find the installed plugins, in a fixed order, and look up what they offer by name."""

import contextlib
import contextvars
import functools
import importlib.metadata
import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import pluggy

from treadle._collector import collector_paused
from treadle._errors import PipelineError, TreadleError, near_match
from treadle._forks import delays_forks
from treadle.ir import Graph, Node
from treadle.ir._graphs._staging import require_staged
from treadle.pipeline import _hooks
from treadle.pipeline._extensions import Hasher, Scheduler, level_of, neighbours
from treadle.pipeline._importing import Converter, Importer

KINDS = {
    "pass": "treadle_passes",
    "scheduler": "treadle_schedulers",
    "backend": "treadle_backends",
    "op": "treadle_ops",
    "importer": "treadle_importers",
    "converter": "treadle_converters",
    "hasher": "treadle_hashers",
    "command": "treadle_commands",
}
_LOADED_AT_ONCE = [kind for kind in KINDS if kind != "command"]  # a compile must not import click
_BASES: dict[str, type] = {
    "scheduler": Scheduler,
    "op": Node,
    "importer": Importer,
    "converter": Converter,
    "hasher": Hasher,
}
# The first release's names. A plugin that takes one makes the bare name ambiguous, so that it
# cannot replace `fuse` or `cpu` unnoticed. Never add to them: a plugin may have had the name of a
# later built-in before Treadle did, and so it keeps that name.
_FIRST_NAMES = {
    "pass": """
        barriers channels-last decompose emulate-shuffles expand-elementary fold-scales fold-views
        fuse limit-prepared merge-reductions plan-memory prefetch-rows promote-registers
        raise-attention raise-variance simplify unroll vectorize
    """.split(),
    "scheduler": """
        attention convolution elementwise hand-written matmul mma naive reduction row-norm scan
        scatter window winograd
    """.split(),
    "backend": "cpu cuda cuda-emu opencl reference".split(),
}
_used_converters = contextvars.ContextVar[list[str]]("used_converters")


@contextlib.contextmanager
def noting_converters() -> Iterator[list[str]]:
    """Collects the converters of plugins that the block calls, for `treadle verify` to name."""
    token = _used_converters.set(used := list[str]())
    try:
        yield used
    finally:
        _used_converters.reset(token)


def _normal(distribution: str) -> str:
    """As pip compares them."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


@attrs.frozen
class Entry:
    """Something that a plugin offers, and the distribution that it came from."""

    name: str
    owner: str
    item: Any
    place: str = attrs.field(default="pipeline", eq=False)
    """Where a pipeline names it. A greater `serial` was read later."""
    serial: int = attrs.field(default=0, eq=False)
    yields_name: bool = attrs.field(default=False, eq=False)
    """Whether it is a later built-in whose bare name means a plugin's."""

    def is_called(self, name: str) -> bool:
        owner, slash, own = name.rpartition("/")
        return (name == self.name and not self.yields_name) or bool(
            slash and own == self.name and _normal(owner) == _normal(self.owner)
        )

    @property
    def qualified(self) -> str:
        return f"{self.owner}/{self.name}"

    def failure(self, who: str, error: BaseException) -> TreadleError:
        """The error as this entry's fault, with the plugin's last line that it came through."""
        code = self.item.function if isinstance(self.item, Converter) else self.item
        package, place = getattr(code, "__module__", "").partition(".")[0], ""
        for frame, line in traceback.walk_tb(error.__traceback__):
            if (
                package != "treadle"
                and frame.f_globals.get("__name__", "").split(".")[0] == package
            ):
                place = f"\n  at {frame.f_code.co_filename}:{line}"
        return PipelineError(f"{who} failed: {type(error).__name__}: {error}{place}")._by(who)


class _PluginConverter:
    """Calls a plugin's converter. It pickles by name, so a model that holds it can be pickled."""

    def __init__(self, entry: Entry) -> None:
        functools.update_wrapper(self, entry.item.function)
        self._entry = entry

    def __reduce__(self) -> Any:
        return _installed_converter, (self._entry.qualified,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        who = f"{self._entry.name!r} from {self._entry.owner}"
        if who not in (used := _used_converters.get([])):
            used.append(who)
        try:
            return self._entry.item.function(*args, **kwargs)
        except TreadleError:
            raise
        except Exception as error:
            raise self._entry.failure(f"converter {who}", error) from error


def _installed_converter(qualified: str) -> Callable[..., Any]:
    return registry()._named(registry().find("converter", qualified))


class Registry:
    """The offers of all plugins. A broken plugin offers nothing and is listed in `broken`."""

    def __init__(self, points: Iterable[importlib.metadata.EntryPoint]) -> None:
        self.entries: dict[str, list[Entry]] = {kind: [] for kind in _LOADED_AT_ONCE}
        self.command_hooks: dict[str, tuple[str, Callable[[], list[Any]]]] = {}
        """For each plugin, its distribution and a function that gives its commands."""
        self.broken: dict[str, str] = {}
        self._wrapped: dict[str, Callable[..., Any]] = {}
        # A distribution parses its whole metadata, README included, each time it is asked its name.
        owner_of = functools.cache(lambda dist: dist.name if dist else "unknown")
        owned = {(owner_of(point.dist), point.name): point for point in points}
        self.distributions = {p.module.partition(".")[0]: p.dist for p in owned.values()}
        self.modules: dict[str, set[str]] = {}
        """The modules that each distribution's entry points name."""
        for (owner, name), point in sorted(owned.items()):
            self.modules.setdefault(owner, set()).add(point.module)
            try:
                hooks = _hooks_of(point.load(), owner)
                offers = {
                    kind: [_entry(kind, item, owner) for item in _call(hooks, kind)]
                    for kind in _LOADED_AT_ONCE
                }
                self._refuse_repeats(offers)
            except MemoryError:
                raise
            except (Exception, SystemExit) as error:
                # Python 3.11 wraps what strikes as it makes a class, and so does many an import.
                if isinstance(error.__cause__, KeyboardInterrupt):
                    raise error.__cause__ from None
                self.broken[f"{owner}/{name}"] = f"{type(error).__name__}: {error}"
            else:
                for kind, entries in offers.items():
                    self.entries[kind] += entries
                commands = functools.partial(_call, hooks, "command")
                self.command_hooks[f"{owner}/{name}"] = owner, commands
        self._yield_later_names()

    def _yield_later_names(self) -> None:
        """Passes and schedulers share names, since a pipeline's `options` go by name alone."""
        for kinds in (("pass", "scheduler"), ("backend",)):
            taken = {e.name for kind in kinds for e in self.entries[kind] if e.owner != "treadle"}
            for kind in kinds:
                later = taken.difference(_FIRST_NAMES[kind])
                self.entries[kind] = [
                    attrs.evolve(e, yields_name=e.owner == "treadle" and e.name in later)
                    for e in self.entries[kind]
                ]

    def _refuse_repeats(self, offers: dict[str, list[Entry]]) -> None:
        """Within one distribution, nothing could tell two of a name apart."""
        for kind, entries in offers.items():
            taken = {entry.qualified for entry in self.entries[kind]}
            for entry in entries:
                if entry.qualified in taken:
                    raise PipelineError(f"it offers more than one {kind} named {entry.name!r}")
                taken.add(entry.qualified)

    def find(self, kind: str, name: str, error: type[TreadleError] = PipelineError) -> Entry:
        """The one entry called `name` or `distribution/name`."""
        entries = self.entries[kind]
        found = [entry for entry in entries if entry.is_called(name)]
        if len(found) == 1:
            return found[0]
        if found:
            choices = " or ".join(repr(entry.qualified) for entry in found)
            raise error(f"more than one {kind} is named {name!r}. Write {choices}.")
        known = (entry.qualified if "/" in name else entry.name for entry in entries)
        raise error(f"no {kind} named {name!r}. {near_match(name, known)}{self.failures()}")

    def failures(self) -> str:
        """A line for each broken plugin, to follow an error about something that is missing."""
        return "".join(f"\nPlugin {p} failed to load: {why}" for p, why in self.broken.items())

    def converters(self, front_end: str) -> dict[str, Callable[..., Any]]:
        """The converters of a front end by op. A clash is an error only if the op is used.

        A plugin's replaces Treadle's, so that it outlives the release that adds the same op.
        """
        own: dict[str, Callable[..., Any]] = {}
        foreign: dict[str, Callable[..., Any]] = {}
        for entry in self.entries["converter"]:
            if entry.item.front_end == front_end:
                table = own if entry.owner == "treadle" else foreign
                clash = functools.partial(self._clash, entry.name)
                table[entry.item.op] = clash if entry.item.op in table else self._named(entry)
        return own | foreign

    def _named(self, entry: Entry) -> Callable[..., Any]:
        """A converter's function. A plugin's names itself in an error that is not a refusal."""
        function: Callable[..., Any] = entry.item.function
        if entry.owner == "treadle":
            return function
        return self._wrapped.setdefault(entry.qualified, _PluginConverter(entry))

    def _clash(self, name: str, *_: object, **__: object) -> None:
        rivals = (e.owner for e in self.entries["converter"] if e.name == name)
        owners = " and ".join(owner for owner in rivals if owner != "treadle")
        raise PipelineError(f"{owners} both convert {name}; uninstall one of them")


def _hooks_of(plugin: object, owner: str) -> pluggy.HookRelay:
    if (version := getattr(plugin, "TREADLE_API", None)) != _hooks.API_VERSION:
        raise PipelineError(f"it must declare TREADLE_API = {_hooks.API_VERSION}, not {version}")
    # Registration is not atomic, so each plugin gets a manager of its own to spoil.
    manager = pluggy.PluginManager(_hooks.GROUP)
    manager.add_hookspecs(_hooks)
    manager.register(plugin, owner)
    for caller in manager.get_hookcallers(plugin) or ():
        if not caller.has_spec():
            raise PipelineError(
                f"no hook named {caller.name!r}. {near_match(caller.name, KINDS.values())}"
            )
    for name in dir(plugin):
        if name.startswith("treadle_") and inspect.isroutine(getattr(plugin, name)):
            known: pluggy.HookCaller | None = getattr(manager.hook, name, None)
            if known is None or not known.get_hookimpls():
                raise PipelineError(f"{name} lacks the decorator treadle.pipeline.hook")
    return manager.hook


def _call(hooks: pluggy.HookRelay, kind: str) -> list[Any]:
    """What a plugin offers of one kind."""
    caller = getattr(hooks, KINDS[kind])
    results = caller()  # without those that are None
    if len(results) < len(caller.get_hookimpls()) or not all(
        isinstance(result, Iterable) for result in results
    ):
        raise PipelineError(f"{KINDS[kind]} must return a list")
    return [item for items in results for item in items]


def _entry(kind: str, item: Any, owner: str) -> Entry:
    label = getattr(item, "__name__", type(item).__name__)
    wants_class = kind in ("pass", "scheduler", "op")
    if isinstance(item, type) != wants_class:
        wanted = (
            f"the class {label}, not an instance" if wants_class else f"{label}(), not the class"
        )
        raise PipelineError(f"{KINDS[kind]} must give {wanted}")
    if kind == "pass":
        level_of(item), neighbours(item, "after"), neighbours(item, "before")
    elif (base := _BASES.get(kind)) and not issubclass(item if wants_class else type(item), base):
        raise PipelineError(f"{label} must derive from {base.__name__}")
    name = getattr(item, "name", None)
    if not isinstance(name, str) or not name or ("/" in name and kind != "converter"):
        raise PipelineError(f"{label} needs a class variable 'name': a string with no '/' in it")
    return Entry(name, owner, item)


@functools.cache
@delays_forks
@collector_paused
def registry() -> Registry:
    return Registry(importlib.metadata.entry_points(group=_hooks.GROUP))


def converters(front_end: str) -> dict[str, Callable[..., Any]]:
    """The installed converters of a front end by op, for one that must know before it imports."""
    return registry().converters(front_end)


def digest(value: object) -> str:
    """The structural hash of IR, or of plain data that holds IR."""
    if isinstance(value, Graph):
        require_staged(value)
    return str(registry().find("hasher", "treadle/structural").item.digest(value))


def foreign_op(node: Node) -> Entry | None:
    """A plugin's op and its owner, whether or not a hook offers it. None for a built-in one."""
    package = type(node).__module__.partition(".")[0]
    if package == "treadle":
        return None
    distribution = registry().distributions.get(package)
    return Entry(node.name, distribution.name if distribution else package, node)
