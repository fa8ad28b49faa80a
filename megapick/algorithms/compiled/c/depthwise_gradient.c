// The weight's gradient of a depthwise convolution. A task takes a vector of channels, which run along the lanes.

#define ELEMENTS_AT_ONCE 9

// totals[k] += the sum over a patch of the gradient times what element k of the filter sees.
static void correlate(const Arguments *a, const Patch *at, const vec *gradient, const vec *seen, long row, const long *elements, vec *totals) {
    vec sums[ELEMENTS_AT_ONCE] = {0};
    long k_size = 0;
    EACH(y, at->height) for (long x = 0; x < at->width;) {
        const long count = MIN(at->width - x, LONGEST_K_BLOCK - k_size);
        const vec *pixel = seen + y * a->stride[Y] * row + x * a->stride[X];
        for (const vec *end = gradient + count; gradient < end; gradient++, pixel += a->stride[X])
            UNROLLED for (int k = 0; k < ELEMENTS_AT_ONCE; k++) sums[k] = madd(*gradient, pixel[elements[k]], sums[k]);
        x += count, k_size += count;
        if (k_size < LONGEST_K_BLOCK && (x < at->width || y + 1 < at->height)) continue;
        UNROLLED for (int k = 0; k < ELEMENTS_AT_ONCE; k++) totals[k] += sums[k], sums[k] = (vec){0};
        k_size = 0;
    }
}

static void depthwise_gradient(const Arguments *a, const Operands *o, const AtOnce *most, Scratch *scratch, float *spans, long task) {
    const long span = task / a->blocks, channel = task % a->blocks * LANES, lanes = MIN(LANES, a->groups - channel);
    const long size = filter_size(a), rounded = CEIL_DIV(size, ELEMENTS_AT_ONCE) * ELEMENTS_AT_ONCE;
    const long row = seen_by(a, X, a->patch_width), plane = row * seen_by(a, Y, a->patch_height);
    vec *totals = TAKE(scratch, vec, rounded), *gradient = TAKE(scratch, vec, a->patch_height * a->patch_width), bias = {0};
    long *elements = TAKE(scratch, long, rounded);
    vec *seen = TAKE(scratch, vec, a->kernel[Z] * plane);
    if (is_measuring(o)) return;

    const Gradients g = gradients_of_span(a, o, spans, span);
    EACH(i, rounded) totals[i] = (vec){0}, elements[i] = element_in_copy(a, MIN(i, size - 1), plane, row, 1);

    for (long index = PART(count_patches(a), span, a->splits); index < PART(count_patches(a), span + 1, a->splits); index++) {
        const Patch at = patch_at(a, index);
        const long pixels = at.height * at.width;
        EACH(kz, a->kernel[Z]) EACH(y, seen_by(a, Y, at.height)) {
            const Inside in = inside_of(a, &at, kz, y);
            vec *to = seen + kz * plane + y * row;
            EACH(x, in.first) to[x] = (vec){0};
            get_pixels(a->dtype, o->input, in.at + channel * a->in_channel, a->in_stride[X], a->in_channel, lanes, in.end - in.first, to + in.first, 1);
            for (long x = in.end; x < row; x++) to[x] = (vec){0};
        }
        get_patch(a, o, &at, channel, lanes, gradient, 1);
        for (long i = 0; i < size; i += ELEMENTS_AT_ONCE) correlate(a, &at, gradient, seen, row, elements + i, totals + i);
        for (long i = 0; g.bias && i < pixels; i += LONGEST_K_BLOCK) bias += sum_of_vectors(gradient + i, 1, MIN(LONGEST_K_BLOCK, pixels - i));
    }
    put_weights(&g, channel * size, size, lanes, totals, 1, size);
    if (g.bias) put(g.dtype, g.bias, channel, bias, lanes);
}
EXPORT_WEIGHT_GRADIENT(depthwise_gradient)
