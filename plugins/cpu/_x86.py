"""GCC's builtins for the x86 instructions that it does not find in portable vector code."""

from treadle.ir import DType, Op
from treadle.plugins.cfamily import Dialect

WIDENINGS = {
    (DType.INT32, DType.FLOAT64, 4): "__builtin_ia32_cvtdq2pd256",
    (DType.FLOAT32, DType.FLOAT64, 4): "__builtin_ia32_cvtps2pd256",
}
_ROUNDING_MODES = {Op.RINT: 8, Op.FLOOR: 9, Op.CEIL: 10}
_INTEGER_LANES = {1: ("b", "char"), 2: ("w", "short"), 4: ("d", "int")}


def float_suffix(dtype: DType, lanes: int) -> str:
    """How the name of a builtin ends for a vector of 16, 32 or 64 bytes."""
    packed = "ps" if dtype is DType.FLOAT32 else "pd"
    return packed + {16: "", 32: "256", 64: "512_mask"}[dtype.itemsize * lanes]


def instruction(dialect: Dialect, op: Op, dtype: DType, lanes: int) -> str:
    """`Dialect.instruction` for a vector of 16, 32 or 64 bytes."""
    size, vector = dtype.itemsize * lanes, dialect.vector(dtype, lanes)
    if dtype.kind != "f":
        return _on_integers(op, dtype, size, vector)
    suffix, feature = float_suffix(dtype, lanes), "__AVX512F__" if size == 64 else "__AVX__"
    if op in _ROUNDING_MODES:
        mode = _ROUNDING_MODES[op]
        call = f"__builtin_ia32_round{suffix}(a, {mode})"
        if size == 64:
            call = f"__builtin_ia32_rndscale{suffix.replace('512', '')}(a, {mode}, a, -1, 4)"
    # On a NaN, `min` and `max` give their second operand. So only the first is tested, which in a
    # reduction is the new element and not the accumulator.
    elif size == 64:
        ordered = f"__builtin_ia32_cmp{suffix}(b, b, 7, -1, 4)"
        call = f"__builtin_ia32_{op.text}{suffix}(b, a, b, {ordered}, 4)"
    else:
        plain = f"__builtin_ia32_{op.text}{suffix}(b, a)"
        call = f"__builtin_ia32_blendv{suffix}({plain}, b, ({vector})(b != b))"
    return with_gcc(feature, f"return {call};")


def _on_integers(op: Op, dtype: DType, size: int, vector: str) -> str:
    if size == 64 or dtype.itemsize not in _INTEGER_LANES or (op, dtype.kind) == (Op.ABS, "u"):
        return ""
    letter, element = _INTEGER_LANES[dtype.itemsize]
    if op is Op.ABS:
        call = f"__builtin_ia32_pabs{letter}{8 * size}((raw)a)"
    else:
        sign = "u" if dtype.kind == "u" else "s"
        call = f"__builtin_ia32_p{op.text}{sign}{letter}{8 * size}((raw)a, (raw)b)"
    raw = f"typedef {element} raw __attribute__((vector_size({size})));"
    return with_gcc("__AVX2__", f"{raw} return ({vector}){call};")


def pack(size: int, result: str, *, masks: bool) -> str:
    """Statements for `Dialect.pack` of `x` and `y`, which have 32 bytes in lanes of `size`."""
    element = {2: "short", 4: "int", 8: "float"}[size]
    if size == 8:
        call = "shufps256((raw)x, (raw)y, 0x88)"
    else:  # these saturate, which leaves a mask or the low half of a lane as it is
        low = "" if masks else f" & {2 ** (4 * size) - 1}"
        name = f"pack{'s' if masks else 'u'}s{'wb' if size == 2 else 'dw'}256"
        call = f"{name}((raw)x{low}, (raw)y{low})"
    # Each works on the halves of a vector apart, so the middle quarters then change places.
    statements = (
        f"typedef {element} raw __attribute__((vector_size(32)));"
        " typedef long long quarters __attribute__((vector_size(32)));"
        f" return ({result})__builtin_ia32_permdi256((quarters)__builtin_ia32_{call}, 0xD8);"
    )
    return with_gcc("__AVX2__", statements)


def with_gcc(feature: str, statements: str) -> str:
    """Statements that only GCC sees, and only if the target has the feature."""
    return f"\n#if defined({feature}) && !defined(__clang__)\n  {statements}\n#endif"
