/* Carry out a plan step by step, as loops and host calls need. It follows pool.c in one module.
 *
 * The plan is bytecode over registers, which hold sizes and what is computed from them. Whatever C
 * cannot do by itself, such as finding memory or calling Python, is an event: treadle_resume returns
 * the event's number, and its caller deals with it and then resumes. _bytecode.py writes the code. */

enum instruction {
  OP_END,
  OP_LAUNCH,      /* kernel, groups, how many slots, how many sizes, the slots, the sizes */
  OP_ALLOCATE,    /* slot, bytes, the event if the slot is too small */
  OP_SWAP,        /* slot, slot */
  OP_READ,        /* register, slot */
  OP_REQUIRE,     /* register, the event if it is negative */
  OP_EVENT,       /* event */
  OP_COPY,        /* to, from */
  OP_ADD,         /* to, left, right; and so for the next four */
  OP_MULTIPLY,
  OP_DIVIDE,
  OP_REMAINDER,
  OP_LESSER,
  OP_JUMP,        /* target */
  OP_UNLESS_FLAG, /* slot, the target if its bool is false */
  OP_UNLESS_LESS, /* left, right, the target if left >= right */
  OP_NEXT_TRIP    /* counter, target */
};

/* Events count up from 1. */
enum { FINISHED = 0, STOPPED = -1, KERNEL_FAILED = -2, OVERFLOWED = -3 };

struct block {
  void* memory;
  long long capacity;
  long long owner; /* the caller's note of whose memory it is, which moves with it in a swap */
};

struct machine {
  const long long* code;
  const kernel* kernels;
  long long* registers;
  struct block* slots;
  const long long* word;
  long long threads;
  long long next;  /* where the code goes on */
  long long error; /* why it has STOPPED: INTERRUPTED, or an errno */
};

static int start_kernel(const struct machine* machine, const long long* at, struct watch* watch) {
  long long groups = machine->registers[at[2]], count = at[3], extents = at[4];
  if (groups <= 0) return atomic_load(&watch->stopped);
  void* buffers[count + 1];
  long long sizes[extents + 1];
  for (long long k = 0; k < count; k++) buffers[k] = machine->slots[at[5 + k]].memory;
  for (long long k = 0; k < extents; k++) sizes[k] = machine->registers[at[5 + count + k]];
  buffers[count] = watch;
  kernel function = machine->kernels[at[1]];
  return launch_groups(function, buffers, sizes, groups, (int)machine->threads, watch);
}

/* Python's division, which rounds down. A zero divisor gives zero. Returns whether it overflowed. */
static int divide(long long a, long long b, long long* quotient, long long* remainder) {
  *quotient = *remainder = 0;
  if (b == 0 || b == -1) return __builtin_mul_overflow(a, b, quotient);
  int adjusts = a % b != 0 && (a < 0) != (b < 0);
  *quotient = a / b - adjusts, *remainder = a % b + (adjusts ? b : 0);
  return 0;
}

POOL_API int treadle_resume(struct machine* machine) {
  const long long *code = machine->code, *at = code + machine->next;
  long long *r = machine->registers, unused;
  struct block* slots = machine->slots;
  struct watch watch = {.poll = poll_signals};
  unsigned work_done = 0; /* launches and trips */
  int status = 0;
  while (!status) {
    switch (at[0]) {
      case OP_LAUNCH:
        if (++work_done % LAUNCHES_PER_POLL == 0) poll_signals(&watch);
        if ((machine->error = start_kernel(machine, at, &watch))) status = STOPPED;
        else if (*machine->word) status = KERNEL_FAILED;
        at += 5 + at[3] + at[4];
        break;
      case OP_ALLOCATE:
        if (r[at[2]] > slots[at[1]].capacity) status = (int)at[3];
        at += 4;
        break;
      case OP_SWAP: {
        struct block first = slots[at[1]];
        slots[at[1]] = slots[at[2]], slots[at[2]] = first;
        at += 3;
        break;
      }
      case OP_READ:
        r[at[1]] = *(const long long*)slots[at[2]].memory;
        at += 3;
        break;
      case OP_REQUIRE:
        if (r[at[1]] < 0) status = (int)at[2];
        at += 3;
        break;
      case OP_EVENT:
        status = (int)at[1];
        at += 2;
        break;
      case OP_COPY:
        r[at[1]] = r[at[2]];
        at += 3;
        break;
      case OP_ADD:
        if (__builtin_add_overflow(r[at[2]], r[at[3]], &r[at[1]])) status = OVERFLOWED;
        at += 4;
        break;
      case OP_MULTIPLY:
        if (__builtin_mul_overflow(r[at[2]], r[at[3]], &r[at[1]])) status = OVERFLOWED;
        at += 4;
        break;
      case OP_DIVIDE:
        if (divide(r[at[2]], r[at[3]], &r[at[1]], &unused)) status = OVERFLOWED;
        at += 4;
        break;
      case OP_REMAINDER:
        divide(r[at[2]], r[at[3]], &unused, &r[at[1]]);
        at += 4;
        break;
      case OP_LESSER:
        r[at[1]] = r[at[2]] < r[at[3]] ? r[at[2]] : r[at[3]];
        at += 4;
        break;
      case OP_JUMP:
        at = code + at[1];
        break;
      case OP_UNLESS_FLAG:
        at = *(const unsigned char*)slots[at[1]].memory ? at + 3 : code + at[2];
        break;
      case OP_UNLESS_LESS:
        at = r[at[1]] < r[at[2]] ? at + 4 : code + at[3];
        break;
      case OP_NEXT_TRIP:
        if (++work_done % LAUNCHES_PER_POLL == 0) poll_signals(&watch);
        if ((machine->error = atomic_load(&watch.stopped))) status = STOPPED;
        r[at[1]]++;
        at = code + at[2];
        break;
      default:
        return FINISHED;
    }
  }
  machine->next = at - code;
  return status;
}
