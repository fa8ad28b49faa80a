// A GEMM on operands that change, which it packs as it goes. Each lies by rows or by columns, and there
// may be a batch of them. A task takes a block of one output matrix, and a span of the sum. It packs the
// right operand a chunk of terms at a time, and the left one too unless the microkernel can read it in place.
// Where many tasks would pack the same right operand, a first phase packs all of it.
//
// The left operand's rows and the right one's columns are both lines. A unit is what the microkernel takes
// for one float: a term, or a pair of terms in bfloat16.

typedef struct { const char *start; long line, term, k_size, dtype, in_pairs; } Chunk;

// Where so many lines go as a vector has lanes.
typedef struct { vec *start; long step; } Strip;

INLINE vec units_of_line(const Chunk *c, long line, long unit) {
    if (!c->in_pairs) return get(c->dtype, c->start, line * c->line + unit, MIN(LANES, c->k_size - unit));
    const char *from = c->start + 2 * line * c->line + 4 * unit;
    vec pairs = {0};
    if (LIKELY(c->k_size - 2 * unit >= 2 * LANES)) memcpy(&pairs, from, sizeof pairs);
    else memcpy(&pairs, from, 2 * c->k_size - 4 * unit);
    return pairs;
}

INLINE vec unit_of_lines(const Chunk *c, long line, long unit, long lanes) {
    if (!c->in_pairs) return get(c->dtype, c->start, line + unit * c->term, lanes);
    const long at = line + 2 * unit * c->term;
    const vec second = 2 * unit + 1 < c->k_size ? get(BFLOAT16, c->start, at + c->term, lanes) : (vec){0};
    return paired(get(BFLOAT16, c->start, at, lanes), second);
}

// Into panels, whose lanes run along the lines, or else into rows. It reads the way that the memory runs,
// and fetches what the next pass will read.
static void pack_chunk(const Chunk *given, long lines, long units, const Strip *strips, int into_panels) {
    const Chunk c = *given;
    const int by_lines = c.term == 1, turns = by_lines == into_panels;
    const long outer = by_lines ? lines : units, inner = by_lines ? units : lines, size = bytes_in(c.dtype);
    const long pitch = by_lines ? size * c.line : size * c.term << c.in_pairs, width = by_lines ? size << c.in_pairs : size;
    for (long i = 0; i < outer; i += LANES) EACH_VECTOR(j, inner) {
        const long count = MIN(LANES, outer - i), line = by_lines ? i : j, unit = by_lines ? j : i;
        const Strip strip = strips[line / LANES];
        vec block[LANES], *to = strip.start + (into_panels ? unit * strip.step : unit / LANES);
        vec *read = turns ? block : to;
        const long step = turns ? 1 : strip.step;
        const char *ahead = c.start + (i + LANES) * pitch + j * width;
        EACH(k, count) {
            __builtin_prefetch(ahead + k * pitch, 0, 2);
            read[k * step] = by_lines ? units_of_line(&c, line + k, unit) : unit_of_lines(&c, line, unit + k, lanes);
        }
        if (!turns) continue;
        vec turned[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) turned[k] = LIKELY(k < count) ? block[k] : (vec){0};
        transpose(turned);
        UNROLLED for (int k = 0; k < LANES; k++)
            if (LIKELY(k < lanes)) to[k * strip.step] = turned[k];
    }
}

INLINE long offset_in(const Product *t, const Strides *s, long matrix, long line, long term) {
    if (t->batch[0] * t->batch[1] == 1) return matrix * s->batch[2] + line * s->line + term * s->term;
    return matrix / (t->batch[1] * t->batch[2]) * s->batch[0] + matrix / t->batch[2] % t->batch[1] * s->batch[1] +
           matrix % t->batch[2] * s->batch[2] + line * s->line + term * s->term;
}

typedef struct { long matrix, top, left, rows, columns; } OutputBlock;

INLINE OutputBlock output_block(const Product *t, long index) {
    // Small matrices are over before the divisions would be.
    if (t->rows <= t->block_rows && t->columns <= t->block_columns) return (OutputBlock){index, 0, 0, t->rows, t->columns};
    const long across = CEIL_DIV(t->columns, t->block_columns), down = CEIL_DIV(t->rows, t->block_rows);
    const long left = index % across * t->block_columns, top = index / across % down * t->block_rows;
    return (OutputBlock){index / (across * down), top, left, MIN(t->block_rows, t->rows - top), MIN(t->block_columns, t->columns - left)};
}

INLINE Chunk chunk_of(const Arguments *a, const Product *t, const void *operand, const Strides *s, long matrix, long line, long term) {
    const long at = offset_in(t, s, matrix, line, term);
    return (Chunk){(const char *)operand + at * bytes_in(a->dtype), s->line, s->term, MIN(t->chunk, t->depth - term), a->dtype, t->in_pairs};
}

INLINE long count_matrices(const Product *t) { return t->batch[0] * t->batch[1] * t->batch[2]; }
INLINE long count_outputs(const Product *t) { return count_matrices(t) * t->rows * t->columns; }
INLINE long count_blocks(const Product *t) { return count_matrices(t) * CEIL_DIV(t->rows, t->block_rows) * CEIL_DIV(t->columns, t->block_columns); }

// From the last chunk's totals, and the sums before them if there are any, to bfloat16.
static void round_panel(const Operands *o, const Product *t, const Panel *panel, const vec *totals, long rows,
                        const float *before, long pitch, long corner, long left) {
    const long vectors = panel->vectors, last_lanes = panel->filters - (vectors - 1) * LANES, step = t->columns;
    uint16_t *output = (uint16_t *)o->output + corner + panel->filter;
    vec bias[MOST_VECTORS] = {0};
    if (o->bias) EACH(v, vectors) bias[v] = get(BFLOAT16, o->bias, left + panel->filter + v * LANES, LANES_OF(v));
    EACH(r, rows) EACH(v, vectors) {
        vec sums = totals[r * vectors + v] + bias[v];
        if (before) sums += load_some(before + r * pitch + panel->filter + v * LANES, LANES_OF(v));
        __builtin_prefetch(output + r * step + (vectors + v) * LANES, 1, 2);
        if (t->in_pairs) store_as(BFLOAT16, output, r * step + v * LANES, sums, LANES_OF(v));
        else put(BFLOAT16, output, r * step + v * LANES, sums, LANES_OF(v));
    }
}

// A block of the right operand's columns, for one chunk, is packed as so many vectors.
INLINE long vectors_in_chunk(const Product *t) { return CEIL_DIV(t->block_columns, LANES) * (t->chunk >> t->in_pairs); }
INLINE long count_chunks(const Product *t) { return count_matrices(t) * CEIL_DIV(t->columns, t->block_columns) * CEIL_DIV(t->depth, t->chunk); }
INLINE long units_of(const Chunk *c) { return (c->k_size + c->in_pairs) >> c->in_pairs; }

// Of a block of so many columns, the panels from `first` to `end`.
static void pack_right(Chunk right, long columns, long first, long end, Strip *strips, vec *packed) {
    const long units = units_of(&right), start = panel_of(columns, first).filter;
    long lines = 0;
    for (long p = first; p < end; p++) {
        const Panel panel = panel_of(columns, p);
        EACH(v, panel.vectors) strips[lines / LANES + v] = (Strip){packed + panel.start * units + v, panel.vectors};
        lines += panel.filters;
    }
    right.start += start * right.line * bytes_in(right.dtype);
    pack_chunk(&right, lines, units, strips, 1);
}

// A task takes one panel of a chunk. The chunks lie by matrix, by block of columns and then along the sum.
static void pack_first(const Arguments *a, const Operands *o, const Product *t, vec *all_packed, long task) {
    const long index = task / panels_of(t->block_columns), panel = task % panels_of(t->block_columns);
    const long chunks = CEIL_DIV(t->depth, t->chunk), across = CEIL_DIV(t->columns, t->block_columns);
    const long left = index / chunks % across * t->block_columns, columns = MIN(t->block_columns, t->columns - left);
    Strip strips[MOST_VECTORS];
    if (panel < panels_of(columns))
        pack_right(chunk_of(a, t, o->weight, &t->right, index / (chunks * across), left, index % chunks * t->chunk), columns, panel, panel + 1,
                   strips, all_packed + index * vectors_in_chunk(t));
}

static void multiply_span(const Arguments *a, const Operands *o, const Product *t, Scratch *scratch, float *spans, vec *all_packed, long task) {
    const OutputBlock at = output_block(t, task / a->splits);
    const long span = task % a->splits, matrix = at.matrix, left = at.left, top = at.top, columns = at.columns, height = at.rows;
    const long chunks = CEIL_DIV(t->depth, t->chunk), first = PART(chunks, span, a->splits), end = PART(chunks, span + 1, a->splits);
    const long most = t->rows_at_once, panels = panels_of(columns), pitch = CEIL_DIV(t->chunk >> t->in_pairs, LANES) | 1;
    const int is_in_place = t->left.term == 1 && (t->in_pairs ? (t->depth | t->left.line) % 2 == 0 : a->dtype == FLOAT32);
    const int is_final = a->splits == 1 && (a->dtype == FLOAT32 || (t->in_pairs && chunks == 1)), is_rounded = a->splits == 1 && !is_final;
    const long size = bytes_in(a->dtype);

    vec *totals = TAKE(scratch, vec, most * MOST_VECTORS), *packed = TAKE(scratch, vec, t->is_packed_first ? 0 : vectors_in_chunk(t));
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most);
    Strip *strips = TAKE(scratch, Strip, CEIL_DIV(MAX(most, t->block_columns), LANES));
    vec *copied = TAKE(scratch, vec, is_in_place ? 0 : most * pitch);
    float *waiting = TAKE(scratch, float, is_rounded && chunks > 1 ? t->block_rows * t->block_columns : 0);
    if (is_measuring(o)) return;

    const long corner = (matrix * t->rows + top) * t->columns + left, row_stride = is_rounded ? columns : t->columns;
    float *sums = is_rounded ? waiting : is_final ? (float *)((char *)o->output + corner * size) : spans + span * count_outputs(t) + corner;
    const Arguments plain = {.dtype = t->in_pairs ? BFLOAT16 : FLOAT32};

    for (long chunk = first; chunk < end; chunk++) {
        const Chunk right = chunk_of(a, t, o->weight, &t->right, matrix, left, chunk * t->chunk);
        const long units = units_of(&right);
        if (!t->is_packed_first) pack_right(right, columns, 0, panels, strips, packed);
        else packed = all_packed + ((matrix * CEIL_DIV(t->columns, t->block_columns) + left / t->block_columns) * chunks + chunk) * vectors_in_chunk(t);
        const Operands into = {.bias = is_final && chunk == first && o->bias ? (const float *)((const char *)o->bias + left * size) : NULL,
                               .residual = chunk > first ? sums : NULL, .output = sums};
        for (long row = 0; row < height; row += most) {
            const long rows = MIN(most, height - row), rounds_now = is_rounded && chunk + 1 == end;
            const Chunk lines = chunk_of(a, t, o->input, &t->left, matrix, top + row, chunk * t->chunk);
            if (!is_in_place) {
                EACH(i, CEIL_DIV(rows, LANES)) strips[i] = (Strip){copied + i * LANES * pitch, pitch};
                pack_chunk(&lines, rows, units, strips, 0);
            }
            EACH(r, rows) {
                pointers[r] = is_in_place ? (const float *)(lines.start + r * lines.line * size) : (const float *)(copied + r * pitch);
                places[r] = (row + r) * row_stride;
            }
            const Block b = {rows, 1, units, pointers, LONGEST_K_BLOCK, NULL, rounds_now ? NULL : places,
                             .arithmetic = arithmetic_of(plain.dtype), .output_dtype = is_final ? a->dtype : FLOAT32};
            EACH(p, panels) {
                const Panel panel = panel_of(columns, p);
                const vec *own = packed + panel.start * units;
                multiply_block(&plain, &into, &b, 0, panel, own, p + 1 < panels ? own + panel.vectors * units : packed, totals);
                if (rounds_now) round_panel(o, t, &panel, totals, rows, into.residual ? sums + row * columns : NULL, columns, corner + row * t->columns, left);
            }
        }
    }
}

static void packing_gemm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Product *t = details_of(a);
    float *spans = take_spans(a, scratch, count_outputs(t));
    vec *all_packed = TAKE_SHARED(scratch, vec, t->is_packed_first ? count_chunks(t) * vectors_in_chunk(t) : 0);
    if (a->stage == MAIN) return multiply_span(a, o, t, scratch, spans, all_packed, task);
    if (is_measuring(o)) return;

    if (a->stage == PREPARING) return pack_first(a, o, t, all_packed, task);
    EACH_VECTOR(c, t->columns) {
        const long at = task * t->columns + c;
        const vec sums = sum_of_spans(a, spans + at, count_outputs(t), lanes);
        put(a->dtype, o->output, at, o->bias ? sums + get(a->dtype, o->bias, c, lanes) : sums, lanes);
    }
}

INLINE long count_product_tasks(const Arguments *a) {
    const Product *t = details_of(a);
    if (a->stage == PREPARING) return count_chunks(t) * panels_of(t->block_columns);
    return a->stage == FINISHING ? count_outputs(t) / t->columns : count_blocks(t) * a->splits;
}
EXPORT_WITH_SCRATCH(packing_gemm, packing_gemm_task, count_product_tasks(a))
