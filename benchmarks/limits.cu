// The best that a GPU can do: float32 multiply-adds alone, and moving bytes alone.

#define CHAINS 16

// Each step is one multiply-add of every chain.
extern "C" __global__ void multiply_add(float* sink, float half, int steps) {
  float sums[CHAINS], total = 0;
#pragma unroll
  for (int k = 0; k < CHAINS; k++) sums[k] = k + threadIdx.x;
#pragma unroll 16
  for (int step = 0; step < steps; step++) {
#pragma unroll
    for (int k = 0; k < CHAINS; k++) sums[k] = fmaf(sums[k], half, half);
  }
#pragma unroll
  for (int k = 0; k < CHAINS; k++) total += sums[k];
  if (total < 0) *sink = total;  // never, but the compiler cannot know
}

extern "C" __global__ void move(float* sink, const float4* source, long long reads, float4* target,
                                long long writes) {
  long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  float4 value = place < reads ? source[place] : make_float4(1, 1, 1, 1);
  if (place < writes)
    target[place] = value;
  else if (value.x + value.y + value.z + value.w < 0)
    *sink = value.x;
}
