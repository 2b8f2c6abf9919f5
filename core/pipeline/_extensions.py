"""What a plugin can add to a pipeline: passes, schedulers and the hash."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, Self, TypeAlias

import attrs

from treadle._errors import PipelineError
from treadle.ir import Array, Graph, Kernel, Node, Plan, Traits, Value
from treadle.schedule import Group, Schedule


@attrs.frozen
class Choice:
    """A candidate that goes by its parameters, and is built only if it is taken.

    Tuning files store the parameters, so a scheduler must never give them another meaning.
    """

    parameters: Mapping[str, int | str] = attrs.field(
        validator=attrs.validators.deep_mapping(
            attrs.validators.instance_of(str), attrs.validators.instance_of((int, str))
        )
    )
    build: Callable[[], Schedule | Sequence[Kernel]]

    @classmethod
    def grid(
        cls, build: Callable[..., Schedule | Sequence[Kernel]], /, **values: Iterable[int | str]
    ) -> Iterator[Self]:
        """One for each combination of `build`'s arguments, starting with the first of each."""
        for combination in itertools.product(*map(dict.fromkeys, values.values())):
            parameters = dict(zip(values, combination, strict=True))
            yield cls(parameters, functools.partial(build, **parameters))


Candidate: TypeAlias = Schedule | Sequence[Kernel] | Choice
"""A `Schedule`, a sequence of kernels, or a `Choice`."""


@attrs.frozen
class Scheduler:
    """Turns the groups that it accepts into kernels. It never writes a barrier."""

    name: ClassVar[str]
    approximate: ClassVar[bool] = False
    """Whether its kernels may differ from the group by more than rounding."""

    def refusal(self, group: Group, traits: Traits) -> str | None:
        """Why it cannot schedule the group, or None if it can."""
        raise NotImplementedError

    def candidates(self, group: Group, traits: Traits) -> Iterator[Candidate]:
        """Ways to run an accepted group, the best guess first. `treadle tune` tries the rest.

        Kernels that are built by hand read `group.sources` and write `group.results`. Any other
        global buffer that they use is scratch memory.
        """
        raise NotImplementedError

    def inherits(self, group: Group) -> Mapping[Value, Value]:
        """The outputs whose buffers already hold an input's elements, each with that input.

        The kernels then write only what changes. The two may be the same memory, so a kernel that
        writes the output, or comes after one that does, must not use the input's buffer.
        """
        return {}


@attrs.frozen
class Note:
    """What a pass has to say about some nodes, or about its whole run."""

    text: str
    nodes: tuple[Node, ...]
    details: tuple[str, ...]


@attrs.frozen
class Context:
    """What a pass may know beside its input."""

    traits: Traits
    schedulers: tuple[Scheduler, ...]
    _notes: list[Note] | None = attrs.field(default=None, kw_only=True, eq=False)
    _read: Callable[[Value], Array | None] | None = attrs.field(
        default=None, kw_only=True, eq=False
    )

    def values(self, value: Value) -> Array | None:
        """The contents of a weight, or of a value computed from weights and constants alone.

        It gives None for any other value. The array is read-only. The weights behind it join the
        program's key, so a graph pass may decide anything by it.
        """
        if self._read is None:
            raise PipelineError("only a graph pass can read the values of weights")
        return self._read(value)

    @property
    def takes_notes(self) -> bool:
        """Whether anyone will read a note. Ask before working one out at some cost."""
        return self._notes is not None

    def note(self, text: str, *nodes: Node, details: Sequence[str] = ()) -> None:
        """Tell `treadle explain` why the pass did something, or did not.

        `nodes` belong to the graph that it returns. Two of them stand for the edge between them.
        """
        if self._notes is not None:
            self._notes.append(Note(str(text), nodes, tuple(map(str, details))))

    def scheduler_for(self, group: Group) -> Scheduler | None:
        """The first scheduler of the pipeline that accepts the group."""
        return next((s for s in self.schedulers if s.refusal(group, self.traits) is None), None)


@attrs.frozen
class _Ordered:
    name: ClassVar[str]
    after: ClassVar[tuple[str, ...]] = ()
    """Passes that must have run before it, if the pipeline has them at all."""
    before: ClassVar[tuple[str, ...]] = ()
    """Passes that must run after it, if the pipeline has them at all."""


@attrs.frozen
class GraphPass(_Ordered):
    """A pass over the graph. Its attrs fields are its options. Override `rewrite` or `run`.

    It also runs on the body of each loop, branch and stage, as a graph by itself.
    """

    approximate: ClassVar[bool] = False
    """Whether it may change values by more than rounding."""
    enters_bodies: ClassVar[bool] = False
    """Whether `run` deals with the bodies of regions itself. It then gets only the whole graph."""

    def rewrite(self, node: Node) -> Value | Sequence[Value] | None:
        """What should stand for the node's outputs, or None to keep them."""
        raise NotImplementedError

    def run(self, graph: Graph, context: Context) -> Graph:
        """The new graph, with the same input and output types. By default, `rewrite` makes it."""
        return graph.rewrite(self.rewrite)


@attrs.frozen
class KernelPass(_Ordered):
    """A pass over each kernel. It must keep the kernel's parameters."""

    approximate: ClassVar[bool] = False
    """Whether it may change values by more than rounding."""

    def run(self, kernel: Kernel, context: Context) -> Kernel:
        """The new kernel."""
        raise NotImplementedError


@attrs.frozen
class PlanPass(_Ordered):
    """A pass over the launch plan."""

    handles_control: ClassVar[bool] = False
    """Whether it can take every `PlanStep`. If not, it sees only the launches of a plan that has
    loops, branches or run-time sizes, and may not change such a plan."""

    def run(self, plan: Plan, context: Context) -> Plan:
        """The new plan."""
        raise NotImplementedError


Pass: TypeAlias = GraphPass | KernelPass | PlanPass
LEVELS = {"graph": GraphPass, "kernel": KernelPass, "plan": PlanPass}  # in the order that they run


def level_of(cls: type) -> str:
    """Which IR a pass class works on."""
    for name, level in LEVELS.items():
        if issubclass(cls, level):
            return name
    raise PipelineError(f"{cls.__name__} must derive from GraphPass, KernelPass or PlanPass")


def neighbours(cls: type, side: str) -> tuple[str, ...]:
    """What a pass class declares as `after` or as `before`."""
    names = getattr(cls, side)
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise PipelineError(
            f"{cls.__name__}.{side} must be a class variable that holds a tuple of pass names"
        )
    return tuple(names)


class Hasher:
    """The hash contract.

    The digest is cryptographic, the same in every process, and linear in the size of a shared
    graph. Every attrs field counts unless it is flagged `UNHASHED`. A `Binder` is numbered by its
    first appearance and hashed with its type. Floats go by their bits. A value of any type that
    the encoding does not know is refused with `IRError`.
    """

    name: ClassVar[str]

    def digest(self, value: object) -> str:
        """The hash, in hexadecimal."""
        raise NotImplementedError
