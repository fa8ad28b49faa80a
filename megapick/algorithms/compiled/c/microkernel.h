// The one microkernel of the GEMM, direct, planar and Winograd kernels. It knows nothing of threads,
// caches or convolutions, and only its register tile is fixed when it is built.
//
// For each of `tiles` tiles from `row` on, with r among its rows and v < vectors:
//     totals[r * vectors + v] (+)= sum over s < segments and i < length of
//         pointers[s * pointer_stride + r][offset + i] * panel[(s * length + i) * vectors + v]
// The terms are added in that order, from zero, whatever the tile. `segments` may be 0, but `length` not.
// With `places`, the result goes through the epilogue, less a smooth activation, to the output instead.
// A term is a pair or a quad in the place of one float, by the `Arithmetic`. On quads there is at most one
// segment. Its first term is a product of 32-bit integers, and the float before it scales its row's sum.

#define MOST_ROWS(vectors) MIN(8, (REGISTERS - 1) / (vectors) - 1)  // each takes a pointer's register

typedef struct {
    const float *const *pointers;
    long segments, pointer_stride, offset, length;
    const vec *panel;
    vec *totals;
    long adds;  // to the totals, instead of setting them
    const char *fetch;
    long fetch_stride, fetch_jump;  // the bytes that the prefetch moves on with each term, and each tile
    const long *places;
    Epilogue epilogue;
    const float *row_bias;
    long filter, last_lanes;
    long output_dtype;  // also of the bias and the residual; bfloat16 only on pairs
} KBlock;

typedef void Microkernel(KBlock *, long row, long tiles);

#if HAS_PAIRS
#define EACH_FLOAT_TILE(DO) EACH_TILE(DO, ON_FLOATS) EACH_TILE(DO, ON_PAIRS)
#else
#define EACH_FLOAT_TILE(DO) EACH_TILE(DO, ON_FLOATS)
#endif
#define EACH_MICROKERNEL(DO) EACH_FLOAT_TILE(DO) EACH_TILE(DO, ON_QUADS) EACH_TILE(DO, ON_SPLIT_QUADS)

INLINE long arithmetic_of(long dtype) { return dtype == FLOAT32 ? ON_FLOATS : ON_PAIRS; }
INLINE int is_on_quads(long arithmetic) { return arithmetic == ON_QUADS || arithmetic == ON_SPLIT_QUADS; }

INLINE vec add_term(const int arithmetic, vec sum, vec a, vec b) {
    if (arithmetic == ON_QUADS) return add_quads(sum, a, b);
    if (arithmetic == ON_SPLIT_QUADS) return add_split_quads(sum, a, b);
    return arithmetic == ON_FLOATS ? add_product(sum, a, b) : add_pairs(sum, a, b);
}

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_SUM EACH_ROW UNROLLED for (int v = 0; v < vectors; v++)
#define LANES_OF(v) ((v) == vectors - 1 ? last_lanes : LANES)

INLINE void finish_tile(const int dtype, const int rows, const int vectors, vec sums[][MOST_VECTORS],
                        const KBlock *s, long first, const long last_lanes) {
    const long *places = s->places + first;
    const Epilogue e = s->epilogue;
    const long filter = s->filter;
    if (e.bias) UNROLLED for (int v = 0; v < vectors; v++) {
        const vec bias = load_as(dtype, e.bias, filter + v * LANES, LANES_OF(v));
        EACH_ROW sums[r][v] += bias;
    }
    if (e.scale) UNROLLED for (int v = 0; v < vectors; v++) {
        const vec scale = load_some(e.scale + filter + v * LANES, LANES_OF(v)), shift = load_some(e.shift + filter + v * LANES, LANES_OF(v));
        EACH_ROW sums[r][v] = madd(sums[r][v], scale, shift);
    }
    if (s->row_bias) EACH_SUM sums[r][v] += splat(s->row_bias[first + r]);
    if (e.residual) EACH_SUM sums[r][v] += load_as(dtype, e.residual, filter + places[r] + v * LANES, LANES_OF(v));
    if (e.low == 0) EACH_SUM sums[r][v] = at_least(0, sums[r][v]);
    if (e.high == 6) EACH_SUM sums[r][v] = at_most(6, sums[r][v]);
    EACH_ROW {
        char *output = (char *)e.output + (filter + places[r]) * bytes_in(dtype);
        UNROLLED for (int v = 0; v < vectors; v++) store_as(dtype, output, v * LANES, sums[r][v], LANES_OF(v));
    }
}

INLINE void multiply(const int arithmetic, const int rows, const int vectors, KBlock *s, long first, long tiles) {
    const long dtype = arithmetic == ON_PAIRS ? s->output_dtype : FLOAT32;
    for (; tiles; tiles--, first += rows) {
        if (s->places) EACH_ROW UNROLLED for (int k = 0; k < vectors * LANES; k += 16) {
            if (dtype == BFLOAT16 && k % 32) continue;
            const long at = (s->filter + s->places[first + r] + k) * bytes_in(dtype);
            __builtin_prefetch((char *)s->epilogue.output + at, 1);
            if (s->epilogue.residual) __builtin_prefetch((const char *)s->epilogue.residual + at, 0, 2);
        }
        vec sums[8][MOST_VECTORS];
        EACH_SUM sums[r][v] = (vec){0};
        const vec *panel = s->panel;
        const char *fetch = s->fetch;
        const long fetch_stride = s->fetch_stride;
        const float *const *pointers = s->pointers + first;
        for (long left = s->segments; left; left--, pointers += s->pointer_stride) {
            const float *row[8];
            EACH_ROW row[r] = pointers[r] + s->offset + s->length;
            // Counting up to zero takes one register. Unrolled, it would make gcc spill a sum.
            long i = -s->length;
            if (is_on_quads(arithmetic)) {
                EACH_SUM sums[r][v] = (vec)((ivec)splat(row[r][i]) * (ivec)panel[v]);
                panel += vectors, i++;
            }
#define ADD_TERMS(lines)                                                                                 \
    do {                                                                                                 \
        UNROLLED for (int line = 0; line < (lines); line++) __builtin_prefetch(fetch + 64 * line, 0, 2); \
        vec weights[MOST_VECTORS];                                                                       \
        UNROLLED for (int v = 0; v < vectors; v++) weights[v] = panel[v];                                \
        EACH_SUM sums[r][v] = add_term(arithmetic, sums[r][v], splat(row[r][i]), weights[v]);            \
        panel += vectors, fetch += fetch_stride;                                                         \
    } while (++i)
            // Where few tiles share a panel, each has more than a cache line to fetch with each term.
            if (sizeof(vec) * vectors > 64 && fetch_stride > 64) ADD_TERMS(CEIL_DIV(sizeof(vec) * vectors, 64));
            else ADD_TERMS(1);
            if (is_on_quads(arithmetic)) {
                EACH_SUM sums[r][v] = __builtin_convertvector((ivec)sums[r][v], vec) * row[r][-s->length - 1];
                break;
            }
        }
        s->fetch = fetch + s->fetch_jump;
        vec *totals = s->totals + first * vectors;
        if (s->adds) EACH_SUM sums[r][v] += totals[r * vectors + v];
        if (!s->places) EACH_SUM totals[r * vectors + v] = sums[r][v];
        else if (dtype == BFLOAT16) finish_tile(BFLOAT16, rows, vectors, sums, s, first, s->last_lanes);
        else if (!HAS_MASKS && s->last_lanes == LANES) finish_tile(FLOAT32, rows, vectors, sums, s, first, LANES);
        else finish_tile(FLOAT32, rows, vectors, sums, s, first, s->last_lanes);
    }
}

#define UP_TO_4(DO, ...) DO(1, __VA_ARGS__) DO(2, __VA_ARGS__) DO(3, __VA_ARGS__) DO(4, __VA_ARGS__)
#define UP_TO_6(DO, ...) UP_TO_4(DO, __VA_ARGS__) DO(5, __VA_ARGS__) DO(6, __VA_ARGS__)
#define UP_TO_8(DO, ...) UP_TO_6(DO, __VA_ARGS__) DO(7, __VA_ARGS__) DO(8, __VA_ARGS__)
#if MOST_VECTORS == 4
_Static_assert(MOST_ROWS(3) == 8 && MOST_ROWS(4) == 6, "the table must have every tile");
#define EACH_TILE(DO, arithmetic) UP_TO_8(DO, 1, arithmetic) UP_TO_8(DO, 2, arithmetic) UP_TO_8(DO, 3, arithmetic) UP_TO_6(DO, 4, arithmetic)
#else
_Static_assert(MOST_ROWS(2) == 6 && MOST_ROWS(3) == 4, "the table must have every tile");
#define EACH_TILE(DO, arithmetic) UP_TO_8(DO, 1, arithmetic) UP_TO_6(DO, 2, arithmetic) UP_TO_4(DO, 3, arithmetic)
#endif

#define DEFINE_TILE(rows, vectors, arithmetic) \
    static void multiply_##arithmetic##_##rows##x##vectors(KBlock *s, long row, long tiles) { multiply(arithmetic, rows, vectors, s, row, tiles); }
#define NAME_TILE(rows, vectors, arithmetic) [arithmetic][vectors][rows] = multiply_##arithmetic##_##rows##x##vectors,
EACH_MICROKERNEL(DEFINE_TILE)
static Microkernel *const MICROKERNELS[][MOST_VECTORS + 1][9] = {EACH_MICROKERNEL(NAME_TILE)};
