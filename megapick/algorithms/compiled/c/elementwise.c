// A fused pointwise operation of up to four strided tensors, or with no instructions a copy of one. Each instruction
// runs over a chunk of vectors, so that reading it costs little and its result stays in the cache.
// A task takes a patch of the last two axes.

INLINE const Instruction *program_of(const Pointwise *f) { return (const Instruction *)(f + 1); }

// Over the whole range: in two factors, so that the result may be subnormal or infinite.
INLINE vec exp_of(vec x) {
    vec twos, series = exp_of_rest(at_most(89, at_least(-104, x)), &twos);
    const ivec power = __builtin_convertvector(twos, ivec), half = power >> 1;
    return choose(x != x, x, series * (vec)((half + 127) << 23) * (vec)((power - half + 127) << 23));
}

INLINE vec tanh_of(vec x) {
    const vec series = x * POLYNOMIAL(x * x, 21844 / 6081075.f, -1382 / 155925.f, 62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1);
    return choose(minus_magnitude(x) > -0.4f, series, 1 - 2 / (exp_of(2 * x) + 1));
}

typedef int64_t longs __attribute__((vector_size(4 * LANES)));

// Less the nearest whole number. From 2^52 on, all are whole.
INLINE doubles fraction_of(doubles positive) { return (doubles)((longs)(positive - (positive + 0x1p52 - 0x1p52)) & (positive < 0x1p52)); }

// sin(x + 2 pi shift). The parts of 1 / (2 pi) are so short that their products with a float are exact.
INLINE floats sine_of_half(doubles x, double shift) {
    static const double parts[] = {0x1.45f3068p-3, 0x1.727220ap-29, 0x1.29fc274p-58, 0x1.7d1f534p-86, 0x1.bb81b68p-115, 0x1.14acc9ep-141, 0x1.0e41070p-172};
    doubles turns = {0};
    UNROLLED for (int i = 0; i < 7; i++) turns += fraction_of(x * parts[i]);
    turns = shift ? turns + shift : turns;
    const doubles halves = 2 * turns + 0x1.8p52, angle = (2 * turns - (halves - 0x1.8p52)) * 3.141592653589793, square = angle * angle;
    doubles sum = {0};
    UNROLLED for (int n = 14; n; n -= 2) sum = (1 - sum) * square * (1.0 / (n * (n + 1)));
    return __builtin_convertvector((doubles)((longs)(angle * (1 - sum)) ^ (longs)((wide_vec)halves << 63)), floats);
}

INLINE vec sine_of_magnitude(vec x, double shift) {
    const Wide wide = in_float64(magnitude_of(x));
    const Halves sine = {.low = sine_of_half(wide.low, shift), .high = sine_of_half(wide.high, shift)};
    return sine.whole + (x - x);  // NaN for an infinity
}

typedef vec anywhere __attribute__((aligned(4)));

static void follow(const Pointwise *f, anywhere *const *values, long count) {
    EACH(n, f->instructions) {
        const long operation = program_of(f)[n].operation, second = program_of(f)[n].second;
        const anywhere *x = values[program_of(f)[n].first], *y = values[operation == ACTIVATION ? 0 : second];
        const vec number = splat(program_of(f)[n].number);
        anywhere *result = values[f->inputs + n];
#define CASE(name, value) case name: EACH(i, count) result[i] = value; break
        switch (operation) {
            CASE(NUMBER, number);
            CASE(ADD, x[i] + y[i]);
            CASE(SUBTRACT, x[i] - y[i]);
            CASE(MULTIPLY, x[i] * y[i]);
            CASE(DIVIDE, x[i] / y[i]);
            CASE(MAXIMUM, choose((y[i] > x[i]) | (y[i] != y[i]), y[i], x[i]));
            CASE(MINIMUM, choose((y[i] < x[i]) | (y[i] != y[i]), y[i], x[i]));
            CASE(MAGNITUDE, -minus_magnitude(x[i]));
            CASE(ROOT, square_root(x[i]));
            CASE(EXP, exp_of(x[i]));
            CASE(SIGMOID, 1 / (1 + exp_of(-x[i])));
            CASE(TANH, tanh_of(x[i]));
            CASE(SINE, (vec)((ivec)sine_of_magnitude(x[i], 0) ^ ((ivec)x[i] & INT32_MIN)));
            CASE(COSINE, sine_of_magnitude(x[i], 0.25));
            case ACTIVATION:
                EACH(i, count) result[i] = x[i];
                activate_rows((float *)result, (long[]){0}, 1, count * LANES, second);
        }
    }
}

// `rows` by `columns` numbers, each row in whole vectors.
INLINE void read_chunk(const int dtype, const void *tensor, long at, long down, long across, long rows, long columns, vec *to) {
    if (dtype == INT64) EACH(r, rows) EACH_VECTOR(c, columns) {
        *to = (vec){0};
        EACH(j, lanes) ((float *)to)[j] = ((const int64_t *)tensor)[at + r * down + (c + j) * across];
        to++;
    }
    else if (across == 1 && columns % LANES == 0) EACH(r, rows) EACH(v, columns / LANES) *to++ = get(dtype, tensor, at + r * down + v * LANES, LANES);
    else if (across == 1) EACH(r, rows) EACH_VECTOR(c, columns) *to++ = get(dtype, tensor, at + r * down + c, lanes);
    else if (across == 0) EACH(r, rows) EACH_VECTOR(c, columns) *to++ = splat(get_one(dtype, tensor, at + r * down));
    else if (down == 1 && rows <= LANES && columns <= LANES) get_transposed(dtype, tensor, at, across, columns, rows, to);
    else EACH(r, rows) EACH_VECTOR(c, columns) {
        *to = (vec){0};
        EACH(j, lanes) ((float *)to)[j] = get_one(dtype, tensor, at + r * down + (c + j) * across);
        to++;
    }
}

// Whether a tensor's chunk is whole vectors of floats in one piece, and so needs no copy.
INLINE int is_one_run(const Pointwise *f, long tensor, long rows, long columns) {
    const long *step = f->step[tensor] + AXES - 2;
    return f->dtype[tensor] == FLOAT32 && step[1] == 1 && columns % LANES == 0 && (rows == 1 || step[0] == columns);
}

static void elementwise_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Pointwise *f = details_of(a);
    vec *chunks = TAKE(scratch, vec, CHUNK * (f->inputs + f->instructions));
    if (is_measuring(o)) return;

    const void *tensors[MOST_INPUTS] = {o->input, o->weight, o->bias, o->residual};
    const long height = f->size[AXES - 2], width = f->size[AXES - 1];
    const long across = CEIL_DIV(width, a->patch_width), down = CEIL_DIV(height, a->patch_height);
    const long top = task / across % down * a->patch_height, left = task % across * a->patch_width;
    const long bottom = MIN(height, top + a->patch_height), right = MIN(width, left + a->patch_width);
    long start[5] = {0}, outer = task / (across * down);
    for (int axis = AXES - 3; axis >= 0 && outer; outer /= f->size[axis--]) EACH(i, 5) start[i] += outer % f->size[axis] * f->step[i][axis];
    const long last = f->inputs + f->instructions - 1;
    anywhere *values[last + 1];
    EACH(n, last + 1) values[n] = chunks + n * CHUNK;
    for (long y = top; y < bottom; y += f->chunk_rows)
        for (long x = left; x < right; x += f->chunk_vectors * LANES) {
            const long rows = MIN(f->chunk_rows, bottom - y), columns = MIN(f->chunk_vectors * LANES, right - x);
            EACH(i, f->inputs) {
                const long *step = f->step[i] + AXES - 2, at = start[i] + y * step[0] + x * step[1];
                vec *copy = chunks + i * CHUNK;
                if (y > top && !step[0] && columns == right - left && values[i] == copy) continue;  // the same rows again
                values[i] = copy;
                if (is_one_run(f, i, rows, columns)) values[i] = (anywhere *)((float *)tensors[i] + at);
                else if (f->dtype[i] == FLOAT32) read_chunk(FLOAT32, tensors[i], at, step[0], step[1], rows, columns, copy);
                else if (f->dtype[i] == INT64) read_chunk(INT64, tensors[i], at, step[0], step[1], rows, columns, copy);
                else read_chunk(BFLOAT16, tensors[i], at, step[0], step[1], rows, columns, copy);
            }
            const long step = f->step[4][AXES - 2], at = a->out_start + start[4] + y * step + x, dtype = f->dtype[4];
            const int is_in_place = f->instructions && is_one_run(f, 4, rows, columns);
            float *output = o->output;
            if (f->instructions) values[last] = is_in_place ? (anywhere *)(output + at) : chunks + last * CHUNK;
            follow(f, values, rows * CEIL_DIV(columns, LANES));
            const anywhere *result = values[last];
            if (!is_in_place) EACH(r, rows) EACH_VECTOR(c, columns) put(dtype, output, at + r * step + c, *result++, lanes);
        }
}

INLINE long count_pointwise_tasks(const Arguments *a) {
    const long *size = ((const Pointwise *)details_of(a))->size;
    long tasks = CEIL_DIV(size[AXES - 2], a->patch_height) * CEIL_DIV(size[AXES - 1], a->patch_width);
    EACH(axis, AXES - 2) tasks *= size[axis];
    return tasks;
}
EXPORT_WITH_SCRATCH(elementwise, elementwise_task, count_pointwise_tasks(a))
