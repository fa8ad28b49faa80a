// packing_gemm.c's blocks in float64, with one register tile. A panel is filled up with zeros, and a short
// tile repeats its last row. There is one span, since float64 has digits to spare.

#define DOUBLES (LANES / 2)
#define PANEL_WIDTH (MOST_VECTORS * DOUBLES)
#define TILE_ROWS MOST_ROWS(MOST_VECTORS)

typedef double Doubles __attribute__((vector_size(4 * LANES), aligned(8)));

// sums[r][c] = the sum over i < k_size of left[r * pitch + i] * panel[i][c]
OUT_OF_LINE void multiply_doubles(const double *left, long pitch, long height, long k_size, const Doubles *panel, Doubles *results) {
    const int rows = TILE_ROWS, vectors = MOST_VECTORS;
    vec sums[TILE_ROWS][MOST_VECTORS];
    const double *row[TILE_ROWS];
    EACH_SUM sums[r][v] = (vec){0};
    EACH_ROW row[r] = left + MIN(r, height - 1) * pitch + k_size;
    long i = -k_size;
    do {
        vec columns[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) columns[v] = (vec)panel[v];
        EACH_SUM sums[r][v] = add_doubles(sums[r][v], (vec)(row[r][i] - (Doubles){0}), columns[v]);
        panel += vectors;
    } while (++i);
    EACH_SUM results[r * vectors + v] = (Doubles)sums[r][v];
}

static void pack_doubles(const Strides *s, const double *from, long columns, long k_size, double *packed) {
    const long whole = s->line == 1 ? columns - columns % PANEL_WIDTH : 0;
    if (columns % PANEL_WIDTH) memset(packed + (columns - columns % PANEL_WIDTH) * k_size, 0, sizeof(double) * PANEL_WIDTH * k_size);
    EACH(i, k_size) for (long c = 0; c < whole; c += PANEL_WIDTH)
        memcpy(packed + c * k_size + i * PANEL_WIDTH, from + i * s->term + c, sizeof(double) * PANEL_WIDTH);
    for (long c = whole; c < columns; c += DOUBLES) {
        double *to = packed + c / PANEL_WIDTH * PANEL_WIDTH * k_size + c % PANEL_WIDTH;
        const long lanes = MIN(DOUBLES, columns - c), line = s->line, term = s->term;
        EACH(i, k_size) EACH(j, lanes) to[i * PANEL_WIDTH + j] = from[(c + j) * line + i * term];
    }
}

static void double_gemm_task(const Arguments *a, const Operands *o, Scratch *scratch, long task) {
    const Product *t = details_of(a);
    const OutputBlock b = output_block(t, task);
    double *packed = TAKE(scratch, double, CEIL_DIV(t->block_columns, PANEL_WIDTH) * PANEL_WIDTH * t->chunk);
    double *copied = TAKE(scratch, double, t->rows_at_once * (t->chunk | 1));
    if (is_measuring(o)) return;

    double *output = (double *)o->output + (b.matrix * t->rows + b.top) * t->columns + b.left;
    const double *bias = (const double *)o->bias;
    for (long done = 0; done < t->depth; done += t->chunk) {
        const long k_size = MIN(t->chunk, t->depth - done);
        pack_doubles(&t->right, (const double *)o->weight + offset_in(t, &t->right, b.matrix, b.left, done), b.columns, k_size, packed);
        for (long first = 0; first < b.rows; first += t->rows_at_once) {
            const double *left = (const double *)o->input + offset_in(t, &t->left, b.matrix, b.top + first, done);
            const long rows = MIN(t->rows_at_once, b.rows - first), stride = t->left.term, pitch = stride == 1 ? t->left.line : k_size | 1;
            if (stride != 1) {
                EACH(i, k_size) EACH(r, rows) copied[r * pitch + i] = left[i * stride + r];
                left = copied;
            }
            for (long c = 0; c < b.columns; c += PANEL_WIDTH) for (long row = 0; row < rows; row += TILE_ROWS) {
                const long height = MIN(TILE_ROWS, rows - row), width = MIN(PANEL_WIDTH, b.columns - c);
                union { Doubles vectors[TILE_ROWS][MOST_VECTORS]; double numbers[TILE_ROWS][PANEL_WIDTH]; } sums;
                double *corner = output + (first + row) * t->columns + c;
                EACH(r, height) for (long j = 0; j < width; j += 8) __builtin_prefetch(corner + r * t->columns + j, 1);
                multiply_doubles(left + row * pitch, pitch, height, k_size, (const Doubles *)(packed + c * k_size), sums.vectors[0]);
                EACH(r, height) {
                    double *to = corner + r * t->columns;
                    const double *before = done ? to : bias ? bias + b.left + c : NULL;
                    long j = 0;
                    for (; j + DOUBLES <= width; j += DOUBLES)
                        *(Doubles *)(to + j) = sums.vectors[r][j / DOUBLES] + (before ? *(const Doubles *)(before + j) : (Doubles){0});
                    for (; j < width; j++) to[j] = sums.numbers[r][j] + (before ? before[j] : 0);
                }
            }
        }
    }
}
EXPORT_WITH_SCRATCH(double_gemm, double_gemm_task, count_blocks(details_of(a)))
