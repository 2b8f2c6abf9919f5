/* Let Python run its signal handlers during a long call. It follows pool.c in one module.
 *
 * The handlers are the application's. If one raises, the call stops, and the exception waits here
 * until the caller asks for it. */

/* Functions of Python's stable ABI, in the order in which _library.py lists them. */
static struct python {
  int (*take_lock)(void);
  void (*release_lock)(int);
  int (*check_signals)(void);
  void (*fetch_error)(void**, void**, void**);
  void (*restore_error)(void*, void*, void*);
} python;

static void* raised[3]; /* the exception's type, value and traceback */

static int run_python_handlers(void) {
  int state = python.take_lock(), failed = python.check_signals();
  if (failed) python.fetch_error(&raised[0], &raised[1], &raised[2]);
  python.release_lock(state);
  return failed;
}

void treadle_watch_signals(const struct python* functions, pthread_t thread) {
  python = *functions, main_thread = thread, run_handlers = run_python_handlers;
}

/* Call it with the interpreter's lock, after a call that gave INTERRUPTED. */
void treadle_raise(void) {
  void *type = raised[0], *value = raised[1], *traceback = raised[2];
  raised[0] = raised[1] = raised[2] = 0;
  python.restore_error(type, value, traceback);
}
