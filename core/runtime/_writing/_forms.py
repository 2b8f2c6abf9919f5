"""The three programs that can carry out a graph with writes to its arguments.

*In place*, the updates take the memory of the caller's array. If a kernel can fail, the program
also outputs what they overwrite. Kernels go on after a failure, so those outputs are complete.
A call whose indices the host has checked first needs none of them.

*Backed up*, a program that may stop half way, as in a loop or at a host call, also works in the
caller's arrays. The runtime first copies each one that a failure could leave changed.

*Aside*, the program changes nothing and outputs what is to be written. It serves where the device
cannot write to the array.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from treadle.ir import (
    Check,
    Composite,
    Control,
    Gather,
    Graph,
    HostCall,
    Input,
    KernelCall,
    Node,
    Scatter,
    TensorType,
    Update,
    Value,
    View,
    axes_of,
    fixed_values,
    reindex,
    substitute,
    takes_error_word,
)
from treadle.ir._graphs._overwriting import storage_of
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._device import Device
from treadle.runtime._memory._arrays import Argument, DeviceArray
from treadle.runtime._running._executable import InPlace
from treadle.runtime._writing._chaining import read_after_writing
from treadle.runtime._writing._overlap import overlapping
from treadle.runtime._writing._patches import Patch, new_contents, old_contents, writes_between


@attrs.frozen
class Form:
    """A request with no `writes`. Its outputs are the returned ones, and then the patches'."""

    request: Request
    patches: Sequence[tuple[int, Patch]]
    """Each with the position of its argument."""


Maker: TypeAlias = Callable[[Request, Collection[int]], Form]
"""It takes a request, and the positions of the written arguments that are on the device."""


def aside(request: Request, whole: Collection[int]) -> Form:
    """The arguments at the positions in `whole` get one patch, with all their elements."""
    patches = [
        (argument, patch)
        for argument, old, new in _changes(request)
        for patch in ([Patch(None, (new,))] if argument in whole else new_contents(old, new))
    ]
    return Form(_with_outputs(request, patches, ()), patches)


def in_place(request: Request, whole: Collection[int]) -> Form:
    changes, can_fail = list(_changes(request)), bool(failing_nodes(request.graph))
    patches = [
        (argument, patch)
        for argument, old, new in (changes if can_fail else ())
        for patch in old_contents(old, new)
    ]
    finals = [as_update(old, new) for _, old, new in changes]
    inputs = tuple(request.graph.inputs.index(old) for _, old, _ in changes)
    changed = _with_outputs(request, patches, finals)
    if not can_fail:
        changed = attrs.evolve(changed, graph=read_after_writing(changed.graph, len(finals)))
    return Form(attrs.evolve(changed, in_place=InPlace(inputs, can_fail)), patches)


def checked_first(request: Request, whole: Collection[int]) -> Form:
    """In place, for a call that is known to succeed. So it has nothing to put back."""
    changes = list(_changes(request))
    changed = _with_outputs(request, (), [as_update(old, new) for _, old, new in changes])
    inputs = tuple(request.graph.inputs.index(old) for _, old, _ in changes)
    return Form(attrs.evolve(changed, in_place=InPlace(inputs, keeps_old=True)), ())


def backed_up(request: Request, whole: Collection[int]) -> Form:
    """A few small writes to a host's array stay aside, which costs less than a copy of it."""
    patches, finals, inputs = list[tuple[int, Patch]](), list[Value](), list[int]()
    for argument, old, new in _changes(request):
        parts = new_contents(old, new)
        if argument not in whole and all(patch.write for patch in parts):
            patches += [(argument, patch) for patch in parts]
        else:
            finals.append(new if _comes_from_region(new) else as_update(old, new))
            inputs.append(request.graph.inputs.index(old))
    changed = _with_outputs(request, patches, finals)
    in_place = InPlace(tuple(inputs), keeps_old=False, backs_up=True)
    return Form(attrs.evolve(changed, in_place=in_place), patches)


def _comes_from_region(value: Value) -> bool:
    """Whether it is the result of a region, perhaps after updates."""
    while isinstance(node := storage_of(value).node, Update | Scatter):
        value = node.base
    return isinstance(node, Control)


def as_update(old: Value, new: Value) -> Value:
    """The new contents as the result of updates, which can take the memory of the old."""
    if writes_between(old, new) is not None or old.type.size == 0:
        return new
    # Every element is replaced, so any base will do. The last update's result has the memory.
    latest = old
    for node in Graph((), (new,)).nodes:
        if isinstance(node, Update | Scatter) and storage_of(node.base) is latest:
            latest = node.output()
    axes = axes_of(old.shape)
    base = View(latest, axes, reindex(axes, old.shape, latest.shape)).output()
    return Update(
        latest if latest.shape == old.shape else base,
        new,
        axes,
        tuple(substitute(axis, {}) for axis in axes),
    ).output()


def as_it_runs(request: Request, device: Device) -> Request:
    """The program that a call with the request's arguments gets."""
    if not request.writes:
        return request
    targets = request.writes.values()
    form = best_form(request.graph, device)
    if not can_overwrite(device, request.arguments, targets):
        form = aside
    return form(request, on_device(request.arguments, targets)).request


def best_form(graph: Graph, device: Device) -> Maker:
    """The form for arguments that `can_overwrite` accepts."""
    if _runs_to_its_end(graph):
        return in_place
    return backed_up if device.runs_on_arrays else aside


def on_device(arguments: Sequence[Argument], targets: Collection[int]) -> tuple[int, ...]:
    return tuple([k for k in targets if isinstance(arguments[k], DeviceArray)])


def can_overwrite(device: Device, arguments: Sequence[Argument], targets: Collection[int]) -> bool:
    """Whether kernels can write to these arguments, without changing any other."""
    if device.runs_graphs or device.runs_ir:  # an interpreter stops at the first failure
        return False
    for position in targets:
        if isinstance(target := arguments[position], np.ndarray):
            flags = target.flags
            is_plain = flags.c_contiguous and flags.aligned and target.dtype.isnative
            if not (is_plain and type(target) is np.ndarray and device.shares_host_memory):
                return False
        elif not target._is_plain:
            return False
    return overlapping(arguments, targets) is None


def _runs_to_its_end(graph: Graph) -> bool:
    """Whether every kernel runs once the first has started, even if one of them fails."""
    fixed = fixed_values(graph)
    nodes = (node for node in graph.nodes if not fixed.issuperset(node.outputs))
    return not any(isinstance(part, Control | HostCall) for node in nodes for part in _parts(node))


def failing_nodes(graph: Graph) -> list[Node]:
    """The primitives that can fail a call."""
    return [
        part
        for node in graph.nodes
        for part in _parts(node)
        if isinstance(part, Check | Gather | Scatter)
        or (isinstance(part, KernelCall) and takes_error_word(part.kernel))
    ]


def transposed(request: Request, targets: Collection[int]) -> Request:
    """The request for the transposes of these arguments, which it replaces whole."""

    def turned(value: Value) -> Value:
        axes = axes_of(value.shape[::-1])
        return View(value, axes, tuple(axis + 0 for axis in reversed(axes))).output()

    graph, olds = request.graph, [old for k, old, _ in _changes(request) if k in targets]
    given = {old: Input(TensorType(old.dtype, old.shape[::-1])).output() for old in olds}
    read = [turned(given[value]) if value in given else value for value in graph.inputs]
    outputs = [
        turned(value) if request.writes.get(k) in targets else value
        for k, value in enumerate(graph.rewrite(lambda _: None, read).outputs)
    ]
    inputs = tuple(given.get(value, value) for value in graph.inputs)
    return attrs.evolve(request, graph=Graph(inputs, tuple(outputs), graph.sizes))


def replaced_whole(request: Request) -> list[int]:
    """The positions of the arguments whose new contents are not made by updates."""
    return [k for k, old, new in _changes(request) if writes_between(old, new) is None]


def _parts(node: Node) -> Iterator[Node]:
    """The primitives that define a node."""
    if not isinstance(node, Composite):
        yield node
        return
    for inner in Graph(node.inputs, tuple(node.decompose())).nodes:
        yield from _parts(inner)


def _changes(request: Request) -> Iterator[tuple[int, Value, Value]]:
    """The position of each argument that is written, with its old and its new contents."""
    graph, weights = request.graph, request.weights.arrays
    arguments = [value for k, value in enumerate(graph.inputs) if k not in weights]
    for output, argument in request.writes.items():
        yield argument, arguments[argument], graph.outputs[output]


def _with_outputs(
    request: Request, patches: Sequence[tuple[int, Patch]], finals: Sequence[Value]
) -> Request:
    outputs = [value for k, value in enumerate(request.graph.outputs) if k not in request.writes]
    outputs += [value for _, patch in patches for value in patch.values]
    graph = attrs.evolve(request.graph, outputs=(*outputs, *finals))
    return attrs.evolve(request, graph=graph, writes={})
