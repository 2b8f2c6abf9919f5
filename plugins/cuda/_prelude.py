"""The support functions that a host cannot run as written. All PTX is here.

The emulator finds each by its text, and puts the definition in `builtins.h` in its place.
"""

_INLINE = "static __device__ __forceinline__"

SHUFFLE = (
    f"{_INLINE} unsigned tr_shuffle(unsigned word, int distance) {{"
    ' asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, 0xffffffff;" : "+r"(word) : "r"(distance));'
    " return word; }"
)
"""The word of the lane whose number differs by the bits of `distance`. The whole warp calls it."""

MMA = (
    f"{_INLINE} void tr_mma(float* c, const unsigned* a, const unsigned* b) {{"
    ' asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32'
    ' {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"'
    ' : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])'
    ' : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); }'
)
"""C (16x8, float32) += A (16x16) @ B (16x8), from each lane's fragments. It needs sm_80."""

MMA_BFLOAT16 = MMA.replace("tr_mma", "tr_mma_bf16").replace(".f16", ".bf16")

WIDEN = (
    f"{_INLINE} float tr_widen(unsigned short bits) {{"
    ' float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }'
)
"""The value of a float16."""

NARROW = (
    f"{_INLINE} unsigned short tr_narrow(float x) {{"
    ' unsigned short bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }'
)
"""The nearest float16."""

ALIGNED = f"template <class V> {_INLINE} V* tr_aligned(const void* p) {{ return (V*)p; }}"
"""A pointer to a whole vector. A GPU faults if it is not aligned."""

REPLACED = (SHUFFLE, MMA, MMA_BFLOAT16, WIDEN, NARROW, ALIGNED)
