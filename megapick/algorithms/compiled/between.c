// What lies between the layers of a graph: pooling with channels last, and LayerNorm.

#define EACH_VECTOR(c) \
    for (long c = 0, lanes; lanes = CHANNELS % LANES ? MIN(LANES, CHANNELS - c) : LANES, c < CHANNELS; c += LANES)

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
    vec total = {0};
    EACH(y, HEIGHT) {  // row by row, which keeps a long sum's error small
        vec sum = {0};
        EACH(x, WIDTH) sum += load_some(input + ((image * HEIGHT + y) * WIDTH + x) * CHANNELS + c, lanes);
        total += sum;
    }
    store_some(output + image * CHANNELS + c, total / (float)(HEIGHT * WIDTH), lanes);
#elif defined(LAYER_NORM)
#define TASKS ROWS
    vec numbers, sums = {0}, squares = {0};
    EACH(lane, LANES) numbers[lane] = lane;
    const float *values = input + task * CHANNELS;
    EACH_VECTOR(c) sums += load_some(values + c, lanes);
    float mean = sum_of_lanes(sums) / CHANNELS;
    EACH_VECTOR(c) {
        vec distance = choose(numbers < (float)lanes, load_some(values + c, lanes) - mean, (vec){0});
        squares += distance * distance;
    }
    float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares) / CHANNELS + (float)EPSILON);
    EACH_VECTOR(c) {
        vec normal = (load_some(values + c, lanes) - mean) * scale;
        store_some(output + task * CHANNELS + c,
                   normal * load_some(weight + c, lanes) + load_some(bias + c, lanes), lanes);
    }
#endif
}
DEFINE_RUN(run_task, EVEN_SHARES, TASKS)
