"""Intrinsics, and how a loop nest is matched to one."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import IRError, ScheduleError
from treadle.ir import (
    SUBGROUP,
    Array,
    Constant,
    Graph,
    Index,
    IndexValue,
    KernelCall,
    Map,
    Reduce,
    Space,
    Temp,
    TensorType,
    Value,
    Var,
    View,
    accesses,
    evaluate_index,
    format_graph,
    format_shape,
    parse_graph,
    statements,
    substitute,
)
from treadle.ir._kernels._mma import Layout, places
from treadle.schedule._elements import Element
from treadle.schedule._stage import Axis, Stage

_TRIALS = 4
_MOST_SLOTS = 1 << 16


@attrs.frozen
class _Recorded:
    """A layout as the indices that it builds, since a function cannot be hashed."""

    thread: Var
    slot: Var
    indices: tuple[Index, ...]

    def __call__(self, thread: Index, slot: Index) -> tuple[Index, ...]:
        return tuple(substitute(i, {self.thread: thread, self.slot: slot}) for i in self.indices)


def _record(layouts: Iterable[Layout]) -> tuple[Layout, ...]:
    thread, slot = Var(SUBGROUP), Var(_MOST_SLOTS)
    return tuple(
        layout if type(layout) is _Recorded else _Recorded(thread, slot, (*layout(thread, slot),))
        for layout in layouts
    )


@attrs.frozen(eq=False)
class Intrinsic:
    """A small computation, twice: what it means, and a kernel of one thread that does it.

    `treadle.intrinsic` makes one. Its definition is maps over transposes and broadcasts of its
    inputs, perhaps with a reduction at the end. Its implementation is one `KernelCall` on inputs
    of the same types.

    With `layouts`, one for each input and one for the result, a subgroup does a reduction
    together. The kernel then has `SUBGROUP` threads, and each array has a row for each thread's
    fragment. One more input, laid out as the result, holds what has been reduced so far.
    """

    name: str
    definition: Graph = attrs.field(repr=False)
    implementation: Graph = attrs.field(repr=False)
    layouts: tuple[Layout, ...] = attrs.field(
        default=(), converter=_record, repr=False, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        if problem := self._flaw() or self._disagreement():
            raise IRError(f"intrinsic {self.name!r} {problem}")

    def __reduce__(self) -> Any:
        """Its graphs go as text: nodes hold weak references, and variables are a process's own."""
        texts = map(format_graph, (self.definition, self.implementation))
        return _revive, (self.name, *texts, self.layouts)

    @property
    def _call(self) -> KernelCall:
        node = self.implementation.outputs[0].node
        assert isinstance(node, KernelCall)
        return node

    @property
    def _reduction(self) -> Reduce | None:
        node = self.definition.outputs[0].node
        return node if isinstance(node, Reduce) else None

    def _flaw(self) -> str | None:
        definition, body = self.definition, self.implementation
        if len(definition.outputs) != 1 or len(body.outputs) != 1:
            return "must have one result"
        if definition.sizes or body.nodes != (body.outputs[0].node,):
            return "must be one kernel on constant shapes"
        if not isinstance(call := body.nodes[0], KernelCall) or call.operands != body.inputs:
            return "must be one kernel on its inputs"
        meant, given = ([v.type for v in (*g.inputs, *g.outputs)] for g in (definition, body))
        if self.layouts:
            if problem := self._subgroup_flaw(meant):
                return problem
            meant = fragment_types([*meant, meant[-1]])
        elif call.kernel.groups or call.kernel.threads:
            return "runs within one thread, so it cannot have groups or threads"
        if meant != given:
            return f"gives {given[-1]}, but its definition gives {meant[-1]}"
        for node in definition.nodes:
            if not isinstance(node, Map | View | Constant) and node is not self._reduction:
                return f"has a {node.name} inside its definition"
        if reduction := self._reduction:
            state = tuple(Temp(part.dtype) for part in reduction.identity)
            elements = tuple(Temp(value.dtype) for value in reduction.operands)
            plain = reduction.reducer.lift(elements, IndexValue(0)) == elements
            if not plain or reduction.reducer.finish(state) != state or len(state) != 1:
                return f"cannot reduce with {reduction.reducer}, whose results do not combine"
        return None

    def _subgroup_flaw(self, types: Sequence[TensorType]) -> str | None:
        kernel = self._call.kernel
        if not self._reduction:
            return "has layouts, so its definition must end in a reduction"
        if kernel.groups or [var.extent for var in kernel.threads] != [SUBGROUP]:
            return f"has layouts, so it must have one axis of {SUBGROUP} threads, and no groups"
        for access, _ in (a for statement in statements(kernel.body) for a in accesses(statement)):
            space = access.buffer.space
            if space is not Space.PRIVATE and (
                space is Space.LOCAL or access.indices[:1] != kernel.threads
            ):
                return "may touch only private memory and its own thread's row of each array"
        if len(self.layouts) != len(types):
            return f"needs {len(types)} layouts: one for each input, and one for the result"
        for number, (layout, type_) in enumerate(zip(self.layouts, types, strict=True)):
            slots = range(evaluate_index(type_.size, {}) // SUBGROUP)
            held = [tuple(layout(thread, slot)) for thread in range(SUBGROUP) for slot in slots]
            if sorted(held) != list(np.ndindex(*(evaluate_index(e, {}) for e in type_.shape))):
                return f"has a layout, number {number}, that does not hold each element once"
        return None

    def _by_fragments(self, inputs: Sequence[Array], earlier: Array) -> Array:
        """What the implementation makes of whole arrays."""
        arrays, layouts = [*inputs, earlier], self.layouts
        at = [places(layout, a.size // SUBGROUP) for layout, a in zip(layouts, arrays, strict=True)]
        result = np.empty_like(earlier)
        fragments = [array[indices] for array, indices in zip(arrays, at, strict=True)]
        (result[at[-1]],) = self.implementation.evaluate(fragments, {})
        return result

    def _disagreement(self) -> str | None:
        """Small whole numbers make sums exact in any order, and in every dtype."""
        rng = np.random.default_rng(0)
        for _ in range(_TRIALS):
            inputs = [
                np.asarray(rng.integers(-3, 5, v.shape)).astype(v.dtype.numpy)  # type: ignore[arg-type]
                for v in self.definition.inputs
            ]
            (meant,) = self.definition.evaluate(inputs, {})
            if self.layouts and (node := self._reduction):
                earlier = rng.integers(-3, 5, meant.shape).astype(meant.dtype)
                (meant,) = node.reducer.evaluate([np.stack([earlier, meant], -1)])
                given = self._by_fragments(inputs, earlier)
            else:
                (given,) = self.implementation.evaluate(inputs, {})
            tolerance = 1e-5 if self.definition.outputs[0].dtype.kind == "f" else 0
            if not np.allclose(given, meant, tolerance, 0, equal_nan=True):
                return f"disagrees with its definition: it gives {given}, not {meant}"
        return None


def fragment_types(types: Sequence[TensorType]) -> list[TensorType]:
    """The types as the threads of a subgroup hold them, a row each."""
    return [TensorType(type_.dtype, (SUBGROUP, type_.size // SUBGROUP)) for type_ in types]


@attrs.frozen
class Match:
    """For each input of an intrinsic that is used: its indices, and what the stage has there."""

    operands: dict[int, tuple[tuple[Index, ...], Element]]
    result: tuple[Index, ...]


def match(
    intrinsic: Intrinsic,
    stage: Stage,
    axes: Sequence[Axis],
    loops: dict[str, Index],
    at: dict[str, Index],
) -> Match:
    """Pair the loops `axes` of a stage with the intrinsic's, in order, kept and reduced apart."""

    def refuse(reason: str) -> ScheduleError:
        return ScheduleError(
            f"cannot tensorize axis {axes[0].name!r} of stage {stage.name!r} with"
            f" {intrinsic.name!r}: {reason}"
        )

    own, theirs = stage.reduction, intrinsic._reduction
    if stage.partial:
        raise refuse(f"the stage only combines the results of {stage.partial.name!r}")
    if (own and own.reducer) != (theirs and theirs.reducer):
        a, b = (f"a reduction by {n.reducer}" if n else "no reduction" for n in (own, theirs))
        raise refuse(f"the stage has {a}, and the intrinsic {b}")
    if not own and len(stage.values) != 1:
        raise refuse("it has several results")
    meant = theirs.operands if theirs else intrinsic.definition.outputs
    shape, reduced = meant[0].shape, theirs.axes if theirs else ()
    indices: list[Index] = [0] * len(shape)
    for reduces, word in ((False, "kept"), (True, "reduced")):
        have = [axis for axis in axes if axis.reduces == reduces and axis.extent != 1]
        want = [k for k, extent in enumerate(shape) if (k in reduced) == reduces and extent != 1]
        found, needed = [axis.extent for axis in have], [shape[k] for k in want]
        if found != needed:
            extents = f"{format_shape(found)}, not {format_shape(needed)}"
            raise refuse(f"its {word} extents are {extents}")
        for k, axis in zip(want, have, strict=True):
            indices[k] = loops[axis.name]
    here = tuple(0 if name is None else at[name] for name in stage.dimensions)
    pending = [
        (Element(pattern, tuple(indices)), Element(value, here))
        for pattern, value in zip(meant, own.operands if own else stage.values, strict=True)
    ]
    operands: dict[int, tuple[tuple[Index, ...], Element]] = {}
    while pending:
        pattern, actual = map(Element.skip_views, pending.pop())
        node, other = pattern.value.node, actual.value.node
        if pattern.value.dtype is not actual.value.dtype:
            raise refuse(f"the stage has {actual.value.dtype} where it takes {pattern.value.dtype}")
        if pattern.value in intrinsic.definition.inputs:
            number = intrinsic.definition.inputs.index(pattern.value)
            bound = pattern.indices, actual
            if not _is_whole(pattern.value, pattern.indices):
                raise refuse("its definition may only transpose and broadcast its inputs")
            if operands.setdefault(number, bound) != bound:
                raise refuse("it uses one input twice, where the stage has two values")
        elif isinstance(node, Map) and isinstance(other, Map) and node.op is other.op:
            pending += [
                (Element(a, pattern.indices), Element(b, actual.indices))
                for a, b in zip(node.operands, other.operands, strict=True)
            ]
        elif not (_scalar(pattern.value) and _scalar(pattern.value) == _scalar(actual.value)):
            raise refuse(f"the stage has {_what(actual.value)} where it has {_what(pattern.value)}")
    return Match(operands, tuple(index for k, index in enumerate(indices) if k not in reduced))


def _is_whole(value: Value, indices: Sequence[Index]) -> bool:
    """Whether the indices are distinct loops that visit each element once."""
    loops = {index for index in indices if isinstance(index, Var)}
    return all(index == 0 or index in loops for index in indices) and (
        math.prod(var.extent for var in loops) == value.type.size
    )


def _scalar(value: Value) -> bytes | None:
    return value.node.data if isinstance(value.node, Constant) and value.type.size == 1 else None


def _what(value: Value) -> str:
    if isinstance(node := value.node, Constant) and value.type.size == 1:
        return f"the constant {node.array.item()}"
    return repr(node.op.text if isinstance(node, Map) else node.name)


def _revive(
    name: str, definition: str, implementation: str, layouts: Sequence[Layout]
) -> Intrinsic:
    renewed = [functools.partial(layout) for layout in layouts]  # so they are recorded again
    return Intrinsic(name, parse_graph(definition), parse_graph(implementation), layouts=renewed)
