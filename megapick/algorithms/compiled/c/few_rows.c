// A product with few rows, as dot products along the weight's own rows. The weight is read once,
// as it lies, in float32, float16 or bfloat16. A task takes COLUMNS of its rows.

#define COLUMNS 4
#define FETCH_DISTANCE 1024
#define FEW_ROWS (REGISTERS > 16 ? 6 : 2)

typedef void Dots(const char *input, long input_step, const char *const *columns, long column_step, long first, long end, vec *totals);

// The microkernel: totals[r][c] += the products of input row r and column c, lane by lane, for whole
// vectors from the byte `first` to `end`.
INLINE void dot(const int dtype, const int rows, const char *input, long input_step, const char *const *columns,
                long column_step, long first, long end, vec *totals) {
    vec sums[FEW_ROWS][COLUMNS];
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = (vec){0};
    // The prefetch runs along the column, and on into the next task's. From further away, it is slower.
    const long near = MIN(FETCH_DISTANCE, input_step), turn = input_step - near, far = COLUMNS * column_step - turn;
    for (long k = first; k < end; k += LANES * bytes_in(dtype)) {
        const long ahead = k < turn ? near : far;
        vec weights[COLUMNS];
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            __builtin_prefetch(columns[c] + k + ahead, 0, 2);
            weights[c] = widen(dtype, columns[c] + k, LANES);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            vec row = widen(dtype, input + r * input_step + k, LANES);
            __asm__("" : "+" VECTOR_REGISTER(row));  // loaded once, not once for each column
            UNROLLED for (int c = 0; c < COLUMNS; c++) sums[r][c] = add_product(sums[r][c], row, weights[c]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int c = 0; c < COLUMNS; c++) totals[r * COLUMNS + c] += sums[r][c];
}

#if FEW_ROWS == 6
#define EACH_HEIGHT(DO, dtype) DO(dtype, 1) DO(dtype, 2) DO(dtype, 3) DO(dtype, 4) DO(dtype, 5) DO(dtype, 6)
#else
#define EACH_HEIGHT(DO, dtype) DO(dtype, 1) DO(dtype, 2)
#endif
#define EACH_DOT(DO) EACH_HEIGHT(DO, FLOAT32) EACH_HEIGHT(DO, BFLOAT16) EACH_HEIGHT(DO, FLOAT16)
#define DEFINE_DOT(dtype, rows)                                                                          \
    static void dot_##dtype##_##rows(const char *input, long step, const char *const *columns,             \
                                     long column_step, long first, long end, vec *totals) {              \
        dot(dtype, rows, input, step, columns, column_step, first, end, totals);                         \
    }
#define NAME_DOT(dtype, rows) [dtype][rows] = dot_##dtype##_##rows,
EACH_DOT(DEFINE_DOT)
static Dots *const DOTS[3][FEW_ROWS + 1] = {EACH_DOT(NAME_DOT)};

static void few_rows_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long dtype = a->dtype, size = bytes_in(dtype), first = task * COLUMNS, count = MIN(COLUMNS, a->filters - first);
    const long input_step = a->channels * size, weight_step = a->weight_filter * size;
    const long rest = a->channels % LANES, whole = input_step - rest * size, stretch = LONGEST_STRETCH * LANES * size;
    const Epilogue e = epilogue_of(o, a->activation);
    const vec bias = o->bias ? widen(dtype, (const char *)o->bias + first * size, count) : (vec){0};
    const char *columns[COLUMNS];  // missing ones repeat the last
    EACH(c, COLUMNS) columns[c] = (const char *)o->weight + (first + MIN(c, count - 1)) * weight_step;
    for (long row = 0, tiles = CEIL_DIV(a->out_size[X], FEW_ROWS), rows; tiles; tiles--, row += rows) {
        const char *input = (const char *)o->input + row * input_step;
        vec totals[FEW_ROWS * COLUMNS], grand[FEW_ROWS * COLUMNS];
        rows = (a->out_size[X] - row) / tiles;
        EACH(i, rows * COLUMNS) totals[i] = (vec){0};
        for (long k = 0; k < whole; k += stretch) {
            if (k == stretch) EACH(i, rows * COLUMNS) grand[i] = (vec){0};
            if (k) EACH(i, rows * COLUMNS) carry(&grand[i], &totals[i]);
            DOTS[dtype][rows](input, input_step, columns, weight_step, k, MIN(k + stretch, whole), totals);
        }
        if (whole > stretch) EACH(i, rows * COLUMNS) totals[i] += grand[i];
        EACH(r, rows) {
            const long at = (row + r) * a->filters + first;
            if (rest) {
                const vec last = widen(dtype, input + r * input_step + whole, rest);
                EACH(c, COLUMNS) totals[r * COLUMNS + c] += last * widen(dtype, columns[c] + whole, rest);
            }
            vec sums = {0};
            UNROLLED for (int c = 0; c < COLUMNS; c++) sums[c] = sum_of_lanes(totals[r * COLUMNS + c]);
            sums += bias;
            if (o->residual) sums += widen(dtype, (const char *)o->residual + at * size, count);
            sums = activate(&e, sums);
            if (dtype == FLOAT32) store_some(o->output + at, sums, count);
            else EACH(c, count) ((uint16_t *)o->output)[at + c] = dtype == FLOAT16 ? to_float16(sums[c]) : to_bfloat16(sums[c]);
        }
    }
}
EXPORT(few_rows, few_rows_task, CEIL_DIV(a->filters, COLUMNS))
