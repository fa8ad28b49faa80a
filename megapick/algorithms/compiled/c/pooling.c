// Pooling and upsampling, with channels last.

#define EACH_COLUMN(x, part) for (long x = PART(a->out_size[X], part, a->splits), end = PART(a->out_size[X], (part) + 1, a->splits); x < end; x++)

// A task takes a part of a row of the output.
static void max_pool_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long row = task / a->splits;
    const long channels = a->channels, width = a->in_size[X], top = row % a->out_size[Y] * a->stride[Y] - a->padding[Y];
    const long first_y = MAX(top, 0), end_y = MIN(top + a->kernel[Y], a->in_size[Y]), dtype = a->dtype;
    const long image = row / a->out_size[Y] * a->in_size[Y] * width * channels;
    EACH_COLUMN(column, task % a->splits) {
        const long left = column * a->stride[X] - a->padding[X], first_x = MAX(left, 0), end_x = MIN(left + a->kernel[X], width);
        EACH_VECTOR(c, channels) {
            vec most = splat(-__builtin_inff());
            ivec are_nans = {0};
            for (long y = first_y; y < end_y; y++)
                for (long x = first_x; x < end_x; x++) {
                    const vec pixel = get(dtype, o->input, image + (y * width + x) * channels + c, lanes);
                    most = choose(pixel > most, pixel, most), are_nans |= pixel != pixel;
                }
            put(dtype, o->output, (row * a->out_size[X] + column) * channels + c, choose(are_nans, splat(__builtin_nanf("")), most), lanes);
        }
    }
}
EXPORT(max_pool, max_pool_task, a->images * a->out_size[Y] * a->splits)

// Each output is a weighted sum over a window: average pooling, and every kind of upsampling.
// The weight has a line for each row of the output, and the bias for each column: where its window
// starts, how long it is, and then `kernel` shares. A task takes a part of a row of the output.
static void resample_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long row = task / a->splits;
    const long channels = a->channels, width = a->in_size[X], dtype = a->dtype;
    const float *down = o->weight + row % a->out_size[Y] * (2 + a->kernel[Y]);
    const long top = row / a->out_size[Y] * a->in_size[Y] + (long)down[0], rows = down[1];
    EACH_COLUMN(column, task % a->splits) {
        const float *across = o->bias + column * (2 + a->kernel[X]);
        const long corner = (top * width + (long)across[0]) * channels, columns = across[1];
        EACH_VECTOR(c, channels) {
            vec total = {0};
            EACH(y, rows) {
                vec sum = {0};
                EACH(x, columns) sum = madd(get(dtype, o->input, corner + (y * width + x) * channels + c, lanes), splat(across[2 + x]), sum);
                total = madd(sum, splat(down[2 + y]), total);
            }
            put(dtype, o->output, (row * a->out_size[X] + column) * channels + c, total, lanes);
        }
    }
}
EXPORT(resample, resample_task, a->images * a->out_size[Y] * a->splits)

// Over each image, in two phases. First a task sums a block of pixels, which
// its thread has most likely just written. Then a task adds up the blocks of a vector of channels.
static void mean_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    typedef Wide Unaligned __attribute__((aligned(8)));
    const long channels = a->channels, vectors = CEIL_DIV(channels, LANES), pixels = a->in_size[X], blocks = a->blocks, dtype = a->dtype;
    Unaligned *sums = TAKE_SHARED(scratch, Unaligned, a->images * blocks * vectors);
    if (is_measuring(o)) return;

    if (a->stage == PREPARING) {
        const long block = task / a->splits, image = block / blocks;
        const long first = PART(pixels, block % blocks, blocks), end = PART(pixels, block % blocks + 1, blocks);
        const long start = PART(vectors, task % a->splits, a->splits), stop = PART(vectors, task % a->splits + 1, a->splits);
        sums += block * vectors;
        for (long v = start; v < stop; v++) sums[v] = (Wide){0};
        for (long pixel = first; pixel < end; pixel += 4) for (long c = start * LANES; c < stop * LANES; c += LANES) {
            const long lanes = MIN(LANES, channels - c);
            Wide total = sums[c / LANES];
            EACH(i, MIN(4, end - pixel)) {
                const Wide values = in_float64(get(dtype, o->input, (image * pixels + pixel + i) * channels + c, lanes));
                total.low += values.low, total.high += values.high;
            }
            sums[c / LANES] = total;
        }
        return;
    }
    const long image = task / vectors, c = task % vectors * LANES;
    Wide total = {0};
    sums += image * blocks * vectors + task % vectors;
    EACH(block, blocks) total.low += sums[block * vectors].low, total.high += sums[block * vectors].high;
    Halves means = {.low = __builtin_convertvector(total.low / (double)pixels, floats),
                    .high = __builtin_convertvector(total.high / (double)pixels, floats)};
    put(dtype, o->output, image * channels + c, means.whole, MIN(LANES, channels - c));
}
EXPORT_WITH_SCRATCH(mean, mean_task, a->images * (a->stage == PREPARING ? a->blocks * a->splits : CEIL_DIV(a->channels, LANES)))
