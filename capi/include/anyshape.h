/* Loads and runs the artifacts that `anyshape compile` writes.
 *
 * An artifact holds machine code. Trust one only as you would a shared library.
 *
 * A model may be called from many threads at once. A state serves one call at a time.
 * Strings are UTF-8 and end in NUL. Each function that frees or counts accepts NULL.
 */
#ifndef ANYSHAPE_H
#define ANYSHAPE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ANYSHAPE_OK, or who can put the failure right. Later versions may add values. */
typedef int32_t anyshape_status;
enum {
    ANYSHAPE_OK = 0,
    ANYSHAPE_ERROR_FILE = 1,    /* unreadable, truncated, altered, or from a newer version */
    ANYSHAPE_ERROR_OPTIONS = 2, /* the artifact or the options do not fit this machine */
    ANYSHAPE_ERROR_INPUTS = 3,  /* the arguments do not fit; the model can still be called */
    ANYSHAPE_ERROR_MEMORY = 4,
    ANYSHAPE_ERROR_OTHER = 5
};

/* Why this thread's last failure happened. Valid until its next failure. Never NULL. */
const char *anyshape_last_error(void);

/* Element types, numbered as in ONNX. A bool takes one byte. So does an element of 4 or 2 bits,
 * in the low bits: unlike in an ONNX file, two never share a byte. */
typedef int32_t anyshape_dtype;
enum {
    ANYSHAPE_F32 = 1,
    ANYSHAPE_U8 = 2,
    ANYSHAPE_I8 = 3,
    ANYSHAPE_U16 = 4,
    ANYSHAPE_I16 = 5,
    ANYSHAPE_I32 = 6,
    ANYSHAPE_I64 = 7,
    ANYSHAPE_BOOL = 9,
    ANYSHAPE_F16 = 10,
    ANYSHAPE_F64 = 11,
    ANYSHAPE_U32 = 12,
    ANYSHAPE_U64 = 13,
    ANYSHAPE_BF16 = 16,
    ANYSHAPE_F8E4M3FN = 17,
    ANYSHAPE_F8E4M3FNUZ = 18,
    ANYSHAPE_F8E5M2 = 19,
    ANYSHAPE_F8E5M2FNUZ = 20,
    ANYSHAPE_U4 = 21,
    ANYSHAPE_I4 = 22,
    ANYSHAPE_F4E2M1 = 23,
    ANYSHAPE_F8E8M0 = 24,
    ANYSHAPE_U2 = 25,
    ANYSHAPE_I2 = 26
};

/* A dense array in row-major order. */
typedef struct anyshape_tensor {
    const char *name;
    anyshape_dtype dtype;
    size_t rank;
    const size_t *shape;
    const void *data;
} anyshape_tensor;

/* An input or output. It lives as long as its model. */
typedef struct anyshape_port {
    const char *name;
    anyshape_dtype dtype;
    size_t rank;
    const int64_t *shape;     /* -1 where the size depends on the call */
    const char *const *sizes; /* each as text: "384", "batch" or "past + seq" */
} anyshape_port;

/* The caller's memory for one output. */
typedef struct anyshape_buffer {
    const char *name;
    void *data;
    size_t bytes;  /* may be more than the output needs */
    size_t *shape; /* NULL, or room for the output's rank, which the call fills */
} anyshape_buffer;

typedef struct anyshape_options anyshape_options;
typedef struct anyshape_model anyshape_model;
typedef struct anyshape_state anyshape_state;
typedef struct anyshape_outputs anyshape_outputs;

/* The defaults: the best code that this machine runs, on every core. */
anyshape_options *anyshape_options_new(void);
/* The most threads of one call, the caller's included. 0 is one for each core. */
anyshape_status anyshape_options_set_threads(anyshape_options *options, size_t threads);
/* A call on the CPU whose intermediate values and outputs, with the weights, would take more fails
 * with ANYSHAPE_ERROR_MEMORY. 0 is what the machine has, or the process's cgroup if that is less. */
anyshape_status anyshape_options_set_memory_limit(anyshape_options *options, size_t bytes);
/* Unless `share` is 0, anyshape_load maps the weights, so that processes share one copy of them.
 * The file must then not be changed in place while the model lives. */
anyshape_status anyshape_options_set_share_weights(anyshape_options *options, int share);
/* Makes the random operators that have no seed of their own give the same numbers in every run. */
anyshape_status anyshape_options_set_seed(anyshape_options *options, uint64_t seed);
/* "cpu" or "cuda". Without this, an artifact that has code for both uses the CPU. */
anyshape_status anyshape_options_set_target(anyshape_options *options, const char *target);
/* Which GPU runs an artifact for one, counted from 0 among those that CUDA_VISIBLE_DEVICES leaves. */
anyshape_status anyshape_options_set_device(anyshape_options *options, size_t device);
/* Uses no code beyond a level that --target-cpu takes, such as "x86-64-v3". */
anyshape_status anyshape_options_set_target_cpu(anyshape_options *options, const char *cpu);
/* Loads a shared library of native operators, which runs its code. Models keep it loaded. */
anyshape_status anyshape_options_add_ops(anyshape_options *options, const char *library);
void anyshape_options_free(anyshape_options *options);

/* Checks and copies an artifact. `options` may be NULL. After a failure, *model is NULL. */
anyshape_status anyshape_load(const char *path, const anyshape_options *options,
                              anyshape_model **model);
/* The same from memory. */
anyshape_status anyshape_load_bytes(const void *bytes, size_t length,
                                    const anyshape_options *options, anyshape_model **model);
void anyshape_model_free(anyshape_model *model);

size_t anyshape_input_count(const anyshape_model *model);
size_t anyshape_output_count(const anyshape_model *model);
/* NULL past the end. */
const anyshape_port *anyshape_input(const anyshape_model *model, size_t position);
const anyshape_port *anyshape_output(const anyshape_model *model, size_t position);
/* What the model's own file said under `key`, or NULL. It lives as long as the model. */
const char *anyshape_metadata(const anyshape_model *model, const char *key);

/* Runs the model on one tensor for each input, in any order. They are read where they lie.
 * `state` may be NULL. After a failure, *outputs is NULL and the state is as it was. */
anyshape_status anyshape_run(const anyshape_model *model, const anyshape_tensor *inputs,
                             size_t input_count, anyshape_state *state,
                             anyshape_outputs **outputs);
/* In the model's order, and NULL past the end. It lives as long as `outputs`, which may outlive
 * the model. */
const anyshape_tensor *anyshape_outputs_get(const anyshape_outputs *outputs, size_t position);
void anyshape_outputs_free(anyshape_outputs *outputs);

/* Writes these outputs at the start of their buffers, and skips the others. No buffer may overlap
 * another or an input. After a failure they may hold anything. */
anyshape_status anyshape_run_into(const anyshape_model *model, const anyshape_tensor *inputs,
                                  size_t input_count, const anyshape_buffer *buffers,
                                  size_t buffer_count);

/* What a model that was compiled with --bind carries from call to call. It starts empty. */
anyshape_status anyshape_state_new(const anyshape_model *model, anyshape_state **state);
/* Keeps at most the first `length` positions of each cache. */
anyshape_status anyshape_state_truncate(anyshape_state *state, size_t length);
void anyshape_state_free(anyshape_state *state);

#ifdef __cplusplus
}
#endif

#endif
