"""The ops that prepare features: scaling, filling in, picking and encoding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from treadle import InputError, ModelError, UnsupportedError, ops
from treadle.ir import Array, DType, Op, Value, is_equal, product
from treadle.ops import elementwise, equal, multiply, where
from treadle.plugins.onnxml._attributes import Converters, choice, refuse_strings, table
from treadle.plugins.onnxml._keys import array_keys, value_keys

if TYPE_CHECKING:
    from treadle.plugins.onnx.converters import OnnxNode


def _by_feature(node: OnnxNode, numbers: Array, name: str) -> Value:
    """One number, or one for each feature, shaped to broadcast to the input."""
    rank = len(node[0].shape)
    if len(numbers) == 1:
        return ops.constant(numbers[0])
    axis = min(1, rank - 1)
    if not is_equal(len(numbers), node[0].shape[axis]):
        raise InputError(f"{name} has {len(numbers)} elements, and must have one for each feature")
    return ops.along_axis(node.weight(numbers), axis, rank)


def _scaler(node: OnnxNode) -> Value:
    result = node[0] if node[0].dtype is DType.FLOAT64 else ops.cast(node[0], DType.FLOAT32)
    for name, op in (("offset", Op.SUB), ("scale", Op.MUL)):
        if len(numbers := table(node, name, result.dtype.numpy)):
            result = elementwise(op, result, _by_feature(node, numbers, name))
    return ops.cast(result, DType.FLOAT32)


def _normalizer(node: OnnxNode) -> Value:
    x, norm = ops.cast(node[0], DType.FLOAT32), choice(node, "norm", ("MAX", "L1", "L2"), "MAX")
    terms = {"MAX": x, "L1": elementwise(Op.ABS, x), "L2": multiply(x, x)}[norm]
    size = ops.reduce(ops.Fold(Op.MAX if norm == "MAX" else Op.ADD), terms, [-1], keepdims=True)
    size = elementwise(Op.SQRT, size) if norm == "L2" else size
    return where(equal(size, 0), x, ops.divide(x, size))


def _binarizer(node: OnnxNode) -> Value:
    x = node[0] if node[0].dtype.kind == "f" else ops.cast(node[0], DType.FLOAT64)
    return ops.cast(ops.less(node.attribute("threshold", 0), x), node[0].dtype)


def _imputer(node: OnnxNode) -> Value:
    x, kinds = node[0], ("float", "int64")
    fills = [node.attribute(f"imputed_value_{kind}s", []) for kind in kinds]
    marks = [node.attribute(f"replaced_value_{kind}", 0) for kind in kinds]
    k = 0 if x.dtype.kind == "f" else 1
    if not fills[k] or fills[1 - k]:
        raise ModelError(f"for an input of {x.dtype} it must have only imputed_value_{kinds[k]}s")
    missing = ops.isnan(x) if np.isnan(marks[k]) else equal(x, marks[k])
    fill = _by_feature(node, np.asarray(fills[k], x.dtype.numpy), f"imputed_value_{kinds[k]}s")
    return where(missing, fill, x)


def _array_feature_extractor(node: OnnxNode) -> Value:
    source = ops.expand_dims(node[0], [0]) if len(node[0].shape) == 1 else node[0]
    positions = ops.checked_positions(ops.reshape(node[1], [-1]), source.shape[-1], "an index")
    return node.apply("Gather", source, positions, axis=-1)[0]


def _one_hot_encoder(node: OnnxNode) -> Value:
    refuse_strings(node, "cats_strings")
    categories = node.weight(table(node, "cats_int64s", np.int64))
    matches = equal(ops.expand_dims(ops.cast(node[0], DType.INT64), [-1]), categories)
    result = ops.cast(matches, DType.FLOAT32)
    if node.attribute("zeros", 1):
        return result
    is_known = ops.reduce(ops.Fold(Op.OR), matches, [-1], keepdims=True)
    return ops.check(result, is_known, "OneHotEncoder got an unknown category")


def _encoder_table(node: OnnxNode, side: str) -> Array:
    refuse_strings(node, f"{side}_strings")
    forms = [
        table(node, f"{side}_floats"),
        table(node, f"{side}_int64s", np.int64),
        np.asarray(node.attribute(f"{side}_tensor", [])).reshape(-1),
    ]
    if len(given := [form for form in forms if len(form)]) != 1:
        raise ModelError(f"it must have one list of {side}")
    if given[0].dtype.kind not in "iuf":
        raise UnsupportedError(f"its {side} are strings, which are not supported")
    return given[0]


def _encoder_default(node: OnnxNode, dtype: np.dtype[Any]) -> Value:
    node.attribute("default_string", None)  # it serves only values that are strings
    real, integer = node.attribute("default_float", -0.0), node.attribute("default_int64", -1)
    default = node.attribute("default_tensor", real if dtype.kind == "f" else integer)
    return ops.constant(np.asarray(default).astype(dtype).reshape(()))


def _label_encoder(node: OnnxNode) -> Value:
    """A binary search, which is unrolled: a million keys take twenty steps."""
    refuse_strings(node, "classes_strings")
    keys, values, x = _encoder_table(node, "keys"), _encoder_table(node, "values"), node[0]
    if len(keys) != len(values) or keys.dtype != x.dtype.numpy:
        raise ModelError(f"it must have as many values as keys, and keys of {x.dtype}")
    if keys.dtype.kind == "f":  # a NaN must find a NaN
        nan = int(np.iinfo(f"i{keys.itemsize}").max)
        keys, x = array_keys(keys, nan), value_keys(x, nan)
    keys, chosen = np.unique(keys[::-1], return_index=True)  # the last of equal keys counts
    ordered, place, span = node.weight(keys), ops.constant(0, DType.INT64), len(keys)
    while span > 1:
        middle = ops.add(place, span // 2)
        place = where(ops.less(x, ops.take_points(ordered, [middle])), place, middle)
        span -= span // 2
    found = ops.take_points(node.weight(values[::-1][chosen]), [place])
    is_key = equal(ops.take_points(ordered, [place]), x)
    return where(is_key, found, _encoder_default(node, values.dtype))


def _feature_vectorizer(node: OnnxNode) -> Value:
    widths, parts = node.attribute("inputdimensions"), []
    if len(widths) != len(node.inputs):
        raise ModelError("inputdimensions must have a width for each input")
    for position, width in enumerate(widths):
        source = ops.cast(node[position], DType.FLOAT32)
        count, *rest = source.shape if len(source.shape) > 1 else (1, *source.shape)
        rows = ops.reshape(source, [count, product(rest)])
        parts.append(ops.pad(rows, [(0, 0), (0, width - rows.shape[1])]))  # or crop
    return ops.concatenate(parts, 1)


CONVERTERS: Converters = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Binarizer": _binarizer,
    "FeatureVectorizer": _feature_vectorizer,
    "Imputer": _imputer,
    "LabelEncoder": _label_encoder,
    "Normalizer": _normalizer,
    "OneHotEncoder": _one_hot_encoder,
    "Scaler": _scaler,
}
