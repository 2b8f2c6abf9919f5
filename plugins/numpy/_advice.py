"""What to write in place of the code that cannot be compiled."""

_UNKNOWN = "the contents of an array are not known while tracing, so"
_STATIC = "If the value is a scalar argument, name it in static=[...] to compile for each value."

BRANCH = (
    f"{_UNKNOWN} Python cannot branch on them here. An 'if' or a 'while' can, in a function of your"
    " own that is no generator and whose source is in a file or a notebook. A 'match', a ':=' after"
    f" 'and', and the likes of 'next' and 'sorted' cannot. {_STATIC}"
)
INDEX = (
    f"{_UNKNOWN} they cannot be a size, the end of a slice or an index into a list. Write"
    f" x[start + np.arange(n)] for a slice, and np.array(items)[i] for a list. {_STATIC}"
)
CONVERSION = (
    f"{_UNKNOWN} Python cannot convert them. Use NumPy's functions in place of those in math, or"
    f" return the array and convert it outside the function. {_STATIC}"
)
NO_ARRAY = (
    "a traced array cannot become a NumPy array here, because its contents are not known while"
    " tracing. Call np.array on a list of traced values or on an array that another library holds,"
    " and wrap a library's function as f = treadle.host_call(function), outside the jit function."
)
RUN_TIME_SIZE = (
    "Python needs the value of a loop's counter, or of a length that the data decides, but only the"
    " running program knows it. Index an array with it, and not a list."
)
IN_REGION = "which cannot be done in a compiled loop or branch. Move that out of it."
NO_SOURCE = (
    "this loop is too long to unroll, and cannot be compiled as a loop since its function has no"
    " source. Define the function in a file or a notebook."
)
FLOAT_ARGUMENT = (
    "the value of a float argument is not known while tracing. Use np.where, or name the argument"
    " in static=[...] to compile for each value."
)
COMPLEX = (
    "Python's ** made a complex number of a negative float, where the program holds a float. Write"
    " complex(x) ** y, or use np.power, which gives NaN there."
)
NOT_REAL = (
    "complex numbers cannot be compiled here, where real ones are needed. Take .real, .imag or"
    " abs of them, or compute this part outside the function."
)
NUMPY_ONLY = (
    "Inside jit every array is a traced NumPy array, which another library's functions and methods"
    " cannot take. Write this with NumPy, or wrap the library's function outside the jit function,"
    " as f = treadle.host_call(function). For torch, use torch.compile(..., backend='treadle')."
)
WRAP_LIBRARY = (
    "That is in a library's code. To run the library's function as it is, wrap it outside the jit"
    " function, as f = treadle.host_call(function)."
)
VIEW_OF_BITS = (
    "a write could not show through a view with another dtype. Take the view of a copy, and copy"
    " the view before you write to it."
)
ON_DEVICE = "an array on a device cannot be captured. Pass it as an argument."
KEPT = (
    "a traced value cannot be kept beyond the call. Return it, or write it into an array that"
    " exists: 'state.x[...] = value' in place of 'state.x = value'."
)

_INSTEAD = {
    "apply_over_axes": "Use the axis and keepdims arguments of the function.",
    "array_equiv": "Use np.array_equal, or (a == b).all().",
    "spacing": "Write np.nextafter(x, np.copysign(np.inf, x)) - x.",
}


def no_converter(name: str) -> str:
    instead = (
        "Wrap it with treadle.host_call, or compute that part outside the function; 'treadle"
        " plugins' lists what can be."
    )
    return f"NumPy's {name!r} cannot be compiled. {_INSTEAD.get(name, instead)}"


def own_rules(kind: type) -> str:
    return (
        f"a {kind.__name__} has operators of its own, which cannot be compiled; use a plain array,"
        " such as np.asarray of it"
    )


def subclass(question: str, kind: type) -> str:
    return (
        f"the function asks an array for {question}, which a {kind.__name__} may have passed on,"
        " but every traced array is a plain one. Ask outside the function, and pass in the answer."
    )
