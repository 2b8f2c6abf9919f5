"""Check what a plugin's importer returns, so that each mistake is told with its fix."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._errors import IRError, PipelineError, TreadleError, near_match
from treadle.ir import Graph, Input, Node, Value
from treadle.pipeline._importing import ImportedModel, ModelInputs, TensorInfo
from treadle.pipeline._registry import Entry

_INFOS = "a list of TensorInfo(name, dtype, shape)"
_WEIGHTS = "a dict of NumPy arrays by name, which may be empty"
_PAIR = "a pair of dicts: the output values by name, and the fixed input of each weight by name"
_BUILDING = (
    "A graph is built with the functions of treadle.ops, from values, which have no operators."
    " treadle.pipeline.weight_input and treadle.ops.constant make a value of a NumPy array."
)


class _MistakeError(Exception):
    """Its message says what to write instead."""


@contextlib.contextmanager
def _blaming(entry: Entry, advice: str = "") -> Iterator[None]:
    """Name the importer in whatever it raises, unless that is a refusal of the model or a call."""
    who = f"importer {entry.name!r} from {entry.owner}"
    try:
        yield
    except _MistakeError as mistake:
        raise PipelineError(f"{who}: {mistake}") from None
    except Exception as error:
        if isinstance(error, TreadleError | MemoryError) and not isinstance(error, IRError):
            raise
        failure = entry.failure(who, error)
        if advice and isinstance(error, AttributeError | TypeError | IRError):
            raise PipelineError(f"{failure}\n{advice}") from error
        raise failure from error


def _call(owner: object, method: str, **arguments: object) -> Any:
    function = getattr(owner, method)
    try:
        inspect.signature(function).bind(*arguments.values())
    except TypeError:
        wanted = f"{method}(self, {', '.join(arguments)})"
        raise _MistakeError(f"{type(owner).__name__} must define {wanted}") from None
    return function(*arguments.values())


def _what(thing: object) -> str:
    if isinstance(thing, type):
        return f"the class {thing.__name__}"
    return "None" if thing is None else f"an object of type {type(thing).__name__}"


def read_checked(
    entry: Entry, source: object, converters: Mapping[str, Callable[..., Any]]
) -> ImportedModel:
    """What the importer reads, as a model that also checks each graph that it builds."""
    with _blaming(entry):
        model = _call(entry.item, "read", source=source, converters=converters)
        if isinstance(model, type) or not hasattr(model, "optional_inputs"):
            raise _MistakeError(
                "read must return an instance of a subclass of treadle.pipeline.ImportedModel, not"
                f" {_what(model)}"
            )
        for attribute in ("inputs", "optional_inputs", "outputs"):
            _check_infos(attribute, _attribute(model, attribute, _INFOS))
        if not isinstance(weights := _attribute(model, "weights", _WEIGHTS), Mapping):
            raise _MistakeError(f"the model's weights must be {_WEIGHTS}, not {_what(weights)}")
    return _CheckedModel(attrs.evolve(entry, item=model))


def _attribute(model: object, name: str, wanted: str) -> Any:
    if not hasattr(model, name):
        raise _MistakeError(f"{type(model).__name__} has no {name}. Set self.{name} to {wanted}.")
    return getattr(model, name)


def _check_infos(attribute: str, infos: object) -> None:
    problem = f"the model's {attribute} must be {_INFOS}"
    if not isinstance(infos, Sequence):
        raise _MistakeError(f"{problem}, not {_what(infos)}")
    for position, info in enumerate(infos):
        if not isinstance(info, TensorInfo) or not isinstance(info.name, str):
            raise _MistakeError(f"{problem}, but holds {info!r}")
        if any(earlier.name == info.name for earlier in infos[:position]):
            raise _MistakeError(f"two of the model's {attribute} are named {info.name!r}")
        if not isinstance(info.shape, Sequence | None) or not all(map(_is_axis, info.shape or ())):
            raise _MistakeError(
                f"{info.name!r} cannot have the shape {info.shape!r}. Give a tuple in which each"
                ' axis is a length, a name such as "batch", or None.'
            )


def _is_axis(axis: object) -> bool:
    return isinstance(axis, str | None) or (isinstance(axis, int | np.integer) and int(axis) >= 0)


class _CheckedModel(ImportedModel):
    """`entry` names the importer, and holds the model that it has read."""

    def __init__(self, entry: Entry) -> None:
        self._entry, model = entry, entry.item
        self.inputs, self.outputs = tuple(model.inputs), tuple(model.outputs)
        self.optional_inputs, self.weights = tuple(model.optional_inputs), model.weights

    def __reduce__(self) -> Any:
        return _CheckedModel, (self._entry,)

    def build(self, inputs: ModelInputs) -> tuple[dict[str, Value], dict[str, Value]]:
        given = set(inputs.values())
        with _blaming(self._entry, _BUILDING):
            built = _call(self._entry.item, "build", inputs=inputs)
            is_pair = isinstance(built, Sequence) and len(built) == 2
            if not is_pair or not all(isinstance(part, Mapping) for part in built):
                raise _MistakeError(f"build must return {_PAIR}, as in {self._example()}")
            results, fixed = built
            outputs = tuple(_output(results, info.name) for info in self.outputs)
            for name, value in fixed.items():
                self._check_weight(name, value)
            for node in Graph((*given, *fixed.values()), outputs).nodes:
                if isinstance(node, Input):
                    raise _MistakeError(
                        f"build uses an input {node.label!r} of type {node.type} that it has made"
                        " itself. Take an argument from inputs[name], and return the input of a"
                        " weight in the second dict."
                    )
        return dict(results), dict(fixed)

    def _example(self) -> str:
        outputs = ", ".join(f"{info.name!r}: value" for info in self.outputs[:3])
        return f"return {{{outputs}}}, {{}}"

    def _check_weight(self, name: str, value: object) -> None:
        if name not in self.weights:
            hint = near_match(name, map(str, self.weights))
            raise _MistakeError(f"build uses {name!r}, which is not in the model's weights. {hint}")
        if not isinstance(array := self.weights[name], np.ndarray | np.generic):
            raise _MistakeError(f"weight {name!r} must be a NumPy array, not {_what(array)}")
        fix = f"Make it with treadle.pipeline.weight_input({name!r}, self.weights[{name!r}])."
        node = value.node if isinstance(value, Value) else None
        if not isinstance(node, Input) or not node.fixed:
            raise _MistakeError(f"the value for weight {name!r} is not a fixed input. {fix}")
        if (node.type.dtype.value, node.type.shape) != (array.dtype.name, array.shape):
            found = f"{array.dtype}{array.shape}"
            raise _MistakeError(f"weight {name!r} is {found}, but its input is {node.type}. {fix}")


def _output(results: Mapping[str, object], name: str) -> Value:
    if name not in results:
        raise _MistakeError(
            f"the model's outputs list {name!r}, but the first dict that build returns has the keys"
            f" {list(results)}. Give it a value for each output."
        )
    if not isinstance(value := results[name], Value):
        fix = "Give its output()" if isinstance(value, Node) else "Build it with treadle.ops"
        raise _MistakeError(f"build gives {_what(value)} for {name!r}, and not a Value. {fix}.")
    return value
