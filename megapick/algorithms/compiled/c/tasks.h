// What a task is given. `Arguments`, the details and their enums are declared by contract.py.

enum { Z, Y, X };

// The bias and the residual may be null. A kernel writes all of the output. The elements are `a->dtype`'s,
// or the kernel's own. Gradients and BatchNorm write their sums over each channel through `bias`.
typedef struct {
    const float *input, *weight, *bias, *residual;
    float *output;
    long *has_failed;  // set for an index that is out of range
} Operands;

// What a kernel that is no convolution is told besides.
INLINE const void *details_of(const Arguments *a) {
    while (a->has_next) a++;
    return a + 1;
}

// The next free addresses: of a thread's own scratch, and of that which all share through all phases.
//
// A task begins by taking its parts, in sizes that follow from the arguments alone. It is run
// once with no operands, and stops there: that measures the scratch.
typedef struct { uintptr_t own, shared; } Scratch;

INLINE int is_measuring(const Operands *o) { return !o; }

// In whole cache lines.
INLINE void *take_bytes(uintptr_t *next, long bytes) {
    const uintptr_t part = *next;
    *next += CEIL_DIV(bytes, 64) * 64;
    return (void *)part;
}

#define TAKE(scratch, type, count) ((type *)take_bytes(&(scratch)->own, sizeof(type) * (count)))
#define TAKE_SHARED(scratch, type, count) ((type *)take_bytes(&(scratch)->shared, sizeof(type) * (count)))

typedef void Task(const Arguments *, const Operands *, Scratch *, long index);

// Fills in the phases' scratch, and leaves none more threads than tasks. Returns all the bytes of the scratch.
static long plan(Arguments *phases, Task *measured, long (*count_tasks)(const Arguments *)) {
    long own = 0, shared = 0;
    Arguments *a = phases;
    do {
        Scratch scratch = {0};
        a->threads = MAX(1, MIN(a->threads, count_tasks(a)));
        if (measured) measured(a, NULL, &scratch, 0);
        a->scratch_bytes = scratch.own;
        own = MAX(own, a->threads * a->scratch_bytes), shared = MAX(shared, (long)scratch.shared);
    } while (a++->has_next);
    while (a > phases) (--a)->shared_bytes = shared;
    return shared + own;
}
