/* Uses each function, well and badly. The argument is the folder of stored artifacts. */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "anyshape.h"

#ifdef __aarch64__
#define LOWEST_LEVEL "aarch64"
#else
#define LOWEST_LEVEL "x86-64-v2"
#endif

#define FAILS(call, status, text) assert((call) == (status) && strstr(anyshape_last_error(), text))

static void dense(const char *path) {
    anyshape_options *options = anyshape_options_new();
    assert(anyshape_options_set_threads(options, 1) == ANYSHAPE_OK);
    assert(anyshape_options_set_share_weights(options, 1) == ANYSHAPE_OK);
    assert(anyshape_options_set_seed(options, 7) == ANYSHAPE_OK);
    assert(anyshape_options_set_target_cpu(options, LOWEST_LEVEL) == ANYSHAPE_OK);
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

static void generation(const char *path) {
    anyshape_model *model;
    anyshape_state *state, *copy;
    anyshape_batcher *batcher;
    anyshape_outputs *outputs, *saved;
    assert(anyshape_load(path, NULL, &model) == ANYSHAPE_OK);
    assert(anyshape_state_new(model, &state) == ANYSHAPE_OK && anyshape_state_rows(state) == 0);
    anyshape_tensor past = {"past", ANYSHAPE_F32, 2, (size_t[]){2, 2}, (float[]){1, 0, 3, 0}};
    anyshape_tensor x = {"x", ANYSHAPE_F32, 2, (size_t[]){1, 2}, (float[]){5, 0}};
    assert(anyshape_state_set(state, &past, 1) == ANYSHAPE_OK);
    assert(anyshape_state_copy(state, &copy) == ANYSHAPE_OK);
    assert(anyshape_state_join(copy, copy) == ANYSHAPE_OK && anyshape_state_rows(copy) == 2);
    assert(anyshape_state_truncate_row(copy, 1, 1) == ANYSHAPE_OK);
    assert(anyshape_state_select(copy, (size_t[]){1}, 1) == ANYSHAPE_OK);
    assert(anyshape_state_length(copy, 0) == 1 && anyshape_state_length(state, 0) == 2);
    FAILS(anyshape_state_select(copy, (size_t[]){1}, 1), ANYSHAPE_ERROR_INPUTS, "no row 1");

    float y[2];
    anyshape_buffer buffer = {anyshape_output(model, 0)->name, y, sizeof y, NULL};
    assert(anyshape_run_into_with_state(model, &x, 1, copy, &buffer, 1) == ANYSHAPE_OK && y[0] == 6);
    assert(anyshape_state_save(copy, &saved) == ANYSHAPE_OK);
    const anyshape_tensor *file = anyshape_outputs_get(saved, 0);
    FAILS(anyshape_state_load(state, file->data, 20), ANYSHAPE_ERROR_FILE, "cut short");
    assert(anyshape_state_load(state, file->data, file->shape[0]) == ANYSHAPE_OK);
    anyshape_outputs_free(saved);

    anyshape_canceller *canceller = anyshape_canceller_new();
    anyshape_canceller_watch(canceller);
    anyshape_canceller_cancel(canceller);
    FAILS(anyshape_run(model, &x, 1, state, &outputs), ANYSHAPE_ERROR_CANCELLED, "cancelled");
    anyshape_canceller_watch(NULL);
    anyshape_canceller_free(canceller);

    assert(anyshape_batcher_new(model, 0, 0, 0, &batcher) == ANYSHAPE_OK);
    assert(anyshape_run_batched(model, &x, 1, state, batcher, &outputs) == ANYSHAPE_OK);
    assert(*(const float *)anyshape_outputs_get(outputs, 0)->data == 11);
    anyshape_outputs_free(outputs);
    FAILS(anyshape_state_get(state, "x", &outputs), ANYSHAPE_ERROR_INPUTS, "no input `x`");
    assert(anyshape_state_get(state, "past", &outputs) == ANYSHAPE_OK);
    assert(anyshape_outputs_get(outputs, 0)->shape[0] == 3);
    anyshape_outputs_free(outputs);

    anyshape_stats stats;
    assert(anyshape_get_stats(model, &stats) == ANYSHAPE_OK && stats.calls == 3);
    assert(stats.errors[ANYSHAPE_ERROR_CANCELLED] == 1 && !strcmp(stats.backend, "llvm"));
    anyshape_batcher_free(batcher);
    anyshape_state_free(copy);
    anyshape_state_free(state);
    anyshape_model_free(model);
}

int main(int argc, char **argv) {
    assert(argc == 2);
    char path[4096];
    anyshape_model *model;
    FAILS(anyshape_load("/no/such/file", NULL, &model), ANYSHAPE_ERROR_FILE, "/no/such/file");
    anyshape_model_free(NULL);
    snprintf(path, sizeof path, "%s/version2.anyshape", argv[1]);
    dense(path);
    snprintf(path, sizeof path, "%s/version2-cache.anyshape", argv[1]);
    cache(path);
    snprintf(path, sizeof path, "%s/version2-cache.anyshape", argv[1]);
    generation(path);
    return 0;
}
