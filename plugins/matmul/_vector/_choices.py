"""Choose the kernel for a matrix times one or a few vectors.

Each element of the matrix is used once for each vector, so packing it would cost more than the
product. The kernel reads it where it lies, with lanes along whichever axis is contiguous:

    along the depth     a few dot products at a time, each with sums in registers
    a short depth       a dot product for each lane, whose sums are added up together
    a tiny depth        a result in each lane, with every term written out
    along the results   four lines at a time, scaled and added to a strip of sums in the cache

For the same reason a narrow matrix widens in registers, and the matrix may be computed on the way,
as in `(alpha * a) @ x` or `x @ (codes * scales).T`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from treadle.ir import Kernel, Traits
from treadle.pipeline import Choice
from treadle.plugins.matmul._problem import Problem, Side
from treadle.plugins.matmul._vector._along_depth import along_depth, along_short_depth
from treadle.plugins.matmul._vector._along_results import along_results, unrolled
from treadle.plugins.matmul._vector._product import LINES, Product, is_at_least

_Method: TypeAlias = Callable[[Product], list[Kernel]]
_SHORT = 8  # vectors along the depth, up to which adding their lanes takes most of the time
_FEW = 4  # vectors, which would leave half of a micro-tile empty
_FEW_ROWS = 12  # which would not repay transposing the right operand into panels


def read_once(problem: Problem, traits: Traits) -> Side | None:
    """Where the matrix stands, if the kernel reads or computes each of its elements once."""
    product = _product(problem, traits)
    return product.side if product and product.vectors <= _FEW and _method(product) else None


def vector_choices(problem: Problem, traits: Traits) -> Iterator[Choice]:
    """One candidate, if the product is of this kind."""
    if (product := _product(problem, traits)) and (method := _method(product)):
        axis = "results" if method in (unrolled, along_results) else "depth"
        yield Choice({"vectors": axis}, functools.partial(method, product))


def _product(problem: Problem, traits: Traits) -> Product | None:
    """The vectors are on the side that has fewer. A weight on the right is packed instead."""
    rows, columns = problem.rows, problem.columns
    lanes, registers = traits.lanes(problem.dtype), traits.vector_registers
    if columns == 1:
        return Product(problem, lanes, registers, "left", 1)
    if problem.has_fixed_weights:
        return None
    if isinstance(columns, int) and 0 < columns <= _FEW_ROWS and is_at_least(rows, columns):
        return Product(problem, lanes, registers, "left", columns)
    if isinstance(rows, int) and 0 < rows <= _FEW_ROWS:
        return Product(problem, lanes, registers, "right", rows)
    return None


def _method(product: Product) -> _Method | None:
    problem, lanes, count = product.problem, product.lanes, product.count
    depth, is_single = problem.depth, product.vectors == 1
    is_long = is_at_least(depth, _SHORT * lanes + 1)
    if is_single and not is_at_least(depth, LINES + 1):
        return unrolled
    if not (is_single or is_at_least(depth, 2 * lanes)):
        return None
    if product.vectors > _FEW:
        is_transposed = product.side == "right" or not is_at_least(count, _FEW_ROWS + 1)
        is_by_depth = problem.is_depth_contiguous("left") and problem.is_depth_contiguous("right")
        return along_depth if is_long and is_transposed and is_by_depth else None
    # Lines too few to fill the lanes are gathered. A narrow type has no quick masked load.
    if is_long and not is_at_least(count, lanes if problem.dtype.itemsize < 4 else _FEW):
        return along_depth
    if problem.is_contiguous_across(product.side) and is_at_least(count, 2):
        return along_results if is_single or is_at_least(count, 2 * lanes) else None
    if not (is_single or problem.is_depth_contiguous(product.side)):
        return None
    if not is_long and is_at_least(count, lanes):
        return along_short_depth
    return along_depth if is_single or is_long else None
