"""If, Loop and Scan. A program has no control flow, so they are decided or unrolled."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Check, DType, Gather, Graph, Node, Op, Scatter, Value, is_equal, specialise
from treadle.plugins.onnx._node import OnnxNode, operands

_Branch: TypeAlias = Callable[[], Sequence[Value]]
_MOST_TRIPS = 1024  # each one is compiled


def _holds(node: OnnxNode, condition: Value) -> bool:
    return bool(attrs.evolve(node, inputs=[condition]).constant(0).item())


def _if(node: OnnxNode) -> Sequence[Value]:
    then, otherwise = node.attribute("then_branch"), node.attribute("else_branch")
    try:
        taken = then if _holds(node, node[0]) else otherwise
    except UnsupportedError:
        return _both_branches(ops.reshape(node[0], []), then, otherwise)
    return list(taken())


def _both_branches(condition: Value, then: _Branch, otherwise: _Branch) -> list[Value]:
    """A branch that does not fit the call's shapes is an error only if the call takes it."""
    try:
        then_results = then()
    except InputError as error:
        return _only(otherwise(), ops.elementwise(Op.NOT, condition), error)
    try:
        other_results = otherwise()
    except InputError as error:
        return _only(then_results, condition, error)
    return _select(condition, then_results, other_results)


def _only(results: Sequence[Value], taken: Value, error: InputError) -> list[Value]:
    message = f"the branch that an If takes cannot run: {error}"
    return [ops.check(result, taken, message) for result in _harmless(results, taken, [taken])]


def _select(condition: Value, then: Sequence[Value], otherwise: Sequence[Value]) -> list[Value]:
    for a, b in zip(then, otherwise, strict=True):
        alike = a.dtype is b.dtype and len(a.shape) == len(b.shape)
        if not (alike and all(map(is_equal, a.shape, b.shape))):
            raise UnsupportedError(
                "its condition is computed from bulk data, so its branches must give equal types,"
                f" not {a.type} and {b.type}"
            )
    then, otherwise = (
        _harmless(then, condition, [condition, *otherwise]),
        _harmless(otherwise, ops.elementwise(Op.NOT, condition), [condition, *then]),
    )
    pairs = zip(then, otherwise, strict=True)
    return [ops.elementwise(Op.SELECT, condition, a, b) for a, b in pairs]


def _harmless(branch: Sequence[Value], taken: Value, others: Sequence[Value]) -> Sequence[Value]:
    """Both branches run, so the one that is not taken must not fail on an index or a check."""
    shared = tuple(value for node in Graph((), tuple(others)).nodes for value in node.outputs)

    def disarm(node: Node) -> Value | None:
        if isinstance(node, Check):
            holds = ops.elementwise(Op.SELECT, taken, node.condition, True)
            return attrs.evolve(node, condition=holds).output()
        if not isinstance(node, Gather | Scatter):
            return None
        indices = ops.elementwise(Op.SELECT, taken, node.indices, 0)
        return attrs.evolve(node, indices=indices).output()

    return Graph(shared, tuple(branch)).rewrite(disarm).outputs


def _scan_output(rows: Sequence[Value], count: int, axis: int) -> Value:
    """A loop that never runs still has one row, which gives the type."""
    joined = ops.stack(rows, axis)
    return joined if count else ops.slice_axis(joined, axis, 0, 0)


def _too_long() -> UnsupportedError:
    return UnsupportedError(f"it is unrolled, and runs more than {_MOST_TRIPS} times")


def _loop(node: OnnxNode) -> list[Value]:
    body, carried = node.attribute("body"), [node[k] for k in range(2, len(node.inputs))]
    limit = node.constant(0).item() if node.optional(0) else None
    going, trips = node.optional(1) or ops.constant(True), list[Sequence[Value]]()
    while (limit is None or len(trips) < limit) and (not node.optional(1) or _holds(node, going)):
        if len(trips) == _MOST_TRIPS:
            raise _too_long()
        entered = going
        going, *results = body(ops.constant(len(trips), DType.INT64), going, *carried)
        if limit is not None and (going is entered or not node.optional(1)):  # it cannot stop early
            if limit > _MOST_TRIPS:
                raise _too_long()
            body.expect(limit - 1 - len(trips))
        carried, scanned = results[: len(carried)], results[len(carried) :]
        trips.append(scanned)
    count = len(trips)
    if not count and node.output_count > len(carried):
        trips.append(body(ops.constant(0, DType.INT64), going, *carried)[1 + len(carried) :])
    return [*carried, *(_scan_output(rows, count, 0) for rows in zip(*trips, strict=True))]


def _scan(node: OnnxNode) -> list[Value]:
    body, scanned = node.attribute("body"), node.attribute("num_scan_inputs")
    if not 0 < scanned <= len(node.inputs):
        raise ModelError(f"it cannot scan {scanned} of its {len(node.inputs)} inputs")
    carried, sources = operands(node)[:-scanned], operands(node)[-scanned:]
    made = node.output_count - len(carried)
    in_axes, in_reversed, out_axes, out_reversed = (
        node.attribute(f"scan_{side}_{what}", [0] * number)
        for side, number in (("input", scanned), ("output", made))
        for what in ("axes", "directions")
    )
    feeds = list(zip(sources, in_axes, in_reversed, strict=True))
    count, *others = {specialise(source.shape[axis]) for source, axis, _ in feeds}
    if others:
        raise InputError(f"the scanned axes have different lengths, {count} and {others[0]}")
    if count > _MOST_TRIPS:
        raise _too_long()
    trips = []
    for trip in range(count):
        rows = (ops.take_one(s, axis, ~trip if back else trip) for s, axis, back in feeds)
        results = body(*carried, *rows)
        body.expect(count - 1 - trip)
        carried = results[: len(carried)]
        trips.append(results[len(carried) :])
    if not count:
        blanks = (ops.reduce(ops.Fold(Op.MAX), s, (axis % len(s.shape),)) for s, axis, _ in feeds)
        trips.append(body(*carried, *blanks)[len(carried) :])
    columns = zip(zip(*trips, strict=True), out_axes, out_reversed, strict=True)
    return [*carried, *(_scan_output(r[:: -1 if back else 1], count, a) for r, a, back in columns)]


CONVERTERS: dict[str, Callable[[OnnxNode], Any]] = {"If": _if, "Loop": _loop, "Scan": _scan}
