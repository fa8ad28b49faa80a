// Winograd F(tile, 3), for a tile of 2 or 4. A tile is as `tall` as it is wide, or one row tall, and
// then nothing is transformed along the height. A task takes a block of tiles and a share of the panels
// from the input transform, through one GEMM for each point, to the output transform, all within its cache.
//
// Along a transformed axis, a filter is cut into pieces of three taps that lie a stride apart, filled up
// with zeros. Along any other axis each tap is a piece. Every piece is then a plain 3x3 or 1x3 filter on
// its own view of the input, and a segment of the sum. The filters are packed as [point][panel][piece],
// less the pieces that are zero at that point.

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
#define PACKED_RUN (128 / LANES)
#define SIDE(tile) ((tile) > 1 ? (tile) + 2 : 1)

// to = matrix @ from. Once unrolled, the zero coefficients cost nothing.
#define apply(...) apply_either(0, __VA_ARGS__)
#define apply_transposed(...) apply_either(1, __VA_ARGS__)
INLINE void apply_either(const int is_transposed, const float matrix[6][6], const int rows, const int columns,
                         const vec *from, long from_step, vec *to, long to_step) {
    vec values[6];
    UNROLLED for (int j = 0; j < columns; j++) values[j] = from[j * from_step];
    UNROLLED for (int i = 0; i < rows; i++) {
        vec sum = {0};
        int is_first = 1;
        UNROLLED for (int j = 0; j < columns; j++) {
            const float m = is_transposed ? matrix[j][i] : matrix[i][j];
            if (m == 0) continue;
            sum = is_first ? m * values[j] : m == 1 || m == -1 ? sum + m * values[j] : madd(splat(m), values[j], sum);
            is_first = 0;
        }
        to[i * to_step] = sum;
    }
}

// Each tap along the axis at which a piece begins.
#define EACH_PIECE(tap, axis, tile) EACH(tap, a->kernel[axis]) if (tile == 1 || tap / a->stride[axis] % 3 == 0)

INLINE long count_pieces(const int tall, const int tile, const Arguments *a) {
    long count = 0;
    EACH_PIECE(ky, Y, tall) EACH_PIECE(kx, X, tile) count++;
    return a->kernel[Z] * count;
}

// The last point along an axis is the third tap alone, so a piece that lacks one is zero there.
INLINE int is_zero_at(const int tall, const int tile, const Arguments *a, long point, long ky, long kx) {
    return (point % SIDE(tile) == tile + 1 && kx + 2 * a->stride[X] >= a->kernel[X]) ||
           (point / SIDE(tile) == tall + 1 && ky + 2 * a->stride[Y] >= a->kernel[Y]);
}

// Fills in where each tile's spectrum begins, for the pieces that count at a point. Returns how many do.
static long point_at_pieces(const int tall, const int tile, const Arguments *a, long point, const vec *spectra,
                            long count, long tile_step, const float **pointers) {
    long pieces = 0;
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, tall) EACH_PIECE(kx, X, tile) {
        if (!is_zero_at(tall, tile, a, point, ky, kx)) {
            EACH(i, count) *pointers++ = (const float *)(spectra + i * tile_step);
            pieces++;
        }
        spectra += CEIL_DIV(a->groups * a->channels, LANES);
    }
    return pieces;
}

INLINE long count_tiles(const int tall, const int tile, const Arguments *a) {
    return a->images * a->out_size[Z] * CEIL_DIV(a->out_size[Y], tall) * CEIL_DIV(a->out_size[X], tile);
}

// Tiles of a block that lie side by side in the image.
typedef struct { long image, z, y, x, count; } Run;

INLINE Run run_at(const int tall, const int tile, const Arguments *a, long index, long end) {
    const long down = CEIL_DIV(a->out_size[Y], tall), across = CEIL_DIV(a->out_size[X], tile), x = index % across;
    const long plane = index / (down * across);
    return (Run){plane / a->out_size[Z], plane % a->out_size[Z], index / across % down * tall, x * tile,
                 MIN(MIN(across - x, end - index), LONGEST_RUN)};
}

// The pixels of a row that all the pieces of so many tiles see.
INLINE long strip_width(const int tile, const Arguments *a, long tiles) {
    long last = 0;
    EACH_PIECE(kx, X, tile) last = kx;
    return last + (tiles * tile + 1) * a->stride[X] + 1;
}

// The spectra lie as [point][tile][piece][channel], and the strip as [x][y].
INLINE void transform_input(const int tall, const int tile, const Arguments *a, const float *input, long first, long end,
                            vec *strip, vec *spectra, long tile_step, long point_step) {
    const int rows = SIDE(tall), side = SIDE(tile);
    const long vectors = CEIL_DIV(a->groups * a->channels, LANES), step = a->stride[X] * rows;
    for (long index = first; index < end;) {
        const Run run = run_at(tall, tile, a, index, end);
        const long width = strip_width(tile, a, run.count);
        EACH(c, vectors) {
            vec *to = spectra + (index - first) * tile_step + c;
            EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, tall) {
                EACH(y, rows)
                    read_pixels(a, (float *)(strip + y), rows * LANES,
                                row_of(a, input, run.image, run.z * a->stride[Z] - a->padding[Z] + kz,
                                       (run.y + y) * a->stride[Y] - a->padding[Y] + ky),
                                c * LANES, run.x * a->stride[X] - a->padding[X], width);
                // Down the columns first: neighbouring tiles and pieces share them.
                if (tall > 1) EACH(x, width) apply(INTO[tile / 4], side, side, strip + x * rows, 1, strip + x * rows, 1);
                EACH_PIECE(kx, X, tile) {
                    EACH(i, run.count) EACH(y, rows)
                        apply(INTO[tile / 4], side, side, strip + kx * rows + i * tile * step + y, step,
                              to + i * tile_step + y * side * point_step, point_step);
                    to += vectors;
                }
            }
        }
        index += run.count;
    }
}

// A panel's products lie as [point][tile][vector].
INLINE void transform_output(const int tall, const int tile, const Arguments *a, const Operands *o, long first, long end,
                             vec strip[][LONGEST_RUN * 4], const Panel *panel, const vec *products, long point_step) {
    const int side = SIDE(tile);
    for (long index = first; index < end;) {
        const Run run = run_at(tall, tile, a, index, end);
        EACH(v, panel->vectors) {
            EACH(i, run.count) {
                const vec *from = products + (index - first + i) * panel->vectors + v;
                vec half[4][6];
                UNROLLED for (int x = 0; x < side; x++)
                    if (tall == 1) half[0][x] = from[x * point_step];
                    else apply(BACK[tile / 4], tile, side, from + x * point_step, side * point_step, &half[0][x], 6);
                UNROLLED for (int y = 0; y < tall; y++) apply(BACK[tile / 4], tile, side, half[y], 1, &strip[y][i * tile], 1);
            }
            EACH(y, MIN(tall, a->out_size[Y] - run.y))
                write_pixels(a, o, strip[y], 1, place_of(a, run.image, run.z, run.y + y, run.x), panel->filter + v * LANES,
                             MIN(LANES, panel->filters - v * LANES), MIN(run.count * tile, a->out_size[X] - run.x));
        }
        index += run.count;
    }
}

INLINE void winograd_task(const int tall, const int tile, const Arguments *a, const Operands *o, char *scratch, long task) {
    const long points = SIDE(tall) * SIDE(tile), tiles = count_tiles(tall, tile, a);
    const long pieces = count_pieces(tall, tile, a), terms = pieces * a->channels, piece_step = CEIL_DIV(a->groups * a->channels, LANES);
    const long first = PART(tiles, task / a->splits, a->blocks), end = PART(tiles, task / a->splits + 1, a->blocks), count = end - first;
    const long start = PART(count_panels(a), task % a->splits, a->splits), stop = PART(count_panels(a), task % a->splits + 1, a->splits);
    const long vectors = MIN(panel_at(a, stop).start - panel_at(a, start).start, PANELS_AT_ONCE * MOST_VECTORS);
    // Odd steps keep neighbours from falling into the same cache set.
    const long tile_step = pieces * piece_step | 1, spectra_step = count * tile_step | 1, products_step = count * vectors | 1;
    vec *spectra = TAKE(scratch, vec, points * spectra_step), *products = TAKE(scratch, vec, points * products_step);
    vec *grand = TAKE(scratch, vec, count * MOST_VECTORS);
    const float **pointers = TAKE(scratch, const float *, pieces * count);
    void *strip = scratch;
    const int has_zeros = a->kernel[X] % (3 * a->stride[X]) || (tall > 1 && a->kernel[Y] % (3 * a->stride[Y]));

    transform_input(tall, tile, a, o->input, first, end, strip, spectra, tile_step, spectra_step);
    // A larger tile magnifies the sums' errors more, so its stretches are shorter.
    Block block = {count, pieces, a->channels, pointers, LONGEST_STRETCH / (tall == 4 ? 2 : 1), grand, NULL};
    for (long from = start; from < stop; from += PANELS_AT_ONCE) {
        const long to = MIN(from + PANELS_AT_ONCE, stop), before = panel_at(a, from).start;
        EACH(point, points) for (long p = from; p < to; p++) {
            if (p == from && (!point || has_zeros)) block.segments = point_at_pieces(tall, tile, a, point, spectra, count, tile_step, pointers);
            const Panel panel = panel_at(a, p);
            const vec *packed = (const vec *)o->weight + (point * count_vectors(a) + panel.start) * terms;
            const long ahead = p + 1 < to ? panel.vectors : count_vectors(a) - panel.start + before;
            multiply_block(a, o, &block, point * spectra_step * LANES + panel.group * a->channels, panel, packed, packed + ahead * terms,
                           products + point * products_step + (panel.start - before) * count);
        }
        for (long p = from; p < to; p++) {
            const Panel panel = panel_at(a, p);
            transform_output(tall, tile, a, o, first, end, strip, &panel, products + (panel.start - before) * count, products_step);
        }
    }
}

INLINE void pack_winograd(const int tall, const int tile, const Arguments *a, const Operands *o, long index) {
    const Panel panel = panel_at(a, index);
    const int side = SIDE(tile), taps = tall > 1 ? 3 : 1;
    const long terms = count_pieces(tall, tile, a) * a->channels, point_step = count_vectors(a) * terms;
    vec *to[6 * 6];
    EACH(point, SIDE(tall) * side) to[point] = (vec *)o->output + panel.start * terms + point * point_step;
    // The points' places often share a cache set, so each gets a run of vectors at a time.
    vec runs[6 * 6][PACKED_RUN + 1];
    long filled = 0;
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, tall) EACH_PIECE(kx, X, tile) EACH(c, a->channels) EACH(v, panel.vectors) {
        const float *from = filters_of(a, o->weight, &panel, v) + c * a->weight_channel + a->weight_start + kz * a->weight_step[Z];
        vec filter[3][3], half[6][3];
        EACH(i, taps) EACH(j, 3) {
            const long y = ky + i * a->stride[Y], x = kx + j * a->stride[X];
            filter[i][j] = y >= a->kernel[Y] || x >= a->kernel[X] ? (vec){0}
                : read_filters(from + y * a->weight_step[Y] + x * a->weight_step[X], a->weight_filter, MIN(LANES, panel.filters - v * LANES));
        }
        if (tall > 1) EACH(x, 3) apply(OF_FILTER[tile / 4], side, 3, &filter[0][x], 3, &half[0][x], 3);
        EACH(y, SIDE(tall)) apply(OF_FILTER[tile / 4], side, 3, tall > 1 ? half[y] : filter[0], 1, &runs[y * side][filled], PACKED_RUN + 1);
        if (++filled < PACKED_RUN && (c + 1 < a->channels || v + 1 < panel.vectors)) continue;
        EACH(point, SIDE(tall) * side)
            if (!is_zero_at(tall, tile, a, point, ky, kx)) memcpy(to[point], runs[point], sizeof(vec) * filled), to[point] += filled;
        filled = 0;
    }
}

#define EXPORT_WINOGRAD(name, tall, tile)                                                       \
    static void task_##name(const Arguments *a, const Operands *o, char *scratch, long task) {  \
        winograd_task(tall, tile, a, o, scratch, task);                                         \
    }                                                                                           \
    static void pack_##name(const Arguments *a, const Operands *o, char *scratch, long task) {  \
        pack_winograd(tall, tile, a, o, task);                                                  \
    }                                                                                           \
    EXPORT(winograd_##name, task_##name, a->blocks * a->splits)                                 \
    EXPORT(pack_winograd_##name, pack_##name, count_panels(a))
EXPORT_WINOGRAD(f23, 2, 2)
EXPORT_WINOGRAD(f43, 4, 4)
EXPORT_WINOGRAD(1d, 1, 4)
