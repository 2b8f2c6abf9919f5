// What an emulated module (builtins.h) and the machine that runs it (machine.c) agree on.

enum { TR_WARP = 32, TR_EXITED = -1, TR_FAULTED = -2 };

struct tr_dim3 { unsigned x, y, z; };

// What one lane shows to the rest of its warp. The six words are the operands of an mma.
struct tr_offer { unsigned words[6]; };

struct tr_machine {
  tr_dim3 thread, block, threads, blocks;
  // Suspend this thread at `site`, a number for one place in the source, which `what` describes.
  // With an offer it waits for its warp, and gets the offers of all lanes. With none it waits
  // for its block. A negative site never resumes.
  const tr_offer* (*wait)(int site, const char* what, const tr_offer* offer);
};

struct tr_kernel {
  void (*run)(const long long* arguments);
  unsigned parameters, most_threads;
  const tr_machine** machine;
  char *shared, *shared_end;
};

