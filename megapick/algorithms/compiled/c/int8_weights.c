// Products whose weights alone are int8, with a scale for each block of SCALED_TOGETHER. Both kernels read
// the same panels of quads: one widens them in registers, and the other a whole panel for many rows.

#define QUADS_IN_A_BLOCK (SCALED_TOGETHER / 4)
#define BYTES_FETCHED_AHEAD 4096

INLINE vec byte_of(vec quads, const int index) { return __builtin_convertvector((ivec)((words)quads << (24 - 8 * index)) >> 24, vec); }

// Sets the scales of a panel's block, and fetches those that the next panel has there.
INLINE void read_block_scales(const int vectors, const Arguments *a, const Operands *o, const Panel *panel, long block, vec *scales) {
    const float *row = smoothing_of(a, o) + a->in_channels + block * a->filters + panel->filter;
    UNROLLED for (int v = 0; v < vectors; v++) {
        scales[v] = load_some(row + v * LANES, MIN(LANES, panel->filters - v * LANES));
        __builtin_prefetch(row + (vectors + v) * LANES);
    }
}

typedef void TileOnBytes(const Arguments *, const Operands *, const Panel *, const float *const *inputs, vec *totals);

INLINE void multiply_bytes(const int rows, const int vectors, const Arguments *a, const Operands *o, const Panel *panel,
                           const float *const *inputs, vec *totals) {
    const vec *quads = packed_panel(a, o, panel);
    EACH_SUM totals[r * vectors + v] = (vec){0};
    for (long k = 0; k < a->channels; k += QUADS_IN_A_BLOCK) {
        vec sums[FEW_ROWS_ON_BYTES][MOST_VECTORS], scales[MOST_VECTORS];
        EACH_SUM sums[r][v] = (vec){0};
        for (long i = k, end = MIN(k + QUADS_IN_A_BLOCK, a->channels); i < end; i++, quads += vectors) {
            UNROLLED for (int line = 0; line < vectors * LANES / 16 + (vectors * LANES % 16 > 0); line++)
                __builtin_prefetch((const char *)quads + BYTES_FETCHED_AHEAD + 64 * line, 0, 2);
            UNROLLED for (int j = 0; j < 4; j++) EACH_SUM sums[r][v] = add_product(sums[r][v], splat(inputs[r][4 * i + j]), byte_of(quads[v], j));
        }
        read_block_scales(vectors, a, o, panel, k / QUADS_IN_A_BLOCK, scales);
        EACH_SUM totals[r * vectors + v] = madd(sums[r][v], scales[v], totals[r * vectors + v]);
    }
}

_Static_assert(FEW_ROWS_ON_BYTES == 4, "the table must have every tile");
#if MOST_VECTORS == 4
#define EACH_TILE_ON_BYTES(DO) UP_TO_4(DO, 1) UP_TO_4(DO, 2) UP_TO_4(DO, 3) UP_TO_4(DO, 4)
#else
#define EACH_TILE_ON_BYTES(DO) UP_TO_4(DO, 1) UP_TO_4(DO, 2) UP_TO_4(DO, 3)
#endif
#define DEFINE_ON_BYTES(rows, vectors)                                                                                                         \
    static void bytes_##rows##x##vectors(const Arguments *a, const Operands *o, const Panel *panel, const float *const *inputs, vec *totals) { \
        multiply_bytes(rows, vectors, a, o, panel, inputs, totals);                                                                            \
    }
#define NAME_ON_BYTES(rows, vectors) [vectors][rows] = bytes_##rows##x##vectors,
EACH_TILE_ON_BYTES(DEFINE_ON_BYTES)
static TileOnBytes *const TILES_ON_BYTES[][FEW_ROWS_ON_BYTES + 1] = {EACH_TILE_ON_BYTES(NAME_ON_BYTES)};

static void int8_few_rows_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    vec *totals = take_totals(a, scratch);
    const Block block = narrow_patch(a, o, scratch, task, 4 * a->channels);
    if (is_measuring(o)) return;

    for (long p = first_panel(a, task % a->splits), end = first_panel(a, task % a->splits + 1); p < end; p++) {
        const Panel panel = panel_at(a, p);
        const Epilogue e = scaling_epilogue(a, o);
        fetch_scales(&e, &panel);
        for (long row = 0; row < block.rows; row += FEW_ROWS_ON_BYTES)
            TILES_ON_BYTES[panel.vectors][MIN(FEW_ROWS_ON_BYTES, block.rows - row)](a, o, &panel, block.pointers + row, totals + row * panel.vectors);
        finish_totals(e, &block, panel, totals);
    }
}
EXPORT_WITH_SCRATCH(int8_few_rows, int8_few_rows_task, count_patches(a) * a->splits)

// Two floats, rounded to bfloat16. Ties go away from zero, which takes fewer instructions.
INLINE vec rounded_pair(vec first, vec second) { return (vec)(((words)first + 0x8000) >> 16 | (((words)second + 0x8000) & 0xffff0000)); }

INLINE void widen_panel(const int arithmetic, const Arguments *a, const Operands *o, const Panel *panel, vec *to) {
    const long vectors = panel->vectors, count = a->channels;
    const vec *quads = packed_panel(a, o, panel);
    vec scales[MOST_VECTORS];
    for (long i = 0; i < count; i++, quads += vectors, to += (arithmetic == ON_PAIRS ? 2 : 4) * vectors) {
        if (i % QUADS_IN_A_BLOCK == 0) read_block_scales(vectors, a, o, panel, i / QUADS_IN_A_BLOCK, scales);
        EACH(v, vectors) {
            vec weights[4];
            UNROLLED for (int j = 0; j < 4; j++) weights[j] = byte_of(quads[v], j) * scales[v];
            if (arithmetic == ON_PAIRS) to[v] = rounded_pair(weights[0], weights[1]), to[vectors + v] = rounded_pair(weights[2], weights[3]);
            else UNROLLED for (int j = 0; j < 4; j++) to[j * vectors + v] = weights[j];
        }
    }
}

static void int8_widened_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long terms = (a->arithmetic == ON_PAIRS ? 2 : 4) * a->channels;
    vec *totals = take_totals(a, scratch), *widened = TAKE(scratch, vec, terms * MOST_VECTORS);
    const Block block = narrow_patch(a, o, scratch, task, terms);
    if (is_measuring(o)) return;

    for (long p = first_panel(a, task % a->splits), end = first_panel(a, task % a->splits + 1); p < end; p++) {
        const Panel panel = panel_at(a, p);
        if (HAS_PAIRS && a->arithmetic == ON_PAIRS) widen_panel(ON_PAIRS, a, o, &panel, widened);
        else widen_panel(ON_FLOATS, a, o, &panel, widened);
        // Each tile fetches a share of the next panel's bytes.
        const long bytes = sizeof(vec) * MOST_VECTORS * a->channels, tiles = CEIL_DIV(block.rows, MOST_ROWS(MOST_VECTORS));
        const long runs = tiles * CEIL_DIV(terms, LONGEST_K_BLOCK), run = CEIL_DIV(bytes, runs);
        Block fetching = block;
        fetching.ahead = &(Ahead){(const char *)(packed_panel(a, o, &panel) + panel.vectors * a->channels), runs, run, run};
        multiply_block(a, o, &fetching, 0, panel, widened, widened, totals);
    }
}
EXPORT_WITH_SCRATCH(int8_widened, int8_widened_task, count_patches(a) * a->splits)
