"""A user's reducer as the expressions that it builds.

Its methods may read anything, so neither its class nor its fields can stand for it in a hash.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from treadle._errors import IRError
from treadle.ir import UNHASHED, Apply, DType, Expr, Literal, Reducer, State, Temp
from treadle.ir._kernels._walk import expressions, map_expr
from treadle.ops._reducing._laws import require_laws
from treadle.ops._reducing._reducers import Together


@attrs.frozen
class _Formula:
    parameters: State
    results: State

    def __call__(self, *arguments: Expr) -> State:
        values = dict(zip(self.parameters, arguments, strict=True))
        return tuple(map_expr(part, lambda e: values.get(e, e)) for part in self.results)


@attrs.frozen
class _Recorded(Reducer):
    name: ClassVar[str] = "recorded"

    empty: _Formula
    lifted: _Formula
    combined: _Formula
    finished: _Formula
    label: str = attrs.field(metadata=UNHASHED)

    def __str__(self) -> str:
        return self.label

    def identity(self, dtypes: Sequence[DType]) -> State:
        return self.empty()

    def lift(self, elements: State, position: Expr) -> State:
        return self.lifted(*elements, position)

    def combine(self, left: State, right: State) -> State:
        return self.combined(*left, *right)

    def finish(self, state: State) -> State:
        return self.finished(*state)


def record(reducer: Reducer, dtypes: Sequence[DType], *, reorders: bool) -> Reducer:
    """An equal reducer, for operands of these dtypes, that is checked and is plain data.

    A reduction `reorders` its elements, and a scan does not.
    """
    if not isinstance(reducer, Reducer):
        raise IRError(f"{reducer!r} is not an instance of treadle.ir.Reducer")
    if type(reducer) is Together:
        parts = zip(reducer.reducers, reducer.dtypes, strict=True)
        return Together(tuple(record(*part, reorders=reorders) for part in parts), reducer.dtypes)
    if type(reducer).__module__.startswith("treadle.ops."):
        return reducer
    label = type(reducer).__name__

    def formula(method: str, parameters: State, *arguments: Any) -> _Formula:
        what = f"{label}.{method}"
        try:
            results = getattr(reducer, method)(*arguments)
        except NotImplementedError:
            raise IRError(f"{what} is not defined") from None
        if not (
            isinstance(results, tuple) and results and all(isinstance(r, Expr) for r in results)
        ):
            raise IRError(f"{what} must return a tuple of values such as Literal(0, dtype)")
        for expr in (expr for result in results for expr in expressions(result)):
            if not isinstance(expr, Apply | Literal) and expr not in parameters:
                raise IRError(f"{what} may use only its arguments, literals and operations")
        return _Formula(parameters, results)

    empty = formula("identity", (), list(dtypes))
    kept = [part.dtype for part in empty.results]
    elements, left, right = (tuple(map(Temp, types)) for types in (dtypes, kept, kept))
    position = Temp(DType.INT64)
    lifted = formula("lift", (*elements, position), elements, position)
    combined = formula("combine", left + right, left, right)
    for name, made in (("lift", lifted), ("combine", combined)):
        if (found := [part.dtype for part in made.results]) != kept:
            raise IRError(
                f"{label}.{name} gives ({', '.join(map(str, found))}), but the identity is"
                f" ({', '.join(map(str, kept))})"
            )
    recorded = _Recorded(empty, lifted, combined, formula("finish", left, left), label)
    require_laws(recorded, dtypes, reorders=reorders)
    return recorded
