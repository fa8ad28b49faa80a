// Vectors of LANES floats. The compiler maps them to AVX-512, AVX2 or NEON.

#if defined(PLAIN_POINTERS) && !defined(__clang__)
// gcc would give each row of an inner loop a pointer of its own, and run out of registers.
#pragma GCC optimize("no-ivopts")
#endif

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define EACH(i, count) for (long i = 0; i < (count); i++)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));

#if LANES == 16
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif

#ifdef __clang__
#define INTERLEAVE(a, b, halves) __builtin_shufflevector(a, b, halves)
#else
#define INTERLEAVE(a, b, halves) __builtin_shuffle(a, b, (ivec){halves})
#endif

INLINE vec load(const float *from) { return *(const vec *)from; }

// The first `count` lanes, and zeros. No memory past them is touched.
INLINE vec load_some(const float *from, long count) {
#if LANES == 16 && defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    return __builtin_ia32_loadups512_mask(from, (vec){0}, (1u << count) - 1);
#else
    if (count == LANES) return load(from);
    vec v = {0};
    memcpy(&v, from, count * sizeof(float));
    return v;
#endif
}

INLINE void store_some(float *to, vec v, long count) {
#if LANES == 16 && defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
    __builtin_ia32_storeups512_mask(to, v, (1u << count) - 1);
#else
    if (count == LANES) *(vec *)to = v;
    else memcpy(to, &v, count * sizeof(float));
#endif
}

// A perfect shuffle, done log2(LANES) times, is a transposition.
INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int done = 1; done < LANES; done *= 2) {
        vec mixed[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = INTERLEAVE(rows[i], rows[i + LANES / 2], LOW_HALVES);
            mixed[2 * i + 1] = INTERLEAVE(rows[i], rows[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

INLINE float sum_of_lanes(vec v) {
    UNROLLED for (int done = 1; done < LANES; done *= 2)
        v = INTERLEAVE(v, v, LOW_HALVES) + INTERLEAVE(v, v, HIGH_HALVES);
    return v[0];
}

// The constraint that names a vector register in an `asm` statement.
#if defined(__aarch64__)
#define VECTOR_REGISTER "w"
#else
#define VECTOR_REGISTER "v"
#endif
