/* A call from Python, whose cost depends only on the number of its arguments and results.
 * It follows pool.c in one module. */

struct binding {
  const long long* table;
  void** memory;
  long long threads;
  long long data; /* where a NumPy array object holds the address of its elements */
  long long count, slots[];
};

/* `words` has a binding, and then the NumPy array object for each of the binding's slots. */
int treadle_call(const long long* words) {
  const struct binding* bound = (const struct binding*)words[0];
  for (long long k = 0; k < bound->count; k++)
    bound->memory[bound->slots[k]] = *(void**)(words[k + 1] + bound->data);
  return treadle_run(bound->table, bound->memory, (int)bound->threads);
}
