// Attention that reads the heads where they lie, and never holds all the scores. A task takes one
// head and a panel of its queries, which run along the lanes. So the keys and values need no packing,
// and the softmax no sum across a vector. The keys pass in blocks, under a running maximum.
// Where bfloat16 is multiplied in pairs, the softmax's weights are rounded to it, as torch's are.

#define KEYS_AT_ONCE 96

enum { QUERY, KEY, VALUE, MASK, ATTENDED };

// Rows of keys or values as floats: where they lie, or else widened into `room`.
INLINE const float *as_floats(long dtype, const void *tensor, long at, long *step, long rows, long count, float *room) {
    if (dtype == FLOAT32) return (const float *)tensor + at;
    EACH(r, rows) EACH_VECTOR(c, count) store_some(room + r * count + c, get(dtype, tensor, at + r * *step + c, lanes), lanes);
    *step = count;
    return room;
}

// The same for queries or keys, whose pairs lie along the depth.
INLINE const float *as_terms(long in_pairs, long dtype, const void *tensor, long at, long *step, long rows, long count, float *room) {
    if (!in_pairs) return as_floats(dtype, tensor, at, step, rows, count, room);
    if (dtype == BFLOAT16) return *step /= 2, (const float *)tensor + at / 2;
    EACH(r, rows) EACH_VECTOR(c, count) store_as(BFLOAT16, room, r * count + c, get(FLOAT32, tensor, at + r * *step + c, lanes), lanes);
    *step = count / 2;
    return room;
}

INLINE vec as_bfloat16(long dtype, const void *tensor, long at, long lanes) {
    if (dtype == BFLOAT16) return load_as(BFLOAT16, tensor, at, lanes);
    const vec v = get(FLOAT32, tensor, at, lanes);
    return rounded_to_bfloat16(choose(v != v, splat(__builtin_nanf("")), v));
}

// The values of two keys side by side, each pair in the place of one float.
INLINE const float *paired_values(long dtype, const void *values, long at, long step, long keys, long width, float *room) {
    for (long k = 0; k < keys; k += 2) EACH_VECTOR(c, width) {
        const vec second = k + 1 < keys ? as_bfloat16(dtype, values, at + (k + 1) * step + c, lanes) : (vec){0};
        store_some(room + k / 2 * width + c, paired(as_bfloat16(dtype, values, at + k * step + c, lanes), second), lanes);
    }
    return room;
}

// The same for their weights, in place.
INLINE void pair_weights(vec *weights, long keys, long vectors) {
    for (long k = 0; k < keys; k += 2) EACH(v, vectors) {
        const vec second = k + 1 < keys ? weights[(k + 1) * vectors + v] : (vec){0};
        weights[k / 2 * vectors + v] = paired(rounded_to_bfloat16(weights[k * vectors + v]), rounded_to_bfloat16(second));
    }
}

INLINE vec masked(const long replaces, vec scores, vec mask) { return replaces ? choose(mask != 0, mask, scores) : scores + mask; }

// For the scores of `queries` queries, at most a vector of them.
static void apply_mask(const Attention *t, long dtype, const void *mask, long at, long queries, long keys, vec *scores, long vectors) {
    const long step = t->step[MASK][2], replaces = t->mask_replaces;
    const uint8_t *flags = mask;
    const vec never = splat(-__builtin_inff());
    if (!step) {
        EACH(k, keys) {
            const vec same = !t->is_bool_mask ? splat(get_one(dtype, mask, at + k)) : flags[at + k] ? (vec){0} : never;
            scores[k * vectors] = masked(replaces, scores[k * vectors], same);
        }
        return;
    }
    EACH_VECTOR(k, keys) {
        vec block[LANES];
        if (t->is_bool_mask) {
            UNROLLED for (int q = 0; q < LANES; q++) {
                uint8_t __attribute__((vector_size(LANES))) bytes = {0};
                const uint8_t *row = flags + at + MIN(q, queries - 1) * step + k;
                LIKELY(lanes == LANES) ? memcpy(&bytes, row, LANES) : memcpy(&bytes, row, lanes);
                block[q] = choose(__builtin_convertvector(bytes, ivec) == 0, never, (vec){0});
            }
            transpose(block);
        } else {
            get_transposed(dtype, mask, at + k, step, queries, lanes, block);
        }
        EACH(j, lanes) scores[(k + j) * vectors] = masked(replaces, scores[(k + j) * vectors], block[j]);
    }
}

// `query` is the first lane's, counted from the first key.
INLINE void hide_later_keys(long query, long keys, vec *scores, long vectors) {
    for (long k = MAX(0, query + 1); k < keys; k++) scores[k * vectors] = choose(first_lanes(k - query), splat(-__builtin_inff()), scores[k * vectors]);
}

// Turns scores into weights, under the largest score so far. Returns what is left of the earlier weights.
INLINE vec weigh(vec *scores, long keys, long vectors, vec *largest, vec *total) {
    vec most = *largest, sum = {0};
    for (long k = 0; k < keys; k += 2) most = larger(larger(scores[k * vectors], scores[MIN(k + 1, keys - 1) * vectors]), most);
    const vec origin = choose(most == -__builtin_inff(), (vec){0}, most), kept = exp_of_negative(*largest - origin);
    EACH(k, keys) {
        const vec below = scores[k * vectors] - origin, weight = exp_of_negative(below);
        scores[k * vectors] = weight, sum += choose(below != below, below, weight);
    }
    *largest = most, *total = madd(*total, kept, sum);
    return kept;
}

static void attention_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Attention *t = details_of(a);
    const long head = task / a->blocks % t->heads, sample = task / a->blocks / t->heads, dtype = a->dtype, all = CEIL_DIV(t->queries, LANES);
    const long first = PART(all, task % a->blocks, a->blocks) * LANES, vectors = PART(all, task % a->blocks + 1, a->blocks) - first / LANES;
    const long count = MIN(vectors * LANES, t->queries - first);
    long start[5];
    EACH(i, 5) start[i] = sample * t->step[i][0] + (i == KEY || i == VALUE ? head / t->sharers * t->step[i][1] : head * t->step[i][1] + first * t->step[i][2]);
    vec *queries = TAKE(scratch, vec, t->depth * MOST_VECTORS), *scores = TAKE(scratch, vec, KEYS_AT_ONCE * MOST_VECTORS);
    vec *attended = TAKE(scratch, vec, t->width * MOST_VECTORS);
    const long longest = MAX(MAX(t->depth, t->width), KEYS_AT_ONCE);
    long *adjacent = TAKE(scratch, long, longest), apart[KEYS_AT_ONCE];
    float *room = TAKE(scratch, float, dtype == FLOAT32 && !t->in_pairs ? 0 : KEYS_AT_ONCE * MAX(t->depth, t->width));
    if (is_measuring(o)) return;

    evenly(adjacent, longest, 1);
    const long in_pairs = HAS_PAIRS && t->in_pairs, k_size = t->depth >> in_pairs, products = in_pairs ? ON_PAIRS : ON_FLOATS;
    vec largest[MOST_VECTORS], total[MOST_VECTORS], kept[MOST_VECTORS], block[LANES];

    EACH(v, vectors) {
        largest[v] = splat(-__builtin_inff()), total[v] = (vec){0};
        long step = t->step[QUERY][2];
        const long at = start[QUERY] + v * LANES * step, some = MIN(LANES, count - v * LANES);
        const float *rows = as_terms(in_pairs, dtype, o->input, at, &step, some, t->depth, room);
        EACH_VECTOR(d, k_size) {
            get_transposed(FLOAT32, rows, d, step, some, lanes, block);
            EACH(j, lanes) queries[(d + j) * vectors + v] = in_pairs ? block[j] : block[j] * (float)t->scale;
        }
    }
    // The blocks of keys are the same for all queries, so that the division changes no sum.
    const long seen = t->is_causal ? MIN(t->keys, first + count) : t->keys, at_once = block_length(t->keys, KEYS_AT_ONCE);
    for (long key = 0; key < seen; key += at_once) {
        const long keys = MIN(at_once, seen - key);
        long step = t->step[KEY][2];
        const float *rows = as_terms(in_pairs, dtype, o->weight, start[KEY] + key * step, &step, keys, t->depth, room);
        multiply_gathered(&(Gathered){rows, evenly(apart, keys, step), adjacent, keys, k_size, products}, vectors, queries, NULL, scores);
        if (in_pairs) EACH(i, keys * vectors) scores[i] *= (float)t->scale;
        EACH(v, vectors) {
            if (o->residual)
                apply_mask(t, dtype, o->residual, start[MASK] + v * LANES * t->step[MASK][2] + key, count - v * LANES, keys, scores + v, vectors);
            if (t->is_causal) hide_later_keys(first + v * LANES - key, keys, scores + v, vectors);
            kept[v] = weigh(scores + v, keys, vectors, &largest[v], &total[v]);
        }
        step = t->step[VALUE][2];
        if (in_pairs) {
            pair_weights(scores, keys, vectors);
            rows = paired_values(dtype, o->bias, start[VALUE] + key * step, step, keys, t->width, room), step = t->width;
        } else {
            rows = as_floats(dtype, o->bias, start[VALUE] + key * step, &step, keys, t->width, room);
        }
        const Gathered values = {rows, adjacent, evenly(apart, keys, step), t->width, (keys + in_pairs) >> in_pairs, products};
        multiply_gathered(&values, vectors, scores, key ? kept : NULL, attended);
    }
    EACH(v, vectors) {
        const vec share = 1 / (t->is_softmax ? total[v] : choose(total[v] == 0, splat(1), total[v]));
        EACH_VECTOR(d, t->width) {
            UNROLLED for (int j = 0; j < LANES; j++) block[j] = LIKELY(j < lanes) ? attended[(d + j) * vectors + v] * share : share;
            transpose(block);
            EACH(q, MIN(LANES, count - v * LANES)) put(dtype, o->output, start[ATTENDED] + (v * LANES + q) * t->step[ATTENDED][2] + d, block[q], lanes);
        }
    }
}

INLINE long count_heads(const Attention *t) { return t->batch * t->heads; }
EXPORT_WITH_SCRATCH(attention, attention_task, count_heads(details_of(a)) * a->blocks)
