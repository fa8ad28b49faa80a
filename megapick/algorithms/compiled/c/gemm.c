// A GEMM on packed filters that reads its rows where they lie: a product, or a convolution with
// channels last, where each element of the filter is a segment of the sum. A task takes a block of
// pixels and a share of the panels.

// Fills in where each pixel's segments begin, and where its outputs go.
static void locate(const Arguments *a, const float *input, const float *zeros, long first, long count,
                   const float **pointers, long *places) {
    const long width = a->in_size[X], stride = a->stride[X], pitch = a->in_stride[X], out_stride = a->out_stride[X];
    for (long done = 0, run; done < count; done += run) {
        const long line = (first + done) / a->out_size[X], x = (first + done) % a->out_size[X];
        const long y = line % a->out_size[Y], z = line / a->out_size[Y] % a->out_size[Z], image = line / (a->out_size[Y] * a->out_size[Z]);
        const long place = place_of(a, image, z, y, x);
        const float **to = pointers + done;
        run = MIN(a->out_size[X] - x, count - done);
        EACH(i, run) places[done + i] = place + i * out_stride;
        EACH(kz, a->kernel[Z]) EACH(ky, a->kernel[Y]) {
            const float *row = row_of(a, input, image, z * a->stride[Z] - a->padding[Z] + kz * a->dilation[Z],
                                      y * a->stride[Y] - a->padding[Y] + ky * a->dilation[Y]);
            for (long kx = 0; kx < a->kernel[X]; kx++, to += count) {
                const long left = x * stride - a->padding[X] + kx * a->dilation[X];
                long i = 0, end = row ? run : 0;
                for (; i < end && left + i * stride < 0; i++) to[i] = zeros;
                while (end > i && left + (end - 1) * stride >= width) end--;
                for (; i < end; i++) to[i] = row + (left + i * stride) * pitch;
                for (; i < run; i++) to[i] = zeros;
            }
        }
    }
}

#define MOST_FLOATS_FETCHED (128 << 10)  // more would leave the cache before their turn

// The next task's input, if it follows this one's in one piece.
static Ahead rows_after(const Arguments *a, const float *const *pointers, long count) {
    const int is_plain = filter_size(a) == 1 && a->splits == 1 && !(a->padding[Z] | a->padding[Y] | a->padding[X]);
    const long floats = count * a->channels, run = MOST_ROWS(MOST_VECTORS) * block_length(a->channels, LONGEST_K_BLOCK);  // as a tile reads
    // A panel that outweighs the rows needs the fetching more.
    const int is_worth_it = a->blocks > a->threads && count > MOST_VECTORS * LANES && floats && floats <= MOST_FLOATS_FETCHED;
    if (!is_plain || !is_worth_it || pointers[count - 1] + a->channels != pointers[0] + floats) return (Ahead){0};
    return (Ahead){(const char *)(pointers[0] + floats), CEIL_DIV(floats, run), sizeof(float) * run, sizeof(float) * run};
}

static void gemm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long pixels = a->images * a->out_size[Z] * a->out_size[Y] * a->out_size[X], index = task / a->splits;
    const long first = PART(pixels, index, a->blocks), count = PART(pixels, index + 1, a->blocks) - first;
    const long most = CEIL_DIV(pixels, a->blocks);
    vec *totals = TAKE(scratch, vec, most * MOST_VECTORS), *grand = TAKE(scratch, vec, most * MOST_VECTORS);
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most * filter_size(a));
    float *zeros = TAKE(scratch, float, a->groups * a->channels);
    if (is_measuring(o)) return;

    memset(zeros, 0, sizeof(float) * a->groups * a->channels);
    locate(a, o->input, zeros, first, count, pointers, places);

    Block block = {count, filter_size(a), a->channels, pointers, LONGEST_K_BLOCK, grand, places,
                   .arithmetic = arithmetic_of(a->dtype), .output_dtype = a->dtype};
    const long start = PART(count_panels(a), task % a->splits, a->splits);
    const long end = PART(count_panels(a), task % a->splits + 1, a->splits);
    Ahead ahead = index + 1 < a->blocks ? rows_after(a, pointers, count) : (Ahead){0};
    for (long p = start; p < end; p++) {
        const Panel panel = panel_at(a, p), next = panel_at(a, p + 1 < end ? p + 1 : start);
        if (p + 1 == end) block.ahead = &ahead;
        multiply_block(a, o, &block, panel.group * a->channels, panel, packed_panel(a, o, &panel),
                       packed_panel(a, o, &next), totals);
    }
}
EXPORT_WITH_SCRATCH(gemm, gemm_task, a->blocks * a->splits)
EXPORT_WITH_SCRATCH(gemm_bfloat16, gemm_task, a->blocks * a->splits)
