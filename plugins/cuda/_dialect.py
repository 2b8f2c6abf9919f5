"""CUDA C++ that needs no header."""

from collections.abc import Sequence

from treadle.ir import DType, Kernel, Space
from treadle.plugins.cfamily import Dialect, short_name
from treadle.plugins.cuda import _prelude


class CudaC(Dialect):
    inline = "static __device__ __forceinline__"
    vector_arithmetic = False
    unaligned_vectors = False
    barrier = "__syncthreads()"
    group_id = "blockIdx.x"
    thread_id = "threadIdx.x"

    def frame(self, kernel: Kernel, name: str, parameters: Sequence[str], body: str) -> str:
        head = f'extern "C" __global__ void __launch_bounds__({kernel.thread_count})'
        return f"{head}\n{name}({', '.join(parameters)}) {{\n{body}\n}}"

    def array(self, space: Space, element: str, name: str, size: int) -> str:
        shared = "__shared__ " if space is Space.LOCAL else ""
        return f"{shared}__align__(16) {element} {name}[{size}];"

    def atomic_add(self, dtype: DType, space: Space, pointer: str, value: str) -> str:
        if space is Space.PRIVATE:
            return f"*({pointer}) += {value}"
        return f"atomicAdd({pointer}, {value})"

    def shuffle(self, word: str, distance: int) -> str:
        self.need(_prelude.SHUFFLE)
        return f"tr_shuffle({word}, {distance})"

    def mma(self, dtype: DType, total: str, left: str, right: str) -> str:
        self.need(_prelude.MMA_BFLOAT16 if dtype is DType.BFLOAT16 else _prelude.MMA)
        name = "tr_mma_bf16" if dtype is DType.BFLOAT16 else "tr_mma"
        return f"{name}({total}.e, {left}.e, {right}.e)"

    def convert_float16(self, lanes: int, *, widens: bool) -> str:
        self.need(_prelude.WIDEN if widens else _prelude.NARROW)
        name, dtype = ("tr_widen", DType.FLOAT32) if widens else ("tr_narrow", DType.UINT16)
        if lanes == 1:
            return f"return {name}(x);"
        each = [f"{name}({self.lane('x', number)})" for number in range(lanes)]
        return f"return {self.assemble(dtype, each)};"

    def multiply_add(self, a: str, b: str, c: str, dtype: DType, lanes: int) -> str:
        return f"{self.math('fma', dtype)}({a}, {b}, {c})"

    def vector(self, dtype: DType, lanes: int) -> str:
        name, alignment = short_name(dtype, lanes), min(16, dtype.itemsize * lanes)
        self.need(f"struct __align__({alignment}) {name} {{ {self.scalar(dtype)} e[{lanes}]; }};")
        return name

    def assemble(self, dtype: DType, scalars: Sequence[str]) -> str:
        return f"{self.vector(dtype, len(scalars))}{{{{{', '.join(scalars)}}}}}"

    def lane(self, vector: str, number: int) -> str:
        return f"{vector}.e[{number}]"

    def load(self, dtype: DType, lanes: int, space: Space, pointer: str) -> str:
        self.need(_prelude.ALIGNED)
        return f"*tr_aligned<const {self.vector(dtype, lanes)}>({pointer})"

    def store(self, dtype: DType, lanes: int, space: Space, pointer: str, value: str) -> str:
        self.need(_prelude.ALIGNED)
        return f"*tr_aligned<{self.vector(dtype, lanes)}>({pointer}) = {value}"
