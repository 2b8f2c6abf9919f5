"""Run a graph that writes to its arguments, in the form that suits the arrays of each call."""

import functools
import logging
from collections.abc import Container, Sequence
from typing import Any

import attrs
import numpy as np

from treadle._forks import ProcessLock
from treadle.ir import Array, DType, Graph, Input, TensorType
from treadle.runtime._compiling._compiler import Compiler, Request, Runnable
from treadle.runtime._memory._arrays import Argument, DeviceArray, to_numpy
from treadle.runtime._running._executable import CannotOverwriteError, InPlace
from treadle.runtime._running._weights import Weights
from treadle.runtime._writing import _forms, _prechecks
from treadle.runtime._writing._forms import Form, Maker


class Writer:
    """A `Runnable` for a request with `writes`.

    In the place of each written output it gives the argument. Only for an array on a device that
    kernels cannot write does it give the new contents, which the array's adapter must assign.
    """

    def __init__(self, compiler: Compiler, request: Request) -> None:
        self._compiler, self._device = compiler, compiler.device
        self._request = attrs.evolve(request, arguments=())  # or it would keep those arrays alive
        self._writes = sorted(request.writes.items())
        self._targets = tuple(request.writes.values())
        self._returned = [k for k in range(len(request.graph.outputs)) if k not in request.writes]
        self._best = _forms.best_form(request.graph, self._device)
        self._programs: dict[tuple[Maker, tuple[int, ...]], tuple[Form, Runnable]] = {}
        self._lock = ProcessLock()
        is_in_place = self._best is _forms.in_place
        self._bounds = _prechecks.index_bounds(request) if is_in_place else None
        self._may_turn = _forms.replaced_whole(request) if self._device.runs_on_arrays else []
        self._turned: dict[tuple[int, ...], Writer] = {}
        if not self._column_major(request.arguments):
            self._choose(request.arguments, request.sizes)

    def __call__(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...], kept: Container[int] = ()
    ) -> list[Any]:
        if turned := self._column_major(arguments):
            return self._call_transposed(turned, arguments, sizes, kept)
        form, run = self._choose(arguments, sizes)
        count, resident = len(self._returned), _forms.on_device(arguments, self._targets)
        stay = [k for k, output in enumerate(self._returned) if output in kept]
        if resident:
            owners = (argument for argument, patch in form.patches for _ in patch.values)
            stay += [k for k, argument in enumerate(owners, count) if argument in resident]
        try:
            outputs = run(arguments, sizes, stay)
        except CannotOverwriteError as error:  # from the program for new strides, before it ran
            self._stop_overwriting(error)
            return self(arguments, sizes, kept)
        if form.patches and not (form.request.in_place and form.request.in_place.keeps_old):
            arguments = self._apply(form, arguments, sizes, outputs)
        del outputs[count:]
        for output, argument in self._writes:
            outputs.insert(output, arguments[argument])
        return outputs

    def _column_major(self, arguments: Sequence[Argument]) -> tuple[int, ...]:
        """The written arguments that are in Fortran's order. Their transposes are contiguous."""
        return tuple(
            [k for k in self._may_turn if type(x := arguments[k]) is np.ndarray and x.flags.fnc]
        )

    def _call_transposed(
        self,
        turned: tuple[int, ...],
        arguments: Sequence[Argument],
        sizes: tuple[int, ...],
        kept: Container[int],
    ) -> list[Any]:
        given = [np.asarray(x).T if k in turned else x for k, x in enumerate(arguments)]
        with self._lock():
            if turned not in self._turned:
                request = attrs.evolve(self._request, arguments=given, sizes=sizes)
                self._turned[turned] = Writer(self._compiler, _forms.transposed(request, turned))
        outputs = self._turned[turned](given, sizes, kept)
        for output, argument in self._writes:
            if argument in turned:
                outputs[output] = arguments[argument]
        return outputs

    def _choose(
        self, arguments: Sequence[Argument], sizes: tuple[int, ...]
    ) -> tuple[Form, Runnable]:
        make = self._best
        if make is not _forms.aside and not _forms.can_overwrite(
            self._device, arguments, self._targets
        ):
            make = _forms.aside
        resident = () if make is _forms.in_place else _forms.on_device(arguments, self._targets)
        if (
            make is _forms.in_place
            and self._bounds
            and _prechecks.are_in_range(self._bounds, self._request, arguments, sizes)
        ):
            make = _forms.checked_first
        try:
            return self._programs.get((make, resident)) or self._build(
                make, resident, arguments, sizes
            )
        except CannotOverwriteError as error:
            self._stop_overwriting(error)
        return self._choose(arguments, sizes)

    def _stop_overwriting(self, error: CannotOverwriteError) -> None:
        logging.getLogger("treadle").info("writes are kept aside until a call ends: %s", error)
        self._best = _forms.aside

    def _build(
        self,
        make: Maker,
        resident: tuple[int, ...],
        arguments: Sequence[Argument],
        sizes: tuple[int, ...],
    ) -> tuple[Form, Runnable]:
        with self._lock():
            if (make, resident) not in self._programs:
                form = make(self._request, resident)
                request = attrs.evolve(form.request, arguments=arguments, sizes=sizes)
                if request.in_place and request.in_place.keeps_old and form.patches:
                    undo = functools.partial(_undo, self._compiler, form, len(self._returned))
                    in_place = attrs.evolve(request.in_place, undo=undo)
                    request = attrs.evolve(request, in_place=in_place)
                self._programs[make, resident] = form, self._compiler.compile(request)
            return self._programs[make, resident]

    def _apply(
        self, form: Form, arguments: Sequence[Argument], sizes: tuple[int, ...], outputs: list[Any]
    ) -> list[Argument]:
        """Write to the host's arrays. Gives the arguments, with new contents for a device's."""
        changed, supply = list(arguments), iter(outputs[len(self._returned) :])
        known = dict(zip(form.request.graph.sizes, sizes, strict=True))
        for argument, patch in form.patches:
            arrays = [next(supply) for _ in patch.values]
            if isinstance(target := arguments[argument], np.ndarray):
                patch.apply(np.asarray(target), arrays, known)
            else:
                (changed[argument],) = arrays
        return changed


def _undo(
    compiler: Compiler,
    form: Form,
    returned: int,
    arguments: Sequence[Argument],
    sizes: tuple[int, ...],
    outputs: Sequence[Argument],
) -> None:
    """Put the old contents back after a failure. An array on a device goes through the host."""
    graph, supply = form.request.graph, iter(outputs[returned:])
    known = dict(zip(graph.sizes, sizes, strict=False))  # the strides of other arrays may follow
    on_host = {argument: to_numpy(arguments[argument]) for argument in dict(form.patches)}
    for argument, patch in form.patches:
        patch.apply(on_host[argument], [to_numpy(next(supply)) for _ in patch.values], known)
    for argument, contents in on_host.items():
        if isinstance(target := arguments[argument], DeviceArray):
            _overwrite(compiler, target, contents)


def _overwrite(compiler: Compiler, target: DeviceArray, contents: Array) -> None:
    type_ = TensorType(DType.of(target.dtype), target.shape)
    old, new = Input(type_).output(), Input(type_).output()
    graph = Graph((old, new), (_forms.as_update(old, new),))
    request = Request(graph, Weights(), (target, contents), (), in_place=InPlace((0,), True))
    compiler.compile(request)(request.arguments, ())
