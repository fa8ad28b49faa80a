// LayerNorm, RMSNorm, GroupNorm and softmax. Their sums are in float64, and their weights in float32.

// Of the distances from an origin. That is one of the values, so that equal ones sum to exactly zero.
typedef struct { Wide sums, squares; } Moments;

INLINE void add_moments(Moments *m, vec values, long lanes, float origin) {
    Wide v = in_float64(LIKELY(lanes == LANES) ? values : choose(first_lanes(lanes), values, splat(origin)));
    v.low -= (double)origin, v.high -= (double)origin;
    m->sums.low += v.low, m->sums.high += v.high;
    m->squares.low += v.low * v.low, m->squares.high += v.high * v.high;
}

// The mean is in two parts, since the values may differ from it by less than its rounding.
typedef struct { float mean, rest, scale; } Spread;

INLINE Spread spread_of(const Moments *m, long count, float origin, double epsilon) {
    const double shift = total_of(m->sums) / count, variance = total_of(m->squares) / count - shift * shift;
    const float mean = origin + shift;
    return (Spread){mean, (double)origin - mean + shift, 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + epsilon)};
}

INLINE vec normalised(vec values, Spread s) { return (values - s.mean - s.rest) * s.scale; }
INLINE double epsilon_of(const Arguments *a) { return *(const double *)DETAILS(a); }

// In these three a task takes a row. The rows are counted as images.
static void layer_norm_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels, row = task * channels, dtype = a->dtype;
    const float *input = o->input, *weight = o->weight, *bias = o->bias, origin = get_one(dtype, input, row);
    float *output = o->output;
    Moments moments = {0};
    EACH_VECTOR(c, channels) add_moments(&moments, get(dtype, input, row + c, lanes), lanes, origin);
    const Spread spread = spread_of(&moments, channels, origin, epsilon_of(a));
    EACH_VECTOR(c, channels) {
        const vec normal = normalised(get(dtype, input, row + c, lanes), spread);
        put(dtype, output, row + c, madd(normal, load_some(weight + c, lanes), load_some(bias + c, lanes)), lanes);
    }
}
EXPORT(layer_norm, layer_norm_task, a->images)

static void rms_norm_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels, row = task * channels, dtype = a->dtype;
    Moments moments = {0};
    EACH_VECTOR(c, channels) add_moments(&moments, get(dtype, o->input, row + c, lanes), lanes, 0);
    const float scale = 1 / __builtin_sqrt(total_of(moments.squares) / channels + epsilon_of(a));
    EACH_VECTOR(c, channels) put(dtype, o->output, row + c, get(dtype, o->input, row + c, lanes) * scale * load_some(o->weight + c, lanes), lanes);
}
EXPORT(rms_norm, rms_norm_task, a->images)

static void softmax_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long channels = a->channels, row = task * channels, dtype = a->dtype;
    vec *powers = (vec *)scratch, most = splat(-__builtin_inff());
    EACH_VECTOR(c, channels) {
        const vec v = powers[c / LANES] = choose(first_lanes(lanes), get(dtype, o->input, row + c, lanes), splat(-__builtin_inff()));
        most = choose(v > most, v, most);
    }
    float largest = most[0];
    UNROLLED for (int i = 1; i < LANES; i++) largest = MAX(largest, most[i]);
    Wide total = {0};
    EACH(i, CEIL_DIV(channels, LANES)) {
        const Wide power = in_float64(powers[i] = exp_of(powers[i] - largest));
        total.low += power.low, total.high += power.high;
    }
    const float share = 1 / total_of(total);
    EACH_VECTOR(c, channels) put(dtype, o->output, row + c, powers[c / LANES] * share, lanes);
}
EXPORT(softmax, softmax_task, a->images)

// A task takes one group of one image: a run for each channel, or with channels last for each pixel.
static void group_norm_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const long is_last = a->in_channel == 1, first = task % a->groups * a->channels, dtype = a->dtype;
    const long runs = is_last ? a->in_size[X] : a->channels, length = is_last ? a->channels : a->in_size[X];
    const long start = task / a->groups * a->in_image + first * a->in_channel, step = is_last ? a->in_step[X] : a->in_channel;
    const float *input = o->input, *weight = o->weight + first, *bias = o->bias + first, origin = get_one(dtype, input, start);
    float *output = o->output;
    Moments moments = {0};
    EACH(r, runs) EACH_VECTOR(c, length) add_moments(&moments, get(dtype, input, start + r * step + c, lanes), lanes, origin);
    const Spread spread = spread_of(&moments, runs * length, origin, epsilon_of(a));
    const Epilogue e = epilogue_of(o, a->activation);
    EACH(r, runs) EACH_VECTOR(c, length) {
        const vec normal = normalised(get(dtype, input, start + r * step + c, lanes), spread);
        const vec scaled = is_last ? madd(normal, load_some(weight + c, lanes), load_some(bias + c, lanes)) : madd(normal, splat(weight[r]), splat(bias[r]));
        put(dtype, output, start + r * step + c, activate(&e, scaled), lanes);
    }
}
EXPORT(group_norm, group_norm_task, a->images * a->groups)
