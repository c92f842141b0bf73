/* com.example.Gamma: a sample of the gamma distribution for each shape parameter, by the method of
 * Marsaglia and Tsang. Its attributes are `scale`, 1 by default, and `seed`, 0 by default.
 *
 *   cc -O2 -shared -fPIC -I plugin/include plugin/examples/gamma.c -o libgamma.so -lm
 */
#include <math.h>
#include <string.h>

#include "anyshape_op.h"

/* Elements in a task: some tens of microseconds of work. */
#define RUN 1024

typedef struct job {
    const float *shapes;
    float *samples;
    size_t count;
    double scale;
    uint64_t key;
} job;

/* SplitMix64. */
static uint64_t next(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}

static uint64_t mix(uint64_t key, uint64_t number) {
    uint64_t state = next(&key) + number;
    return next(&state);
}

/* Above 0 and at most 1, so that it has a logarithm. */
static double uniform(uint64_t *state) { return (double)((next(state) >> 11) + 1) * 0x1p-53; }

static double normal(uint64_t *state) {
    double radius = sqrt(-2 * log(uniform(state)));
    return radius * cos(6.283185307179586 * uniform(state));
}

static double sample(double shape, uint64_t *state) {
    if (shape < 1) {
        double larger = sample(shape + 1, state);
        return larger * pow(uniform(state), 1 / shape);
    }
    double d = shape - 1.0 / 3, c = 1 / sqrt(9 * d);
    for (;;) {
        double x = normal(state), root = 1 + c * x, v = root * root * root;
        if (v > 0 && log(uniform(state)) < x * x / 2 + d * (1 - v + log(v))) return d * v;
    }
}

/* Each element has a generator of its own, so the threads do not change the result. */
static void fill(void *data, size_t thread, size_t begin, size_t end) {
    const job *job = data;
    (void)thread;
    for (size_t i = begin * RUN; i < end * RUN && i < job->count; i++) {
        uint64_t state = mix(job->key, i);
        job->samples[i] = (float)(job->scale * sample(job->shapes[i], &state));
    }
}

static int run(const anyshape_op_host *host, anyshape_op_call *call, void *state) {
    anyshape_op_tensor shapes, samples;
    double scale = 1, seed = 0;
    uint64_t seed_bits;
    (void)state;
    if (anyshape_op_number(host, call, "scale", &scale) || anyshape_op_number(host, call, "seed", &seed) ||
        host->input(call, 0, &shapes) || host->output(call, 0, &samples))
        return 1;
    if (!(scale > 0)) return host->fail(call, "`scale` must be positive");
    memcpy(&seed_bits, &seed, sizeof seed_bits);
    job job = {shapes.data, samples.data, shapes.count, scale, mix(seed_bits, host->call_number(call))};
    for (size_t i = 0; i < job.count; i++)
        if (!(job.shapes[i] > 0 && isfinite(job.shapes[i])))
            return host->fail(call, "a shape parameter must be positive and finite");
    host->parallel(call, (job.count + RUN - 1) / RUN, fill, &job);
    return 0;
}

uint32_t anyshape_op_register(const anyshape_op_host *host, anyshape_op_registry *registry) {
    static const anyshape_op op = {.name = "com.example.Gamma", .signature = "f32[...] -> f32[...]", .run = run};
    if (host->version == ANYSHAPE_OP_VERSION) host->add(registry, &op);
    return ANYSHAPE_OP_VERSION;
}
