// Direct convolution in either layout. A task takes a patch of one plane of the output, and a share
// of the panels. It copies what the patch sees, with channels last and with the padding. A row of
// the filter is then one segment of the sum, which suits few channels too.

static void copy_row(const Arguments *a, long channels, float *to, const float *row, long x, long count) {
    if (row && a->in_channel == 1 && a->in_stride[X] == channels) {
        const long first = MIN(MAX(-x, 0), count), end = MAX(MIN(a->in_size[X] - x, count), first);
        memset(to, 0, sizeof(float) * first * channels);
        if (first < end) memcpy(to + first * channels, row + (x + first) * channels, sizeof(float) * (end - first) * channels);
        memset(to + end * channels, 0, sizeof(float) * (count - end) * channels);
    } else {
        // Backwards, because a last, partial vector spills into the next pixel.
        for (long c = (channels - 1) / LANES * LANES; c >= 0; c -= LANES) read_channels(a, to + c, channels, row, c, MIN(LANES, channels - c), x, count);
    }
}

// A zero completes an odd number of channels.
INLINE void pair_up(const long channels, float *to, const uint16_t *from, long across, long down, long count) {
    EACH(i, count) for (long c = 0; c < channels; c += 2) {
        const uint16_t *first = from + i * across + c * down;
        const uint32_t pair = *first | (c + 1 < channels ? (uint32_t)first[down] << 16 : 0);
        memcpy(to++, &pair, sizeof pair);
    }
}

// From a dense bfloat16 image into pairs, which `a->channels` counts.
static void copy_pairs(const Arguments *a, float *to, const uint16_t *row, long x, long count) {
    const long first = row ? MIN(MAX(-x, 0), count) : count, end = MAX(MIN(a->in_size[X] - x, count), first);
    const long channels = a->in_image / (a->in_size[Z] * a->in_size[Y] * a->in_size[X]), across = a->in_stride[X];
    memset(to, 0, sizeof(float) * first * a->channels);
    memset(to + end * a->channels, 0, sizeof(float) * (count - end) * a->channels);
    if (first == end) return;
    to += first * a->channels, row += (x + first) * across;
    if (channels == 3) pair_up(3, to, row, across, a->in_channel, end - first);  // colours, with the loop unrolled
    else pair_up(channels, to, row, across, a->in_channel, end - first);
}

// The row of the input that a patch sees as its y-th, under the filter's plane `kz`; -1 in the padding.
INLINE long seen_row(const Arguments *a, const Patch *at, long kz, long y) {
    return row_start(a, at->image, at->z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z], at->top * a->stride[Y] - a->padding[Y] + y);
}

// Fills in where each pixel's segments begin in a copy with pixels of `pitch` floats, and where its outputs go.
// A segment is so many `joined` elements of the filter.
static void locate_in_copy(const Arguments *a, const Patch *at, const float *seen, long pitch, long joined, const float **pointers, long *places) {
    const long height = at->height, width = at->width, pixel_stride = a->stride[X] * pitch;
    const long row_stride = seen_by(a, X, width) * pitch, plane_stride = seen_by(a, Y, height) * row_stride;
    EACH(kz, a->kernel[Z]) EACH(ky, a->kernel[Y]) EACH(kx, a->kernel[X] / joined) EACH(y, height) {
        const float *row = seen + kz * plane_stride + (y * a->stride[Y] + ky * a->dilation[Y]) * row_stride + kx * a->dilation[X] * pitch;
        EACH(x, width) *pointers++ = row + x * pixel_stride;
    }
    const long place = place_of(a, at->image, at->z, at->top, at->left), down = a->out_stride[Y], across = a->out_stride[X];
    EACH(y, height) EACH(x, width) places[y * width + x] = place + y * down + x * across;
}

static void direct_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Patch at = patch_at(a, task / a->splits);
    const long channels = a->groups * a->channels, count = at.height * at.width;
    const long seen_height = seen_by(a, Y, at.height), seen_width = seen_by(a, X, at.width);
    const long row_stride = seen_width * channels, plane_stride = seen_height * row_stride;
    const long joined = a->groups == 1 && a->dilation[X] == 1 ? MAX(1, a->kernel[X]) : 1, segments = filter_size(a) / joined;
    const long most = a->patch_height * a->patch_width;
    vec *totals = TAKE(scratch, vec, most * MOST_VECTORS), *grand = TAKE(scratch, vec, most * MOST_VECTORS);
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most * segments);
    float *seen = TAKE(scratch, float, a->kernel[Z] * seen_by(a, Y, a->patch_height) * seen_by(a, X, a->patch_width) * channels + LANES);
    if (is_measuring(o)) return;

    EACH(kz, a->kernel[Z]) EACH(y, seen_height) {
        const long row = seen_row(a, &at, kz, y), x = at.left * a->stride[X] - a->padding[X];
        float *copy = seen + kz * plane_stride + y * row_stride;
        if (a->dtype == FLOAT32) copy_row(a, channels, copy, row < 0 ? NULL : o->input + row, x, seen_width);
        else copy_pairs(a, copy, row < 0 ? NULL : (const uint16_t *)o->input + row, x, seen_width);
    }
    locate_in_copy(a, &at, seen, channels, joined, pointers, places);

    const Block block = {count, segments, joined * a->channels, pointers, LONGEST_K_BLOCK, grand, a->out_channel == 1 ? places : NULL,
                         .arithmetic = arithmetic_of(a->dtype), .output_dtype = a->dtype};
    const long run = a->out_stride[Y] == at.width * a->out_stride[X] ? count : at.width;  // whole rows are written as one
    const long start = PART(count_panels(a), task % a->splits, a->splits);
    const long end = PART(count_panels(a), task % a->splits + 1, a->splits);
    for (long p = start; p < end; p++) {
        const Panel panel = panel_at(a, p), next = panel_at(a, p + 1 < end ? p + 1 : start);
        multiply_block(a, o, &block, panel.group * a->channels, panel, packed_panel(a, o, &panel),
                       packed_panel(a, o, &next), totals);
        for (long v = 0; v < panel.vectors && !block.places; v++)
            for (long i = 0; i < count; i += run)
                write_pixels(a, o, totals + i * panel.vectors + v, panel.vectors, places[i], panel.filter + v * LANES,
                             MIN(LANES, panel.filters - v * LANES), run);
    }
}
EXPORT_WITH_SCRATCH(direct, direct_task, count_patches(a) * a->splits)
EXPORT_WITH_SCRATCH(direct_bfloat16, direct_task, count_patches(a) * a->splits)
