"""What `torch.compile(module, backend="treadle")` calls."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._C import _len_torch_dispatch_stack as count_modes
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, active_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import GraphModule

import treadle
from treadle.pipeline import converters
from treadle.plugins.torch._decomposing._composites import eager_composites
from treadle.plugins.torch._decomposing._decompositions import decompositions
from treadle.plugins.torch._decomposing._padding import drop_encoder_padding
from treadle.plugins.torch._decomposing._recurrent import keep_layers_whole
from treadle.plugins.torch._describe import trace_missing
from treadle.plugins.torch._gradients import transposers, with_hooks
from treadle.plugins.torch._layouts import (
    correct_fake_tensors,
    corrected_fake_tensors,
    is_tracing_for,
    keep_eager_layouts,
)
from treadle.plugins.torch._matrices import prepare_matrix_ops
from treadle.plugins.torch._mutations import is_inference
from treadle.plugins.torch._part import Part
from treadle.plugins.torch._partition import partition
from treadle.plugins.torch._roles import Roles
from treadle.plugins.torch._running import load

_OPTIONS = ("backend", "pipeline", "strict", "threads")


def _settings(mode: str | None, options: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The arguments for `treadle.load`, and whether every op must be compiled."""
    known = f"Its options are {', '.join(map(repr, _OPTIONS))}."
    if mode is not None:
        raise treadle.InputError(f"the backend 'treadle' has no mode {mode!r}. {known}")
    for name in options:
        if name not in _OPTIONS:
            raise treadle.InputError(f"the backend 'treadle' has no option {name!r}. {known}")
    settings = dict(options)
    if not isinstance(strict := settings.pop("strict", False), bool):
        raise treadle.InputError(f"the option 'strict' must be True or False, not {strict!r}")
    treadle.load(Part((), {}, {}, ()), **settings)  # checks them even if nothing gets compiled
    return settings, strict


def _report(lacking: Mapping[str, str], strict: bool) -> None:
    listed = ", ".join(f"{op} ({why})" if why else op for op, why in sorted(lacking.items()))
    if strict:
        raise treadle.UnsupportedError(
            f"Treadle cannot compile {listed}. Without the option 'strict', torch runs such ops."
        )
    warnings.warn(
        f"Treadle cannot compile these ops, so torch runs them between compiled parts: {listed}",
        stacklevel=1,  # the callers are all torch's
    )


def _decline_donations() -> None:
    """Treadle overwrites no saved tensor. If torch offers any, it forbids `retain_graph`."""
    if (context := TracingContext.try_get()) and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []


def compile_graph(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured. Its backward graph compiles when it first runs."""
    settings, strict = _settings(mode, options or {})
    table, reported = converters("torch"), set[str]()

    def compile_aten(module: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        _decline_donations()
        with corrected_fake_tensors():
            trace_missing(module.graph)
        prepare_matrix_ops(module)
        roles = Roles(module.graph, table)
        if lacking := {op: why for op, why in roles.lacking.items() if op not in reported}:
            _report(lacking, strict)
            reported.update(lacking)
        forward = partition(module, roles, functools.partial(load, settings)).forward

        def run(arguments: list[Any]) -> Any:
            # Fake tensors have no data to compute with, and torch's ops describe their results.
            if FakeTensor in map(type, arguments) or (count_modes() and active_fake_mode()):
                with corrected_fake_tensors():
                    return module.forward(*arguments)
            return forward(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    by_result = transposers(graph, settings)
    drop_encoder_padding(graph)
    keep_eager_layouts(graph)
    with eager_composites(table), corrected_fake_tensors():
        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=compile_aten,
            decompositions=decompositions(table),
            keep_inference_input_mutations=is_inference(graph, example_inputs),
            partition_fn=min_cut_rematerialization_partition,
        )(graph, example_inputs)
    return with_hooks(compiled, by_result)


# torch imports this module before it traces, and offers no later hook.
correct_fake_tensors(compile_graph)
keep_layers_whole(functools.partial(is_tracing_for, compile_graph))
