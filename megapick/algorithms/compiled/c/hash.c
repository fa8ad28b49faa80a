// NH, the universal hash of UMAC, twice over: 16 bytes for each block of the input. With two random
// keys, two different blocks give the same with a chance of at most 2^-64, whatever they hold.
// The keys are in `weight`, each as long as a block.

#define VECTORS_IN_A_BLOCK (4096 / (long)sizeof(vec))  // as in hashing.py

static void hash_task(const Arguments *a, const Operands *o, char *scratch, long block) {
    const uvec *words = (const uvec *)o->input + block * VECTORS_IN_A_BLOCK, *keys = (const uvec *)o->weight;
    wide_vec sums[2] = {0};
    EACH(i, VECTORS_IN_A_BLOCK) {
        __builtin_prefetch(words + i + VECTORS_IN_A_BLOCK, 0, 2);
        UNROLLED for (int k = 0; k < 2; k++) sums[k] += multiply_neighbours(words[i] + keys[k * VECTORS_IN_A_BLOCK + i]);
    }
    UNROLLED for (int k = 0; k < 2; k++) {
        uint64_t total = 0;
        UNROLLED for (int lane = 0; lane < LANES / 2; lane++) total += sums[k][lane];
        ((uint64_t *)o->output)[2 * block + k] = total;
    }
}
EXPORT(hash, hash_task, a->blocks)
