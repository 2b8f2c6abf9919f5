// Run the threads of a grid as fibers. It is built as C++, after machine.h.
//
// Each warp runs ahead to its next block barrier before another starts, and each lane to its next
// shuffle. Warps that kept in step would hide a missing barrier. The caller holds a lock.

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_THREADS = 1024, STACK = 1 << 20, GUARD = 1 << 16, POISON = 0xff };

// Push the registers that a callee must keep, store the stack pointer, and pop those of `next`.
// swapcontext would make a system call each time.
extern "C" __attribute__((visibility("hidden"))) void transfer(void** saved, void* next)
    __asm__("tr_transfer");

#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };  // the last word aligns the stack as a call would
__asm__(
    ".text\n.p2align 4\ntr_transfer:\n"
    "push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
    "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
    "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n"
    "ret\n");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
#define EACH_PAIR(op)                                                                      \
  op " x19, x20, [sp, #0]\n" op " x21, x22, [sp, #16]\n" op " x23, x24, [sp, #32]\n"       \
  op " x25, x26, [sp, #48]\n" op " x27, x28, [sp, #64]\n" op " x29, x30, [sp, #80]\n"      \
  op " d8, d9, [sp, #96]\n" op " d10, d11, [sp, #112]\n" op " d12, d13, [sp, #128]\n"      \
  op " d14, d15, [sp, #144]\n"
__asm__(
    ".text\n.p2align 4\ntr_transfer:\n"
    "sub sp, sp, #160\n" EACH_PAIR("stp")
    "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"
    EACH_PAIR("ldp") "add sp, sp, #160\n"
    "ret\n");
#else
#error "cuda-emu needs an x86-64 or arm64 processor"
#endif

struct Fiber {
  char* stack;
  void* saved;
  int site;
  const char* what;
  bool waits_for_warp;
};

static Fiber fibers[MOST_THREADS];
static void* scheduler;
static tr_machine machine;
static const tr_kernel* kernel;
static const long long* arguments;
static bool reversed;
// A lane makes its next offer before later lanes have read the last, so two tables alternate.
static tr_offer offers[2][TR_WARP];
static int filling;

__attribute__((format(printf, 1, 2))) static const char* report(const char* format, ...) {
  static char message[256];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return message;
}

static const tr_offer* suspend(int site, const char* what, const tr_offer* offer) {
  Fiber* fiber = &fibers[machine.thread.x];
  tr_offer* table = offers[filling];
  fiber->site = site, fiber->what = what, fiber->waits_for_warp = offer;
  if (offer) table[machine.thread.x % TR_WARP] = *offer;
  transfer(&fiber->saved, scheduler);
  return table;
}

static void run_thread() {
  kernel->run(arguments);
  suspend(TR_EXITED, "the end of the kernel", nullptr);
}

static bool map_stacks(unsigned threads) {
  for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++) {
    if (fiber->stack) continue;
    void* stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD, PROT_NONE)) return false;
    fiber->stack = (char*)stack;
  }
  return true;
}

static void restart(unsigned thread) {
  // Stacks that all began at one offset in a page would compete for a few cache lines.
  void** frame = (void**)(fibers[thread].stack + STACK - thread % 128 * 320) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof *frame);
  frame[RETURN_WORD] = (void*)run_thread;
  fibers[thread].saved = frame;
}

static unsigned in_order(unsigned k, unsigned count) { return reversed ? count - 1 - k : k; }

// A message, unless the threads from `first` to `end` all wait where `leader` does.
static const char* divergence(const char* kind, unsigned leader, unsigned first, unsigned end) {
  for (unsigned t = first; t < end; t++)
    if (fibers[t].site != fibers[leader].site)
      return report("divergent %s in block %u: thread %u reached %s, but thread %u reached %s",
                    kind, machine.block.x, leader, fibers[leader].what, t, fibers[t].what);
  return nullptr;
}

// Run until every lane is at a block barrier or has exited.
static const char* run_warp(unsigned first, unsigned lanes) {
  for (;; filling ^= 1) {
    int waiting = -1;
    for (unsigned k = 0; k < lanes; k++) {
      unsigned t = machine.thread.x = first + in_order(k, lanes);
      transfer(&scheduler, fibers[t].saved);
      if (fibers[t].site == TR_FAULTED)
        return report("thread %u of block %u %s", t, machine.block.x, fibers[t].what);
      if (fibers[t].waits_for_warp) waiting = t;
    }
    if (waiting < 0) return nullptr;
    if (const char* problem = divergence("warp", waiting, first, first + lanes)) return problem;
    if (lanes < TR_WARP)
      return report("%s needs a whole warp, but the last has %u threads", fibers[waiting].what,
                    lanes);
  }
}

static const char* run_block(unsigned threads) {
  memset(kernel->shared, POISON, kernel->shared_end - kernel->shared);
  for (unsigned t = 0; t < threads; t++) restart(t);
  unsigned warps = (threads + TR_WARP - 1) / TR_WARP;
  do {
    for (unsigned k = 0; k < warps; k++) {
      unsigned first = in_order(k, warps) * TR_WARP, rest = threads - first;
      if (const char* problem = run_warp(first, rest < TR_WARP ? rest : TR_WARP)) return problem;
    }
    if (const char* problem = divergence("barrier", 0, 0, threads)) return problem;
  } while (fibers[0].site != TR_EXITED);
  return nullptr;
}

// Null, or why the launch stopped. Fibers own nothing, so those of a stopped launch are dropped.
extern "C" const char* treadle_launch(const tr_kernel* chosen, const long long* words,
                                      unsigned count, unsigned blocks, unsigned threads,
                                      unsigned reverse) {
  unsigned most = chosen->most_threads < MOST_THREADS ? chosen->most_threads : MOST_THREADS;
  if (count != chosen->parameters)
    return report("it takes %u arguments, not %u", chosen->parameters, count);
  if (threads < 1 || threads > most)
    return report("its blocks may have from 1 to %u threads, not %u", most, threads);
  if (!map_stacks(threads)) return report("there is no memory for %u stacks", threads);
  kernel = chosen, arguments = words, reversed = reverse;
  machine = {{}, {}, {threads, 1, 1}, {blocks, 1, 1}, suspend};
  *kernel->machine = &machine;
  for (unsigned k = 0; k < blocks; k++) {
    machine.block.x = in_order(k, blocks);
    if (const char* problem = run_block(threads)) return problem;
  }
  return nullptr;
}
