/* Stands in for NVIDIA's driver. It runs no kernel. It aborts on a call that the real one would
 * refuse, checks each launch against the kernel's PTX, and says at exit what it saw.
 * MACHINE holds the driver's version, the devices, their compute capability and their memory. */
#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_FOUND = 500, MOST_BLOCKS = 4096 };

typedef struct { const char *entry; unsigned shared_limit; } Function;

static int version, devices, major, started, depth, capturing, live, architecture;
static int modules, streams, graphs, replays;
static size_t room;
static struct { char *start; size_t size; } blocks[MOST_BLOCKS];

__attribute__((constructor)) static void configure(void) {
    assert(sscanf(getenv("MACHINE"), "%d %d %d %zu", &version, &devices, &major, &room) == 4);
}

/* The library is also opened and closed just to see that it is there. */
static void report(void) {
    fprintf(stderr, "%d modules for sm_%d, %d streams, %d graphs launched %d times, %d leaks\n",
            modules, architecture, streams, graphs, replays, live + depth);
}

static void *create(int *count) { assert(depth); live++; ++*count; return &live; }
static int destroy(void) { assert(depth); live--; return OK; }

static void *reach(uint64_t address, size_t size) {
    char *start = (char *)address;
    for (int n = 0; depth && n < MOST_BLOCKS; n++)
        if (blocks[n].start <= start && start + size <= blocks[n].start + blocks[n].size) return start;
    abort();
}

int cuDriverGetVersion(int *out) {
    static int asked;
    if (!asked++) atexit(report);
    *out = version;
    return OK;
}
int cuGetErrorString(int error, const char **out) { *out = "an error"; return OK; }
int cuInit(unsigned flags) { started = devices; return devices ? OK : NO_DEVICE; }
int cuDeviceGet(int *out, int number) { assert(started); *out = number; return OK; }
int cuDeviceGetAttribute(int *out, int which, int device) { assert(which == 75); *out = major; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int device) { live++; *out = &live; return OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { assert(--live == 0); return OK; }
int cuCtxPushCurrent_v2(void *context) { assert(live); depth++; return OK; }
int cuCtxPopCurrent_v2(void **out) { assert(depth--); return OK; }

int cuModuleLoadData(char **out, const char *ptx) {
    architecture = atoi(strstr(ptx, ".target sm_") + strlen(".target sm_"));
    assert(architecture / 10 <= major);
    create(&modules);
    *out = strdup(ptx);
    return OK;
}
int cuModuleUnload(char *ptx) { return destroy(); }
int cuModuleGetFunction(Function **out, const char *ptx, const char *name) {
    char head[64];
    snprintf(head, sizeof head, ".entry %s(", name);
    *out = malloc(sizeof **out);
    **out = (Function){strstr(ptx, head), 48 << 10};
    return (*out)->entry ? OK : NOT_FOUND;
}
int cuFuncSetAttribute(Function *function, int which, int bytes) {
    assert(which == 8 && bytes <= 99 << 10);
    function->shared_limit = bytes;
    return OK;
}

int cuMemAlloc_v2(uint64_t *out, size_t size) {
    int n = 0;
    assert(depth && size);
    if (size > room) return OUT_OF_MEMORY;
    while (blocks[n].start) assert(++n < MOST_BLOCKS);
    blocks[n].start = memset(aligned_alloc(256, size + 256 - size % 256), 0, size);
    blocks[n].size = size;
    *out = (uint64_t)blocks[n].start;
    room -= size, live++;
    return OK;
}
int cuMemFree_v2(uint64_t address) {
    int n = 0;
    while ((uint64_t)blocks[n].start != address) assert(++n < MOST_BLOCKS);
    free(blocks[n].start);
    room += blocks[n].size, blocks[n].start = NULL, blocks[n].size = 0;
    return destroy();
}
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, void *stream) {
    assert(stream && !capturing);
    memcpy(reach(to, size), from, size);
    return OK;
}
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) { memcpy(to, reach(from, size), size); return OK; }

int cuStreamCreate(void **out, unsigned flags) { *out = create(&streams); return OK; }
int cuStreamDestroy_v2(void *stream) { return destroy(); }
int cuStreamSynchronize(void *stream) { assert(depth && !capturing); return OK; }
int cuStreamBeginCapture_v2(void *stream, int mode) { assert(stream && !capturing++); return OK; }
int cuStreamEndCapture(void *stream, void **out) { int count = 0; assert(capturing--); *out = create(&count); return OK; }
int cuGraphInstantiateWithFlags(void **out, void *graph, uint64_t flags) { *out = create(&graphs); return OK; }
int cuGraphDestroy(void *graph) { return destroy(); }
int cuGraphExecDestroy(void *graph) { return destroy(); }
int cuGraphLaunch(void *graph, void *stream) { assert(depth && stream); replays++; return OK; }

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned down,
                   unsigned deep, unsigned shared, void *stream, uint64_t **parameters, void **extra) {
    const char *end = strstr(function->entry, ".reqntid"), *line = function->entry;
    assert(depth && stream && x && y * z * down * deep == 1 && shared <= function->shared_limit);
    assert(threads == atoi(end + strlen(".reqntid")));
    for (int n = 0; (line = strstr(line + 1, ".param .u64 ")) && line < end; n++)
        if (!strncmp(line, ".param .u64 .ptr", 16)) assert((size_t)reach(*parameters[n], 0) % 16 == 0);
        else assert(llabs((int64_t)*parameters[n]) >> 32 < 1000); /* a ticket or a size, no address */
    return OK;
}
