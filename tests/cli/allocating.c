/* Calls an exported model `m` through m_run_allocating, as a user's program would.
 *
 * Each argument is the stem of a call's files: it reads STEM.sizes0 and STEM.in0, STEM.in1, ..., and
 * writes STEM.out0, ... It prints a line for each call, with the status and the shapes or the error.
 * Where m_run can serve too, the two must agree. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "m.h"

#define REQUIRE(condition) \
  if (!(condition)) printf("line %d failed\n", __LINE__), exit(2)

static void transfer(const char* stem, const char* kind, int number, void* data, size_t bytes) {
  char path[64];
  snprintf(path, sizeof path, "%s.%s%d", stem, kind, number);
  int writes = !strcmp(kind, "out");
  FILE* file = fopen(path, writes ? "wb" : "rb");
  REQUIRE(file && (writes ? fwrite(data, 1, bytes, file) : fread(data, 1, bytes, file)) == bytes);
  fclose(file);
}

static void call(m_model* model, const char* stem) {
  int64_t sizes[M_SIZE_COUNT + 1];
  void *inputs[M_INPUT_COUNT], *outputs[M_OUTPUT_COUNT], *own[M_OUTPUT_COUNT];
  m_tensor tensors[M_OUTPUT_COUNT], ahead;
  transfer(stem, "sizes", 0, sizes, M_SIZE_COUNT * sizeof *sizes);
  for (int k = 0; k < M_INPUT_COUNT; k++) {
    REQUIRE(!m_input(k, sizes, &ahead));
    transfer(stem, "in", k, inputs[k] = malloc(ahead.bytes), ahead.bytes);
  }
  m_status status = m_run_allocating(model, sizes, (const void* const*)inputs, outputs, tensors);
  printf("%d %s", status, status ? m_error() : "");
  for (int k = 0; k < M_OUTPUT_COUNT; k++) {
    REQUIRE(!m_output(k, sizes, &ahead) && !outputs[k] == !!status);
    own[k] = malloc(ahead.bytes);
    if (status) continue;
    transfer(stem, "out", k, outputs[k], tensors[k].bytes);
    printf(" %s", tensors[k].dtype);
    for (int axis = 0; axis < ahead.rank; axis++) {
      REQUIRE(ahead.shape[axis] == tensors[k].shape[axis] || ahead.shape[axis] == -1);
      printf(",%d", (int)tensors[k].shape[axis]);
    }
  }
  printf("\n");
  m_status plain = m_run(model, sizes, (const void* const*)inputs, own);
  REQUIRE(plain == (M_DATA_DECIDES_SHAPES ? M_ERROR_ARGUMENT : status));
  for (int k = 0; k < M_OUTPUT_COUNT; k++) {
    REQUIRE(plain || !memcmp(own[k], outputs[k], tensors[k].bytes));
    free(outputs[k]), free(own[k]);
  }
  for (int k = 0; k < M_INPUT_COUNT; k++) free(inputs[k]);
}

int main(int count, char** words) {
  m_model* model;
  REQUIRE(!m_create("m.weights", 2, &model));
  for (int k = 1; k < count; k++) call(model, words[k]);
  m_destroy(model);
}
