// Runs a chain whose every task reads what other tasks wrote in the phase before, on pools that
// behave well and badly. Under ThreadSanitizer a missing barrier, or a shared scratch, is a race.
// The arguments are the pool's name and the most threads of a phase.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 60, CELLS = 97, MOST_THREADS = 64 };

static long mixed(const long *cells, long index) { return (3 * cells[index] + cells[(index + 41) % CELLS] + 1) % 1000003; }

// It adds, so that a task that runs twice shows.
static void mix_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    volatile long *own = TAKE(scratch, long, 1);
    *own = mixed((const long *)o->input, task);
    if (task % 16 == 0) nanosleep(&(struct timespec){0, 10000}, NULL);  // or one thread would take them all
    ((long *)o->output)[task] += *own;
}
EXPORT(mix, mix_task, CELLS)

typedef struct { Worker *work; void *team; long rank; } Start;
static void *start(void *given) {
    const Start *s = given;
    s->work(s->rank, s->rank + 1, s->team);
    return NULL;
}

static const char *pool;
static long forks;

static int32_t run_pool(int64_t first, int64_t end, int64_t grain, Worker *work, void *team) {
    forks++;
    if (!strcmp(pool, "inline")) {
        work(first, end, team);
    } else if (!strcmp(pool, "backwards")) {
        for (long rank = end; rank-- > first;) work(rank, rank + 1, team);
    } else {
        pthread_t threads[MOST_THREADS];
        Start starts[MOST_THREADS];
        for (long rank = end; rank-- > first;) {
            starts[rank] = (Start){work, team, rank};
            if (pthread_create(&threads[rank], NULL, start, &starts[rank])) abort();
        }
        EACH(rank, end) pthread_join(threads[rank], NULL);
    }
    return 0;
}

int main(int count, char **names) {
    static long cells[ROWS + 1][CELLS], scratch[MOST_THREADS];
    static Arguments arguments[ROWS];
    static Call rows[ROWS];
    const long most = atol(names[2]);
    pool = names[1], megapick_parallel_for = run_pool;
    EACH(i, CELLS) cells[0][i] = i;
    EACH(row, ROWS) {
        const long threads = row % 3 == 1 ? most : 1 + row % most;
        arguments[row] = (Arguments){.threads = threads, .scratch_bytes = sizeof(long), .steals_from = row % 2 && threads > 1};
        const void *at[8] = {megapick_mix, &arguments[row], cells[row], NULL, NULL, NULL, cells[row + 1], scratch};
        EACH(place, 8) rows[row][place][1] = (long)at[place];
    }
    megapick_chain(rows, ROWS, (long[]){0});
    long wrong = 0;
    EACH(row, ROWS) EACH(i, CELLS) wrong += cells[row + 1][i] != mixed(cells[row], i);
    printf("%ld wrong, %ld forks\n", wrong, forks);
}
