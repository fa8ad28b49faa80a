// Convolutions and products in narrower arithmetic than their tensors' dtype, with channels last in the output.
// As in direct.c a task copies what its patch sees, and on the way it smooths and narrows each pixel.
// So no narrow activation passes through memory, and a pixel's bits depend on no other pixel.
//
// With `is_scaled`, the scales and the shifts are followed by a smoothing factor for each input channel,
// and where only the weights are int8, by a row of scales for each block of them.

INLINE const float *smoothing_of(const Arguments *a, const Operands *o) { return a->is_scaled ? o->bias + 2 * a->groups * a->filters : NULL; }

INLINE vec smoothed(const int dtype, const void *pixel, const float *smoothing, long c, long lanes) {
    const vec v = get(dtype, pixel, c, lanes);
    return smoothing ? v * load_some(smoothing + c, lanes) : v;
}

// Whole vectors first, so that they need no masks.
#define ALONG_CHANNELS(count, ...)                                                        \
    do {                                                                                  \
        long c = 0;                                                                       \
        for (const long lanes = LANES; c + LANES <= (count); c += LANES) { __VA_ARGS__; } \
        const long lanes = (count) - c;                                                   \
        if (lanes) { __VA_ARGS__; }                                                       \
    } while (0)

// Writes the pixel's step, its zero point and its bytes. The 256 levels span just its own values and zero, so
// nothing is clipped. Floats are compared as integers, which lets a NaN win and become the step.
INLINE void quantize_pixel(const int dtype, float *to, const void *pixel, const float *smoothing, long channels, long is_symmetric) {
    ivec above = {0}, below = {0};
    ALONG_CHANNELS(channels, const ivec bits = (ivec)smoothed(dtype, pixel, smoothing, c, lanes);
                   above = larger_integer(above, bits), below = larger_integer(below, bits ^ INT32_MIN));
    UNROLLED for (int done = 0; done < __builtin_ctz(LANES); done++)  // each ends in one half of the lanes
        above = below = larger_integer(INTERLEAVE(above, below, LOW_HALVES), INTERLEAVE(above, below, HIGH_HALVES));
    const float highest = ((vec)above)[0], lowest = ((vec)above)[LANES / 2];
    float step = highest * (1.0f / 255) + lowest * (1.0f / 255) + 0x1p-126f;
    if (is_symmetric && step == step) step = MAX(MAX(highest, lowest) / 127.5f, 0x1p-23f);
    const float inverse = 1 / step;
    const ivec zero = nearest_integer(splat(is_symmetric ? 128 : lowest * inverse)) + LEAST_BYTE;
    to[0] = step + (step - step), to[1] = ((vec)zero)[0];  // an infinity has no level, and counts as a NaN
    ALONG_CHANNELS(channels, store_bytes((char *)(to + 2) + c, nearest_integer(smoothed(dtype, pixel, smoothing, c, lanes) * inverse) + zero));
}

// Pixels lie `across` elements apart, and their copies `pitch` floats. Each may spill a vector of zeros into the next.
INLINE void narrow_pixels(const int dtype, const Arguments *a, const float *smoothing, float *to, long pitch, const char *from, long across, long count) {
    const long channels = a->in_channels, arithmetic = a->arithmetic;
    for (; count; count--, to += pitch, from += across * bytes_in(dtype)) {
        if (is_on_quads(arithmetic)) quantize_pixel(dtype, to, from, smoothing, channels, a->is_symmetric);
        else if (arithmetic == ON_PAIRS) ALONG_CHANNELS(channels, store_as(BFLOAT16, to, c, smoothed(dtype, from, smoothing, c, lanes), LANES));
        else ALONG_CHANNELS(channels, *(vec *)(to + c) = smoothed(dtype, from, smoothing, c, lanes));
    }
}

// `room` has a row of floats, for an input with channels first.
static void narrow_row(const Arguments *a, const Operands *o, float *to, long pitch, long row, long x, long count, float *room) {
    const long first = row < 0 ? count : MIN(MAX(-x, 0), count), end = MAX(MIN(a->in_size[X] - x, count), first);
    if (first) memset(to, 0, sizeof(float) * first * pitch);
    if (first < end) {
        long across = a->in_stride[X];
        const char *from = (const char *)o->input + (row + (x + first) * across) * bytes_in(a->dtype);
        if (a->in_channel != 1) {
            copy_row(a, a->in_channels, room, o->input + row, x + first, end - first);
            from = (const char *)room, across = a->in_channels;
        }
        if (a->dtype == FLOAT32) narrow_pixels(FLOAT32, a, smoothing_of(a, o), to + first * pitch, pitch, from, across, end - first);
        else narrow_pixels(BFLOAT16, a, smoothing_of(a, o), to + first * pitch, pitch, from, across, end - first);
    }
    if (end < count) memset(to + end * pitch, 0, sizeof(float) * (count - end) * pitch);
}

// A task's patch as a block of rows, in a copy whose pixels take `terms` floats for each group.
static Block narrow_patch(const Arguments *a, const Operands *o, Scratch *scratch, long task, long terms) {
    const Patch at = patch_at(a, task / a->splits);
    const long has_steps = is_on_quads(a->arithmetic), pitch = a->groups * terms + has_steps;
    const long joined = !has_steps && a->groups == 1 && a->dilation[X] == 1 ? a->kernel[X] : 1, segments = filter_size(a) / joined;
    const long most = a->patch_height * a->patch_width, widest = seen_by(a, X, a->patch_width);
    vec *grand = TAKE(scratch, vec, most * MOST_VECTORS);
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most * segments);
    float *seen = TAKE(scratch, float, a->kernel[Z] * seen_by(a, Y, a->patch_height) * widest * pitch + LANES);
    float *room = TAKE(scratch, float, a->in_channel == 1 ? 0 : widest * a->in_channels + LANES);
    if (is_measuring(o)) return (Block){0};

    const long height = seen_by(a, Y, at.height), width = seen_by(a, X, at.width);
    EACH(kz, a->kernel[Z]) EACH(y, height)
        narrow_row(a, o, seen + (kz * height + y) * width * pitch, pitch, seen_row(a, &at, kz, y), at.left * a->stride[X] - a->padding[X], width, room);
    locate_in_copy(a, &at, seen + has_steps, pitch, joined, pointers, places);
    // Integers lose no digit in a long sum.
    return (Block){at.height * at.width, segments, joined * terms, pointers, has_steps ? terms : LONGEST_K_BLOCK, grand, places,
                   .arithmetic = a->arithmetic, .output_dtype = a->dtype};
}

INLINE vec *take_totals(const Arguments *a, Scratch *scratch) { return TAKE(scratch, vec, a->patch_height * a->patch_width * MOST_VECTORS); }
INLINE long first_panel(const Arguments *a, long split) { return PART(count_panels(a), split, a->splits); }

// The packed weight's terms are those that are multiplied. On quads the first of each element of the filter is
// minus the sum of the others, which takes the pixel's zero point out.
static void narrow_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    vec *totals = take_totals(a, scratch);
    const Block block = narrow_patch(a, o, scratch, task, a->channels);
    if (is_measuring(o)) return;

    const long start = first_panel(a, task % a->splits), end = first_panel(a, task % a->splits + 1);
    for (long p = start; p < end; p++) {
        const Panel panel = panel_at(a, p), next = panel_at(a, p + 1 < end ? p + 1 : start);
        multiply_block(a, o, &block, panel.group * a->channels, panel, packed_panel(a, o, &panel), packed_panel(a, o, &next), totals);
    }
}
EXPORT_WITH_SCRATCH(int8, narrow_task, count_patches(a) * a->splits)
EXPORT_WITH_SCRATCH(bfloat16, narrow_task, count_patches(a) * a->splits)
EXPORT_WITH_SCRATCH(gemm_rounding, narrow_task, count_patches(a) * a->splits)
