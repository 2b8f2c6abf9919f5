/* The functions of the header, over the driver and the tables that describe the plan.
 *
 * The bytecode has three routines. SHAPING tests a call's sizes and works out the shapes that follow
 * from them, PREPARING packs the weights, and RUNNING is a call. A table holds no extent itself,
 * only the register in which a routine leaves it. */

struct event {
  enum { FAIL, REFUSE_SIZES, ALLOCATE, RELEASE } kind;
  int slot, bytes;
  const char* text;
};

struct stored {
  int slot;
  long long bytes;
  int is_row; /* 0 ends the table */
};

struct port {
  const char *name, *dtype;
  int itemsize, slot, bytes, rank, shape[PREFIX_MAX_RANK];
};

struct failure {
  long long code; /* what a failed check writes to the error word */
  const char* text;
};

/* TABLES */

enum { PORTS = PREFIX_INPUT_COUNT + PREFIX_OUTPUT_COUNT };
enum { BORROWED, OWNED }; /* the `owner` of a block. An arena frees only what it owns. */

/* The memory of one call. The error word comes after the slots. */
struct arena {
  struct arena* next;
  long long word, registers[REGISTERS];
  struct block slots[SLOTS + 1];
};

struct prefix_model {
  struct arena* weights; /* it owns what all calls read */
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

static void replace(struct block* block, struct block other) {
  if (block->owner == OWNED) free(block->memory);
  *block = other;
}

static void release(struct block* block) { replace(block, (struct block){0, -1, BORROWED}); }

/* A block that grows once is likely to grow again, so it gets some room to spare. */
static prefix_status allocate(struct block* block, long long bytes) {
  long long roomy = block->capacity + block->capacity / 8;
  void* memory;
  if (bytes < roomy) bytes = roomy;
  release(block);
  if (posix_memalign(&memory, 64, bytes ? (size_t)bytes : 1))
    return fail(PREFIX_ERROR_MEMORY, "cannot allocate %lld bytes", bytes);
  *block = (struct block){memory, bytes, OWNED};
  return PREFIX_SUCCESS;
}

/* It borrows the memory of `shared`, if that is not null. */
static struct arena* new_arena(const struct arena* shared) {
  struct arena* arena = calloc(1, sizeof *arena);
  if (!arena) return 0;
  memcpy(arena->registers, first_registers, sizeof arena->registers);
  for (int slot = 0; slot < SLOTS; slot++)
    arena->slots[slot] = (struct block){shared ? shared->slots[slot].memory : 0, -1, BORROWED};
  arena->slots[SLOTS].memory = &arena->word;
  return arena;
}

static void free_arena(struct arena* arena) {
  for (int slot = 0; arena && slot < SLOTS; slot++) release(&arena->slots[slot]);
  free(arena);
}

static prefix_status kernel_failure(long long word) {
  for (const struct failure* each = failures; each->text; each++)
    if (word == each->code) return fail(PREFIX_ERROR_CHECK, "%s", each->text);
  return fail(PREFIX_ERROR_INDEX, "an index is out of range for an axis of length %lld", word - 1);
}

/* Run a routine to its end. */
static prefix_status drive(long long routine, long long* registers, struct block* slots,
                           long long* word, int threads) {
  struct machine machine = {bytecode, kernels, registers, slots, word, threads, routine, 0};
  for (int stop; (stop = treadle_resume(&machine));) {
    if (stop == STOPPED)
      return fail(PREFIX_ERROR_THREADS, "cannot start %d threads: %s", threads,
                  strerror((int)machine.error));
    if (stop == KERNEL_FAILED) return kernel_failure(*word);
    if (stop == OVERFLOWED) return fail(PREFIX_ERROR_SIZES, "the sizes are too large");
    const struct event* event = events + stop - 1;
    if (event->kind == FAIL) return fail(PREFIX_ERROR_CHECK, "%s", event->text);
    if (event->kind == REFUSE_SIZES)
      return fail(PREFIX_ERROR_SIZES, "the program needs sizes with %s", event->text);
    if (event->kind == RELEASE) release(&slots[event->slot]);
    else if (allocate(&slots[event->slot], registers[event->bytes])) return PREFIX_ERROR_MEMORY;
  }
  return PREFIX_SUCCESS;
}

/* Fills the first SHAPE_REGISTERS registers. */
static prefix_status resolve(const int64_t* sizes, long long* registers) {
  if (PREFIX_SIZE_COUNT && !sizes)
    return fail(PREFIX_ERROR_ARGUMENT, "sizes is null, but the program has %d", PREFIX_SIZE_COUNT);
  memcpy(registers, first_registers, SHAPE_REGISTERS * sizeof *registers);
  for (int k = 0; k < PREFIX_SIZE_COUNT; k++) registers[k] = sizes[k];
  long long word = 0;
  struct block unused = {0, -1, BORROWED};
  return drive(SHAPING, registers, &unused, &word, 1);
}

static prefix_tensor tensor_of(const struct port* port, const long long* registers) {
  prefix_tensor tensor = {port->name, port->dtype, (size_t)port->itemsize,
                          (size_t)registers[port->bytes], port->rank, {0}};
  for (int axis = 0; axis < port->rank; axis++) tensor.shape[axis] = registers[port->shape[axis]];
  return tensor;
}

static prefix_status describe(const struct port* first, int count, int position,
                              const int64_t* sizes, prefix_tensor* tensor) {
  long long registers[SHAPE_REGISTERS];
  if (!tensor) return fail(PREFIX_ERROR_ARGUMENT, "tensor is null");
  if (position < 0 || position >= count)
    return fail(PREFIX_ERROR_ARGUMENT, "there is no position %d among %d", position, count);
  prefix_status status = resolve(sizes, registers);
  if (!status) *tensor = tensor_of(first + position, registers);
  return status;
}

prefix_status prefix_input(int position, const int64_t* sizes, prefix_tensor* tensor) {
  return describe(ports, PREFIX_INPUT_COUNT, position, sizes, tensor);
}

prefix_status prefix_output(int position, const int64_t* sizes, prefix_tensor* tensor) {
  return describe(ports + PREFIX_INPUT_COUNT, PREFIX_OUTPUT_COUNT, position, sizes, tensor);
}

/* The CRC-32 of zlib, eight bytes at a time, over all that is stored. */
static uint32_t checksum(const struct block* slots) {
  uint32_t table[8][256], crc = ~0u;
  for (int k = 0; k < 8; k++)
    for (uint32_t byte = 0; byte < 256; byte++) {
      uint32_t entry = k ? table[k - 1][byte] : byte;
      for (int bit = 0; bit < 8; bit++) entry = entry >> 1 ^ (entry & 1 ? 0xedb88320u : 0);
      table[k][byte] = entry;
    }
  for (const struct stored* each = stored; each->is_row; each++) {
    const unsigned char* data = slots[each->slot].memory;
    long long left = each->bytes;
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

static prefix_status read_weights(FILE* file, const char* path, struct block* slots) {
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
  for (const struct stored* each = stored; each->is_row; each++) {
    prefix_status status = allocate(&slots[each->slot], each->bytes);
    if (status) return status;
    if (fread(slots[each->slot].memory, 1, (size_t)each->bytes, file) < (size_t)each->bytes)
      return refuse(file, path, "is truncated");
  }
  if (fgetc(file) != EOF) return refuse(file, path, "is damaged: it is too long");
  if (checksum(slots) != CHECKSUM)
    return refuse(file, path, "is damaged: its checksum is wrong");
  return PREFIX_SUCCESS;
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
  if (model) *model = 0;
  if (!model || !weights_path) return fail(PREFIX_ERROR_ARGUMENT, "weights_path or model is null");
  if (threads < 0 || threads > MAX_THREADS)
    return fail(PREFIX_ERROR_ARGUMENT, "threads must be from 0 to %d, not %d", MAX_THREADS, threads);
  prefix_model* made = calloc(1, sizeof *made);
  struct arena* weights = made ? new_arena(0) : 0;
  if (!weights) return free(made), fail(PREFIX_ERROR_MEMORY, "cannot allocate a model");
  made->weights = weights;
  made->threads = threads ? threads : cores();
  pthread_mutex_init(&made->lock, 0);
  FILE* file = fopen(weights_path, "rb");
  prefix_status status =
      file ? read_weights(file, weights_path, weights->slots)
           : fail(PREFIX_ERROR_FILE, "cannot read %s: %s", weights_path, strerror(errno));
  if (file) fclose(file);
  if (!status)
    status = drive(PREPARING, weights->registers, weights->slots, &weights->word, made->threads);
  if (status) prefix_destroy(made);
  else *model = made;
  return status;
}

/* Kernels take it that what they write overlaps nothing else. */
static prefix_status check_arrays(void* const* arrays, int count, const long long* values) {
  for (int k = 0; k < count; k++) {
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

/* An output is in the caller's array already, unless the plan has needed a larger block for it. */
static void deliver(struct arena* arena, void** outputs, prefix_tensor* tensors) {
  for (int k = 0; k < PREFIX_OUTPUT_COUNT; k++) {
    struct block* block = &arena->slots[results[k].slot];
    prefix_tensor tensor = tensor_of(results + k, arena->registers);
    if (tensors) tensors[k] = tensor, outputs[k] = block->memory, block->owner = BORROWED;
    else if (block->owner == OWNED && tensor.bytes) memcpy(outputs[k], block->memory, tensor.bytes);
  }
}

/* `arrays` has the inputs and then the outputs. With `tensors`, the call allocates the outputs. */
static prefix_status call(prefix_model* model, const int64_t* sizes, void** arrays,
                          prefix_tensor* tensors) {
  long long shapes[SHAPE_REGISTERS];
  int given = tensors ? PREFIX_INPUT_COUNT : PORTS;
  prefix_status status = resolve(sizes, shapes);
  if (status || (status = check_arrays(arrays, given, shapes))) return status;

  pthread_mutex_lock(&model->lock);
  struct arena* arena = model->idle;
  if (arena) model->idle = arena->next;
  pthread_mutex_unlock(&model->lock);
  if (!arena && !(arena = new_arena(model->weights)))
    return fail(PREFIX_ERROR_MEMORY, "cannot allocate an arena");

  memcpy(arena->registers, shapes, sizeof shapes);
  arena->word = 0;
  for (int k = 0; k < given; k++)
    arena->slots[ports[k].slot] = (struct block){arrays[k], shapes[ports[k].bytes], BORROWED};
  status = drive(RUNNING, arena->registers, arena->slots, &arena->word, model->threads);
  if (!status) deliver(arena, arrays + PREFIX_INPUT_COUNT, tensors);
  for (int k = 0; k < PORTS; k++) release(&arena->slots[ports[k].slot]);

  pthread_mutex_lock(&model->lock);
  arena->next = model->idle, model->idle = arena;
  pthread_mutex_unlock(&model->lock);
  return status;
}

prefix_status prefix_run(prefix_model* model, const int64_t* sizes, const void* const* inputs,
                         void* const* outputs) {
  void* arrays[PORTS];
  if (!model || (PREFIX_INPUT_COUNT && !inputs) || !outputs)
    return fail(PREFIX_ERROR_ARGUMENT, "model, inputs or outputs is null");
  if (PREFIX_DATA_DECIDES_SHAPES)
    return fail(PREFIX_ERROR_ARGUMENT,
                "the data decides the shape of an output, so call prefix_run_allocating");
  for (int k = 0; k < PREFIX_INPUT_COUNT; k++) arrays[k] = (void*)(uintptr_t)inputs[k];
  for (int k = 0; k < PREFIX_OUTPUT_COUNT; k++) arrays[PREFIX_INPUT_COUNT + k] = outputs[k];
  return call(model, sizes, arrays, 0);
}

prefix_status prefix_run_allocating(prefix_model* model, const int64_t* sizes,
                                    const void* const* inputs, void** outputs,
                                    prefix_tensor* tensors) {
  void* arrays[PORTS] = {0};
  for (int k = 0; outputs && k < PREFIX_OUTPUT_COUNT; k++) outputs[k] = 0;
  if (!model || (PREFIX_INPUT_COUNT && !inputs) || !outputs || !tensors)
    return fail(PREFIX_ERROR_ARGUMENT, "model, inputs, outputs or tensors is null");
  for (int k = 0; k < PREFIX_INPUT_COUNT; k++) arrays[k] = (void*)(uintptr_t)inputs[k];
  prefix_status status = call(model, sizes, arrays, tensors);
  for (int k = 0; k < PREFIX_OUTPUT_COUNT; k++) outputs[k] = arrays[PREFIX_INPUT_COUNT + k];
  return status;
}

void prefix_destroy(prefix_model* model) {
  if (!model) return;
  if (model->threads > 1) treadle_stop();
  for (struct arena* arena; (arena = model->idle); free_arena(arena)) model->idle = arena->next;
  free_arena(model->weights);
  pthread_mutex_destroy(&model->lock);
  free(model);
}
