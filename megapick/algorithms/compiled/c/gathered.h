// The microkernel for a left operand that lies anyhow: a table says where each row begins, and
// another how far along each term is.
//
//     totals[r * vectors + v] = sum over i < k_size of from[row_at[r] + k_at[i]] * panel[i * vectors + v],
// plus what was there times kept[v], if that is given. A term may be a pair, by the `Arithmetic`.

typedef struct {
    const float *from;
    const long *row_at, *k_at;
    long rows, k_size, arithmetic;
} Gathered;

typedef void GatheredTile(const Gathered *, long first, const vec *panel, const vec *kept, vec *totals);

INLINE void gathered_tile(const int arithmetic, const int rows, const int vectors, const Gathered *g, long first, const vec *panel,
                          const vec *kept, vec *totals) {
    vec sums[8][MOST_VECTORS];
    const float *row[8];
    EACH_SUM sums[r][v] = (vec){0};
    EACH_ROW row[r] = g->from + g->row_at[first + r];
    const long *term = g->k_at, *end = term + g->k_size;
    do {
        const long at = *term;
        vec columns[MOST_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) columns[v] = panel[v];
        EACH_SUM sums[r][v] = add_term(arithmetic, sums[r][v], splat(row[r][at]), columns[v]);
        panel += vectors;
    } while (++term < end);
    if (kept) EACH_SUM sums[r][v] = madd(totals[r * vectors + v], kept[v], sums[r][v]);
    EACH_SUM totals[r * vectors + v] = sums[r][v];
}

#define DEFINE_GATHERED(rows, vectors, arithmetic)                                                                                          \
    static void gathered_##arithmetic##_##rows##x##vectors(const Gathered *g, long first, const vec *panel, const vec *kept, vec *totals) { \
        gathered_tile(arithmetic, rows, vectors, g, first, panel, kept, totals);                                                            \
    }
#define NAME_GATHERED(rows, vectors, arithmetic) [arithmetic][vectors][rows] = gathered_##arithmetic##_##rows##x##vectors,
EACH_FLOAT_TILE(DEFINE_GATHERED)
static GatheredTile *const GATHERED_TILES[][MOST_VECTORS + 1][9] = {EACH_FLOAT_TILE(NAME_GATHERED)};

static void multiply_gathered(const Gathered *g, long vectors, const vec *panel, const vec *kept, vec *totals) {
    const uint32_t tiles = CEIL_DIV((uint32_t)g->rows, (uint32_t)MOST_ROWS((int)vectors));
    const long shorter = (uint32_t)g->rows / tiles, taller = (uint32_t)g->rows % tiles;
    for (long tile = 0, row = 0, height; height = shorter + (tile < taller), tile < tiles; tile++, row += height)
        GATHERED_TILES[g->arithmetic][vectors][height](g, row, panel, kept, totals + row * vectors);
}

// Adds to the totals, unless these are the first terms of their sums.
INLINE void add_gathered(const Gathered *g, long vectors, const vec *panel, int is_first, vec *totals) {
    const vec ones[] = {splat(1), splat(1), splat(1), splat(1)};
    multiply_gathered(g, vectors, panel, is_first ? NULL : ones, totals);
}

INLINE const long *evenly(long *table, long count, long stride) {
    EACH(i, count) table[i] = i * stride;
    return table;
}
