"""What differs between C, OpenCL C and CUDA C++. The defaults are plain C."""

from collections.abc import Sequence
from typing import ClassVar

from treadle import UnsupportedError
from treadle.ir import DType, Kernel, Op, Space

_WORDS = {1: "char", 2: "short", 4: "int"}
_MASKED_MOVES = {DType.FLOAT32: "ps", DType.FLOAT64: "pd", DType.INT32: "d", DType.INT64: "q"}
UNSIGNED = {1: DType.UINT8, 2: DType.UINT16, 4: DType.UINT32, 8: DType.UINT64}
SIGNED = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}


def is_half(dtype: DType) -> bool:
    return dtype in (DType.FLOAT16, DType.BFLOAT16)


def held_dtype(dtype: DType) -> DType:
    """What the lanes of a vector of this type are declared as."""
    return DType.INT32 if dtype is DType.BOOL else DType.UINT16 if is_half(dtype) else dtype


def short_name(dtype: DType, lanes: int = 1) -> str:
    """`f32` or `f32x16`, for the names of types and support functions."""
    element = f"{dtype.kind}{dtype.itemsize * 8}"
    return f"{element}x{lanes}" if lanes > 1 else element


class Dialect:
    """Spells one kernel, and collects the definitions that its text needs.

    In registers a bool is an `int`: 0 or 1 in a scalar, 0 or -1 in each lane of a vector.
    A comparison of vectors gives such a mask, with lanes as wide as its operands'.
    A 16-bit float is its bits everywhere, so a dialect is given `UINT16` in its place.
    Support names begin with `tr_` and never end in `_` and digits, so no supplied name meets one.
    """

    long: ClassVar[str] = "long long"
    inline: ClassVar[str] = "static inline"
    restrict: ClassVar[str] = "__restrict__"
    vector_arithmetic: ClassVar[bool] = True
    """Whether operators work on vectors. If not, everything goes lane by lane."""
    unaligned_vectors: ClassVar[bool] = True
    """Whether `load` and `store` work at any element."""
    narrow_indices: ClassVar[bool] = True
    """Whether 32-bit indices are faster, and so are used where their ranges allow."""
    polls: ClassVar[bool] = False
    """Whether kernels call `count_steps`, so that they can be stopped."""
    stop: ClassVar[str] = "return"
    """The statement that ends a thread, without its semicolon."""
    barrier: ClassVar[str]
    """The statement that spells a `Barrier`, without its semicolon."""
    group_id: ClassVar[str]
    """The expression for the group's number."""
    thread_id: ClassVar[str]
    """The expression for the thread's number in its group."""
    vector_bytes: int | None = None
    """A wider vector is held in halves, by `half` and `join`. None leaves that to the compiler."""
    most_lanes: ClassVar[int] = 32
    """A vector of more lanes is held in halves too."""

    def __init__(self) -> None:
        self._support: dict[str, None] = {}

    def need(self, definition: str) -> None:
        """Put a definition before the kernel, once."""
        self._support[definition] = None

    def function(self, name: str, result: str, parameters: str, body: str) -> str:
        """Define a support function, and give its name."""
        self.need(f"{self.inline} {result} tr_{name}({parameters}) {{ {body} }}")
        return f"tr_{name}"

    def scalar(self, dtype: DType) -> str:
        """The name of a scalar type."""
        if dtype.kind in "fb":
            return {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.BOOL: "int"}[dtype]
        if dtype is DType.INT8:  # a plain `char` may be unsigned
            return "signed char"
        word = _WORDS.get(dtype.itemsize, self.long)
        return f"unsigned {word}" if dtype.kind == "u" else word

    def type(self, dtype: DType, lanes: int) -> str:
        """The name of the type that holds a scalar or a vector in registers."""
        held = held_dtype(dtype)
        return self.scalar(held) if lanes == 1 else self.vector(held, lanes)

    def qualifier(self, space: Space) -> str:
        """What goes before the element type in a pointer to this space."""
        return ""

    def array(self, space: Space, element: str, name: str, size: int) -> str:
        """The declaration of a local or private array."""
        return f"{self.qualifier(space)}{element} {name}[{size}] __attribute__((aligned(64)));"

    def math(self, name: str, dtype: DType) -> str:
        """The library function, such as `exp`, for a scalar."""
        return f"{name}f" if dtype is DType.FLOAT32 else name

    def in_register(self, value: str, dtype: DType, lanes: int) -> str | None:
        """A loaded vector in a form that the compiler will not load again, if it needs one."""
        return None

    def unlikely(self, test: str) -> str:
        """A condition that holds only on the way to a failure, or as seldom."""
        return test

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        """The whole function."""
        raise NotImplementedError

    def count_steps(self, steps: str) -> str:
        """A statement that counts work, and after each `POLL_STEPS` asks whether to return."""
        raise NotImplementedError

    def atomic_add(self, dtype: DType, space: Space, pointer: str, value: str) -> str:
        """A call that spells an `AtomicAdd`."""
        raise NotImplementedError

    def shuffle(self, word: str, distance: int) -> str:
        """`Shuffle` of an unsigned 32-bit word, for a device whose traits have `shuffles`."""
        raise UnsupportedError(
            "this device has no shuffles; the 'emulate-shuffles' pass supplies them"
        )

    def mma(self, dtype: DType, total: str, left: str, right: str) -> str:
        """A statement that adds an `Mma` to the vector `total`, for a type in the traits' `mma`.

        The operands are vectors of 32-bit words, each with an even lane in its low half.
        """
        raise NotImplementedError

    def convert_float16(self, lanes: int, *, widens: bool) -> str:
        """Statements that return `x` as float32 from the bits of a float16, or the reverse.

        They use the device's own conversion. Arithmetic on the bits follows them, so they may be
        left out, or be under an `#ifdef`.
        """
        return ""

    def prefetch(self, pointer: str) -> str | None:
        """A call that spells a `Prefetch`, or None to leave it out."""
        return None

    def vector(self, dtype: DType, lanes: int) -> str:
        """The name of a vector type."""
        raise NotImplementedError

    def assemble(self, dtype: DType, scalars: Sequence[str]) -> str:
        """A vector of these scalars."""
        raise NotImplementedError

    def gather(self, dtype: DType, elements: Sequence[str]) -> str:
        """As `assemble`, for integers of 32 or 64 bits that are loaded from memory."""
        return self.assemble(dtype, elements)

    def splat(self, dtype: DType, lanes: int, scalar: str) -> str:
        """A vector with one scalar in every lane."""
        return self.assemble(dtype, [scalar] * lanes)

    def lane(self, vector: str, number: int) -> str:
        """One lane of a vector."""
        raise NotImplementedError

    def half(self, vector: str, dtype: DType, lanes: int, which: int) -> str:
        """Half 0 or 1 of a vector of `lanes`, for a dialect that limits its vectors."""
        raise NotImplementedError

    def join(self, low: str, high: str, dtype: DType, lanes: int) -> str:
        """The vector of `lanes` that has these halves, for a dialect that limits its vectors."""
        raise NotImplementedError

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        """The contiguous vector at a pointer to its first element."""
        raise NotImplementedError

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        """A statement, without its semicolon, that writes a contiguous vector."""
        raise NotImplementedError

    def partial(self, dtype: DType, lanes: int, space: Space, *, writes: bool) -> str | None:
        """A function `(pointer, low, high[, value])` that touches just those lanes, if any."""
        return None

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        """A vector with each lane converted to `dtype`. Only with `vector_arithmetic`."""
        raise NotImplementedError

    def resize(self, value: str, source: DType, dtype: DType, lanes: int) -> str:
        """`convert`, for a dialect that does better if it knows the source's type."""
        return self.convert(value, dtype, lanes)

    def pack(self, dtype: DType, lanes: int, *, masks: bool) -> str | None:
        """The name of a function that joins two vectors of integers in lanes of half the width.

        Each has `lanes`, and the result is signed. With `masks`, every lane is 0 or -1.
        None converts them one by one.
        """
        return None

    def reinterpret(self, value: str, dtype: DType, lanes: int) -> str:
        """A vector's bits as lanes of `dtype`. Only with `vector_arithmetic`."""
        raise NotImplementedError

    def select(self, mask: str, a: str, b: str, dtype: DType, lanes: int) -> str:
        """A choice by lane, where those of `mask` are as wide. Only with `vector_arithmetic`."""
        return f"{mask} ? {a} : {b}"

    def multiply_add(self, a: str, b: str, c: str, dtype: DType, lanes: int) -> str:
        """`a * b + c` of scalars or vectors, in one rounding if the device can."""
        return f"{a} * {b} + {c}"

    def pairs(self, dtype: DType, lanes: int, *, writes: bool) -> str | None:
        """The name of a function on `lanes` adjacent pairs, or None to move them lane by lane.

        `load(pointer, part)` gives part 0 or 1 of each pair. `store(pointer, firsts, seconds)`
        writes both.
        """
        return None

    def square_root(self, value: str, dtype: DType, lanes: int) -> str | None:
        """The square roots of a vector, or None to take them lane by lane."""
        return None

    def instruction(self, op: Op, dtype: DType, lanes: int) -> str:
        """Statements that return the result of an op on the vector `a`, or on `a` and `b`.

        The op is `MIN`, `MAX`, `SCALE`, `FLOOR`, `CEIL`, `RINT` or an integer's `ABS`.
        As with `convert_float16`, they may be left out or be under an `#ifdef`.
        """
        if op is not Op.SCALE or dtype.itemsize * lanes != 64:
            return ""
        kind = "s" if dtype is DType.FLOAT32 else "d"
        call = f"__builtin_ia32_scalefp{kind}512_mask(a, b, a, -1, 4)"
        return f"\n#ifdef __AVX512F__\n  return {call};\n#endif"


def partial_access(
    dialect: Dialect, dtype: DType, lanes: int, space: Space, *, writes: bool
) -> str:
    """`Dialect.partial` for a CPU: one masked instruction with AVX2 or AVX-512, and else a loop."""
    vector, element = dialect.vector(dtype, lanes), dialect.scalar(dtype)
    verb, start = ("store", "v") if writes else ("load", dialect.splat(dtype, lanes, "0"))
    loop = f"for (int k = 0; k < {lanes}; k++) if (low <= k && k < high)"
    if lanes > 8:  # this becomes one call of memcpy
        loop = "for (int k = low; k < high; k++)"
    body = (
        f"union {{ {vector} v; {element} e[{lanes}]; }} u; u.v = {start}; {loop}"
        f" {'p[k] = u.e[k];' if writes else 'u.e[k] = p[k]; return u.v;'}"
    )
    kind, address = "s" if dtype.itemsize == 4 else "d", f"({dialect.scalar(DType.UINT64)})p"
    feature = masked = ""
    size = dtype.itemsize * lanes
    if dtype.kind == "f" and size == 64:
        bits = "((1u << high) - 1) & ~((1u << low) - 1)"
        masked = f"__builtin_ia32_{verb}up{kind}512_mask(({element}*){address}, {start}, {bits})"
        feature = "__AVX512F__"
    elif dtype in _MASKED_MOVES and size in (16, 32) and not (writes and size == 16):
        index = SIGNED[dtype.itemsize]
        numbers = dialect.assemble(index, [str(k) for k in range(lanes)])
        low, high = (dialect.splat(index, lanes, end) for end in ("low", "high"))
        operands = f"({vector}*){address}, ({numbers} >= {low}) & ({numbers} < {high})"
        operands += ", v" if writes else ""
        suffix = _MASKED_MOVES[dtype] + ("256" if size == 32 else "")
        masked, feature = f"__builtin_ia32_mask{verb}{suffix}({operands})", "__AVX2__"
    if masked:
        statement = masked if writes else f"return {masked}"
        body = f"\n#ifdef {feature}\n  {statement};\n#else\n  {body}\n#endif\n"
    if writes:
        parameters = f"{dialect.qualifier(space)}{element}* p, int low, int high, {vector} v"
    else:
        parameters = f"{dialect.qualifier(space)}const {element}* p, int low, int high"
    name = f"{verb}_{space.value}_{short_name(dtype, lanes)}"
    return dialect.function(name, "void" if writes else vector, parameters, body)
