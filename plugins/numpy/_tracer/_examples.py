"""A value's contents in the call being traced, from which to guess what a program will check."""

from treadle import InputError
from treadle.ir import Array, Control, Graph, Input, Value, is_run_time, sizes_of
from treadle.plugins.numpy._tracer._base import Trace


def contents_now(trace: Trace, value: Value) -> Array | None:
    """The contents, from the interpreter. Nothing guards them, so they may serve only as a guess.

    None if the value changes from trip to trip, or follows from a loop, which may take long.
    """
    if not trace._is_exact:
        for node in Graph((), (value,)).nodes:
            is_given = node.output() in trace._inputs or node.output() in trace._hidden
            is_carried = isinstance(node, Input) and not is_given
            if is_carried or isinstance(node, Control) or any(map(is_run_time, sizes_of(node))):
                return None
    captured, arguments = trace._captured, enumerate(trace._arguments)
    trace._captured = {k: (x, lambda: None) for k, x in arguments if type(x) is float} | captured
    try:
        return trace._interpret(value)
    except InputError:  # the program will report it, if it takes this branch
        return None
    finally:
        trace._captured = captured
