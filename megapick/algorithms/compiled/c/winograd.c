// Winograd F(tile, 3), for a tile of 2 or 4. A task takes a block of tiles and a share of the panels
// from the input transform, through one GEMM for each point, to the output transform, all within
// its cache. The filters are packed as [point][panel].

// The matrices of algorithms/portable/winograd.py, by tile / 4.
static const float INTO[2][6][6] = {
    {{1, 0, -1, 0}, {0, 0.5, 0.5, 0}, {0, -0.5, 0.5, 0}, {0, -1, 0, 1}},
    {{1, 0, -676. / 225, 0, 256. / 225, 0},
     {0, 576. / 595, 4608. / 2975, -256. / 595, -2048. / 2975, 0},
     {0, -576. / 595, 4608. / 2975, 256. / 595, -2048. / 2975, 0},
     {0, -25. / 357, -50. / 1071, 64. / 357, 128. / 1071, 0},
     {0, 25. / 357, -50. / 1071, -64. / 357, 128. / 1071, 0},
     {0, 225. / 256, 0, -169. / 64, 0, 1}}};
static const float OF_FILTER[2][6][6] = {
    {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}},
    {{1, 0, 0}, {1, 0.625, 25. / 64}, {1, -0.625, 25. / 64}, {1, 1.5, 2.25}, {1, -1.5, 2.25}, {0, 0, 1}}};
static const float BACK[2][6][6] = {
    {{1, 1, 1, 0}, {0, 1, -1, 1}},
    {{1, 1, 1, 1, 1, 0},
     {0, 0.625, -0.625, 1.5, -1.5, 0},
     {0, 25. / 64, 25. / 64, 2.25, 2.25, 0},
     {0, 125. / 512, -125. / 512, 3.375, -3.375, 1}}};

#define PANELS_AT_ONCE (128 / (LANES * MOST_VECTORS))  // whose products stay in the cache with the spectra
#define LONGEST_RUN 16  // of tiles that are transformed together
#define STRIP_WIDTH (LONGEST_RUN * 4 + 2)
typedef vec Strip[6][STRIP_WIDTH];

// to = matrix @ from. Once unrolled, the zero coefficients cost nothing.
INLINE void apply(const float matrix[6][6], const int rows, const int columns, const vec *from, long from_step,
                  vec *to, long to_step) {
    vec values[6];
    UNROLLED for (int j = 0; j < columns; j++) values[j] = from[j * from_step];
    UNROLLED for (int i = 0; i < rows; i++) {
        vec sum = {0};
        int is_first = 1;
        UNROLLED for (int j = 0; j < columns; j++) {
            const float m = matrix[i][j];
            if (m == 0) continue;
            sum = is_first ? m * values[j] : m == 1 || m == -1 ? sum + m * values[j] : madd(splat(m), values[j], sum);
            is_first = 0;
        }
        to[i * to_step] = sum;
    }
}

INLINE long count_tiles(const int tile, const Arguments *a) {
    return a->images * CEIL_DIV(a->out_size[Y], tile) * CEIL_DIV(a->out_size[X], tile);
}

// Tiles of a block that lie side by side in the image.
typedef struct { long image, y, x, count; } Run;

INLINE Run run_at(const int tile, const Arguments *a, long index, long end) {
    const long down = CEIL_DIV(a->out_size[Y], tile), across = CEIL_DIV(a->out_size[X], tile), x = index % across;
    return (Run){index / (down * across), index / across % down * tile, x * tile,
                 MIN(MIN(across - x, end - index), LONGEST_RUN)};
}

// The spectra lie as [point][tile][channel].
INLINE void transform_input(const int tile, const Arguments *a, const float *input, long first, long end,
                            Strip strip, vec *spectra, long tile_step, long point_step) {
    const int side = tile + 2;
    for (long index = first; index < end;) {
        const Run run = run_at(tile, a, index, end);
        EACH(c, CEIL_DIV(a->channels, LANES)) {
            EACH(y, side)
                read_pixels(a, (float *)strip[y], LANES, row_of(a, input, run.image, 0, run.y + y - a->padding[Y]),
                            c * LANES, run.x - a->padding[X], run.count * tile + 2);
            // Down the columns first: neighbouring tiles share two of them.
            EACH(x, run.count * tile + 2) apply(INTO[tile / 4], side, side, &strip[0][x], STRIP_WIDTH, &strip[0][x], STRIP_WIDTH);
            EACH(i, run.count) EACH(y, side)
                apply(INTO[tile / 4], side, side, &strip[y][i * tile], 1,
                      spectra + (index - first + i) * tile_step + c + y * side * point_step, point_step);
        }
        index += run.count;
    }
}

// A panel's products lie as [point][tile][vector].
INLINE void transform_output(const int tile, const Arguments *a, const Operands *o, long first, long end,
                             Strip strip, const Panel *panel, const vec *products, long point_step) {
    const int side = tile + 2;
    for (long index = first; index < end;) {
        const Run run = run_at(tile, a, index, end);
        EACH(v, panel->vectors) {
            EACH(i, run.count) {
                const vec *from = products + (index - first + i) * panel->vectors + v;
                vec half[4][6];
                UNROLLED for (int x = 0; x < side; x++)
                    apply(BACK[tile / 4], tile, side, from + x * point_step, side * point_step, &half[0][x], 6);
                UNROLLED for (int y = 0; y < tile; y++) apply(BACK[tile / 4], tile, side, half[y], 1, &strip[y][i * tile], 1);
            }
            EACH(y, MIN(tile, a->out_size[Y] - run.y))
                write_pixels(a, o, strip[y], 1, place_of(a, run.image, 0, run.y + y, run.x), panel->filter + v * LANES,
                             MIN(LANES, panel->filters - v * LANES), MIN(run.count * tile, a->out_size[X] - run.x));
        }
        index += run.count;
    }
}

INLINE void winograd_task(const int tile, const Arguments *a, const Operands *o, char *scratch, long task) {
    const long points = (tile + 2) * (tile + 2), tiles = count_tiles(tile, a);
    const long first = PART(tiles, task / a->splits, a->blocks), end = PART(tiles, task / a->splits + 1, a->blocks), count = end - first;
    const long start = PART(count_panels(a), task % a->splits, a->splits), stop = PART(count_panels(a), task % a->splits + 1, a->splits);
    const long vectors = MIN(panel_at(a, stop).start - panel_at(a, start).start, PANELS_AT_ONCE * MOST_VECTORS);
    // Odd steps keep neighbours from falling into the same cache set.
    const long tile_step = CEIL_DIV(a->channels, LANES) | 1, spectra_step = count * tile_step | 1, products_step = count * vectors | 1;
    vec *spectra = TAKE(scratch, vec, points * spectra_step), *products = TAKE(scratch, vec, points * products_step);
    vec *grand = TAKE(scratch, vec, count * MOST_VECTORS);
    const float **pointers = TAKE(scratch, const float *, count);
    Strip *strip = TAKE(scratch, Strip, 1);

    transform_input(tile, a, o->input, first, end, *strip, spectra, tile_step, spectra_step);
    EACH(i, count) pointers[i] = (const float *)(spectra + i * tile_step);
    // A larger tile magnifies the sums' errors more, so its stretches are shorter.
    const Block block = {count, 1, a->channels, pointers, LONGEST_STRETCH * 2 / tile, grand, NULL};
    for (long from = start; from < stop; from += PANELS_AT_ONCE) {
        const long to = MIN(from + PANELS_AT_ONCE, stop), before = panel_at(a, from).start;
        EACH(point, points) for (long p = from; p < to; p++) {
            const Panel panel = panel_at(a, p);
            const vec *packed = (const vec *)o->weight + (point * vectors_in_group(a) + panel.start) * a->channels;
            const long ahead = p + 1 < to ? panel.vectors : vectors_in_group(a) - panel.start + before;
            multiply_block(a, o, &block, point * spectra_step * LANES, panel, packed, packed + ahead * a->channels,
                           products + point * products_step + (panel.start - before) * count);
        }
        for (long p = from; p < to; p++) {
            const Panel panel = panel_at(a, p);
            transform_output(tile, a, o, first, end, *strip, &panel, products + (panel.start - before) * count, products_step);
        }
    }
}

INLINE void pack_winograd(const int tile, const Arguments *a, const Operands *o, long index) {
    const Panel panel = panel_at(a, index);
    const long side = tile + 2, point_step = vectors_in_group(a) * a->channels;
    long elements[9];
    EACH(i, 9) elements[i] = element_at(a, i);
    EACH(c, a->channels) EACH(v, panel.vectors) {
        const float *from = filters_of(a, o->weight, &panel, v) + c * a->weight_channel;
        vec filter[3][3], half[6][3], *to = (vec *)o->output + panel.start * a->channels + c * panel.vectors + v;
        EACH(i, 9) filter[i / 3][i % 3] = read_filters(from + elements[i], a->weight_filter, MIN(LANES, panel.filters - v * LANES));
        EACH(x, 3) apply(OF_FILTER[tile / 4], tile + 2, 3, &filter[0][x], 3, &half[0][x], 3);
        EACH(y, side) apply(OF_FILTER[tile / 4], tile + 2, 3, half[y], 1, to + y * side * point_step, point_step);
    }
}

#define EXPORT_WINOGRAD(tile)                                                                            \
    static void f##tile##3(const Arguments *a, const Operands *o, char *scratch, long task) {            \
        winograd_task(tile, a, o, scratch, task);                                                        \
    }                                                                                                    \
    static void pack_f##tile##3(const Arguments *a, const Operands *o, char *scratch, long task) {       \
        pack_winograd(tile, a, o, task);                                                                 \
    }                                                                                                    \
    EXPORT(winograd_f##tile##3, f##tile##3, ON_DEMAND, a->blocks * a->splits)                            \
    EXPORT(pack_winograd_f##tile##3, pack_f##tile##3, EVEN_SHARES, count_panels(a))
EXPORT_WINOGRAD(2)
EXPORT_WINOGRAD(4)
