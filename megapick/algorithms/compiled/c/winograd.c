// Winograd F(tile, taps): F(2, 3), F(4, 3), F(3, 4) and F(2, 5). A tile is as `tall` as it is wide, or one row
// tall, and then nothing is transformed along the height. A task takes a block of tiles and a share of the panels
// from the input transform, through one GEMM for each point, to the output transform, all within its cache.
// Where that leaves many threads too few tiles, the three are phases instead, with the same sums.
//
// Along a transformed axis, a filter is cut into pieces of so many taps that lie a stride apart, filled up
// with zeros. Along any other axis each tap is a piece. Every piece is then a plain filter on
// its own view of the input, and a segment of the sum. The filters are packed as [point][panel][piece],
// less the pieces that are zero at that point. With few channels, all pieces are one segment and share vectors.
//
// For redo.h, the plain panels follow those, and then a flag for each panel: whether a filter in it counts.
// If one does, direct.c takes the call, with the same arguments.

// The matrices of algorithms/portable/winograd.py, for 4 points and for 6.
static const float INTO[2][6][6] = {
    {{1, 0, -1, 0}, {0, 0.5, 0.5, 0}, {0, -0.5, 0.5, 0}, {0, -1, 0, 1}},
    {{1, 0, -676. / 225, 0, 256. / 225, 0},
     {0, 576. / 595, 4608. / 2975, -256. / 595, -2048. / 2975, 0},
     {0, -576. / 595, 4608. / 2975, 256. / 595, -2048. / 2975, 0},
     {0, -25. / 357, -50. / 1071, 64. / 357, 128. / 1071, 0},
     {0, 25. / 357, -50. / 1071, -64. / 357, 128. / 1071, 0},
     {0, 225. / 256, 0, -169. / 64, 0, 1}}};
#define POWERS(x) {1, x, x * x, x * x * x, x * x * x * x}
#define AT_4_POINTS(k_size) {POWERS(0), POWERS(1), POWERS(-1), {[k_size - 1] = 1}}
#define AT_6_POINTS(k_size) {POWERS(0), POWERS(0.625), POWERS(-0.625), POWERS(1.5), POWERS(-1.5), {[k_size - 1] = 1}}
// A polynomial's values, the last at infinity. It transforms a filter, and its transpose the products.
static const float VALUES[2][6][6][6] = {
    {[2] = AT_4_POINTS(2), [3] = AT_4_POINTS(3)},
    {[2] = AT_6_POINTS(2), [3] = AT_6_POINTS(3), [4] = AT_6_POINTS(4), [5] = AT_6_POINTS(5)}};

typedef struct { int tall, tile, taps; } Form;  // constants, in all but the exported functions

#define FILTERS_AT_ONCE 128  // whose products stay in the cache with the spectra
#define PANELS_AT_ONCE (FILTERS_AT_ONCE / (LANES * MOST_VECTORS))
#define CHANNELS_AT_ONCE 64
#define LONGEST_RUN 16  // of tiles that are transformed together
#define SMALL_IMAGE 256  // pixels
#define PACKED_RUN (128 / LANES)
#define SIDE(tile) ((tile) > 1 ? (tile) + f.taps - 1 : 1)
#define TO_SPECTRUM INTO[SIDE(f.tile) == 6]
#define OF_FILTER VALUES[SIDE(f.tile) == 6][f.taps]
#define OF_TILE VALUES[SIDE(f.tile) == 6][f.tile]

// to = matrix @ from, or the transpose of one of VALUES. Once unrolled, the zero coefficients cost nothing.
#define apply(...) apply_either(0, __VA_ARGS__)
#define apply_transposed(...) apply_either(1, __VA_ARGS__)
INLINE void apply_either(const int is_transposed, const float matrix[6][6], const int rows, const int columns,
                         const vec *from, long from_stride, vec *to, long to_stride) {
    vec values[6];
    UNROLLED for (int j = 0; j < columns; j++) values[j] = from[j * from_stride];
    UNROLLED for (int i = 0; i < rows; i++) {
        vec sum = {0};
        int is_first = 1;
        UNROLLED for (int j = 0; j < columns; j++) {
            const float m = is_transposed ? matrix[j][i] : matrix[i][j];
            // Opposite points have equal or opposite powers, so all rows share their sum and their difference.
            const int is_paired = is_transposed && j > 0 && j < columns - 1;
            if (m == 0 || (is_paired && j % 2 == 0)) continue;
            const vec value = !is_paired ? values[j] : i % 2 ? values[j] - values[j + 1] : values[j] + values[j + 1];
            sum = is_first ? m * value : m == 1 || m == -1 ? sum + m * value : madd(splat(m), value, sum);
            is_first = 0;
        }
        to[i * to_stride] = sum;
    }
}

// Each tap along the axis at which a piece begins.
#define EACH_PIECE(tap, axis, tile) EACH(tap, a->kernel[axis]) if (tile == 1 || tap / a->stride[axis] % f.taps == 0)

INLINE long count_pieces(const Form f, const Arguments *a) {
    long count = 0;
    EACH_PIECE(ky, Y, f.tall) EACH_PIECE(kx, X, f.tile) count++;
    return a->kernel[Z] * count;
}

INLINE int has_few_channels(const Arguments *a) { return a->channels < FEW_CHANNELS; }

// With few filters the products are smaller than the spectra, so they stay in the cache while the channels pass in chunks.
INLINE long channels_at_once(const Form f, const Arguments *a) {
    const int is_chunked = a->groups == 1 && count_pieces(f, a) == 1 && a->filters <= FILTERS_AT_ONCE &&
                           a->channels > 2 * CHANNELS_AT_ONCE && a->channels <= CHANNELS_AT_ONCE * K_BLOCKS_IN_A_TOTAL;
    return is_chunked ? CHANNELS_AT_ONCE : a->channels;
}

// The last point along an axis is the last tap alone, so a piece that lacks one is zero there.
INLINE int is_zero_at(const Form f, const Arguments *a, long point, long ky, long kx) {
    const int last = SIDE(f.tile) - 1;
    return !has_few_channels(a) && ((point % SIDE(f.tile) == last && kx + (f.taps - 1) * a->stride[X] >= a->kernel[X]) ||
                                    (point / SIDE(f.tile) == last && ky + (f.taps - 1) * a->stride[Y] >= a->kernel[Y]));
}

// Fills in where each tile's spectrum begins, for the pieces that count at a point. Returns how many do.
static long point_at_pieces(const Form f, const Arguments *a, long point, const vec *spectra,
                            long count, long tile_stride, const float **pointers) {
    long pieces = 0;
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, f.tall) EACH_PIECE(kx, X, f.tile) {
        if (!is_zero_at(f, a, point, ky, kx)) {
            EACH(i, count) *pointers++ = (const float *)(spectra + i * tile_stride);
            pieces++;
        }
        if (has_few_channels(a)) return 1;
        spectra += CEIL_DIV(a->groups * a->channels, LANES);
    }
    return pieces;
}

INLINE long count_tiles(const Form f, const Arguments *a) {
    return a->images * a->out_size[Z] * CEIL_DIV(a->out_size[Y], f.tall) * CEIL_DIV(a->out_size[X], f.tile);
}

// Tiles of a block that lie side by side in the image.
typedef struct { long image, z, y, x, count; } Run;

INLINE Run run_at(const Form f, const Arguments *a, long index, long end) {
    const long down = CEIL_DIV(a->out_size[Y], f.tall), across = CEIL_DIV(a->out_size[X], f.tile), x = index % across;
    const long plane = index / (down * across);
    return (Run){plane / a->out_size[Z], plane % a->out_size[Z], index / across % down * f.tall, x * f.tile,
                 MIN(MIN(across - x, end - index), LONGEST_RUN)};
}

// The pixels of a row that all the pieces of so many tiles see.
INLINE long strip_width(const Form f, const Arguments *a, long tiles) {
    long last = 0;
    EACH_PIECE(kx, X, f.tile) last = kx;
    return last + (tiles * f.tile + f.taps - 2) * a->stride[X] + 1;
}

// One vector of channels. The spectra lie as [point][tile][piece][channel], and the strip as [x][y].
INLINE void transform_run(const Form f, const Arguments *a, const float *input, const Run run, long channel,
                          vec *strip, vec *to, long piece_stride, long tile_stride, long point_stride) {
    const int rows = SIDE(f.tall), side = SIDE(f.tile);
    const long pitch = a->stride[X] * rows, width = strip_width(f, a, run.count);
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, f.tall) {
        EACH(y, rows)
            read_pixels(a, (float *)(strip + y), rows * LANES,
                        row_of(a, input, run.image, run.z * a->stride[Z] - a->padding[Z] + kz,
                               (run.y + y) * a->stride[Y] - a->padding[Y] + ky),
                        channel, run.x * a->stride[X] - a->padding[X], width);
        // Down the columns first: neighbouring tiles and pieces share them.
        if (f.tall > 1) EACH(x, width) apply(TO_SPECTRUM, side, side, strip + x * rows, 1, strip + x * rows, 1);
        EACH_PIECE(kx, X, f.tile) {
            EACH(i, run.count) EACH(y, rows)
                apply(TO_SPECTRUM, side, side, strip + kx * rows + i * f.tile * pitch + y, pitch,
                      to + i * tile_stride + y * side * point_stride, point_stride);
            to += piece_stride;
        }
    }
}

// A small image with channels first is transposed whole, since its rows would not fill the vectors, and runs share rows.
INLINE void transform_input(const Form f, const Arguments *a, const float *input, long first, long end, long channel, long vectors,
                            vec *strip, vec *spectra, long tile_stride, long point_stride) {
    const long pixels = a->in_size[Y] * a->in_size[X], tiles = count_tiles(f, a) / a->images;
    const int is_small = f.tall > 1 && a->in_channel != 1 && a->in_size[Z] == 1 && pixels <= SMALL_IMAGE;
    vec image[SMALL_IMAGE];
    Arguments as_row = *a, transposed = *a;
    as_row.in_size[X] = pixels, as_row.in_stride[Y] = LANES * a->in_channel;  // so that the next channels are prefetched
    transposed.in_image = 0, transposed.in_channel = 1, transposed.in_stride[Y] = LANES * a->in_size[X], transposed.in_stride[X] = LANES;
    for (long start = first, stop; start < end; start = stop) {
        const Run leading = run_at(f, a, start, end);
        stop = is_small ? MIN(end, (leading.image + 1) * tiles) : start + leading.count;
        EACH(c, vectors) {
            if (is_small) read_pixels(&as_row, (float *)image, LANES, input + leading.image * a->in_image, channel + c * LANES, 0, pixels);
            Run run = leading;
            for (long index = start;; run = run_at(f, a, index, stop)) {
                transform_run(f, is_small ? &transposed : a, is_small ? (float *)image : input, run, is_small ? 0 : channel + c * LANES,
                              strip, spectra + (index - first) * tile_stride + c, vectors, tile_stride, point_stride);
                if ((index += run.count) == stop) break;
            }
        }
    }
}

// A piece and a channel: where in the input it begins, for the first output.
typedef struct { const float *channel; long z, y, x; } Lane;

// One row of a strip. Each lane's pixels are lined up, and then all are transposed.
static void read_lanes(const Arguments *a, const Lane *from, long count, const Run *run, long y, long width, vec *to, long to_stride) {
    const long stride = a->stride[X], pitch = stride * a->in_stride[X];
    vec lines[LANES][CEIL_DIV(LONGEST_RUN * 4 + 2, LANES)];
    EACH(k, count) {
        const float *row = row_of(a, from[k].channel, run->image, run->z * a->stride[Z] + from[k].z, (run->y + y) * a->stride[Y] + from[k].y);
        const long x = run->x * stride + from[k].x;
        long first = 0, end = row ? width : 0;
        while (first < end && x + first * stride < 0) first++;
        while (first < end && x + (end - 1) * stride >= a->in_size[X]) end--;
        if (end - first < width) EACH(i, CEIL_DIV(width, LANES)) lines[k][i] = (vec){0};
        if (first < end) copy_every(MAX(pitch, 1), (float *)lines[k] + first, row + (x + first * stride) * a->in_stride[X], end - first);
    }
    EACH_VECTOR(x, width) {
        vec block[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) block[k] = k < count ? lines[k][x / LANES] : (vec){0};
        transpose(block);
        UNROLLED for (int j = 0; j < LANES; j++)
            if (LIKELY(j < lanes)) to[(x + j) * to_stride] = block[j];
    }
}

// The input transform for few channels: a vector's lanes run along [piece][channel].
INLINE void transform_few_channels(const Form f, const Arguments *a, const float *input, long first, long end,
                                   vec *strip, vec *spectra, long tile_stride, long point_stride) {
    const int rows = SIDE(f.tall), side = SIDE(f.tile);
    Lane lanes[LANES];
    long count = 0, left = count_pieces(f, a) * a->channels;
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, f.tall) EACH_PIECE(kx, X, f.tile) EACH(c, a->channels) {
        lanes[count++] = (Lane){input + c * a->in_channel, kz - a->padding[Z], ky - a->padding[Y], kx - a->padding[X]};
        if (--left && count < LANES) continue;
        for (long index = first; index < end;) {
            const Run run = run_at(f, a, index, end);
            const long width = run.count * f.tile + f.taps - 1;
            EACH(y, rows) read_lanes(a, lanes, count, &run, y, width, strip + y, rows);
            if (f.tall > 1) EACH(x, width) apply(TO_SPECTRUM, side, side, strip + x * rows, 1, strip + x * rows, 1);
            EACH(i, run.count) EACH(y, rows)
                apply(TO_SPECTRUM, side, side, strip + i * f.tile * rows + y, rows,
                      spectra + (index - first + i) * tile_stride + y * side * point_stride, point_stride);
            index += run.count;
        }
        spectra++, count = 0;
    }
}

// In a packed weight, in floats.
INLINE long plain_start(const Form f, const Arguments *a) { return SIDE(f.tall) * SIDE(f.tile) * LANES * count_vectors(a) * count_pieces(f, a) * a->channels; }
INLINE long flags_start(const Form f, const Arguments *a) { return plain_start(f, a) + LANES * count_vectors(a) * filter_size(a) * a->channels; }

INLINE const vec *plain_panels(const Form f, const Arguments *a, const float *packed) { return (const vec *)(packed + plain_start(f, a)); }

typedef vec Outputs[][LONGEST_RUN * 4];  // a run's outputs, as [y][x]

// A bit for each output of a run: whether its window was looked at, and held only zeros.
typedef struct { uint64_t is_known[4], is_so[4]; } Zeros;

// Mends the doubtful outputs of the i-th tile of a run, for the panel's v-th vector.
OUT_OF_LINE void redo_tile(const Form f, const Arguments *a, const Operands *o, const Run *run, long i, const Panel *panel, long v,
                           vec largest_product, Zeros *zeros, Outputs strip) {
    const float *input = o->input + panel->group * a->channels * a->in_channel;
    const long end = MIN((i + 1) * f.tile, a->out_size[X] - run->x);
    const long rows = MIN(f.tall, a->out_size[Y] - run->y);
    unsigned hushed = 0;
    EACH(y, rows) for (long x = i * f.tile + 1; x < end; x++)
        hushed |= lanes_hushed(larger_magnitude(strip[y][x - 1], strip[y][x]), largest_product);
    EACH(y, rows) for (long x = i * f.tile; x < end; x++) {
        const vec magnitude = magnitude_of(strip[y][x]);
        if (!is_doubtful(magnitude, largest_product) && !(hushed & lanes_less(magnitude, QUIET * largest_product))) continue;
        const Pixel at = {run->image, run->z, run->y + y, run->x + x};
        if (!(zeros->is_known[y] >> x & 1)) zeros->is_so[y] |= (uint64_t)sees_only_zeros(a, input, &at) << x;
        zeros->is_known[y] |= 1ul << x;
        if (zeros->is_so[y] >> x & 1 && is_finite(largest_product)) strip[y][x] = (vec){0};  // an infinite weight would make it NaN
        else strip[y][x] = sum_directly(a, input, &at, plain_panels(f, a, o->weight) + panel->start * filter_size(a) * a->channels + v, panel->vectors);
    }
}

// From one vector's products to the outputs of `count` tiles. Returns a bit for each tile that is doubtful.
INLINE unsigned transform_tiles(const Form f, const vec *from, long tile_stride, long point_stride, long count, Outputs strip, vec *largest_product) {
    const int rows = SIDE(f.tall), side = SIDE(f.tile), last = f.tile - 1;
    unsigned doubtful = 0;
    for (long i = 0; i < count; i++, from += tile_stride) {
        vec half[4][6], largest = {0}, least, least_pair, corners = {0};
        UNROLLED for (int x = 0; x < side; x++) {
            vec column[6];
            UNROLLED for (int y = 0; y < rows; y++) column[y] = from[(y * side + x) * point_stride];
            UNROLLED for (int y = 0; y < rows; y++) largest = larger_magnitude(largest, column[y]);
            if (f.tall == 1) half[0][x] = column[0];
            else apply_transposed(OF_TILE, f.tile, side, column, 1, &half[0][x], 6);
        }
        UNROLLED for (int y = 0; y < f.tall; y++) {
            vec row[4];
            apply_transposed(OF_TILE, f.tile, side, half[y], 1, row, 1);
            UNROLLED for (int x = 0; x < f.tile; x++) strip[y][i * f.tile + x] = row[x];
            UNROLLED for (int x = 0; x < f.tile; x++) least = x || y ? smaller_magnitude(least, row[x]) : row[x];
            UNROLLED for (int x = 1; x < f.tile; x += 2) {
                const vec pair = larger_magnitude(row[x - 1], row[x]);
                least_pair = x > 1 || y ? smaller_magnitude(least_pair, pair) : pair;
            }
            if (y == 0 || y == f.tall - 1) corners += row[0] + row[last];
        }
        largest_product[i] = or_nan(largest, corners);
        doubtful |= (is_doubtful(least, largest_product[i]) | (lanes_hushed(least_pair, largest_product[i]) != 0)) << i;
    }
    return doubtful;
}

// That function for one form, out of line: inside a task, gcc would keep the products on the stack.
typedef unsigned TransformTiles(const vec *from, long tile_stride, long point_stride, long count, Outputs strip, vec *largest_product);

// A panel's products lie as [point][tile][vector].
INLINE void transform_output(const Form f, TransformTiles *transform, const Arguments *a, const Operands *o, long first, long end,
                             Outputs strip, const Panel *panel, const vec *products, long point_stride) {
    for (long index = first; index < end;) {
        const Run run = run_at(f, a, index, end);
        Zeros zeros = {0};
        EACH(v, panel->vectors) {
            vec largest_product[LONGEST_RUN];
            unsigned doubtful = transform(products + (index - first) * panel->vectors + v, panel->vectors, point_stride, run.count, strip, largest_product);
            for (long i = 0; doubtful; i++, doubtful >>= 1)
                if (doubtful & 1) redo_tile(f, a, o, &run, i, panel, v, largest_product[i], &zeros, strip);
            EACH(y, MIN(f.tall, a->out_size[Y] - run.y))
                write_pixels(a, o, strip[y], 1, place_of(a, run.image, run.z, run.y + y, run.x), panel->filter + v * LANES,
                             MIN(LANES, panel->filters - v * LANES), MIN(run.count * f.tile, a->out_size[X] - run.x));
        }
        index += run.count;
    }
}

// A larger tile magnifies the sums' errors more, so its K blocks are shorter.
INLINE long longest_k_block(const Form f) { return LONGEST_K_BLOCK / (SIDE(f.tall) == 6 ? 2 : 1); }

// For the pixels of a run of tiles, on their way in or out.
INLINE void *take_strip(const Form f, const Arguments *a, Scratch *scratch) {
    return TAKE(scratch, vec, SIDE(f.tall) * seen_by(a, X, 4 * LONGEST_RUN + f.taps - 1));
}

// For one group and one piece. The spectra and the products of all tiles lie in the shared scratch, so no tile is transformed
// twice, and the points divide the products: each thread reads only its own part of the filters.
INLINE void stage_task(const Form f, TransformTiles *transform, const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long points = SIDE(f.tall) * SIDE(f.tile), tiles = count_tiles(f, a), vectors = CEIL_DIV(a->channels, LANES);
    const long tile_stride = vectors | 1, spectra_stride = tiles * tile_stride | 1, products_stride = tiles * count_vectors(a) | 1;
    const long index = task / a->splits % a->blocks, split = task % a->splits;
    const long first = PART(tiles, index, a->blocks), end = PART(tiles, index + 1, a->blocks);
    vec *spectra = TAKE_SHARED(scratch, vec, points * spectra_stride), *products = TAKE_SHARED(scratch, vec, points * products_stride);
    vec *grand = TAKE(scratch, vec, CEIL_DIV(tiles, a->blocks) * MOST_VECTORS);
    const float **pointers = TAKE(scratch, const float *, CEIL_DIV(tiles, a->blocks));
    void *strip = take_strip(f, a, scratch);
    if (is_measuring(o)) return;

    spectra += first * tile_stride;
    if (a->stage == PREPARING) {
        const long start = PART(vectors, split, a->splits), count = PART(vectors, split + 1, a->splits) - start;
        return transform_input(f, a, o->input, first, end, start * LANES, count, strip, spectra + start, tile_stride, spectra_stride);
    }
    const long point = task / (a->splits * a->blocks), chunk = channels_at_once(f, a);
    for (long p = PART(count_panels(a), split, a->splits); p < PART(count_panels(a), split + 1, a->splits); p++) {
        const Panel panel = panel_at(a, p);
        vec *own = products + panel.start * tiles + first * panel.vectors;
        if (a->stage == FINISHING) {
            transform_output(f, transform, a, o, first, end, strip, &panel, own, products_stride);
            continue;
        }
        const long segments = point_at_pieces(f, a, point, spectra, end - first, tile_stride, pointers);
        for (long channel = 0; channel < a->channels; channel += chunk) {
            const Block block = {end - first, segments, MIN(chunk, a->channels - channel), pointers, longest_k_block(f), grand, .adds = channel > 0};
            const vec *packed = (const vec *)o->weight + (point * count_vectors(a) + panel.start) * a->channels + channel * panel.vectors;
            multiply_block(a, o, &block, point * spectra_stride * LANES + channel, panel, packed, packed + block.length * panel.vectors,
                           own + point * products_stride);
        }
    }
}

INLINE long count_winograd_tasks(const Form f, const Arguments *a) {
    return a->blocks * a->splits * (a->stage == MULTIPLYING ? SIDE(f.tall) * SIDE(f.tile) : 1);
}

INLINE void winograd_task(const Form f, TransformTiles *transform, const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long points = SIDE(f.tall) * SIDE(f.tile), tiles = count_tiles(f, a);
    const long pieces = count_pieces(f, a), k_size = pieces * a->channels, is_few = has_few_channels(a), chunk = channels_at_once(f, a);
    const long first = PART(tiles, task / a->splits, a->blocks), end = PART(tiles, task / a->splits + 1, a->blocks), count = end - first;
    const long start = PART(count_panels(a), task % a->splits, a->splits), stop = PART(count_panels(a), task % a->splits + 1, a->splits);
    const long at_once = chunk < a->channels ? stop - start : PANELS_AT_ONCE;
    const long vectors = MIN(panel_at(a, stop).start - panel_at(a, start).start, at_once * MOST_VECTORS);
    // Odd strides keep neighbours from falling into the same cache set.
    const long tile_stride = (is_few ? CEIL_DIV(k_size, LANES) : pieces * CEIL_DIV(a->groups * chunk, LANES)) | 1;
    const long spectra_stride = count * tile_stride | 1, products_stride = count * vectors | 1;
    const long most = CEIL_DIV(tiles, a->blocks), most_vectors = MIN(count_vectors(a), FILTERS_AT_ONCE / LANES);
    vec *spectra = TAKE(scratch, vec, points * (most * tile_stride | 1)), *products = TAKE(scratch, vec, points * (most * most_vectors | 1));
    vec *grand = TAKE(scratch, vec, most * MOST_VECTORS);
    const float **pointers = TAKE(scratch, const float *, pieces * most);
    void *strip = take_strip(f, a, scratch);
    if (is_measuring(o)) return;

    const int has_zeros = !is_few && (a->kernel[X] % (f.taps * a->stride[X]) || (f.tall > 1 && a->kernel[Y] % (f.taps * a->stride[Y])));

    for (long channel = 0; channel < a->channels; channel += chunk) {
        const long channels = MIN(chunk, a->channels - channel);
        if (is_few) transform_few_channels(f, a, o->input, first, end, strip, spectra, tile_stride, spectra_stride);
        else transform_input(f, a, o->input, first, end, channel, CEIL_DIV(a->groups * channels, LANES), strip, spectra, tile_stride, spectra_stride);
        Block block = {count, pieces, is_few ? k_size : channels, pointers, longest_k_block(f), grand, .adds = channel > 0};
        for (long from = start; from < stop; from += at_once) {
            const long to = MIN(from + at_once, stop), before = panel_at(a, from).start;
            EACH(point, points) for (long p = from; p < to; p++) {
                if (p == from && (!point || has_zeros)) block.segments = point_at_pieces(f, a, point, spectra, count, tile_stride, pointers);
                const Panel panel = panel_at(a, p);
                const vec *packed = (const vec *)o->weight + (point * count_vectors(a) + panel.start) * k_size + channel * panel.vectors;
                const long ahead = p + 1 < to ? panel.vectors : count_vectors(a) - panel.start + before;
                multiply_block(a, o, &block, point * spectra_stride * LANES + panel.group * a->channels, panel, packed, packed + ahead * k_size,
                               products + point * products_stride + (panel.start - before) * count);
            }
            for (long p = from; p < to && channel + channels == a->channels; p++) {
                const Panel panel = panel_at(a, p);
                transform_output(f, transform, a, o, first, end, strip, &panel, products + (panel.start - before) * count, products_stride);
            }
        }
    }
}

INLINE void pack_winograd(const Form f, const Arguments *a, const Operands *o, long index) {
    const Panel panel = panel_at(a, index);
    const int side = SIDE(f.tile), rows = f.tall > 1 ? f.taps : 1;
    const long k_size = count_pieces(f, a) * a->channels, point_stride = count_vectors(a) * k_size;
    vec *to[6 * 6], *plain = (vec *)plain_panels(f, a, o->output) + panel.start * filter_size(a) * a->channels;
    EACH(point, SIDE(f.tall) * side) to[point] = (vec *)o->output + panel.start * k_size + point * point_stride;
    // The points' places often share a cache set, so each gets a run of vectors at a time.
    vec runs[6 * 6][PACKED_RUN + 1];
    long filled = 0;
    EACH(kz, a->kernel[Z]) EACH_PIECE(ky, Y, f.tall) EACH_PIECE(kx, X, f.tile) EACH(c, a->channels) EACH(v, panel.vectors) {
        const float *from = filters_of(a, o->weight, &panel, v) + c * a->weight_channel + a->weight_start + kz * a->weight_stride[Z];
        vec filter[5][5], half[6][5];
        EACH(i, rows) EACH(j, f.taps) {
            const long y = ky + i * a->stride[Y], x = kx + j * a->stride[X];
            filter[i][j] = (vec){0};
            if (y >= a->kernel[Y] || x >= a->kernel[X]) continue;
            filter[i][j] = read_filters(from + y * a->weight_stride[Y] + x * a->weight_stride[X], a->weight_filter, MIN(LANES, panel.filters - v * LANES));
            plain[(((kz * a->kernel[Y] + y) * a->kernel[X] + x) * a->channels + c) * panel.vectors + v] = filter[i][j];
        }
        if (f.tall > 1) EACH(x, f.taps) apply(OF_FILTER, side, f.taps, &filter[0][x], 5, &half[0][x], 5);
        EACH(y, SIDE(f.tall)) apply(OF_FILTER, side, f.taps, f.tall > 1 ? half[y] : filter[0], 1, &runs[y * side][filled], PACKED_RUN + 1);
        if (++filled < PACKED_RUN && (c + 1 < a->channels || v + 1 < panel.vectors)) continue;
        EACH(point, SIDE(f.tall) * side)
            if (!is_zero_at(f, a, point, ky, kx)) memcpy(to[point], runs[point], sizeof(vec) * filled), to[point] += filled;
        filled = 0;
    }
    int counts = 0;
    EACH(v, panel.vectors) counts |= any_filter_counts(plain + v, panel.vectors, filter_size(a) * a->channels);
    o->output[flags_start(f, a) + index] = counts;
}

static int any_panel_counts(const Form f, const Arguments *a, const float *packed) {
    EACH(panel, count_panels(a)) if (packed[flags_start(f, a) + panel]) return 1;
    return 0;
}

#define EXPORT_WINOGRAD(name, ...)                                                                                                             \
    OUT_OF_LINE unsigned tiles_##name(const vec *from, long tile_stride, long point_stride, long count, Outputs strip, vec *largest_product) { \
        return transform_tiles((Form){__VA_ARGS__}, from, tile_stride, point_stride, count, strip, largest_product);                           \
    }                                                                                                                                          \
    OUT_OF_LINE void stage_##name(const Arguments *a, const Operands *o, Scratch *scratch, long task) {                                        \
        stage_task((Form){__VA_ARGS__}, tiles_##name, a, o, scratch, task);                                                                    \
    }                                                                                                                                          \
    static void task_##name(const Arguments *a, const Operands *o, Scratch *scratch, long task) {                                              \
        if (a->stage) stage_##name(a, o, scratch, task);                                                                                       \
        else winograd_task((Form){__VA_ARGS__}, tiles_##name, a, o, scratch, task);                                                            \
    }                                                                                                                                          \
    static void pack_##name(const Arguments *a, const Operands *o, Scratch *scratch, long task) {                                              \
        pack_winograd((Form){__VA_ARGS__}, a, o, task);                                                                                        \
    }                                                                                                                                          \
    static void measure_##name(const Arguments *a, const Operands *o, Scratch *scratch, long task) {                                           \
        Scratch direct = *scratch;                                                                                                             \
        direct_task(a, o, &direct, task), task_##name(a, o, scratch, task);                                                                    \
        scratch->own = MAX(scratch->own, direct.own);                                                                                          \
    }                                                                                                                                          \
    EXPORT_MEASURED(transformed_##name, task_##name, count_winograd_tasks((Form){__VA_ARGS__}, a), measure_##name)                             \
    long megapick_plan_winograd_##name(Arguments *a) { return megapick_plan_transformed_##name(a); }                                           \
    void megapick_winograd_##name(Member *m, const Arguments *a, const void *input, const void *weight, const void *bias,                      \
                                  const void *residual, void *output, char *scratch) {                                                         \
        const Form f = {__VA_ARGS__};                                                                                                          \
        const Arguments *last = a->stage ? a + (FINISHING - PREPARING) : a;                                                                    \
        if (any_panel_counts(f, a, weight)) megapick_direct(m, last, input, plain_panels(f, a, weight), bias, residual, output, scratch);      \
        else megapick_transformed_##name(m, a, input, weight, bias, residual, output, scratch);                                                \
    }                                                                                                                                          \
    EXPORT_PACKER(pack_winograd_##name, pack_##name, count_panels(a), flags_start((Form){__VA_ARGS__}, a) + count_panels(a))
EXPORT_WINOGRAD(f23, 2, 2, 3)
EXPORT_WINOGRAD(f43, 4, 4, 3)
EXPORT_WINOGRAD(f25, 2, 2, 5)
EXPORT_WINOGRAD(f34, 3, 3, 4)
EXPORT_WINOGRAD(1d, 1, 4, 3)
