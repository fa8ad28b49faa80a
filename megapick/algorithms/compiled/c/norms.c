// LayerNorm, RMSNorm, GroupNorm and softmax. Their sums are in float64, and their weights in float32.

// Of the distances from an origin. That is one of the values, so that equal ones sum to exactly zero.
typedef struct { Wide sums, squares; } Moments;

INLINE void add_distances(Moments *m, vec values, Wide origin) {
    Wide v = in_float64(values);
    v.low -= origin.low, v.high -= origin.high;
    m->sums.low += v.low, m->sums.high += v.high;
    m->squares.low += v.low * v.low, m->squares.high += v.high * v.high;
}

INLINE void add_moments(Moments *m, vec values, long lanes, float origin) {
    add_distances(m, LIKELY(lanes == LANES) ? values : choose(first_lanes(lanes), values, splat(origin)), in_float64(splat(origin)));
}

// The mean is in two parts, since the values may differ from it by less than its rounding.
typedef struct { float mean, rest, scale, variance; } Spread;

INLINE Spread spread_of(const Moments *m, long count, float origin, double epsilon) {
    const double shift = total_of(m->sums) / count, excess = total_of(m->squares) / count - shift * shift;
    const double variance = excess < 0 ? 0 : excess;
    const float mean = origin + shift;
    return (Spread){mean, (double)origin - mean + shift, 1 / __builtin_sqrt(variance + epsilon), variance};
}

INLINE vec normalised(vec values, Spread s) { return (values - s.mean - s.rest) * s.scale; }
INLINE double epsilon_of(const Arguments *a) { return ((const Norm *)details_of(a))->epsilon; }

// In these three a task takes a row. The rows are counted as images.
static void layer_norm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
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

static void rms_norm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long channels = a->channels, row = task * channels, dtype = a->dtype;
    Moments moments = {0};
    EACH_VECTOR(c, channels) add_moments(&moments, get(dtype, o->input, row + c, lanes), lanes, 0);
    const float scale = 1 / __builtin_sqrt(total_of(moments.squares) / channels + epsilon_of(a));
    EACH_VECTOR(c, channels) put(dtype, o->output, row + c, get(dtype, o->input, row + c, lanes) * scale * load_some(o->weight + c, lanes), lanes);
}
EXPORT(rms_norm, rms_norm_task, a->images)

static void softmax_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long channels = a->channels, row = task * channels, dtype = a->dtype;
    vec *powers = TAKE(scratch, vec, CEIL_DIV(channels, LANES)), most = splat(-__builtin_inff());
    if (is_measuring(o)) return;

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
EXPORT_WITH_SCRATCH(softmax, softmax_task, a->images)

// With channels last, the lanes keep each channel's moments apart, and a group's are added up afterwards.
static void normalise_columns(const Arguments *a, const Operands *o, Scratch *scratch, long start, long first, long groups) {
    typedef Moments Unaligned __attribute__((aligned(8)));
    const long count = groups * a->channels, vectors = CEIL_DIV(count, LANES), pixels = a->in_size[X], stride = a->groups * a->channels, dtype = a->dtype;
    const long most = CEIL_DIV(CEIL_DIV(a->groups, a->splits) * a->channels, LANES) * LANES;
    Unaligned *moments = TAKE(scratch, Unaligned, most / LANES);
    float *origins = TAKE(scratch, float, most), *means = TAKE(scratch, float, most);
    float *rests = TAKE(scratch, float, most), *scales = TAKE(scratch, float, most);
    if (is_measuring(o)) return;

    EACH(c, vectors * LANES) origins[c] = c < count ? get_one(dtype, o->input, start + c - c % a->channels) : 0;
    EACH(v, vectors) moments[v] = (Moments){0};
    for (long pixel = 0; pixel < pixels; pixel += 8) EACH_VECTOR(c, count) {
        Moments m = moments[c / LANES];
        const Wide origin = in_float64(load(origins + c));
        EACH(i, MIN(8, pixels - pixel)) add_distances(&m, get(dtype, o->input, start + (pixel + i) * stride + c, lanes), origin);
        moments[c / LANES] = m;
    }
    for (long group = 0; group < count; group += a->channels) {
        Moments m = {0};
        for (long c = group; c < group + a->channels; c++) {
            double lanes[2][LANES];
            memcpy(lanes, moments + c / LANES, sizeof lanes);
            m.sums.low[0] += lanes[0][c % LANES], m.squares.low[0] += lanes[1][c % LANES];
        }
        const Spread s = spread_of(&m, pixels * a->channels, origins[group], epsilon_of(a));
        EACH(c, a->channels) means[group + c] = s.mean, rests[group + c] = s.rest, scales[group + c] = s.scale;
    }
    EACH(pixel, pixels) EACH_VECTOR(c, count) {
        const long at = start + pixel * stride + c;
        const vec normal = (get(dtype, o->input, at, lanes) - load_some(means + c, lanes) - load_some(rests + c, lanes)) * load_some(scales + c, lanes);
        put(dtype, o->output, at, madd(normal, load_some(o->weight + first + c, lanes), load_some(o->bias + first + c, lanes)), lanes);
    }
}

// A task takes a block of one image's groups. With channels first that is one group.
static void group_norm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const long group = PART(a->groups, task % a->splits, a->splits), first = group * a->channels, pixels = a->in_size[X], dtype = a->dtype;
    const long start = task / a->splits * a->in_image + first * a->in_channel;
    if (a->in_channel == 1) return normalise_columns(a, o, scratch, start, first, PART(a->groups, task % a->splits + 1, a->splits) - group);
    if (is_measuring(o)) return;

    const float *input = o->input, origin = get_one(dtype, input, start);
    float *output = o->output;
    Moments moments = {0};
    EACH_VECTOR(c, a->channels * pixels) add_moments(&moments, get(dtype, input, start + c, lanes), lanes, origin);
    const Spread spread = spread_of(&moments, a->channels * pixels, origin, epsilon_of(a));
    EACH(r, a->channels) {
        const vec weight = splat(o->weight[first + r]), bias = splat(o->bias[first + r]);
        EACH_VECTOR(c, pixels) {
            const long at = start + r * pixels + c;
            put(dtype, output, at, madd(normalised(get(dtype, input, at, lanes), spread), weight, bias), lanes);
        }
    }
}
EXPORT_WITH_SCRATCH(group_norm, group_norm_task, a->images * a->splits)
