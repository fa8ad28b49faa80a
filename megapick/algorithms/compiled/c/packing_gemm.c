// A GEMM on operands that change, which it packs as it goes. Each lies by rows or by columns, and there
// may be a batch of them. A task takes a block of one output matrix, and a span of the sum. It packs the
// right operand a chunk of terms at a time, and the left one too unless the microkernel can read it in place.
//
// The left operand's rows and the right one's columns are both lines. A unit is what the microkernel takes
// for one float: a term, or a pair of terms in bfloat16.

typedef struct { long line, term, batch[3]; } Strides;  // one of the first two is 1

typedef struct {
    long batch[3], rows, depth, columns;
    Strides left, right;
    long block_rows, block_columns, rows_at_once, chunk, in_pairs;
} Product;

typedef struct { const char *start; long line, term, terms, dtype, in_pairs; } Chunk;

// Where so many lines go as a vector has lanes.
typedef struct { vec *start; long step; } Strip;

INLINE vec units_of_line(const Chunk *c, long line, long unit) {
    if (!c->in_pairs) return get(c->dtype, c->start, line * c->line + unit, MIN(LANES, c->terms - unit));
    const char *from = c->start + 2 * line * c->line + 4 * unit;
    vec pairs = {0};
    if (LIKELY(c->terms - 2 * unit >= 2 * LANES)) memcpy(&pairs, from, sizeof pairs);
    else memcpy(&pairs, from, 2 * c->terms - 4 * unit);
    return pairs;
}

INLINE vec unit_of_lines(const Chunk *c, long line, long unit, long lanes) {
    typedef uint32_t words __attribute__((vector_size(4 * LANES)));
    if (!c->in_pairs) return get(c->dtype, c->start, line + unit * c->term, lanes);
    const long at = line + 2 * unit * c->term;
    const vec second = 2 * unit + 1 < c->terms ? get(BFLOAT16, c->start, at + c->term, lanes) : (vec){0};
    return (vec)((words)get(BFLOAT16, c->start, at, lanes) >> 16 | (words)second);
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

INLINE Chunk chunk_of(const Arguments *a, const Product *t, const void *operand, const Strides *s, long matrix, long line, long term) {
    const long at = matrix / (t->batch[1] * t->batch[2]) * s->batch[0] + matrix / t->batch[2] % t->batch[1] * s->batch[1] +
                    matrix % t->batch[2] * s->batch[2] + line * s->line + term * s->term;
    return (Chunk){(const char *)operand + at * bytes_in(a->dtype), s->line, s->term, MIN(t->chunk, t->depth - term), a->dtype, t->in_pairs};
}

INLINE long count_outputs(const Product *t) { return t->batch[0] * t->batch[1] * t->batch[2] * t->rows * t->columns; }

INLINE void put_with_bias(const Arguments *a, const Operands *o, long at, long column, vec sums, long lanes) {
    put(a->dtype, o->output, at, o->bias ? sums + get(a->dtype, o->bias, column, lanes) : sums, lanes);
}

static void multiply_span(const Arguments *a, const Operands *o, const Product *t, char *scratch, long task) {
    const long across = CEIL_DIV(t->columns, t->block_columns), down = CEIL_DIV(t->rows, t->block_rows), span = task % a->splits;
    const long block = task / a->splits, matrix = block / (across * down);
    const long left = block % across * t->block_columns, top = block / across % down * t->block_rows;
    const long columns = MIN(t->block_columns, t->columns - left), height = MIN(t->block_rows, t->rows - top);
    const long chunks = CEIL_DIV(t->depth, t->chunk), first = PART(chunks, span, a->splits), end = PART(chunks, span + 1, a->splits);
    const long most = t->rows_at_once, panels = panels_of(columns), pitch = CEIL_DIV(t->chunk >> t->in_pairs, LANES) | 1;
    const int is_in_place = t->left.term == 1 && (t->in_pairs ? (t->depth | t->left.line) % 2 == 0 : a->dtype == FLOAT32);
    const int is_final = a->splits == 1 && a->dtype == FLOAT32, is_rounded = a->splits == 1 && !is_final;

    vec *totals = TAKE(scratch, vec, most * MOST_VECTORS), *packed = TAKE(scratch, vec, CEIL_DIV(columns, LANES) * (t->chunk >> t->in_pairs));
    long *places = TAKE(scratch, long, most);
    const float **pointers = TAKE(scratch, const float *, most);
    Strip *strips = TAKE(scratch, Strip, CEIL_DIV(MAX(most, columns), LANES));
    vec *copied = TAKE(scratch, vec, is_in_place ? 0 : most * pitch);
    const long corner = (matrix * t->rows + top) * t->columns + left, row_step = is_rounded ? columns : t->columns;
    float *sums = is_rounded ? (float *)scratch : is_final ? o->output + corner : (float *)o->shared + span * count_outputs(t) + corner;
    const Arguments plain = {.dtype = t->in_pairs ? BFLOAT16 : FLOAT32};

    for (long chunk = first; chunk < end; chunk++) {
        const Chunk right = chunk_of(a, t, o->weight, &t->right, matrix, left, chunk * t->chunk);
        const long units = (right.terms + t->in_pairs) >> t->in_pairs;
        EACH(p, panels) {
            const Panel panel = panel_of(columns, p);
            EACH(v, panel.vectors) strips[panel.start + v] = (Strip){packed + panel.start * units + v, panel.vectors};
        }
        pack_chunk(&right, columns, units, strips, 1);
        const Operands into = {.bias = is_final && chunk == first && o->bias ? o->bias + left : NULL,
                               .residual = chunk > first ? sums : NULL, .output = sums};
        for (long row = 0; row < height; row += most) {
            const long rows = MIN(most, height - row), kept = is_rounded && chunks == 1 ? 0 : row;
            const Chunk lines = chunk_of(a, t, o->input, &t->left, matrix, top + row, chunk * t->chunk);
            if (!is_in_place) {
                EACH(i, CEIL_DIV(rows, LANES)) strips[i] = (Strip){copied + i * LANES * pitch, pitch};
                pack_chunk(&lines, rows, units, strips, 0);
            }
            EACH(r, rows) {
                pointers[r] = is_in_place ? (const float *)(lines.start + r * lines.line * bytes_in(a->dtype)) : (const float *)(copied + r * pitch);
                places[r] = (kept + r) * row_step;
            }
            const Block b = {rows, 1, units, pointers, LONGEST_STRETCH, NULL, places};
            EACH(p, panels) {
                const Panel panel = panel_of(columns, p);
                const vec *own = packed + panel.start * units;
                multiply_block(&plain, &into, &b, 0, panel, own, p + 1 < panels ? own + panel.vectors * units : packed, totals);
            }
            if (is_rounded && chunk + 1 == end) EACH(r, rows) EACH_VECTOR(c, columns)
                put_with_bias(a, o, corner + (row + r) * t->columns + c, left + c, load_some(sums + places[r] + c, lanes), lanes);
        }
    }
}

static void packing_gemm_task(const Arguments *a, const Operands *o, char *scratch, long task) {
    const Product *t = details_of(a);
    if (!is_adding_spans(a)) return multiply_span(a, o, t, scratch, task);
    EACH_VECTOR(c, t->columns) {
        const long at = task * t->columns + c;
        put_with_bias(a, o, at, c, sum_of_spans(a, (const float *)o->shared + at, count_outputs(t), lanes), lanes);
    }
}

INLINE long count_product_tasks(const Arguments *a) {
    const Product *t = details_of(a);
    return is_adding_spans(a) ? count_outputs(t) / t->columns : a->blocks * a->splits;
}
EXPORT(packing_gemm, packing_gemm_task, count_product_tasks(a))
