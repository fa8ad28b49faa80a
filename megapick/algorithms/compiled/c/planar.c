// A convolution with channels first, as a GEMM whose lanes run along the pixels. So nothing is
// transposed, and the filters of a plain one are read as they lie: they are the rows, and the input is packed into
// panels. A task takes a patch (whole rows, or a part of one), a group and a share of the filters.

#define K_AT_ONCE 16  // more rows of the input than this would defeat the prefetchers

// Neighbours in one row of the output, within one vector of a panel. All count floats.
typedef struct { long from, to, step, lanes; } Piece;

// Where a patch's input lies. Along the width it is split into phases, one for each step of the stride.
typedef struct { long channel, plane, row, phase; } Steps;

INLINE Steps steps_of_copy(const Arguments *a, const Patch at) {
    const long stride = a->stride[X], phase = at.width + MAX(0, seen_by(a, X, 1) - 1) / stride;
    const long row = phase * MIN(stride, seen_by(a, X, 1)), plane = row * seen_by(a, Y, at.height);
    return (Steps){plane * a->kernel[Z], plane, row, phase};
}

// How far the i-th element of the filter is from the first.
INLINE long element_in_phases(const Arguments *a, const Steps *s, uint32_t i) {
    const uint32_t width = a->kernel[X], height = a->kernel[Y], stride = a->stride[X], x = i % width * a->dilation[X];
    return i / (height * width) * s->plane + i / width % height * a->dilation[Y] * s->row + x % stride * s->phase + x / stride;
}

static long cut_into_pieces(const Patch *at, long k_size, long row_stride, Piece *pieces) {
    const long count = at->height * at->width;
    Piece *to = pieces;
    for (long p = 0, x = 0, y = 0; p < panels_of(count); p++) {
        const Panel panel = panel_of(count, p);
        for (long done = 0; done < panel.filters; to++) {
            const long lanes = MIN(LANES - done % LANES, at->width - x);
            *to = (Piece){y * row_stride + x, panel.start * k_size * LANES + done, panel.vectors * LANES, lanes};
            done += lanes;
            if ((x += lanes) == at->width) x = 0, y++;
        }
    }
    return to - pieces;
}

// Writes only what lies inside the image, so the padding's zeros stay.
static void copy_seen(const Arguments *a, const float *input, const Patch *at, long channels, const Steps *s, float *seen) {
    const long stride = a->stride[X], down = a->stride[Y], reach = seen_by(a, Y, 1), height = seen_by(a, Y, at->height);
    EACH(phase, MIN(stride, seen_by(a, X, 1))) {
        const long left = at->left * stride - a->padding[X] + phase;
        const long first = CEIL_DIV(MAX(0, -left), stride), end = MIN(s->phase, CEIL_DIV(MAX(0, a->in_size[X] - left), stride));
        EACH(kz, a->kernel[Z]) for (long y = 0, within = 0; y < height; y++, within = within + 1 == down ? 0 : within + 1) {
            const float *row = row_of(a, input, at->image, at->z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z],
                                      at->top * down - a->padding[Y] + y);
            if (row && within < reach) EACH(c, channels) {
                float *to = seen + c * s->channel + kz * s->plane + y * s->row + phase * s->phase + first;
                const float *from = row + c * a->in_channel + left + first * stride;
                if (stride == 2) copy_every(2, to, from, end - first);
                else if (stride == 1) copy_every(1, to, from, end - first);
                else copy_every(stride, to, from, end - first);
            }
        }
    }
}

// A phase of a transposed convolution may see past the input's end, though it has no padding before its start.
INLINE int sees_padding(const Arguments *a, int axis) { return a->padding[axis] || seen_by(a, axis, a->out_size[axis]) > a->in_size[axis]; }

INLINE long channels_in_a_copy(const Arguments *a) { return MAX(1, K_AT_ONCE / MAX(1, filter_size(a))); }

// The terms go by channel, and then by the filter's element, as in the weight.
static void pack_patch(const Arguments *a, const float *input, const Patch *at, float *packed, Piece *pieces, long *offsets, float *seen) {
    const long size = filter_size(a), at_once = channels_in_a_copy(a), stride = a->stride[X];
    const int is_copied = stride > 1 || sees_padding(a, Z) || sees_padding(a, Y) || sees_padding(a, X);
    const Steps s = is_copied ? steps_of_copy(a, *at) : (Steps){a->in_channel, a->dilation[Z] * a->in_stride[Z], a->in_stride[Y], 0};
    long *offset = offsets;
    const long count = cut_into_pieces(at, a->channels * size, a->stride[Y] * s.row, pieces);
    EACH(i, size) *offset++ = element_in_phases(a, &s, i);
    for (; offset < offsets + at_once * size; offset++) *offset = offset[-size] + s.channel;
    if (is_copied) memset(seen, 0, sizeof(float) * at_once * s.channel);

    for (long c = 0; c < a->channels; c += at_once, input += at_once * a->in_channel) {
        const long channels = MIN(at_once, a->channels - c), k_size = channels * size;
        if (is_copied) copy_seen(a, input, at, channels, &s, seen);
        const float *source = is_copied ? seen : row_of(a, input, at->image, at->z * a->stride[Z], at->top * a->stride[Y]) + at->left;
        EACH(i, count) {
            const Piece p = pieces[i];
            const float *from = source + p.from;
            float *to = packed + p.to + c * size * p.step;
            // A vector's first piece clears the rest, where a subnormal left from before would be slow.
            if (p.lanes == LANES) EACH(k, k_size) *(vec *)(to + k * p.step) = load(from + offsets[k]);
            else if (p.to % LANES == 0) EACH(k, k_size) *(vec *)(to + k * p.step) = load_some(from + offsets[k], p.lanes);
            else EACH(k, k_size) store_some(to + k * p.step, load_some(from + offsets[k], p.lanes), p.lanes);
        }
    }
}

// Of the next task, if that packs its pixels just as they lie. Packing would otherwise wait for memory.
static Ahead next_input(const Arguments *a, const float *input, long task) {
    const int is_plain = filter_size(a) == 1 && a->stride[X] == 1 && a->stride[Y] == 1 && a->groups * a->splits == 1;
    if (!is_plain || count_patches(a) <= a->threads || task + 1 == count_patches(a)) return (Ahead){0};
    const Patch at = patch_at(a, task + 1);
    const float *row = row_of(a, input, at.image, at.z * a->stride[Z], at.top);
    if (!row) return (Ahead){0};
    return (Ahead){(const char *)(row + at.left), a->channels, sizeof(float) * at.height * at.width, sizeof(float) * a->in_channel};
}

// The rest is for the phases of a transposed convolution.
static void write_spaced(const Arguments *a, const Operands *o, const Patch *at, const Panel *panel, const Block *b,
                         const long *places, const float *totals) {
    const Epilogue e = epilogue_of(o, a->activation);
    const long step = a->out_stride[X];
    for (long done = 0, lanes, y = panel->filter / at->width, x = panel->filter % at->width; done < panel->filters; done += lanes) {
        lanes = MIN(MIN(LANES, at->width - x), panel->filters - done);
        EACH(r, b->rows) {
            const vec sums = load_some(totals + r * panel->vectors * LANES + done, lanes);
            finish_spaced(&e, places[r] + y * a->out_stride[Y] + x * step, step, b->row_bias ? sums + b->row_bias[r] : sums, lanes);
        }
        if ((x += lanes) == at->width) x = 0, y++;
    }
}

INLINE void fill_patch(const Arguments *a, const Operands *o, const Patch *at, long place, float bias) {
    const Epilogue e = epilogue_of(o, a->activation);
    EACH(y, at->height) EACH_VECTOR(x, at->width)
        finish_spaced(&e, place + y * a->out_stride[Y] + x * a->out_stride[X], a->out_stride[X], splat(bias), lanes);
}

static void planar_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long share = task % a->splits, group = task / a->splits % a->groups;
    const Patch at = patch_at(a, task / (a->splits * a->groups));
    const long count = at.height * at.width, k_size = a->channels * filter_size(a), most = CEIL_DIV(a->filters, a->blocks);
    vec *totals = TAKE(scratch, vec, most * MOST_VECTORS), *grand = TAKE(scratch, vec, most * MOST_VECTORS);
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most);
    const long most_vectors = CEIL_DIV(a->patch_height * a->patch_width, LANES);
    vec *packed = TAKE(scratch, vec, most_vectors * k_size);
    Piece *pieces = TAKE(scratch, Piece, most_vectors + a->patch_height);
    long *offsets = TAKE(scratch, long, channels_in_a_copy(a) * filter_size(a));
    float *seen = TAKE(scratch, float, channels_in_a_copy(a) * steps_of_copy(a, largest_patch(a)).channel);
    if (is_measuring(o)) return;

    if (k_size) pack_patch(a, o->input + group * a->channels * a->in_channel, &at, (float *)packed, pieces, offsets, seen);
    const Operands unbiased = {.residual = o->residual, .output = o->output};
    const long place = place_of(a, at.image, at.z, at.top, at.left), panels = panels_of(count);
    const int is_spaced = a->out_stride[X] != 1 || (at.height > 1 && a->out_stride[Y] != at.width);
    const long end = PART(a->blocks, share + 1, a->splits);
    Ahead ahead = next_input(a, o->input, task);
    for (long b = PART(a->blocks, share, a->splits); b < end; b++) {
        const long start = PART(a->filters, b, a->blocks), rows = PART(a->filters, b + 1, a->blocks) - start;
        const long first = group * a->filters + start;
        EACH(r, rows) pointers[r] = o->weight + a->packed_start + (first + r) * k_size, places[r] = place + (first + r) * a->out_channel;
        if (!k_size) {
            EACH(r, rows) fill_patch(a, o, &at, places[r], o->bias ? o->bias[first + r] : 0);
            continue;
        }
        const Block block = {rows, 1, k_size, pointers, LONGEST_K_BLOCK, grand, is_spaced ? NULL : places, o->bias ? o->bias + first : NULL, .ahead = &ahead};
        EACH(p, panels) {
            const Panel panel = panel_of(count, p);
            const vec *own = packed + panel.start * k_size;
            multiply_block(a, &unbiased, &block, 0, panel, own, p + 1 < panels ? own + panel.vectors * k_size : packed, totals);
            if (is_spaced) write_spaced(a, o, &at, &panel, &block, places, (const float *)totals);
        }
    }
}
EXPORT_WITH_SCRATCH(planar, planar_task, count_patches(a) * a->groups * a->splits)

// A transposed convolution's filters as dense rows, a vector of them in each task.
static void pack_rows(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long group = task / vectors_in_group(a), filter = task % vectors_in_group(a) * LANES, size = filter_size(a);
    const long filters = MIN(LANES, a->filters - filter), k_size = a->channels * size;
    const float *from = o->weight + group * a->weight_group + filter * a->weight_filter;
    float *to = o->output + a->packed_start + (group * a->filters + filter) * k_size;
    if (size == 1 && a->weight_filter == 1) EACH_VECTOR(c, k_size) {
        vec block[LANES];
        get_transposed(FLOAT32, from, a->weight_start + c * a->weight_channel, a->weight_channel, lanes, filters, block);
        EACH(f, filters) store_some(to + f * k_size + c, block[f], lanes);
    } else EACH(i, size) {
        const float *element = from + element_at(a, i);
        EACH(c, a->channels) EACH(f, filters) to[f * k_size + c * size + i] = element[f * a->weight_filter + c * a->weight_channel];
    }
}
EXPORT_PACKER(pack_rows, pack_rows, count_vectors(a), a->groups * a->filters * a->channels * filter_size(a))
