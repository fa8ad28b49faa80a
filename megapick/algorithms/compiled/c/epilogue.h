// From sums to outputs: the scaling, the residual and the activation. A NaN stays a NaN, as in torch.

// The coefficients go from the highest power down.
#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))
INLINE vec horner(vec x, const float *coefficients, const int count) {
    vec sum = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) sum = madd(sum, x, splat(coefficients[i]));
    return sum;
}

#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits

// exp(x) is this times 2 to the power of `twos`, a whole number.
INLINE vec exp_of_rest(vec x, vec *twos) {
    *twos = POLYNOMIAL(x, 1.44269504f, ROUNDER) - ROUNDER;
    vec r = madd(*twos, splat(2.12194440e-4f), madd(*twos, splat(-0.693359375f), x));  // ln 2, in two parts
    return POLYNOMIAL(r, 0.00138992018f, 0.00836889865f, 0.0416668503f, 0.166665187f, 0.5f, 1, 1);
}

// For x between -64 and 64.
INLINE vec exp_within_range(vec x) {
    typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
    vec twos, series = exp_of_rest(x, &twos);
    return (vec)((bits)series + ((bits)POLYNOMIAL(x, 1.44269504f, ROUNDER) << 23));
}

// For x <= 0. It is zero below -64, so that nothing made from it is a slow subnormal.
INLINE vec exp_of_negative(vec x) { return (vec)((ivec)exp_within_range(at_least(-64, x)) & (x >= -64)); }

INLINE vec minus_magnitude(vec v) { return (vec)((ivec)v | INT32_MIN); }

// v * sigmoid(x)
INLINE vec gated(vec v, vec x) {
    const vec e = exp_within_range(at_least(-64, at_most(64, -x)));
    return v * (vec)((ivec)(1 / (1 + e)) & (x >= -64));
}

INLINE vec activation_of(vec v, long activation) {
    if (activation == HARDSWISH) return v * at_most(1, at_least(0, POLYNOMIAL(v, 1.0f / 6, 0.5f)));
    if (activation == SILU) return gated(v, v);
    if (activation == GELU_TANH) return gated(v, v * POLYNOMIAL(v * v, 0.0713548163f, 1.59576912f));
    // The normal distribution's tail by Abramowitz and Stegun 26.2.17, good to 8e-8.
    vec t = 1 / POLYNOMIAL(minus_magnitude(v), -0.2316419f, 1);
    vec tail = exp_of_negative(-0.5f * v * v) * t *
               POLYNOMIAL(t, 0.530702715f, -0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f);
    return v * choose(v < 0, tail, 1 - tail);
}

OUT_OF_LINE vec activated(vec v, long activation) { return activation_of(v, activation); }

// Rows of numbers, in place. A loop for each activation keeps its constants in registers.
OUT_OF_LINE void activate_rows(float *values, const long *places, long rows, long count, long activation) {
#define ACTIVATE_ROWS(name)                                                                          \
    if (activation == name) EACH(r, rows) {                                                          \
        float *at = values + places[r], *end = at + count;                                           \
        for (; end - at >= LANES; at += LANES) store_some(at, activation_of(load(at), name), LANES); \
        if (at < end) store_some(at, activated(load_some(at, end - at), name), end - at);            \
    }
    ACTIVATE_ROWS(HARDSWISH) ACTIVATE_ROWS(SILU) ACTIVATE_ROWS(GELU) ACTIVATE_ROWS(GELU_TANH)
}

typedef struct {
    const float *bias, *residual;
    float *output;
    float low, high;  // ReLU, ReLU6 and no activation are all one clamp
    long smooth_activation;  // any other, such as GELU
    const float *scale, *shift;
} Epilogue;

INLINE Epilogue epilogue_of(const Operands *o, long activation) {
    const float infinity = __builtin_inff();
    return (Epilogue){o->bias, o->residual, o->output, activation == RELU || activation == RELU6 ? 0 : -infinity,
                      activation == RELU6 ? 6 : infinity, activation > RELU6 ? activation : 0};
}

// For the kernels that take half precision.
INLINE Epilogue scaling_epilogue(const Arguments *a, const Operands *o) {
    Epilogue e = epilogue_of(o, a->activation);
    if (a->is_scaled) e.scale = o->bias, e.shift = o->bias + a->groups * a->filters, e.bias = NULL;
    return e;
}

INLINE vec bias_at(const Epilogue *e, long filter, long lanes) {
    return e->bias ? load_some(e->bias + filter, lanes) : (vec){0};
}

INLINE vec activate(const Epilogue *e, vec v) {
    return LIKELY(!e->smooth_activation) ? at_most(e->high, at_least(e->low, v)) : activated(v, e->smooth_activation);
}

// The sums include the bias.
INLINE void finish(const Epilogue *e, long at, vec sums, long lanes) {
    if (e->residual) sums += load_some(e->residual + at, lanes);
    store_some(e->output + at, activate(e, sums), lanes);
}

// For outputs that lie `stride` apart, as those of one phase of a transposed convolution do.
INLINE void finish_spaced(const Epilogue *e, long at, long stride, vec sums, long lanes) {
    if (stride == 1) return finish(e, at, sums, lanes);
    if (e->residual) EACH(j, lanes) sums[j] += e->residual[at + j * stride];
    store_spaced(e->output + at, stride, activate(e, sums), lanes);
}
