#ifndef PREFIX_TREADLE_H
#define PREFIX_TREADLE_H

#include <stddef.h>
#include <stdint.h>

/* MACROS */

#ifdef __cplusplus
extern "C" {
#endif

typedef enum prefix_status {
  PREFIX_SUCCESS = 0,
  PREFIX_ERROR_ARGUMENT = 1, /* a null, misaligned or overlapping pointer, or a bad number */
  PREFIX_ERROR_FILE = 2,     /* the weights file cannot be read */
  PREFIX_ERROR_WEIGHTS = 3,  /* it is truncated, damaged or from another export */
  PREFIX_ERROR_SIZES = 4,    /* the program is not right for these sizes */
  PREFIX_ERROR_INDEX = 5,    /* an index in the data is out of range */
  PREFIX_ERROR_MEMORY = 6,
  PREFIX_ERROR_THREADS = 7,
  PREFIX_ERROR_CHECK = 8     /* the data fails one of the program's checks */
} prefix_status;

/* An input or an output. Its elements are contiguous, in row-major order. */
typedef struct prefix_tensor {
  const char* name;  /* in UTF-8 */
  const char* dtype; /* as NumPy spells it, such as "float32" */
  size_t itemsize;
  size_t bytes;
  int rank;
  int64_t shape[PREFIX_MAX_RANK];
} prefix_tensor;

typedef struct prefix_model prefix_model;

/* `sizes` is always an array of PREFIX_SIZE_COUNT lengths. It may be null if there are none. */

/* Describe the input or the output at a position, for these sizes. An extent that the data
 * decides is given as -1, and `bytes` is then 0. */
prefix_status prefix_input(int position, const int64_t* sizes, prefix_tensor* tensor);
prefix_status prefix_output(int position, const int64_t* sizes, prefix_tensor* tensor);

/* Read and pack the weights. A call of prefix_run uses up to `threads` threads, its caller among
 * them; 0 means one for each core that the process may run on. On failure *model is null. */
prefix_status prefix_create(const char* weights_path, int threads, prefix_model** model);

/* Fill the caller's outputs, none of which may overlap another array. After a failure their
 * contents mean nothing, and the model is still good. Several threads may call this at once. */
prefix_status prefix_run(prefix_model* model, const int64_t* sizes, const void* const* inputs,
                         void* const* outputs);

/* Like prefix_run, but it allocates the outputs itself, and describes each in `tensors`. Release
 * each output with free(). After a failure they are all null. If PREFIX_DATA_DECIDES_SHAPES is 1,
 * this is the only way to run the model. */
prefix_status prefix_run_allocating(prefix_model* model, const int64_t* sizes,
                                    const void* const* inputs, void** outputs,
                                    prefix_tensor* tensors);

/* Free a model that no thread is running, and join the threads that it started. Null is allowed. */
void prefix_destroy(prefix_model* model);

/* What went wrong in the calling thread's last call that failed. */
const char* prefix_error(void);

#ifdef __cplusplus
}
#endif

#endif
