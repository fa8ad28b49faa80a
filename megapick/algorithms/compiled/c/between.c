// What lies between the layers of a graph: pooling with channels last, and LayerNorm.

#define EACH_VECTOR(c) for (long c = 0, lanes; lanes = MIN(LANES, channels - c), c < channels; c += LANES)

// A vector in float64, in which no sum of floats overflows or loses their digits.
typedef float floats __attribute__((vector_size(2 * LANES)));
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef union { vec whole; struct { floats low, high; }; } Halves;
typedef struct { doubles low, high; } Wide;

INLINE Wide in_float64(vec v) {
    Halves halves = {v};
    return (Wide){__builtin_convertvector(halves.low, doubles), __builtin_convertvector(halves.high, doubles)};
}

INLINE double total_of(Wide v) {
    double total = 0;
    UNROLLED for (int i = 0; i < LANES / 2; i++) total += v.low[i] + v.high[i];
    return total;
}

// A task takes a row of the output.
static void max_pool_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels, width = a->in_size[X], top = task % a->out_size[Y] * a->stride[Y] - a->padding[Y];
    const long first_y = MAX(top, 0), end_y = MIN(top + a->kernel[Y], a->in_size[Y]);
    const float *image = o->input + task / a->out_size[Y] * a->in_size[Y] * width * channels;
    float *output = o->output + task * a->out_size[X] * channels;
    EACH(column, a->out_size[X]) {
        const long left = column * a->stride[X] - a->padding[X], first_x = MAX(left, 0), end_x = MIN(left + a->kernel[X], width);
        EACH_VECTOR(c) {
            vec most = splat(-__builtin_inff());
            ivec are_nans = {0};
            for (long y = first_y; y < end_y; y++)
                for (long x = first_x; x < end_x; x++) {
                    const vec pixel = load_some(image + (y * width + x) * channels + c, lanes);
                    most = choose(pixel > most, pixel, most), are_nans |= pixel != pixel;
                }
            store_some(output + column * channels + c, choose(are_nans, splat(__builtin_nanf("")), most), lanes);
        }
    }
}
EXPORT(max_pool, max_pool_task, a->images * a->out_size[Y])

// Over each image. A task takes a vector of channels.
static void mean_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels, pixels = a->in_size[Y] * a->in_size[X];
    const long image = task / CEIL_DIV(channels, LANES), c = task % CEIL_DIV(channels, LANES) * LANES, lanes = MIN(LANES, channels - c);
    Wide total = {0};
    EACH(pixel, pixels) {
        Wide values = in_float64(load_some(o->input + (image * pixels + pixel) * channels + c, lanes));
        total.low += values.low, total.high += values.high;
    }
    Halves means = {.low = __builtin_convertvector(total.low / (double)pixels, floats),
                    .high = __builtin_convertvector(total.high / (double)pixels, floats)};
    store_some(o->output + image * channels + c, means.whole, lanes);
}
EXPORT(mean, mean_task, a->images * CEIL_DIV(a->channels, LANES))

// A task takes a row. The rows are counted as images.
static void layer_norm_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels;
    // From the first value, so that a constant row sums to exactly zero.
    const float *values = o->input + task * channels, *weight = o->weight, *bias = o->bias, origin = values[0];
    float *output = o->output + task * channels;
    double epsilon;
    memcpy(&epsilon, &a->epsilon, sizeof epsilon);
    Wide sums = {0}, squares = {0};
    EACH_VECTOR(c) {
        Wide v = in_float64(LIKELY(lanes == LANES) ? load(values + c) : choose(first_lanes(lanes), load_some(values + c, lanes), splat(origin)));
        v.low -= (double)origin, v.high -= (double)origin;
        sums.low += v.low, sums.high += v.high;
        squares.low += v.low * v.low, squares.high += v.high * v.high;
    }
    double shift = total_of(sums) / channels, variance = total_of(squares) / channels - shift * shift;
    // The mean in two parts, since a row may differ from it by less than its rounding.
    float mean = origin + shift, rest = (double)origin - mean + shift;
    float scale = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + epsilon);
    EACH_VECTOR(c) {
        vec normal = (load_some(values + c, lanes) - mean - rest) * scale;
        store_some(output + c, madd(normal, load_some(weight + c, lanes), load_some(bias + c, lanes)), lanes);
    }
}
EXPORT(layer_norm, layer_norm_task, a->images)
