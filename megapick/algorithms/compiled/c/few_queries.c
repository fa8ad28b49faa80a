// Attention for a few queries, as in a step of generation. The lanes run along the depth, and the
// keys and values pass once, from memory, for all the heads that share them.
//
// A task takes those heads and a span of the keys. With several spans a second phase joins them.
// `splits` is the number of spans, and follows from the number of keys alone.
// As in attention.c, the input has the queries, the weight the keys, the bias the values and the residual the mask.

#define BYTES_AHEAD 4096
#define ROWS_AT_ONCE 4
#define VECTORS_AT_ONCE (REGISTERS / 8)

// Each lane gets the sum of one of these vectors.
INLINE vec sums_of_lanes(vec v[LANES]) {
    UNROLLED for (int half = LANES / 2; half; half /= 2) UNROLLED for (int i = 0; i < half; i++)
        v[i] = INTERLEAVE(v[i], v[i + half], LOW_HALVES) + INTERLEAVE(v[i], v[i + half], HIGH_HALVES);
    return v[0];
}

// The rows of keys or values.
typedef struct { const char *start; long step, count, length; } Lines;  // `step` in bytes

// A row is one query of one head. Its scores lie `pitch` vectors from the last row's.
INLINE void score_keys(const int dtype, const Lines keys, const float *queries, long rows, vec *scores, long pitch) {
    const long ahead = CEIL_DIV(BYTES_AHEAD, keys.length * bytes_in(dtype)) * keys.step;
    EACH_VECTOR(key, keys.count) {
        const long count = lanes;  // which the inner loop hides
        EACH(r, rows) {
            vec sums[LANES] = {0};
            EACH_VECTOR(d, keys.length) {
                const vec query = load_some(queries + r * keys.length + d, lanes);
                const char *from = keys.start + key * keys.step + d * bytes_in(dtype);
                UNROLLED for (int k = 0; k < LANES; k++, from += LIKELY(k < count) ? keys.step : 0) {
                    __builtin_prefetch(from + ahead, 0, 2);
                    sums[k] = madd(widen(dtype, from, lanes), query, sums[k]);
                }
            }
            scores[r * pitch + key / LANES] = sums_of_lanes(sums);
        }
    }
}

// attended[r] = the sum of the values by the weights of row r, for `count` columns from `first` on.
INLINE void add_values(const int dtype, const int rows, const Lines values, const float *weights, long pitch, long first, long count,
                       float *attended) {
    const long ahead = CEIL_DIV(BYTES_AHEAD, values.length * bytes_in(dtype)) * values.step;
    vec sums[ROWS_AT_ONCE][VECTORS_AT_ONCE] = {0};
    const char *from = values.start + first * bytes_in(dtype);
    for (long key = 0; key < values.count; key++, from += values.step) UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++) {
        if (v * LANES >= count) break;
        __builtin_prefetch(from + v * LANES * bytes_in(dtype) + ahead, 0, 2);
        const vec value = widen(dtype, from + v * LANES * bytes_in(dtype), MIN(LANES, count - v * LANES));
        EACH_ROW sums[r][v] = madd(splat(weights[r * pitch + key]), value, sums[r][v]);
    }
    EACH_ROW UNROLLED for (int v = 0; v < VECTORS_AT_ONCE; v++)
        if (v * LANES < count) store_some(attended + r * values.length + first + v * LANES, sums[r][v], MIN(LANES, count - v * LANES));
}

INLINE void weigh_values(const int dtype, const Lines values, const float *weights, long pitch, long rows, float *attended) {
    const long widest = VECTORS_AT_ONCE * LANES;
    for (long row = 0; row < rows; row += ROWS_AT_ONCE) for (long first = 0; first < values.length; first += widest) {
        const float *own = weights + row * pitch;
        float *to = attended + row * values.length;
#define ADD_VALUES(height)                                                                                          \
    if (MIN(ROWS_AT_ONCE, rows - row) == height) {                                                                  \
        if (values.length - first >= widest) add_values(dtype, height, values, own, pitch, first, widest, to);      \
        else add_values(dtype, height, values, own, pitch, first, values.length - first, to);                       \
    }
        ADD_VALUES(1) ADD_VALUES(2) ADD_VALUES(3) ADD_VALUES(4)
    }
}

INLINE vec mask_of_keys(const Attention *t, long dtype, const void *mask, long at, long lanes) {
    if (!t->is_bool_mask) return get(dtype, mask, at, lanes);
    uint8_t __attribute__((vector_size(LANES))) flags = {0};
    if (LIKELY(lanes == LANES)) memcpy(&flags, (const uint8_t *)mask + at, LANES);
    else memcpy(&flags, (const uint8_t *)mask + at, lanes);
    return choose(__builtin_convertvector(flags, ivec) == 0, splat(-__builtin_inff()), (vec){0});
}

// Of one row in one span: its largest score, and the sum of its weights under that.
typedef struct { float largest, total; } Softmax;

// Turns a row's scores into weights. `visible` counts the keys of the span that it may see.
static Softmax weigh_keys(const Attention *t, long dtype, const void *mask, long at, long keys, long visible, vec *scores) {
    const vec never = splat(-__builtin_inff());
    vec most = never, total = {0};
    EACH_VECTOR(k, keys) {
        vec v = scores[k / LANES];
        if (mask) v = masked(t->mask_replaces, v, mask_of_keys(t, dtype, mask, at + k, lanes));
        scores[k / LANES] = choose(first_lanes(MIN(lanes, visible - k)), v, never);
        most = larger(scores[k / LANES], most);
    }
    float largest = most[0];
    UNROLLED for (int i = 1; i < LANES; i++) largest = MAX(largest, most[i]);
    EACH(i, CEIL_DIV(keys, LANES)) {
        const vec below = scores[i] - (largest == -__builtin_inff() ? 0 : largest);
        scores[i] = exp_of_negative(below);
        total += choose(below != below, below, scores[i]);  // a NaN must reach the output
    }
    return (Softmax){largest, sum_of_lanes(total)};
}

// A row's spans lie `rows` apart.
static void join_spans(const Arguments *a, const Attention *t, const Softmax *softmax, const float *attended, long rows, void *output, long at) {
    float largest = -__builtin_inff(), total = 0;
    EACH(span, a->splits) largest = MAX(largest, softmax[span * rows].largest);
    const float origin = largest == -__builtin_inff() ? 0 : largest;
    EACH(span, a->splits) total += softmax[span * rows].total * exp_of_negative(splat(softmax[span * rows].largest - origin))[0];
    const float share = 1 / (total == 0 && !t->is_softmax ? 1 : total);
    EACH_VECTOR(c, t->width) {
        vec sum = {0};
        EACH(span, a->splits)
            sum = madd(load_some(attended + span * rows * t->width + c, lanes), exp_of_negative(splat(softmax[span * rows].largest - origin)), sum);
        put(a->dtype, output, at + c, sum * share, lanes);
    }
}

INLINE long count_key_heads(const Attention *t) { return t->batch * t->heads / t->sharers; }

// Where a row of a head of keys begins, in a tensor that has a row for each query.
INLINE long row_in(const Attention *t, int tensor, long key_head, long row) {
    const long head = key_head * t->sharers + row / t->queries, *step = t->step[tensor];
    return head / t->heads * step[0] + head % t->heads * step[1] + row % t->queries * step[2];
}

INLINE Lines lines_of(const Arguments *a, int tensor, const void *start, long key_head, long first, long count, long length) {
    const Attention *t = details_of(a);
    const long heads = t->heads / t->sharers, *step = t->step[tensor], size = bytes_in(a->dtype);
    return (Lines){(const char *)start + (key_head / heads * step[0] + key_head % heads * step[1] + first * step[2]) * size, step[2] * size, count, length};
}

static void few_queries_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Attention *t = details_of(a);
    const long rows = t->sharers * t->queries, pitch = CEIL_DIV(CEIL_DIV(t->keys, a->splits), LANES), all_rows = count_key_heads(t) * a->splits * rows;
    Softmax *softmax = TAKE_SHARED(scratch, Softmax, all_rows);
    float *attended = TAKE_SHARED(scratch, float, all_rows * t->width), *queries = TAKE(scratch, float, rows * t->depth);
    vec *scores = TAKE(scratch, vec, rows * pitch);
    if (is_measuring(o)) return;

    const long key_head = a->stage == FINISHING ? task : task / a->splits, dtype = a->dtype;
    if (a->stage != FINISHING) {
        const long first = PART(t->keys, task % a->splits, a->splits), count = PART(t->keys, task % a->splits + 1, a->splits) - first;
        const Lines keys = lines_of(a, KEY, o->weight, key_head, first, count, t->depth), values = lines_of(a, VALUE, o->bias, key_head, first, count, t->width);
        EACH(r, rows) EACH_VECTOR(d, t->depth)
            store_some(queries + r * t->depth + d, get(dtype, o->input, row_in(t, QUERY, key_head, r) + d, lanes) * (float)t->scale, lanes);
        if (dtype == FLOAT32) score_keys(FLOAT32, keys, queries, rows, scores, pitch);
        else score_keys(BFLOAT16, keys, queries, rows, scores, pitch);
        EACH(r, rows) {
            const long visible = t->is_causal ? r % t->queries + 1 - first : count;
            softmax[task * rows + r] = weigh_keys(t, dtype, o->residual, row_in(t, MASK, key_head, r) + first, count, visible, scores + r * pitch);
        }
        if (dtype == FLOAT32) weigh_values(FLOAT32, values, (const float *)scores, pitch * LANES, rows, attended + task * rows * t->width);
        else weigh_values(BFLOAT16, values, (const float *)scores, pitch * LANES, rows, attended + task * rows * t->width);
    }
    if (a->stage == FINISHING || a->splits == 1) EACH(r, rows) {
        const long row = key_head * a->splits * rows + r;
        join_spans(a, t, softmax + row, attended + row * t->width, rows, o->output, row_in(t, ATTENDED, key_head, r));
    }
}
EXPORT_WITH_SCRATCH(few_queries, few_queries_task, count_key_heads(details_of(a)) * (a->stage == FINISHING ? 1 : a->splits))
