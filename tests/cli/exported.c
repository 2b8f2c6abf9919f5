/* Calls two exported models, `vision` and `text`, as a user's C or C++ program would.
 *
 *   exported MODEL WEIGHTS THREADS [SIZE...]
 *
 * It reads inputs from in0, in1, ... and writes outputs to out0, out1, ... Several callers run the
 * model at once, and must agree. A failure prints its status and message. */

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "text.h"
#include "vision.h"

#define CALLERS 3
#define REQUIRE(condition) \
  if (!(condition)) printf("line %d failed\n", __LINE__), exit(2)

static int64_t sizes[8];

static FILE* open_numbered(const char* stem, int number, const char* mode) {
  char path[32];
  snprintf(path, sizeof path, "%s%d", stem, number);
  FILE* file = fopen(path, mode);
  REQUIRE(file);
  return file;
}

/* 0 where the system does not say. */
static int count_threads(void) {
  int count = 0;
  DIR* tasks = opendir("/proc/self/task");
  while (tasks && readdir(tasks)) count++;
  if (tasks) closedir(tasks);
  return count;
}

#define DRIVER(stem, STEM)                                                                        \
  static stem##_model* stem;                                                                      \
  static const void* stem##_inputs[STEM##_INPUT_COUNT];                                           \
                                                                                                  \
  static void* stem##_caller(void* outputs) {                                                     \
    return (void*)(intptr_t)stem##_run(stem, sizes, stem##_inputs, (void**)outputs);              \
  }                                                                                               \
                                                                                                  \
  static int stem##_main(const char* weights, int threads) {                                      \
    void *outputs[CALLERS][STEM##_OUTPUT_COUNT], *result;                                         \
    pthread_t callers[CALLERS];                                                                   \
    stem##_tensor tensor;                                                                         \
    int status = stem##_create(weights, threads, &stem);                                          \
    if (!status) status = stem##_output(0, sizes, &tensor);                                       \
    if (status) return printf("%d: %s\n", status, stem##_error()), stem##_destroy(stem), 1;       \
    for (int k = 0; k < STEM##_INPUT_COUNT; k++) {                                                \
      REQUIRE(!stem##_input(k, sizes, &tensor));                                                  \
      FILE* file = open_numbered("in", k, "rb");                                                  \
      stem##_inputs[k] = result = malloc(tensor.bytes);                                           \
      REQUIRE(fread(result, 1, tensor.bytes, file) == tensor.bytes && fgetc(file) == EOF);        \
      fclose(file);                                                                               \
    }                                                                                             \
    for (int k = 0; k < STEM##_OUTPUT_COUNT; k++) {                                               \
      REQUIRE(!stem##_output(k, sizes, &tensor));                                                 \
      for (int c = 0; c < CALLERS; c++) outputs[c][k] = malloc(tensor.bytes);                     \
    }                                                                                             \
    REQUIRE(stem##_output(STEM##_OUTPUT_COUNT, sizes, &tensor) == STEM##_ERROR_ARGUMENT);         \
    REQUIRE(stem##_run(stem, sizes, stem##_inputs, NULL) == STEM##_ERROR_ARGUMENT);               \
    REQUIRE(!stem##_input(0, sizes, &tensor));                                                    \
    result = outputs[0][0], outputs[0][0] = (void*)stem##_inputs[0];                              \
    REQUIRE(!tensor.bytes || stem##_caller(outputs[0]) == (void*)STEM##_ERROR_ARGUMENT);          \
    outputs[0][0] = result;                                                                       \
    status = stem##_run(stem, sizes, stem##_inputs, outputs[0]);                                  \
    if (status) printf("%d: %s\n", status, stem##_error());                                       \
    for (int c = 1; c < CALLERS; c++)                                                             \
      REQUIRE(!pthread_create(&callers[c], NULL, stem##_caller, outputs[c]));                     \
    for (int c = 1; c < CALLERS; c++)                                                             \
      REQUIRE(!pthread_join(callers[c], &result) && (intptr_t)result == status);                  \
    for (int k = 0; k < STEM##_OUTPUT_COUNT && !status; k++) {                                    \
      stem##_output(k, sizes, &tensor);                                                           \
      for (int c = 1; c < CALLERS; c++)                                                           \
        REQUIRE(!memcmp(outputs[0][k], outputs[c][k], tensor.bytes));                             \
      FILE* file = open_numbered("out", k, "wb");                                                 \
      REQUIRE(fwrite(outputs[0][k], 1, tensor.bytes, file) == tensor.bytes && !fclose(file));     \
      printf("%s", tensor.dtype);                                                                 \
      for (int axis = 0; axis < tensor.rank; axis++) printf(",%d", (int)tensor.shape[axis]);      \
      printf(",%s\n", tensor.name);                                                               \
    }                                                                                             \
    for (int k = 0; k < STEM##_INPUT_COUNT; k++) free((void*)stem##_inputs[k]);                   \
    for (int k = 0; k < STEM##_OUTPUT_COUNT; k++)                                                 \
      for (int c = 0; c < CALLERS; c++) free(outputs[c][k]);                                      \
    stem##_destroy(stem), stem = NULL;                                                            \
    return status != 0;                                                                           \
  }

DRIVER(vision, VISION)
DRIVER(text, TEXT)

int main(int count, char** words) {
  int before = count_threads();
  for (int k = 4; k < count; k++) sizes[k - 4] = atoll(words[k]);
  int failed = (strcmp(words[1], "text") ? vision_main : text_main)(words[2], atoi(words[3]));
  /* The kernel may list a thread for a moment after it has been joined. */
  for (int tries = 0; tries < 500 && count_threads() != before; tries++) usleep(10000);
  REQUIRE(count_threads() == before);
  return failed;
}
