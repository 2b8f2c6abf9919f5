"""Take the large tensors out of a serialised model before protobuf parses it.

Protobuf wants the whole file in memory, copies each tensor as it parses, and copies it again when
it is read. Here each large tensor becomes external data that points back into the file. A process
that loads a model of 54 MB then peaks at 107 MB, against 209 MB if protobuf parses all of it.
"""

import mmap
from collections.abc import Container

from treadle import ModelError
from treadle.plugins.onnx._reading._messages import proto

IN_PLACE = ""
"""The location of data that lies in the model's own file."""

_LARGE = 4096  # bytes
_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_TENSOR = proto.TensorProto.DESCRIPTOR
# Packed floats are laid out as raw data is.
_CONTENTS = {_TENSOR.fields_by_name[f].number for f in ("raw_data", "float_data", "double_data")}
# An attribute with such a list holds no tensor. A forest's lists have millions of fields.
_LISTS = {
    proto.AttributeProto.DESCRIPTOR.fields_by_name[f].number for f in ("floats", "ints", "strings")
}
# The messages that may hold tensors, each with the types of its fields that are messages.
_HOLDERS = {
    message.DESCRIPTOR.name: {
        field.number: field.message_type.name
        for field in message.DESCRIPTOR.fields
        if field.message_type
    }
    for message in (
        proto.ModelProto,
        proto.GraphProto,
        proto.FunctionProto,
        proto.NodeProto,
        proto.AttributeProto,
    )
}


def without_large_tensors(data: mmap.mmap) -> bytes:
    """The serialised model, less the contents of its large tensors."""
    return _holder(data, 0, len(data), "ModelProto")


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = 0
    for shift, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * shift
        if byte < 0x80:
            return value, at + shift + 1
    raise ModelError(f"the number at byte {at} does not end")


def _encoded(value: int) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _delimited(
    data: mmap.mmap, at: int, end: int, until: Container[int] = ()
) -> list[tuple[int, int, int, int]]:
    """The fields that have a length, each as (number, start, start of contents, end).

    The search ends at a field whose number is in `until`.
    """
    fields: list[tuple[int, int, int, int]] = []
    while (start := at) < end:
        key, at = _varint(data, at)
        if key >> 3 in until:
            return fields
        if (kind := key & 7) == _DELIMITED:
            length, contents = _varint(data, at)
            fields.append((key >> 3, start, contents, at := contents + length))
        elif kind == _VARINT:
            _, at = _varint(data, at)
        elif kind in (_FIXED_64, _FIXED_32):
            at += 8 if kind == _FIXED_64 else 4
        else:
            raise ModelError(f"byte {start} does not start a field")
    if at != end:
        raise ModelError("it is cut short")
    return fields


def _holder(data: mmap.mmap, at: int, end: int, message: str) -> bytes:
    pieces, until = [], _LISTS if message == "AttributeProto" else ()
    for number, start, contents, stop in _delimited(data, at, end, until):
        inner = _HOLDERS[message].get(number, "")
        if stop - contents >= _LARGE and (inner == _TENSOR.name or inner in _HOLDERS):
            is_tensor = inner == _TENSOR.name
            rest = (
                _tensor(data, contents, stop) if is_tensor else _holder(data, contents, stop, inner)
            )
            pieces += [
                data[at:start],
                _encoded(number << 3 | _DELIMITED),
                _encoded(len(rest)),
                rest,
            ]
            at = stop
    return b"".join([*pieces, data[at:end]])


def _tensor(data: mmap.mmap, at: int, end: int) -> bytes:
    found = [field for field in _delimited(data, at, end) if field[0] in _CONTENTS]
    if len(found) != 1:
        return data[at:end]
    ((_, start, contents, stop),) = found
    tensor = proto.TensorProto.FromString(data[at:start] + data[stop:end])
    if tensor.data_location != proto.TensorProto.EXTERNAL:
        tensor.data_location = proto.TensorProto.EXTERNAL
        del tensor.external_data[:]
        for key, value in {
            "location": IN_PLACE,
            "offset": contents,
            "length": stop - contents,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())
