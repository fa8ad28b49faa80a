// Depthwise convolution, LANES channels at a time. A task takes a patch of outputs. The rows
// that it needs pass through a ring, so each is read and transposed once.

#define CHANNEL_VECTORS CEIL_DIV(CHANNELS, LANES)
#define DOWN CEIL_DIV(OUT_HEIGHT, PATCH_HEIGHT)
#define ACROSS CEIL_DIV(OUT_WIDTH, PATCH_WIDTH)
#define REACH_H ((KERNEL_H - 1) * DILATION_H + 1)
#define SEEN_WIDTH ((PATCH_WIDTH - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W + 1)

typedef struct {
    vec taps[KERNEL_H][KERNEL_W];
    vec ring[REACH_H][SEEN_WIDTH + LANES];
    vec sums[PATCH_WIDTH + LANES];
} Scratch;
_Static_assert(PATCH_WIDTH % ROWS == 0, "patch");
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "scratch");

// ROWS pixels from `x` on, in the output row that sees the patch's rows from `top` down.
INLINE void convolve(Scratch *s, long top, long x) {
    enum { DOWNWARD = STRETCH(KERNEL_H, KERNEL_W), ALONG = STRETCH(KERNEL_W, 1) };
    Total totals[ROWS][1];
    EACH_STRETCH(y0, KERNEL_H, DOWNWARD) EACH_STRETCH(i0, KERNEL_W, ALONG) {
        vec sums[ROWS][1] = {0};
        WITHIN(y, y0, KERNEL_H, DOWNWARD) {
            const vec *pixels = &s->ring[(top + (y0 + y) * DILATION_H) % REACH_H][x * STRIDE_W + i0 * DILATION_W];
            const long count = KERNEL_W % ALONG ? MIN(ALONG, KERNEL_W - i0) : ALONG;
            _Pragma("GCC unroll 7") for (long i = 0; i < count; i++)
                UNROLLED for (int r = 0; r < ROWS; r++)
                    sums[r][0] += pixels[r * STRIDE_W + i * DILATION_W] * s->taps[y0 + y][i0 + i];
        }
        GATHER(totals, sums, ROWS, 1, y0 + i0 == 0, KERNEL_H * KERNEL_W);
    }
    UNROLLED for (int r = 0; r < ROWS; r++) s->sums[x + r] = totals[r][0].sum;
}

INLINE void run_task(const float *input, const float *weight, const float *bias, const float *residual,
                     float *output, char *scratch, long task) {
    const Result result = {bias, residual, output};
    Scratch *s = (Scratch *)scratch;
    long channel = task % CHANNEL_VECTORS * LANES, patch = task / CHANNEL_VECTORS;
    long image = patch / (DOWN * ACROSS);
    long top = patch / ACROSS % DOWN * PATCH_HEIGHT, left = patch % ACROSS * PATCH_WIDTH;
    long width = MIN(PATCH_WIDTH, OUT_WIDTH - left), rows_read = 0;
    for (long i = 0; i < KERNEL_H * KERNEL_W; i++)
        s->taps[i / KERNEL_W][i % KERNEL_W] = read_tap(weight, channel, 0, i / KERNEL_W, i % KERNEL_W);
    for (long y = 0; y < MIN(PATCH_HEIGHT, OUT_HEIGHT - top); y++) {
        for (rows_read = MAX(rows_read, y * STRIDE_H); rows_read < y * STRIDE_H + REACH_H; rows_read++)
            read_pixels(s->ring[rows_read % REACH_H], input, image, channel,
                        top * STRIDE_H - PAD_H + rows_read, left * STRIDE_W - PAD_W, SEEN_WIDTH);
        for (long x = 0; x < width; x += ROWS) convolve(s, y * STRIDE_H, x);
        write_pixels(&result, s->sums, image, channel, top + y, left, width);
    }
}
DEFINE_RUN(run_task, EVEN_SHARES, IMAGES * DOWN * ACROSS * CHANNEL_VECTORS)
