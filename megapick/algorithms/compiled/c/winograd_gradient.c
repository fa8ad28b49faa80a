// The weight's gradient of a 3x3 filter by Winograd's F(4, 3), run backwards: the image is transformed as
// ever, and the output's gradient by VALUES. For each point a GEMM sums their products over the
// tiles, and the transpose of the filter's transform takes the sums to weights. A section's panels share the image's spectra.

#define F43 ((Form){4, 4, 3})

static Section panel_in(Section s, const Panel *panel) {
    s.filter += panel->filter, s.filters = panel->filters;
    return s;
}

// For one panel. The spectra lie as [point][tile][vector]. Adds the gradient's sums to `biases`.
static void transform_gradient(const Arguments *a, const Operands *o, const Section *s, long first, long end,
                               vec *spectra, long point_stride, vec *biases) {
    const long vectors = CEIL_DIV(s->filters, LANES);
    for (long index = first; index < end;) {
        const Run run = run_at(F43, a, index, end);
        EACH_VECTOR(f, s->filters) {
            vec strip[4][LONGEST_RUN * 4], sum = {0};
            EACH(y, 4) {
                const long width = run.y + y < a->out_size[Y] ? MIN(4 * run.count, a->out_size[X] - run.x) : 0;
                get_patch(a, o, &(Patch){run.image, run.z, run.y + y, run.x, 1, width}, s->group * a->filters + s->filter + f, lanes, strip[y], 1);
                for (long x = width; x < 4 * run.count; x++) strip[y][x] = (vec){0};
                if (biases) sum += sum_of_vectors(strip[y], 1, width);
            }
            if (biases) biases[f / LANES] += sum;
            EACH(i, run.count) {
                vec half[6][4], *to = spectra + (index - first + i) * vectors + f / LANES;
                UNROLLED for (int x = 0; x < 4; x++) apply(VALUES[1][4], 6, 4, &strip[0][4 * i + x], LONGEST_RUN * 4, &half[0][x], 4);
                EACH(y, 6) apply(VALUES[1][4], 6, 4, half[y], 1, to + y * 6 * point_stride, point_stride);
            }
        }
        index += run.count;
    }
}

// The sums of one channel and a vector of filters over these tiles, for redo.h. They go `stride` apart.
OUT_OF_LINE void correlate_directly(const Arguments *a, const Operands *o, const float *channel, long filter, long lanes,
                                    long first, long end, vec *weights, long stride) {
    vec grand[9] = {0}, totals[9] = {0}, gradient[LONGEST_RUN * 4];
    for (long index = first; index < end;) {
        const Run run = run_at(F43, a, index, end);
        const long width = MIN(4 * run.count, a->out_size[X] - run.x);
        EACH(y, MIN(4, a->out_size[Y] - run.y)) {
            get_patch(a, o, &(Patch){run.image, run.z, run.y + y, run.x, 1, width}, filter, lanes, gradient, 1);
            EACH(ky, 3) {
                const float *row = row_of(a, channel, run.image, run.z * a->stride[Z] - a->padding[Z], run.y + y - a->padding[Y] + ky);
                vec sums[3] = {0};
                if (row) EACH(i, width) UNROLLED for (int kx = 0; kx < 3; kx++) {
                    const long x = run.x + i - a->padding[X] + kx;
                    if (LIKELY(0 <= x && x < a->in_size[X])) sums[kx] = madd(splat(row[x * a->in_stride[X]]), gradient[i], sums[kx]);
                }
                EACH(kx, 3) totals[3 * ky + kx] += sums[kx];
            }
        }
        EACH(i, 9) carry(&grand[i], &totals[i]);
        index += run.count;
    }
    EACH(i, 9) weights[i * stride] = grand[i] + totals[i];
}

static void winograd_gradient(const Arguments *a, const Operands *o, const AtOnce *most, Scratch *scratch, float *spans, long task) {
    const Section s = section_at(a, most, task);
    const long vectors = CEIL_DIV(s.filters, LANES), tiles = count_tiles(F43, a), tile_stride = CEIL_DIV(s.channels, LANES) | 1;
    const long image_stride = most->patches * tile_stride | 1, gradient_stride = most->patches * MOST_VECTORS | 1, totals_stride = s.channels * vectors | 1;
    const long most_vectors = CEIL_DIV(most->filters, LANES), most_stride = CEIL_DIV(most->channels, LANES) | 1;
    vec *totals = TAKE(scratch, vec, 36 * (most->channels * most_vectors | 1)), *weights = TAKE(scratch, vec, 9 * most->channels);
    vec *of_image = TAKE(scratch, vec, 36 * (most->patches * most_stride | 1)), *of_gradient = TAKE(scratch, vec, 36 * gradient_stride);
    vec *biases = TAKE(scratch, vec, most_vectors), *strip = take_strip(F43, a, scratch);
    long *row_at = TAKE(scratch, long, most->channels), *k_at = TAKE(scratch, long, most->patches);
    if (is_measuring(o)) return;

    evenly(row_at, s.channels, 1), evenly(k_at, most->patches, tile_stride * LANES);
    const Gradients g = gradients_of_span(a, o, spans, s.span);
    const int has_bias = g.bias && s.channel == 0;
    EACH(v, vectors) biases[v] = (vec){0};
    Arguments narrowed = *a;
    narrowed.groups = 1, narrowed.channels = s.channels;
    const float *image = o->input + (s.group * a->channels + s.channel) * a->in_channel;

    const long first = PART(tiles, s.span, a->splits), end = PART(tiles, s.span + 1, a->splits);
    for (long index = first, count = block_length(end - first, most->patches); index < end; index += count) {
        const long stop = MIN(index + count, end);
        transform_input(F43, &narrowed, image, index, stop, 0, CEIL_DIV(s.channels, LANES), strip, of_image, tile_stride, image_stride);
        EACH(p, panels_of(s.filters)) {
            const Panel panel = panel_of(s.filters, p);
            const Section own = panel_in(s, &panel);
            transform_gradient(a, o, &own, index, stop, of_gradient, gradient_stride, has_bias ? biases + panel.start : NULL);
            EACH(point, 36) {
                const Gathered left = {(const float *)(of_image + point * image_stride), row_at, k_at, s.channels, stop - index};
                vec *sums = totals + point * totals_stride + panel.start * s.channels;
                add_gathered(&left, panel.vectors, of_gradient + point * gradient_stride, index == first, sums);
            }
        }
    }
    EACH(p, panels_of(s.filters)) EACH(v, panel_of(s.filters, p).vectors) {
        const Panel panel = panel_of(s.filters, p);
        const long f = panel.filter + v * LANES, lanes = MIN(LANES, s.filters - f);
        EACH(c, s.channels) {
            const vec *from = totals + panel.start * s.channels + c * panel.vectors + v;
            const long stride = row_of_weight(a, &s, 0, 1);
            vec half[3][6], *own = weights + row_of_weight(a, &s, c, 0), largest = {0};
            EACH(x, 6) apply_transposed(VALUES[1][3], 3, 6, from + x * totals_stride, 6 * totals_stride, &half[0][x], 6);
            EACH(y, 3) apply_transposed(VALUES[1][3], 3, 6, half[y], 1, own + 3 * y * stride, stride);
            UNROLLED for (int point = 0; point < 36; point++) largest = larger_magnitude(largest, from[point * totals_stride]);
            vec least = own[0];
            UNROLLED for (int i = 1; i < 9; i++) least = smaller_magnitude(least, own[i * stride]);
            if (is_doubtful(least, or_nan(largest, own[0] + own[2 * stride] + own[6 * stride] + own[8 * stride])))
                correlate_directly(a, o, image + c * a->in_channel, s.group * a->filters + s.filter + f, lanes, first, end, own, stride);
        }
        put_section(a, &g, &s, f, weights, 1);
        if (has_bias) put(g.dtype, g.bias, s.group * a->filters + s.filter + f, biases[f / LANES], lanes);
    }
}
EXPORT_WEIGHT_GRADIENT(winograd_gradient)
