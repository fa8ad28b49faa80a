// What the kernels for a weight's gradient share. The arguments describe the forward convolution.
// `input` is its image, `weight` the gradient of its output, and `output` that of its weight, which is dense.
// If `bias` is given, the bias's gradient is written there. The sums run over the pixels, in spans.

#define SUMS_IN_A_TASK 4096  // of the second phase

INLINE long count_weights(const Arguments *a) { return a->groups * a->filters * a->channels * filter_size(a); }

// A task's share of the weight, and its span.
typedef struct { long span, group, channel, channels, filter, filters; } Section;

INLINE Section section_at(const Arguments *a, const AtOnce *most, long task) {
    const long down = CEIL_DIV(a->filters, most->filters), across = CEIL_DIV(a->channels, most->channels), block = task % a->blocks;
    const long channel = block % across * most->channels, filter = block / across % down * most->filters;
    return (Section){task / a->blocks, block / (across * down), channel, MIN(most->channels, a->channels - channel),
                     filter, MIN(most->filters, a->filters - filter)};
}

typedef struct { void *weight, *bias; long dtype; } Gradients;

INLINE Gradients gradients_of_span(const Arguments *a, const Operands *o, float *spans, long span) {
    if (a->splits == 1) return (Gradients){o->output, (void *)o->bias, a->dtype};
    float *sums = spans + span * (count_weights(a) + a->groups * a->filters);
    return (Gradients){sums, o->bias ? sums + count_weights(a) : NULL, FLOAT32};
}

static void add_spans(const Arguments *a, const Operands *o, const float *sums, long task) {
    const long weights = count_weights(a), filters = a->groups * a->filters, first = task * SUMS_IN_A_TASK;
    EACH_VECTOR(i, MIN(SUMS_IN_A_TASK, weights - first))
        put(a->dtype, o->output, first + i, sum_of_spans(a, sums + first + i, weights + filters, lanes), lanes);
    if (o->bias && task == 0) EACH_VECTOR(i, filters)
        put(a->dtype, (void *)o->bias, i, sum_of_spans(a, sums + weights + i, weights + filters, lanes), lanes);
}

#define EXPORT_WEIGHT_GRADIENT(name)                                                              \
    static void name##_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) { \
        float *spans = take_spans(a, scratch, count_weights(a) + a->groups * a->filters);         \
        if (a->stage != FINISHING) name(a, o, details_of(a), scratch, spans, task);               \
        else if (!is_measuring(o)) add_spans(a, o, spans, task);                                  \
    }                                                                                             \
    EXPORT_WITH_SCRATCH(name, name##_task, a->stage == FINISHING ? CEIL_DIV(count_weights(a), SUMS_IN_A_TASK) : a->blocks * a->splits)

// `count` neighbouring pixels of so many channels, as vectors that go `stride` apart. A tensor's pixels lie
// `across` apart and its channels `down`, and one of those is 1.
static void get_pixels(long dtype, const void *tensor, long at, long across, long down, long channels, long count, vec *to, long stride) {
    if (down == 1) {
        EACH(i, count) to[i * stride] = get(dtype, tensor, at + i * across, channels);
        return;
    }
    EACH_VECTOR(i, count) {
        vec block[LANES];
        // The processor's own prefetcher does not follow so many planes at once.
        EACH(c, channels) __builtin_prefetch((const char *)tensor + (at + c * down + i + 4 * LANES) * bytes_in(dtype), 0, 2);
        get_transposed(dtype, tensor, at + i, down, channels, lanes, block);
        EACH(j, lanes) to[(i + j) * stride] = block[j];
    }
}

// The output's gradient on a patch, which is whole rows or a part of one, for a vector of filters.
INLINE void get_patch(const Arguments *a, const Operands *o, const Patch *at, long filter, long lanes, vec *to, long stride) {
    const long place = place_of(a, at->image, at->z, at->top, at->left) + filter * a->out_channel;
    get_pixels(a->dtype, o->weight, place, a->out_stride[X], a->out_channel, lanes, at->height * at->width, to, stride);
}

// Where a row of what a patch sees lies in the image, and which of its pixels do. None, in the padding.
typedef struct { long at, first, end; } Inside;

INLINE Inside inside_of(const Arguments *a, const Patch *at, long kz, long y) {
    const long z = at->z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z], row = at->top * a->stride[Y] - a->padding[Y] + y;
    const long x = at->left * a->stride[X] - a->padding[X], width = seen_by(a, X, at->width), first = MIN(MAX(-x, 0), width);
    if (z < 0 || z >= a->in_size[Z] || row < 0 || row >= a->in_size[Y]) return (Inside){0};
    return (Inside){at->image * a->in_image + z * a->in_stride[Z] + row * a->in_stride[Y] + (x + first) * a->in_stride[X], first,
                    MAX(MIN(a->in_size[X] - x, width), first)};
}

// How far the i-th element of the filter is from the first, in a copy of what a patch sees.
INLINE long element_in_copy(const Arguments *a, long i, long plane, long row, long pixel) {
    return i / (a->kernel[Y] * a->kernel[X]) * plane + i / a->kernel[X] % a->kernel[Y] * a->dilation[Y] * row +
           i % a->kernel[X] * a->dilation[X] * pixel;
}

// `count` neighbouring weights of each of `filters` filters. The sums' lanes run along the filters.
static void put_weights(const Gradients *g, long at, long filter_stride, long filters, const vec *sums, long stride, long count) {
    EACH_VECTOR(i, count) {
        vec block[LANES];
        UNROLLED for (int j = 0; j < LANES; j++) block[j] = LIKELY(j < lanes) ? sums[(i + j) * stride] : (vec){0};
        transpose(block);
        EACH(f, filters) put(g->dtype, g->weight, at + f * filter_stride + i, block[f], lanes);
    }
}

// A section's sums go in the weight's order: by channel and then by element, or else the other way.
INLINE long count_runs(const Arguments *a) { return a->weight_channel == 1 && a->channels > 1 ? filter_size(a) : 1; }

INLINE long row_of_weight(const Arguments *a, const Section *s, long channel, long element) {
    return count_runs(a) > 1 ? element * s->channels + channel : channel * filter_size(a) + element;
}

// For one vector of its filters.
static void put_section(const Arguments *a, const Gradients *g, const Section *s, long filter, const vec *sums, long stride) {
    const long runs = count_runs(a), length = s->channels * filter_size(a) / runs, per_filter = a->channels * filter_size(a);
    const long at = (s->group * a->filters + s->filter + filter) * per_filter + s->channel * (filter_size(a) / runs);
    EACH(run, runs)
        put_weights(g, at + run * a->channels, per_filter, MIN(LANES, s->filters - filter), sums + run * length * stride, stride, length);
}

INLINE vec sum_of_vectors(const vec *from, long stride, long count) {
    vec sums[2] = {0};
    for (; count > 1; count -= 2, from += 2 * stride) sums[0] += from[0], sums[1] += from[stride];
    return count ? sums[0] + sums[1] + from[0] : sums[0] + sums[1];
}
