"""OpenCL C 1.2, and what compilers for CPUs add to it."""

from collections.abc import Sequence

from treadle.ir import DType, Kernel, Op, Space
from treadle.plugins.cfamily import Dialect, partial_access, short_name


class OpenCLC(Dialect):
    long = "long"
    restrict = "restrict"
    most_lanes = 16
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    group_id = "get_group_id(0)"
    thread_id = "get_local_id(0)"

    def __init__(self) -> None:
        super().__init__()
        # It is on by default, and NVIDIA's compiler then fuses even across statements.
        self.need("#pragma OPENCL FP_CONTRACT OFF")

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        size = f"__attribute__((reqd_work_group_size({kernel.thread_count}, 1, 1)))"
        return f"__kernel {size}\nvoid {name}({', '.join(parameters)}) {{\n{body}\n}}"

    def scalar(self, dtype: DType) -> str:
        if dtype is DType.FLOAT64:
            self.need("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        return super().scalar(dtype).replace("unsigned ", "u").removeprefix("signed ")

    def qualifier(self, space: Space) -> str:
        return f"__{space.value} "

    def math(self, name: str, dtype: DType) -> str:
        return name

    def multiply_add(self, a: str, b: str, c: str, dtype: DType, lanes: int) -> str:
        # Not `fma`, which a device without the instruction must emulate, nor the inexact `mad`.
        type_, body = self.type(dtype, lanes), "\n#pragma OPENCL FP_CONTRACT ON\nreturn a * b + c;"
        parameters = f"{type_} a, {type_} b, {type_} c"
        name = self.function(f"fma_{short_name(dtype, lanes)}", type_, parameters, body)
        return f"{name}({a}, {b}, {c})"

    def atomic_add(self, dtype: DType, space: Space, pointer: str, value: str) -> str:
        if space is Space.PRIVATE:
            return f"*({pointer}) += {value}"
        if dtype.kind != "f":
            return f"atomic_add({pointer}, {value})"
        word = f"(volatile {self.qualifier(space)}uint*)p"
        body = (
            "uint old, seen = 0; do { old = seen;"
            f" seen = atomic_cmpxchg({word}, old, as_uint(as_float(old) + x));"
            " } while (seen != old);"
        )
        parameters = f"{self.qualifier(space)}float* p, float x"
        name = self.function(f"add_{space.value}", "void", parameters, body)
        return f"{name}({pointer}, {value})"

    def convert_float16(self, lanes: int, *, widens: bool) -> str:
        # These need no cl_khr_fp16.
        count = str(lanes) if lanes > 1 else ""
        if widens:
            return f"return vload_half{count}(0, (const __private half*)&x);"
        bits = self.type(DType.UINT16, lanes)
        return f"{bits} y; vstore_half{count}_rte(x, 0, (__private half*)&y); return y;"

    def vector(self, dtype: DType, lanes: int) -> str:
        return f"{self.scalar(dtype)}{lanes}"

    def assemble(self, dtype: DType, scalars: Sequence[str]) -> str:
        return f"({self.vector(dtype, len(scalars))})({', '.join(scalars)})"

    def splat(self, dtype: DType, lanes: int, scalar: str) -> str:
        return f"(({self.vector(dtype, lanes)})({scalar}))"

    def lane(self, vector: str, number: int) -> str:
        return f"{vector}.s{number:x}"

    def half(self, vector: str, dtype: DType, lanes: int, which: int) -> str:
        return f"{vector}.{('lo', 'hi')[which]}"

    def join(self, low: str, high: str, dtype: DType, lanes: int) -> str:
        return f"({self.vector(dtype, lanes)})({low}, {high})"

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        return f"vload{lanes}(0, {pointer})"

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        return f"vstore{lanes}({value}, 0, {pointer})"

    def convert(self, value: str, dtype: DType, lanes: int) -> str:
        return f"convert_{self.vector(dtype, lanes)}({value})"

    def reinterpret(self, value: str, dtype: DType, lanes: int) -> str:
        return f"as_{self.vector(dtype, lanes)}({value})"

    def square_root(self, value: str, dtype: DType, lanes: int) -> str:
        return f"sqrt({value})"

    def instruction(self, op: Op, dtype: DType, lanes: int) -> str:
        if op in (Op.FLOOR, Op.CEIL, Op.RINT):
            return f"return {op.text}(a);"
        return super().instruction(op, dtype, lanes)


class OpenCLOnCpu(OpenCLC):
    """These compilers are all Clang. PoCL builds pointer casts in half the time of `vload`."""

    narrow_indices = False

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        # PoCL 7 puts barriers of its own into loops that every thread is seen to reach, and then
        # runs parts of a one-thread group twice. This test, which never holds, keeps them out.
        if kernel.thread_count == 1:
            body = f"  if ({self.thread_id}) return;\n{body}"
        return super().frame(kernel, name, parameters, body)

    def _unaligned(self, dtype: DType, lanes: int, space: Space) -> str:
        vector = self.vector(dtype, lanes)
        self.need(f"typedef {vector} {vector}u __attribute__((aligned(1), may_alias));")
        return f"{self.qualifier(space)}{vector}u*"

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        return f"*(const {self._unaligned(dtype, lanes, space)})({pointer})"

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        return f"*({self._unaligned(dtype, lanes, space)})({pointer}) = {value}"

    def partial(self, dtype: DType, lanes: int, space: Space, *, writes: bool) -> str:
        return partial_access(self, dtype, lanes, space, writes=writes)

    def prefetch(self, pointer: str) -> str:
        return f"__builtin_prefetch((const void*)(ulong)({pointer}), 0, 2)"
