/* Uses each function, well and badly. The argument is the folder of stored artifacts. */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "anyshape.h"

#define FAILS(call, status, text) assert((call) == (status) && strstr(anyshape_last_error(), text))

static void dense(const char *path) {
    anyshape_options *options = anyshape_options_new();
    assert(anyshape_options_set_threads(options, 1) == ANYSHAPE_OK);
    assert(anyshape_options_set_share_weights(options, 1) == ANYSHAPE_OK);
    assert(anyshape_options_set_seed(options, 7) == ANYSHAPE_OK);
    assert(anyshape_options_set_target_cpu(options, "x86-64-v2") == ANYSHAPE_OK);
    FAILS(anyshape_options_set_target_cpu(options, "z80"), ANYSHAPE_ERROR_OPTIONS, "z80");
    FAILS(anyshape_options_add_ops(options, path), ANYSHAPE_ERROR_FILE, "cannot load operators");
    anyshape_model *model, *starved;
    assert(anyshape_load(path, options, &model) == ANYSHAPE_OK);
    assert(anyshape_options_set_memory_limit(options, 1) == ANYSHAPE_OK);
    assert(anyshape_load(path, options, &starved) == ANYSHAPE_OK);
    anyshape_options_free(options);

    const anyshape_port *port = anyshape_input(model, 0);
    assert(anyshape_input_count(model) == 1 && !anyshape_input(model, 1));
    assert(!strcmp(port->name, "x") && port->dtype == ANYSHAPE_F32 && port->rank == 2);
    assert(port->shape[0] == -1 && port->shape[1] == 4 && !strcmp(port->sizes[0], "n"));
    assert(!strcmp(anyshape_output(model, 0)->name, "y") && !anyshape_metadata(model, "none"));

    float values[] = {1, 0, 2, 1}, y[3] = {7, 7, 7};
    size_t shape[] = {1, 4}, written[2];
    anyshape_tensor x = {"x", ANYSHAPE_F32, 2, shape, values};
    anyshape_buffer buffer = {"y", y, sizeof y, written};
    assert(anyshape_run_into(model, &x, 1, &buffer, 1) == ANYSHAPE_OK);
    assert(y[0] == 11 && y[1] == 0 && y[2] == 7 && written[0] == 1 && written[1] == 2);
    FAILS(anyshape_run_into(starved, &x, 1, &buffer, 1), ANYSHAPE_ERROR_MEMORY, "the limit is 1");
    anyshape_model_free(starved);
    buffer.bytes = 4;
    FAILS(anyshape_run_into(model, &x, 1, &buffer, 1), ANYSHAPE_ERROR_INPUTS, "its buffer holds 1");

    anyshape_outputs *outputs;
    anyshape_state *state;
    anyshape_tensor odd[] = {x, x, x, x};
    odd[0].dtype = 99, odd[1].dtype = ANYSHAPE_I32, odd[2].data = NULL, odd[3].name = NULL;
    const char *why[] = {"unknown element type 99", "must hold f32", "data is NULL", "name is NULL"};
    for (int i = 0; i < 4; i++) {
        FAILS(anyshape_run(model, odd + i, 1, NULL, &outputs), ANYSHAPE_ERROR_INPUTS, why[i]);
        assert(!outputs);
    }
    FAILS(anyshape_run(model, NULL, 0, NULL, &outputs), ANYSHAPE_ERROR_INPUTS, "`x` is missing");
    FAILS(anyshape_run(NULL, &x, 1, NULL, &outputs), ANYSHAPE_ERROR_INPUTS, "`model` is NULL");
    FAILS(anyshape_state_new(model, &state), ANYSHAPE_ERROR_OPTIONS, "no state");

    assert(anyshape_run(model, &x, 1, NULL, &outputs) == ANYSHAPE_OK);
    anyshape_model_free(model);
    assert(*(const float *)anyshape_outputs_get(outputs, 0)->data == 11);
    assert(!anyshape_outputs_get(outputs, 1));
    anyshape_outputs_free(outputs);
}

static void cache(const char *path) {
    static char bytes[1 << 16];
    FILE *file = fopen(path, "rb");
    size_t length = fread(bytes, 1, sizeof bytes, file);
    fclose(file);
    anyshape_model *model;
    FAILS(anyshape_load_bytes(bytes, length - 1, NULL, &model), ANYSHAPE_ERROR_FILE, "truncated");
    assert(!model && anyshape_load_bytes(bytes, length, NULL, &model) == ANYSHAPE_OK);
    memset(bytes, 0, sizeof bytes);

    anyshape_state *state;
    assert(anyshape_state_new(model, &state) == ANYSHAPE_OK);
    anyshape_tensor x = {"x", ANYSHAPE_F32, 2, (size_t[]){1, 2}, (float[]){1, 2}};
    for (int step = 0; step < 6; step++) {
        anyshape_outputs *outputs;
        assert(step != 3 || anyshape_state_truncate(state, 0) == ANYSHAPE_OK);
        assert(anyshape_run(model, &x, 1, state, &outputs) == ANYSHAPE_OK);
        assert(*(const float *)anyshape_outputs_get(outputs, 0)->data == step % 3 + 1);
        anyshape_outputs_free(outputs);
    }
    anyshape_state_free(state);
    anyshape_model_free(model);
}

int main(int argc, char **argv) {
    assert(argc == 2);
    char path[4096];
    anyshape_model *model;
    FAILS(anyshape_load("/no/such/file", NULL, &model), ANYSHAPE_ERROR_FILE, "/no/such/file");
    anyshape_model_free(NULL);
    snprintf(path, sizeof path, "%s/version1.anyshape", argv[1]);
    dense(path);
    snprintf(path, sizeof path, "%s/version1-cache.anyshape", argv[1]);
    cache(path);
    return 0;
}
