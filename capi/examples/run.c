/* Runs an artifact on inputs full of ones, with every open size set to each given value in turn.
 *
 *     run MODEL.anyshape SIZE...
 */
#include <stdio.h>
#include <stdlib.h>

#include "anyshape.h"

static void check(anyshape_status status) {
    if (status != ANYSHAPE_OK) {
        fprintf(stderr, "error: %s\n", anyshape_last_error());
        exit(1);
    }
}

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) {
        fprintf(stderr, "error: out of memory\n");
        exit(1);
    }
    return memory;
}

/* Types other than f32 and i64 are left as zeros. */
static anyshape_tensor ones(const anyshape_port *port, size_t open_size) {
    size_t *shape = allocate(port->rank, sizeof *shape), count = 1;
    for (size_t axis = 0; axis < port->rank; axis++) {
        shape[axis] = port->shape[axis] < 0 ? open_size : (size_t)port->shape[axis];
        count *= shape[axis];
    }
    void *data = allocate(count, sizeof(int64_t));
    for (size_t i = 0; i < count; i++) {
        if (port->dtype == ANYSHAPE_F32) ((float *)data)[i] = 1;
        if (port->dtype == ANYSHAPE_I64) ((int64_t *)data)[i] = 1;
    }
    return (anyshape_tensor){port->name, port->dtype, port->rank, shape, data};
}

static void print(const anyshape_tensor *tensor) {
    size_t count = 1;
    printf("%s:", tensor->name);
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        printf("%s%zu", axis ? "x" : " ", tensor->shape[axis]);
        count *= tensor->shape[axis];
    }
    if (tensor->dtype == ANYSHAPE_F32 && count > 0) {
        printf(", starting with %g", *(const float *)tensor->data);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.anyshape SIZE...\n", argv[0]);
        return 1;
    }
    anyshape_model *model;
    check(anyshape_load(argv[1], NULL, &model));
    size_t count = anyshape_input_count(model);
    anyshape_tensor *inputs = allocate(count, sizeof *inputs);

    for (int arg = 2; arg < argc; arg++) {
        for (size_t i = 0; i < count; i++) {
            inputs[i] = ones(anyshape_input(model, i), strtoul(argv[arg], NULL, 10));
        }
        anyshape_outputs *outputs;
        check(anyshape_run(model, inputs, count, NULL, &outputs));
        for (size_t i = 0; i < anyshape_output_count(model); i++) {
            print(anyshape_outputs_get(outputs, i));
        }
        anyshape_outputs_free(outputs);
        for (size_t i = 0; i < count; i++) {
            free((void *)inputs[i].shape);
            free((void *)inputs[i].data);
        }
    }
    free(inputs);
    anyshape_model_free(model);
    return 0;
}
