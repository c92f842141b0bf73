/* Runs a model through ONNX Runtime's C interface, with anyshape as its execution provider.
 *
 *   cc run.c -I ONNXRUNTIME/include -L ONNXRUNTIME/lib -lonnxruntime -o run
 *   ./run /path/to/libanyshape_provider.so model.onnx
 *
 * The model has an input `x` of f32[rows, 3], and an output `y` of f32. */

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (status) {
        fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
        exit(1);
    }
}

/* Registers the library, and adds its provider to the options. */
static void use_anyshape(OrtEnv *env, OrtSessionOptions *options, const char *library) {
    check(ort->RegisterExecutionProviderLibrary(env, "anyshape", library));

    const OrtEpDevice *const *devices;
    size_t count;
    check(ort->GetEpDevices(env, &devices, &count));
    for (size_t n = 0; n < count; n++) {
        if (strcmp(ort->EpDevice_EpName(devices[n]), "AnyshapeExecutionProvider") == 0) {
            const char *keys[] = {"report"}, *values[] = {"-"};
            check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[n], 1, keys, values, 1));
        }
    }
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s PROVIDER_LIBRARY MODEL\n", argv[0]);
        return 2;
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run", &env));
    check(ort->DisableTelemetryEvents(env));
    check(ort->CreateSessionOptions(&options));
    use_anyshape(env, options, argv[1]);
    check(ort->CreateSession(env, argv[2], options, &session));

    float numbers[] = {1, 2, 3, 4, 5, 6};
    int64_t shape[] = {2, 3};
    OrtMemoryInfo *host;
    OrtValue *x, *y = NULL;
    check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &host));
    check(ort->CreateTensorWithDataAsOrtValue(host, numbers, sizeof numbers, shape, 2,
                                              ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
    const char *input = "x", *output = "y";
    check(ort->Run(session, NULL, &input, (const OrtValue *const *)&x, 1, &output, 1, &y));

    const void *results;
    size_t bytes;
    check(ort->GetTensorData(y, &results));
    check(ort->GetTensorSizeInBytes(y, &bytes));
    for (size_t n = 0; n < bytes / sizeof(float); n++) {
        printf("%.9g\n", ((const float *)results)[n]);
    }

    ort->ReleaseValue(y);
    ort->ReleaseValue(x);
    ort->ReleaseMemoryInfo(host);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    check(ort->UnregisterExecutionProviderLibrary(env, "anyshape"));
    ort->ReleaseEnv(env);
    return 0;
}
