/* Native operators for anyshape. A library exports anyshape_op_register, and links to nothing.
 *
 * A function that returns int gives 0 for success. Where one of the host's fails, it has already
 * recorded why: return its status. No exception or longjmp may leave a function that the host calls.
 */
#ifndef ANYSHAPE_OP_H
#define ANYSHAPE_OP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes whenever anything below does. */
#define ANYSHAPE_OP_VERSION 1

/* Element types, by ONNX's numbers. A bool is a byte. */
enum {
    ANYSHAPE_OP_F32 = 1,
    ANYSHAPE_OP_U8 = 2,
    ANYSHAPE_OP_I8 = 3,
    ANYSHAPE_OP_U16 = 4,
    ANYSHAPE_OP_I16 = 5,
    ANYSHAPE_OP_I32 = 6,
    ANYSHAPE_OP_I64 = 7,
    ANYSHAPE_OP_BOOL = 9,
    ANYSHAPE_OP_F16 = 10,
    ANYSHAPE_OP_F64 = 11,
    ANYSHAPE_OP_U32 = 12,
    ANYSHAPE_OP_U64 = 13,
    ANYSHAPE_OP_BF16 = 16
};

/* Dense and row-major. It is valid until the operator's function returns. */
typedef struct anyshape_op_tensor {
    int32_t dtype;
    size_t rank;
    const size_t *shape;
    /* The product of the sizes. */
    size_t count;
    /* Aligned for its type. Only an output may be written. */
    void *data;
} anyshape_op_tensor;

typedef struct anyshape_op_host anyshape_op_host;
typedef struct anyshape_op_registry anyshape_op_registry;
/* One use of an operator. Use it only on the thread that was given it, except with `fail`. */
typedef struct anyshape_op_call anyshape_op_call;

typedef int (*anyshape_op_function)(const anyshape_op_host *host, anyshape_op_call *call, void *state);

/* Does tasks `begin` up to `end`. No two that run at once have the same `thread`. */
typedef void (*anyshape_op_work)(void *data, size_t thread, size_t begin, size_t end);

typedef struct anyshape_op {
    /* The ONNX domain and name, as in "com.example.Eigh". */
    const char *name;
    /* As in "f32[b, n, n] -> f32[b, n], f32[b, n, n]", or NULL if there is a shape function. */
    const char *signature;
    /* Calls `set_signature` for one node. It sees the attributes, and each input's type and rank:
     * `shape` and `data` are NULL. The same of those must always give the same signature. */
    anyshape_op_function shape;
    /* Computes the outputs. It may be called from many threads at once. */
    anyshape_op_function run;
    /* Passed to both. */
    void *state;
    /* NULL, or called with `state` once nothing uses the operator. */
    void (*destroy)(void *state);
} anyshape_op;

struct anyshape_op_host {
    /* First in every version. Use the rest only if this is ANYSHAPE_OP_VERSION. */
    uint32_t version;

    /* Registers an operator. The strings are copied. */
    void (*add)(anyshape_op_registry *registry, const anyshape_op *op);
    /* Makes loading the library fail, for this reason. */
    void (*refuse)(anyshape_op_registry *registry, const char *reason);

    size_t (*input_count)(anyshape_op_call *call);
    int (*input)(anyshape_op_call *call, size_t position, anyshape_op_tensor *tensor);
    /* The name of the node's attribute at this position, or NULL after the last. */
    const char *(*attribute_name)(anyshape_op_call *call, size_t position);
    /* Gives 1 if the node lacks the attribute, which is no failure. Integers are i64, floats are
     * f32, and text is a vector of u8 with no 0 at its end. */
    int (*attribute)(anyshape_op_call *call, const char *name, anyshape_op_tensor *tensor);
    /* Fails the call, with a message that is copied. Gives 1. */
    int (*fail)(anyshape_op_call *call, const char *message);

    /* For a shape function. The text is copied. */
    int (*set_signature)(anyshape_op_call *call, const char *signature);

    /* The rest are for `run`. */
    size_t (*output_count)(anyshape_op_call *call);
    /* Gives a value, once, to a size that only the signature's outputs name. */
    int (*set_size)(anyshape_op_call *call, const char *name, size_t size);
    /* An output, filled with zeros. Ask for each one once, after setting the sizes in its shape. */
    int (*output)(anyshape_op_call *call, size_t position, anyshape_op_tensor *tensor);
    /* Zeroed memory, aligned to 64 bytes, that lasts until `run` returns. NULL is a failure. */
    void *(*scratch)(anyshape_op_call *call, size_t bytes);
    /* `thread` in `parallel` is below this. */
    size_t (*threads)(anyshape_op_call *call);
    /* Shares `tasks` among the model's threads, and returns when all are done. */
    void (*parallel)(anyshape_op_call *call, size_t tasks, anyshape_op_work work, void *data);
    /* How often the model was called before, or in a loop's later iterations, another number for
     * each. Hash it to be random and yet repeatable. */
    uint64_t (*call_number)(anyshape_op_call *call);
};

/* The entry point. It adds the operators if the host's version is its own, and returns its own. */
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
uint32_t anyshape_op_register(const anyshape_op_host *host, anyshape_op_registry *registry);

/* Reads an attribute that is one number. `value` stays as it is if the node lacks the attribute. */
static inline int anyshape_op_number(const anyshape_op_host *host, anyshape_op_call *call,
                                     const char *name, double *value) {
    anyshape_op_tensor found;
    if (host->attribute(call, name, &found)) return 0;
    if (found.count == 1 && found.dtype == ANYSHAPE_OP_F32) *value = *(const float *)found.data;
    else if (found.count == 1 && found.dtype == ANYSHAPE_OP_F64) *value = *(const double *)found.data;
    else if (found.count == 1 && found.dtype == ANYSHAPE_OP_I64) *value = (double)*(const int64_t *)found.data;
    else return host->fail(call, "an attribute that must be one number is not");
    return 0;
}

#ifdef __cplusplus
}
#endif

#endif
