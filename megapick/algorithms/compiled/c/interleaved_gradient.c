// A weight's gradient on interleaved tiles: the source is the image, and the target the features. Each lane keeps
// sums of its own. A task takes a part of the weight and a span of the tiles, and at its end adds up the lanes.
// The output has floats, or doubles, by span, filter, channel and tap.

// A term is a channel and a tap. Its `own` offset is among a filter's totals.
INLINE void correlate_terms(const int is_double, const int width, const int length, const vec *source, const vec *const *features,
                            const Offsets *terms, const Offsets *pixels, long count, vec *totals, long filter_step) {
    vec sums[WIDEST_GRADIENT_TILE][LONGEST_TILE];
    const char *from[LONGEST_TILE];
    EACH_OF_TILE sums[f][i] = (vec){0};
    UNROLLED for (int i = 0; i < length; i++) from[i] = (const char *)(source + terms[i].source);
    for (const Offsets *pixel = pixels; pixel < pixels + count; pixel++) {
        long at = pixel->source * sizeof(vec);
        __asm__("" : "+r"(at));  // or gcc would step each address by itself
        UNROLLED for (int i = 0; i < length; i++) UNROLLED for (int f = 0; f < width; f++)
            sums[f][i] = add_product_of(is_double, sums[f][i], *(const vec *)(from[i] + at), features[f][pixel->own]);
    }
    EACH_OF_TILE totals[f * filter_step + terms[i].own] = add_numbers(is_double, totals[f * filter_step + terms[i].own], sums[f][i]);
}

// From one filter's totals to the next's. Being odd, it spreads them over the cache's sets.
INLINE long totals_step(const Arguments *a, const Tiling *t) { return t->channels_at_once * filter_size(a) | 1; }
INLINE long totals_in_group(const Arguments *a, const Tiling *t) { return CEIL_DIV(t->filters_at_once, t->width) * t->width * totals_step(a, t); }

INLINE void correlate_cut(const int is_double, const int width, const Arguments *a, const Cut *cut, const vec *source, const vec *target,
                          Offsets *terms, vec *totals) {
    const Tiling *t = details_of(a);
    const long step = totals_step(a, t), in_group = totals_in_group(a, t);
    for (const Pass *pass = passes_of(t); pass < passes_of(t) + t->passes; pass++) {
        const Offsets *pixels = offsets_of(t) + pass->first_pixel, *taps = offsets_of(t) + pass->first_tap;
        const long count = cut->channels * pass->taps, most = block_length(count, TILE_LENGTH(width));
        EACH(c, cut->channels) EACH(i, pass->taps)
            terms[c * pass->taps + i] = (Offsets){c * t->source.own_channel_step + taps[i].source, c * filter_size(a) + taps[i].own};
        EACH(g, cut->groups) for (long first = 0; first < cut->filters; first += width) {
            const vec *features[WIDEST_GRADIENT_TILE];  // a short tile repeats its last filter
            UNROLLED for (int f = 0; f < width; f++) features[f] = target + (g * a->filters + MIN(first + f, cut->filters - 1)) * t->target.own_channel_step;
            for (long term = 0; term < count; term += most)
                AS_CONSTANT(length, MIN(most, count - term), TILE_LENGTH(width),
                            correlate_terms(is_double, width, length, source + g * a->channels * t->source.own_channel_step, features,
                                            terms + term, pixels, pass->pixels, totals + g * in_group + first * step, step))
        }
    }
}

// Each vector's lanes, added up.
INLINE void store_sums(const int dtype, const vec *totals, long count, void *output, long at) {
    const int lanes = lanes_for(dtype);
    for (long i = 0; i < count; i += lanes) {
        vec rows[LANES];
        UNROLLED for (int j = 0; j < lanes; j++) rows[j] = totals[i + j];
        transpose_numbers(dtype, rows);
        UNROLLED for (int j = 1; j < lanes; j++) rows[0] = add_numbers(dtype == FLOAT64, rows[0], rows[j]);
        store_numbers(dtype, output, at + i, rows[0], MIN(lanes, count - i));
    }
}

INLINE long count_cuts(const Arguments *a) { return count_filter_cuts(a) * CEIL_DIV(a->channels, ((const Tiling *)details_of(a))->channels_at_once); }

static void interleaved_gradient_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Tiling *t = details_of(a);
    const long taps = filter_size(a), sums = a->groups_at_once * totals_in_group(a, t) + LANES;
    vec *source = TAKE(scratch, vec, t->source.vectors + LANES), *target = TAKE(scratch, vec, t->target.vectors + LANES);
    vec *totals = TAKE(scratch, vec, sums);
    Offsets *terms = TAKE(scratch, Offsets, t->channels_at_once * taps);
    if (is_measuring(o)) return;

    const long span = task / count_cuts(a), index = task % count_cuts(a), blocks = count_lane_blocks(a);
    const Cut cut = cut_at(a, index % count_filter_cuts(a), index / count_filter_cuts(a) * t->channels_at_once);
    memset(totals, 0, sums * sizeof(vec));
    for (long block = PART(blocks, span, a->splits); block < PART(blocks, span + 1, a->splits); block++) {
        Corners corners;
        find_corners(a, &t->source, block, &corners);
        interleave(a->dtype, &t->source, &corners, o->input, cut.group * a->channels + cut.channel, cut.groups * cut.channels, source);
        find_corners(a, &t->target, block, &corners);
        interleave(a->dtype, &t->target, &corners, o->weight, cut.group * a->filters + cut.filter, cut.groups * cut.filters, target);
        if (a->dtype == FLOAT64) AS_CONSTANT(width, t->width, WIDEST_GRADIENT_TILE, correlate_cut(1, width, a, &cut, source, target, terms, totals))
        else AS_CONSTANT(width, t->width, WIDEST_GRADIENT_TILE, correlate_cut(0, width, a, &cut, source, target, terms, totals))
    }
    EACH(g, cut.groups) EACH(f, cut.filters) {
        const vec *own = totals + g * totals_in_group(a, t) + f * totals_step(a, t);
        const long at = (((span * a->groups + cut.group + g) * a->filters + cut.filter + f) * a->channels + cut.channel) * taps;
        if (a->dtype == FLOAT64) store_sums(FLOAT64, own, cut.channels * taps, o->output, at);
        else store_sums(FLOAT32, own, cut.channels * taps, o->output, at);
    }
}
EXPORT_WITH_SCRATCH(interleaved_gradient, interleaved_gradient_task, a->splits * count_cuts(a))
