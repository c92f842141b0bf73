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
    ANYSHAPE_ERROR_OTHER = 5,
    ANYSHAPE_ERROR_CANCELLED = 6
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
typedef struct anyshape_batcher anyshape_batcher;
typedef struct anyshape_canceller anyshape_canceller;

/* The defaults: the best code that this machine runs, on every core. */
anyshape_options *anyshape_options_new(void);
/* The most threads of one call, the caller's included. 0 is one for each core. */
anyshape_status anyshape_options_set_threads(anyshape_options *options, size_t threads);
/* A call on the CPU whose intermediate values and outputs, with the weights and states, would take
 * more fails with ANYSHAPE_ERROR_MEMORY. 0 is what the machine has, or the process's cgroup if that is less. */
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
/* The same with a state, which may be NULL. */
anyshape_status anyshape_run_into_with_state(const anyshape_model *model,
                                             const anyshape_tensor *inputs, size_t input_count,
                                             anyshape_state *state, const anyshape_buffer *buffers,
                                             size_t buffer_count);

/* What a model that was compiled with --bind carries from call to call. It starts with no rows,
 * and gets one for each item of the first call's batch. After a failure it is as it was. */
anyshape_status anyshape_state_new(const anyshape_model *model, anyshape_state **state);
/* An independent copy, which shares the positions that both have. */
anyshape_status anyshape_state_copy(const anyshape_state *state, anyshape_state **copy);
size_t anyshape_state_rows(const anyshape_state *state);
/* How many positions a row has been given. It is 0 past the last row. */
size_t anyshape_state_length(const anyshape_state *state, size_t row);
/* Keeps these rows, in this order. A row that is named twice is repeated. */
anyshape_status anyshape_state_select(anyshape_state *state, const size_t *rows, size_t count);
/* Appends the rows of another state of the same model. */
anyshape_status anyshape_state_join(anyshape_state *state, const anyshape_state *other);
/* Keeps at most the first `length` positions of each row, or of one. */
anyshape_status anyshape_state_truncate(anyshape_state *state, size_t length);
anyshape_status anyshape_state_truncate_row(anyshape_state *state, size_t row, size_t length);
/* Gives one tensor, a copy of what the next call gets for this input, or none if it has no value
 * yet. A row that is shorter than another gets zeros in front. */
anyshape_status anyshape_state_get(const anyshape_state *state, const char *name,
                                   anyshape_outputs **value);
/* Replaces the whole state by copies of these values. Inputs that are not named start as zeros. */
anyshape_status anyshape_state_set(anyshape_state *state, const anyshape_tensor *values,
                                   size_t count);
/* Gives one tensor of ANYSHAPE_U8: the contents of a file that anyshape_state_load takes. */
anyshape_status anyshape_state_save(const anyshape_state *state, anyshape_outputs **saved);
/* Replaces the state by a saved one. It fails if that is damaged, or of another model. */
anyshape_status anyshape_state_load(anyshape_state *state, const void *bytes, size_t length);
void anyshape_state_free(anyshape_state *state);

/* Joins the requests that threads make at the same time into one call of at most `max_tokens`, or
 * of 1,024 if that is 0. Unless `chunk_tokens` is 0, which it must be if the model is not causal,
 * a longer prompt is fed in chunks. */
anyshape_status anyshape_batcher_new(const anyshape_model *model, size_t max_tokens,
                                     uint64_t max_wait_microseconds, size_t chunk_tokens,
                                     anyshape_batcher **batcher);
/* As anyshape_run. On a CPU, each request gets the bits that it would get alone. */
anyshape_status anyshape_run_batched(const anyshape_model *model, const anyshape_tensor *inputs,
                                     size_t input_count, anyshape_state *state,
                                     const anyshape_batcher *batcher, anyshape_outputs **outputs);
void anyshape_batcher_free(anyshape_batcher *batcher);

anyshape_canceller *anyshape_canceller_new(void);
/* Lets `canceller` stop this thread's later calls. NULL ends that. */
void anyshape_canceller_watch(const anyshape_canceller *canceller);
/* From any thread: makes each watched call, now or later, fail with ANYSHAPE_ERROR_CANCELLED. */
void anyshape_canceller_cancel(const anyshape_canceller *canceller);
void anyshape_canceller_free(anyshape_canceller *canceller);

typedef struct anyshape_stats {
    uint64_t calls;
    uint64_t errors[16];  /* the calls that failed, by their status */
    uint64_t latency[32]; /* entry n: the others that took under 2^n microseconds, and half of that or more */
    uint64_t workspace_bytes;
    char backend[32];     /* "cranelift" or "llvm", or empty if the artifact does not tell */
    char cpu[32];         /* the level of the code in use, or empty on a GPU */
} anyshape_stats;
anyshape_status anyshape_get_stats(const anyshape_model *model, anyshape_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
