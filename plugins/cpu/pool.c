/* The thread pool of the cpu backend, and the loop that runs a program's launches on it.
 *
 * The calling thread always works, and waits only for workers that have joined a launch. So a
 * sleeping worker costs no latency, and a forked child, which has no workers, cannot hang.
 *
 * Whatever may take long polls now and then: a kernel, a run of launches, or a thread that waits.
 * A poll on the main thread lets the application handle its signals, and so perhaps stop the call. */

#include <errno.h>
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
#define HANDLER_NANOSECONDS 150000000 /* between two chances for the signal handlers */
#define WAIT_NANOSECONDS 20000000 /* between two polls of a thread that waits for the pool */
#define LAUNCHES_PER_POLL 8 /* of kernels that may each be too short to poll */
#define INTERRUPTED (-1) /* a signal handler has stopped the call. No errno is negative. */

/* What the threads of one call poll. A kernel finds it after its buffers, and knows only `poll`. */
struct watch {
  int (*poll)(void* watch); /* gives `stopped` */
  atomic_int stopped; /* 0, INTERRUPTED or an errno */
  int has_pool;
  long long deadline; /* when the handlers are due, or 0 before the first poll */
};

typedef void (*kernel)(void* const* buffers, const long long* sizes, long long first, long long end);

static struct {
  kernel function;
  void* const* buffers;
  const long long* sizes;
  struct watch* watch;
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
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER, vacant = PTHREAD_COND_INITIALIZER;
static int is_taken; /* whether a call has the pool. `owner` guards it. */
static atomic_llong handling_since; /* while that call is in a signal handler, and else 0 */
static unsigned forks;
static int (*run_handlers)(void); /* gives nonzero to stop the call. An exported program has none. */
static pthread_t main_thread;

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

static int on_main_thread(void) { return run_handlers && pthread_equal(pthread_self(), main_thread); }

static int poll_signals(void* argument) {
  struct watch* watch = argument;
  if (!on_main_thread() || atomic_load(&watch->stopped)) return atomic_load(&watch->stopped);
  long long time = now();
  if (watch->deadline && time < watch->deadline) return 0;
  if (watch->deadline) {
    unsigned forks_before = forks;
    if (watch->has_pool) atomic_store(&handling_since, time);
    if (run_handlers()) atomic_store(&watch->stopped, INTERRUPTED);
    /* If a handler has forked, the child lacks what the workers were computing. */
    else if (watch->has_pool && forks != forks_before) atomic_store(&watch->stopped, ECANCELED);
    if (watch->has_pool) atomic_store(&handling_since, 0);
  }
  watch->deadline = now() + HANDLER_NANOSECONDS;
  return atomic_load(&watch->stopped);
}

/* Returns 0 if the call has stopped, or if the pool's holder is in a signal handler: that handler
 * may have made this call, or be waiting for it. */
static int take_pool(struct watch* watch) {
  pthread_mutex_lock(&owner);
  while (is_taken) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += WAIT_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000, until.tv_nsec %= 1000000000;
    long long since = atomic_load(&handling_since);
    int gives_up = since && (on_main_thread() || now() - since > HANDLER_NANOSECONDS);
    if (!gives_up) pthread_cond_timedwait(&vacant, &owner, &until);
    if (!is_taken) break;
    pthread_mutex_unlock(&owner);
    if (gives_up || poll_signals(watch)) return 0;
    pthread_mutex_lock(&owner);
  }
  is_taken = watch->has_pool = 1;
  pthread_mutex_unlock(&owner);
  return 1;
}

static void release_pool(struct watch* watch) {
  pthread_mutex_lock(&owner);
  is_taken = watch->has_pool = 0;
  pthread_cond_signal(&vacant);
  pthread_mutex_unlock(&owner);
}

static void work(int self) {
  struct watch* watch = job.watch;
  for (int k = 0; k < job.threads; k++) {
    int victim = (self + k) % job.threads;
    long long end = ranges[victim].end, first;
    while ((first = atomic_fetch_add(&ranges[victim].next, job.grain)) < end) {
      job.function(job.buffers, job.sizes, first, first + job.grain < end ? first + job.grain : end);
      if (atomic_load(&watch->stopped)) return;
    }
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
  pthread_cond_init(&vacant, 0);
  workers = ticket = joined = sleepers = stopping = is_taken = handling_since = 0;
  main_thread = pthread_self();
  forks++;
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

/* The caller has taken the pool, and this releases it. */
static int spread(kernel function, void* const* buffers, const long long* sizes, long long groups,
                  int threads, struct watch* watch) {
  unsigned forks_before = forks;
  int error = workers < threads - 1 ? start_workers(threads - 1) : 0;
  if (!error) {
    job.function = function, job.buffers = buffers, job.sizes = sizes, job.threads = threads;
    job.watch = watch, job.grain = groups / (threads * 16) + 1;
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
    if (forks == forks_before) atomic_fetch_add(&ticket, 1);
    for (unsigned spins = 1; forks == forks_before && atomic_load(&joined); spins++) {
      relax(spins);
      if (spins % 256 == 0) poll_signals(watch);
    }
  }
  if (forks == forks_before) release_pool(watch);
  return error;
}

/* `buffers` ends with `watch`. Returns 0, INTERRUPTED, or the errno of a failure of the threads. */
static int launch_groups(kernel function, void* const* buffers, const long long* sizes,
                         long long groups, int threads, struct watch* watch) {
  int error = 0;
  if (groups > 1 && threads > 1 && take_pool(watch))
    error = spread(function, buffers, sizes, groups, groups < threads ? (int)groups : threads, watch);
  else if (!atomic_load(&watch->stopped))
    function(buffers, sizes, 0, groups);
  return error ? error : atomic_load(&watch->stopped);
}

/* `table` holds, for each launch: its function, its groups, how many slots and sizes it has, the
 * slots, and the sizes. A zero ends it. Returns what `launch_groups` does. */
POOL_API int treadle_run(const long long* table, void* const* memory, int threads) {
  struct watch watch = {.poll = poll_signals};
  for (unsigned launches = 1; table[0]; launches++) {
    kernel function = (kernel)table[0];
    long long groups = table[1], count = table[2];
    const long long *slots = table + 4, *sizes = slots + count;
    void* buffers[count + 1];
    for (long long k = 0; k < count; k++) buffers[k] = memory[slots[k]];
    buffers[count] = &watch;
    int error = launch_groups(function, buffers, sizes, groups, threads, &watch);
    if (!error && launches % LAUNCHES_PER_POLL == 0) error = poll_signals(&watch);
    if (error) return error;
    table = sizes + table[3];
  }
  return 0;
}

/* Join the workers. A launch that needs them later starts new ones. */
POOL_API void treadle_stop(void) {
  pthread_mutex_lock(&owner);
  while (is_taken) pthread_cond_wait(&vacant, &owner);
  atomic_store(&stopping, 1);
  atomic_fetch_add(&ticket, 2);
  pthread_mutex_lock(&gate);
  pthread_cond_broadcast(&wake);
  pthread_mutex_unlock(&gate);
  while (workers) pthread_join(handles[--workers], 0);
  atomic_store(&stopping, 0);
  pthread_cond_signal(&vacant);
  pthread_mutex_unlock(&owner);
}
