/* The functions of the header, over tables that describe the plan.
 *
 * A table holds no extent itself, only its place among the values that `evaluate` works out. */

enum role { OTHER, STORED, PREPARED, SCRATCH };

struct slot {
  enum role role;
  int bytes;
  int last; /* the launch of `prepare` after which it is freed, or -1 if `run` reads it */
};

struct launch {
  kernel function;
  int groups, slots, sizes;
  const int* operands; /* the slots, then the sizes */
};

struct port {
  const char *name, *dtype;
  int itemsize, slot, bytes, rank, shape[PREFIX_MAX_RANK];
};

struct requirement {
  int value; /* which must be zero or more */
  const char* text;
};

struct failure {
  long long code; /* what a failed check writes to the error word */
  const char* text;
};

static long long plus(int* overflow, long long a, long long b) {
  *overflow |= __builtin_add_overflow(a, b, &a);
  return a;
}

static long long times(int* overflow, long long a, long long b) {
  *overflow |= __builtin_mul_overflow(a, b, &a);
  return a;
}

static long long lesser(int* overflow, long long a, long long b) { return a < b ? a : b; }

static long long floored(int* overflow, long long a, long long b) {
  if (b == 0 || b == -1) return times(overflow, a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static long long modulo(int* overflow, long long a, long long b) {
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

/* TABLES */

/* The memory of one call. The error word comes after the slots. */
struct arena {
  struct arena* next;
  void* memory[SLOTS + 1];
  long long capacity[SLOTS + 1];
};

struct prefix_model {
  void* memory[SLOTS + 1];
  int threads;
  pthread_mutex_t lock;
  struct arena* idle;
};

static _Thread_local char message[1024];

__attribute__((format(printf, 2, 3))) static prefix_status fail(prefix_status status,
                                                                const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char* prefix_error(void) { return message; }

static prefix_status allocate(void** memory, long long bytes) {
  void* block;
  if (posix_memalign(&block, 64, bytes ? (size_t)bytes : 1))
    return fail(PREFIX_ERROR_MEMORY, "cannot allocate %lld bytes", bytes);
  *memory = block;
  return PREFIX_SUCCESS;
}

static prefix_status resolve(const int64_t* sizes, long long* values) {
  if (PREFIX_SIZE_COUNT && !sizes)
    return fail(PREFIX_ERROR_ARGUMENT, "sizes is null, but the program has %d", PREFIX_SIZE_COUNT);
  if (evaluate(sizes, values)) return fail(PREFIX_ERROR_SIZES, "the sizes are too large");
  for (const struct requirement* each = requirements; each->text; each++)
    if (values[each->value] < 0)
      return fail(PREFIX_ERROR_SIZES, "the program needs sizes with %s", each->text);
  return PREFIX_SUCCESS;
}

static prefix_status describe(const struct port* first, int count, int position,
                              const int64_t* sizes, prefix_tensor* tensor) {
  long long values[VALUES];
  if (!tensor) return fail(PREFIX_ERROR_ARGUMENT, "tensor is null");
  if (position < 0 || position >= count)
    return fail(PREFIX_ERROR_ARGUMENT, "there is no position %d among %d", position, count);
  prefix_status status = resolve(sizes, values);
  if (status) return status;
  const struct port* port = first + position;
  *tensor = (prefix_tensor){port->name, port->dtype, (size_t)port->itemsize,
                            (size_t)values[port->bytes], port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor->shape[axis] = values[port->shape[axis]];
  return PREFIX_SUCCESS;
}

prefix_status prefix_input(int position, const int64_t* sizes, prefix_tensor* tensor) {
  return describe(ports, PREFIX_INPUT_COUNT, position, sizes, tensor);
}

prefix_status prefix_output(int position, const int64_t* sizes, prefix_tensor* tensor) {
  return describe(ports + PREFIX_INPUT_COUNT, PREFIX_OUTPUT_COUNT, position, sizes, tensor);
}

static prefix_status start(const struct launch* launch, const long long* values, void** memory,
                           int threads) {
  long long word = 0, table[OPERANDS + 5] = {(long long)launch->function, values[launch->groups],
                                             launch->slots, launch->sizes};
  if (!table[1]) return PREFIX_SUCCESS;
  for (int k = 0; k < launch->slots + launch->sizes; k++)
    table[4 + k] = k < launch->slots ? launch->operands[k] : values[launch->operands[k]];
  memory[SLOTS] = &word;
  int error = treadle_run(table, memory, threads);
  memory[SLOTS] = 0;
  if (error)
    return fail(PREFIX_ERROR_THREADS, "cannot start %d threads: %s", threads, strerror(error));
  for (const struct failure* each = failures; word && each->text; each++)
    if (word == each->code) return fail(PREFIX_ERROR_CHECK, "%s", each->text);
  if (word)
    return fail(PREFIX_ERROR_INDEX, "an index is out of range for an axis of length %lld", word - 1);
  return PREFIX_SUCCESS;
}

/* The CRC-32 of zlib, eight bytes at a time, over all that is stored. */
static uint32_t checksum(void* const* memory, const long long* values) {
  uint32_t table[8][256], crc = ~0u;
  for (int k = 0; k < 8; k++)
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t entry = k ? table[k - 1][byte] : byte;
      for (int bit = 0; bit < 8; bit++) entry = entry >> 1 ^ (entry & 1 ? 0xedb88320u : 0);
      table[k][byte] = entry;
    }
  for (int slot = 0; slot < SLOTS; slot++) {
    const unsigned char* data = memory[slot];
    long long left = slots[slot].role == STORED ? values[slots[slot].bytes] : 0;
    for (uint64_t word; left >= 8; left -= 8, data += 8) {
      memcpy(&word, data, 8);
      word ^= crc, crc = 0;
#pragma GCC unroll 8
      for (int k = 0; k < 8; k++) crc ^= table[7 - k][word >> 8 * k & 255];
    }
    while (left--) crc = crc >> 8 ^ table[0][(crc ^ *data++) & 255];
  }
  return ~crc;
}

static prefix_status refuse(FILE* file, const char* path, const char* problem) {
  if (ferror(file)) return fail(PREFIX_ERROR_FILE, "cannot read %s: %s", path, strerror(errno));
  return fail(PREFIX_ERROR_WEIGHTS, "%s %s", path, problem);
}

static prefix_status read_weights(FILE* file, const char* path, const long long* values,
                                  void** memory) {
  struct {
    char magic[8];
    uint64_t version;
    char identity[32];
  } head;
  size_t length = fread(&head, 1, sizeof head, file);
  if (memcmp(head.magic, MAGIC, length < 8 ? length : 8))
    return refuse(file, path, "is not a Treadle weights file");
  if (length < sizeof head) return refuse(file, path, "is truncated");
  if (head.version != VERSION) return refuse(file, path, "has another version of the format");
  if (memcmp(head.identity, IDENTITY, sizeof head.identity))
    return refuse(file, path, "belongs to another export than this build of prefix.c");
  for (int slot = 0; slot < SLOTS; slot++) {
    if (slots[slot].role != STORED) continue;
    long long bytes = values[slots[slot].bytes];
    prefix_status status = allocate(&memory[slot], bytes);
    if (status) return status;
    if (fread(memory[slot], 1, (size_t)bytes, file) < (size_t)bytes)
      return refuse(file, path, "is truncated");
  }
  if (fgetc(file) != EOF) return refuse(file, path, "is damaged: it is too long");
  if (checksum(memory, values) != CHECKSUM)
    return refuse(file, path, "is damaged: its checksum is wrong");
  return PREFIX_SUCCESS;
}

/* Whatever is only a step on the way is freed after its last use. */
static prefix_status prepare(prefix_model* model, const long long* values) {
  prefix_status status = PREFIX_SUCCESS;
  for (int time = 0; !status && preparing[time].function; time++) {
    const struct launch* launch = preparing + time;
    for (int k = 0; k < launch->slots && !status; k++) {
      int slot = launch->operands[k];
      if (slot < SLOTS && !model->memory[slot])
        status = allocate(&model->memory[slot], values[slots[slot].bytes]);
    }
    if (!status) status = start(launch, values, model->memory, model->threads);
    for (int k = 0; k < launch->slots; k++) {
      int slot = launch->operands[k];
      if (slot < SLOTS && slots[slot].last == time)
        free(model->memory[slot]), model->memory[slot] = 0;
    }
  }
  /* An empty array has no launch to fill it. */
  for (int slot = 0; slot < SLOTS && !status; slot++)
    if (slots[slot].role == PREPARED && slots[slot].last < 0 && !model->memory[slot])
      status = allocate(&model->memory[slot], values[slots[slot].bytes]);
  return status;
}

static int cores(void) {
  long count = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef CPU_COUNT
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) count = CPU_COUNT(&allowed);
#endif
  return count < 1 ? 1 : count > MAX_THREADS ? MAX_THREADS : (int)count;
}

prefix_status prefix_create(const char* weights_path, int threads, prefix_model** model) {
  const int64_t zeros[PREFIX_SIZE_COUNT + 1] = {0}; /* no size decides anything in `prepare` */
  long long values[VALUES];
  if (model) *model = 0;
  if (!model || !weights_path) return fail(PREFIX_ERROR_ARGUMENT, "weights_path or model is null");
  if (threads < 0 || threads > MAX_THREADS)
    return fail(PREFIX_ERROR_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
  prefix_model* made = calloc(1, sizeof *made);
  if (!made) return fail(PREFIX_ERROR_MEMORY, "cannot allocate a model");
  made->threads = threads ? threads : cores();
  pthread_mutex_init(&made->lock, 0);
  evaluate(zeros, values);
  FILE* file = fopen(weights_path, "rb");
  prefix_status status =
      file ? read_weights(file, weights_path, values, made->memory)
           : fail(PREFIX_ERROR_FILE, "cannot read %s: %s", weights_path, strerror(errno));
  if (file) fclose(file);
  if (!status) status = prepare(made, values);
  if (status) prefix_destroy(made);
  else *model = made;
  return status;
}

/* Kernels take it that what they write overlaps nothing else. */
static prefix_status check_arrays(void* const* arrays, const long long* values) {
  for (int k = 0; k < PREFIX_INPUT_COUNT + PREFIX_OUTPUT_COUNT; k++) {
    const char *kind = k < PREFIX_INPUT_COUNT ? "input" : "output", *name = ports[k].name;
    uintptr_t address = (uintptr_t)arrays[k], bytes = (uintptr_t)values[ports[k].bytes];
    if (!bytes) continue;
    if (!address) return fail(PREFIX_ERROR_ARGUMENT, "%s '%s' is null", kind, name);
    if (address % (uintptr_t)ports[k].itemsize)
      return fail(PREFIX_ERROR_ARGUMENT, "%s '%s' is not aligned for its type", kind, name);
    for (int j = 0; k >= PREFIX_INPUT_COUNT && j < k; j++) {
      uintptr_t other = (uintptr_t)arrays[j], length = (uintptr_t)values[ports[j].bytes];
      if (length && address < other + length && other < address + bytes)
        return fail(PREFIX_ERROR_ARGUMENT, "output '%s' overlaps '%s'", name, ports[j].name);
    }
  }
  return PREFIX_SUCCESS;
}

static prefix_status furnish(struct arena* arena, void* const* shared, const long long* values) {
  for (int slot = 0; slot < SLOTS; slot++) {
    long long bytes = values[slots[slot].bytes];
    if (slots[slot].role != SCRATCH) {
      arena->memory[slot] = shared[slot];
    } else if (!arena->memory[slot] || arena->capacity[slot] < bytes) {
      free(arena->memory[slot]);
      arena->memory[slot] = 0, arena->capacity[slot] = bytes;
      prefix_status status = allocate(&arena->memory[slot], bytes);
      if (status) return status;
    }
  }
  return PREFIX_SUCCESS;
}

prefix_status prefix_run(prefix_model* model, const int64_t* sizes, const void* const* inputs,
                         void* const* outputs) {
  long long values[VALUES];
  void* arrays[PREFIX_INPUT_COUNT + PREFIX_OUTPUT_COUNT];
  if (!model || (PREFIX_INPUT_COUNT && !inputs) || !outputs)
    return fail(PREFIX_ERROR_ARGUMENT, "model, inputs or outputs is null");
  for (int k = 0; k < PREFIX_INPUT_COUNT; k++) arrays[k] = (void*)(uintptr_t)inputs[k];
  for (int k = 0; k < PREFIX_OUTPUT_COUNT; k++) arrays[PREFIX_INPUT_COUNT + k] = outputs[k];
  prefix_status status = resolve(sizes, values);
  if (status || (status = check_arrays(arrays, values))) return status;

  pthread_mutex_lock(&model->lock);
  struct arena* arena = model->idle;
  if (arena) model->idle = arena->next;
  pthread_mutex_unlock(&model->lock);
  if (!arena && !(arena = calloc(1, sizeof *arena)))
    return fail(PREFIX_ERROR_MEMORY, "cannot allocate an arena");

  status = furnish(arena, model->memory, values);
  for (int k = 0; k < PREFIX_INPUT_COUNT + PREFIX_OUTPUT_COUNT; k++)
    arena->memory[ports[k].slot] = arrays[k];
  for (const struct launch* launch = running; !status && launch->function; launch++)
    status = start(launch, values, arena->memory, model->threads);

  pthread_mutex_lock(&model->lock);
  arena->next = model->idle, model->idle = arena;
  pthread_mutex_unlock(&model->lock);
  return status;
}

void prefix_destroy(prefix_model* model) {
  if (!model) return;
  if (model->threads > 1) treadle_stop();
  for (struct arena* arena; (arena = model->idle); free(arena)) {
    model->idle = arena->next;
    for (int slot = 0; slot < SLOTS; slot++)
      if (slots[slot].role == SCRATCH) free(arena->memory[slot]);
  }
  for (int slot = 0; slot < SLOTS; slot++) free(model->memory[slot]);
  pthread_mutex_destroy(&model->lock);
  free(model);
}
