"""C with the vector extensions of GCC and Clang."""

from collections.abc import Sequence

from treadle.ir import Buffer, DType, Kernel, Op, Space, accesses, statements
from treadle.plugins.cfamily import POLL_STEPS, Dialect, partial_access, short_name
from treadle.plugins.cpu import _x86
from treadle.plugins.cpu._x86 import float_suffix

_CONTRACTION = "#ifdef __clang__\n#pragma STDC FP_CONTRACT ON\n#endif"

_HAS_SHUFFLE = "__GNUC__ >= 12 || defined(__clang__)"
_GCC_WITH_AVX2 = (
    "__GNUC__ >= 12 && !defined(__clang__) && defined(__AVX2__) && !defined(__AVX512F__)"
)
# By the number of lanes, the shuffles that take the low, high, even and odd lanes of each half.
_UNPACKING = {
    4: ("0, 4, 2, 6", "1, 5, 3, 7", "0, 4, 2, 6", "1, 5, 3, 7"),
    8: (
        "0, 8, 1, 9, 4, 12, 5, 13",
        "2, 10, 3, 11, 6, 14, 7, 15",
        "0, 2, 8, 10, 4, 6, 12, 14",
        "1, 3, 9, 11, 5, 7, 13, 15",
    ),
}
# GCC would join the two stores of a swap, and the next trip's loads would then wait for memory.
_IN_ORDER = (
    "#if __GNUC__ >= 12 && !defined(__clang__)\n"
    '__attribute__((optimize("no-tree-slp-vectorize")))\n#endif\n'
)


def _is_scalar_in_place(kernel: Kernel) -> bool:
    """Whether it has no vectors, and reads what it writes to a parameter."""
    used: dict[bool, set[Buffer]] = {False: set(), True: set()}
    for statement in statements(kernel.body):
        for access, writes in accesses(statement):
            if access.lane:
                return False
            used[writes].add(access.buffer)
    return bool(used[False] & used[True] & {*kernel.parameters})


class C(Dialect):
    narrow_indices = False
    polls = True
    stop = "return fuel"
    group_id = "group"

    def __init__(self, vector_bytes: int) -> None:
        super().__init__()
        self.vector_bytes = vector_bytes

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        pointers = sum("*" in parameter for parameter in parameters)
        arguments = [f"buffers[{k}]" for k in range(pointers)]
        arguments += [f"sizes[{k}]" for k in range(len(parameters) - pointers)]
        # `fuel` is the steps that are left before the next poll, and is negative after a stop.
        declared = ", ".join([*parameters, "long long group", "void* watch", "long long fuel"])
        passed = ", ".join([*arguments, "first", f"buffers[{pointers}]", "fuel"])
        return (
            f"{_IN_ORDER if _is_scalar_in_place(kernel) else ''}"
            f"static long long {name}_group({declared}) {{\n{body}\n  return fuel;\n}}\n"
            f"void {name}(void* const* buffers, const long long* sizes,"
            " long long first, long long end) {\n"
            f"  for (long long fuel = {POLL_STEPS}; first < end && fuel >= 0; first++)\n"
            f"    fuel = {name}_group({passed});\n}}"
        )

    def in_register(self, value: str, dtype: DType, lanes: int) -> str | None:
        # GCC would make the load an operand of each of up to four uses.
        feature = {32: "__AVX__", 64: "__AVX512F__"}.get(dtype.itemsize * lanes)
        if feature is None:
            return None
        vector = self.vector(dtype, lanes)
        body = f'\n#ifdef {feature}\n  __asm__("" : "+v"(x));\n#endif\n  return x;\n'
        return f"{self.function(f'keep_{vector}', vector, f'{vector} x', body)}({value})"

    def unlikely(self, test: str) -> str:
        return f"__builtin_expect({test}, 0)"

    def count_steps(self, steps: str) -> str:
        # The first field of pool.c's `struct watch` is the function that polls.
        self.need(
            "__attribute__((cold, noinline)) static long long tr_refuel(void* watch) {"
            f" return (*(int (**)(void*))watch)(watch) ? -1 : {POLL_STEPS}; }}"
        )
        return f"if ((fuel -= {steps}) < 0 && (fuel = tr_refuel(watch)) < 0) return fuel"

    def math(self, name: str, dtype: DType) -> str:
        builtin = f"__builtin_{super().math(name, dtype)}"
        if dtype is not DType.FLOAT64 or name not in ("sin", "cos", "tan"):
            return builtin
        # glibc reduces a huge angle with too few bits for one that is very near a zero or a pole.
        body = (
            f"double y = {builtin}(x), size = __builtin_fabs(y);"
            f" return size < 0x1p-30 || size > 0x1p30 ? (double){builtin}l(x) : y;"
        )
        return self.function(f"{name}_f64", "double", "double x", body)

    def atomic_add(self, dtype: DType, space: Space, pointer: str, value: str) -> str:
        if dtype.kind != "f":
            return f"__atomic_fetch_add({pointer}, {value}, __ATOMIC_RELAXED)"
        body = (
            "float old, sum; __atomic_load(p, &old, __ATOMIC_RELAXED); do sum = old + x; while"
            " (!__atomic_compare_exchange(p, &old, &sum, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));"
        )
        name = self.function("atomic_add", "void", "float* p, float x", body)
        return f"{name}({pointer}, {value})"

    def convert_float16(self, lanes: int, *, widens: bool) -> str:
        # An x86 conversion takes 8 or 16 lanes. Clang has no builtin for widening 8 of them.
        width, given = max(lanes, 8), DType.UINT16 if widens else DType.FLOAT32
        shorts, floats = self.vector(DType.INT16, width), self.vector(DType.FLOAT32, width)
        x = "x" if lanes == width else self.assemble(given, self._lanes("x", lanes, width))
        if widens:
            whole = f"__builtin_ia32_vcvtph2ps512_mask(({shorts}){x}, ({floats}){{0}}, -1, 4)"
            call = whole if width == 16 else f"__builtin_ia32_vcvtph2ps256(({shorts}){x})"
            by_gcc = f"  {floats} y = {call};"
            by_clang = (
                f"  typedef __fp16 halves __attribute__((vector_size({2 * width})));\n"
                f"  {floats} y = __builtin_convertvector((halves){x}, {floats});"
            )
            convert = f"#ifdef __clang__\n{by_clang}\n#else\n{by_gcc}\n#endif"
        else:
            whole = f"__builtin_ia32_vcvtps2ph512_mask({x}, 0, ({shorts}){{0}}, -1)"
            call = whole if width == 16 else f"__builtin_ia32_vcvtps2ph256({x}, 0)"
            convert = f"  {shorts} y = {call};"
        wanted = DType.FLOAT32 if widens else DType.UINT16
        y = f"({self.type(wanted, lanes)})y"
        if lanes == 1:
            y += "[0]"
        elif lanes < width:
            y = self.assemble(wanted, self._lanes("y", lanes, lanes))
        feature = "__AVX512F__" if width == 16 else "__F16C__"
        return f"\n#ifdef {feature}\n{convert}\n  return {y};\n#endif"

    def _lanes(self, name: str, lanes: int, width: int) -> list[str]:
        """The lanes of a vector or a scalar, with zeros up to `width`."""
        own = [self.lane(name, k) for k in range(lanes)] if lanes > 1 else [name]
        return own + ["0"] * (width - lanes)

    def prefetch(self, pointer: str) -> str:
        return f"__builtin_prefetch({pointer}, 0, 2)"

    def vector(self, dtype: DType, lanes: int) -> str:
        name, size = short_name(dtype, lanes), f"vector_size({dtype.itemsize * lanes})"
        self.need(
            f"typedef {self.scalar(dtype)} {name} __attribute__(({size}));\n"
            f"typedef {self.scalar(dtype)} {name}u __attribute__(({size}, aligned(1), may_alias));"
        )
        return name

    def assemble(self, dtype: DType, scalars: Sequence[str]) -> str:
        return f"({self.vector(dtype, len(scalars))}){{{', '.join(scalars)}}}"

    def gather(self, dtype: DType, elements: Sequence[str]) -> str:
        # GCC 12 builds a wide vector of integers on the stack, and then waits to load it.
        if dtype.itemsize * len(elements) < 32:
            return self.assemble(dtype, elements)
        floats = DType.FLOAT32 if dtype.itemsize == 4 else DType.FLOAT64
        integer, real = self.scalar(dtype), self.scalar(floats)
        body = f"union {{ {integer} i; {real} f; }} u = {{x}}; return u.f;"
        name = self.function(f"{short_name(dtype)}_as_float", real, f"{integer} x", body)
        vector = self.assemble(floats, [f"{name}({element})" for element in elements])
        # It also crashes if it sees through the cast to a half of the vector, so hide the lanes.
        lanes, kind = len(elements), self.vector(floats, len(elements))
        fits = f"{dtype.itemsize * lanes} <= __BIGGEST_ALIGNMENT__"  # the size of a register
        applies = f"!defined(__clang__) && defined(__AVX__) && {fits}"
        hide = f'\n#if {applies}\n  __asm__("" : "+v"(x));\n#endif\n'
        body = f"{hide}  return {self.reinterpret('x', dtype, lanes)};"
        name = f"{short_name(floats, lanes)}_as_{short_name(dtype)}"
        return f"{self.function(name, self.vector(dtype, lanes), f'{kind} x', body)}({vector})"

    def splat(self, dtype: DType, lanes: int, scalar: str) -> str:
        vector, body = self.vector(dtype, lanes), f"return {self.assemble(dtype, ['x'] * lanes)};"
        name = self.function(f"splat_{vector}", vector, f"{self.scalar(dtype)} x", body)
        return f"{name}({scalar})"

    def lane(self, vector: str, number: int) -> str:
        return f"{vector}[{number}]"

    def half(self, vector: str, dtype: DType, lanes: int, which: int) -> str:
        chosen = range(which * lanes // 2, (which + 1) * lanes // 2)
        name = f"{('low', 'high')[which]}_{short_name(dtype, lanes)}"
        return f"{self._shuffle(name, dtype, lanes, 'x', chosen)}({vector})"

    def join(self, low: str, high: str, dtype: DType, lanes: int) -> str:
        name = f"join_{short_name(dtype, lanes)}"
        return f"{self._shuffle(name, dtype, lanes // 2, 'xy', range(lanes))}({low}, {high})"

    def _shuffle(self, name: str, dtype: DType, lanes: int, vectors: str, chosen: range) -> str:
        """A function that gives the chosen lanes of one or two vectors, each named by a letter."""
        quick = f"__builtin_shufflevector(x, {vectors[-1]}, {', '.join(map(str, chosen))})"
        plain = self.assemble(dtype, [f"{vectors[k // lanes]}[{k % lanes}]" for k in chosen])
        body = f"\n#if {_HAS_SHUFFLE}\n  return {quick};\n#else\n  return {plain};\n#endif\n"
        parameters = ", ".join(f"{self.vector(dtype, lanes)} {vector}" for vector in vectors)
        return self.function(name, self.vector(dtype, len(chosen)), parameters, body)

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        vector = self.vector(dtype, lanes)
        return f"({vector})*(const {vector}u*)({pointer})"

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        return f"*({self.vector(dtype, lanes)}u*)({pointer}) = {value}"

    def partial(self, dtype: DType, lanes: int, space: Space, *, writes: bool) -> str:
        return partial_access(self, dtype, lanes, space, writes=writes)

    def pairs(self, dtype: DType, lanes: int, *, writes: bool) -> str | None:
        # With AVX2, a shuffle across the halves of a vector is slow, but to move a half is not.
        if dtype not in (DType.FLOAT32, DType.FLOAT64) or dtype.itemsize * lanes != 32:
            return None
        vector, half = self.vector(dtype, lanes), self.vector(dtype, lanes // 2)
        element, suffix = self.scalar(dtype), float_suffix(dtype, lanes)
        # Vector `a` is the first and third quarters of the memory, and `b` is the others.
        a_low, b_low, a_high, b_high = (f"*({half}u*)(p + {k * lanes // 2})" for k in range(4))
        lows, highs, evens, odds = _UNPACKING[lanes]
        if writes:
            quick = (
                f"{vector} a = __builtin_shufflevector(x, y, {lows}),"
                f" b = __builtin_shufflevector(x, y, {highs});"
            )
            for place, name, number in (
                (a_low, "a", 0), (b_low, "b", 0), (a_high, "a", 1), (b_high, "b", 1),
            ):  # fmt: skip
                quick += f" {place} = __builtin_ia32_vextractf128_{suffix}({name}, {number});"
            plain = " ".join(f"p[{2 * k}] = x[{k}]; p[{2 * k + 1}] = y[{k}];" for k in range(lanes))
            name, result, parameters = "store", "void", f"{element}* p, {vector} x, {vector} y"
        else:
            a, b = (
                f"__builtin_ia32_vinsertf128_{suffix}"
                f"(__builtin_ia32_{suffix}_{suffix[:2]}({low}), {high}, 1)"
                for low, high in ((a_low, a_high), (b_low, b_high))
            )
            quick = (
                f"{vector} a = {a}, b = {b}; return part ? __builtin_shufflevector(a, b, {odds})"
                f" : __builtin_shufflevector(a, b, {evens});"
            )
            plain = f"return {self.assemble(dtype, [f'p[{2 * k} + part]' for k in range(lanes)])};"
            name, result, parameters = "load", vector, f"const {element}* p, int part"
        body = f"\n#if {_GCC_WITH_AVX2}\n  {quick}\n#else\n  {plain}\n#endif\n"
        return self.function(f"{name}_pairs_{vector}", result, parameters, body)

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        return f"__builtin_convertvector({value}, {self.vector(dtype, lanes)})"

    def pack(self, dtype: DType, lanes: int, *, masks: bool) -> str | None:
        if dtype.itemsize * lanes != 32:
            return None
        vector, narrow = self.vector(dtype, lanes), DType(f"int{4 * dtype.itemsize}")
        result, halves = (
            self.vector(narrow, 2 * lanes),
            (self.convert(v, narrow, lanes) for v in "xy"),
        )
        plain = self.join(next(halves), next(halves), narrow, 2 * lanes)
        body = f"{_x86.pack(dtype.itemsize, result, masks=masks)}\n  return {plain};\n"
        name = f"pack_{vector}{'_masks' if masks else ''}"
        return self.function(name, result, f"{vector} x, {vector} y", body)

    def resize(self, value: str, source: DType, dtype: DType, lanes: int) -> str:
        # With AVX2, GCC converts most of these in pieces. It does know these other forms.
        plain, ratio = self.convert("x", dtype, lanes), source.itemsize // dtype.itemsize
        is_known = "f" not in (source.kind, dtype.kind) or (source, dtype, lanes) in _x86.WIDENINGS
        if ratio == 1 or not is_known or max(source.itemsize, dtype.itemsize) * lanes > 32:
            return self.convert(value, dtype, lanes)
        if dtype.kind == "f":
            quick = f"{_x86.WIDENINGS[source, dtype, lanes]}(x)"
        elif ratio == 0:
            quick = self.assemble(dtype, self._lanes("x", lanes, lanes))
        else:
            parts = self.reinterpret("x", dtype, lanes * ratio)
            lows = ", ".join(str(k * ratio) for k in range(lanes))
            quick = f"__builtin_shufflevector({parts}, {parts}, {lows})"
        body = f"\n#if {_GCC_WITH_AVX2}\n  return {quick};\n#endif\n  return {plain};\n"
        name = f"{short_name(source, lanes)}_to_{short_name(dtype)}"
        parameter = f"{self.vector(source, lanes)} x"
        return f"{self.function(name, self.vector(dtype, lanes), parameter, body)}({value})"

    def reinterpret(self, value: str, dtype: DType, lanes: int) -> str:
        return f"({self.vector(dtype, lanes)}){value}"

    def select(self, mask: str, a: str, b: str, dtype: DType, lanes: int) -> str:
        vector = self.vector(dtype, lanes)
        bits = self.vector(DType(f"int{dtype.itemsize * 8}"), lanes)
        body = f"return ({vector})((m & ({bits})a) | (~m & ({bits})b));"
        name = self.function(f"select_{vector}", vector, f"{bits} m, {vector} a, {vector} b", body)
        return f"{name}({mask}, {a}, {b})"

    def square_root(self, value: str, dtype: DType, lanes: int) -> str | None:
        if dtype.itemsize * lanes not in (16, 32):
            return None
        vector, root = self.vector(dtype, lanes), self.math("sqrt", dtype)
        each = self.assemble(dtype, [f"{root}(x[{k}])" for k in range(lanes)])
        quick = f"return __builtin_ia32_sqrt{float_suffix(dtype, lanes)}(x);"
        body = f"{_x86.with_gcc('__AVX__', quick)}\n  return {each};\n"
        return f"{self.function(f'sqrt_{vector}', vector, f'{vector} x', body)}({value})"

    def instruction(self, op: Op, dtype: DType, lanes: int) -> str:
        if op is Op.SCALE or dtype.itemsize * lanes not in (16, 32, 64):
            return super().instruction(op, dtype, lanes)
        return _x86.instruction(self, op, dtype, lanes)

    def multiply_add(self, a: str, b: str, c: str, dtype: DType, lanes: int) -> str:
        # GCC contracts either everything or nothing, so it is told "nothing" and given a builtin.
        type_, size = self.type(dtype, lanes), dtype.itemsize * lanes
        fma = self.math("fma", dtype)
        arms = []
        if lanes == 1:
            arms.append(("__FP_FAST_FMAF", f"{fma}(a, b, c)"))
        elif size == 64:
            call = f"__builtin_ia32_vfmadd{float_suffix(dtype, lanes)}(a, b, c, -1, 4)"
            arms.append(("__AVX512F__", call))
        elif size in (16, 32):
            arms.append(("__FMA__", f"__builtin_ia32_vfmadd{float_suffix(dtype, lanes)}(a, b, c)"))
        if lanes > 1:
            each = [f"{fma}(a[{k}], b[{k}], c[{k}])" for k in range(lanes)]
            arms.append(("__FP_FAST_FMAF", self.assemble(dtype, each)))
        body = "\n#ifndef __clang__\n"
        body += "".join(f"#ifdef {macro}\n  return {text};\n#endif\n" for macro, text in arms)
        body += "#endif\n  return a * b + c;\n"
        self.need(_CONTRACTION)
        parameters = f"{type_} a, {type_} b, {type_} c"
        name = self.function(f"fma_{short_name(dtype, lanes)}", type_, parameters, body)
        return f"{name}({a}, {b}, {c})"
