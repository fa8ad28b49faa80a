// Tasks on torch's own threads. With no OpenMP here, no second pool of threads can come about,
// and Apple's compiler can build the kernels.
//
// A kernel exports run(input, weight, bias, residual, output, scratch), where `scratch` holds
// SCRATCH_BYTES for each of THREADS, and perhaps pack(weight, packed). It writes one task of each
// as a function that takes the task's number last, and then names it in DEFINE_RUN or DEFINE_PACK.

#ifndef SCRATCH_BYTES
#define SCRATCH_BYTES 0
#endif

// The loader sets it to torch_parallel_for, of torch's stable C interface.
typedef void Worker(int64_t first, int64_t end, void *job);
int32_t (*megapick_parallel_for)(int64_t first, int64_t end, int64_t grain, Worker *, void *job);

typedef struct {
    const void *input, *weight, *bias, *residual;
    void *output;
    char *scratch;
    long next __attribute__((aligned(64)));
} Job;

// With EVEN_SHARES a thread takes the same tasks on every call, and keeps their data in its cache.
// With ON_DEMAND it takes the next that is left, which suits tasks of unequal length.
#define EVEN_SHARES(task, count) \
    for (long task = (count) * thread / THREADS, stop = (count) * (thread + 1) / THREADS; task < stop; task++)
#define ON_DEMAND(task, count) \
    for (long task; (task = __atomic_fetch_add(&((Job *)shared)->next, 1, __ATOMIC_RELAXED)) < (count);)

#define DEFINE_WORKER(name, schedule, count, call)                     \
    static void name(int64_t first, int64_t end, void *shared) {       \
        const Job job = {((Job *)shared)->input, ((Job *)shared)->weight, ((Job *)shared)->bias, \
                         ((Job *)shared)->residual, ((Job *)shared)->output, ((Job *)shared)->scratch}; \
        for (long thread = first; thread < end; thread++) schedule(task, count) call; \
    }

#define DEFINE_RUN(function, schedule, count)                                                    \
    DEFINE_WORKER(run_tasks, schedule, count,                                                    \
                  function(job.input, job.weight, job.bias, job.residual, job.output,            \
                           job.scratch + thread * SCRATCH_BYTES, task))                          \
    void run(const void *input, const void *weight, const void *bias, const void *residual,      \
             void *output, char *scratch) {                                                      \
        megapick_parallel_for(0, THREADS, 1, run_tasks,                                          \
                              &(Job){input, weight, bias, residual, output, scratch});           \
    }

#define DEFINE_PACK(function, count)                                                             \
    DEFINE_WORKER(pack_tasks, EVEN_SHARES, count, function(job.weight, job.output, task))        \
    void pack(const void *weight, void *packed) {                                                \
        megapick_parallel_for(0, THREADS, 1, pack_tasks, &(Job){.weight = weight, .output = packed}); \
    }
