// A product with few rows, as dot products along the weight's own rows, its filters. The weight is read
// once, as it lies, in float32, float16 or bfloat16.
//
// A thread's share of the filters is cut into bands, and a task takes the next filter of each. So a band
// is one long stream: memory serves many of those quicker than one, or than short ones that share a page.

#define FETCH_DISTANCE 1024
#define FEW_ROWS (REGISTERS > 16 ? 6 : 2)
#define COLUMNS 4  // of the register tile, and so bands. A single row has the registers for LANES.

typedef void Dots(const char *input, long input_stride, const char *const *filters, long first, long end, vec *totals);

// The microkernel: totals[r][c] += the products of input row r and filter c, lane by lane, for whole
// vectors from the byte `first` to `end`.
INLINE void dot(const int dtype, const int rows, const int columns, const char *input, long input_stride,
                const char *const *filters, long first, long end, vec *totals) {
    vec sums[FEW_ROWS][LANES];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int c = 0; c < columns; c++) sums[r][c] = (vec){0};
    for (long k = first; k < end; k += LANES * bytes_in(dtype)) {
        vec inputs[FEW_ROWS];
        UNROLLED for (int r = 0; r < rows; r++) inputs[r] = widen(dtype, input + r * input_stride + k, LANES);
        UNROLLED for (int c = 0; c < columns; c++) {
            __builtin_prefetch(filters[c] + k + FETCH_DISTANCE);
            vec weight = widen(dtype, filters[c] + k, LANES);
            __asm__("" : "+" VECTOR_REGISTER(weight));  // loaded once, not once for each row
            UNROLLED for (int r = 0; r < rows; r++) sums[r][c] = add_product(sums[r][c], inputs[r], weight);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int c = 0; c < columns; c++) totals[r * columns + c] += sums[r][c];
}

// Height 0 stands for the wide tile of a single row.
#if FEW_ROWS == 6
#define EACH_HEIGHT(DO, dtype) DO(dtype, 0) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4) DO(dtype, 5) DO(dtype, 6)
#else
#define EACH_HEIGHT(DO, dtype) DO(dtype, 0) DO(dtype, 1) DO(dtype, 2)
#endif
#define EACH_DOT(DO) EACH_HEIGHT(DO, FLOAT32) EACH_HEIGHT(DO, BFLOAT16) EACH_HEIGHT(DO, FLOAT16)
#define DEFINE_DOT(dtype, rows)                                                                              \
    static void dot_##dtype##_##rows(const char *input, long stride, const char *const *filters, long first, \
                                     long end, vec *totals) {                                                \
        dot(dtype, MAX(rows, 1), rows ? COLUMNS : LANES, input, stride, filters, first, end, totals);        \
    }
#define NAME_DOT(dtype, rows) [dtype][rows] = dot_##dtype##_##rows,
EACH_DOT(DEFINE_DOT)
static Dots *const DOTS[3][FEW_ROWS + 1] = {EACH_DOT(NAME_DOT)};

// `count` elements of a tensor, from `at` on and `stride` apart.
INLINE vec gather(long dtype, const void *tensor, long at, long stride, long count) {
    union { vec floats; uint16_t halves[LANES]; } lanes = {0};
    if (dtype == FLOAT32) EACH(i, count) lanes.floats[i] = ((const float *)tensor)[at + i * stride];
    else EACH(i, count) lanes.halves[i] = ((const uint16_t *)tensor)[at + i * stride];
    return widen(dtype, (const char *)&lanes, LANES);
}

INLINE void scatter(long dtype, void *tensor, long at, long stride, long count, vec v) {
    if (dtype == FLOAT32) EACH(i, count) ((float *)tensor)[at + i * stride] = v[i];
    else EACH(i, count) ((uint16_t *)tensor)[at + i * stride] = dtype == FLOAT16 ? to_float16(v[i]) : to_bfloat16(v[i]);
}

// In shorter bands too much of the wide tile would only repeat the last filter.
INLINE int is_wide(const Arguments *a) { return a->out_size[X] == 1 && a->filters >= 4 * LANES * a->threads; }
INLINE long band_length(const Arguments *a) { return CEIL_DIV(a->filters, a->threads * (is_wide(a) ? LANES : COLUMNS)); }

INLINE void multiply_filters(const int columns, const Arguments *a, const Operands *o, long task) {
    const long band = band_length(a), first = task / band * band * columns + task % band;
    if (first >= a->filters) return;
    const long count = MIN(columns, CEIL_DIV(a->filters - first, band));
    const long dtype = a->dtype, size = bytes_in(dtype), input_stride = a->channels * size;
    const long rest = a->channels % LANES, whole = input_stride - rest * size, k_block = LONGEST_K_BLOCK * LANES * size;
    const Epilogue e = scaling_epilogue(a, o);
    const vec scale = e.scale ? gather(FLOAT32, e.scale, first, band, count) : splat(1);
    const vec shift = e.scale ? gather(FLOAT32, e.shift, first, band, count) : e.bias ? gather(dtype, e.bias, first, band, count) : (vec){0};
    const char *filters[LANES];  // missing ones repeat the last
    EACH(c, columns) filters[c] = (const char *)o->weight + (first + MIN(c, count - 1) * band) * a->weight_filter * size;
    for (long row = 0, tiles = CEIL_DIV(a->out_size[X], FEW_ROWS), rows; tiles; tiles--, row += rows) {
        const char *input = (const char *)o->input + row * input_stride;
        vec totals[MAX(FEW_ROWS * COLUMNS, LANES)], grand[MAX(FEW_ROWS * COLUMNS, LANES)];
        rows = (a->out_size[X] - row) / tiles;
        EACH(i, rows * columns) totals[i] = (vec){0};
        for (long k = 0; k < whole; k += k_block) {
            if (k == k_block) EACH(i, rows * columns) grand[i] = (vec){0};
            if (k) EACH(i, rows * columns) carry(&grand[i], &totals[i]);
            DOTS[dtype][columns == COLUMNS ? rows : 0](input, input_stride, filters, k, MIN(k + k_block, whole), totals);
        }
        if (whole > k_block) EACH(i, rows * columns) totals[i] += grand[i];
        EACH(r, rows) {
            const long at = (row + r) * a->filters + first;
            if (rest) {
                const vec last = widen(dtype, input + r * input_stride + whole, rest);
                EACH(c, count) totals[r * columns + c] += last * widen(dtype, filters[c] + whole, rest);
            }
            vec sums = {0};
            UNROLLED for (int c = 0; c < columns; c++) sums[c] = sum_of_lanes(totals[r * columns + c]);
            sums = madd(sums, scale, shift);
            if (o->residual) sums += gather(dtype, o->residual, at, band, count);
            scatter(dtype, o->output, at, band, count, activate(&e, sums));
        }
    }
}

static void few_rows_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    if (is_wide(a)) multiply_filters(LANES, a, o, task);
    else multiply_filters(COLUMNS, a, o, task);
}
EXPORT(few_rows, few_rows_task, a->threads * band_length(a))
