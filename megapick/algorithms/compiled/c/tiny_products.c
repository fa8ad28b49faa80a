// A batch of small products, interleaved as the pixels of one row whose channels are a matrix.
// The tiling's source is the left operand. The right one's box follows it, and then the `Product`.

INLINE void multiply_tiny(const int is_double, const int width, const Product *p, const vec *row, const vec *columns, vec *results) {
    vec sums[4] = {0};
    EACH(k, p->depth) UNROLLED for (int c = 0; c < width; c++)
        sums[c] = add_product_of(is_double, sums[c], row[k * p->left.term], columns[k * p->right.term + c * p->right.line]);
    UNROLLED for (int c = 0; c < width; c++) results[c] = sums[c];
}

INLINE void multiply_tile(const int is_double, const Product p, const vec *left, const vec *right, vec *results, long result_step) {
    EACH(i, p.batch[X]) EACH(r, p.rows) {
        const vec *row = left + i * p.left.batch[X] + r * p.left.line, *columns = right + i * p.right.batch[X];
        vec *to = results + i * result_step + r * p.columns;
        long c = 0;
        for (; c + 4 <= p.columns; c += 4) multiply_tiny(is_double, 4, &p, row, columns + c * p.right.line, to + c);
        for (; c < p.columns; c++) multiply_tiny(is_double, 1, &p, row, columns + c * p.right.line, to + c);
    }
}

static void tiny_products_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Tiling *t = details_of(a);
    const Box *second = (const Box *)(t + 1);
    const Product *p = (const Product *)(second + 1);
    const long result_step = t->target.vectors / p->batch[X];
    vec *left = TAKE(scratch, vec, t->source.vectors + LANES), *right = TAKE(scratch, vec, second->vectors + LANES);
    vec *results = TAKE(scratch, vec, t->target.vectors + LANES);
    if (is_measuring(o)) return;

    Corners corners;
    find_corners(a, &t->source, task, &corners);
    interleave(a->dtype, &t->source, &corners, o->input, 0, p->rows * p->depth, left);
    find_corners(a, second, task, &corners);
    interleave(a->dtype, second, &corners, o->weight, 0, p->depth * p->columns, right);
    if (a->dtype == FLOAT64) multiply_tile(1, *p, left, right, results, result_step);
    else multiply_tile(0, *p, left, right, results, result_step);
    find_corners(a, &t->target, task, &corners);
    deinterleave(a->dtype, &t->target, &corners, o->output, 0, p->rows * p->columns, results);
}
EXPORT_WITH_SCRATCH(tiny_products, tiny_products_task, count_lane_blocks(a))
