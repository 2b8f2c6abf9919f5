"""A model that takes or gives sequences or optionals, as Python lists and None.

A program has only tensors. So each item of an input becomes an input of its own, with a plain model
for each combination of lengths, and each output comes back as the two `parts` of its info. A
tensor of a narrow dtype, such as float8, crosses as its bytes.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import attrs
import numpy as np

from treadle._errors import InputError, UnsupportedError
from treadle._model import Feeds, Model
from treadle.ir import Value
from treadle.pipeline import ContainerInfo, ImportedModel, ModelInputs, TensorInfo
from treadle.runtime import Lowered, Session
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._feeds import as_argument
from treadle.runtime._seeds import RandomStates
from treadle.runtime._variants import Dynamic

_Lengths: TypeAlias = tuple[tuple[str, int], ...]  # of the containers that are not None
_MODELS_KEPT = 64


def open_model(
    imported: ImportedModel, session: Session, dynamic: Dynamic, states: RandomStates
) -> Model:
    """The kind of `Model` that suits these inputs and outputs."""
    if not all(map(_is_plain, (*imported.inputs, *imported.outputs))):
        return ContainerModel(imported, session, dynamic, states)
    return Model(imported, session, dynamic, states)


def _is_plain(info: TensorInfo) -> bool:
    return not (isinstance(info, ContainerInfo) or info.is_narrow)


def _as_bytes(info: TensorInfo) -> TensorInfo:
    return attrs.evolve(info, dtype=np.dtype(np.uint8)) if info.is_narrow else info


def _items(info: TensorInfo, lengths: Mapping[str, int]) -> Sequence[TensorInfo]:
    if isinstance(info, ContainerInfo):
        return [info.item(position) for position in range(lengths.get(info.name, 0))]
    return [_as_bytes(info)]


def _parts(info: TensorInfo) -> Sequence[TensorInfo]:
    return info.parts if isinstance(info, ContainerInfo) else [_as_bytes(info)]


class _Flattened(ImportedModel):
    """The same model on plain tensors, for containers of given lengths."""

    def __init__(self, model: ImportedModel, lengths: Mapping[str, int]) -> None:
        self._model, self._lengths = model, lengths
        self.inputs = tuple(item for info in model.inputs for item in _items(info, lengths))
        self.outputs = tuple(part for info in model.outputs for part in _parts(info))
        self.optional_inputs, self.weights = model.optional_inputs, model.weights
        for infos in (self.inputs, set(self.outputs)):
            if len({info.name for info in infos}) < len(infos):
                raise UnsupportedError("a tensor has the name of a part of a sequence or optional")

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        inputs._lengths = self._lengths
        return self._model.build(inputs)


class ContainerModel(Model):
    def __init__(
        self, imported: ImportedModel, session: Session, dynamic: Dynamic, states: RandomStates
    ) -> None:
        super().__init__(imported, session, dynamic, states)
        self._plain = functools.lru_cache(_MODELS_KEPT)(self._make_plain)
        self._output_infos = {info.name: info for info in imported.outputs}

    def __reduce__(self) -> Any:
        return ContainerModel, (self._imported, self._session, self._dynamic, self._states)

    def _make_plain(self, given: _Lengths) -> Model:
        lengths, dynamic, infos = dict(given), self._dynamic, self._signature.inputs
        if isinstance(dynamic, Mapping):
            pairs = dynamic.items()
            dynamic = {i.name: axes for name, axes in pairs for i in _items(infos[name], lengths)}
        return Model(_Flattened(self._imported, lengths), self._session, dynamic, self._states)

    def _flatten(self, feeds: Feeds) -> tuple[Model, Feeds]:
        """The plain model for a call, and its feeds. That model checks all but the containers."""
        if not isinstance(feeds, Mapping):
            return self._plain(()), feeds
        tensors, lengths = dict(feeds), {}
        for info in self.inputs:
            if isinstance(info, ContainerInfo):
                items = _given_items(info, tensors.pop(info.name, None))
                if items is not None:
                    lengths[info.name] = len(items)
                    tensors.update((info.item(k).name, item) for k, item in enumerate(items))
            elif info.is_narrow and info.name in tensors:
                array = as_argument(
                    f"input {info.name!r}", tensors[info.name], info.dtype, "the model"
                )
                tensors[info.name] = np.asarray(array).view(np.uint8)
        return self._plain(tuple(lengths.items())), tensors

    def _part_names(self, outputs: Sequence[str] | None) -> list[str]:
        infos = (self._output_infos[name] for name in self._names(outputs))
        return [part.name for info in infos for part in _parts(info)]

    def run(
        self,
        feeds: Feeds,
        *,
        outputs: Sequence[str] | None = None,
        keep_on_device: Sequence[str] = (),
    ) -> dict[str, Any]:
        kept = self._signature.chosen("keep_on_device", keep_on_device)
        for name in kept:
            if not _is_plain(self._output_infos[name]):
                raise InputError(
                    f"keep_on_device takes only plain tensors, and {name!r} is not one"
                )
        model, tensors = self._flatten(feeds)
        parts = model.run(tensors, outputs=self._part_names(outputs), keep_on_device=kept)
        return {name: _output(self._output_infos[name], parts) for name in self._names(outputs)}

    def lower(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> Lowered:
        model, tensors = self._flatten(feeds)
        return model.lower(tensors, outputs=self._part_names(outputs))

    def compile(self, feeds: Feeds, *, outputs: Sequence[str] | None = None) -> None:
        model, tensors = self._flatten(feeds)
        model.compile(tensors, outputs=self._part_names(outputs))

    def _request(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> Request:
        model, tensors = self._flatten(feeds)
        return model._request(tensors, self._part_names(outputs))

    def _outputs_from(self, results: Sequence[Any]) -> dict[str, Any]:
        parts = dict(zip(self._part_names(None), results, strict=True))
        return {name: _output(info, parts) for name, info in self._output_infos.items()}

    def _first_graph(self, feeds: Feeds, outputs: Sequence[str] | None) -> NoReturn:
        raise UnsupportedError(
            "the model cannot be exported: it takes or gives a sequence, an optional, or a"
            " dtype such as float8 or int4"
        )


def _given_items(info: ContainerInfo, feed: Any) -> Sequence[Any] | None:
    if feed is None:
        if info.is_optional:
            return None
        raise InputError(f"missing input: {info.name!r}")
    if not info.is_sequence:
        return [feed]
    if not isinstance(feed, list | tuple):
        raise InputError(
            f"input {info.name!r} is a sequence, so give a list of arrays, not an object of type"
            f" {type(feed).__name__}"
        )
    return feed


def _output(info: TensorInfo, parts: Mapping[str, Any]) -> Any:
    if not isinstance(info, ContainerInfo):
        return np.asarray(parts[info.name]).view(info.dtype) if info.is_narrow else parts[info.name]
    elements, layout = (parts[part.name] for part in info.parts)
    # pyopencl's arrays have `get` in place of `tolist`.
    numbers = iter((layout if hasattr(layout, "tolist") else layout.get()).tolist())
    if not next(numbers):
        return None
    items, start = [], 0
    for rank in numbers:
        shape = tuple(next(numbers) for _ in range(rank))
        items.append(elements[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return items if info.is_sequence else items[0]
