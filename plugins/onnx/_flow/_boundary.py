"""Sequences and optionals as a model's inputs and outputs, which cross as plain tensors."""

from collections.abc import Iterator

from treadle import ModelError, UnsupportedError, ops
from treadle.ir import DType, Value
from treadle.pipeline import ContainerInfo, ModelInputs, TensorInfo
from treadle.plugins.onnx._flow._containers import Absent, Datum, Listed, Maybe, describe
from treadle.plugins.onnx._flow._packed import Packed, flat, vector_of, zeros


def input_datum(info: TensorInfo, inputs: ModelInputs) -> Datum:
    if not isinstance(info, ContainerInfo):
        return inputs[info.name]
    if (items := inputs.items_of(info)) is None:
        return Absent()
    return Listed(tuple(items)) if info.is_sequence else items[0]


def output_tensors(info: TensorInfo, datum: Datum) -> Iterator[tuple[str, Value]]:
    """The tensors that stand for an output, by name."""
    if isinstance(info, ContainerInfo):
        yield from zip((part.name for part in info.parts), _encoded(info, datum), strict=True)
    elif isinstance(datum, Value):
        yield info.name, datum
    else:
        raise UnsupportedError(
            f"the output {info.name!r} is {describe(datum)}, so the model must declare it as one"
        )


def _encoded(info: ContainerInfo, datum: Datum) -> tuple[Value, Value]:
    is_present = ops.constant(not isinstance(datum, Absent))
    if isinstance(datum, Maybe):
        is_present, datum = datum.is_present, datum.content
    if isinstance(datum, Absent):
        datum = Listed()
    elif isinstance(datum, Value) == info.is_sequence:
        raise ModelError(
            f"the output {info.name!r} is {describe(datum)}, which it does not declare"
        )
    if isinstance(datum, Packed):
        ranks = ops.broadcast_to(ops.size_value(len(datum.ragged)), [datum.count, 1])
        elements, shapes = datum.elements(), flat(ops.concatenate([ranks, datum.shapes()], 1))
    else:
        items = (datum,) if isinstance(datum, Value) else datum.items
        elements = ops.concatenate([*map(flat, items)], 0) if items else zeros(DType.BOOL, [0])
        shapes = vector_of([number for item in items for number in (len(item.shape), *item.shape)])
    header = ops.reshape(ops.cast(is_present, DType.INT64), [1])
    return elements, ops.concatenate([header, shapes], 0)
