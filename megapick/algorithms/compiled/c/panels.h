// Blocking: a block of rows times one panel of packed filters, K block by K block. A K block of the
// panel stays in the nearest cache while all the rows pass, and the next is fetched meanwhile.
//
// A group's filters fill whole vectors, which are dealt into near-equal panels. A panel is packed
// as [term][vector], and the panels follow each other. Nothing in that depends on the input's size.

typedef struct {
    long group, filter, filters;  // the first filter, among those of all groups, and how many
    long start, vectors;          // the vectors of filters in all earlier panels, and in this one
} Panel;

INLINE long panels_of(long filters) { return CEIL_DIV(filters, LANES * MOST_VECTORS); }
INLINE long vectors_in_group(const Arguments *a) { return CEIL_DIV(a->filters, LANES); }
INLINE long count_vectors(const Arguments *a) { return a->groups * vectors_in_group(a); }
INLINE long count_panels(const Arguments *a) { return a->groups * panels_of(a->filters); }

// In 32 bits, because some processors take ninety cycles to divide in 64.
INLINE Panel panel_of(long filters, long i) {
    const uint32_t all = CEIL_DIV(filters, LANES), panels = panels_of(filters), narrow = all / panels, wider = all % panels;
    const long first = i * narrow + MIN(i, wider), vectors = narrow + (i < wider);
    return (Panel){0, first * LANES, MIN(vectors * LANES, filters - first * LANES), first, vectors};
}

INLINE Panel panel_at(const Arguments *a, long index) {
    const uint32_t panels = panels_of(a->filters), group = (uint32_t)index / panels;
    const Panel p = panel_of(a->filters, (uint32_t)index % panels);
    return (Panel){group, group * a->filters + p.filter, p.filters, group * vectors_in_group(a) + p.start, p.vectors};
}

// The first weight of the panel's v-th vector.
INLINE const float *filters_of(const Arguments *a, const float *weight, const Panel *panel, long v) {
    const long filter = panel->filter - panel->group * a->filters + v * LANES;
    return weight + panel->group * a->weight_group + filter * a->weight_filter;
}

// Runs of memory that the next block will read. A processor fetches short ones ahead poorly by itself.
typedef struct { const char *start; long runs, bytes, step; } Ahead;

// Each tile fetches a run, along the memory, and at most a cache line with each term.
INLINE void fetch_ahead(Ahead *ahead, KBlock *s, long tiles) {
    const uint32_t k_size = MAX(1, s->segments * s->length);
    s->fetch = ahead->start, s->fetch_stride = MIN(64, CEIL_DIV((uint32_t)ahead->bytes, k_size));
    s->fetch_jump = ahead->step - k_size * s->fetch_stride;
    ahead->start += tiles * ahead->step, ahead->runs -= tiles;
}

typedef struct {
    long rows, segments, length;
    const float **pointers;  // [segment][row]
    long longest_k_block;
    vec *grand;          // room for as many as the totals
    const long *places;  // of each row in an output with channels last; null to leave the totals
    const float *row_bias;  // null, unless the rows are the filters
    long adds;           // to the totals, which hold the earlier terms of a sum of few K blocks
    long arithmetic;
    long output_dtype;   // also of the bias and the residual
    Ahead *ahead;        // if any, it is fetched first, in the place of the panels
} Block;

// Rounds a panel's totals once, after the bias or the scaling, the residual and the activation.
static void round_totals(const Epilogue e, const Block *b, const Panel panel, vec *totals) {
    const long vectors = panel.vectors, last_lanes = panel.filters - (vectors - 1) * LANES;
    vec scale[MOST_VECTORS], shift[MOST_VECTORS] = {0};
    EACH(v, vectors) {
        const long filter = panel.filter + v * LANES;
        scale[v] = e.scale ? load_some(e.scale + filter, LANES_OF(v)) : splat(1);
        if (e.scale) shift[v] = load_some(e.shift + filter, LANES_OF(v));
        if (e.bias) shift[v] = get(BFLOAT16, e.bias, filter, LANES_OF(v));
    }
    EACH(r, b->rows) EACH(v, vectors) {
        vec sums = madd(totals[r * vectors + v], scale[v], shift[v]);
        if (e.residual) sums += get(BFLOAT16, e.residual, b->places[r] + panel.filter + v * LANES, LANES_OF(v));
        totals[r * vectors + v] = e.smooth_activation ? sums : activate(&e, sums);
    }
    if (e.smooth_activation) activate_rows((float *)totals, (long[]){0}, 1, b->rows * vectors * LANES, e.smooth_activation);
    EACH(r, b->rows) EACH(v, vectors)
        put(BFLOAT16, e.output, b->places[r] + panel.filter + v * LANES, totals[r * vectors + v], LANES_OF(v));
}

// They are read once in a call, and so come from memory, just when a panel's sums wait for them.
INLINE void fetch_scales(const Epilogue *e, const Panel *panel) {
    for (long f = 0; e->scale && f < panel->filters; f += 16) __builtin_prefetch(e->scale + panel->filter + f), __builtin_prefetch(e->shift + panel->filter + f);
}

// The epilogue, where the tiles have left it undone.
static void finish_totals(const Epilogue e, const Block *b, const Panel panel, vec *totals) {
    if (b->output_dtype == BFLOAT16) return round_totals(e, b, panel, totals);
    const long vectors = panel.vectors, last_lanes = panel.filters - (vectors - 1) * LANES;
    EACH(r, b->rows) EACH(v, vectors) {
        const long filter = panel.filter + v * LANES;
        vec sums = totals[r * vectors + v];
        if (e.scale) sums = madd(sums, load_some(e.scale + filter, LANES_OF(v)), load_some(e.shift + filter, LANES_OF(v)));
        else sums += b->row_bias ? splat(b->row_bias[r]) : bias_at(&e, filter, LANES_OF(v));
        finish(&e, b->places[r] + filter, sums, LANES_OF(v));
    }
}

// `offset` is added to every pointer, and `next` is the packed panel that will be used next.
static void multiply_block(const Arguments *a, const Operands *o, const Block *b, long offset, const Panel panel,
                           const vec *packed, const vec *next, vec *totals) {
    const long vectors = panel.vectors, count = b->rows * vectors;
    const uint32_t all_rows = b->rows, tallest = MOST_ROWS((int)vectors), tiles = CEIL_DIV(all_rows, tallest);
    const long rows = all_rows / tiles, taller = all_rows % tiles;
    const long length = block_length(b->length, b->longest_k_block);
    const long segments = b->segments > 1 ? block_length(b->segments, MAX(1, b->longest_k_block / b->length)) : 1;
    const long share = CEIL_DIV((uint32_t)(sizeof(vec) * vectors), tiles);  // of a term's bytes, for a tile to fetch
    KBlock s = {.pointer_stride = b->rows, .panel = packed, .totals = totals, .adds = b->adds, .epilogue = scaling_epilogue(a, o),
                 .row_bias = b->row_bias, .filter = panel.filter, .last_lanes = panel.filters - (vectors - 1) * LANES, .output_dtype = b->output_dtype};
    // A smooth activation is applied in the output, where bfloat16 would have been rounded already.
    const int tiles_finish = b->output_dtype == FLOAT32 || (b->arithmetic == ON_PAIRS && !s.epilogue.smooth_activation);
    long has_carried = 0;
    fetch_scales(&s.epilogue, &panel);
    for (long segment = 0, done = 0, k_blocks = 1;; k_blocks++, s.adds = 1) {
        s.segments = MIN(segments, b->segments - segment), s.length = MIN(length, b->length - done);
        s.pointers = b->pointers + segment * b->rows, s.offset = offset + done;
        if ((done += s.length) == b->length) done = 0, segment += s.segments;
        const int is_last = segment == b->segments;
        const vec *following = is_last ? next : s.panel + s.segments * s.length * vectors;
        s.fetch = (const char *)following, s.fetch_stride = share, s.fetch_jump = 0;
        if (b->ahead && b->ahead->runs > 0) fetch_ahead(b->ahead, &s, tiles);
        s.places = is_last && !has_carried && tiles_finish ? b->places : NULL;
        if (taller) MICROKERNELS[b->arithmetic][vectors][rows + 1](&s, 0, taller);
        MICROKERNELS[b->arithmetic][vectors][rows](&s, taller * (rows + 1), tiles - taller);
        if (is_last) break;
        s.panel = following;
        if (k_blocks % K_BLOCKS_IN_A_TOTAL == 0) {
            if (!has_carried++) EACH(i, count) b->grand[i] = (vec){0};
            EACH(i, count) carry(&b->grand[i], &totals[i]);
        }
    }
    if (has_carried) EACH(i, count) totals[i] += b->grand[i];
    if (s.places && s.epilogue.smooth_activation) activate_rows(o->output + panel.filter, b->places, b->rows, panel.filters, s.epilogue.smooth_activation);
    if (b->places && !s.places) finish_totals(s.epilogue, b, panel, totals);
}

INLINE const vec *packed_panel(const Arguments *a, const Operands *o, const Panel *panel) {
    return (const vec *)(o->weight + a->packed_start) + panel->start * filter_size(a) * a->channels;
}

// The terms of a panel go by the filter's element, and then by channel.
static void pack_panel(const Arguments *a, const Operands *o, Scratch *scratch, long index) {
    const Panel panel = panel_at(a, index);
    const long channels = a->channels, along = a->weight_channel, step = a->weight_filter;
    vec *packed = (vec *)(o->output + a->packed_start) + panel.start * filter_size(a) * channels;
    EACH(v, panel.vectors) EACH(i, filter_size(a)) {
        const float *from = filters_of(a, o->weight, &panel, v) + element_at(a, i);
        const long lanes = MIN(LANES, panel.filters - v * LANES);
        vec *to = packed + i * channels * panel.vectors + v;
        long c = 0;
        for (; along == 1 && lanes == LANES && c + LANES <= channels; c += LANES) {
            vec block[LANES];
            UNROLLED for (int k = 0; k < LANES; k++) block[k] = load(from + k * step + c);
            transpose(block);
            UNROLLED for (int j = 0; j < LANES; j++) to[(c + j) * panel.vectors] = block[j];
        }
        for (; c < channels; c++) to[c * panel.vectors] = read_filters(from + c * along, step, lanes);
    }
}
EXPORT_PACKER(pack_panels, pack_panel, count_panels(a), LANES * count_vectors(a) * filter_size(a) * a->channels)
