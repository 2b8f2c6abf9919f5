"""Check the import of a model, or the tracing of a function, against outputs from outside.

Every other check trusts the graph that the front end made, so none of them sees a wrong converter.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import attrs
import numpy as np

from treadle import InputError, Model, TreadleError
from treadle.diagnosis._budget import Budget
from treadle.diagnosis._case import Case
from treadle.diagnosis._expected import Expected, Named, is_numeric, matched, named_results
from treadle.diagnosis._isolation import within
from treadle.diagnosis._rounding import mismatch
from treadle.ir import Array, Composite, DType, Graph, Reduce, Scan, staged
from treadle.pipeline._compare import difference
from treadle.pipeline._registry import noting_converters
from treadle.plugins.numpy._jit import Function
from treadle.plugins.numpy._tracer._runtime_checks import cause_of, is_late
from treadle.plugins.numpy._tracing import trace_function
from treadle.runtime._compiling._compiler import Request
from treadle.runtime._memory._interleaved import interleaved
from treadle.runtime._running._weights import Weights

T = TypeVar("T")
Naming: TypeAlias = Callable[[Sequence[Array]], Named]
"""Gives a program's results by name, from the outputs of its graph."""


class _NoOracleError(Exception):
    """Why the Python function cannot say what its results should be."""


@attrs.define
class FrontEnd:
    """The step that made a graph, and what the graph's results should be if that is known."""

    title: str
    naming: Naming
    expected: Expected | None
    converters: Sequence[str] = ()
    """Those of plugins that it used."""
    call_python: Callable[[], Named] | None = None
    """The oracle if nothing is `expected`."""
    unchecked: str | None = "nothing says what the outputs should be"
    """Why the step has not been checked, or None once it has."""

    @property
    def oracle(self) -> str:
        return self.expected.title if self.expected else "the function in plain Python"

    def mismatch(self, case: Case, tolerance: float, budget: Budget) -> str | None:
        """How the graph's results differ from the oracle's, beyond what rounding explains."""
        if not (self.expected or self.call_python):
            return None
        budget.listener.stage(f"Comparing the reference with {self.oracle}")
        try:
            how = within(budget, lambda _: self._compare(case, tolerance))
        except _NoOracleError as reason:
            self.unchecked = str(reason)
            return None
        self.unchecked = None
        return how

    def blame(self, how: str) -> str:
        lines = [f"{self.title} is at fault: before any pass, {how} as in {self.oracle}"]
        if self.converters:
            lines.append(f"It used these converters of plugins: {', '.join(self.converters)}")
        if self.expected:
            lines.append(f"That holds if {self.oracle} is right, and comes from the same inputs.")
        return "\n".join(lines)

    def _compare(self, case: Case, tolerance: float) -> str | None:
        results = self.naming(case.expected)
        if self.expected:
            return self._difference(case, matched(self.expected, results), tolerance)
        assert self.call_python
        wanted = self.call_python()
        for name, array in wanted.items():
            if not is_numeric(array):
                raise _NoOracleError(f"its result {name!r} is not an array or a number")
        if list(wanted) != list(results):
            how: str | None = f"the results are {list(results)}, not {list(wanted)}"
        else:
            how = self._difference(case, wanted, tolerance)
        if how and not _are_equal(wanted, self.call_python()):
            raise _NoOracleError("the function gives other results in each call")
        if how and _may_sum_halves(case.graph):
            raise _NoOracleError(
                "the results differ, but NumPy adds up 16-bit floats less accurately than Treadle"
            )
        return how

    def _difference(self, case: Case, wanted: Named, tolerance: float) -> str | None:
        def results(outputs: Sequence[Array]) -> list[Array]:
            return in_parts(self.naming(outputs))

        def in_parts(named: Named) -> list[Array]:
            return [np.asarray(interleaved(array)) for array in named.values()]

        arrays = in_parts(wanted)
        if not (how := mismatch(case, arrays, tolerance, results)):
            return None
        titles = [name if name.startswith("argument ") else f"output {name!r}" for name in wanted]
        return difference(arrays, results(case.expected), tolerance, titles) or how


def _may_sum_halves(graph: Graph) -> bool:
    dtypes = {value.dtype for node in graph.nodes for value in node.inputs}
    has_halves = not dtypes.isdisjoint({DType.FLOAT16, DType.BFLOAT16})
    return has_halves and any(isinstance(node, Reduce | Scan | Composite) for node in graph.nodes)


def _are_equal(first: Named, second: Named) -> bool:
    return list(first) == list(second) and not difference([*first.values()], [*second.values()], 0)


def imported(
    model: Model, feeds: Mapping[str, Any], expected: Expected | None
) -> tuple[Case, FrontEnd]:
    with noting_converters() as converters:
        case = Case.of(model._request(feeds))
    return case, FrontEnd(
        "the import",
        lambda outputs: named_results(model._outputs_from(outputs)),
        expected,
        converters,
    )


def traced(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    expected: Expected | None,
    exact_because: str | None = None,
) -> tuple[Case, FrontEnd]:
    """Against Python, what the function writes to its arguments is compared as well.

    `exact_because` asks for the trace that a call makes after it has failed that late check.
    """
    given = function._sort(tuple(args), kwargs)
    if given is None:
        raise InputError("a function cannot be verified on traced values")
    with noting_converters() as converters:
        trace, pattern, arguments = trace_function(
            function._traceable,
            function._signature,
            given,
            {} if exact_because else function._symbols(given),
            function._steps,
            function._history,
            may_specialise=function._dynamic is None,
            exact_because=exact_because,
        )
    sizes = pattern.match(given.shapes) or ()
    inputs = trace.inputs(arguments, trace.known(arguments, sizes))
    case = Case.of(Request(staged(trace.graph), Weights(), inputs, sizes))
    # In plain Python the function may write to an array that it has captured.
    case = attrs.evolve(case, arrays=tuple(array.copy() for array in case.arrays))
    returned = len(case.graph.outputs) - len(trace.written)

    def naming(outputs: Sequence[Array]) -> Named:
        outputs = case.results(outputs)
        results = named_results(trace.result(outputs[:returned], trace.known(arguments, sizes)))
        if expected:
            return results
        written = dict(zip(trace.written, outputs[returned:], strict=True))
        contents = [written.get(k, case.arrays[k]) for k in range(len(given.arrays))]
        return results | dict(_named_arguments(given.owners, contents))

    def call_python() -> Named:
        try:
            own_args, own_kwargs = copy.deepcopy((tuple(args), kwargs))
            changed = function._sort(own_args, own_kwargs)
            with np.errstate(all="ignore"):
                results = named_results(function._traceable(*own_args, **own_kwargs))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise _NoOracleError(f"in plain Python the function raises {cause}") from None
        assert changed is not None
        results |= _named_arguments(changed.owners, changed.arrays)
        return {name: array.copy() for name, array in results.items()}

    return case.without_complex(), FrontEnd(
        "the tracing", naming, expected, converters, call_python
    )


def late_cause(error: TreadleError) -> str | None:
    """Why a call would be traced again, if the error or its cause is that of a late check."""
    for link in (error, error.__cause__):
        if isinstance(link, InputError) and is_late(link):
            return cause_of(link)
    return None


def as_a_call_would(attempt: Callable[[str | None], T]) -> T:
    """If the inputs fail a late check, try again with its cause, to be passed on to `traced`."""
    try:
        return attempt(None)
    except TreadleError as error:
        if not (cause := late_cause(error)):
            raise
    return attempt(cause)


def _named_arguments(owners: Sequence[str], arrays: Sequence[Any]) -> Iterator[tuple[str, Array]]:
    """One argument may be a list of arrays."""
    for k, (owner, array) in enumerate(zip(owners, arrays, strict=True)):
        part = f", array {owners[:k].count(owner)}," if owners.count(owner) > 1 else ""
        yield f"argument {owner!r}{part}", np.asarray(array)
