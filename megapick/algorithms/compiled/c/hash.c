// NH, the universal hash of UMAC, twice over: 16 bytes for each block of the input. With two random
// keys, two different blocks give the same with a chance of at most 2^-64, whatever they hold.
// The keys are in `weight`, each as long as a block.

#define VECTORS_IN_A_BLOCK (HASHED_BYTES / (long)sizeof(vec))
#define HASH_BANDS 8  // a task takes the next block of each, for the reason that few_rows.c gives

static void hash_task(const Arguments *a, const Operands *o, Scratch *scratch, long first) {
    const long band = CEIL_DIV(a->blocks, HASH_BANDS), count = CEIL_DIV(a->blocks - first, band);
    const uvec *keys = (const uvec *)o->weight, *words[HASH_BANDS];  // missing ones repeat the last
    wide_vec sums[HASH_BANDS][2] = {0};
    EACH(b, HASH_BANDS) words[b] = (const uvec *)o->input + (first + MIN(b, count - 1) * band) * VECTORS_IN_A_BLOCK;
    EACH(i, VECTORS_IN_A_BLOCK) UNROLLED for (int b = 0; b < HASH_BANDS; b++) {
        __builtin_prefetch(words[b] + i + VECTORS_IN_A_BLOCK / 4);
        UNROLLED for (int k = 0; k < 2; k++) sums[b][k] += multiply_neighbours(words[b][i] + keys[k * VECTORS_IN_A_BLOCK + i]);
    }
    EACH(b, count) EACH(k, 2) {
        uint64_t total = 0;
        UNROLLED for (int lane = 0; lane < LANES / 2; lane++) total += sums[b][k][lane];
        ((uint64_t *)o->output)[2 * (first + b * band) + k] = total;
    }
}
EXPORT(hash, hash_task, CEIL_DIV(a->blocks, HASH_BANDS))
