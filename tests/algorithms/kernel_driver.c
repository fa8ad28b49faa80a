// Runs one kernel of the library in a process of its own, for a sanitizer or an emulator.
// The arguments name the kernel and its packer. Standard input holds, each after its size: the
// Arguments, the input, the weight, the bias and the residual; then only the sizes of the packed
// weight, the scratch and the output. The output goes to standard output.

#include <stdio.h>
#include <stdlib.h>

#define NAMED(name) {#name, megapick_##name},
static const struct { const char *name; Kernel *function; } EXPORTED[] = {EACH_EXPORTED(NAMED)};

static Kernel *named(const char *name) {
    for (int i = 0;; i++)
        if (!strcmp(EXPORTED[i].name, name)) return EXPORTED[i].function;
}

static int32_t in_turn(int64_t first, int64_t end, int64_t grain, Worker *work, void *job) {
    for (int64_t thread = end; thread-- > first;) work(thread, thread + 1, job);
    return 0;
}

static long size;

// What is not given is NaNs, so that reading it shows.
static void *next_buffer(int is_given) {
    if (fread(&size, sizeof size, 1, stdin) != 1) abort();
    void *buffer = size ? memset(malloc(size), 0xff, size) : NULL;
    if (size && is_given && fread(buffer, size, 1, stdin) != 1) abort();
    return buffer;
}

int main(int count, char **names) {
    void *buffers[8];
    EACH(i, 8) buffers[i] = next_buffer(i < 5);
    megapick_parallel_for = in_turn;
    if (count > 2) named(names[2])(NULL, buffers[0], NULL, buffers[2], NULL, NULL, buffers[5], NULL);
    named(names[1])(NULL, buffers[0], buffers[1], buffers[count > 2 ? 5 : 2], buffers[3], buffers[4], buffers[7], buffers[6]);
    return fwrite(buffers[7], size, 1, stdout) != 1;
}
