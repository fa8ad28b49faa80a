// Depthwise convolution with channels last, straight from the input: ROWS pixels of one row and
// LANES channels at a time. The pixels near the sides get code of their own, with no tests in it.

#define CHANNEL_VECTORS CEIL_DIV(CHANNELS, LANES)
#define REACH ((KERNEL_W - 1) * DILATION_W + 1)
#define GROUPS CEIL_DIV(OUT_WIDTH, ROWS)
// The groups from FIRST_INNER up to END_INNER are whole, and see no padding.
#define FIRST_INNER MIN(GROUPS, CEIL_DIV(PAD_W, ROWS * STRIDE_W))
#define END_INNER MAX(FIRST_INNER, MIN(OUT_WIDTH, (WIDTH + PAD_W - REACH + STRIDE_W) / STRIDE_W) / ROWS)

typedef vec Filter[KERNEL_H][KERNEL_W];
_Static_assert(sizeof(Filter) * CHANNEL_VECTORS <= PACKED_BYTES, "packed");

void pack(const float *weight, Filter *packed) {
    EACH(v, CHANNEL_VECTORS) EACH(y, KERNEL_H) EACH(x, KERNEL_W)
        packed[v][y][x] = read_tap(weight, v * LANES, 0, y, x);
}

INLINE void convolve(const float *image, const Filter *packed, const Result *result, long row,
                     long top, const long x, const int is_inner) {
    const long left = x * STRIDE_W - PAD_W;
    for (long c = 0; c < CHANNELS; c += LANES, packed++) {
        long lanes = CHANNELS % LANES ? MIN(LANES, CHANNELS - c) : LANES;
        enum { DOWNWARD = STRETCH(KERNEL_H, KERNEL_W) };
        Total totals[ROWS][1];
        EACH_STRETCH(first, KERNEL_H, DOWNWARD) {
            vec sums[ROWS][1] = {0};
            const long end = MIN(first + DOWNWARD, KERNEL_H);
            _Pragma("GCC unroll 1") for (long y = first; y < end; y++) {
                if (top + y * DILATION_H < 0 || top + y * DILATION_H >= HEIGHT) continue;
                const float *pixels = image + ((top + y * DILATION_H) * WIDTH + left) * CHANNELS + c;
                // Each pixel is loaded once, and meets every tap that reaches it.
                _Pragma("GCC unroll 64") for (int i = 0; i < (ROWS - 1) * STRIDE_W + REACH; i++) {
                    if (!is_inner && (left + i < 0 || left + i >= WIDTH)) continue;
                    vec pixel = load_some(pixels + i * CHANNELS, lanes);
                    UNROLLED for (int tap = 0; tap < KERNEL_W; tap++) {
                        int offset = i - tap * DILATION_W;
                        if (offset >= 0 && offset % STRIDE_W == 0 && offset / STRIDE_W < ROWS)
                            sums[offset / STRIDE_W][0] += pixel * (*packed)[y][tap];
                    }
                }
            }
            GATHER(totals, sums, ROWS, 1, first == 0, KERNEL_H * KERNEL_W);
        }
        vec bias = HAS_BIAS ? load_some(result->bias + c, lanes) : (vec){0};
        UNROLLED for (int r = 0; r < ROWS; r++)
            if (is_inner || x + r < OUT_WIDTH)
                finish(result, (row * OUT_WIDTH + x + r) * CHANNELS + c, totals[r][0].sum + bias, lanes);
    }
}

INLINE void run_task(const float *input, const Filter *packed, const float *bias, const float *residual,
                     float *output, char *scratch, long row) {
    const Result result = {bias, residual, output};
    const float *image = input + row / OUT_HEIGHT * HEIGHT * WIDTH * CHANNELS;
    long top = row % OUT_HEIGHT * STRIDE_H - PAD_H;
    UNROLLED for (long group = 0; group < FIRST_INNER; group++)
        convolve(image, packed, &result, row, top, group * ROWS, 0);
    for (long group = FIRST_INNER; group < END_INNER; group++)
        convolve(image, packed, &result, row, top, group * ROWS, 1);
    UNROLLED for (long group = END_INNER; group < GROUPS; group++)
        convolve(image, packed, &result, row, top, group * ROWS, 0);
}
DEFINE_RUN(run_task, EVEN_SHARES, IMAGES * OUT_HEIGHT)
