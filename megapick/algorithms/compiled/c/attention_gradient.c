// The gradients of attention in float32, stacked as in core/operators/attention_gradient.py. A task takes one head.
// As in attention.c, a panel of queries runs along the lanes. It holds its scores of all keys, so the softmax is
// worked out afresh, and the forward pass need save nothing.

#define IN_A_PANEL (MOST_VECTORS * LANES)

// Rows of the depth's numbers, times a factor: with the rows along the lanes, and as panels along the depth.
static void pack_both_ways(const float *from, long step, long rows, long depth, float factor, vec *transposed, vec *panels) {
    const long vectors = CEIL_DIV(rows, LANES);
    EACH(v, vectors) EACH_VECTOR(d, depth) {
        vec block[LANES];
        get_transposed(FLOAT32, from, v * LANES * step + d, step, MIN(LANES, rows - v * LANES), lanes, block);
        EACH(j, lanes) transposed[(d + j) * vectors + v] = block[j] * factor;
    }
    for (long first = 0; first < depth; first += IN_A_PANEL)
        EACH(r, rows) EACH_VECTOR(d, MIN(IN_A_PANEL, depth - first)) *panels++ = load_some(from + r * step + first + d, lanes) * factor;
}

// totals[key][d] += the sum over the queries of factors[key][query] * panels[query][d]. Both lie by panels of the depth.
static void add_to_keys(const Attention *t, const Gathered *factors, const vec *panels, vec *totals) {
    for (long first = 0; first < t->depth; first += IN_A_PANEL) {
        const long vectors = CEIL_DIV(MIN(IN_A_PANEL, t->depth - first), LANES);
        add_gathered(factors, vectors, panels + first / LANES * factors->k_size, 0, totals + first / LANES * t->keys);
    }
}

static void store_keys(const Attention *t, const vec *totals, float *to) {
    for (long first = 0; first < t->depth; first += IN_A_PANEL)
        EACH(k, t->keys) EACH_VECTOR(d, MIN(IN_A_PANEL, t->depth - first)) store_some(to + k * t->step[ATTENDED][2] + first + d, *totals++, lanes);
}

// For one vector of queries: from the scores to their softmax, and from its gradient to theirs.
INLINE void differentiate_softmax(vec *scores, vec *gradients, long keys, long vectors) {
    vec largest = splat(-__builtin_inff()), total = {0}, mean = {0};
    weigh(scores, keys, vectors, &largest, &total);
    const vec share = 1 / choose(total == 0, splat(1), total);
    EACH(k, keys) scores[k * vectors] *= share, mean = madd(scores[k * vectors], gradients[k * vectors], mean);
    EACH(k, keys) gradients[k * vectors] = scores[k * vectors] * (gradients[k * vectors] - mean);
}

static void attention_gradient_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Attention *t = details_of(a);
    const long head = task % t->heads, sample = task / t->heads, depth = t->depth, in_row = CEIL_DIV(depth, LANES);
    vec *queries = TAKE(scratch, vec, depth * MOST_VECTORS), *query_panels = TAKE(scratch, vec, IN_A_PANEL * in_row);
    vec *grads = TAKE(scratch, vec, depth * MOST_VECTORS), *grad_panels = TAKE(scratch, vec, IN_A_PANEL * in_row);
    vec *weights = TAKE(scratch, vec, t->keys * MOST_VECTORS), *of_scores = TAKE(scratch, vec, t->keys * MOST_VECTORS);
    vec *of_keys = TAKE(scratch, vec, t->keys * in_row), *of_values = TAKE(scratch, vec, t->keys * in_row);
    long *adjacent = TAKE(scratch, long, MAX(depth, IN_A_PANEL)), *key_at = TAKE(scratch, long, t->keys), *value_at = TAKE(scratch, long, t->keys);
    long *score_at = TAKE(scratch, long, t->keys);
    if (is_measuring(o)) return;

    long start[5];
    EACH(i, 5) start[i] = sample * t->step[i][0] + (i == KEY || i == VALUE ? head / t->sharers : head) * t->step[i][1];
    const float *keys = o->weight + start[KEY], *values = o->bias + start[VALUE];
    const long in_step = t->step[QUERY][2], out_step = t->step[ATTENDED][2], panels = CEIL_DIV(t->queries, IN_A_PANEL), all = CEIL_DIV(t->queries, LANES);
    float *output = o->output + start[ATTENDED];
    evenly(adjacent, MAX(depth, IN_A_PANEL), 1), evenly(key_at, t->keys, t->step[KEY][2]), evenly(value_at, t->keys, t->step[VALUE][2]);
    memset(of_keys, 0, sizeof(vec) * t->keys * in_row), memset(of_values, 0, sizeof(vec) * t->keys * in_row);

    EACH(panel, panels) {
        const long first = PART(all, panel, panels) * LANES, vectors = PART(all, panel + 1, panels) - first / LANES;
        const long count = MIN(vectors * LANES, t->queries - first), seen = t->is_causal ? MIN(t->keys, first + count) : t->keys;
        const float *rows = o->input + start[QUERY] + first * in_step;
        pack_both_ways(rows, in_step, count, depth, t->scale, queries, query_panels);
        pack_both_ways(rows + t->queries * in_step, in_step, count, depth, 1, grads, grad_panels);
        multiply_gathered(&(Gathered){keys, key_at, adjacent, seen, depth, ON_FLOATS}, vectors, queries, NULL, weights);
        multiply_gathered(&(Gathered){values, value_at, adjacent, seen, depth, ON_FLOATS}, vectors, grads, NULL, of_scores);
        EACH(v, vectors) {
            const long query = first + v * LANES;
            if (o->residual) apply_mask(t, FLOAT32, o->residual, start[MASK] + query * t->step[MASK][2], count - v * LANES, seen, weights + v, vectors);
            if (t->is_causal) hide_later_keys(query, seen, weights + v, vectors);
            differentiate_softmax(weights + v, of_scores + v, seen, vectors);
        }
        evenly(score_at, seen, vectors * LANES);
        add_to_keys(t, &(Gathered){(float *)weights, score_at, adjacent, seen, count, ON_FLOATS}, grad_panels, of_values);
        add_to_keys(t, &(Gathered){(float *)of_scores, score_at, adjacent, seen, count, ON_FLOATS}, query_panels, of_keys);

        vec *of_queries = queries;  // which are needed no more
        for (long key = 0; key < seen; key += KEYS_AT_ONCE) {
            const Gathered some = {keys, adjacent, key_at + key, depth, MIN(KEYS_AT_ONCE, seen - key), ON_FLOATS};
            add_gathered(&some, vectors, of_scores + key * vectors, key == 0, of_queries);
        }
        EACH(v, vectors) EACH_VECTOR(d, depth) {
            vec block[LANES];
            get_transposed(FLOAT32, of_queries, (d * vectors + v) * LANES, vectors * LANES, lanes, LANES, block);
            EACH(q, MIN(LANES, count - v * LANES)) store_some(output + (first + v * LANES + q) * out_step + d, block[q] * (float)t->scale, lanes);
        }
    }
    store_keys(t, of_keys, output + t->queries * out_step);
    store_keys(t, of_values, output + (t->queries + t->keys) * out_step);
}
EXPORT_WITH_SCRATCH(attention_gradient, attention_gradient_task, count_heads(details_of(a)))
