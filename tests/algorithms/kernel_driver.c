// Runs one kernel of the library in a process of its own, for a sanitizer or an emulator.
// The arguments name the kernel and its packer. Standard input holds, each after its size: the
// Arguments, the input, the weight, the bias and the residual; then only the size of the output.
// The scratch and the packed weight are as large as this build says. The output goes to standard output.

#include <stdio.h>
#include <stdlib.h>

typedef struct { const char *name; Kernel *run; long (*plan)(Arguments *); long (*floats)(const Arguments *); } Exported;
#define KERNEL(name) {#name, megapick_##name, megapick_plan_##name},
#define PACKER(name) {#name, megapick_##name, megapick_plan_##name, megapick_floats_of_##name},
static const Exported EXPORTED[] = {EACH_EXPORTED};

static Exported named(const char *name) {
    for (int i = 0;; i++)
        if (!strcmp(EXPORTED[i].name, name)) return EXPORTED[i];
}

static int32_t in_turn(int64_t first, int64_t end, int64_t grain, Worker *work, void *job) {
    for (int64_t thread = end; thread-- > first;) work(thread, thread + 1, job);
    return 0;
}

// NaNs, so that reading what was never written shows.
static void *poisoned(long bytes) { return bytes ? memset(malloc(bytes), 0xff, bytes) : NULL; }

static long size;

static void *next_buffer(int is_given) {
    if (fread(&size, sizeof size, 1, stdin) != 1) abort();
    void *buffer = poisoned(size);
    if (size && is_given && fread(buffer, size, 1, stdin) != 1) abort();
    return buffer;
}

static void *pack(Exported packer, Arguments *phases, const void *weight) {
    long floats = 0;
    Arguments *a = phases;
    do floats = (a->packed_start = a->stage ? 0 : floats) + packer.floats(a);
    while (a++->has_next);
    void *packed = poisoned(sizeof(float) * floats);
    packer.run(NULL, phases, NULL, weight, NULL, NULL, packed, NULL);
    return packed;
}

int main(int count, char **names) {
    void *buffers[6];
    EACH(i, 6) buffers[i] = next_buffer(i < 5);
    megapick_parallel_for = in_turn;
    const Exported kernel = named(names[1]);
    void *scratch = poisoned(kernel.plan(buffers[0]));
    if (count > 2) buffers[2] = pack(named(names[2]), buffers[0], buffers[2]);
    kernel.run(NULL, buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], buffers[5], scratch);
    return fwrite(buffers[5], size, 1, stdout) != 1;
}
