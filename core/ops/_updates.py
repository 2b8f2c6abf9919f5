"""Write a value into part of an array. The array's memory is reused if nothing reads it later."""

from collections.abc import Callable, Sequence

from treadle._errors import InputError
from treadle.ir import Index, Update, Value, Var, axes_of, substitute


def update(
    base: Value, value: Value, locate: Callable[[tuple[Var, ...]], Sequence[Index]]
) -> Value:
    """`base` after `base[locate(axes)] = value[axes]`. It is the inverse of `view`.

    As for a view, the indices must stay inside `base`. No two elements may have the same ones.
    """
    if value.dtype is not base.dtype:
        raise InputError(f"cannot put {value.dtype} into an array of {base.dtype}")
    axes = axes_of(value.shape)
    indices = tuple(substitute(index, {}) for index in locate(axes))
    return base if value.type.size == 0 else Update(base, value, axes, indices).output()
