"""A stable merge sort for any device: one kernel in a loop, and `O(n log n)` work.

Each trip merges neighbouring sorted runs in pairs. A thread makes `CHUNK` adjacent results. It
first finds by a binary search how many elements of each run come before them (the "merge path" of
Green, McColl and Bader), so no thread waits for another, however long the runs are.
"""

from treadle.ir import (
    Assign,
    Buffer,
    DType,
    Expr,
    Index,
    IndexValue,
    KernelBuilder,
    KernelCall,
    Let,
    Op,
    Temp,
    Value,
    apply,
    below,
    ceil_div,
)
from treadle.ops._arithmetic import add, less
from treadle.ops._control import loop
from treadle.ops._elementwise import size_value

CHUNK = 16  # results. With more, the search weighs less, but a short array fills fewer threads.
_THREADS = 64


def merged_places(keys: Value, places: Value, chunks: Index) -> Value:
    """`places` in the order of `keys`. Each row of both matrices is `chunks` sorted runs."""
    length = size_value(keys.shape[1])

    def merge(_: Index, __: Value, width: Value, keys: Value, places: Value) -> list[Value]:
        doubled = add(width, width)
        return [less(doubled, length), doubled, *_merge_pairs(keys, places, width, chunks)]

    width = size_value(CHUNK)
    return loop(merge, [less(width, length), width, keys, places], tested=True)[-1]


def _merge_pairs(keys: Value, places: Value, width: Value, chunks: Index) -> tuple[Value, ...]:
    """One trip, for runs of `width` elements, which is a power of two."""
    builder, (rows, length) = KernelBuilder("merge"), keys.shape
    sources = tuple(Buffer(value.dtype, value.shape) for value in (keys, places, width))
    results = tuple(builder.output(value.dtype, value.shape) for value in (keys, places))
    number = builder.group(ceil_div(rows * chunks, _THREADS)) * _THREADS + builder.thread(_THREADS)
    row, first = number // chunks, number % chunks * CHUNK

    def variable(initial: Expr) -> Temp:
        builder.emit(Let(temp := Temp(initial.dtype), initial))
        return temp

    def read(buffer: Buffer, at: Expr) -> Expr:
        """A run that is used up may point past the row. What it then reads is not used."""
        return builder.load(buffer[row, builder.index(apply(Op.MIN, at, length - 1), length)])

    with builder.when(below(number, rows * chunks)):
        run = builder.load(sources[2][()])
        start = builder.let(IndexValue(first) & -(run + run))
        middle, end = (builder.let(apply(Op.MIN, start + run * k, length)) for k in (1, 2))
        # The next elements of the two runs lie at `left` and `total - left`.
        total = builder.let(middle + first)
        left = variable(apply(Op.MAX, start, total - end))
        limit = variable(apply(Op.MIN, middle, first))
        with builder.loop_while(is_open := variable(left < limit)):
            probe = builder.let(apply(Op.SHR, left + limit, 1))
            is_before = builder.let(read(sources[0], probe) <= read(sources[0], total - 1 - probe))
            builder.emit(
                Assign(left, apply(Op.SELECT, is_before, probe + 1, left)),
                Assign(limit, apply(Op.SELECT, is_before, limit, probe)),
                Assign(is_open, left < limit),
            )
        with builder.loop(CHUNK) as step:
            right = builder.let(total + step - left)
            a, b = read(sources[0], left), read(sources[0], right)
            takes_left = builder.let((right >= end) | ((left < middle) & (a <= b)))
            place = read(sources[1], apply(Op.SELECT, takes_left, left, right))
            builder.store(results[0][row, first + step], apply(Op.SELECT, takes_left, a, b))
            builder.store(results[1][row, first + step], place)
            builder.emit(Assign(left, left + takes_left.cast(DType.INT64)))
    return KernelCall(builder.finish(), sources, results, (keys, places, width)).outputs
