// Tasks on torch's own threads. With no OpenMP here, no second pool of threads can come about,
// and Apple's compiler can build the kernels.
//
// Every kernel, and every packer, is exported as
//     void name(Member *, const Arguments *, input, weight, bias, residual, output, scratch)
//     long plan_name(Arguments *)
// and is written as one `Task`. Python passes no member.
//
// A team is forked once, for one kernel or for a whole chain. Each member passes through all their
// phases. Any member may take any task, and a phase ends when its tasks are finished, not when all
// members have arrived. So nothing waits for a thread that has no core, or that the pool runs later.

#include <sched.h>
#include <time.h>

// The loader sets it to torch_parallel_for, of torch's stable C interface.
typedef void Worker(int64_t first, int64_t end, void *team);
int32_t (*megapick_parallel_for)(int64_t first, int64_t end, int64_t grain, Worker *, void *team);

// A kernel's function and its seven addresses, each as one of the bases and an offset.
// So one table of calls serves any arena, and many calls at once.
typedef long Call[SLOTS][2];

typedef struct { long value __attribute__((aligned(64))); } Counter;

typedef struct {
    const Call *calls;
    long count;
    const long *bases;
    Counter *shares;   // for each rank: the latest phase, and how many of its tasks are taken there
    Counter finished;  // tasks, of all phases
    Counter leader;    // 0 until a member has taken rank 0, and then its former rank + 1
    long has_failed;
} Team;

typedef struct {
    Team *team;
    long rank;          // which share it starts on, and which scratch is its own
    long phase, tasks;  // so far, the present phase included
    long call;          // of the chain
    long is_crowded;    // it ran none of the last phase's tasks, or twice its share, or stole after waiting
} Member;

typedef void Kernel(Member *, const Arguments *, const void *, const void *, const void *, const void *, void *, char *);
typedef void Tasks(const Arguments *, const Operands *, Scratch, long first, long end);

#define TASK_BITS 40  // of a share's counter
#define BITES_IN_A_SHARE 32
// In spins, of some tens of nanoseconds each.
#define SPINS_BEFORE_STEALING 256  // from members that are not its neighbours: they may have no core
#define SPINS_BEFORE_YIELDING 512  // to the member that it waits for, or to another request's
// Not every scheduler heeds a yield. But a sleeper is late for the next phase, so it sleeps soon only in a crowd.
#define YIELDS_BEFORE_SLEEPING(is_crowded) ((is_crowded) ? 4 : 1024)

// Where the next bite of a share begins; at `size` or beyond if none is left.
INLINE long take_bite(Counter *share, long phase, long size, long bite) {
    long seen = __atomic_load_n(&share->value, __ATOMIC_RELAXED), first;
    do {
        if (seen >> TASK_BITS > phase) return size;
        first = seen >> TASK_BITS == phase ? seen - (phase << TASK_BITS) : 0;
    } while (first < size && !__atomic_compare_exchange_n(&share->value, &seen, (phase << TASK_BITS) + first + bite, 1,
                                                          __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return first;
}

// A member starts on its own share, so that it takes the same tasks on every call and keeps their data
// in its cache. Then it goes on to its neighbours', since cores are seldom equally fast or free.
// Returns how many tasks it has run.
static long run_shares(Tasks *run, Member *m, const Arguments *a, const Operands *o, char *scratch, long tasks, long shares) {
    long done = 0;
    if (m->rank >= a->threads) return 0;  // it has no scratch
    const Scratch room = {(uintptr_t)scratch + a->shared_bytes + m->rank * a->scratch_bytes, (uintptr_t)scratch};
    EACH(turn, shares) {
        const long owner = (m->rank + turn) % a->threads, start = PART(tasks, owner, a->threads);
        const long size = PART(tasks, owner + 1, a->threads) - start, bite = 1 + size / (a->steals_from ? BITES_IN_A_SHARE : 1);
        for (long first; (first = take_bite(&m->team->shares[owner], m->phase, size, bite)) < size; done += MIN(bite, size - first))
            run(a, o, room, start + first, start + MIN(first + bite, size));
    }
    if (done) __atomic_fetch_add(&m->team->finished.value, done, __ATOMIC_RELEASE);
    return done;
}

// Rank 0 has a scratch in every phase, so some member must hold it. Returns what `leader` was.
static long try_to_lead(Member *m) {
    long former = 0;
    if (__atomic_compare_exchange_n(&m->team->leader.value, &former, m->rank + 1, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) m->rank = 0;
    return former;
}

static void run_phase(Tasks *run, Member *m, const Arguments *a, const Operands *o, char *scratch, long tasks) {
    m->phase++, m->tasks += tasks;
    const long done = run_shares(run, m, a, o, scratch, tasks, m->is_crowded ? a->threads : 1 + a->steals_from);
    if (m->rank < a->threads && tasks >= a->threads) m->is_crowded = !done || done >= 2 * CEIL_DIV(tasks, a->threads);
    for (long spins = 0; __atomic_load_n(&m->team->finished.value, __ATOMIC_ACQUIRE) < m->tasks; spins++) {
        if (spins == SPINS_BEFORE_STEALING) {
            if (m->rank >= a->threads) try_to_lead(m);
            if (run_shares(run, m, a, o, scratch, tasks, a->threads)) m->is_crowded = 1;
        }
        if (spins < SPINS_BEFORE_YIELDING) spin();
        else if (spins < SPINS_BEFORE_YIELDING + YIELDS_BEFORE_SLEEPING(m->is_crowded)) sched_yield();
        else nanosleep(&(struct timespec){0, 50000}, NULL);
    }
}

INLINE void *address_in(const Team *team, long call, int place) {
    return (void *)(team->bases[team->calls[call][place][0]] + team->calls[call][place][1]);
}

// If the pool gives it several ranks, the others' shares are stolen like those of any absent member.
static void run_member(int64_t rank, int64_t end, void *team) {
    Member m = {team, rank};
    const long leader = rank == 0 ? try_to_lead(&m) : 0;
    if (leader) m.rank = leader - 1;  // another was first, so the two swap
    for (; m.call < m.team->count; m.call++) {
        void *at[SLOTS];
        EACH(place, SLOTS) at[place] = address_in(team, m.call, place);
        ((Kernel *)at[FUNCTION])(&m, at[ARGUMENTS], at[INPUT], at[WEIGHT], at[BIAS], at[RESIDUAL], at[OUTPUT], at[SCRATCH]);
    }
}

// Runs consecutive kernels, such as those of a graph. Returns whether one has failed.
long megapick_chain(const Call *calls, long count, const long *bases) {
    Team team = {calls, count, bases};
    long size = 1;
    EACH(call, count) {
        const Arguments *a = address_in(&team, call, ARGUMENTS);
        do size = MAX(size, a->threads);
        while (a++->has_next);
    }
    Counter shares[size];
    EACH(rank, size) shares[rank].value = 0;
    team.shares = shares;
    if (size == 1) run_member(0, 1, &team);
    else megapick_parallel_for(0, size, 1, run_member, &team);
    return team.has_failed;
}

static void run_alone(const void *const addresses[SLOTS]) {
    Call call;
    EACH(place, SLOTS) call[place][0] = 0, call[place][1] = (long)addresses[place];
    megapick_chain(&call, 1, (long[]){0});
}

// For op_compile=True. The compiler then carries the values through the task.
#ifdef CONSTANT_ARGUMENTS
static const Arguments constant_arguments = CONSTANT_ARGUMENTS;
#define KNOWN(arguments) (&constant_arguments)
#else
#define KNOWN(arguments) (arguments)
#endif

// `count` is the number of tasks, in terms of the arguments `a`.
#define EXPORT(name, task, count) EXPORT_MEASURED(name, task, count, NULL)
#define EXPORT_WITH_SCRATCH(name, task, count) EXPORT_MEASURED(name, task, count, task)
#define EXPORT_MEASURED(name, task, count, measured)                                                                                  \
    static long name##_count(const Arguments *a) { return count; }                                                                    \
    __attribute__((nonnull)) static void name##_tasks(const Arguments *a, const Operands *o, Scratch scratch, long first, long end) { \
        for (long index = first; index < end; index++) task(KNOWN(a), o, &(Scratch){scratch.own, scratch.shared}, index);             \
    }                                                                                                                                 \
    long megapick_plan_##name(Arguments *a) { return plan(a, measured, name##_count); }                                               \
    void megapick_##name(Member *member, const Arguments *a, const void *input, const void *weight, const void *bias,                 \
                         const void *residual, void *output, char *scratch) {                                                         \
        if (!member) return run_alone((const void *[]){megapick_##name, a, input, weight, bias, residual, output, scratch});          \
        const Operands o = {input, weight, bias, residual, output, &member->team->has_failed};                                        \
        do run_phase(name##_tasks, member, a, &o, scratch, name##_count(a));                                                          \
        while (a++->has_next);                                                                                                        \
    }

// A packer also says how many `floats` it writes.
#define EXPORT_PACKER(name, task, count, floats) \
    EXPORT(name, task, count)                    \
    long megapick_floats_of_##name(const Arguments *a) { return floats; }
