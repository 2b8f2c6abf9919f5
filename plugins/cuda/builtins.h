// CUDA C++ in terms of the emulated machine. It goes before a module, and includes no header,
// since parsing one would take longer than most kernels do.

static const tr_machine* tr_state;

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Other threads run inside a barrier, and may write what a restricted pointer reads.
#define __restrict__
#define threadIdx (tr_state->thread)
#define blockIdx (tr_state->block)
#define blockDim (tr_state->threads)
#define gridDim (tr_state->blocks)

// Shared arrays gather in one section, so that the machine can poison them for each block.
#ifdef __APPLE__
#define __shared__ static __attribute__((used, section("__DATA,tr_shared")))
extern char tr_shared[] __asm__("section$start$__DATA$tr_shared");
extern char tr_shared_end[] __asm__("section$end$__DATA$tr_shared");
#else
#define __shared__ static __attribute__((used, section("tr_shared")))
extern char tr_shared[] __asm__("__start_tr_shared") __attribute__((visibility("hidden")));
extern char tr_shared_end[] __asm__("__stop_tr_shared") __attribute__((visibility("hidden")));
#endif
__shared__ char tr_section_is_never_empty;

#define TR_QUOTE(text) #text
#define TR_ON_LINE(what, line) what " on line " TR_QUOTE(line)
#define TR_HERE(what) __COUNTER__, TR_ON_LINE(what, __LINE__)

#define __syncthreads() ((void)tr_state->wait(TR_HERE("the barrier"), nullptr))

#define tr_shuffle(...) tr_shuffle_at(TR_HERE("the shuffle"), __VA_ARGS__)
static inline unsigned tr_shuffle_at(int site, const char* what, unsigned word, int distance) {
  tr_offer offer = {{word}};
  return tr_state->wait(site, what, &offer)[(threadIdx.x ^ distance) % TR_WARP].words[0];
}

// The float16 in the low or high half of a word.
static inline double tr_half(unsigned word, int high) {
  int bits = word >> 16 * high & 0xffff, exponent = bits >> 10 & 31, fraction = bits & 1023;
  double size = exponent == 31 ? (fraction ? __builtin_nan("") : __builtin_inf())
                : exponent     ? __builtin_ldexp(1024 + fraction, exponent - 25)
                               : __builtin_ldexp(fraction, -24);
  return bits >> 15 ? -size : size;
}

static inline double tr_bfloat(unsigned word, int high) {
  union { unsigned bits; float x; } u = {word >> 16 * high << 16};
  return u.x;
}

static inline float tr_widen(unsigned short bits) { return tr_half(bits, 0); }

// As on a GPU, every NaN becomes the same one.
static inline unsigned short tr_narrow(float x) {
  if (x != x) return 0x7fff;
  int sign = !!__builtin_signbit(x) << 15;
  double size = __builtin_fabs(x);
  if (size >= 65520) return sign | 0x7c00;
  int exponent = size < 0x1p-14 ? -14 : __builtin_ilogb(size);
  return sign | ((exponent + 14) * 1024 + (int)__builtin_rint(__builtin_ldexp(size, 10 - exponent)));
}

// Lane 4g + t holds these, where each word of A and B packs two neighbours along k:
//   a[0] = A[g, 2t:]       a[1] = A[g + 8, 2t:]       b[0] = B[2t:, g]       c[0:2] = C[g, 2t:]
//   a[2] = A[g, 2t + 8:]   a[3] = A[g + 8, 2t + 8:]   b[1] = B[2t + 8:, g]   c[2:4] = C[g + 8, 2t:]
// PTX leaves the order and the rounding of the sum open. Here it is rounded once.
#define tr_mma(...) tr_mma_at<tr_half>(TR_HERE("the mma"), __VA_ARGS__)
#define tr_mma_bf16(...) tr_mma_at<tr_bfloat>(TR_HERE("the mma"), __VA_ARGS__)
template <double (*value)(unsigned, int)>
static inline void tr_mma_at(
    int site, const char* what, float* c, const unsigned* a, const unsigned* b) {
  tr_offer offer = {{a[0], a[1], a[2], a[3], b[0], b[1]}};
  const tr_offer* lanes = tr_state->wait(site, what, &offer);
  int g = threadIdx.x % TR_WARP / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    double sum = c[i];
    for (int k = 0, column = 2 * t + i % 2; k < 16; k++)
      sum += value(lanes[4 * g + k % 8 / 2].words[i / 2 + k / 8 * 2], k % 2) *
             value(lanes[4 * column + k % 8 / 2].words[4 + k / 8], k % 2);
    c[i] = sum;
  }
}

template <class V> static inline V* tr_aligned(const void* p) {
  if ((unsigned long long)p % alignof(V))
    tr_state->wait(TR_FAULTED, "made a misaligned vector access", nullptr);
  return (V*)p;
}

// One thread runs at a time, so a plain update is atomic. Integers wrap.
#define TR_ATOMIC_ADD(T, Sum) \
  static inline T atomicAdd(T* p, T x) { T old = *p; *p = (Sum)old + (Sum)x; return old; }
TR_ATOMIC_ADD(float, float)
TR_ATOMIC_ADD(int, unsigned)
TR_ATOMIC_ADD(unsigned, unsigned)

#define TR_MATH_1(name) extern "C" float name##f(float); extern "C" double name(double);
#define TR_MATH_2(name) \
  extern "C" float name##f(float, float); extern "C" double name(double, double);
TR_MATH_1(fabs) TR_MATH_1(sqrt) TR_MATH_1(exp) TR_MATH_1(expm1) TR_MATH_1(log) TR_MATH_1(log1p)
TR_MATH_1(tanh) TR_MATH_1(erf) TR_MATH_1(sin) TR_MATH_1(cos)
TR_MATH_1(tan) TR_MATH_1(asin) TR_MATH_1(acos) TR_MATH_1(atan)
TR_MATH_1(sinh) TR_MATH_1(cosh) TR_MATH_1(asinh) TR_MATH_1(acosh) TR_MATH_1(atanh)
TR_MATH_1(exp2) TR_MATH_1(log2) TR_MATH_1(log10) TR_MATH_1(cbrt) TR_MATH_1(erfc)
TR_MATH_1(floor) TR_MATH_1(ceil) TR_MATH_1(rint)
TR_MATH_2(pow) TR_MATH_2(fmod) TR_MATH_2(copysign) TR_MATH_2(atan2) TR_MATH_2(hypot)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
// CUDA's are within 2 ulp at any angle. glibc's are so only in long double.
#define sin(x) ((double)__builtin_sinl(x))
#define cos(x) ((double)__builtin_cosl(x))
#define tan(x) ((double)__builtin_tanl(x))

template <auto kernel> struct tr_call;
template <class... P, void (*kernel)(P...)> struct tr_call<kernel> {
  static_assert(((sizeof(P) == 8) && ...), "every parameter is a pointer or a 64-bit size");
  static constexpr unsigned parameters = sizeof...(P);
  tr_call(P... arguments) { kernel(arguments...); }
  // Braces, unlike parentheses, evaluate from left to right.
  static void run(const long long* words) { tr_call{(P)*words++...}; }
};

#define TR_EXPORT(name, most_threads)                                                    \
  extern "C" const tr_kernel tr_export_##name = {                                        \
      tr_call<name>::run, tr_call<name>::parameters, most_threads, &tr_state, tr_shared, \
      tr_shared_end};
