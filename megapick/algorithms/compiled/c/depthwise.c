// Depthwise convolution: a microkernel for TILE pixels of one row and LANES channels, and two ways
// to feed it. The filters are packed as [vector of channels][element].

#define TILE DEPTHWISE_TILE
#define ARE_MASKS_FREE(dtype) (HAS_MASKS && dtype == FLOAT32)  // if not, a partial vector takes the general code

// A series of tiles. From one to the next, the pixels, the filters and the output move on by `*_advance`.
typedef struct {
    long count, pixel_advance, filter_advance, out_advance, bias_advance;
    long lines;                  // the filter's rows that lie within the input
    const void *const *pixels;   // for each line: the row of the input
    const long *elements;        // for each line: its first element in the filter
    const vec *filter;
    long left, step;  // where the window begins in each row, in pixels, and the numbers in a pixel
    long width;       // of a row: beyond it, and before 0, is padding
    long lanes, outputs, channel, place, out_stride;
} Tiles;

// A `size` of 0 stands for any width, stride and dilation. Otherwise each pixel is loaded once, and
// meets every element that reaches it. An inner tile is whole, and sees no padding. In float32 a smooth activation is left out.
INLINE void convolve(const int dtype, const int size, const int stride, const int is_inner, const Arguments *a, const Epilogue *given, const Tiles *tiles) {
    const Epilogue e = *given;
    const Tiles t = *tiles;
    const long lanes = is_inner || (size && !ARE_MASKS_FREE(dtype)) ? LANES : t.lanes;
    const long width = a->kernel[X], any_stride = a->stride[X], dilation = a->dilation[X];
    const long first = MAX(0, -t.left), end = MAX(first, MIN(t.width - t.left, (t.outputs - 1) * stride + size));
    uint32_t inside = size && first < 32 ? (1ul << end) - (1ul << first) : 0;
    EACH(tile, t.count) {
        vec sums[TILE], grand[TILE], lost[TILE];
        UNROLLED for (int r = 0; r < TILE; r++) sums[r] = grand[r] = lost[r] = (vec){0};
        long k_size = 0;
        EACH(line, t.lines) {
            const char *pixel = (const char *)t.pixels[line] + (t.left * t.step + tile * t.pixel_advance) * bytes_in(dtype);
            const vec *elements = t.filter + t.elements[line] + tile * t.filter_advance;
            if (size) {
                // They are read again from memory if the registers are too few.
                vec held[7];
                const vec *weights = TILE + size + 3 <= REGISTERS ? held : elements;
                UNROLLED for (int k = 0; k < size; k++) held[k] = elements[k];
                UNROLLED for (int i = 0; i < (TILE - 1) * stride + size; i++, pixel += t.step * bytes_in(dtype)) {
                    // Or each address and each bit would get a register, and too few are left.
                    __asm__("" : "+r"(pixel), "+r"(inside));
                    if (!is_inner && !LIKELY(inside & 1 << i)) continue;
                    const vec value = widen(dtype, pixel, lanes);
                    UNROLLED for (int k = 0; k < size; k++)
                        if (i >= k && (i - k) % stride == 0 && (i - k) / stride < TILE)
                            sums[(i - k) / stride] = madd(value, weights[k], sums[(i - k) / stride]);
                }
            } else EACH(k, width) {
                UNROLLED for (int r = 0; r < TILE; r++) {
                    const long i = r * any_stride + k * dilation;
                    if (is_inner || (0 <= t.left + i && t.left + i < t.width))
                        sums[r] = madd(get(dtype, pixel, i * t.step, lanes), elements[k], sums[r]);
                }
                if (!LIKELY(++k_size % LONGEST_K_BLOCK))
                    UNROLLED for (int r = 0; r < TILE; r++) lost[r] += sums[r], sums[r] = (vec){0}, carry(&grand[r], &lost[r]);
            }
        }
        if (k_size >= LONGEST_K_BLOCK) UNROLLED for (int r = 0; r < TILE; r++) sums[r] = sums[r] + lost[r] + grand[r];
        const long channel = t.channel + tile * t.bias_advance;
        if (dtype != FLOAT32 && e.scale) {
            const vec scale = load_some(e.scale + channel, lanes), shift = load_some(e.shift + channel, lanes);
            UNROLLED for (int r = 0; r < TILE; r++) sums[r] = madd(sums[r], scale, shift);
        } else {
            const vec bias = e.bias ? get(dtype, e.bias, channel, lanes) : (vec){0};
            UNROLLED for (int r = 0; r < TILE; r++) sums[r] += bias;
        }
        long place = t.place + tile * t.out_advance;
        if (dtype == FLOAT32 && LIKELY(!e.residual)) {
            if (e.low == 0) UNROLLED for (int r = 0; r < TILE; r++) sums[r] = at_most(e.high, at_least(0, sums[r]));
            UNROLLED for (int r = 0; r < TILE; r++, place += t.out_stride)
                if (is_inner || r < t.outputs) store_some(e.output + place, sums[r], lanes);
        } else {  // through memory, since a call would take the registers
            vec stored[TILE];
            UNROLLED for (int r = 0; r < TILE; r++) stored[r] = sums[r];
            if (e.residual) EACH(r, t.outputs) stored[r] += get(dtype, e.residual, place + r * t.out_stride, lanes);
            if (dtype != FLOAT32 && e.smooth_activation) activate_rows((float *)stored, (long[]){0}, 1, t.outputs * LANES, e.smooth_activation);
            EACH(r, t.outputs) put(dtype, e.output, place + r * t.out_stride, at_most(e.high, at_least(e.low, stored[r])), lanes);
        }
    }
}

typedef void Convolver(const Arguments *, const Epilogue *, const Tiles *);

#define EACH_FILTER(DO) DO(0, 1) DO(3, 1) DO(3, 2) DO(5, 1) DO(5, 2) DO(7, 1)
#define CONVOLVER(name, ...) static void name(const Arguments *a, const Epilogue *e, const Tiles *t) { convolve(__VA_ARGS__, a, e, t); }
#define DEFINE_CONVOLVERS(size, stride)                          \
    CONVOLVER(inner_##size##_##stride, FLOAT32, size, stride, 1) \
    CONVOLVER(outer_##size##_##stride, FLOAT32, size, stride, 0) \
    CONVOLVER(narrow_##size##_##stride, BFLOAT16, size, stride, 0)
EACH_FILTER(DEFINE_CONVOLVERS)

INLINE Convolver *convolver_for(const Arguments *a, int is_inner, int is_partial) {
#define OF(size, by) (a->dtype == BFLOAT16 ? narrow_##size##_##by : is_inner ? inner_##size##_##by : outer_##size##_##by)
#define MATCH(size, by) if (size && a->kernel[X] == size && a->stride[X] == by) return OF(size, by);
    if (a->dilation[X] == 1 && filter_size(a) <= LONGEST_K_BLOCK && (!is_partial || ARE_MASKS_FREE(a->dtype))) { EACH_FILTER(MATCH) }
    return OF(0, 1);
}

// With channels last, straight from the input. A task takes a part of a row of the output, and a share of the channels.
static void depthwise_last_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const void **pixels = TAKE(scratch, const void *, a->kernel[Z] * a->kernel[Y]);
    long *elements = TAKE(scratch, long, a->kernel[Z] * a->kernel[Y]);
    if (is_measuring(o)) return;

    const Patch at = patch_at(a, task / a->splits);
    const Epilogue e = scaling_epilogue(a, o);
    const long bytes = bytes_in(a->dtype), vectors = CEIL_DIV(a->groups, LANES), reach = seen_by(a, X, TILE);
    const long first = PART(vectors, task % a->splits, a->splits) * LANES;
    const long channels = MIN(a->groups, PART(vectors, task % a->splits + 1, a->splits) * LANES) - first, whole = channels / LANES;
    const vec *packed = (const vec *)(o->weight + a->packed_start) + first / LANES * filter_size(a);
    Convolver *inner = convolver_for(a, 1, 0), *outer = convolver_for(a, 0, 0), *partial = convolver_for(a, 0, 1);
    Tiles t = {whole, LANES, filter_size(a), LANES, LANES, 0, pixels, elements, packed, .step = a->in_stride[X],
               .width = a->in_size[X], .lanes = LANES, .channel = first, .out_stride = a->out_stride[X]};
    EACH(kz, a->kernel[Z]) EACH(ky, a->kernel[Y]) {
        const long row = row_start(a, at.image, at.z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z],
                                   at.top * a->stride[Y] - a->padding[Y] + ky * a->dilation[Y]);
        if (row < 0) continue;
        pixels[t.lines] = (const char *)o->input + (row + first) * bytes;
        elements[t.lines++] = (kz * a->kernel[Y] + ky) * a->kernel[X];
    }
    for (long x = at.left, end = at.left + at.width; x < end; x += TILE) {
        t.left = x * a->stride[X] - a->padding[X], t.outputs = MIN(TILE, end - x);
        t.place = place_of(a, at.image, at.z, at.top, x) + first;
        (t.outputs == TILE && t.left >= 0 && t.left + reach <= t.width ? inner : outer)(a, &e, &t);
        if (channels % LANES) {
            Tiles rest = t;
            rest.count = 1, rest.lanes = channels % LANES, rest.channel += whole * LANES;
            rest.place += whole * LANES, rest.filter += whole * filter_size(a);
            EACH(line, t.lines) pixels[line] += whole * LANES * bytes;
            partial(a, &e, &rest);
            EACH(line, t.lines) pixels[line] -= whole * LANES * bytes;
        }
        if (e.smooth_activation && a->dtype == FLOAT32) {
            long places[TILE];
            EACH(r, TILE) places[r] = t.place + r * t.out_stride;
            activate_rows(e.output, places, t.outputs, channels, e.smooth_activation);
        }
    }
}
EXPORT_WITH_SCRATCH(depthwise_last, depthwise_last_task, count_patches(a) * a->splits)

// A row of the input with its pixels spaced out. The zeros between them are there already.
INLINE void read_spaced(const Arguments *a, vec *to, const float *row, long channel, long x, long count) {
    if (a->spacing[X] == 1) return read_pixels(a, (float *)to, LANES, row, channel, x, count);
    const long spacing = a->spacing[X], first = (spacing - x % spacing) % spacing;
    if (first < count)
        read_pixels(a, (float *)(to + first), spacing * LANES, row, channel, (x + first) / spacing, CEIL_DIV(count - first, spacing));
}

// In either layout. A task takes a patch and one vector of channels. The rows that it needs pass
// through a ring, so each is read and transposed once.
static void depthwise_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long vectors = CEIL_DIV(a->groups, LANES), channel = task % vectors * LANES, lanes = MIN(LANES, a->groups - channel);
    const Patch at = patch_at(a, task / vectors);
    const long count = CEIL_DIV(at.width, TILE), width = seen_by(a, X, count * TILE), reach = seen_by(a, Y, 1);
    const long lines = a->kernel[Z] * a->kernel[Y];
    const void **pixels = TAKE(scratch, const void *, lines);
    long *elements = TAKE(scratch, long, lines);
    vec *ring = TAKE(scratch, vec, a->kernel[Z] * reach * seen_by(a, X, CEIL_DIV(a->patch_width, TILE) * TILE));
    vec *sums = TAKE(scratch, vec, MAX(a->patch_height * 2 * LANES, a->patch_width) + TILE);
    if (is_measuring(o)) return;

    const vec *filter = (const vec *)(o->weight + a->packed_start) + task % vectors * filter_size(a);
    Tiles t = {count, TILE * a->stride[X] * LANES, 0, TILE * LANES, 0, lines, pixels, elements, filter,
               .step = LANES, .width = width, .lanes = LANES, .outputs = TILE, .out_stride = LANES};
    const Epilogue plain = epilogue_of(&(Operands){.output = (float *)sums}, NO_ACTIVATION);
    Convolver *inner = convolver_for(a, 1, 0);
    // Narrow rows that follow each other in the output are written as one, to fill the vectors.
    const int is_one_run = at.width < 2 * LANES && a->out_stride[Y] == at.width * a->out_stride[X];
    const long top = at.top * a->stride[Y] - a->padding[Y], down = a->spacing[Y];
    if (a->spacing[X] > 1) memset(ring, 0, sizeof(vec) * a->kernel[Z] * reach * width);
    for (long y = 0, read = 0; y < at.height; y++) {
        for (read = MAX(read, y * a->stride[Y]); read < y * a->stride[Y] + reach; read++) EACH(kz, a->kernel[Z])
            if (down == 1 || (top + read) % down == 0)
                read_spaced(a, ring + (kz * reach + read % reach) * width,
                            row_of(a, o->input, at.image, at.z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z], down == 1 ? top + read : (top + read) / down),
                            channel, at.left * a->stride[X] - a->padding[X], width);
        t.lines = 0;
        EACH(kz, a->kernel[Z])
            for (long ky = 0, slot = y * a->stride[Y] % reach; ky < a->kernel[Y]; ky++, slot += a->dilation[Y]) {
                if (down > 1 && (top + y + ky * a->dilation[Y]) % down) continue;  // a row of zeros
                pixels[t.lines] = ring + (kz * reach + (slot < reach ? slot : slot - reach)) * width;
                elements[t.lines++] = (kz * a->kernel[Y] + ky) * a->kernel[X];
            }
        t.place = is_one_run ? y * at.width * LANES : 0;
        inner(a, &plain, &t);
        if (!is_one_run) write_pixels(a, o, sums, 1, place_of(a, at.image, at.z, at.top + y, at.left), channel, lanes, at.width);
    }
    if (is_one_run) write_pixels(a, o, sums, 1, place_of(a, at.image, at.z, at.top, at.left), channel, lanes, at.height * at.width);
}
EXPORT_WITH_SCRATCH(depthwise, depthwise_task, count_patches(a) * CEIL_DIV(a->groups, LANES))

static void pack_channels(const Arguments *a, const Operands *o, Scratch *scratch, long vector) {
    vec *packed = (vec *)(o->output + a->packed_start) + vector * filter_size(a);
    EACH(i, filter_size(a))
        packed[i] = read_filters(o->weight + vector * LANES * a->weight_group + element_at(a, i), a->weight_group,
                                 MIN(LANES, a->groups - vector * LANES));
}
EXPORT_PACKER(pack_depthwise, pack_channels, CEIL_DIV(a->groups, LANES), CEIL_DIV(a->groups, LANES) * LANES * filter_size(a))
