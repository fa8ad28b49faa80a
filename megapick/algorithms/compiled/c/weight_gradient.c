// The weight's gradient of a dense or grouped convolution, as a GEMM whose terms are the pixels. Its rows
// are the weights of a filter, and read a padded copy of the image, so no window is unfolded. Its panels are
// the output's gradient. The copy lies as the image does, and holds a few patches at a time.

typedef struct { long channel, plane, row, pixel, patch; } CopyStrides;

// An odd number of cache lines keeps neighbours from falling into the same cache set.
static CopyStrides strides_of_copy(const Arguments *a, long channels) {
    CopyStrides strides = {.pixel = a->in_channel != 1 ? 1 : channels < 64 ? channels : (CEIL_DIV(channels, 16) | 1) * 16};
    strides.row = strides.pixel * seen_by(a, X, a->patch_width), strides.plane = strides.row * seen_by(a, Y, a->patch_height);
    strides.channel = a->in_channel == 1 ? 1 : (CEIL_DIV(strides.plane * a->kernel[Z], 16) | 1) * 16;
    strides.patch = a->in_channel == 1 ? strides.plane * a->kernel[Z] : strides.channel * channels;
    return strides;
}

INLINE void copy_floats(long dtype, float *to, const void *tensor, long at, long count) {
    EACH_VECTOR(i, count) store_some(to + i, get(dtype, tensor, at + i, lanes), lanes);
}

static void copy_patch(const Arguments *a, const Operands *o, const Section *s, const Patch *at, const CopyStrides *strides, float *copy) {
    const long start = (s->group * a->channels + s->channel) * a->in_channel, dtype = a->dtype, channels = s->channels;
    const long height = seen_by(a, Y, at->height), width = seen_by(a, X, at->width), reach = seen_by(a, Y, 1);
    const int is_last = a->in_channel == 1 && strides->channel == 1;
    if (a->padding[Z] || a->padding[Y] || a->padding[X]) memset(copy, 0, sizeof(float) * strides->patch);
    EACH(c, is_last ? 1 : channels) EACH(kz, a->kernel[Z])
        for (long y = 0, within = 0; y < height; y++, within = within + 1 == a->stride[Y] ? 0 : within + 1) {
            const Inside in = inside_of(a, at, kz, y);
            const long from = start + c * a->in_channel + in.at, count = within < reach ? in.end - in.first : 0;
            float *to = copy + c * strides->channel + kz * strides->plane + y * strides->row + in.first * strides->pixel;
            if (is_last && (channels != a->in_stride[X] || channels != strides->pixel)) {
                EACH(x, count) copy_floats(dtype, to + x * strides->pixel, o->input, from + x * a->in_stride[X], channels);
                continue;
            }
            const char *ahead = (const char *)o->input + (from + (is_last ? a->in_stride[Y] : 4 * a->in_channel)) * bytes_in(dtype);
            for (long i = 0; i < width * bytes_in(dtype); i += 64) __builtin_prefetch(ahead + i, 0, 2);
            copy_floats(dtype, to, o->input, from, count * strides->pixel);
        }
}

static void weight_gradient(const Arguments *a, const Operands *o, const AtOnce *most, Scratch *scratch, float *spans, long task) {
    const Section s = section_at(a, most, task);
    const long rows = s.channels * filter_size(a), vectors = CEIL_DIV(s.filters, LANES), panels = panels_of(s.filters);
    const long pixels = most->patches * a->patch_height * a->patch_width, filter = s.group * a->filters + s.filter;
    const long most_rows = most->channels * filter_size(a), most_vectors = CEIL_DIV(most->filters, LANES);
    vec *totals = TAKE(scratch, vec, most_rows * most_vectors), *biases = TAKE(scratch, vec, most_vectors), *packed = TAKE(scratch, vec, pixels * most_vectors);
    long *row_at = TAKE(scratch, long, most_rows), *k_at = TAKE(scratch, long, pixels);
    float *copy = TAKE(scratch, float, most->patches * strides_of_copy(a, most->channels).patch);
    if (is_measuring(o)) return;

    const CopyStrides strides = strides_of_copy(a, s.channels);
    const Gradients g = gradients_of_span(a, o, spans, s.span);
    const int has_bias = g.bias && s.channel == 0;
    EACH(i, filter_size(a)) {
        const long element = element_in_copy(a, i, strides.plane, strides.row, strides.pixel);
        EACH(c, s.channels) row_at[row_of_weight(a, &s, c, i)] = c * strides.channel + element;
    }
    EACH(v, vectors) biases[v] = (vec){0};

    const long first = PART(count_patches(a), s.span, a->splits), end = PART(count_patches(a), s.span + 1, a->splits);
    for (long index = first; index < end; index += most->patches) {
        long k_size = 0;
        EACH(k, MIN(most->patches, end - index)) {
            const Patch at = patch_at(a, index + k);
            copy_patch(a, o, &s, &at, &strides, copy + k * strides.patch);
            EACH(p, panels) {
                const Panel panel = panel_of(s.filters, p);
                EACH_VECTOR(f, panel.filters)
                    get_patch(a, o, &at, filter + panel.filter + f, lanes, packed + panel.start * pixels + k_size * panel.vectors + f / LANES, panel.vectors);
            }
            EACH(y, at.height) EACH(x, at.width) k_at[k_size++] = k * strides.patch + y * a->stride[Y] * strides.row + x * a->stride[X] * strides.pixel;
        }
        const long length = block_length(k_size, LONGEST_K_BLOCK);
        EACH(p, panels) for (long done = 0; done < k_size; done += length) {
            const Panel panel = panel_of(s.filters, p);
            const Gathered left = {copy, row_at, k_at + done, rows, MIN(length, k_size - done)};
            const vec *right = packed + panel.start * pixels + done * panel.vectors;
            add_gathered(&left, panel.vectors, right, index == first && done == 0, totals + panel.start * rows);
            if (has_bias) EACH(v, panel.vectors) biases[panel.start + v] += sum_of_vectors(right + v, panel.vectors, left.k_size);
        }
    }
    EACH(p, panels) {
        const Panel panel = panel_of(s.filters, p);
        EACH(v, panel.vectors) put_section(a, &g, &s, panel.filter + v * LANES, totals + panel.start * rows + v, panel.vectors);
    }
    if (has_bias) EACH_VECTOR(f, s.filters) put(g.dtype, g.bias, filter + f, biases[f / LANES], lanes);
}
EXPORT_WEIGHT_GRADIENT(weight_gradient)
