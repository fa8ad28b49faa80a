// A product with few rows, as dot products along the weight's own rows. The weight is read once,
// as it lies, in float32, float16 or bfloat16. ROWS x COLUMNS sums are kept in registers.

#if defined(FLOAT32)
typedef float element;
INLINE vec widen(const element *from) { return load(from); }
INLINE element narrow(float value) { return value; }

#elif defined(BFLOAT16)
typedef uint16_t element;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
INLINE vec widen(const element *from) {
#if LANES == 16 && defined(__AVX512F__) && !defined(__clang__)
    // gcc would convert the two halves apart.
    typedef short shorts __attribute__((vector_size(32), aligned(2)));
    return (vec)(__builtin_ia32_pmovzxwd512_mask(*(const shorts *)from, (ivec){0}, -1) << 16);
#else
    return (vec)(__builtin_convertvector(*(const halves *)from, ivec) << 16);
#endif
}
INLINE element narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

#else
typedef _Float16 element;
typedef short shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
INLINE vec widen(const element *from) {
#if LANES == 16 && defined(__AVX512F__)
    return __builtin_ia32_vcvtph2ps512_mask(*(const shorts *)from, (vec){0}, -1, 4);
#elif LANES == 8 && defined(__F16C__)
    return __builtin_ia32_vcvtph2ps256(*(const shorts *)from);
#else
    vec v;
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = from[i];
    return v;
#endif
}
INLINE element narrow(float value) { return value; }
#endif

INLINE vec widen_some(const element *from, long count) {
    if (count == LANES) return widen(from);
    element padded[LANES] = {0};
    memcpy(padded, from, count * sizeof(element));
    return widen(padded);
}

INLINE void accumulate(vec sums[ROWS][COLUMNS], const element *input, const element *weight,
                       long count) {
    vec columns[COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
        __builtin_prefetch(weight + (c + COLUMNS) * WEIGHT_STRIDE, 0, 2);
        columns[c] = widen_some(weight + c * WEIGHT_STRIDE, count);
    }
    UNROLLED for (int r = 0; r < ROWS; r++) {
        vec row = widen_some(input + r * DEPTH, count);
        __asm__("" : "+" VECTOR_REGISTER(row));  // loaded once, not once for each column
        UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] += row * columns[c];
    }
}

INLINE void run_task(const element *input, const element *weight, const element *bias,
                     const element *residual, element *output, char *scratch, long block) {
    for (long group = 0; group < CEIL_DIV(ALL_ROWS, ROWS); group++) {
        // A last, partial block moves back to overlap its neighbour, and stores only its own.
        long column = MIN(block * COLUMNS, ALL_COLUMNS - COLUMNS);
        long row = MIN(group * ROWS, ALL_ROWS - ROWS);
        const element *rows = input + row * DEPTH, *columns = weight + column * WEIGHT_STRIDE;
        enum { STEPS = CEIL_DIV(DEPTH, LANES), LENGTH = STRETCH(STEPS, 1) * LANES };
        Total by_lane[ROWS][COLUMNS];
        EACH_STRETCH(start, DEPTH, LENGTH) {
            vec sums[ROWS][COLUMNS] = {0};
            long k = start, end = MIN(start + LENGTH, DEPTH);
            for (; k + LANES <= end; k += LANES) accumulate(sums, rows + k, columns + k, LANES);
            if (DEPTH % LANES && k < end) accumulate(sums, rows + k, columns + k, DEPTH % LANES);
            GATHER(by_lane, sums, ROWS, COLUMNS, start == 0, STEPS);
        }
        float totals[ROWS][COLUMNS];
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int c = 0; c < COLUMNS; c++) totals[r][c] = sum_of_lanes(by_lane[r][c].sum);
        for (long r = group * ROWS - row; r < ROWS; r++)
            for (long c = block * COLUMNS - column; c < COLUMNS; c++) {
                long at = (row + r) * ALL_COLUMNS + column + c;
                float total = totals[r][c];
                if (HAS_BIAS) total += widen_some(bias + column + c, 1)[0];
                if (HAS_RESIDUAL) total += widen_some(residual + at, 1)[0];
                output[at] = narrow(activate((vec){total})[0]);
            }
    }
}
DEFINE_RUN(run_task, EVEN_SHARES, CEIL_DIV(ALL_COLUMNS, COLUMNS))
