// Tasks on torch's own threads. With no OpenMP here, no second pool of threads can come about,
// and Apple's compiler can build the kernels.
//
// Every kernel, and every packer, is exported as
//     void name(const Arguments *, input, weight, bias, residual, output, scratch)
// and is written as one task: function(const Arguments *, const Operands *, char *scratch, long task).

// The loader sets it to torch_parallel_for, of torch's stable C interface.
typedef void Worker(int64_t first, int64_t end, void *job);
int32_t (*megapick_parallel_for)(int64_t first, int64_t end, int64_t grain, Worker *, void *job);

typedef struct { long taken __attribute__((aligned(64))); } Share;

typedef struct {
    const Arguments *arguments;
    Operands operands;
    char *scratch;
    Share *shares;  // of the tasks, one for each thread
} Job;

// For op_compile=True. The compiler then carries the values through the task.
#ifdef CONSTANT_ARGUMENTS
static const Arguments constant_arguments = CONSTANT_ARGUMENTS;
#define ARGUMENTS_OF(job) (&constant_arguments)
#else
#define ARGUMENTS_OF(job) ((job)->arguments)
#endif

// A thread starts on its own share, so that it takes the same tasks on every call and keeps their data
// in its cache. Then it may help its neighbours, since cores are seldom equally fast or free.
#define BITES_IN_A_SHARE 32

typedef void Task(const Arguments *, const Operands *, char *scratch, long task);

INLINE void work(Task *task, const Job *job, const Arguments *a, long tasks, long thread) {
    EACH(turn, 1 + a->steals_from) {
        const long owner = (thread + turn) % a->threads;
        const long first = PART(tasks, owner, a->threads), end = PART(tasks, owner + 1, a->threads);
        const long bite = 1 + (end - first) / (a->steals_from ? BITES_IN_A_SHARE : 1);
        for (long at; (at = first + __atomic_fetch_add(&job->shares[owner].taken, bite, __ATOMIC_RELAXED)) < end;)
            EACH(i, MIN(bite, end - at)) task(a, &job->operands, job->scratch + thread * a->scratch_bytes, at + i);
    }
}

static void run_phases(Worker *worker, const Arguments *a, Operands operands, char *scratch) {
    operands.shared = a->shared_bytes ? scratch + a->threads * a->scratch_bytes : NULL;
    do {
        Share shares[a->threads];
        EACH(thread, a->threads) shares[thread].taken = 0;
        megapick_parallel_for(0, a->threads, 1, worker, &(Job){a, operands, scratch, shares});
    } while (a++->has_next);
}

// `count` is the number of tasks, in terms of the arguments `a`.
#define EXPORT(name, task, count)                                                                     \
    static void name##_worker(int64_t first, int64_t end, void *job) {                                \
        const Arguments *a = ARGUMENTS_OF((Job *)job);                                                \
        for (long thread = first; thread < end; thread++) work(task, job, a, count, thread);          \
    }                                                                                                 \
    void megapick_##name(const Arguments *a, const void *input, const void *weight, const void *bias, \
                         const void *residual, void *output, char *scratch) {                         \
        run_phases(name##_worker, a, (Operands){input, weight, bias, residual, output}, scratch);     \
    }

// The next part of a thread's scratch, in whole cache lines.
#define TAKE(scratch, type, count) ((type *)take_bytes(&(scratch), sizeof(type) * (count)))
INLINE void *take_bytes(char **scratch, long bytes) {
    char *part = *scratch;
    *scratch += CEIL_DIV(bytes, 64) * 64;
    return part;
}

// Runs the consecutive kernels of a graph. A row is the function and its seven addresses, each as
// one of the bases and an offset. So one table serves any arena, and many calls at once.
void megapick_chain(const long (*row)[2], long rows, const long *bases) {
    typedef void Kernel(const Arguments *, const void *, const void *, const void *, const void *, void *, char *);
    for (void *at[8]; rows--; row += 8) {
        EACH(i, 8) at[i] = (void *)(bases[row[i][0]] + row[i][1]);
        ((Kernel *)at[0])(at[1], at[2], at[3], at[4], at[5], at[6], at[7]);
    }
}
