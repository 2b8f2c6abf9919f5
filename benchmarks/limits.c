/* The best that this processor's threads can do: multiply-adds alone, and moving bytes alone. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

/* CHAINS is enough independent sums to hide the latency, and few enough to stay in registers. */
#if defined(__AVX512F__)
#define BYTES 64
#define CHAINS 24
#define STORE_PAST_CACHES(to, value) _mm512_stream_ps((float*)(to), value)
#elif defined(__AVX__)
#define BYTES 32
#define CHAINS 12
#define STORE_PAST_CACHES(to, value) _mm256_stream_ps((float*)(to), value)
#elif defined(__x86_64__)
#define BYTES 16
#define CHAINS 12
#define STORE_PAST_CACHES(to, value) _mm_stream_ps((float*)(to), value)
#else
#define BYTES 16
#define CHAINS 24
#define STORE_PAST_CACHES(to, value) (*(to) = (value))
#endif
#define STEPS 200000 /* about a millisecond */
#define BLOCK (512 / BYTES) /* vectors that a stream moves before the next has its turn */

typedef float vector __attribute__((vector_size(BYTES)));

static struct {
  void (*part)(long long self);
  const vector* source;
  vector* target;
  long long reads, writes; /* blocks, for each stream of each thread */
  int streams, past_caches, threads, repeats;
  double best;
} job;
static atomic_int arrived;
static volatile float one = 1, sink;

static void keep(vector value) {
  float total = 0;
  for (int lane = 0; lane < BYTES / 4; lane++) total += value[lane];
  sink = total;
}

static void multiply_add(long long self) {
  vector sums[CHAINS], half = (vector){0} + one / 2;
#pragma GCC unroll 24
  for (int k = 0; k < CHAINS; k++) sums[k] = half + (float)(k + self);
  for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 24
    for (int k = 0; k < CHAINS; k++) sums[k] = sums[k] * half + half;
  }
#pragma GCC unroll 24
  for (int k = 1; k < CHAINS; k++) sums[0] += sums[k];
  keep(sums[0]);
}

/* Reads and writes are spread evenly among each other, as a kernel's are. */
static void move(long long self) {
  const long long reads = job.reads, writes = job.writes, steps = reads > writes ? reads : writes;
  const int streams = job.streams, past_caches = job.past_caches;
  const vector* source = job.source + self * streams * reads * BLOCK;
  vector *target = job.target + self * streams * writes * BLOCK, sums[4] = {{0}};
  const vector value = (vector){0} + one;
  for (long long step = 0, to_read = 0, to_write = 0; step < steps; step++) {
    if ((to_read += reads) >= steps) {
      for (int s = 0; s < streams; s++) {
#pragma GCC unroll 32
        for (int k = 0; k < BLOCK; k++) sums[k % 4] += source[s * reads * BLOCK + k];
      }
      to_read -= steps, source += BLOCK;
    }
    if ((to_write += writes) >= steps) {
      for (int s = 0; s < streams; s++) {
        vector* to = target + s * writes * BLOCK;
        if (past_caches)
          for (int k = 0; k < BLOCK; k++) STORE_PAST_CACHES(to + k, value);
        else
          for (int k = 0; k < BLOCK; k++) to[k] = value;
      }
      to_write -= steps, target += BLOCK;
    }
  }
  keep(sums[0] + sums[1] + sums[2] + sums[3]);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static void meet(int* meetings) {
  int everyone = ++*meetings * job.threads;
  atomic_fetch_add(&arrived, 1);
  while (atomic_load(&arrived) < everyone) sched_yield();
}

static void* work(void* argument) {
  long long self = (long long)argument;
  for (int repeat = 0, meetings = 0; repeat < job.repeats; repeat++) {
    double start = now(); /* before the meeting, so that no thread has a head start */
    meet(&meetings);
    job.part(self);
    meet(&meetings);
    double spent = now() - start;
    if (!self && (!repeat || spent < job.best)) job.best = spent;
  }
  return 0;
}

/* The least seconds that all threads took for their parts, or zero if one did not start. */
static double fastest(void (*part)(long long), int threads, int repeats) {
  pthread_t handles[threads];
  job.part = part, job.threads = threads, job.repeats = repeats, arrived = 0;
  for (long long k = 1; k < threads; k++)
    if (pthread_create(&handles[k], 0, work, (void*)k)) return 0;
  work(0);
  for (int k = 1; k < threads; k++) pthread_join(handles[k], 0);
  return job.best;
}

double flops_per_second(int threads, int repeats) {
  double seconds = fastest(multiply_add, threads, repeats);
  return seconds ? 2.0 * STEPS * CHAINS * (BYTES / 4) * threads / seconds : 0;
}

/* It moves whole blocks, and so up to a block less for each stream than it is asked to. */
double seconds_to_move(int threads, int repeats, const void* source, long long read, void* target,
                       long long written, int streams, int past_caches) {
  long long unit = (long long)threads * streams * BLOCK * BYTES;
  job.source = source, job.reads = read / unit, job.target = target, job.writes = written / unit;
  job.streams = streams, job.past_caches = past_caches;
  return fastest(move, threads, repeats);
}
