// Tasks on torch's own threads. With no OpenMP here, no second pool of threads can come about,
// and Apple's compiler can build the kernels.
//
// Every kernel, and every packer, is exported as
//     void name(const Arguments *, input, weight, bias, residual, output, scratch)
// and is written as one task: function(const Arguments *, const Operands *, char *scratch, long task).

// The loader sets it to torch_parallel_for, of torch's stable C interface.
typedef void Worker(int64_t first, int64_t end, void *job);
int32_t (*megapick_parallel_for)(int64_t first, int64_t end, int64_t grain, Worker *, void *job);

typedef struct {
    const Arguments *arguments;
    Operands operands;
    char *scratch;
    long next __attribute__((aligned(64)));
} Job;

// For op_compile=True. The compiler then carries the values through the task.
#ifdef CONSTANT_ARGUMENTS
static const Arguments constant_arguments = CONSTANT_ARGUMENTS;
#define ARGUMENTS_OF(job) (&constant_arguments)
#else
#define ARGUMENTS_OF(job) ((job)->arguments)
#endif

// With EVEN_SHARES a thread takes the same tasks on every call, and keeps their data in its cache.
// With ON_DEMAND it takes the next that is left, which suits tasks of unequal length.
#define EVEN_SHARES(task, count) \
    for (long task = PART(count, thread, a->threads), stop = PART(count, thread + 1, a->threads); task < stop; task++)
#define ON_DEMAND(task, count) \
    for (long task; (task = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < (count);)

// `count` is the number of tasks, in terms of the arguments `a`.
#define EXPORT(name, function, schedule, count)                                                    \
    static void name##_worker(int64_t first, int64_t end, void *shared) {                          \
        Job *job = shared;                                                                         \
        const Arguments *a = ARGUMENTS_OF(job);                                                    \
        const long tasks = count;                                                                  \
        for (long thread = first; thread < end; thread++)                                          \
            schedule(task, tasks)                                                                  \
                function(a, &job->operands, job->scratch + thread * a->scratch_bytes, task);       \
    }                                                                                              \
    void megapick_##name(const Arguments *a, const void *input, const void *weight, const void *bias, \
                         const void *residual, void *output, char *scratch) {                      \
        do megapick_parallel_for(0, a->threads, 1, name##_worker,                                  \
                                 &(Job){a, {input, weight, bias, residual, output}, scratch, 0});  \
        while (a++->has_next);                                                                     \
    }

// The next part of a thread's scratch, in whole cache lines.
#define TAKE(scratch, type, count) ((type *)take_bytes(&(scratch), sizeof(type) * (count)))
INLINE void *take_bytes(char **scratch, long bytes) {
    char *part = *scratch;
    *scratch += CEIL_DIV(bytes, 64) * 64;
    return part;
}

// Runs the consecutive kernels of a graph. A row is the function and its seven addresses.
void megapick_chain(void **row, long rows) {
    typedef void Kernel(const Arguments *, const void *, const void *, const void *, const void *, void *, char *);
    for (; rows--; row += 8) ((Kernel *)row[0])(row[1], row[2], row[3], row[4], row[5], row[6], row[7]);
}
