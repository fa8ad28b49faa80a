// A GEMM on packed filters that reads its rows where they lie: a product, or a convolution with
// channels last, each of whose taps is a stretch of the sum. ROWS pixels and VECTORS * LANES
// filters (a panel) are summed in registers, and finished from there. A task takes BLOCK pixels
// and a share of the panels, DEPTH terms at a time.

#define PIXELS (IMAGES * OUT_HEIGHT * OUT_WIDTH)
#define TERMS (KERNEL_H * KERNEL_W * CHANNELS)
#define PANELS CEIL_DIV(FILTERS, VECTORS * LANES)
#define OWN_PANELS CEIL_DIV(PANELS, SPLITS)
#define BLOCK (GROUPS * ROWS)
#define IS_ONE_MATRIX \
    (TERMS == CHANNELS && PAD_H + PAD_W == 0 && STRIDE_H * STRIDE_W == 1)
// Cache lines of the next filters to fetch with each term, so that all have come in time.
#define FETCHES (sizeof(Panel) * PANELS > 32768 ? CEIL_DIV(VECTORS * LANES, 16 * GROUPS) : 0)

typedef vec Panel[TERMS][VECTORS];
_Static_assert(sizeof(Panel) * PANELS <= PACKED_BYTES, "packed");

static float padding[CHANNELS];

INLINE void pack_task(const float *weight, Panel *packed, long vector) {
    long term = 0;
    EACH(y, KERNEL_H) EACH(x, KERNEL_W) EACH(c, CHANNELS)
        packed[vector / VECTORS][term++][vector % VECTORS] = read_tap(weight, vector * LANES, c, y, x);
}
DEFINE_PACK(pack_task, PANELS * VECTORS)

// Where the windows of a group of pixels begin.
typedef struct { long start[ROWS], y[ROWS], x[ROWS]; } Windows;

INLINE void locate(Windows *windows, long pixel) {
    for (unsigned long r = 0, at = pixel; r < ROWS; r++, at++) {
        long y = windows->y[r] = at / OUT_WIDTH % OUT_HEIGHT * STRIDE_H - PAD_H;
        long x = windows->x[r] = at % OUT_WIDTH * STRIDE_W - PAD_W;
        windows->start[r] = at / (OUT_WIDTH * OUT_HEIGHT) * IN_N + y * IN_H + x * IN_W;
    }
}

INLINE const float *tap_of(const float *input, const Windows *windows, int r, unsigned long tap) {
    long down = tap / KERNEL_W * DILATION_H, across = tap % KERNEL_W * DILATION_W;
    unsigned long y = windows->y[r] + down, x = windows->x[r] + across;
    int is_inside = PAD_H + PAD_W == 0 || (y < HEIGHT && x < WIDTH);
    return is_inside ? input + windows->start[r] + down * IN_H + across * IN_W : padding;
}

INLINE long lanes_at(long filter) {
    return FILTERS % (VECTORS * LANES) ? MAX(0, MIN(LANES, FILTERS - filter)) : LANES;
}

// Adds the terms from `first` to `end`. Unfinished sums wait in the output.
INLINE void multiply(const int rows, const float *input, const vec *taps, const Result *result,
                     long pixel, long filter, long first, long end, const char *coming) {
    const long at = pixel * FILTERS + filter;
    UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        __builtin_prefetch(result->output + at + r * FILTERS + v * LANES, 1);
        if (HAS_RESIDUAL) __builtin_prefetch(result->residual + at + r * FILTERS + v * LANES, 0, 2);
    }
    Windows windows;
    if (!IS_ONE_MATRIX) locate(&windows, pixel);
    Total totals[ROWS][VECTORS];
    for (long term = first;;) {
        vec sums[ROWS][VECTORS] = {0};
        const long start = term, stretch_end = DEPTH > LONGEST_STRETCH ? MIN(end, term + STRETCH(DEPTH, 1)) : end;
        while (term < stretch_end) {
            long tap = TERMS == CHANNELS ? 0 : term / CHANNELS, stop = MIN(CHANNELS, stretch_end - tap * CHANNELS);
            const float *pixels[ROWS], *column = input + pixel * CHANNELS + term;
            UNROLLED for (int r = 0; r < rows && !IS_ONE_MATRIX; r++) pixels[r] = tap_of(input, &windows, r, tap);
            _Pragma("GCC unroll 4") for (long c = term - tap * CHANNELS; c < stop; c++, taps += VECTORS) {
                UNROLLED for (int i = 0; i < FETCHES; i++, coming += 64) __builtin_prefetch(coming, 0, 2);
                UNROLLED for (int r = 0; r < rows; r++)
                    UNROLLED for (int v = 0; v < VECTORS; v++)
                        sums[r][v] += (IS_ONE_MATRIX ? column[r * CHANNELS] : pixels[r][c]) * taps[v];
                column++;
            }
            term = tap * CHANNELS + stop;
        }
        GATHER(totals, sums, rows, VECTORS, start == first, DEPTH);
        if (DEPTH <= LONGEST_STRETCH || term == end) break;
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        long lanes = lanes_at(filter + v * LANES);
        vec bias = HAS_BIAS ? load_some(result->bias + filter + v * LANES, lanes) : (vec){0};
        UNROLLED for (int r = 0; r < rows; r++) {
            float *output = result->output + at + r * FILTERS + v * LANES;
            vec sum = DEPTH < TERMS && first ? totals[r][v].sum + load_some(output, lanes) : totals[r][v].sum;
            if (DEPTH < TERMS && end < TERMS) store_some(output, sum, lanes);
            else finish(result, at + r * FILTERS + v * LANES, sum + bias, lanes);
        }
    }
}

INLINE void run_task(const float *input, const Panel *packed, const float *bias, const float *residual,
                     float *output, char *scratch, long task) {
    const Result result = {bias, residual, output};
    long block = task / SPLITS * BLOCK, block_end = MIN(block + BLOCK, PIXELS);
    long first_panel = task % SPLITS * OWN_PANELS, end_panel = MIN(first_panel + OWN_PANELS, PANELS);
    for (long first = 0; first < TERMS; first += DEPTH)
        for (long panel = first_panel; panel < end_panel; panel++) {
            long end = MIN(first + DEPTH, TERMS), filter = panel * VECTORS * LANES, pixel = block;
            const vec *taps = packed[panel][first];
            const char *coming = (const char *)(panel + 1 < end_panel ? packed[panel + 1][first]
                                                                      : packed[first_panel][end % TERMS]);
            for (; pixel + ROWS <= block_end; pixel += ROWS) {
                // Past what comes next, fetching the filters in use costs nothing.
                long fetched = (pixel - block) / ROWS * FETCHES * DEPTH * 64;
                multiply(ROWS, input, taps, &result, pixel, filter, first, end,
                         fetched < DEPTH * sizeof(vec[VECTORS]) ? coming + fetched : (const char *)taps);
            }
            if (PIXELS % ROWS && pixel < block_end)
                multiply(PIXELS % ROWS, input, taps, &result, pixel, filter, first, end, (const char *)taps);
        }
}
DEFINE_RUN(run_task, EVEN_SHARES, CEIL_DIV(PIXELS, BLOCK) * SPLITS)
