// Moving pixels between a tensor in either layout and vectors that run along the channels.

// Where a row of the input begins, or -1 if it lies in the padding.
INLINE long row_start(const Arguments *a, long image, long z, long y) {
    if (z < 0 || z >= a->in_size[Z] || y < 0 || y >= a->in_size[Y]) return -1;
    return image * a->in_image + z * a->in_stride[Z] + (y & (a->in_ring - 1)) * a->in_stride[Y];
}

INLINE const float *row_of(const Arguments *a, const float *input, long image, long z, long y) {
    const long start = row_start(a, image, z, y);
    return start < 0 ? NULL : input + start;
}

INLINE long place_of(const Arguments *a, long image, long z, long y, long x) {
    return a->out_start + image * a->out_image + z * a->out_stride[Z] + y * a->out_stride[Y] + x * a->out_stride[X];
}

// The input that `count` neighbouring outputs see, along one axis.
INLINE long seen_by(const Arguments *a, int axis, long count) {
    return (count - 1) * a->stride[axis] + (a->kernel[axis] - 1) * a->dilation[axis] + 1;
}

// A rectangle in one plane of the output.
typedef struct { long image, z, top, left, height, width; } Patch;

INLINE Patch largest_patch(const Arguments *a) { return (Patch){.height = a->patch_height, .width = a->patch_width}; }

INLINE long count_patches(const Arguments *a) {
    return a->images * a->out_size[Z] * CEIL_DIV(a->out_size[Y], a->patch_height) * CEIL_DIV(a->out_size[X], a->patch_width);
}

INLINE Patch patch_at(const Arguments *a, long index) {
    const long down = CEIL_DIV(a->out_size[Y], a->patch_height), across = CEIL_DIV(a->out_size[X], a->patch_width);
    const long plane = index / (down * across), top = index / across % down * a->patch_height, left = index % across * a->patch_width;
    return (Patch){plane / a->out_size[Z], plane % a->out_size[Z], top, left, MIN(a->patch_height, a->out_size[Y] - top),
                   MIN(a->patch_width, a->out_size[X] - left)};
}

// Every second number.
INLINE vec load_even(const float *from, long lanes) {
    const long read = 2 * lanes - 1;
    return INTERLEAVE(load_some(from, MIN(LANES, read)), load_some(from + LANES, MAX(0, read - LANES)), EVEN_LANES);
}

INLINE void copy_every(const long stride, float *to, const float *from, long count) {
    if (stride > 2) EACH(i, count) to[i] = from[i * stride];
    else for (long i = 0; i < count; i += LANES) {
        const long lanes = MIN(LANES, count - i);
        store_some(to + i, stride == 2 ? load_even(from + 2 * i, lanes) : load_some(from + i, lanes), lanes);
    }
}

// With channels first, the pixels lie side by side or two apart. Writes a whole vector for each of
// `count` pixels, from left to right and `pitch` floats apart. Pixels outside the image, and lanes past
// the first `lanes`, are zero.
static void read_channels(const Arguments *a, float *to, long pitch, const float *row, long channel, long lanes, long x, long count) {
    const long first = row ? MIN(MAX(-x, 0), count) : count, end = MAX(MIN(a->in_size[X] - x, count), first);
    const long across = a->in_stride[X], down = a->in_channel;
    EACH(i, first) *(vec *)(to + i * pitch) = (vec){0};
    if (down == 1)
        for (long i = first; i < end; i++) *(vec *)(to + i * pitch) = load_some(row + channel + (x + i) * across, lanes);
    else
        for (long i = first; i < end; i += LANES) {
            const long some = MIN(LANES, end - i);
            const float *from = row + channel * down + (x + i) * across;
            vec block[LANES];
            if (across == 2) UNROLLED for (int c = 0; c < LANES; c++) block[c] = LIKELY(c < lanes) ? load_even(from + c * down, some) : (vec){0};
            else UNROLLED for (int c = 0; c < LANES; c++) block[c] = LIKELY(c < lanes) ? load_some(from + c * down, some) : (vec){0};
            // The processor's own prefetcher does not follow so many planes at once.
            UNROLLED for (int c = 0; c < LANES; c++) __builtin_prefetch(from + c * down + a->in_stride[Y], 0, 2);
            transpose(block);
            UNROLLED for (int j = 0; j < LANES; j++)
                if (LIKELY(j < some)) *(vec *)(to + (i + j) * pitch) = block[j];
        }
    for (long i = end; i < count; i++) *(vec *)(to + i * pitch) = (vec){0};
}

INLINE void read_pixels(const Arguments *a, float *to, long pitch, const float *row, long channel, long x, long count) {
    read_channels(a, to, pitch, row, channel, MIN(LANES, a->groups * a->channels - channel), x, count);
}

// Finishes `count` pixels of a row, whose sums are `pitch` vectors apart.
static void write_pixels(const Arguments *a, const Operands *o, const vec *from, long pitch, long place,
                         long filter, long lanes, long count) {
    const Epilogue e = epilogue_of(o, a->activation);
    const long across = a->out_stride[X], down = a->out_channel, start = place + filter * down;
    const vec bias = bias_at(&e, filter, lanes);
    if (down == 1) {
        EACH(i, count) finish(&e, start + i * across, from[i * pitch] + bias, lanes);
        return;
    }
    for (long i = 0; i < count; i += LANES) {
        const long some = MIN(LANES, count - i);
        vec block[LANES];
        UNROLLED for (int j = 0; j < LANES; j++) block[j] = LIKELY(j < some) ? from[(i + j) * pitch] + bias : bias;
        transpose(block);
        EACH(k, lanes) __builtin_prefetch(e.output + start + k * down + i * across + a->out_stride[Y], 1, 2);
        EACH(k, lanes) finish_spaced(&e, start + k * down + i * across, across, block[k], some);
    }
}

INLINE long filter_size(const Arguments *a) { return a->kernel[Z] * a->kernel[Y] * a->kernel[X]; }

// Where the i-th element of a filter lies, counted along the width first.
INLINE long element_at(const Arguments *a, long i) {
    return a->weight_start + i / (a->kernel[Y] * a->kernel[X]) * a->weight_stride[Z] +
           i / a->kernel[X] % a->kernel[Y] * a->weight_stride[Y] + i % a->kernel[X] * a->weight_stride[X];
}

// One weight of each of `lanes` filters, which lie `pitch` apart.
INLINE vec read_filters(const float *weight, long pitch, long lanes) {
    if (pitch == 1) return load_some(weight, lanes);
    vec v = {0};
    if (lanes == LANES)
        UNROLLED for (int k = 0; k < LANES; k++) v[k] = weight[k * pitch];
    else
        EACH(k, lanes) v[k] = weight[k * pitch];
    return v;
}
