/* The thread pool of the cpu backend, and the loop that runs a program's launches on it.
 *
 * The calling thread always works, and waits only for workers that have joined a launch. So a
 * sleeping worker costs no latency, and a forked child, which has no workers, cannot hang. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#ifndef POOL_API
#define POOL_API /* an exported program keeps its pool to itself */
#endif
#define MAX_THREADS 1024
#define SPIN_NANOSECONDS 300000 /* bridges the Python between two calls, and little more */

typedef void (*kernel)(void* const* buffers, const long long* sizes, long long first, long long end);

static struct {
  kernel function;
  void* const* buffers;
  const long long* sizes;
  long long grain;
  int threads;
} job;

/* Each thread starts on a range of its own, the same part of the data in every launch. */
static struct {
  _Alignas(128) atomic_llong next;
  long long end;
} ranges[MAX_THREADS];

static _Alignas(128) atomic_ullong ticket; /* odd while `job` may be joined */
static _Alignas(128) atomic_int joined;
static atomic_int sleepers, stopping;
static int workers;
static pthread_t handles[MAX_THREADS];
static pthread_mutex_t owner = PTHREAD_MUTEX_INITIALIZER, gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static void relax(unsigned spins) {
  if (spins % 256 == 0) sched_yield(); /* the thread that is awaited may need this core */
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static long long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void work(int self) {
  for (int k = 0; k < job.threads; k++) {
    int victim = (self + k) % job.threads;
    long long end = ranges[victim].end, first;
    while ((first = atomic_fetch_add(&ranges[victim].next, job.grain)) < end)
      job.function(job.buffers, job.sizes, first, first + job.grain < end ? first + job.grain : end);
  }
}

static void* worker(void* argument) {
  int self = (int)(long)argument;
  for (unsigned long long seen = 0;;) {
    long long deadline = now() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; atomic_load(&ticket) == seen; spins++) {
      relax(spins);
      if (spins % 64 == 0 && now() > deadline) {
        pthread_mutex_lock(&gate);
        atomic_fetch_add(&sleepers, 1);
        while (atomic_load(&ticket) == seen) pthread_cond_wait(&wake, &gate);
        atomic_fetch_sub(&sleepers, 1);
        pthread_mutex_unlock(&gate);
      }
    }
    seen = atomic_load(&ticket);
    if (atomic_load(&stopping)) return 0;
    if (seen % 2) {
      atomic_fetch_add(&joined, 1);
      if (atomic_load(&ticket) == seen && self < job.threads) work(self);
      atomic_fetch_sub(&joined, 1);
    }
  }
}

static void forget_workers(void) {
  pthread_mutex_init(&owner, 0);
  pthread_mutex_init(&gate, 0);
  pthread_cond_init(&wake, 0);
  workers = ticket = joined = sleepers = stopping = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }

static int start_workers(int wanted) {
  pthread_attr_t attributes;
  sigset_t all, old;
  int error = 0;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 8 << 20);
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old); /* signals belong to the program's own threads */
  for (; workers < wanted && !error; workers += !error)
    error = pthread_create(&handles[workers], &attributes, worker, (void*)(long)(workers + 1));
  pthread_sigmask(SIG_SETMASK, &old, 0);
  pthread_attr_destroy(&attributes);
  return error;
}

static int spread(kernel function, void* const* buffers, const long long* sizes, long long groups,
                  int threads) {
  pthread_mutex_lock(&owner);
  int error = workers < threads - 1 ? start_workers(threads - 1) : 0;
  if (!error) {
    job.function = function, job.buffers = buffers, job.sizes = sizes, job.threads = threads;
    job.grain = groups / (threads * 16) + 1;
    for (int k = 0; k < threads; k++) {
      atomic_store(&ranges[k].next, groups * k / threads);
      ranges[k].end = groups * (k + 1) / threads;
    }
    atomic_fetch_add(&ticket, 1);
    if (atomic_load(&sleepers)) {
      pthread_mutex_lock(&gate);
      pthread_cond_broadcast(&wake);
      pthread_mutex_unlock(&gate);
    }
    work(0);
    atomic_fetch_add(&ticket, 1);
    for (unsigned spins = 1; atomic_load(&joined); spins++) relax(spins);
  }
  pthread_mutex_unlock(&owner);
  return error;
}

/* Returns 0, or the errno of a thread that did not start. */
static int launch_groups(kernel function, void* const* buffers, const long long* sizes,
                         long long groups, int threads) {
  if (groups > 1 && threads > 1)
    return spread(function, buffers, sizes, groups, groups < threads ? (int)groups : threads);
  function(buffers, sizes, 0, groups);
  return 0;
}

/* `table` holds, for each launch: its function, its groups, how many slots and sizes it has, the
 * slots, and the sizes. A zero ends it. Returns 0, or the errno of a thread that did not start. */
POOL_API int treadle_run(const long long* table, void* const* memory, int threads) {
  while (table[0]) {
    kernel function = (kernel)table[0];
    long long groups = table[1], count = table[2];
    const long long *slots = table + 4, *sizes = slots + count;
    void* buffers[count + 1];
    for (long long k = 0; k < count; k++) buffers[k] = memory[slots[k]];
    int error = launch_groups(function, buffers, sizes, groups, threads);
    if (error) return error;
    table = sizes + table[3];
  }
  return 0;
}

/* Join the workers. A launch that needs them later starts new ones. */
POOL_API void treadle_stop(void) {
  pthread_mutex_lock(&owner);
  atomic_store(&stopping, 1);
  atomic_fetch_add(&ticket, 2);
  pthread_mutex_lock(&gate);
  pthread_cond_broadcast(&wake);
  pthread_mutex_unlock(&gate);
  while (workers) pthread_join(handles[--workers], 0);
  atomic_store(&stopping, 0);
  pthread_mutex_unlock(&owner);
}
