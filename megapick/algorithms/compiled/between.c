// What lies between the layers of a graph: pooling with channels last, and LayerNorm.

#define EACH_VECTOR(c) \
    for (long c = 0, lanes; lanes = CHANNELS % LANES ? MIN(LANES, CHANNELS - c) : LANES, c < CHANNELS; c += LANES)

// A vector in float64, in which no sum of floats overflows or loses their digits.
typedef float floats __attribute__((vector_size(2 * LANES)));
typedef double doubles __attribute__((vector_size(4 * LANES)));
typedef union { vec whole; struct { floats low, high; }; } Halves;
typedef struct { doubles low, high; } Wide;

INLINE Wide widen(vec v) {
    Halves halves = {v};
    return (Wide){__builtin_convertvector(halves.low, doubles), __builtin_convertvector(halves.high, doubles)};
}

INLINE double total_of(Wide v) {
    double total = 0;
    UNROLLED for (int i = 0; i < LANES / 2; i++) total += v.low[i] + v.high[i];
    return total;
}

INLINE void run_task(const float *input, const float *weight, const float *bias,
                     const float *residual, float *output, char *scratch, long task) {
#if defined(MAX_POOL)
#define TASKS (IMAGES * OUT_HEIGHT)
    const float *image = input + task / OUT_HEIGHT * HEIGHT * WIDTH * CHANNELS;
    EACH(column, OUT_WIDTH) {
        long top = task % OUT_HEIGHT * STRIDE_H - PAD_H, left = column * STRIDE_W - PAD_W;
        EACH_VECTOR(c) {
            vec most = splat(-__builtin_inff());
            // A tap outside the image reads the nearest pixel, which is in the window too.
            EACH(i, KERNEL_H) UNROLLED EACH(j, KERNEL_W) {
                long y = MIN(MAX(top + i, 0), HEIGHT - 1), x = MIN(MAX(left + j, 0), WIDTH - 1);
                vec pixel = load_some(image + (y * WIDTH + x) * CHANNELS + c, lanes);
                most = choose(pixel <= most, most, choose(most == most, pixel, most));
            }
            store_some(output + (task * OUT_WIDTH + column) * CHANNELS + c, most, lanes);
        }
    }
#elif defined(MEAN)
#define TASKS (IMAGES * CEIL_DIV(CHANNELS, LANES))
    long image = task / CEIL_DIV(CHANNELS, LANES), c = task % CEIL_DIV(CHANNELS, LANES) * LANES;
    long lanes = MIN(LANES, CHANNELS - c);
    Wide total = {0};
    EACH(pixel, HEIGHT * WIDTH) {
        Wide values = widen(load_some(input + (image * HEIGHT * WIDTH + pixel) * CHANNELS + c, lanes));
        total.low += values.low, total.high += values.high;
    }
    Halves means = {.low = __builtin_convertvector(total.low / (HEIGHT * WIDTH), floats),
                    .high = __builtin_convertvector(total.high / (HEIGHT * WIDTH), floats)};
    store_some(output + image * CHANNELS + c, means.whole, lanes);
#elif defined(LAYER_NORM)
#define TASKS ROWS
    // From the first value, so that a constant row sums to exactly zero.
    const float *values = input + task * CHANNELS, origin = values[0];
    vec numbers;
    EACH(lane, LANES) numbers[lane] = lane;
    Wide sums = {0}, squares = {0};
    EACH_VECTOR(c) {
        Wide v = widen(choose(numbers < (float)lanes, load_some(values + c, lanes), splat(origin)));
        v.low -= (double)origin, v.high -= (double)origin;
        sums.low += v.low, sums.high += v.high;
        squares.low += v.low * v.low, squares.high += v.high * v.high;
    }
    double shift = total_of(sums) / CHANNELS, variance = total_of(squares) / CHANNELS - shift * shift;
    // The mean in two parts, since a row may differ from it by less than its rounding.
    float mean = origin + shift, rest = (double)origin - mean + shift;
    float scale = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + EPSILON);
    EACH_VECTOR(c) {
        vec normal = (load_some(values + c, lanes) - mean - rest) * scale;
        store_some(output + task * CHANNELS + c,
                   normal * load_some(weight + c, lanes) + load_some(bias + c, lanes), lanes);
    }
#endif
}
DEFINE_RUN(run_task, EVEN_SHARES, TASKS)
