// Winograd F(TILE, 3). A task takes a block of tiles and a share of the filters from the input
// transform, through one GEMM for each point, to the output transform, all within its cache.
// The GEMM works on ROWS tiles and VECTORS * LANES filters (a panel) at a time, in registers.

#define SIDE (TILE + 2)
#define POINTS (SIDE * SIDE)
#define DOWN CEIL_DIV(OUT_HEIGHT, TILE)
#define ACROSS CEIL_DIV(OUT_WIDTH, TILE)
#define TILES (IMAGES * DOWN * ACROSS)
#define BLOCK (GROUPS * ROWS)
#define CHANNEL_VECTORS CEIL_DIV(CHANNELS, LANES)
#define PANELS CEIL_DIV(FILTERS, VECTORS * LANES)
#define OWN_PANELS CEIL_DIV(PANELS, SPLITS)
#define STRIP_WIDTH (MIN(BLOCK, ACROSS) * TILE + 2 + LANES)

static const float INTO[SIDE][SIDE] = INTO_MATRIX;
static const float OF_FILTER[SIDE][3] = FILTER_MATRIX;
static const float BACK[TILE][SIDE] = BACK_MATRIX;

typedef vec Panel[CHANNEL_VECTORS * LANES][VECTORS];
typedef struct {
    // The spare vector keeps the points from falling into the same cache set.
    struct { vec at[GROUPS][CHANNEL_VECTORS][ROWS], spare; } spectra[POINTS];
    struct { vec at[OWN_PANELS * VECTORS][BLOCK], spare; } products[POINTS];
    vec strip[SIDE][STRIP_WIDTH];
} Scratch;
_Static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "scratch");
_Static_assert(sizeof(Panel) * POINTS * PANELS <= PACKED_BYTES, "packed");

// to = matrix @ from. Once unrolled, the zero coefficients cost nothing.
INLINE void apply(const float *matrix, int rows, int columns, const vec *from, long from_step,
                  vec *to, long to_step) {
    vec values[SIDE];
    UNROLLED for (int j = 0; j < columns; j++) values[j] = from[j * from_step];
    UNROLLED for (int i = 0; i < rows; i++) {
        vec sum = -(vec){0};  // adding to minus zero is exact, so the compiler drops it
        UNROLLED for (int j = 0; j < columns; j++)
            if (matrix[i * columns + j] != 0) sum += matrix[i * columns + j] * values[j];
        to[i * to_step] = sum;
    }
}

INLINE void pack_task(const float *weight, Panel (*packed)[PANELS], long task) {
    const long point_step = sizeof packed[0] / sizeof(vec);
    long panel = task / (CHANNEL_VECTORS * LANES), channel = task % (CHANNEL_VECTORS * LANES);
    for (int v = 0; v < VECTORS; v++) {
        long filter = (panel * VECTORS + v) * LANES;
        vec taps[3][3] = {0}, half[SIDE][3], *to = &packed[0][panel][channel][v];
        for (int i = 0; i < 9 && channel < CHANNELS; i++)
            taps[i / 3][i % 3] = read_tap(weight, filter, channel, i / 3, i % 3);
        for (int x = 0; x < 3; x++) apply(*OF_FILTER, SIDE, 3, &taps[0][x], 3, &half[0][x], 3);
        for (int y = 0; y < SIDE; y++)
            apply(*OF_FILTER, SIDE, 3, half[y], 1, to + y * SIDE * point_step, point_step);
    }
}
DEFINE_PACK(pack_task, PANELS * CHANNEL_VECTORS * LANES)

// Tiles of a block that lie side by side in the image.
typedef struct { long image, y, x, count; } Run;

INLINE Run run_at(long tile, long end) {
    long across = tile % ACROSS;
    return (Run){tile / (DOWN * ACROSS), tile / ACROSS % DOWN * TILE, across * TILE,
                 MIN(ACROSS - across, end - tile)};
}

static void transform_input(Scratch *s, const float *input, long first, long end) {
    const long point_step = sizeof s->spectra[0] / sizeof(vec);
    for (long c = 0; c < CHANNEL_VECTORS; c++) {
        for (long tile = first; tile < end;) {
            Run run = run_at(tile, end);
            for (int y = 0; y < SIDE; y++)
                read_pixels(s->strip[y], input, run.image, c * LANES, run.y + y - PAD_H,
                            run.x - PAD_W, run.count * TILE + 2);
            // Down the columns first: neighbouring tiles share two of them.
            for (long x = 0; x < run.count * TILE + 2; x++)
                apply(*INTO, SIDE, SIDE, &s->strip[0][x], STRIP_WIDTH, &s->strip[0][x], STRIP_WIDTH);
            for (long i = 0; i < run.count; i++, tile++) {
                vec *to = &s->spectra[0].at[(tile - first) / ROWS][c][(tile - first) % ROWS];
                for (int y = 0; y < SIDE; y++)
                    apply(*INTO, SIDE, SIDE, &s->strip[y][i * TILE], 1, to + y * SIDE * point_step,
                          point_step);
            }
        }
        // The rest of the last group is multiplied too, and garbage could be slow subnormals.
        for (long t = end - first; t % ROWS; t++)
            for (int point = 0; point < POINTS; point++)
                s->spectra[point].at[t / ROWS][c][t % ROWS] = (vec){0};
    }
}

INLINE void multiply(const float *tiles, const vec *panel, vec *to) {
    // A larger tile magnifies the sums' errors more, so its terms count double.
    enum { TERMS = LANES * TILE / 2, LENGTH = STRETCH(CHANNEL_VECTORS, TERMS) };
    Total totals[ROWS][VECTORS];
    EACH_STRETCH(start, CHANNEL_VECTORS, LENGTH) {
        vec sums[ROWS][VECTORS] = {0};
        WITHIN(c, start, CHANNEL_VECTORS, LENGTH) {
            for (int lane = 0; lane < LANES; lane++, tiles++, panel += VECTORS) {
                UNROLLED for (int v = 0; v < VECTORS; v++)
                    __builtin_prefetch((const char *)(panel + v) + sizeof(Panel), 0, 2);
                UNROLLED for (int r = 0; r < ROWS; r++)
                    UNROLLED for (int v = 0; v < VECTORS; v++) sums[r][v] += tiles[r * LANES] * panel[v];
            }
            tiles += (ROWS - 1) * LANES;
        }
        GATHER(totals, sums, ROWS, VECTORS, start == 0, CHANNEL_VECTORS * TERMS);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++)
        UNROLLED for (int r = 0; r < ROWS; r++) to[v * BLOCK + r] = totals[r][v].sum;
}

static void transform_output(Scratch *s, const Result *result, long vector, long filter,
                             long first, long end) {
    const long point_step = sizeof s->products[0] / sizeof(vec);
    for (long tile = first; tile < end;) {
        Run run = run_at(tile, end);
        for (long i = 0; i < run.count; i++, tile++) {
            vec half[TILE][SIDE], *from = &s->products[0].at[vector][tile - first];
            for (int x = 0; x < SIDE; x++)
                apply(*BACK, TILE, SIDE, from + x * point_step, SIDE * point_step, &half[0][x], SIDE);
            for (int y = 0; y < TILE; y++) apply(*BACK, TILE, SIDE, half[y], 1, &s->strip[y][i * TILE], 1);
        }
        for (int y = 0; y < MIN(TILE, OUT_HEIGHT - run.y); y++)
            write_pixels(result, s->strip[y], run.image, filter, run.y + y, run.x,
                         MIN(run.count * TILE, OUT_WIDTH - run.x));
    }
}

INLINE void run_task(const float *input, const Panel (*packed)[PANELS], const float *bias,
                     const float *residual, float *output, char *scratch, long task) {
    const Result result = {bias, residual, output};
    Scratch *s = (Scratch *)scratch;
    long first = task / SPLITS * BLOCK, end = MIN(first + BLOCK, TILES);
    long first_panel = task % SPLITS * OWN_PANELS, panels = MIN(OWN_PANELS, PANELS - first_panel);
    transform_input(s, input, first, end);
    for (int point = 0; point < POINTS; point++)
        for (long p = 0; p < panels; p++)
            for (long group = 0; group * ROWS < end - first; group++)
                multiply((const float *)s->spectra[point].at[group],
                         packed[point][first_panel + p][0],
                         &s->products[point].at[p * VECTORS][group * ROWS]);
    for (long v = 0; v < panels * VECTORS; v++) {
        long filter = (first_panel * VECTORS + v) * LANES;
        if (filter < FILTERS) transform_output(s, &result, v, filter, first, end);
    }
}
DEFINE_RUN(run_task, ON_DEMAND, CEIL_DIV(TILES, BLOCK) * SPLITS)
