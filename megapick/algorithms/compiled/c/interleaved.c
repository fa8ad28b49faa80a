// A convolution, plain or transposed, on interleaved tiles. All of its geometry is in the passes, which leave out
// the taps that meet only padding. A task takes a vector of tiles and some filters, and goes through all channels.
// The weight lies by group, register tile, tap, channel and filter, as floats or doubles. Only floats are activated.

typedef struct {
    const vec *source;
    vec *target;
    const char *weights, *bias;
    long source_step, target_step;  // from one channel to the next
    long channels, tap_step, filters;
} FilterTile;

INLINE void convolve_pixels(const int is_double, const int width, const int length, const FilterTile *p, const Offsets *pixels,
                            const Offsets *taps, long count, int is_first) {
    const long bytes = is_double ? 8 : 4, step = p->source_step * sizeof(vec);
    vec sums[WIDEST_TILE][LONGEST_TILE];
    const char *from[LONGEST_TILE];
    EACH_OF_TILE sums[f][i] = (vec){0};
    UNROLLED for (int i = 0; i < length; i++) from[i] = (const char *)(p->source + pixels[i].source);
    for (const Offsets *tap = taps; tap < taps + count; tap++) {
        const char *weights = p->weights + tap->own * p->tap_step, *end = weights + p->channels * width * bytes;
        long at = tap->source * sizeof(vec);
        do {
            __asm__("" : "+r"(at));  // or gcc would step each address by itself
            // The same sums in two orders, so that the shorter side stays in registers.
            if (width > length) EACH_OF_TILE sums[f][i] = add_product_of(is_double, sums[f][i], *(const vec *)(from[i] + at), splat_number(is_double, weights, f));
            else UNROLLED for (int i = 0; i < length; i++) UNROLLED for (int f = 0; f < width; f++)
                sums[f][i] = add_product_of(is_double, sums[f][i], *(const vec *)(from[i] + at), splat_number(is_double, weights, f));
            at += step, weights += width * bytes;
        } while (weights < end);
    }
    UNROLLED for (int f = 0; f < width; f++) if (f == 0 || LIKELY(f < p->filters)) {
        vec *to = p->target + f * p->target_step;
        const vec bias = splat_number(is_double, p->bias, f);
        if (is_first) UNROLLED for (int i = 0; i < length; i++) to[pixels[i].own] = add_numbers(is_double, bias, sums[f][i]);
        else UNROLLED for (int i = 0; i < length; i++) to[pixels[i].own] = add_numbers(is_double, to[pixels[i].own], sums[f][i]);
    }
}

INLINE void convolve_cut(const int is_double, const int width, const Arguments *a, const Operands *o, const Cut *cut, const char *bias, const vec *source, vec *target) {
    const Tiling *t = details_of(a);
    const long bytes = is_double ? 8 : 4, tap_step = a->channels * width * bytes;
    const Pass *passes = passes_of(t);
    const Offsets *offsets = offsets_of(t);
    EACH(g, cut->groups) for (long f = 0; f < cut->filters; f += width) {
        const long group = cut->group + g, tile = group * CEIL_DIV(a->filters, width) + (cut->filter + f) / width;
        const FilterTile filters = {
            source + g * a->channels * t->source.own_channel_step,
            target + (g * a->filters + f) * t->target.own_channel_step,
            (const char *)o->weight + tile * filter_size(a) * tap_step + cut->channel * width * bytes,
            bias + (g * a->filters + f) * bytes,
            t->source.own_channel_step, t->target.own_channel_step, cut->channels, tap_step, cut->filters - f};
        for (const Pass *pass = passes; pass < passes + t->passes; pass++) {
            const Offsets *pixels = offsets + pass->first_pixel, *taps = offsets + pass->first_tap;
            const int is_first = pass->is_first && !cut->channel;
            for (long left = pass->pixels; left > 0; left -= TILE_LENGTH(width), pixels += TILE_LENGTH(width))
                AS_CONSTANT(length, MIN(left, TILE_LENGTH(width)), TILE_LENGTH(width),
                            convolve_pixels(is_double, width, length, &filters, pixels, taps, pass->taps, is_first))
        }
    }
}

static void read_bias(const Arguments *a, const void *bias, long first, long count, vec *to) {
    if (!bias) memset(to, 0, count * MAX(4, bytes_in(a->dtype)));
    else if (a->dtype == FLOAT64) memcpy(to, (const double *)bias + first, count * sizeof(double));
    else EACH_VECTOR(i, count) *to++ = widen(a->dtype, (const char *)bias + (first + i) * bytes_in(a->dtype), lanes);
}

static void add_bias(const int is_double, const Tiling *t, const char *bias, long filters, vec *target) {
    const Pass *passes = passes_of(t);
    for (const Pass *pass = passes; pass < passes + t->passes; pass++) if (pass->is_first) EACH(f, filters) {
        const Offsets *pixels = offsets_of(t) + pass->first_pixel;
        vec *to = target + f * t->target.own_channel_step;
        EACH(i, pass->pixels) to[pixels[i].own] = add_numbers(is_double, to[pixels[i].own], splat_number(is_double, bias, f));
    }
}

static void interleaved_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Tiling *t = details_of(a);
    vec *source = TAKE(scratch, vec, MAX(t->source.vectors, t->target.vectors) + LANES), *target = TAKE(scratch, vec, t->target.vectors + LANES);
    vec *bias = TAKE(scratch, vec, CEIL_DIV(a->groups_at_once * t->filters_at_once, lanes_for(a->dtype)));
    const int has_subtotals = a->channels > t->channels_in_a_subtotal, is_double = a->dtype == FLOAT64;
    vec *total = TAKE(scratch, vec, has_subtotals ? t->target.vectors : 0);
    if (is_measuring(o)) return;

    const long cuts = count_filter_cuts(a);
    Cut cut = cut_at(a, task % cuts, 0);
    const long first = cut.group * a->filters + cut.filter, filters = cut.groups * cut.filters;
    Corners from, to;
    find_corners(a, &t->source, task / cuts, &from);
    find_corners(a, &t->target, task / cuts, &to);
    // In a long sum, a large bias that came first would round away each small part.
    const int adds_bias_last = o->bias && a->channels * filter_size(a) > 8 * LONGEST_K_BLOCK;
    read_bias(a, adds_bias_last ? NULL : o->bias, first, filters, bias);
    if (has_subtotals) memset(total, 0, t->target.vectors * sizeof(vec));
    for (long channel = 0; channel < a->channels; channel += t->channels_at_once) {
        if (channel && channel % t->channels_in_a_subtotal == 0)
            EACH(i, t->target.vectors) total[i] = add_numbers(is_double, total[i], target[i]), target[i] = (vec){0};
        cut = cut_at(a, task % cuts, channel);
        interleave(a->dtype, &t->source, &from, o->input, cut.group * a->channels + channel, cut.groups * cut.channels, source);
        if (is_double) AS_CONSTANT(width, t->width, WIDEST_TILE, convolve_cut(1, width, a, o, &cut, (char *)bias, source, target))
        else AS_CONSTANT(width, t->width, WIDEST_TILE, convolve_cut(0, width, a, o, &cut, (char *)bias, source, target))
    }
    if (has_subtotals) EACH(i, t->target.vectors) target[i] = add_numbers(is_double, total[i], target[i]);
    if (adds_bias_last) {
        read_bias(a, o->bias, first, filters, bias);
        add_bias(is_double, t, (char *)bias, filters, target);
    }
    // These two go over the gaps between the runs as well, which nothing reads.
    if (o->residual) {
        interleave(a->dtype, &t->target, &to, o->residual, first, filters, source);
        EACH(i, t->target.vectors) target[i] += source[i];
    }
    const Epilogue e = epilogue_of(o, a->activation);
    if (a->activation) EACH(i, t->target.vectors) target[i] = activate(&e, target[i]);
    deinterleave(a->dtype, &t->target, &to, o->output, first, filters, target);
}
EXPORT_WITH_SCRATCH(interleaved, interleaved_task, count_lane_blocks(a) * count_filter_cuts(a))
