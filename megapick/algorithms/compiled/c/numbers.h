// Between the numbers that a tensor holds and vectors of floats.

INLINE long bytes_in(const int dtype) { return dtype == FLOAT32 ? 4 : dtype == FLOAT64 ? 8 : 2; }

INLINE vec widen(const int dtype, const char *from, long count) {
    if (dtype == FLOAT32) return load_some((const float *)from, count);
    uint16_t padded[LANES];
    if (count < LANES) from = memcpy(memset(padded, 0, sizeof padded), from, 2 * count);
    return dtype == FLOAT16 ? load_float16(from) : load_bfloat16(from);
}

// The rest is for tensors in float32 or bfloat16, whose elements `at` counts.

INLINE vec get(long dtype, const void *tensor, long at, long count) {
    if (LIKELY(dtype == FLOAT32)) return load_some((const float *)tensor + at, count);
    return widen(BFLOAT16, (const char *)tensor + 2 * at, count);
}

INLINE float get_one(long dtype, const void *tensor, long at) {
    if (LIKELY(dtype == FLOAT32)) return ((const float *)tensor)[at];
    return (union { uint32_t bits; float value; }){(uint32_t)((const uint16_t *)tensor)[at] << 16}.value;
}

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

// Ties go to even. A NaN must have a clear low half.
INLINE vec rounded_to_bfloat16(vec v) { return (vec)(((words)v + 0x7fff + ((words)v >> 16 & 1)) & 0xffff0000); }

// Two bfloat16 numbers in each lane, from floats that hold them exactly.
INLINE vec paired(vec first, vec second) { return (vec)((words)first >> 16 | (words)second); }

INLINE halves to_bfloat16s(vec v) {
    return __builtin_convertvector((words)rounded_to_bfloat16(choose(v != v, splat(__builtin_nanf("")), v)) >> 16, halves);
}

INLINE void put(long dtype, void *tensor, long at, vec v, long count) {
    if (LIKELY(dtype == FLOAT32)) store_some((float *)tensor + at, v, count);
    else store_some_halves((uint16_t *)tensor + at, to_bfloat16s(v), count);
}

// As `get` and `put`, for kernels that multiply pairs, whose processors have instructions for this.
INLINE vec load_as(const int dtype, const void *tensor, long at, long count) {
#if HAS_PAIRS
    if (dtype == BFLOAT16) return load_some_bfloat16((const uint16_t *)tensor + at, count);
#endif
    return load_some((const float *)tensor + at, count);
}

INLINE void store_as(const int dtype, void *tensor, long at, vec v, long count) {
#if HAS_PAIRS
    if (dtype == BFLOAT16) return store_some_bfloat16((uint16_t *)tensor + at, v, count);
#endif
    store_some((float *)tensor + at, v, count);
}

// Sets `block[j]` to the j-th number of each of `rows` rows. What is missing is zero.
OUT_OF_LINE void get_transposed(long dtype, const void *tensor, long at, long stride, long rows, long count, vec *block) {
    vec lines[LANES];
    UNROLLED for (int r = 0; r < LANES; r++) lines[r] = LIKELY(r < rows) ? get(dtype, tensor, at + r * stride, count) : (vec){0};
    transpose(lines);
    UNROLLED for (int j = 0; j < LANES; j++) block[j] = lines[j];
}

#define EACH_VECTOR(c, count) for (long c = 0, lanes; lanes = MIN(LANES, (count) - c), c < (count); c += LANES)
