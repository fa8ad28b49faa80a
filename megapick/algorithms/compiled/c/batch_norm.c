// BatchNorm in training, with channels first. A task takes one channel of all the images, and so its
// second pass finds them in the cache. The place of the bias, unless null, gets rows of each channel's sums.

#define EACH_OF_CHANNEL(at)                                                                                  \
    EACH(image, a->images)                                                                                   \
        for (long at = (image * a->channels + channel) * a->in_size[X], end = at + a->in_size[X], lanes;     \
             lanes = MIN(LANES, end - at), at < end; at += LANES)

// A channel's planes are short and far apart, so the processor's own prefetcher comes too late.
#define FETCH_NEXT_PLANE(address, for_writing) __builtin_prefetch((address) + a->channels * a->in_size[X], for_writing, 2)

// The bias is in the place of the residual. The rows are the mean, the scale and the unbiased variance.
static void batch_norm_task(const Arguments *a, const Operands *o, Scratch *scratch, long channel) {
    const long count = a->images * a->in_size[X], channels = a->channels;
    const float *input = o->input, origin = input[channel * a->in_size[X]];
    float *output = o->output, *rows = (float *)o->bias;
    Moments moments = {0};
    EACH_OF_CHANNEL(at) {
        FETCH_NEXT_PLANE(input + at, 0), __builtin_prefetch(output + at, 1, 2);
        add_moments(&moments, load_some(input + at, lanes), lanes, origin);
    }
    const Spread spread = spread_of(&moments, count, origin, epsilon_of(a));
    const vec weight = splat(o->weight[channel]), bias = splat(o->residual[channel]);
    EACH_OF_CHANNEL(at) store_some(output + at, madd(normalised(load_some(input + at, lanes), spread), weight, bias), lanes);
    if (!rows) return;
    rows[channel] = spread.mean, rows[channels + channel] = spread.scale;
    rows[2 * channels + channel] = (double)spread.variance * count / (count - 1);
}
EXPORT(batch_norm, batch_norm_task, a->channels)

// The output's gradient is in the place of the residual. The rows are the weight's gradient and the bias's.
static void batch_norm_grad_task(const Arguments *a, const Operands *o, Scratch *scratch, long channel) {
    const long count = a->images * a->in_size[X], channels = a->channels;
    const float *input = o->input, *grad = o->residual;
    const float weight = o->weight[channel], mean = o->weight[channels + channel], scale = o->weight[2 * channels + channel];
    float *output = o->output, *rows = (float *)o->bias;
    Wide sums = {0}, products = {0};
    EACH_OF_CHANNEL(at) {
        FETCH_NEXT_PLANE(input + at, 0), FETCH_NEXT_PLANE(grad + at, 0), __builtin_prefetch(output + at, 1, 2);
        const Wide g = in_float64(load_some(grad + at, lanes)), x = in_float64(load_some(input + at, lanes) - mean);
        sums.low += g.low, sums.high += g.high;
        products.low += g.low * x.low, products.high += g.high * x.high;
    }
    const double of_bias = total_of(sums), of_weight = total_of(products) * scale;
    const float level = of_bias / count, slope = of_weight / count, factor = scale * weight;
    EACH_OF_CHANNEL(at) {
        const vec normal = (load_some(input + at, lanes) - mean) * scale;
        store_some(output + at, madd(normal, splat(-slope), load_some(grad + at, lanes) - level) * factor, lanes);
    }
    if (rows) rows[channel] = of_weight, rows[channels + channel] = of_bias;
}
EXPORT(batch_norm_grad, batch_norm_grad_task, a->channels)
