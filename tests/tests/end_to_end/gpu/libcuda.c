/* Stands in for NVIDIA's driver. It runs no kernel. It aborts on a call that the real one would
 * refuse, checks each launch against the kernel's PTX, and says at exit what it saw.
 * MACHINE holds the driver's version, the devices, their compute capability, their memory, and
 * perhaps a 1 to make graphs fail. With -1 devices, it fails with a code that no driver has yet. */
#include <assert.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_FOUND = 500, UNHEARD_OF = 12345 };
enum { MOST_BLOCKS = 4096, RELAXED = 2 };

typedef struct { const char *entry; unsigned shared_limit; } Function;
typedef struct { unsigned grid[3], block[3], shared; } Geometry;
typedef struct { Geometry geometry; void *stream; struct { unsigned id; uint64_t on; } *attributes; unsigned count; } Launch;
typedef struct { Function *function; Geometry geometry; uint64_t **parameters; } Node;

static int version, devices, major, no_graphs, started, chosen, graphs, replays, overlaps;
static atomic_int live;
static _Thread_local int depth, capture_mode;
static char architecture[8];
static size_t room;
static struct { char *start; size_t size; } blocks[MOST_BLOCKS];

static void report(void) {
    fprintf(stderr, "sm_%s on device %d, %d graphs launched %d times, %d overlaps, %d leaks\n",
            architecture, chosen, graphs, replays, overlaps, live + depth + capture_mode);
}

__attribute__((constructor)) static void configure(void) {
    assert(sscanf(getenv("MACHINE"), "%d %d %d %zu %d", &version, &devices, &major, &room, &no_graphs) >= 4);
    atexit(report);
}

/* In the usual mode, most calls would spoil a graph that another thread captures. */
static int entered(void) { assert(depth && capture_mode == RELAXED); return OK; }
static int create(void **out) { live++; *out = &live; return entered(); }
static int destroy(void) { live--; return entered(); }

static void *find(uint64_t address, size_t size) {
    char *start = (char *)address;
    for (int n = 0; n < MOST_BLOCKS; n++)
        if (blocks[n].start <= start && start + size <= blocks[n].start + blocks[n].size) return start;
    return NULL;
}
static void *reach(uint64_t address, size_t size) { assert(find(address, size)); return (void *)address; }

int cuDriverGetVersion(int *out) { *out = version; return OK; }
int cuGetErrorString(int error, const char **out) { *out = "an error"; return error == UNHEARD_OF; }
int cuInit(unsigned flags) { started = 1; return devices < 0 ? UNHEARD_OF : devices ? OK : NO_DEVICE; }
int cuDeviceGetCount(int *out) { assert(started); *out = devices; return OK; }
int cuDeviceGet(int *out, int number) { assert(started && number < devices); *out = number; return OK; }
int cuDeviceGetAttribute(int *out, int which, int device) { assert(which == 75 || which == 76); *out = which == 75 ? major : 0; return OK; }
int cuDevicePrimaryCtxRetain(void **out, int device) { live++; chosen = device; *out = &live; return OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { assert(live--); return OK; }
int cuCtxPushCurrent_v2(void *context) { assert(live); depth++; return OK; }
int cuCtxPopCurrent_v2(void **out) { assert(depth--); return OK; }
int cuCtxSynchronize(void) { return entered(); }
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode; *mode = old; return OK; }

/* For tests of what must not initialise CUDA. */
int has_started(void) { return started; }

int cuModuleLoadData(char **out, const char *code) {
    void *unused;
    if (!room) return OUT_OF_MEMORY;
    if (!strncmp(code, "\177ELF", 4)) return INVALID;
    sscanf(strstr(code, ".target sm_"), ".target sm_%7s", architecture);
    assert(atoi(architecture) / 10 <= major);
    *out = strdup(code);
    return create(&unused);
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
    assert(which == 8 && bytes <= (major == 9 ? 227 : 99) << 10);
    function->shared_limit = bytes;
    return OK;
}

int cuMemAlloc_v2(uint64_t *out, size_t size) {
    int n = 0;
    assert(size);
    if (size > room) return OUT_OF_MEMORY;
    while (blocks[n].start) assert(++n < MOST_BLOCKS);
    blocks[n].start = memset(aligned_alloc(256, size + 256 - size % 256), 0, size);
    blocks[n].size = size;
    *out = (uint64_t)blocks[n].start;
    room -= size, live++;
    return entered();
}
int cuMemFree_v2(uint64_t address) {
    int n = 0;
    while ((uint64_t)blocks[n].start != address) assert(++n < MOST_BLOCKS);
    free(blocks[n].start);
    room += blocks[n].size, blocks[n].start = NULL, blocks[n].size = 0;
    return destroy();
}
int cuPointerGetAttribute(int *out, int which, uint64_t address) {
    assert(which == 9);
    return find(address, 1) ? (*out = chosen, OK) : INVALID;
}
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t size, void *stream) { memcpy(reach(to, size), from, size); return entered(); }
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, void *stream) { memcpy(to, reach(from, size), size); return entered(); }
int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, void *stream) { memmove(reach(to, size), (void *)from, size); return entered(); }

int cuStreamCreate(void **out, unsigned flags) { assert(flags == 1); return create(out); }
int cuStreamDestroy_v2(void *stream) { return destroy(); }
int cuStreamSynchronize(void *stream) { return entered(); }

static int check(Function *function, Geometry size, uint64_t **parameters) {
    const char *end = strstr(function->entry, ".reqntid"), *line = function->entry;
    assert(size.grid[0] && size.grid[1] * size.grid[2] * size.block[1] * size.block[2] == 1);
    assert(size.shared <= function->shared_limit && size.block[0] == atoi(end + strlen(".reqntid")));
    for (int n = 0; (line = strstr(line + 1, ".param .u64 ")) && line < end; n++)
        if (!strncmp(line, ".param .u64 .ptr", 16)) assert((size_t)reach(*parameters[n], 0) % 16 == 0);
        else assert(llabs((int64_t)*parameters[n]) >> 32 < 1000); /* a ticket or a size, no address */
    return entered();
}

/* A kernel that may start early must wait by itself. */
static void overlap(Function *function) {
    const char *wait = strstr(function->entry, "griddepcontrol.wait"), *next = strstr(function->entry + 1, ".entry");
    assert(wait && (!next || wait < next));
    overlaps++;
}

int cuLaunchKernelEx(const Launch *launch, Function *function, uint64_t **parameters, void **extra) {
    assert(launch->stream);
    if (launch->count) assert(launch->attributes->id == 6 && launch->attributes->on), overlap(function);
    return check(function, launch->geometry, parameters);
}

int cuGraphCreate(void **out, unsigned flags) { return create(out); }
int cuGraphAddKernelNode_v2(Function **out, void *graph, void **after, size_t count, const Node *node) {
    *out = node->function;
    return check(node->function, node->geometry, node->parameters);
}
int cuGraphAddDependencies_v2(void *graph, Function **from, Function **to, const char *edge, size_t count) {
    assert(version >= 12030 && count == 1 && !memcmp(edge, "\1\0\1\0\0\0\0", 8));
    overlap(*to);
    return entered();
}
int cuGraphInstantiateWithFlags(void **out, void *graph, uint64_t flags) { return no_graphs ? INVALID : (graphs++, create(out)); }
int cuGraphDestroy(void *graph) { return destroy(); }
int cuGraphExecDestroy(void *graph) { return destroy(); }
int cuGraphLaunch(void *graph, void *stream) { assert(stream); replays++; return entered(); }
