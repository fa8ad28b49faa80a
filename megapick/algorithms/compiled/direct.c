// Direct convolution on packed filters, in either layout. ROWS pixels of one row and
// VECTORS * LANES filters (a panel) are summed in registers. A task takes a patch of
// PATCH_HEIGHT x PATCH_WIDTH outputs and a share of the filters.

#define PANELS CEIL_DIV(FILTERS, VECTORS * LANES)
#define OWN_PANELS CEIL_DIV(PANELS, SPLITS)
#define DOWN CEIL_DIV(OUT_HEIGHT, PATCH_HEIGHT)
#define ACROSS CEIL_DIV(OUT_WIDTH, PATCH_WIDTH)
#define SEEN_HEIGHT ((PATCH_HEIGHT - 1) * STRIDE_H + (KERNEL_H - 1) * DILATION_H + 1)
#define SEEN_WIDTH ((PATCH_WIDTH - 1) * STRIDE_W + (KERNEL_W - 1) * DILATION_W + 1)

// The strides of the copy of what a patch sees. It keeps the input's layout, and adds the
// padding. A spare cache line keeps neighbours from falling into the same cache set.
#if IN_C == 1
#define SEEN_C 1
#define SEEN_W (CHANNELS + (CHANNELS % 128 ? 0 : 16))
#define SEEN_H (SEEN_WIDTH * SEEN_W)
#define SEEN_FLOATS (SEEN_HEIGHT * SEEN_H)
#else
#define SEEN_W 1
#define SEEN_H SEEN_WIDTH
#define SEEN_C (SEEN_HEIGHT * SEEN_H + (SEEN_HEIGHT * SEEN_H % 128 ? 0 : 16))
#define SEEN_FLOATS (CHANNELS * SEEN_C)
#endif

// The taps in the order that they lie in memory, as three loops.
#if IN_C == 1
enum { OUTER = KERNEL_H, MIDDLE = KERNEL_W, INNER = CHANNELS };
#define NAME_TAP(outer, middle, inner) long y = outer, x = middle, c = inner
#else
enum { OUTER = CHANNELS, MIDDLE = KERNEL_H, INNER = KERNEL_W };
#define NAME_TAP(outer, middle, inner) long c = outer, y = middle, x = inner
#endif

typedef vec Panel[CHANNELS * KERNEL_H * KERNEL_W][VECTORS];
typedef struct {
    vec sums[VECTORS][PATCH_WIDTH + LANES];
    float seen[SEEN_FLOATS];
} Scratch;
_Static_assert(PATCH_WIDTH % ROWS == 0, "patch");
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "scratch");
_Static_assert(sizeof(Panel) * PANELS <= PACKED_BYTES, "packed");

INLINE void pack_task(const float *weight, Panel *packed, long vector) {
    long tap = 0;
    EACH(i, OUTER) EACH(j, MIDDLE) EACH(k, INNER) {
        NAME_TAP(i, j, k);
        packed[vector / VECTORS][tap++][vector % VECTORS] = read_tap(weight, vector * LANES, c, y, x);
    }
}
DEFINE_PACK(pack_task, PANELS * VECTORS)

INLINE void copy_floats(float *to, const float *from, long count) {
    for (long i = 0; i < count; i += LANES)
        store_some(to + i, from ? load_some(from + i, MIN(LANES, count - i)) : (vec){0},
                   MIN(LANES, count - i));
}

static void copy_seen(float *seen, const float *image, long top, long left) {
    long first = MIN(MAX(-left, 0), SEEN_WIDTH), end = MAX(MIN(WIDTH - left, SEEN_WIDTH), first);
    EACH(c, (IN_C == 1 ? 1 : CHANNELS)) EACH(y, SEEN_HEIGHT) {
        float *row = seen + c * SEEN_C + y * SEEN_H;
        long stop = 0 <= top + y && top + y < HEIGHT ? end : first;
        long start = c * IN_C + (top + y) * IN_H + left * IN_W;
        copy_floats(row, NULL, first * SEEN_W);
        if (IN_C == 1 && SEEN_W != IN_W)
            for (long x = first; x < stop; x++) copy_floats(row + x * SEEN_W, image + start + x * IN_W, CHANNELS);
        else
            copy_floats(row + first * SEEN_W, image + start + first * IN_W, (stop - first) * SEEN_W);
        copy_floats(row + stop * SEEN_W, NULL, (SEEN_WIDTH - stop) * SEEN_W);
    }
}

INLINE void multiply(const float *seen, const vec *panel, vec *to) {
    enum { I = STRETCH(OUTER, MIDDLE * INNER), J = STRETCH(MIDDLE, INNER), K = STRETCH(INNER, 1) };
    Total totals[ROWS][VECTORS];
    EACH_STRETCH(i0, OUTER, I) EACH_STRETCH(j0, MIDDLE, J) EACH_STRETCH(k0, INNER, K) {
        vec sums[ROWS][VECTORS] = {0};
        WITHIN(i, i0, OUTER, I) WITHIN(j, j0, MIDDLE, J) WITHIN(k, k0, INNER, K) {
            NAME_TAP(i0 + i, j0 + j, k0 + k);
            const float *pixels = seen + c * SEEN_C + y * DILATION_H * SEEN_H + x * DILATION_W * SEEN_W;
            // Hides the address, or the compiler would hoard overlapping pixels in registers.
            __asm__("" : "+r"(pixels));
            if (sizeof(Panel) > 8192)
                UNROLLED for (int v = 0; v < VECTORS; v++) __builtin_prefetch((const char *)(panel + v) + 4096);
            UNROLLED for (int r = 0; r < ROWS; r++)
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    sums[r][v] += pixels[r * STRIDE_W * SEEN_W] * panel[v];
            panel += VECTORS;
        }
        GATHER(totals, sums, ROWS, VECTORS, i0 + j0 + k0 == 0, OUTER * MIDDLE * INNER);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++)
        UNROLLED for (int r = 0; r < ROWS; r++) to[v * (PATCH_WIDTH + LANES) + r] = totals[r][v].sum;
}

INLINE void run_task(const float *input, const Panel *packed, const float *bias, const float *residual,
                     float *output, char *scratch, long task) {
    const Result result = {bias, residual, output};
    Scratch *s = (Scratch *)scratch;
    long patch = task / SPLITS, image = patch / (DOWN * ACROSS);
    long top = patch / ACROSS % DOWN * PATCH_HEIGHT, left = patch % ACROSS * PATCH_WIDTH;
    long width = MIN(PATCH_WIDTH, OUT_WIDTH - left), first_panel = task % SPLITS * OWN_PANELS;
    copy_seen(s->seen, input + image * IN_N, top * STRIDE_H - PAD_H, left * STRIDE_W - PAD_W);
    for (long panel = first_panel; panel < MIN(first_panel + OWN_PANELS, PANELS); panel++)
        EACH(y, MIN(PATCH_HEIGHT, OUT_HEIGHT - top)) {
            for (long x = 0; x < width; x += ROWS)
                multiply(s->seen + y * STRIDE_H * SEEN_H + x * STRIDE_W * SEEN_W,
                         packed[panel][0], &s->sums[0][x]);
            EACH(v, VECTORS) {
                long filter = (panel * VECTORS + v) * LANES;
                if (filter < FILTERS)
                    write_pixels(&result, s->sums[v], image, filter, top + y, left, width);
            }
        }
}
DEFINE_RUN(run_task, ON_DEMAND, IMAGES * DOWN * ACROSS * SPLITS)
